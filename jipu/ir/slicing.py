"""Moves a slice of a value up through the ops that made it, towards the step's arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from jipu.ir.axes import granularity
from jipu.ir.convert import emit
from jipu.ir.nested import resized, rule_of
from jipu.ir.ops import Atom, Op, Operation, Region, free_variables, holds
from jipu.ir.primitives import ELEMENTWISE
from jipu.ir.signature import CUSTOM_RULES

_SAME_SHAPE = ELEMENTWISE | {"name", "stop_gradient"}


class Slice(NamedTuple):
    """Entries `start` to `stop` of `whole`, along one axis."""

    whole: Var
    axis: int
    start: int
    stop: int

    def fresh(self) -> Var:
        """A variable of its type."""
        shape = list(self.whole.aval.shape)
        shape[self.axis] = self.stop - self.start
        return Var(self.whole.aval.update(shape=tuple(shape)))


def slice_ops(part: Slice, **fields: Any) -> tuple[list[Op], Atom]:
    ops, (value,) = emit(_slice, (part.whole,), part[1:], **fields)
    return ops, value


def _slice(axis: int, start: int, stop: int, whole: Any) -> Any:
    return jax.lax.slice_in_dim(whole, start, stop, axis=axis)


def slices_taken(op: Op) -> Iterator[tuple[Var, Slice]]:
    """The results of `op` that are static slices along one axis. `unstack` also drops that axis."""
    for output in op.outputs:
        if (window := _window(op, output)) is not None:
            whole = op.inputs[0]
            cut = [i for i, ends in enumerate(window) if ends != (0, whole.aval.shape[i])]
            if len(cut) == 1 and isinstance(whole, Var):
                yield output, Slice(whole, cut[0], *window[cut[0]])


def _window(op: Op, output: Var) -> list[tuple[int, int]] | None:
    """For each axis of the operand, the range that `output` holds."""
    name, params = op.primitive.name, op.params
    if name == "slice" and set(params["strides"] or ()) <= {1}:
        return list(zip(params["start_indices"], params["limit_indices"], strict=True))
    if name not in ("split", "unstack"):
        return None
    window = [(0, size) for size in op.inputs[0].aval.shape]
    number, sizes = op.outputs.index(output), params.get("sizes") or [1] * len(op.outputs)
    window[params["axis"]] = int(sum(sizes[:number])), int(sum(sizes[: number + 1]))
    return window


def one_part(
    wanted: Sequence[tuple[Var, int]],
    count: int,
    producers: Mapping[Var, Op],
    may_read: Callable[[Var, int], bool] = lambda *_: True,
) -> tuple[Region, list[tuple[Var, int]]]:
    """Builds code that makes any one of `count` equal parts of each `wanted` array and axis.

    The code goes back through `producers` for as long as they treat all the parts alike, and
    `may_read` accepts the operands and axes that this would split. Its inputs are that same part of
    each of the returned sources, and then the values that it reads whole.
    """
    share, ops = Fraction(1, count), list[Op]()
    parts: dict[tuple[Var, int], Var] = {}
    sources: dict[tuple[Var, int], Var] = {}
    pending = list(reversed(wanted))
    while pending:
        var, axis = key = pending[-1]
        op = producers.get(var)
        factor, axes = _passing(op, var, axis, count) if op and key not in parts else (None, {})
        operands = [(op.inputs[i], own) for i, own in axes.items()] if op else []
        if key in parts:
            pending.pop()
        elif op is None or factor is None or not all(may_read(*each) for each in operands):
            sources[key] = parts[key] = Slice(var, axis, 0, var.aval.shape[axis] // count).fresh()
        elif missing := [each for each in operands if each not in parts]:
            pending += reversed(missing)
        else:
            eqn = resized(op.operation.eqn, [factor], share)
            inputs = (parts[x, axes[i]] if i in axes else x for i, x in enumerate(op.inputs))
            outputs = tuple(Var(each.aval) for each in eqn.outvars)
            ops.append(replace(op, operation=Operation(eqn), inputs=(*inputs,), outputs=outputs))
            parts[key] = outputs[op.outputs.index(var)]
    results, split = tuple(parts[key] for key in wanted), set(sources.values())
    whole = (var for var in free_variables(ops) if var not in split)
    return Region((*sources.values(), *whole), tuple(ops), results), list(sources)


def _passing(op: Op, result: Var, axis: int, count: int) -> tuple[int | None, dict[int, int]]:
    """Returns the factor of that axis if it has `count` parts, and each operand's axis for it."""
    if holds(op, *(rule.name for rule in CUSTOM_RULES)):  # a copy would see part of the cotangent
        return None, {}
    rule = rule_of(op.operation.eqn)
    factor = rule.results[op.outputs.index(result)][axis]
    if factor is None or granularity(op.operation.eqn, rule, [factor]) % count:
        return None, {}
    axes = {i: own.index(factor) for i, own in enumerate(rule.operands) if factor in own}
    return (factor, axes) if all(isinstance(op.inputs[i], Var) for i in axes) else (None, {})


class _Rule(NamedTuple):
    """How to make a slice of an op's result."""

    operands: tuple[Slice | Atom, ...]
    # The op's parameters for those operands; a window of the one operand; or None if it is that.
    how: dict[str, Any] | list[tuple[int, int]] | None


class Slicer:
    """Knows elementwise ops, transposes, reshapes, broadcasts, slices, updates and joins."""

    def __init__(
        self, makers: Mapping[Var, Op], may_pass: Callable[[Slice, Slice], bool] = lambda *_: True
    ) -> None:
        """`may_pass` is asked of a slice, and each that it would be made from."""
        self._makers = makers
        self._may_pass = may_pass

    def upstream(self, part: Slice) -> Iterator[Slice]:
        """`part`, and all the slices that it can be made from."""
        yield part
        rule = self._rule(part)
        for operand in rule.operands if rule else ():
            if isinstance(operand, Slice):
                yield from self.upstream(operand)

    def make(
        self, part: Slice, source: Callable[[Slice], Atom], ops: list[Op], **fields: Any
    ) -> Atom:
        """Appends to `ops` what makes `part`. `source` gives a slice that no rule can make."""
        if (rule := self._rule(part)) is None:
            return source(part)
        inputs = tuple(
            self.make(each, source, ops, **fields) if isinstance(each, Slice) else each
            for each in rule.operands
        )
        maker, output = self._makers[part.whole], part.fresh()
        if rule.how is None:
            return inputs[0]
        if isinstance(rule.how, list):
            static = tuple(rule.how), output.aval.shape
            taking, (value,) = emit(_take, inputs, static, origin=maker.origin, **fields)
            ops += taking
            return value
        eqn = maker.operation.eqn.replace(invars=list(inputs), outvars=[output], params=rule.how)
        ops.append(
            replace(maker, operation=Operation(eqn), inputs=inputs, outputs=(output,), **fields)
        )
        return output

    def _rule(self, part: Slice) -> _Rule | None:
        op = self._makers.get(part.whole)
        rule = None if op is None or op.effects else _rule_for(op, part)
        sources = [each for each in rule.operands if isinstance(each, Slice)] if rule else []
        passes = all(isinstance(s.whole, Var) and self._may_pass(part, s) for s in sources)
        return rule if passes else None


def _take(window: tuple[tuple[int, int], ...], shape: tuple[int, ...], value: Any) -> Any:
    return jax.lax.slice(value, *zip(*window, strict=True)).reshape(shape)


def _rule_for(op: Op, part: Slice) -> _Rule | None:
    name, params, shape = op.primitive.name, dict(op.params), part.whole.aval.shape
    axis, sliced = part.axis, part.fresh().aval.shape

    def along(operand: Atom, own_axis: int | None) -> Slice | Atom:
        """An operand that is broadcast along the axis is needed whole."""
        if own_axis is None or operand.aval.shape[own_axis] != shape[axis]:
            return operand
        return part._replace(whole=operand, axis=own_axis)

    if name in _SAME_SHAPE and op.inputs and all(x.aval.ndim in (0, len(shape)) for x in op.inputs):
        return _Rule(tuple(along(x, axis if x.aval.ndim else None) for x in op.inputs), params)
    if name == "transpose":
        return _Rule((along(op.inputs[0], params["permutation"][axis]),), params)
    if name == "broadcast_in_dim":
        own = {to: i for i, to in enumerate(params["broadcast_dimensions"])}.get(axis)
        return _Rule((along(op.inputs[0], own),), params | {"shape": sliced})
    if name in ("reshape", "squeeze") and (name == "squeeze" or params["dimensions"] is None):
        before, sizes = math.prod(shape[:axis]), op.inputs[0].aval.shape
        same = (
            i for i, n in enumerate(sizes) if (math.prod(sizes[:i]), n) == (before, shape[axis])
        )
        if (own := next(same, None)) is not None and shape[axis] > 1:
            resized = {"new_sizes": sliced} if name == "reshape" else {}
            return _Rule((along(op.inputs[0], own),), params | resized)
    if name == "concatenate" and params["dimension"] == axis:
        return _one_operand(op, part)
    if name == "stack" and params["axis"] == axis and sliced[axis] == 1:
        entry = op.inputs[part.start]
        return _Rule((entry,), [(0, size) for size in entry.aval.shape])
    if (axes := _untouched_axes(op, axis)) is not None:
        resized = {"slice_sizes": sliced} if name == "dynamic_slice" else {}
        operands = itertools.starmap(along, itertools.zip_longest(op.inputs, axes))
        return _Rule(tuple(operands), params | resized)
    if (window := _window(op, part.whole)) is not None:
        return _within(op, window, part)
    return None


def _untouched_axes(op: Op, axis: int) -> list[int | None] | None:
    """If `op` moves data only along other axes of its result: each array operand's own `axis`."""
    name, params, size = op.primitive.name, op.params, op.outputs[0].aval.shape[axis : axis + 1]
    axes: list[int | None] = []
    if name == "concatenate":
        axes = [axis] * len(op.inputs)
    elif name == "dynamic_slice" or (name == "pad" and not any(params["padding_config"][axis])):
        axes = [axis]
    elif name == "dynamic_update_slice":
        axes = [axis, axis]
    elif name == "scatter":
        numbers = params["dimension_numbers"]
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        if axis not in (*dropped, *numbers.scatter_dims_to_operand_dims):
            axes = [axis, None, numbers.update_window_dims[axis - sum(i < axis for i in dropped)]]
    pairs = zip(op.inputs, axes, strict=False)
    is_whole = all(own is None or (x.aval.shape[own],) == size for x, own in pairs)
    return axes if axes and is_whole else None


def _one_operand(concatenation: Op, part: Slice) -> _Rule | None:
    start = 0
    for operand in concatenation.inputs:
        stop = start + operand.aval.shape[part.axis]
        if (start, stop) == (part.start, part.stop):
            return _Rule((operand,), None)
        start = stop
    return None


def _within(op: Op, window: list[tuple[int, int]], part: Slice) -> _Rule:
    whole = op.inputs[0]
    axis = part.axis + (op.primitive.name == "unstack" and part.axis >= op.params["axis"])
    source = Slice(whole, axis, window[axis][0] + part.start, window[axis][0] + part.stop)
    window[axis] = 0, part.stop - part.start
    is_all = source.fresh().aval.shape == part.fresh().aval.shape
    return _Rule((source,), None if is_all else window)
