"""Divides a loop's model into segments, between which it may be cut.

A cut is worth making only between two heavy ops: matmuls, convolutions or table look-ups. Each such
gap offers one cut, where the fewest bytes cross. Ties go to the place where the ops on either side
share the fewest scopes and calls.
"""

from __future__ import annotations

import functools
import itertools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.cost import has_contraction
from jipu.ir.ops import FIRST_STAGE, Loop, Op, Stage, dependents, producers, variables
from jipu.ir.repeats import crossing_bytes, equation_count, find_repeats
from jipu.passes.partition.loop import partition_loop
from jipu.planner.calls import split_calls, twins
from jipu.planner.layers import Layers, layer_by_layer

# A repeat of fewer equations than this is too little code to be worth keeping whole.
_SMALLEST_LAYER = 24


@dataclass(frozen=True, eq=False)
class Segments:
    """Holds a loop's segments. Cut `k` comes before segment `k`, and 0 and `count` are the ends."""

    loop: Loop
    ops: tuple[Op, ...]  # those that depend on the batch or on a mark; the others follow them
    starts: tuple[int, ...]  # for each cut, its position in `ops`
    splits_layer: tuple[bool, ...]  # for each cut
    # If scans were split into layers for `loop`, these are the original loop and those layers.
    written: Loop | None = None
    layers: Layers = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, segment: int) -> tuple[Op, ...]:
        return self.ops[self.starts[segment] : self.starts[segment + 1]]

    def feeders(self, segment: int) -> list[Op]:
        """Returns the batch-independent ops that a segment needs, such as casts of weights."""
        found: dict[int, Op] = {}
        pending = [var for op in self[segment] for var in variables(op.inputs)]
        while pending:
            position = self._floating.get(pending.pop())
            if position is not None and position not in found:
                found[position] = self.loop.ops[position]
                pending += variables(found[position].inputs)
        return [found[position] for position in sorted(found)]

    @functools.cached_property
    def _floating(self) -> dict[Var, int]:
        tied = set(self.ops)
        return {v: at for at, op in enumerate(self.loop.ops) if op not in tied for v in op.outputs}

    def mark(self, segment: int) -> Stage | None:
        """Returns the stage that the user has marked a segment with, if any."""
        return next((op.stage for op in self[segment] if op.stage), None)


def find_segments(written: Loop) -> Segments:
    loop, layers = layer_by_layer(written)
    ops = _model(loop)
    computed = {var for op in ops for var in op.outputs}
    heavy = {op for op in ops if _is_heavy(op, computed, loop)}
    made_by = producers(loop.ops)

    @functools.cache
    def weights(op: Op) -> list[Var]:
        read = [
            var for var in variables(op.inputs) if var not in computed and var not in loop.sliced
        ]
        sources = (weights(made_by[var]) if var in made_by else [var] for var in read)
        return list(dict.fromkeys(itertools.chain(*sources)))

    first, later = (ops, []) if any(op.stage for op in ops) else split_calls(ops, heavy, weights)
    segments = _divide(loop, tuple(first), heavy)
    segments = _with_calls(segments, later, heavy, weights) if later else segments
    return replace(segments, written=written, layers=layers)


def _with_calls(
    main: Segments,
    calls: Sequence[Sequence[Op]],
    heavy: set[Op],
    weights: Callable[[Op], Sequence[Var]],
) -> Segments:
    """Merges each segment of the later `calls` into the matching segment of the first call."""
    loop = main.loop
    made_by = producers(itertools.chain(main.ops, *calls))
    numbers = {op: k for k in range(main.count) for op in main[k]}
    first = [op for op in main.ops if op in heavy]
    for call in calls:
        twin = twins(first, [op for op in call if op in heavy], weights)
        own, number = _divide(loop, tuple(call), heavy), 0
        for k in range(own.count):
            number = max([number, *(numbers[twin[op]] for op in own[k] if op in twin)])
            numbers.update(dict.fromkeys(own[k], number))
    ops = [op for op in loop.ops if op in numbers]
    for op in ops:  # no op may come before what it reads
        sources = (made_by[var] for var in variables(op.inputs) if var in made_by)
        numbers[op] = max([numbers[op], *map(numbers.__getitem__, sources)])
    ops.sort(key=numbers.__getitem__)
    starts = {numbers[op]: position for position, op in reversed(list(enumerate(ops)))}
    kept = sorted(starts)
    splits_layer = (False, *(main.splits_layer[k] for k in kept[1:]), False)
    return Segments(loop, tuple(ops), (*(starts[k] for k in kept), len(ops)), splits_layer)


def _divide(loop: Loop, ops: tuple[Op, ...], heavy_ops: set[Op]) -> Segments:
    heavy = [position for position, op in enumerate(ops) if op in heavy_ops]
    crossing = crossing_bytes(ops)
    marked = [(position, op.stage) for position, op in enumerate(ops) if op.stage]
    is_free = np.ones(len(ops) + 1, bool)
    seams = []  # between two stages that the user has marked
    for (before, stage), (after, next_stage) in itertools.pairwise(marked):
        if stage == next_stage:
            is_free[before + 1 : after + 1] = False
        else:
            seams.append(range(before + 1, after + 1))

    def best(positions: Sequence[int]) -> int:
        least = min(crossing[at] for at in positions)
        narrowest = (at for at in positions if crossing[at] == least)
        return min(narrowest, key=lambda at: (*_seam(ops[at - 1], ops[at]), -at))

    inside_layers = _inside_layers(ops, heavy)
    cuts = {}
    for before, after in itertools.pairwise(heavy):
        if positions := [at for at in range(before + 1, after + 1) if is_free[at]]:
            cuts[best(positions)] = after in inside_layers
    for seam in seams:
        within = [at for at in cuts if at in seam]
        if len(within) <= 1:
            cuts[within[0] if within else best(seam)] = False
    # Light ops make a stage too, if they precede the first mark or are all that marks cover.
    if marked and 0 < marked[0][0] < min(cuts, default=len(ops)) and marked[0][1].id > 0:
        cuts[marked[0][0]] = False
    if marked and heavy and heavy[0] > marked[-1][0]:
        cuts[marked[-1][0] + 1] = False
    inner = sorted(cuts)
    return Segments(loop, ops, (0, *inner, len(ops)), (False, *map(cuts.get, inner), False))  # type: ignore[arg-type]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns how many leading items the two sequences have in common."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _model(loop: Loop) -> tuple[Op, ...]:
    tied = dependents(
        loop.ops, [*loop.sliced, *(v for op in loop.ops if op.stage for v in op.outputs)]
    )
    ops = [op for op in loop.ops if op.stage or not tied.isdisjoint(variables(op.inputs))]
    marks = [op.stage for op in ops if op.stage]
    if marks == sorted(marks):
        return tuple(ops)
    # Branches that are marked out of order are taken in the order of their stages.
    partition_loop(loop)  # refuses data that flows backwards
    stages: dict[Any, Stage] = {}
    for op in ops:
        sources = (stages[var] for var in variables(op.inputs) if var in stages)
        stage = max([op.stage or FIRST_STAGE, *sources])
        stages.update(dict.fromkeys((op, *op.outputs), stage))
    return tuple(sorted(ops, key=stages.__getitem__))


def _is_heavy(op: Op, computed: set[Var], loop: Loop) -> bool:
    """Returns whether `op` holds a matmul or a convolution, or looks up rows of a weight."""
    if op.primitive is primitives.gather_p:
        return all(op.inputs[0] not in batch for batch in (computed, loop.sliced))
    return has_contraction(op)


def _inside_layers(ops: Sequence[Op], heavy: list[int]) -> set[int]:
    """Returns the positions of the heavy ops in repeated layers, except each layer's first."""
    inside = set()
    for repeat in find_repeats(ops, smallest=2):
        if sum(map(equation_count, ops[repeat.start :][: repeat.period])) < _SMALLEST_LAYER:
            continue
        for start in range(repeat.start, repeat.stop, repeat.period):
            first, stop = (bisect_left(heavy, at) for at in (start, start + repeat.period))
            inside.update(heavy[first + 1 : stop])
    return inside


def _seam(before: Op, after: Op) -> tuple[int, int, bool]:
    """Scores a cut between two ops, where lower is better.

    It prefers few shared scopes, then few shared calls, then the place where a Python loop repeats.
    """
    paths = before.origin.scope.split("/"), after.origin.scope.split("/")
    first, second = (compat.call_sites(op.origin.traceback) for op in (before, after))
    depth = shared_length(first, second)
    goes_back = depth < min(len(first), len(second)) and second[depth][1] < first[depth][1]
    return shared_length(*paths), depth, not goes_back
