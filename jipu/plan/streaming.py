"""Splits outer code that uses host memory, such as an optimizer update, into small tasks.

The device then holds only a fraction of the offloaded arrays at once. Each task handles a few
leaves, and a leaf that is a large part of the data is handled in pieces.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

from jipu.ir.axes import primitive_rule
from jipu.ir.convert import emit, identity_op, zeros_ops
from jipu.ir.cost import has_contraction, size_bytes, total_bytes
from jipu.ir.ops import Atom, Op, Operation, free_variables, rename, substitute, variables
from jipu.ir.primitives import ELEMENTWISE
from jipu.ir.slicing import Slice, slice_ops
from jipu.plan.drafts import Draft
from jipu.plan.offload import by_weights
from jipu.plan.outer import leaves_of, rounds
from jipu.plan.writer import Writer

# A task reads about 1 / _PARTS of what its IPU keeps in host memory.
_PARTS = 16
# A smaller leaf is not split, since the host copies each piece and makes several calls for it.
_WORTH_CUTTING = 1 << 18


class Streamer:
    """Splits a draft that uses host memory into drafts that each need a little of it.

    `keep` holds the values that are read after `drafts`. Without `cuts_leaves`, no leaf is split.
    """

    def __init__(
        self,
        writer: Writer,
        constants: dict[Var, Any],
        drafts: Sequence[Draft],
        keep: Collection[Var],
        cuts_leaves: bool,
    ) -> None:
        self._writer, self._constants, self._cuts_leaves = writer, constants, cuts_leaves
        self._reads = Counter(v for d in drafts for op in d.ops for v in variables(op.inputs))
        self._reads.update(keep)

    def streams(self, draft: Draft) -> bool:
        touched = (v for op in draft.ops for v in (*variables(op.inputs), *op.outputs))
        return draft.kind == "outer" and bool(self._hosted(touched))

    def __call__(self, draft: Draft) -> list[Draft]:
        leaves = [(leaf, self._traffic(leaf)) for leaf in leaves_of(draft.ops)]
        share = max(_WORTH_CUTTING, self._traffic(draft.ops) // _PARTS)
        arrays = self._hosted([*free_variables(draft.ops), *self._results(draft.ops)])
        most = min(share, max((size_bytes(var.aval) for var in arrays), default=0))
        done: list[Draft] = []
        waiting: list[Op] = []
        held = 0
        for leaf, size in leaves:
            is_model = size > 0 and any(map(has_contraction, leaf))
            is_large = size > share and self._cuts_leaves
            if waiting and size and (is_model or is_large or (held and held + size > most)):
                done.append(replace(draft, ops=tuple(waiting)))
                waiting, held = [], 0
            if is_model:
                parts = by_weights(leaf, set(self._hosted(free_variables(leaf))))
                done += [replace(draft, ops=tuple(part)) for part in parts]
            elif is_large:
                done += self._in_pieces(
                    replace(draft, ops=tuple(leaf)), math.ceil(2 * size / share)
                )
            else:
                waiting, held = [*waiting, *leaf], held + size
        return [*done, replace(draft, ops=tuple(waiting))] if waiting else done

    def _hosted(self, values: Iterable[Var]) -> list[Var]:
        return [var for var in values if self._writer.is_hosted(var)]

    def _traffic(self, ops: Sequence[Op]) -> int:
        """Returns the bytes that `ops` fetch or the bytes that they store, whichever is more."""
        fetched, stored = free_variables(ops), self._results(ops)
        return max(total_bytes(self._hosted(values)) for values in (fetched, stored))

    def _results(self, ops: Sequence[Op]) -> list[Var]:
        inside = Counter(var for op in ops for var in variables(op.inputs))
        return [var for op in ops for var in op.outputs if self._reads[var] > inside[var]]

    def _in_pieces(self, leaf: Draft, count: int) -> list[Draft]:
        hosted = self._hosted([*free_variables(leaf.ops), *self._results(leaf.ops)])
        shape = max(hosted, key=lambda var: var.aval.size).aval.shape
        done = []
        for ops in rounds(leaf.ops, lambda op: _is_local(op, shape)):
            part = replace(leaf, ops=tuple(ops))
            done += (self._pieces(part, shape, count) if _is_local(ops[0], shape) else []) or [part]
        return done

    def _pieces(self, chain: Draft, shape: tuple[int, ...], count: int) -> list[Draft]:
        """Returns drafts that run `chain` piece by piece, or [] if it is better left unsplit."""
        writer, results = self._writer, self._results(chain.ops)
        operands = [var for var in free_variables(chain.ops) if var.aval.shape == shape]
        arrays = [var for var in (*operands, *results) if var.aval.shape == shape]
        scalars = {var for op in chain.ops for var in op.outputs if not var.aval.shape}
        # Each device slices its own shard, so the axis must come after the sharded ones.
        specs = {writer.working_place(var, chain.stage.ipus).spec for var in arrays}
        first = max(map(len, specs), default=0)
        axis = max(range(first, len(shape)), key=lambda i: min(shape[i], count), default=None)
        reads_totals = any(not scalars.isdisjoint(variables(op.inputs)) for op in chain.ops)
        if axis is None or shape[axis] < 2 or reads_totals or not self._hosted(arrays):
            return []
        if shape[axis] > np.iinfo(np.int32).max:  # a piece's offset is an int32
            return []
        cutter = _Cutter(writer, self._constants, chain, axis, operands, results)
        length = math.ceil(shape[axis] / count)
        starts = range(0, shape[axis], length)
        drafts = [d for at in starts for d in cutter.piece(at, min(at + length, shape[axis]))]
        return [*drafts, *cutter.finish()]


def side_by_side(groups: Sequence[Sequence[Draft]]) -> list[Draft]:
    """Interleaves the drafts of `groups` across IPUs that do not depend on one another.

    The host waits for each fetch, so it would otherwise keep only one IPU busy.
    """
    batches: list[list[Sequence[Draft]]] = [[]]
    made: set[Var] = set()
    for group in groups:
        ops = [op for draft in group for op in draft.ops]
        is_busy = any(other[0].stage.ipu == group[0].stage.ipu for other in batches[-1])
        if is_busy or any(op.effects for op in ops) or not made.isdisjoint(free_variables(ops)):
            batches.append([])
            made = set()
        batches[-1].append(group)
        made.update(var for op in ops for var in op.outputs)
    turns = (turn for batch in batches for turn in itertools.zip_longest(*batch))
    return [draft for turn in turns for draft in turn if draft]


def _is_local(op: Op, shape: tuple[int, ...]) -> bool:
    """Returns whether `op` can run piece by piece on arrays of this shape."""
    name, shapes = op.primitive.name, {atom.aval.shape for atom in op.inputs}
    if primitive_rule(op.operation.eqn).combiner:
        return len(op.inputs) == 1 and shapes == {shape} and not op.outputs[0].aval.shape
    if not op.inputs or [var.aval.shape for var in op.outputs] != [shape]:
        return False
    if name == "broadcast_in_dim":
        return shapes == {()}
    return name in ELEMENTWISE | {"name", "stop_gradient"} and shapes <= {shape, ()}


class _Cutter:
    """Rewrites a chain of ops to run on one piece of its arrays at a time.

    The host slices and concatenates its own arrays. Device arrays are read and written in place.
    """

    def __init__(
        self,
        writer: Writer,
        constants: dict[Var, Any],
        chain: Draft,
        axis: int,
        operands: Sequence[Var],
        results: Sequence[Var],
    ) -> None:
        self._writer, self._constants, self._chain = writer, constants, chain
        self._axis, self._operands, self._results = axis, operands, results
        self._fields: dict[str, Any] = {"origin": chain.ops[0].origin, "stage": chain.stage}
        self._stored: dict[Var, list[Var]] = {v: [] for v in results if writer.is_hosted(v)}
        self._latest: dict[Var, Atom] = {}  # the other results, as computed so far
        # A result on the device overwrites an operand, whose later pieces are then read from that
        # result. This maps the operand to the result.
        self._heirs: dict[Var, Var] = {}
        for var in (var for var in results if var.aval.shape and var not in self._stored):
            alike = [v for v in operands if v.aval == var.aval and not writer.is_hosted(v)]
            alike.sort(key=lambda v, new=var: writer.label(v).name != writer.label(new).name)  # type: ignore[misc]
            if donor := next((v for v in alike if v not in self._heirs), None):
                self._heirs[donor], self._latest[var] = var, donor

    def piece(self, start: int, stop: int) -> list[Draft]:
        # The first piece has its own program, since it may be unable to donate its operands.
        at: Atom = Literal(np.int32(0), ShapedArray((), np.int32))
        if start:
            self._constants[at := Var(at.aval)] = np.int32(start)
        cuts: list[Op] = []
        ops: list[Op] = []
        names: dict[Var, Atom] = {}
        for var in self._operands:
            if self._writer.is_hosted(var):
                cutting, names[var] = slice_ops(Slice(var, self._axis, start, stop), **self._fields)
                cuts += cutting
                self._writer.label_like(names[var], var, self._chain.stage.ipus)
            else:
                whole = self._latest[self._heirs[var]] if var in self._heirs else var
                names[var] = self._emit(ops, _take, (whole, at), self._axis, stop - start)
        for op in self._chain.ops:
            (old,) = op.outputs
            new = Slice(old, self._axis, start, stop).fresh() if old.aval.shape else Var(old.aval)
            inputs, params = substitute(op.inputs, names), dict(op.params)
            params |= {"shape": new.aval.shape} if "shape" in params else {}
            eqn = op.operation.eqn.replace(invars=list(inputs), outvars=[new], params=params)
            ops.append(replace(op, operation=Operation(eqn), inputs=inputs, outputs=(new,)))
            names[old] = new
            if old in self._results:
                self._collect(op, new, at, ops)
        drafts = (("parting", cuts), ("outer", ops))
        return [replace(self._chain, kind=kind, ops=tuple(own)) for kind, own in drafts if own]

    def finish(self) -> list[Draft]:
        joins, names = [], []
        for var, pieces in self._stored.items():
            (op,), (whole,) = emit(_join, pieces, (self._axis,), **self._fields)
            joins.append(rename(op, {whole: var}))
        for var, value in self._latest.items():
            names.append(identity_op(value, var, **self._fields))
        drafts = (("outer", names), ("parting", joins))
        return [replace(self._chain, kind=kind, ops=tuple(own)) for kind, own in drafts if own]

    def _collect(self, op: Op, piece: Var, at: Atom, ops: list[Op]) -> None:
        (var,) = op.outputs
        so_far = self._latest.get(var)
        if var in self._stored:
            self._stored[var].append(piece)
            self._writer.label_like(piece, var, self._chain.stage.ipus)
        elif not var.aval.shape:
            combine = getattr(jax.lax, primitive_rule(op.operation.eqn).combiner or "")
            self._latest[var] = self._emit(ops, combine, (so_far, piece)) if so_far else piece
        else:
            if so_far is None:
                ops += zeros_ops(so_far := Var(var.aval), **self._fields)
            self._latest[var] = self._emit(ops, _put, (so_far, piece, at), self._axis)
            self._writer.label_like(self._latest[var], var, self._chain.stage.ipus)

    def _emit(self, ops: list[Op], function: Any, args: Sequence[Atom], *static: Any) -> Atom:
        made, (value,) = emit(function, args, static, **self._fields)
        ops += made
        return value


def _take(axis: int, length: int, whole: Any, at: Any) -> Any:
    return jax.lax.dynamic_slice_in_dim(whole, at, length, axis, allow_negative_indices=False)


def _put(axis: int, whole: Any, piece: Any, at: Any) -> Any:
    return jax.lax.dynamic_update_slice_in_dim(whole, piece, at, axis, allow_negative_indices=False)


def _join(axis: int, *pieces: Any) -> Any:
    return jax.lax.concatenate(pieces, axis)
