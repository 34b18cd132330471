"""Unrolls differentiated scans over layers, so that each layer's arrays get buffers of their own.

A scan copies each layer's weights out of their stack, and each stash into and out of a zero-filled
one. Unrolled layers need none of that. The body is traced only once, and outlining finds the
repeats again, so one program serves all the layers.

    hs = scan(layer, ws)           h0 = layer(ws[0]);     h1 = layer(ws[1])
    dws = scan(backward, hs)  ->   dw1 = backward(h1);    dw0 = backward(h0)
                                   dws = stack(dw0, dw1)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from jipu import compat
from jipu.ir.convert import called_jaxpr, emit, from_jaxpr, identity_op, is_identity
from jipu.ir.ops import (
    Atom,
    Op,
    Operation,
    Origin,
    Region,
    copy_op,
    inner_code,
    substitute,
    variables,
)
from jipu.passes.differentiate.passes import StagePasses
from jipu.passes.differentiate.recompute import just_in_time
from jipu.passes.rewrite.extended import is_extended


@dataclass(frozen=True, eq=False, kw_only=True)
class InLayer(Origin):
    """Records the layer that an unrolled op came from, so that the search for a NaN can name it."""

    scan: Op
    layer: int  # counted within this stage


@functools.lru_cache(maxsize=64)
def scan_body(scan: Operation) -> Region:
    """Returns one iteration, with calls inlined, and checkpoints too unless they are barriers."""

    def inlined(eqn: JaxprEqn) -> Jaxpr | None:
        if eqn.primitive is not primitives.remat_p:
            return called_jaxpr(eqn)
        is_barrier = eqn.params["differentiated"] and eqn.params["prevent_cse"] is not False
        return None if is_barrier else inner_code(eqn)[0]

    return from_jaxpr(scan.eqn.params["jaxpr"], inlined)


class Unroller:
    """Unrolls the scans for which `wanted` is true, given the weights that they run over.

    Attributes:
        stacks: The entries of each result that an unrolled scan has stacked.
    """

    def __init__(
        self,
        weights: Mapping[Var, Var],
        constants: dict[Var, Any],
        wanted: Callable[[Op, Mapping[Var, Var]], bool],
    ) -> None:
        self.stacks: dict[Var, Sequence[Atom]] = {}
        self._sources = dict(
            weights
        )  # the outer value that each weight, or part of one, comes from
        self._constants = constants
        self._wanted = wanted
        self._indices: dict[int, Var] = {}

    def __call__(self, passes: StagePasses) -> StagePasses:
        forward = [op for block in self._blocks(passes.forward) for op in block]
        backward = (tuple(new) for old in passes.backward for new in self._blocks(old) if new)
        return StagePasses(passes.stage, tuple(forward), tuple(backward))

    def _blocks(self, ops: Sequence[Op]) -> list[list[Op]]:
        """Returns `ops` unrolled. Each layer's backward pass becomes a block of its own."""
        blocks: list[list[Op]] = [[]]
        for op in ops:
            if self._unrolls(op):
                self._unroll(op, blocks)
                continue
            blocks[-1].append(op)
            if op.inputs and isinstance(source := op.inputs[0], Var):
                if source in self.stacks and is_identity(op):
                    self.stacks[op.outputs[0]] = self.stacks[source]
                if source in self._sources and op.primitive.name in REARRANGING:
                    self._sources.update(dict.fromkeys(op.outputs, self._sources[source]))
        return blocks

    def _unrolls(self, op: Op) -> bool:
        if op.primitive is not primitives.scan_p or op.effects or not op.params["length"]:
            return False
        xs = variables(op.inputs[sum(compat.scan_layout(op.params)) :])
        weights = {x: self._sources[x] for x in xs if x in self._sources}
        reads_stashes = op.phase != "forward" and not self.stacks.keys().isdisjoint(xs)
        if not (reads_stashes or (weights and self._wanted(op, weights))):
            return False
        body = scan_body(op.operation)
        values = (*body.inputs, *(var for each in body.ops for var in each.outputs))
        return not any(
            is_extended(v) or v.aval.memory_space == jax.memory.Space.Host for v in values
        )

    def _unroll(self, scan: Op, blocks: list[list[Op]]) -> None:
        body, length = _placed_body(scan), scan.params["length"]
        constants, carried = compat.scan_layout(scan.params)
        fields: dict[str, Any] = {"origin": scan.origin, "stage": scan.stage, "phase": scan.phase}
        carry, ys = scan.inputs[constants:][:carried], {}
        for layer in range(length)[:: -1 if scan.params["reverse"] else 1]:
            ops: list[Op] = []
            xs = [self._entry(x, layer, ops, fields) for x in scan.inputs[constants + carried :]]
            names = dict(zip(body.inputs, (*scan.inputs[:constants], *carry, *xs), strict=True))
            for op in body.ops:
                at = op.origin
                at = InLayer(at.scope, at.traceback, at.caller, scan=scan, layer=layer)
                ops.append(copy_op(op, names, origin=at))
            made = {var for op in ops for var in op.outputs}
            results = list(substitute(body.outputs, names))
            for position, value in enumerate(results[carried:], carried):
                if not (isinstance(value, Var) and value in made):  # an accumulator needs an op
                    ops.append(identity_op(value, **fields))
                    results[position] = ops[-1].outputs[0]
            carry, ys[layer] = tuple(results[:carried]), results[carried:]
            blocks += self._blocks(ops)
        blocks.append([])
        for position, var in enumerate(scan.outputs[carried:]):
            self.stacks[var] = [ys[layer][position] for layer in range(length)]
            stacking, (value,) = emit(stacked, self.stacks[var], **fields)
            blocks[-1] += stacking
            carry += (value,)
        blocks[-1] += (
            identity_op(*pair, **fields) for pair in zip(carry, scan.outputs, strict=True)
        )

    def _entry(self, stack: Atom, layer: int, ops: list[Op], fields: dict[str, Any]) -> Atom:
        if isinstance(stack, Var) and stack in self.stacks:
            return self.stacks[stack][layer]
        # The index is an operand, so that the layers' ops are equal and share a program.
        if layer not in self._indices:
            self._indices[layer] = Var(ShapedArray((), jnp.int32))
            self._constants[self._indices[layer]] = np.int32(layer)
        taking, (value,) = emit(entry, (stack, self._indices[layer]), **fields)
        ops += taking
        return value


# Each result of these ops holds only elements of the first operand, perhaps rounded.
REARRANGING = frozenset(
    {"convert_element_type", "copy", "name", "stop_gradient", "sharding_constraint", "reshard"}
    | {"reshape", "squeeze", "transpose", "rev", "broadcast_in_dim"}
    | {"slice", "dynamic_slice", "split", "unstack"}
)


def _placed_body(scan: Op) -> Region:
    """Returns the body of `scan`, whose ops have its stage, its scope and their own phases."""
    body, ops = scan_body(scan.operation), []
    for op in body.ops:
        is_repeated = scan.phase == "backward" and "rematted_computation" in op.origin.scope
        scope = "/".join(filter(None, (scan.origin.scope, op.origin.scope)))
        origin = Origin(scope, op.origin.traceback or scan.origin.traceback, scan.origin.source)
        phase = "recompute" if is_repeated else scan.phase
        ops.append(replace(op, origin=origin, stage=scan.stage, phase=phase))
    return replace(body, ops=tuple(just_in_time(ops)))


def entry(stack: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, index, axis, False, allow_negative_indices=False)


def stacked(*entries: jax.Array) -> jax.Array:
    return jnp.stack(entries)
