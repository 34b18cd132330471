"""Tabulates the time and memory of every range of segments, as a `Profile`.

The whole model is differentiated only once. The cost of a possible stage is then a table look-up.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.extend.core import Var, primitives

from jipu.ir.convert import identity_op
from jipu.ir.cost import work
from jipu.ir.ops import FIRST_STAGE, Op, Stage, free_variables, holds, needed
from jipu.mesh.grid import Spec
from jipu.options import Options
from jipu.passes.differentiate.passes import differentiate
from jipu.passes.differentiate.scans import prepare_scans
from jipu.passes.differentiate.segments import is_checkpoint
from jipu.passes.differentiate.vjp import Differentiator, is_float
from jipu.planner.programs import DevicePrograms, Meter, Sharding
from jipu.planner.segments import Segments


@dataclass(frozen=True, eq=False)
class Profile:
    """Holds tables whose entry `[i, j]` is for one micro-batch in a stage from cut `i` to `j`."""

    # Seconds.
    forward: np.ndarray
    backward: np.ndarray  # without recomputation
    weight_gradients: np.ndarray  # the part of `backward` that no earlier segment waits for
    again: np.ndarray  # what "elementwise" recomputes
    gathering: np.ndarray  # gathering the weights that a data axis shards, for one pass
    reducing: np.ndarray  # reducing those weights' gradients
    summing: np.ndarray  # summing the other gradients over the data axes, once a step
    # Bytes.
    received: np.ndarray
    cotangents: np.ndarray  # [j]: what comes back over cut `j`
    weights: np.ndarray  # a tied one counts in each stage that reads it
    stacked: np.ndarray  # those of the weights that are layers of a stack
    sums: np.ndarray  # their gradients
    copies: np.ndarray  # working copies of the weights
    unreduced: np.ndarray  # the gradients of those
    batch: np.ndarray  # the results of one micro-batch; with a target its inputs are fed
    kept: np.ndarray  # what "elementwise" stashes
    recomputed: np.ndarray  # what it recomputes for the backward pass
    checkpoints: np.ndarray  # what "stage" stashes, beside the stage's inputs
    between_checkpoints: np.ndarray  # the most that "stage" recomputes at once
    working: np.ndarray  # the most that one segment needs while it runs


class Profiler:
    """Differentiates a model once, and then gives its profile on any mesh with the same axes."""

    def __init__(self, segments: Segments, sharding: Sharding, vjp: Differentiator) -> None:
        # Recomputation is hidden inside a scan, so it is found by comparing with recompute="none".
        has_scans = segments.layers and segments.loop.objective is not None
        modes = [Options(), Options(recompute="none")][: 2 if has_scans else 1]
        self._passes = [_Passes(segments, sharding, mode, vjp) for mode in modes]

    def __call__(self, options: Options) -> Profile:
        profile, *others = (each.profile(options) for each in self._passes)
        for plain in others:
            profile = replace(
                profile,
                backward=plain.backward,
                again=profile.again + (profile.backward - plain.backward).clip(0),
                recomputed=profile.recomputed + (plain.kept - profile.kept).clip(0),
                between_checkpoints=plain.between_checkpoints,
            )
        return profile


class _Passes:
    """Holds each segment's programs and values, as in a stage that recomputes elementwise ops."""

    def __init__(
        self, segments: Segments, sharding: Sharding, in_scans: Options, vjp: Differentiator
    ) -> None:
        self._segments, loop, count = segments, segments.loop, segments.count
        own = [[*segments.feeders(k), *segments[k]] for k in range(count)]
        forward, backward, pins = _differentiated(segments, own, sharding.specs, in_scans, vjp)
        gradients = [[op for op in ops if op.phase != "recompute"] for ops in backward]
        again = [[op for op in ops if op.phase == "recompute"] for ops in backward]
        awaited = {var for ops in gradients for var in free_variables(ops)}
        late = [_unless_needed(ops, awaited) for ops in gradients]
        self._programs = programs = DevicePrograms(
            sharding, pins, map(list.__add__, forward, backward)
        )
        self._timed = [list(map(programs.add, each)) for each in (forward, gradients, late, again)]

        made = {var for ops in forward for op in ops for var in op.outputs}
        self._trained = {r.value: r.output for r in loop.results if r.is_gradient}
        resident = set(loop.binders) | (made if self._trained else set())
        runs = backward if self._trained else forward
        self._runs = [programs.add(ops, resident) for ops in runs]
        self._kept = _first_read(backward, made & _varying(segments, forward))
        self._again = _first_read(gradients, {v for ops in again for op in ops for v in op.outputs})
        self._saved = [_checkpoints(ops, segments) for ops in own]
        self._producers = {var: k for k in range(count) for op in segments[k] for var in op.outputs}
        self._readers = defaultdict(list)
        for k, ops in enumerate(own):
            for var in free_variables(ops):
                self._readers[var].append(k)
        amount = work(loop.ops)
        self._computes_in_half = amount.half_flops > amount.full_flops

    def profile(self, options: Options) -> Profile:
        meter, trained = Meter(self._programs, options), self._trained
        loop, count = self._segments.loop, self._segments.count
        weights = set(loop.binders) - loop.sliced
        stacked = set(loop.binders) - set((self._segments.written or loop).binders)
        returned = [0] * count
        for result in loop.results:
            if result.collect == "stack" and isinstance(result.value, Var):
                returned[self._producers.get(result.value, 0)] += meter.size(result.value)
        kept, recomputed, saved = (
            [sum(map(meter.size, own)) for own in values]
            for values in (self._kept, self._again, self._saved)
        )
        times = [np.array(list(map(meter.seconds, programs))) for programs in self._timed]

        def copy(var: Var) -> int:
            return meter.size(var, 2 if self._computes_in_half else None, is_gathered=True)

        def gradient(var: Var, is_gathered: bool = False) -> int:
            return meter.size(var, trained[var].aval.dtype.itemsize, is_gathered)

        shared = [var for var in trained if gradient(var) == gradient(var, True)]
        forward, backward, weight_gradients, again = (_summed(each[:, 0]) for each in times)
        return Profile(
            forward=forward,
            backward=backward,
            weight_gradients=weight_gradients,
            again=again,
            gathering=_summed(times[0][:, 1]),
            reducing=_summed(times[1][:, 2]),
            summing=self._read(shared, lambda var: meter.summing_seconds(gradient(var))),
            received=self._read(self._producers, meter.size),
            cotangents=self._read(filter(is_float, self._producers), meter.size)[:, count],
            weights=self._read(weights, meter.size),
            stacked=self._read(stacked, meter.size),
            sums=self._read(trained, gradient),
            copies=self._read(
                weights, lambda v: copy(v) * (v in stacked or copy(v) != meter.size(v))
            ),
            unreduced=self._read(trained, lambda var: gradient(var, True)),
            batch=_summed(returned),
            kept=_summed(kept),
            recomputed=_summed(recomputed),
            checkpoints=_summed(saved),
            between_checkpoints=_longest_run(np.add(kept, recomputed), saved),
            working=_longest_run(list(map(meter.peak, self._runs)), [1] * count),
        )

    def _read(self, values: Iterable[Var], size: Callable[[Var], float]) -> np.ndarray:
        """Tabulates the `size` of the `values` that each possible stage reads from outside."""
        count = self._segments.count
        steps = np.zeros((count + 2, count + 1))
        for var in filter(self._readers.__contains__, values):
            amount, readers = size(var), self._readers[var]
            # It counts once: at its first reader in the stage.
            for previous, reader in zip(
                (self._producers.get(var, -1), *readers), readers, strict=False
            ):
                steps[previous + 1, reader + 1] += amount
                steps[reader + 1, reader + 1] -= amount
        return steps.cumsum(0).cumsum(1)[:-1]


def _differentiated(
    segments: Segments,
    own: Sequence[Sequence[Op]],
    specs: Mapping[Var, Spec],
    in_scans: Options,
    vjp: Differentiator,
) -> tuple[list[list[Op]], list[list[Op]], dict[Var, Spec]]:
    """Returns each segment's two passes, and for each gradient the spec of its weight."""
    loop = segments.loop
    if loop.objective is None:
        return [list(ops) for ops in own], [[] for _ in own], {}
    # The last stage recomputes less than the others, so it gets nothing but the loss.
    end = identity_op(loop.objective, origin=loop.origin, stage=Stage(1, 1), phase="forward")
    ops = (*(replace(op, stage=FIRST_STAGE) for op in loop.ops), end)
    whole = replace(loop, ops=ops, objective=end.outputs[0])
    passes = differentiate(prepare_scans(whole, in_scans), Options(), vjp)
    segment_of = {op.origin: k for k in reversed(range(len(own))) for op in own[k]}
    forward: list[list[Op]] = [[] for _ in own]
    backward: list[list[Op]] = [[] for _ in own]
    for op in passes.ops:
        (forward if op.phase == "forward" else backward)[segment_of.get(op.origin, -1)].append(op)
    terms = (t for t in passes.terms if t.result.is_gradient and isinstance(t.value, Var))
    return forward, backward, {term.value: specs.get(term.result.value, ()) for term in terms}


def _first_read(parts: Sequence[Sequence[Op]], values: set[Var]) -> list[list[Var]]:
    """Returns for each of `parts` the `values` that it is the first to read."""
    first = {var: k for k in reversed(range(len(parts))) for var in free_variables(parts[k])}
    found: list[list[Var]] = [[] for _ in parts]
    for var in values.intersection(first):
        found[first[var]].append(var)
    return found


def _checkpoints(ops: Sequence[Op], segments: Segments) -> list[Var]:
    """Returns what "stage" stashes. A scan of `jax.checkpoint`s stashes each layer's outputs."""
    scans = (own for own in segments.layers.values() if holds(own[0], primitives.remat_p.name))
    layers = {layer for own in scans for layer in own}
    kept = (op for op in ops if op in layers or is_checkpoint(op.primitive, op.params))
    return [var for op in kept for var in op.outputs]


def _varying(segments: Segments, forward: Sequence[Sequence[Op]]) -> set[Var]:
    origins = {op.origin for op in segments.ops}
    return {var for ops in forward for op in ops if op.origin in origins for var in op.outputs}


def _unless_needed(ops: Sequence[Op], awaited: set[Var]) -> list[Op]:
    urgent = set(needed(ops, (var for op in ops for var in op.outputs if var in awaited)))
    return [op for op in ops if op not in urgent]


def _summed(values: Iterable[float]) -> np.ndarray:
    totals = np.cumsum([0.0, *values])
    return totals[None, :] - totals[:, None]


def _longest_run(values: Any, ends: Sequence[int]) -> np.ndarray:
    """Tabulates the largest sum of a run of `values` between cuts. A true `ends[k]` ends a run."""
    count = len(values)
    table, running = np.zeros((count + 1, count + 1)), np.zeros(count + 1)
    for k in range(count):
        running[: k + 1] += values[k]
        table[:, k + 1] = np.maximum(table[:, k], running)
        running *= not ends[k]
    return table
