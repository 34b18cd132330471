"""Finds the peak memory of one task on a JAX device, by imitating XLA's buffer assignment.

All outputs and one block of temporaries are allocated when a task starts, and no input is freed
before it ends.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jipu.ir.cost import size_bytes
from jipu.ir.primitives import ELEMENTWISE, UPDATES
from jipu.machines.flat import Flat
from jipu.machines.memory import (
    Footprint,
    Interface,
    Scratch,
    TaskPeak,
    carried,
    scratch_bytes,
    value_sizes,
)
from jipu.machines.xla.buffers import simplified, stored_kernels
from jipu.machines.xla.fusion import Fused, by_depth, fuse

# When a value is first written and last read, as positions among the fused ops.
_Span = tuple[int, int]


def peak_on_device(
    flat: Flat, interface: Interface, replicas: int, breadth_first: bool
) -> TaskPeak:
    flat = flat if breadth_first else simplified(flat)
    sizes = value_sizes(flat, interface, replicas)
    output_sizes = [sizes[value] for value in flat.outputs]
    fused, outputs = (fuse if breadth_first else stored_kernels)(flat, sizes)
    fused = by_depth(fused) if breadth_first else fused
    spans = _spans(fused, sizes)
    donors = dict(interface.reuse)
    # Until an output is written, its memory can hold a temporary.
    vacant = [
        (size, spans.get(donors.get(i, -1), (-1, -1))[1] + 1, spans.get(value, (-1, -1))[0] - 1)
        for i, (value, size) in enumerate(zip(outputs, output_sizes, strict=True))
    ]
    results = set(outputs)
    temporaries = {v: span for v, span in spans.items() if span[0] >= 0 and v not in results}
    temporaries = _outside_outputs(temporaries, sizes, vacant)

    changes = [0] * (len(fused) + 1)
    for value, (first, last) in temporaries.items():
        changes[first] += sizes[value]
        changes[last + 1] -= sizes[value]
    inside = {
        time: _inside(each, replicas, breadth_first)
        for time, each in enumerate(fused)
        if each.node.bodies
    }
    levels = [
        level + scratch_bytes(inside.get(time, ()))
        for time, level in enumerate(itertools.accumulate(changes))
    ]
    time = levels.index(max(levels))
    blocks = list(inside.get(time, ()))
    for value, (first, last) in temporaries.items():
        if first <= time <= last:
            node, is_copy = flat.producer(value) or fused[first].node, value >= len(flat.avals)
            category, aval = (
                ("temporaries", None) if is_copy else ("activations", flat.avals[value])
            )
            blocks.append(Scratch(Footprint(sizes[value], 1), category, node.name, node.site, aval))
    allocated = sum(size for i, size in enumerate(output_sizes) if i not in donors)
    site = fused[time].node.site if time < len(fused) else None
    made = range(len(outputs))
    return TaskPeak(allocated + levels[time], tuple(blocks), made, tuple(donors.values()), site)


def _spans(fused: Sequence[Fused], sizes: Sequence[int]) -> dict[int, _Span]:
    """Returns each value's live range. If an op overwrites a value, the range ends before it."""
    spans: dict[int, _Span] = {}
    for time, (node, reads) in enumerate(fused):
        spans.update({value: (spans.get(value, (-1,))[0], time) for value in reads})
        spans.update(dict.fromkeys(node.outputs, (time, time)))
    for time, (node, reads) in enumerate(fused):
        pairs = [(result, [operand]) for result, operand in carried(node)]
        if node.name in ELEMENTWISE or node.name in UPDATES:
            pairs = [(node.outputs[0], sorted(reads, reverse=True))]
        for result, operands in pairs:
            for value in operands:
                first, last = spans[value]
                if first >= 0 and last == time and sizes[value] == sizes[result]:
                    spans[value] = first, time - 1
                    break
    return spans


def _outside_outputs(
    temporaries: Mapping[int, _Span], sizes: Sequence[int], vacant: Sequence[tuple[int, int, int]]
) -> dict[int, _Span]:
    """Drops each temporary that XLA can place in an output buffer which is not yet written.

    `vacant` has each output's size, and the first and last positions at which it is free.
    """
    rooms = defaultdict(list)
    for size, start, stop in vacant:
        if start <= stop:
            rooms[size].append((start, stop))
    left = {}
    for value in sorted(temporaries, key=lambda value: -sizes[value]):
        first, last = temporaries[value]
        options = (
            (gaps, gap)
            for size, gaps in rooms.items()
            if size >= sizes[value]
            for gap in gaps
            if gap[0] <= first and last <= gap[1]
        )
        if (found := next(options, None)) is None:
            left[value] = first, last
            continue
        gaps, (start, stop) = found
        gaps.remove((start, stop))
        gaps += [gap for gap in ((start, first - 1), (last + 1, stop)) if gap[0] <= gap[1]]
    return left


def _inside(fused: Fused, replicas: int, breadth_first: bool) -> tuple[Scratch, ...]:
    """Returns the temporaries of a loop's or branch's body, including a scan's slices."""
    node = fused.node
    profiles = [peak_on_device(body, Interface(), replicas, breadth_first) for body in node.bodies]
    blocks = max((profile.blocks for profile in profiles), key=scratch_bytes)
    if node.name != "scan" or not breadth_first:  # an accelerator reads its slices in place
        return blocks
    body = node.bodies[0]
    inner = [*body.avals[: body.input_count], *(body.avals[value] for value in body.outputs)]
    outer = [atom.aval for atom in (*node.eqn.invars, *node.eqn.outvars)]
    slices = sum(size_bytes(a) for a, b in zip(inner, outer, strict=True) if a.ndim != b.ndim)
    return (*blocks, Scratch(Footprint(slices, 1), "temporaries", "scan slices", node.site))
