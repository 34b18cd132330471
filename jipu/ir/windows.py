"""Writes the updates of a window straight into the array that it was taken from.

A token changes one entry of a cache. Taking a layer's or a micro-batch's window out, updating it
and putting it back would copy the window twice for that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jipu import compat
from jipu.ir.convert import emit, identity_op, is_identity, with_type
from jipu.ir.ops import Atom, Op, Operation, rename
from jipu.ir.primitives import UPDATES


class Cut(NamedTuple):
    """How an array falls into numbered windows."""

    axis: int
    size: int | None  # None if a window is one entry, without that axis

    def take(self, whole: Any, index: Any) -> Any:
        size = self.size or 1
        window = jax.lax.dynamic_slice_in_dim(
            whole, index * size, size, self.axis, allow_negative_indices=False
        )
        return window if self.size else window.squeeze(self.axis)

    def put(self, whole: Any, index: Any, window: Any) -> Any:
        window = window if self.size else jnp.expand_dims(window, self.axis)
        start = index * (self.size or 1)
        return jax.lax.dynamic_update_slice_in_dim(
            whole, window, start, self.axis, allow_negative_indices=False
        )


def take_ops(cut: Cut, whole: Atom, index: Atom, window: Var, **fields: Any) -> list[Op]:
    ops, (value,) = emit(_taken, (whole, index), (cut, window.aval), **fields)
    if not any(value in op.outputs for op in ops):  # the window is all of it
        return [identity_op(value, window, **fields)]
    return [rename(op, {value: window}) for op in ops]


def written_through(
    ops: Sequence[Op], old: Var, new: Atom, cut: Cut, whole: Atom, index: Atom, **fields: Any
) -> tuple[list[Op], Atom]:
    """`ops`, which make `new` from the window `old`, rewritten to make the next `whole` too."""
    chain = _updates(ops, old, new, cut) if compat.BARRIERS_STOP_FUSION else set()
    done: list[Op] = []
    for op in ops:
        if op not in chain:
            done.append(op)
            continue
        own = fields | {"origin": op.origin}
        args = whole, index, *op.inputs[1:]
        writing, (whole,) = emit(_write_once, args, (cut, op.operation), **own)
        done += [*writing, *take_ops(cut, whole, index, op.outputs[0], **own)]
    if not chain:
        putting, (whole,) = emit(Cut.put, (whole, index, new), (cut,), **fields)
        done += putting
    return done, whole


def _updates(ops: Sequence[Op], old: Var, value: Atom, cut: Cut) -> set[Op]:
    """The ops that lead from `old` to `value`, if all can be applied to the whole array."""
    makers = {var: op for op in ops for var in op.outputs}
    chain = set()
    while value is not old:
        op = makers.get(value) if isinstance(value, Var) else None
        if op is None or not (is_identity(op) or _can_write(op, cut)):
            return set()
        chain |= set() if is_identity(op) else {op}
        value = op.inputs[0]
    return chain


def _can_write(op: Op, cut: Cut) -> bool:
    if op.primitive.name not in UPDATES or not op.outputs[0].aval.size:
        return False
    if op.primitive.name == "dynamic_update_slice":
        return cut.size is None or cut.size == op.inputs[1].aval.shape[cut.axis]
    numbers = op.params["dimension_numbers"]
    indexed = (*numbers.inserted_window_dims, *numbers.scatter_dims_to_operand_dims)
    is_free = cut.size is None or cut.axis not in (*indexed, *numbers.operand_batching_dims)
    return is_free and op.inputs[1].aval.dtype.itemsize >= 4


def _taken(cut: Cut, aval: jax.core.ShapedArray, whole: Any, index: Any) -> Any:
    return with_type(cut.take(whole, index), aval)


def _write_once(*args: Any) -> Any:
    """Unguarded, XLA repeats the update inside what reads it, and so has to copy the old array."""
    return jax.lax.optimization_barrier(_write(*args))


def _write(cut: Cut, update: Operation, whole: Any, index: Any, *operands: Any) -> Any:
    eqn, axis, start = update.eqn, cut.axis, index * (cut.size or 1)
    if eqn.primitive.name == "dynamic_update_slice":
        entries, *starts = operands
        starts = [jnp.asarray(x, jnp.result_type(int)) for x in starts]
        starts[axis : axis + bool(cut.size)] = [jnp.asarray(start, jnp.result_type(int))]
        entries = entries if cut.size else jnp.expand_dims(entries, axis)
        return jax.lax.dynamic_update_slice(whole, entries, starts, allow_negative_indices=False)

    def moved(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(each + (cut.size is None and each >= axis) for each in axes)

    (indices, entries), numbers = operands, eqn.params["dimension_numbers"]
    inserted = (*moved(numbers.inserted_window_dims), *(() if cut.size else (axis,)))
    numbers = numbers._replace(
        inserted_window_dims=tuple(sorted(inserted)),
        scatter_dims_to_operand_dims=(*moved(numbers.scatter_dims_to_operand_dims), axis),
        operand_batching_dims=moved(numbers.operand_batching_dims),
    )
    column = jnp.full((*indices.shape[:-1], 1), start, indices.dtype)
    indices = jnp.concatenate([indices, column], axis=-1)
    return eqn.primitive.bind(
        whole, indices, entries, **eqn.params | {"dimension_numbers": numbers}
    )
