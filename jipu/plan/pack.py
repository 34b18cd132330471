"""Packs small values that pass between the same tasks into one buffer.

Dispatch takes time for each buffer, however small it is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Var
from jax.sharding import AbstractMesh, Mesh

from jipu import compat
from jipu.ir.convert import emit
from jipu.ir.cost import size_bytes
from jipu.ir.ops import Op, free_variables, rename, variables
from jipu.mesh.grid import inner_axes
from jipu.plan.drafts import Draft

# Up to this many bytes, copying a value twice costs less than giving it a buffer of its own.
SMALL = 16 * 1024


def is_small(aval: Any) -> bool:
    return 0 < size_bytes(aval) <= SMALL and not aval.weak_type and not compat.is_key(aval)


def may_pack(mesh: Mesh | AbstractMesh | None) -> bool:
    """Returns whether packing is allowed. It would gather values sharded within a stage."""
    return not inner_axes(mesh)


def pack(drafts: Sequence[Draft], keep: Collection[Var]) -> list[Draft]:
    """Packs small values that have the same producer, type and readers into one vector."""
    read_by = defaultdict(list)
    for position, draft in enumerate(drafts):
        for var in free_variables(draft.ops):
            read_by[var].append(position)
    groups = defaultdict(list)
    for position, draft in enumerate(drafts):
        for op in draft.ops:
            for var in op.outputs:
                if var in read_by and var not in keep and is_small(var.aval):
                    groups[position, tuple(read_by[var]), var.aval.dtype].append((var, op))

    packing: dict[int, list[Op]] = defaultdict(list)
    unpacking: dict[int, dict[Var, list[Op]]] = defaultdict(dict)
    for (producer, users, _), members in groups.items():
        if any(drafts[position].stage.group for position in (producer, *users)):
            continue  # they may be split over the IPUs
        crosses = any(drafts[user].stage.ipu != drafts[producer].stage.ipu for user in users)
        if len(members) >= (2 if crosses else 4):
            values = [var for var, _ in members]
            ops, (vector,) = emit(join, values, origin=members[0][1].origin)
            packing[producer] += ops
            taken = unpack(vector, values, origin=members[0][1].origin)
            for user in users:
                unpacking[user].update(zip(values, taken, strict=True))
    return [
        replace(draft, ops=(*before_first_use(draft.ops, unpacking[i]), *packing[i]))
        for i, draft in enumerate(drafts)
    ]


def join(*values: Any) -> Any:
    return jax.lax.concatenate([value.reshape(-1) for value in values], 0)


def unpack(vector: Var, outputs: Sequence[Var], **fields: Any) -> list[list[Op]]:
    """Returns, for each of `outputs`, the ops that take it out of a vector built by `join`."""
    taken, start = [], 0
    for output in outputs:
        ops, (value,) = emit(
            _part, (vector,), (start, output.aval.size, output.aval.shape), **fields
        )
        taken.append([rename(op, {value: output}) for op in ops])
        start += output.aval.size
    return taken


def before_first_use(ops: Sequence[Op], made_by: dict[Var, list[Op]]) -> list[Op]:
    """Inserts the ops that `made_by` lists for each variable just before its first use in `ops`."""
    waiting = dict(made_by)
    merged: list[Op] = []
    for op in ops:
        merged += [producer for var in variables(op.inputs) for producer in waiting.pop(var, ())]
        merged.append(op)
    return merged


def _part(start: int, size: int, shape: tuple[int, ...], vector: Any) -> Any:
    return jax.lax.slice(vector, (start,), (start + size,)).reshape(shape)
