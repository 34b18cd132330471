"""Gives the axis rules of ops that move entries along an axis, or write at a known position.

`axes.py` cannot split such an axis, since each part of the result depends on its position. Here
ranges of the result map to ranges of the operands:

    slice [2:6]      operand 0 gives entries 2, 3, 4, 5
    concatenate      operand 0 gives all its entries, and then operand 1
    x.at[3].set(y)   every entry but 3 passes through
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jipu.ir.ops import Op, Operation
from jipu.ir.primitives import COPIES, UPDATES
from jipu.ir.static import Known, is_index, value_of

_MOVING = COPIES | {"rev"}


class Entries(NamedTuple):
    """Names a range of one operand's entries.

    An operand without the axis is repeated to fill it.
    """

    operand: int
    entries: range
    has_axis: bool = True


class Move(NamedTuple):
    """Says that one result is the concatenation of `runs`, with `finish` applied to it."""

    axis: int
    runs: tuple[Entries, ...]
    result_axis: int | None  # None if the op takes one entry and drops the axis
    result: int = 0

    @property
    def length(self) -> int:
        return sum(len(run.entries) for run in self.runs)

    def spans(self) -> Iterator[tuple[Entries, range]]:
        """Yields each run with the entries of the result that it fills."""
        ends = itertools.accumulate((len(run.entries) for run in self.runs), initial=0)
        return zip(self.runs, itertools.starmap(range, itertools.pairwise(ends)), strict=True)


class Write(NamedTuple):
    """Says that the result equals operand 0, except for the entries in `window`."""

    axis: int
    window: range
    update: int  # the operand that is written
    update_axis: int | None  # its axis for the window, unless that is dropped


def moves_of(op: Op, known: Known) -> list[Move]:
    """Returns a `Move` for each axis along which `op` moves entries, and for each result."""
    name, params = op.primitive.name, op.params
    shape = op.inputs[0].aval.shape if op.inputs and name in _MOVING else ()

    def taking(axis: int, *entries: range) -> Move:
        return Move(axis, tuple(Entries(0, each) for each in entries), axis)

    if name not in _MOVING or not all(x.aval.size for x in (*op.inputs, *op.outputs)):
        return []
    if name in ("concatenate", "stack"):
        axis = params["axis" if name == "stack" else "dimension"]
        sizes = (1 if name == "stack" else x.aval.shape[axis] for x in op.inputs)
        runs = (Entries(i, range(size), name != "stack") for i, size in enumerate(sizes))
        return [Move(axis, tuple(runs), axis)]
    if name in ("split", "unstack"):
        axis, lengths = params["axis"], params.get("sizes") or [1] * len(op.outputs)
        ends = enumerate(itertools.pairwise(itertools.accumulate(map(int, lengths), initial=0)))
        kept = axis if name == "split" else None
        return [Move(axis, (Entries(0, range(*pair)),), kept, i) for i, pair in ends]
    if name == "slice":
        steps = params["strides"] or [1] * len(shape)
        taken = enumerate(map(range, params["start_indices"], params["limit_indices"], steps))
        return [taking(axis, entries) for axis, entries in taken if len(entries) < shape[axis]]
    if name == "rev":
        return [taking(axis, range(shape[axis])[::-1]) for axis in params["dimensions"]]
    if name == "tile":
        repeats = enumerate(params["reps"])
        return [taking(axis, *[range(shape[axis])] * n) for axis, n in repeats if n > 1]
    if name == "pad":
        moves = (_padding(axis, shape[axis], *x) for axis, x in enumerate(params["padding_config"]))
        return [move for move in moves if move]
    windows = ((axis, window_of(op, axis, known)) for axis in range(len(shape)))
    return [
        Move(axis, (Entries(0, window),), window_axis(op, axis))
        for axis, window in windows
        if window
    ] or _listed(op, known)


def writes_of(op: Op, known: Known) -> list[Write]:
    """Returns a `Write` for each axis on which `op` updates a known part of its first operand."""
    if op.primitive.name not in UPDATES:
        return []
    update = 1 if op.primitive.name == "dynamic_update_slice" else 2
    windows = ((axis, window_of(op, axis, known)) for axis in range(op.inputs[0].aval.ndim))
    return [
        Write(axis, window, update, window_axis(op, axis)) for axis, window in windows if window
    ]


def window_of(op: Op, axis: int, known: Known) -> range | None:
    """Returns the range that an indexing op touches, if it is a static, proper part of `axis`."""
    if (where := _index_at(op.operation, axis)) is None or not is_index(op.inputs[where[0]]):
        return None
    starts = np.unique(value_of(op.inputs[where[0]], known)[where[1]])
    windows = op.outputs[0] if op.primitive.name in _MOVING else op.inputs[1 + (where[1] != ())]
    size = 1 if (at := window_axis(op, axis)) is None else windows.aval.shape[at]
    room = op.inputs[0].aval.shape[axis] - size
    is_inside = len(starts) == 1 and room > 0 and 0 <= starts[0] <= room
    return range(int(starts[0]), int(starts[0]) + size) if is_inside else None


def window_axis(op: Op, axis: int) -> int | None:
    """Returns the axis of the slice or update that matches `axis` of the indexed array, if any."""
    if (n := op.params.get("dimension_numbers")) is None:
        return axis
    is_gather = op.primitive.name == "gather"
    dropped = (*(n.collapsed_slice_dims if is_gather else n.inserted_window_dims),)
    dropped += (*n.operand_batching_dims,)
    kept = n.offset_dims if is_gather else n.update_window_dims
    return None if axis in dropped else kept[axis - sum(other < axis for other in dropped)]


def shifted(operation: Operation, axis: int, shift: int, *operands: Any, **params: Any) -> Any:
    """Applies an indexing op with `shift` subtracted from its indices along `axis`."""
    position, column = _index_at(operation, axis) or (0, ())
    indices = jnp.asarray(operands[position])
    shifts = np.zeros((1,) * (indices.ndim - 1) + indices.shape[-1:], np.int64)
    shifts[column] = shift
    indices = indices - shifts.astype(indices.dtype) if shift else indices
    operands = (*operands[:position], indices, *operands[position + 1 :])
    return operation.eqn.primitive.bind(*operands, **operation.eqn.params | params)


def finish(operation: Operation, move: Move, entries: Any, *others: Any) -> Any:
    """Turns some of the `entries` that `move` names into that part of the op's result.

    `others` are the op's operands after the first.
    """
    name, params, axis = operation.eqn.primitive.name, operation.eqn.params, move.axis

    def but(values: Sequence[Any], own: Any) -> tuple[Any, ...]:
        return (*values[:axis], own, *values[axis + 1 :])

    if name == "slice":
        steps = params["strides"] or [1] * entries.ndim
        ends = but(params["start_indices"], 0), but(params["limit_indices"], entries.shape[axis])
        is_all = but(operation.eqn.outvars[0].aval.shape, 0) == but(entries.shape, 0)
        return entries if is_all else jax.lax.slice(entries, *ends, but(steps, 1))
    if name == "rev":
        return jax.lax.rev(entries, [other for other in params["dimensions"] if other != axis])
    if name == "tile":
        return jnp.tile(entries, but(params["reps"], 1))
    if name == "pad":
        return jax.lax.pad(entries, others[0], but(params["padding_config"], (0, 0, 0)))
    if name == "unstack":
        return entries.squeeze(axis)
    if name == "gather" and _is_list(operation):
        return jnp.moveaxis(entries, axis, move.result_axis or 0)
    if name in ("gather", "dynamic_slice"):
        sizes = but(params["slice_sizes"], entries.shape[axis])
        start = move.runs[0].entries.start
        return shifted(operation, axis, start, entries, *others, slice_sizes=sizes)
    return entries


def _padding(axis: int, size: int, low: int, high: int, inner: int) -> Move | None:
    """Returns the move of one padded axis. Negative padding, as in a gradient, drops entries."""
    kept = Entries(0, range(max(-low, 0), size - max(-high, 0)))
    before, after = (Entries(1, range(max(count, 0)), False) for count in (low, high))
    is_moved = (low or high) and kept.entries and not inner
    return Move(axis, (before, kept, after), axis) if is_moved else None


def _index_at(operation: Operation, axis: int) -> tuple[int, Any] | None:
    """Returns the operand that holds an op's indices along `axis`, and how to select those."""
    name, numbers = operation.eqn.primitive.name, operation.eqn.params.get("dimension_numbers")
    if name in ("dynamic_slice", "dynamic_update_slice"):
        return 1 + axis + (name == "dynamic_update_slice"), ()
    if numbers is None or (name != "gather" and name not in UPDATES) or _is_list(operation):
        return None
    indexed = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
    return (1, (..., indexed.index(axis))) if axis in indexed else None


def _is_list(operation: Operation) -> bool:
    """Returns whether the op is a gather of whole entries by a vector, as `x[rows]` is."""
    eqn = operation.eqn
    if eqn.primitive.name != "gather" or eqn.invars[1].aval.ndim != 2:
        return False
    n, shape = eqn.params["dimension_numbers"], eqn.invars[0].aval.shape
    axes = tuple(n.start_index_map)
    is_plain = len(axes) == 1 and axes == tuple(n.collapsed_slice_dims)
    sizes = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return is_plain and not n.operand_batching_dims and sizes == tuple(eqn.params["slice_sizes"])


def _listed(op: Op, known: Known) -> list[Move]:
    if not _is_list(op.operation) or not is_index(op.inputs[1]):
        return []
    numbers, rows = op.params["dimension_numbers"], value_of(op.inputs[1], known)[:, 0]
    (axis,) = numbers.start_index_map
    if not ((rows >= 0) & (rows < op.inputs[0].aval.shape[axis])).all():
        return []
    groups = np.split(rows.astype(int), np.flatnonzero(np.diff(rows) != 1) + 1)
    (kept,) = set(range(op.outputs[0].aval.ndim)).difference(numbers.offset_dims)
    return [Move(axis, tuple(Entries(0, range(each[0], each[-1] + 1)) for each in groups), kept)]
