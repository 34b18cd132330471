"""Adds each layer's gradient to its sum inside the backward scan.

The scan would otherwise stack them first, in a second array as large as the stage's weights.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.convert import emit, identity_op
from jipu.ir.ops import Op, Operation, free_variables, needed, readers
from jipu.mesh.rebind import rebound
from jipu.plan.drafts import Draft
from jipu.plan.loop import DraftedLoop


def sum_inside_scans(loop: DraftedLoop, on_mesh: bool) -> DraftedLoop:
    if not any(op.primitive is primitives.scan_p for draft in loop.drafts for op in draft.ops):
        return loop
    befores = {total.before for total in loop.totals}
    wanted = {
        *(t.after for t in loop.totals),
        *(v for d in loop.drafts for v in free_variables(d.ops)),
    }
    return replace(
        loop, drafts=tuple(_summing(draft, befores, wanted, on_mesh) for draft in loop.drafts)
    )


def _summing(
    draft: Draft, befores: Collection[Var], wanted: Collection[Var], on_mesh: bool
) -> Draft:
    read_at = readers(draft.ops)

    def addition(var: Var) -> Op | None:
        """The op that adds `var`, perhaps widened, to a total, if nothing else reads it."""
        if var in wanted or len(read_at.get(var, ())) != 1:
            return None
        reader = draft.ops[read_at[var][0]]
        if reader.primitive is primitives.convert_element_type_p:
            return addition(reader.outputs[0])
        is_sum = reader.primitive is primitives.add_p and isinstance(reader.inputs[0], Var)
        return reader if is_sum and reader.inputs[0] in befores else None

    ops: list[Op] = []
    replaced: set[Op] = set()
    for op in (op for op in draft.ops if op not in replaced):
        sums = {}
        if op.primitive is primitives.scan_p and not op.effects:
            ys = range(compat.scan_layout(op.params)[1], len(op.outputs))
            sums = {i: add for i in ys if (add := addition(op.outputs[i]))}
        if not sums:
            ops.append(op)
            continue
        replaced.update(sums.values())
        fields = {"origin": op.origin, "stage": op.stage, "phase": op.phase}
        operands = (*op.inputs, *(add.inputs[0] for add in sums.values()))
        scanning, results = emit(_scan, operands, (op.operation, tuple(sums), on_mesh), **fields)
        outputs = (sums[i].outputs[0] if i in sums else var for i, var in enumerate(op.outputs))
        ops += [*scanning, *map(functools.partial(identity_op, **fields), results, outputs)]
    return replace(draft, ops=tuple(needed(ops, wanted))) if replaced else draft


def _scan(scan: Operation, summed: tuple[int, ...], on_mesh: bool, *args: Any) -> list[Any]:
    params, count = scan.eqn.params, len(scan.eqn.invars)
    constants, carried = compat.scan_layout(params)

    body = (rebound if on_mesh else core.jaxpr_as_fun)(params["jaxpr"])

    def trip(state: Any, entries: Any) -> Any:
        (carry, totals), (index, xs) = state, entries
        results = dict(enumerate(body(*args[:constants], *carry, *xs)))
        totals = {i: _add_at(total, index, results.pop(i)) for i, total in totals.items()}
        return ([results.pop(i) for i in range(carried)], totals), results

    first = (
        list(args[constants : constants + carried]),
        dict(zip(summed, args[count:], strict=True)),
    )
    xs = jnp.arange(params["length"], dtype="int32"), args[constants + carried : count]
    settings = {name: params[name] for name in ("length", "reverse", "unroll")}
    (carry, totals), ys = jax.lax.scan(trip, first, xs, **settings)
    return [*carry, *(value for _, value in sorted((totals | ys).items()))]


def _add_at(total: Any, index: Any, value: Any) -> Any:
    entry = jax.lax.dynamic_index_in_dim(total, index, keepdims=False, allow_negative_indices=False)
    added = entry + value.astype(total.dtype)
    return jax.lax.dynamic_update_index_in_dim(total, added, index, 0, allow_negative_indices=False)
