"""The terms in which every machine says what a task needs."""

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
    """An equal share of `bytes` on each of `tiles` consecutive tiles."""

    bytes: int
    tiles: int


class Interface(NamedTuple):
    """What a task's callers decide about its inputs and outputs, by position."""

    donatable: frozenset[int] = frozenset()  # inputs that nothing needs afterwards
    reuse: tuple[tuple[int, int], ...] = ()  # (output, input) pairs that are donated
    split_inputs: frozenset[int] = frozenset()  # each replica holds a part
    split_outputs: frozenset[int] = frozenset()


class Scratch(NamedTuple):
    """Memory that a task takes for itself."""

    footprint: Footprint
    category: str
    name: str
    site: int | Origin | None = None
    aval: ShapedArray | None = None


class TaskPeak(NamedTuple):
    """A task at its peak."""

    extra: int  # bytes, beyond what its IPU held when it began
    blocks: tuple[Scratch, ...] = ()
    made: Collection[int] = ()  # positions of the outputs that exist by then
    freed: Collection[int] = ()  # positions of the inputs that are gone by then
    site: int | Origin | None = None


def value_sizes(flat: Flat, interface: Interface, replicas: int) -> list[int]:
    """The bytes of each value. What is computed or copied from a split value is split too."""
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
    """A loop's (result, operand) pairs that are one buffer from trip to trip."""
    if node.name == "while":
        return list(zip(node.outputs, node.inputs[-len(node.outputs) :], strict=False))
    if node.name == "scan":
        constants, count = compat.scan_layout(node.eqn.params)
        return list(zip(node.outputs[:count], node.inputs[constants:], strict=False))
    return []


def tile_bytes(footprints: Iterable[Footprint], tiles: int) -> np.ndarray:
    """The bytes on each tile, when each footprint begins where the last one ended."""
    steps, start = [0] * (2 * tiles + 1), 0
    for size, count in footprints:
        steps[start] += size // count
        steps[start + count] -= size // count
        start = (start + count) % tiles
    return np.cumsum(steps[:-1], dtype=np.int64).reshape(2, tiles).sum(0)


def scratch_bytes(blocks: Collection[Scratch]) -> int:
    return sum(block.footprint.bytes for block in blocks)
