"""Groups a task's ops into the steps that an IPU would run.

Views cost nothing, and a chain of elementwise ops becomes one loop, whose intermediates need no
buffers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jipu.ir.primitives import ELEMENTWISE, VIEWS
from jipu.machines.flat import Flat, FlatOp

# A static slice can alias part of its operand without a copy.
SLICES = frozenset({"slice", "split", "unstack"})
# Each element of these ops' results depends on at most one element of each operand.
_STREAMING = ELEMENTWISE | VIEWS | {"random_bits", "dynamic_slice", "dynamic_update_slice"}


class Superstep(NamedTuple):
    """Holds one op, or several that are fused into one elementwise loop."""

    nodes: tuple[FlatOp, ...]
    reads: tuple[int, ...]  # the buffers, not their views
    writes: tuple[int, ...]  # the results that are still live after the step


def bases_of(flat: Flat, donatable: Collection[int]) -> list[int]:
    """Returns, for each value, the value whose buffer it aliases, or else itself.

    A slice is a view only if it slices an input that is not donatable. Any other operand could be
    freed once the slice has been copied.
    """
    results, bases = set(flat.outputs), list(range(len(flat.avals)))
    for node in flat.nodes:
        if node.name in VIEWS | SLICES:
            base = bases[node.inputs[0]]
            if node.name in VIEWS or (base < flat.input_count and base not in donatable):
                for value in set(node.outputs) - results:
                    bases[value] = base
    return bases


def steps_of(flat: Flat, bases: Sequence[int]) -> list[Superstep]:
    working = [n for n in flat.nodes if not n.outputs or any(bases[v] == v for v in n.outputs)]
    groups = [group for run in _runs(working, flat, bases) for group in _chains(run, bases)]
    last_read = {bases[v]: t for t, nodes in enumerate(groups) for n in nodes for v in n.inputs}
    last_read.update(dict.fromkeys(flat.outputs, len(groups)))
    steps = []
    for time, nodes in enumerate(groups):
        made = dict.fromkeys(v for node in nodes for v in node.outputs if bases[v] == v)
        reads = dict.fromkeys(bases[value] for node in nodes for value in node.inputs)
        writes = (value for value in made if last_read.get(value) != time)
        steps.append(Superstep(nodes, tuple(v for v in reads if v not in made), tuple(writes)))
    return steps


def _runs(nodes: Sequence[FlatOp], flat: Flat, bases: Sequence[int]) -> Iterator[list[FlatOp]]:
    """Yields runs of consecutive ops that stream over the same number of elements.

    A scalar op that does not depend on the current run is yielded ahead of it.
    """
    run: list[FlatOp] = []
    length, made = None, set[int]()
    for node in nodes:
        values = (*node.inputs, *node.outputs)
        if all(flat.avals[value].size <= 1 and bases[value] not in made for value in values):
            yield [node]
            continue
        own = None
        if node.name in _STREAMING:
            is_update = node.name == "dynamic_update_slice"
            own = flat.avals[node.inputs[1] if is_update else node.outputs[0]].size
        if own is None or own != length:
            yield run
            run, made = [], set()
        run.append(node)
        made.update(node.outputs)
        length = own
    yield run


def _chains(run: Sequence[FlatOp], bases: Sequence[int]) -> list[tuple[FlatOp, ...]]:
    """Splits `run` into groups that are connected by dataflow, ordered by their last ops."""
    later = list(range(len(run)))

    def last(position: int) -> int:
        while later[position] != position:
            later[position] = later[later[position]]
            position = later[position]
        return position

    made_by: dict[int, int] = {}
    for position, node in enumerate(run):
        for producer in (made_by[bases[value]] for value in node.inputs if bases[value] in made_by):
            later[last(producer)] = position
        made_by.update(dict.fromkeys(node.outputs, position))
    chains = defaultdict(list)
    for position, node in enumerate(run):
        chains[last(position)].append(node)
    return [tuple(chains[end]) for end in sorted(chains)]
