"""Finds the addends of a gradient, so that `adding` can accumulate each one separately.

It follows the gradient back through additions, scatters, pads and scans, since JAX would build each
of those at the weight's full size.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jipu import compat
from jipu.ir.convert import emit
from jipu.ir.ops import Atom, Loop, Op, Operation, Region, Stage, producers, variables
from jipu.mesh.grid import inner_axes
from jipu.passes.differentiate.linear import is_addition, is_reshaping, is_widening
from jipu.passes.differentiate.passes import Passes, Term
from jipu.plan.pack import is_small
from jipu.plan.unroll import scan_body


class Sum(NamedTuple):
    """Describes the update `after = decay * before + scale * sum(values)`. None stands for 1."""

    values: tuple[Atom, ...]
    before: Var
    after: Var
    decay: Atom | None = None
    scale: Atom | None = None
    order: tuple[int, ...] = ()  # how the values are transposed first, if they are


class View(NamedTuple):
    """Says how a value lines up with its accumulator.

    The value is transposed to `order`, and the accumulator is reshaped to `shape`.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...] = ()


class Addend(NamedTuple):
    # One of "dense", "window" (at the offset `where`) and "scatter", or "carry" or "stack" for a
    # scan's result.
    kind: str
    position: int  # the index of the op after which it is added, or which does the adding
    value: Atom
    view: View
    where: tuple[int, ...] = ()


def split_terms(passes: Passes) -> Passes:
    """Gives each use of a tied weight its own term, so that no gradient waits for another."""
    ops = passes.ops
    made_by = producers(op for op in ops if op.phase == "backward")
    reads = _reads(ops, [term.value for term in passes.terms])

    def parts(var: Any) -> list[Var]:
        op = made_by.get(var)
        if op is None or reads[var] > 1 or not (is_addition(op) or is_widening(op)):
            return [var]
        if any(isinstance(x, Literal) or x not in made_by for x in op.inputs):
            return [var]
        if any(made_by[x].stage != op.stage for x in variables(op.inputs)):
            return [var]
        found = [part for operand in op.inputs for part in parts(operand)]
        return found if len(found) > 1 else [var]

    terms = []
    for term in passes.terms:
        is_large_sum = term.result.collect == "sum" and not is_small(term.value.aval)
        terms += [Term(term.result, var) for var in parts(term.value)] if is_large_sum else [term]
    if len(terms) == len(passes.terms):
        return passes
    return Passes(passes.stages, tuple(terms)).without_dead_ops()


def with_sums_in(dtype: str, region: Region, homes: dict[Var, Stage]) -> Region:
    """Returns the partitioned `region` with its float32 sums of gradients in `dtype`."""
    nodes = []
    for node in region.ops:
        casts = []
        if isinstance(node, Loop):
            node = node.map_body(lambda body: with_sums_in(dtype, body, homes))
            results = list(node.results)
            for position, result in enumerate(results):
                wide = result.output
                if result.is_gradient and result.collect == "sum" and wide.aval.dtype == "float32":
                    narrow = Var(wide.aval.update(dtype=jnp.dtype(dtype)))
                    results[position], homes[narrow] = replace(result, output=narrow), homes[wide]
                    (cast,), _ = emit(jnp.float32, (narrow,), origin=node.origin, stage=homes[wide])
                    casts.append(replace(cast, outputs=(wide,)))
            node = replace(node, results=tuple(results))
        nodes += [node, *casts]
    return replace(region, ops=tuple(nodes))


def _reads(ops: Sequence[Op], others: Collection[Atom]) -> Counter[Var]:
    return Counter(variables([*others, *(atom for op in ops for atom in op.inputs)]))


class Finder:
    """Follows a value back through linear ops, as far as nothing else reads their results."""

    def __init__(
        self, ops: Sequence[Op], roots: Collection[Atom], skipped: Collection[Var]
    ) -> None:
        self._ops = ops
        self._positions = {var: i for i, op in enumerate(ops) for var in op.outputs}
        self._reads = _reads(ops, roots)
        self._skipped = skipped
        # If a mesh shards the accumulator, slicing or reshaping it could make XLA gather it.
        self._is_sharded = bool(inner_axes(jax.sharding.get_abstract_mesh()))
        # The scans that add to the current sum. Each may do so only once.
        self._scans: set[Op] = set()

    def addends(self, each: Sum) -> list[Addend]:
        self._scans = set()
        view = View(each.before.aval.shape, each.order)
        return [addend for value in each.values for addend in self._of(value, view)]

    def _of(self, value: Atom, view: View) -> list[Addend]:
        if self._is_zero(value):
            return []
        position = -1 if isinstance(value, Literal) else self._positions.get(value, -1)
        whole = [Addend("dense", position, value, view)]
        is_float = jnp.issubdtype(value.aval.dtype, jnp.inexact)
        if position < 0 or not is_float or self._reads[value] > 1 or self._ops[position].effects:
            return whole
        found = self._within(self._ops[position], position, value, view)
        is_futile = found is None or [addend.kind for addend in found] == ["dense"]
        return whole if is_futile and not is_addition(self._ops[position]) else found or []

    def _within(self, op: Op, position: int, value: Any, view: View) -> list[Addend] | None:
        name, params = op.primitive.name, op.params
        if is_addition(op):
            return [addend for operand in op.inputs for addend in self._of(operand, view)]
        if name == "name" or is_widening(op):
            return self._of(op.inputs[0], view)
        if name == "transpose":
            order = tuple(params["permutation"][i] for i in view.order or range(value.aval.ndim))
            order = () if order == tuple(sorted(order)) else order
            return self._of(op.inputs[0], view._replace(order=order))
        if name == "scan" and op not in self._scans:
            return self._of_scan(op, position, value, view)
        if view.order or is_small(value.aval):
            return None
        if name == "scatter-add":
            return [*self._of(op.inputs[0], view), Addend("scatter", position, value, view)]
        if self._is_sharded:
            return None
        if is_reshaping(op):
            return self._of(op.inputs[0], View(op.inputs[0].aval.shape))
        return [self._window(part, view, at) for part, at in self._windows(op)] or None

    def _of_scan(self, scan: Op, position: int, value: Var, view: View) -> list[Addend] | None:
        constants, carried = compat.scan_layout(scan.params)
        number = scan.outputs.index(value)
        if number < carried and not _only_adds(scan.operation, number):
            return None
        self._scans.add(scan)
        if number >= carried:
            return [Addend("stack", position, value, view)]
        first = self._of(scan.inputs[constants + number], view)
        return [*first, Addend("carry", position, value, view)]

    def _windows(self, op: Op) -> list[tuple[Atom, tuple[int, ...]]]:
        """Returns the operands that `op` concatenates or pads with zeros, and their offsets."""
        if op.primitive.name == "pad" and self._is_zero(op.inputs[1]):
            config = op.params["padding_config"]
            if all(min(low, high) >= 0 and not between for low, high, between in config):
                return [(op.inputs[0], tuple(int(low) for low, _, _ in config))]
        if op.primitive.name != "concatenate":
            return []
        axis, axes = op.params["dimension"], range(op.outputs[0].aval.ndim)
        starts = itertools.accumulate((x.aval.shape[axis] for x in op.inputs), initial=0)
        corners = (tuple(start * (i == axis) for i in axes) for start in starts)
        return list(zip(op.inputs, corners, strict=False))

    def _window(self, part: Atom, view: View, corner: tuple[int, ...]) -> Addend:
        position = -1 if isinstance(part, Literal) else self._positions.get(part, -1)
        return Addend("window", position, part, view, corner)

    def _is_zero(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return not np.any(atom.val)
        if atom in self._skipped or atom not in self._positions:
            return atom in self._skipped
        op = self._ops[self._positions[atom]]
        passes_on = op.primitive.name in ("broadcast_in_dim", "convert_element_type")
        return passes_on and self._is_zero(op.inputs[0])


def _only_adds(scan: Operation, number: int) -> bool:
    """Returns whether a scan does nothing with one of its carries but add to it."""
    body = scan_body(scan)
    reads = _reads(body.ops, body.outputs)
    start = value = body.inputs[compat.scan_layout(scan.eqn.params)[0] + number]
    for op in body.ops:
        if reads[value] == 1 and any(x is value for x in op.inputs) and op.outputs:
            if not is_addition(op):
                return False
            value = op.outputs[0]
    return value is not start and value is body.outputs[number] and reads[value] == 1
