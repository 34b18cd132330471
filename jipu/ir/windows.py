"""Writes the updates of a window straight into the array that it was taken from.

A window is one layer's entry of a cache, or one micro-batch's rows. A token changes only a little
of it, so taking it out, updating it and putting it back would copy it twice for nothing.

    w = cache[rows];  w = w.at[t].set(x);  cache[rows] = w   ->   cache = cache.at[rows, t].set(x)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.convert import (
    as_function,
    defining,
    emit,
    from_jaxpr,
    identity_op,
    scan_like,
    with_type,
)
from jipu.ir.lineage import passes_on, updated_operands, updated_value
from jipu.ir.ops import (
    Atom,
    Loop,
    Node,
    Op,
    Operation,
    Origin,
    Region,
    Result,
    free_variables,
    is_outer_loop,
    like,
    needed,
    producers,
)
from jipu.ir.primitives import UPDATES
from jipu.ir.stacks import with_length


class Cut(NamedTuple):
    """Says how an array is divided into numbered windows."""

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
    """Returns the ops that take `window` out of `whole`."""
    ops, values = emit(_taken, (whole, index), (cut, window.aval), **fields)
    return defining([window], values, ops, **fields)


def written_through(
    nodes: Sequence[Any], old: Var, new: Atom, cut: Cut, whole: Atom, index: Atom, **fields: Any
) -> tuple[list[Any], Atom]:
    """Rewrites `nodes`, which update the window `old` to `new`, to update `whole` as well.

    Returns the new nodes and the updated array.
    """
    chain, done = updates_between(nodes, old, new, cut), list[Any]()
    read = set(free_variables(node for node in nodes if node not in chain))
    for node in nodes:
        if node not in chain:
            done.append(node)
            continue
        window, own = chain[node], fields | {"origin": node.origin}
        if isinstance(node, Loop):
            loop, whole = _carrying_whole(node, window, cut, whole, index, fields)
            done.append(loop)
        elif passes_on(node):  # a barrier would make XLA copy the window
            done.append(identity_op(node.inputs[0], window, **own))
            continue
        elif node.primitive is primitives.scan_p:
            ops, whole = _scanning_whole(node, window, cut, whole, index)
            done += ops
        elif compat.BARRIERS_STOP_FUSION or read.isdisjoint(chain.values()):
            args = whole, index, *node.inputs[1:]
            ops, (whole,) = emit(_write_once, args, (cut, node.operation), **own)
            done += ops
        else:  # without a barrier, XLA would copy the whole array for the update's readers
            ops, (whole,) = emit(Cut.put, (whole, index, window), (cut,), **own)
            done += [node, *ops]
            continue
        done += take_ops(cut, whole, index, window, **own)
    if not chain:
        putting, (whole,) = emit(Cut.put, (whole, index, new), (cut,), **fields)
        done += putting
    return done, whole


def updates_between(nodes: Sequence[Node], old: Var, new: Atom, cut: Cut) -> dict[Node, Var]:
    """Returns the nodes that lead from `old` to `new`, last first, each with its new window.

    It returns none unless all can be applied to the whole array.
    """
    made_by, chain, value = producers(nodes), {}, new
    while value is not old:
        if not isinstance(value, Var) or value not in made_by:
            return {}
        chain[made_by[value]] = value
        value = _updated(made_by[value], value, cut)
    return chain


def _updated(node: Node, window: Var, cut: Cut) -> Atom | None:
    """Returns the operand that `window` is an update of, if `node` can write through to it."""
    position = node.outputs.index(window)
    if is_outer_loop(node) and cut.size:
        result, is_flat = node.results[position], not any(map(is_outer_loop, node.ops))
        is_update = updated_value(result.value, producers(node.ops)) is result.replaces
        return node.operands[result.replaces] if is_flat and is_update else None
    if not isinstance(node, Op):
        return None
    if node.primitive is primitives.scan_p and cut.size and cut.axis and not node.effects:
        operand = updated_operands(node).get(position)
        return None if operand is None else node.inputs[operand]
    return node.inputs[0] if passes_on(node) or _can_write(node, cut) else None


def _carrying_whole(
    loop: Loop, window: Var, cut: Cut, whole: Atom, index: Atom, fields: Mapping[str, Any]
) -> tuple[Loop, Var]:
    """Returns `loop` carrying the whole array in place of the window, and its last value."""
    result = loop.results[loop.outputs.index(window)]
    old, own_index, binder = result.replaces, Var(index.aval), Var(whole.aval)
    ops, new = written_through(loop.ops, old, result.value, cut, binder, own_index, **fields)
    ops = [*take_ops(cut, binder, own_index, old, **fields), *ops]
    carried = Result(new, "last", Var(whole.aval), replaces=binder)
    results = tuple(carried if each is result else each for each in loop.results)
    operands = {own_index: index, **loop.operands, binder: whole}
    del operands[old]
    return loop.bound_to(operands, ops=tuple(ops), results=results), carried.output


def _scanning_whole(
    scan: Op, window: Var, cut: Cut, whole: Atom, index: Atom
) -> tuple[list[Op], Var]:
    """Rewrites a scan over layers to take `whole` for its window. Returns the ops and new array."""
    result = scan.outputs.index(window)
    operand, after = updated_operands(scan)[result], Var(whole.aval)
    args = index, *(whole if i == operand else x for i, x in enumerate(scan.inputs))
    with scan.operation.eqn.ctx.manager:
        ops, values = emit(
            _over_entries, args, (scan.operation, result, operand, cut), **like(scan)
        )
    outputs = [after if var is window else var for var in scan.outputs]
    return defining(outputs, values, ops, **like(scan)), after


def _over_entries(
    scan: Operation, result: int, operand: int, cut: Cut, index: Any, *operands: Any
) -> list[Any]:
    body, within = from_jaxpr(scan.eqn.params["jaxpr"]), cut._replace(axis=cut.axis - 1)
    entry = with_length(body.inputs[operand].aval, within.axis, operands[operand].shape[cut.axis])
    run = as_function(on_whole(body, {result: (operand, Var(entry))}, within, scan))
    return scan_like(scan.eqn, lambda *args: run(*args, index), operands)


def on_whole(
    body: Region, wholes: Mapping[int, tuple[int, Var]], cut: Cut, scan: Operation
) -> Region:
    """Rewrites a scan's `body` to update full arrays, with the window's index as its last input.

    `wholes` maps the position of each output that is a window to the position of the matching
    input, and to the variable for the full array.
    """
    index, origin = Var(jax.core.ShapedArray((), jnp.int32)), scan.eqn.source_info.traceback
    inputs, ops, outputs = list(body.inputs), list(body.ops), list(body.outputs)
    fields = {"origin": Origin(traceback=origin)}
    for result, (operand, whole) in wholes.items():
        old = inputs[operand]
        ops, new = written_through(ops, old, outputs[result], cut, whole, index, **fields)
        ops = [*take_ops(cut, whole, index, old, **fields), *ops]
        inputs[operand], outputs[result] = whole, new
    return Region((*inputs, index), tuple(needed(ops, outputs)), tuple(outputs))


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
    """Writes behind a barrier, or XLA would fuse the update into each reader and copy the array."""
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
