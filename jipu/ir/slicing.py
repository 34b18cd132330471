"""Takes slices of arrays, and moves equal slices up through the ops that made the array."""

from __future__ import annotations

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
from jipu.ir.signature import CUSTOM_RULES


class Slice(NamedTuple):
    """Names entries `start` to `stop` of `whole`, along one axis."""

    whole: Var
    axis: int
    start: int
    stop: int

    def fresh(self) -> Var:
        """Returns a new variable with the type of this slice."""
        shape = list(self.whole.aval.shape)
        shape[self.axis] = self.stop - self.start
        return Var(self.whole.aval.update(shape=tuple(shape)))


def slice_ops(part: Slice, **fields: Any) -> tuple[list[Op], Atom]:
    ops, (value,) = emit(sliced, (part.whole,), part[1:], **fields)
    return ops, value


def sliced(axis: int, start: int, stop: int, whole: Any) -> Any:
    """Returns the entries of `whole` from `start` to `stop` along `axis`."""
    return jax.lax.slice_in_dim(whole, start, stop, axis=axis)


def slices_taken(op: Op) -> Iterator[tuple[Var, Slice]]:
    """Yields each result of `op` that is a static slice along one axis, which `unstack` drops."""
    for output in op.outputs:
        if (window := _window(op, output)) is not None:
            whole = op.inputs[0]
            cut = [i for i, ends in enumerate(window) if ends != (0, whole.aval.shape[i])]
            if len(cut) == 1 and isinstance(whole, Var):
                yield output, Slice(whole, cut[0], *window[cut[0]])


def _window(op: Op, output: Var) -> list[tuple[int, int]] | None:
    """Returns the range that `output` covers on each axis of the operand, for a static slice."""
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
    """Builds code that computes any one of `count` equal parts of each `wanted` array and axis.

    The slicing moves up through `producers` for as long as they treat all the parts alike, and
    `may_read` accepts the operands and axes that this would split. The code's inputs are the same
    part of each returned source, followed by the values that it reads unsplit.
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
