"""Defers the all-reduce of gradients over a data axis to the end of the micro-batch loop.

A weight's gradient sums over the batch, so where a mesh axis shards the batch, every micro-batch
would end in an all-reduce. This pass gives the gradient a new axis instead, with one partial sum
for each shard:

    dw = einsum("bi,bo->io", x, dy)    ->    dw = einsum("sbi,sbo->sio", x, dy)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var, primitives
from jax.typing import DTypeLike

from jipu import compat
from jipu.ir.axes import primitive_rule
from jipu.ir.convert import as_body, called_jaxpr, emit, from_jaxpr
from jipu.ir.ops import Atom, Op, Operation, Region, inner_code, needed, producers, rename
from jipu.machines.flat import flat_form
from jipu.mesh.grid import Sizes, Spec, padded, parts_in
from jipu.mesh.propagate import scan_inputs, spread_specs
from jipu.mesh.rebind import rebound
from jipu.passes.differentiate.linear import is_addition, is_bfloat16_rounding, is_widening
from jipu.passes.differentiate.passes import Passes, Term

# These are linear, so they may be applied to each partial sum.
_LINEAR = ("transpose", "reshape", "squeeze", "broadcast_in_dim", "neg", "reduce_sum", "slice")
_UNCHANGED = ("name", "sharding_constraint", "reshard")


class PartialSums(NamedTuple):
    """Describes a value as the sum of `value` along `axis`, which the mesh axes `over` split."""

    value: Atom
    axis: int
    over: tuple[str, ...]


class _Goal(NamedTuple):
    """Describes the gradient that a partial sum contributes to."""

    free: frozenset[str]  # the mesh axes whose all-reduce may be deferred
    dtype: DTypeLike

    def passes(self, op: Op) -> bool:
        """Returns whether `op` may be applied to each partial sum instead of to their sum.

        A narrowing cast may not, unless it only rounds as the gradient's own type does.
        """
        rounds = self.dtype == jnp.bfloat16 and is_bfloat16_rounding(op)
        return op.primitive.name in _LINEAR or is_widening(op) or rounds


def as_partial_sums(
    passes: Passes, weights: Mapping[Term, Spec], specs: dict[Var, Spec], sizes: Sizes
) -> tuple[Passes, dict[Term, PartialSums]]:
    """Returns `passes` with ops that compute partial sums, and each term's partial sums, if any.

    `weights` has the spec of each term's weight. A sum over a mesh axis that shards the weight is
    not deferred.
    """
    splitter = _Splitter(passes.ops, specs, sizes)
    wanted = {
        t.value: _Goal(_free_axes(spec, sizes), t.value.aval.dtype) for t, spec in weights.items()
    }
    splitter.open_scans(wanted)
    found = {term: splitter.partials(term.value, wanted[term.value]) for term in weights}
    stages = (
        replace(stage, backward=tuple(tuple(splitter.spliced(block)) for block in stage.backward))
        for stage in passes.stages
    )
    return replace(passes, stages=tuple(stages)), {term: x for term, x in found.items() if x}


def _free_axes(spec: Spec, sizes: Sizes) -> frozenset[str]:
    return frozenset(name for name, size in sizes.items() if size > 1).difference(*spec)


class _Splitter:
    def __init__(self, ops: Sequence[Op], specs: dict[Var, Spec], sizes: Sizes) -> None:
        self._producers = producers(op for op in ops if op.phase != "forward")
        self._ops = ops
        self._specs = specs
        self._sizes = sizes
        self._added: dict[Op, list[Op]] = defaultdict(list)
        self._scans: dict[Op, Op] = {}
        self._scanned: dict[Var, PartialSums] = {}

    def spliced(self, ops: Sequence[Op]) -> list[Op]:
        return [new for op in ops for new in (self._scans.get(op, op), *self._added.get(op, ()))]

    def partials(self, atom: Atom, goal: _Goal) -> PartialSums | None:
        if not isinstance(atom, Var) or atom not in self._producers:
            return None
        op = self._producers[atom]
        name = op.primitive.name
        if atom in self._scanned or op.effects:
            return self._scanned.get(atom)
        if name in _UNCHANGED:
            return self.partials(op.inputs[0], goal)
        if found := self._summed(op, goal.free):
            return found
        if goal.passes(op) and (inner := self.partials(op.inputs[0], goal)):
            return self._emit(op, _mapped, (op.operation, inner.axis), [inner.value], inner.over)
        if is_addition(op):
            sides = [self.partials(x, goal) for x in op.inputs]
            if first := next(filter(None, sides), None):
                sides = [side if side and side.over == first.over else None for side in sides]
                values = [
                    side.value if side else x for side, x in zip(sides, op.inputs, strict=True)
                ]
                static = (
                    tuple(side and side.axis for side in sides),
                    parts_in(first.over, self._sizes),
                )
                return self._emit(op, _added, static, values, first.over)
        return None

    def open_scans(self, wanted: Mapping[Var, _Goal]) -> None:
        """Makes scans give partial sums in place of the `ys` that only the `wanted` values need."""
        leading = dict(wanted)
        reads: dict[Var, int] = defaultdict(int)
        for op in reversed(self._ops):
            if op.primitive is primitives.scan_p and op.phase != "forward":
                carried = compat.scan_layout(op.params)[1]
                own = (v for v in op.outputs[carried:] if reads[v] + (v in wanted) == 1)
                self._open(op, {var: leading[var] for var in own if var in leading})
            goal = leading.get(op.outputs[0]) if op.outputs else None
            is_own = goal and reads[op.outputs[0]] + (op.outputs[0] in wanted) == 1
            for var in (atom for atom in op.inputs if isinstance(atom, Var)):
                reads[var] += 1
                passes_on = op.primitive.name in _UNCHANGED or is_addition(op)
                if goal and is_own and (passes_on or goal.passes(op)):
                    leading[var] = goal

    def _open(self, scan: Op, wanted: Mapping[Var, _Goal]) -> None:
        if not wanted:
            return
        body = from_jaxpr(scan.params["jaxpr"], _inlined)
        given = [self._specs.get(x, ()) if isinstance(x, Var) else () for x in scan.inputs]
        inputs = scan_inputs(flat_form(body), scan.params, given, self._sizes)
        specs = dict(zip(body.inputs, inputs, strict=True))
        spread_specs(body.ops, specs, self._sizes)
        inner = _Splitter(body.ops, specs, self._sizes)
        results, outputs = list(body.outputs), list(scan.outputs)
        for position, var in enumerate(scan.outputs):
            if var in wanted and (found := inner.partials(results[position], wanted[var])):
                aval = found.value.aval
                results[position] = found.value
                outputs[position] = Var(ShapedArray((var.aval.shape[0], *aval.shape), aval.dtype))
                self._scanned[var] = PartialSums(outputs[position], 1 + found.axis, found.over)
                # This is dead code, unless a reader turns out to need the sum after all.
                fields: dict[str, Any] = {
                    "origin": scan.origin,
                    "stage": scan.stage,
                    "phase": scan.phase,
                }
                adding, (whole,) = emit(_sum, (outputs[position],), (1 + found.axis,), **fields)
                self._added[scan] += [rename(op, {whole: var}) for op in adding]
        ops = needed(inner.spliced(body.ops), results)
        eqn = scan.operation.eqn
        params = eqn.params | {"jaxpr": as_body(Region(body.inputs, tuple(ops), tuple(results)))}
        operation = Operation(eqn.replace(outvars=outputs, params=params))
        self._scans[scan] = replace(scan, operation=operation, outputs=tuple(outputs))

    def _summed(self, op: Op, free: frozenset[str]) -> PartialSums | None:
        """Returns the partial sums of `op`, if it sums over an axis that `free` mesh axes split."""
        name, rule = op.primitive.name, primitive_rule(op.operation.eqn)
        if rule.combiner == "add" and name != "conv_general_dilated":  # its parts would be grouped
            summed = (f for f in rule.operands[0] if f is not None and rule.is_reduced(f))
            axes = [{i: own.index(f) for i, own in enumerate(rule.operands)} for f in summed]
        elif name == "scatter-add" and _scatters_rows(op):
            axes = [{1: 0, 2: 0}]
        else:
            return None
        for along in axes:
            for side, axis in along.items():
                operand = op.inputs[side]
                spec = self._specs.get(operand, ()) if isinstance(operand, Var) else ()
                if (over := padded(spec, operand.aval.ndim)[axis]) and free.issuperset(over):
                    static = op.operation, tuple(along.items()), parts_in(over, self._sizes)
                    return self._emit(op, _by_shard, static, op.inputs, over)
        return None

    def _emit(
        self, op: Op, function: Any, static: Any, args: Sequence[Atom], over: Any
    ) -> PartialSums:
        fields: dict[str, Any] = {"origin": op.origin, "stage": op.stage, "phase": op.phase}
        ops, (value,) = emit(function, args, static, **fields)
        self._added[op] += ops
        return PartialSums(value, 0, over)


def _scatters_rows(scatter: Op) -> bool:
    numbers = scatter.params["dimension_numbers"]
    is_row = scatter.inputs[1].aval.ndim > 1 and 0 not in numbers.update_window_dims
    return is_row and not numbers.operand_batching_dims


def _inlined(eqn: JaxprEqn) -> Any:
    """Inlines checkpoints too: XLA cannot merge a recomputation across iterations anyway."""
    return inner_code(eqn)[0] if eqn.primitive is primitives.remat_p else called_jaxpr(eqn)


def _call(operation: Operation, *args: Any) -> Any:
    eqn = operation.eqn
    inputs = [Var(atom.aval) for atom in eqn.invars]
    # An Explicit type says how the sum is sharded, which a partial sum need not be.
    outputs = [Var(ShapedArray(var.aval.shape, var.aval.dtype)) for var in eqn.outvars]
    untyped = eqn.replace(invars=inputs, outvars=outputs)
    return rebound(compat.make_jaxpr(inputs, [untyped], outputs))(*args)[0]


def _sum(axis: int, partials: Any) -> Any:
    return jax.lax.reduce_sum(partials, (axis,))


def _mapped(operation: Operation, axis: int, partials: Any) -> Any:
    return jax.vmap(lambda partial: _call(operation, partial), axis)(partials)


def _by_shard(operation: Operation, along: Any, count: int, *args: Any) -> Any:
    """Applies `operation` to each shard of its summed axis. `along` has each operand's axis."""
    axes, operands = dict(along), list(args)
    for side, axis in axes.items():
        shape = args[side].shape
        operands[side] = args[side].reshape(*shape[:axis], count, -1, *shape[axis + 1 :])
    if 0 not in axes:  # a scatter, whose operand must be counted once
        operands[0], axes[0] = _first_partial(args[0], count), 0
    in_axes = [axes.get(side) for side in range(len(args))]
    return jax.vmap(lambda *shard: _call(operation, *shard), in_axes)(*operands)


def _added(axes: Sequence[int | None], count: int, *values: Any) -> Any:
    first, second = (
        _first_partial(x, count) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(values, axes, strict=True)
    )
    return first + second


def _first_partial(value: Any, count: int) -> Any:
    is_first = (jnp.arange(count) == 0).reshape(count, *[1] * value.ndim)
    return jnp.where(is_first, value, jnp.zeros((), value.dtype))
