"""Keeps a gradient's sum over a data axis for the end of the loop.

A weight's gradient adds up over the batch, so where a mesh axis splits the batch, every micro-batch
would end in an all-reduce. Here the sum gets a new axis instead, with an entry for each shard.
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

from jipu import compat
from jipu.ir.convert import as_body, called_jaxpr, emit, from_jaxpr
from jipu.ir.ops import Atom, Op, Operation, Region, inner_code, needed
from jipu.machines.flat import flat_form
from jipu.mesh.grid import Sizes, Spec, padded, parts_in
from jipu.mesh.propagate import scan_inputs, spread_specs
from jipu.mesh.rebind import rebound
from jipu.passes.differentiate.passes import Passes, Term

# The sum of their results is their result for the sum.
_LINEAR = (
    "transpose",
    "reshape",
    "squeeze",
    "broadcast_in_dim",
    "convert_element_type",
    "neg",
    "reduce_sum",
    "slice",
)
_UNCHANGED = ("name", "sharding_constraint", "reshard")


class Shares(NamedTuple):
    """A value as the sum of `value` along `axis`, which the mesh axes `over` split."""

    value: Atom
    axis: int
    over: tuple[str, ...]


def in_shares(
    passes: Passes, weights: Mapping[Term, Spec], specs: dict[Var, Spec], sizes: Sizes
) -> tuple[Passes, dict[Term, Shares]]:
    """The shares of the terms that have any, and `passes` with the ops that make them.

    `weights` has the spec of each term's weight: a mesh axis that splits it is summed over at once.
    """
    splitter = _Splitter(passes.ops, specs, sizes)
    wanted = {term.value: _free_axes(spec, sizes) for term, spec in weights.items()}
    splitter.open_scans(wanted)
    found = {term: splitter.shares(term.value, wanted[term.value]) for term in weights}
    stages = (
        replace(stage, backward=tuple(tuple(splitter.spliced(block)) for block in stage.backward))
        for stage in passes.stages
    )
    return replace(passes, stages=tuple(stages)), {term: x for term, x in found.items() if x}


def _free_axes(spec: Spec, sizes: Sizes) -> frozenset[str]:
    return frozenset(name for name, size in sizes.items() if size > 1).difference(*spec)


class _Splitter:
    def __init__(self, ops: Sequence[Op], specs: dict[Var, Spec], sizes: Sizes) -> None:
        self._makers = {var: op for op in ops if op.phase != "forward" for var in op.outputs}
        self._ops = ops
        self._specs = specs
        self._sizes = sizes
        self._added: dict[Op, list[Op]] = defaultdict(list)
        self._scans: dict[Op, Op] = {}
        self._scanned: dict[Var, Shares] = {}

    def spliced(self, ops: Sequence[Op]) -> list[Op]:
        return [new for op in ops for new in (self._scans.get(op, op), *self._added.get(op, ()))]

    def shares(self, atom: Atom, free: frozenset[str]) -> Shares | None:
        if not isinstance(atom, Var) or atom not in self._makers:
            return None
        op = self._makers[atom]
        name = op.primitive.name
        if atom in self._scanned or op.effects:
            return self._scanned.get(atom)
        if name in _UNCHANGED:
            return self.shares(op.inputs[0], free)
        if found := self._summed(op, free):
            return found
        if name in _LINEAR and (inner := self.shares(op.inputs[0], free)):
            return self._emit(op, _mapped, (op.operation, inner.axis), [inner.value], inner.over)
        if name in ("add", "add_any") and all(x.aval.shape == atom.aval.shape for x in op.inputs):
            sides = [self.shares(x, free) for x in op.inputs]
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

    def open_scans(self, wanted: Mapping[Var, frozenset[str]]) -> None:
        """Makes scans give shares in place of the `ys` that only the `wanted` values need."""
        leading = dict(wanted)
        reads: dict[Var, int] = defaultdict(int)
        for op in reversed(self._ops):
            if op.primitive is primitives.scan_p and op.phase != "forward":
                carried = compat.scan_layout(op.params)[1]
                own = (v for v in op.outputs[carried:] if reads[v] + (v in wanted) == 1)
                self._open(op, {var: leading[var] for var in own if var in leading})
            passes_on = op.primitive.name in (*_LINEAR, *_UNCHANGED, "add", "add_any")
            for var in (atom for atom in op.inputs if isinstance(atom, Var)):
                reads[var] += 1
                if (
                    passes_on
                    and op.outputs[0] in leading
                    and reads[op.outputs[0]] + (op.outputs[0] in wanted) == 1
                ):
                    leading[var] = leading[op.outputs[0]]

    def _open(self, scan: Op, wanted: Mapping[Var, frozenset[str]]) -> None:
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
            if var in wanted and (found := inner.shares(results[position], wanted[var])):
                aval = found.value.aval
                results[position] = found.value
                outputs[position] = Var(ShapedArray((var.aval.shape[0], *aval.shape), aval.dtype))
                self._scanned[var] = Shares(outputs[position], 1 + found.axis, found.over)
        ops = needed(inner.spliced(body.ops), results)
        eqn = scan.operation.eqn
        params = eqn.params | {"jaxpr": as_body(Region(body.inputs, tuple(ops), tuple(results)))}
        operation = Operation(eqn.replace(outvars=outputs, params=params))
        self._scans[scan] = replace(scan, operation=operation, outputs=tuple(outputs))

    def _summed(self, op: Op, free: frozenset[str]) -> Shares | None:
        """The shares of an op that adds up along an axis that only `free` mesh axes split."""
        name, params = op.primitive.name, op.params
        if name == "dot_general":
            axes = [
                dict(enumerate(pair)) for pair in zip(*params["dimension_numbers"][0], strict=True)
            ]
        elif name == "reduce_sum":
            axes = [{0: axis} for axis in params["axes"]]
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

    def _emit(self, op: Op, function: Any, static: Any, args: Sequence[Atom], over: Any) -> Shares:
        fields: dict[str, Any] = {"origin": op.origin, "stage": op.stage, "phase": op.phase}
        ops, (value,) = emit(function, args, static, **fields)
        self._added[op] += ops
        return Shares(value, 0, over)


def _scatters_rows(scatter: Op) -> bool:
    numbers = scatter.params["dimension_numbers"]
    is_row = scatter.inputs[1].aval.ndim > 1 and 0 not in numbers.update_window_dims
    return is_row and not numbers.operand_batching_dims


def _inlined(eqn: JaxprEqn) -> Any:
    """A scan's trips are apart anyway, so a recomputation in one needs no wrapper."""
    return inner_code(eqn)[0] if eqn.primitive is primitives.remat_p else called_jaxpr(eqn)


def _call(operation: Operation, *args: Any) -> Any:
    eqn = operation.eqn
    inputs = [Var(atom.aval) for atom in eqn.invars]
    return rebound(compat.make_jaxpr(inputs, [eqn.replace(invars=inputs)], eqn.outvars))(*args)[0]


def _mapped(operation: Operation, axis: int, shares: Any) -> Any:
    return jax.vmap(lambda share: _call(operation, share), axis)(shares)


def _by_shard(operation: Operation, along: Any, count: int, *args: Any) -> Any:
    """`operation` on each shard of the axis that it sums over: `along` has it for each operand."""
    axes, operands = dict(along), list(args)
    for side, axis in axes.items():
        shape = args[side].shape
        operands[side] = args[side].reshape(*shape[:axis], count, -1, *shape[axis + 1 :])
    if 0 not in axes:  # a scatter, whose operand must be counted once
        operands[0], axes[0] = _first_share(args[0], count), 0
    in_axes = [axes.get(side) for side in range(len(args))]
    return jax.vmap(lambda *shard: _call(operation, *shard), in_axes)(*operands)


def _added(axes: Sequence[int | None], count: int, *values: Any) -> Any:
    first, second = (
        _first_share(x, count) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(values, axes, strict=True)
    )
    return first + second


def _first_share(value: Any, count: int) -> Any:
    is_first = (jnp.arange(count) == 0).reshape(count, *[1] * value.ndim)
    return jnp.where(is_first, value, jnp.zeros((), value.dtype))
