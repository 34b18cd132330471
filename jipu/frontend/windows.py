"""Finds each micro-batch's window, which is its rows of an unsplit argument or result.

A cache that is split into micro-batches, updated and concatenated again can be treated as one array
whose windows are replaced. The result then reuses the argument's memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.core import ShapedArray
from jax.extend.core import Var, primitives

from jipu.ir.lineage import updated_value
from jipu.ir.ops import Loop, Op, Region, Result, producers, readers, variables
from jipu.ir.windows import Cut


class Window(NamedTuple):
    whole: Var
    axis: int
    joining: tuple[Op, ...] = ()  # for a result, the ops that reshape its stack into `whole`

    def cut(self, micro_batches: int) -> Cut:
        return Cut(self.axis, self.whole.aval.shape[self.axis] // micro_batches)


@dataclass(frozen=True)
class Windows:
    """Holds the windows that one loop reads and writes."""

    taken: Mapping[Var, Window]  # by the binder
    given: Mapping[Result, Window]
    replaced: Mapping[Result, Var]  # the results that are an update of a binder


def find_windows(loop: Loop, region: Region) -> Windows:
    """Returns the windows of `loop`, which is one of the ops of `region`."""
    made_by = producers(op for op in region.ops if isinstance(op, Op))
    only_reader = {
        var: region.ops[at[0]]
        for var, at in readers(region.ops).items()
        if len(at) == 1 and var not in variables(region.outputs)
    }
    taken, given, replaced = {}, {}, dict[Result, Var]()
    for binder, operand in loop.operands.items():
        if binder in loop.sliced and (window := cut_from(operand, made_by)):
            taken[binder] = window
    inner = producers(loop.ops)
    for result in loop.results:
        if result.collect == "stack" and (window := _joined_into(result.output, only_reader)):
            given[result] = window
            binder = updated_value(result.value, inner)
            is_free = binder in taken and binder not in replaced.values()
            if is_free and (taken[binder].axis, taken[binder].whole.aval) == _form(window):
                replaced[result] = binder
    return Windows(taken, given, replaced)


def _form(window: Window) -> tuple[int, ShapedArray]:
    return window.axis, window.whole.aval


def cut_from(stack: Any, made_by: Mapping[Var, Op]) -> Window | None:
    """Returns the array that `cut_batch` has made into this `stack` of micro-batches, if any."""
    op, axis = made_by.get(stack) if isinstance(stack, Var) else None, 0
    if op and op.primitive is primitives.transpose_p and isinstance(op.inputs[0], Var):
        axis, *others = op.params["permutation"]
        op = made_by.get(op.inputs[0]) if others == sorted(others) else None
    if op and _is_reshape(op) and op.inputs[0].aval.shape == _joined_shape(stack, axis):
        return Window(op.inputs[0], axis)
    return None


def _joined_into(stack: Var, only_reader: Mapping[Var, Any]) -> Window | None:
    """Undoes `join_parts`."""
    op, axis, moving = only_reader.get(stack), 0, []
    if isinstance(op, Op) and op.primitive is primitives.transpose_p:
        order, moving = list(op.params["permutation"]), [op]
        order.pop(axis := order.index(0))
        op = only_reader.get(op.outputs[0]) if order == sorted(order) else None
    if not isinstance(op, Op) or not _is_reshape(op):
        return None
    fits = op.outputs[0].aval.shape == _joined_shape(stack, axis)
    return Window(op.outputs[0], axis, (*moving, op)) if fits else None


def _is_reshape(op: Op) -> bool:
    is_plain = op.primitive is primitives.reshape_p and op.params["dimensions"] is None
    return is_plain and isinstance(op.inputs[0], Var)


def _joined_shape(stack: Var, axis: int) -> tuple[int, ...] | None:
    count, *shape = stack.aval.shape
    if not stack.aval.size:
        return None
    return (*shape[:axis], count * shape[axis], *shape[axis + 1 :]) if axis < len(shape) else None
