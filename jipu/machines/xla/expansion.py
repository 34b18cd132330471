"""Predicts the copies and casts that XLA's CPU compiler adds to a task before fusion."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

import jax.numpy as jnp

from jipu.ir.primitives import CONTRACTIONS, REORDERING, VIEWS
from jipu.machines.flat import Flat, FlatOp

_INDEX_BYTES = 4
_HALF = jnp.bfloat16, jnp.float16


def expanded(flat: Flat, sizes: list[int]) -> tuple[list[FlatOp], list[int]]:
    """Returns the nodes, without no-op views and with XLA's added ops, and the task's outputs.

    The sizes of new values are appended to `sizes`.
    """
    expansion = _Expansion(sizes)
    same: dict[int, int] = {}
    matrices: dict[int, int] = {}  # transposes, which a matmul reads without a copy
    for node in flat.nodes:
        inputs = [same.get(value, value) for value in node.inputs]
        if node.name in VIEWS and _keeps_order(node, flat):
            same[node.outputs[0]] = inputs[0]
            continue
        if node.name == "transpose" and flat.avals[node.outputs[0]].ndim == 2:
            matrices[node.outputs[0]] = inputs[0]
        if node.name == "dot_general":
            inputs = [matrices.get(value, value) for value in inputs]
        node = node._replace(inputs=tuple(inputs))
        if node.name in CONTRACTIONS and node.name != "ragged_dot_general":
            expansion.contraction(node)
        elif node.name == "select_and_scatter_add":
            expansion.pooling_gradient(node)
        else:
            expansion.nodes.append(node)
    return expansion.nodes, [same.get(value, value) for value in flat.outputs]


class _Expansion:
    def __init__(self, sizes: list[int]) -> None:
        self.nodes: list[FlatOp] = []
        self._sizes = sizes
        self._shared: dict[Hashable, int] = {}

    def contraction(self, node: FlatOp) -> None:
        """Adds a contraction with the transposes and float32 casts that XLA's library needs."""
        inputs = list(node.inputs)
        for operand in _badly_laid_out(node):
            value = inputs[operand]
            inputs[operand] = self._add(node, "transpose", self._sizes[value], value)
        *halves, is_half = (x.aval.dtype in _HALF for x in (*node.eqn.invars, node.eqn.outvars[0]))
        cast = "convert_element_type"
        wide = [
            self._once(value, node, cast, 2 * self._sizes[value], value) if is_narrow else value
            for value, is_narrow in zip(inputs, halves, strict=True)
        ]
        if not is_half:
            self.nodes.append(node._replace(inputs=tuple(wide)))
            return
        product = self._add(node, node.name, 2 * self._sizes[node.outputs[0]], *wide)
        self.nodes.append(node._replace(name=cast, inputs=(product,)))

    def pooling_gradient(self, node: FlatOp) -> None:
        """Expands a max-pool gradient into an argmax over each window and a scatter."""
        cotangent, image = node.inputs
        windows, aval = (atom.aval for atom in node.eqn.invars)
        padding = node.eqn.params["padding"]
        shape = tuple(n + sum(ends) for n, ends in zip(aval.shape, padding, strict=True))
        padded = math.prod(shape)
        if shape != aval.shape:
            image = self._add(node, "pad", padded * aval.dtype.itemsize, image)
        axes = [
            self._once((shape, axis), node, "coordinates", padded * _INDEX_BYTES)
            for axis in range(aval.ndim)
        ]
        size = aval.ndim * windows.size * _INDEX_BYTES
        found = self._add(node, "reduce_window", size + self._sizes[cotangent], image, *axes)
        indices = self._add(node, "indices", size, found)
        zeros = self._add(node, "zeros", self._sizes[node.outputs[0]])
        self.nodes.append(node._replace(name="scatter", inputs=(zeros, indices, cotangent)))

    def _add(self, like: FlatOp, name: str, size: int, *inputs: int) -> int:
        self._sizes.append(size)
        value = len(self._sizes) - 1
        self.nodes.append(FlatOp(name, like.eqn, inputs, (value,), like.site, ()))
        return value

    def _once(self, key: Hashable, like: FlatOp, name: str, size: int, *inputs: int) -> int:
        if key not in self._shared:
            self._shared[key] = self._add(like, name, size, *inputs)
        return self._shared[key]


def _keeps_order(node: FlatOp, flat: Flat) -> bool:
    if node.name == "broadcast_in_dim":
        return flat.avals[node.inputs[0]].size == flat.avals[node.outputs[0]].size
    return node.name not in REORDERING


def _badly_laid_out(node: FlatOp) -> Iterator[int]:
    """Yields the positions of a contraction's operands that have to be transposed first."""
    if node.name == "conv_general_dilated":
        image, filters, _ = node.eqn.params["dimension_numbers"]
        rank = len(image)
        if image != (0, rank - 1, *range(1, rank - 1)):  # channels last
            yield 0
        if filters != (rank - 1, rank - 2, *range(rank - 2)):
            yield 1
    else:
        for operand, (summed, batch) in enumerate(
            zip(*node.eqn.params["dimension_numbers"], strict=True)
        ):
            axes = range(node.eqn.invars[operand].aval.ndim)
            free = [axis for axis in axes if axis not in (*summed, *batch)]
            if [*axes] not in ([*batch, *free, *summed], [*batch, *summed, *free]):
                yield operand
