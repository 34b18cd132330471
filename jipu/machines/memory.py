"""Defines the records and helpers with which every machine describes a task's memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from jipu import compat
from jipu.ir.cost import size_bytes
from jipu.ir.ops import Origin
from jipu.ir.primitives import COPIES, ELEMENTWISE, VIEWS
from jipu.machines.flat import Flat, FlatOp


class Footprint(NamedTuple):
    """Describes `bytes` that are spread evenly over `tiles` consecutive tiles."""

    bytes: int
    tiles: int


class Interface(NamedTuple):
    """Says, by position, which of a task's inputs and outputs are donated or split."""

    donatable: frozenset[int] = frozenset()  # inputs that nothing needs afterwards
    reuse: tuple[tuple[int, int], ...] = ()  # (output, input) pairs that are donated
    split_inputs: frozenset[int] = frozenset()  # each replica holds a part
    split_outputs: frozenset[int] = frozenset()


class Scratch(NamedTuple):
    """Describes a temporary that a task allocates for itself."""

    footprint: Footprint
    category: str
    name: str
    site: int | Origin | None = None
    aval: ShapedArray | None = None


class TaskPeak(NamedTuple):
    """Describes a task's memory at its peak."""

    extra: int  # bytes, beyond what its IPU held when it began
    blocks: tuple[Scratch, ...] = ()
    made: Collection[int] = ()  # positions of the outputs that exist by then
    freed: Collection[int] = ()  # positions of the inputs that are gone by then
    site: int | Origin | None = None


def value_sizes(flat: Flat, interface: Interface, replicas: int) -> list[int]:
    """Returns each value's bytes. Elementwise ops, views and copies of a split value stay split."""
    sizes = [size_bytes(aval) for aval in flat.avals]
    if split := set(interface.split_inputs):
        for node in flat.nodes:
            is_local = node.name in ELEMENTWISE | VIEWS | COPIES
            if is_local and not split.isdisjoint(node.inputs):
                split.update(node.outputs)
        split.difference_update(flat.outputs)
    for value in split.union(flat.outputs[i] for i in interface.split_outputs):
        sizes[value] //= replicas
    return sizes


def carried(node: FlatOp) -> list[tuple[int, int]]:
    """Returns the (result, operand) pairs of a loop's carries, each of which is one buffer."""
    if node.name == "while":
        return list(zip(node.outputs, node.inputs[-len(node.outputs) :], strict=False))
    if node.name == "scan":
        constants, count = compat.scan_layout(node.eqn.params)
        return list(zip(node.outputs[:count], node.inputs[constants:], strict=False))
    return []


def tile_bytes(footprints: Iterable[Footprint], tiles: int) -> np.ndarray:
    """Returns the bytes on each tile, if the footprints take consecutive tiles and wrap around."""
    steps, start = [0] * (2 * tiles + 1), 0
    for size, count in footprints:
        steps[start] += size // count
        steps[start + count] -= size // count
        start = (start + count) % tiles
    return np.cumsum(steps[:-1], dtype=np.int64).reshape(2, tiles).sum(0)


def scratch_bytes(blocks: Collection[Scratch]) -> int:
    return sum(block.footprint.bytes for block in blocks)
