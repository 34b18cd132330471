"""Adds each part of a gradient straight to its accumulator, so the gradient is never built.

JAX scatters an embedding's gradient into zeros, pads that of a slice, and has a scan stack or add
up those of its iterations. Each is a second array as large as the weight.

    acc += zeros.at[ids].add(rows)   ->   acc = acc.at[ids].add(rows)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jipu import compat
from jipu.frontend.loop_primitive import weighted_sum
from jipu.ir.convert import as_function, emit, identity_op, to_jaxpr
from jipu.ir.ops import Atom, Op, Operation, Origin, Region, needed, rename, variables
from jipu.mesh.rebind import rebound
from jipu.plan.addends import Addend, Finder, Sum, View
from jipu.plan.unroll import entry, scan_body


def add_up(
    ops: Sequence[Op],
    sums: Sequence[Sum],
    wanted: Collection[Atom],
    on_mesh: bool,
    skipped: Collection[Var] = (),
) -> list[Op]:
    """Returns `ops` with the updates of `sums` inserted, and with dead ops removed.

    The `wanted` values are still computed. The `skipped` variables are taken to be zero.
    """
    finder = Finder(ops, [*wanted, *(value for each in sums for value in each.values)], skipped)
    due: dict[int, list[tuple[int, Addend]]] = defaultdict(list)
    for number, each in enumerate(sums):
        for addend in finder.addends(each) or [Addend("none", -1, each.before, View(()))]:
            due[addend.position].append((number, addend))
    totals: list[Any] = [each.before for each in sums]
    decays = [each.decay for each in sums]
    done: list[Op] = []
    for position in range(-1, len(ops)):
        op, scanned = ops[max(0, position)], []
        fields: dict[str, Any] = {"origin": op.origin, "stage": op.stage}
        in_scan = [addend.kind in ("carry", "stack") for _, addend in due[position]]
        done += [op] if position >= 0 and not any(in_scan) else []
        for number, addend in due[position]:
            if decays[number] is not None and addend.kind != "dense":
                decaying, (totals[number],) = emit(
                    _decayed, (totals[number], decays[number]), **fields
                )
                done, decays[number] = done + decaying, None
            if addend.kind in ("carry", "stack"):
                scanned.append((number, addend))
        if scanned:
            done += _summing_scan(op, scanned, sums, totals, on_mesh)
        for number, addend in due[position]:
            if addend.kind in ("dense", "window", "scatter"):
                weights = variables(filter(None, (decays[number], sums[number].scale)))
                adding, totals[number] = _adding(op, addend, totals[number], weights, fields)
                done += adding
                decays[number] = None
    names = {}
    for each, total in zip(sums, totals, strict=True):
        if total is each.before:
            done.append(identity_op(total, each.after, origin=ops[-1].origin))
        else:
            names[total] = each.after
    roots = [*wanted, *(each.after for each in sums)]
    return needed([rename(op, names) for op in done], roots)


def _adding(
    op: Op, addend: Addend, total: Var, weights: Sequence[Var], fields: dict[str, Any]
) -> tuple[list[Op], Atom]:
    if addend.kind == "scatter":
        static: Any = op.operation, addend.view.shape
        ops, (after,) = emit(_scatter, (total, *op.inputs[1:], *weights), static, **fields)
    else:
        static = addend.view, addend.where
        ops, (after,) = emit(_add, (total, addend.value, *weights), static, **fields)
    return ops, after


def _decayed(total: Any, decay: Any) -> Any:
    return (decay * total.astype(jnp.float32)).astype(total.dtype)


def _add(view: View, corner: tuple[int, ...], total: Any, value: Any, *weights: Any) -> Any:
    decay, scale = (None, None, *weights)[-2:]
    value = value.transpose(view.order) if view.order else value
    if not corner:
        return weighted_sum(total, value.reshape(total.shape), decay, scale)
    whole, at = total.reshape(view.shape), list(map(np.int32, corner))
    part = jax.lax.dynamic_slice(whole, at, value.shape, allow_negative_indices=False)
    part = weighted_sum(part, value, None, scale)
    whole = jax.lax.dynamic_update_slice(whole, part, at, allow_negative_indices=False)
    return whole.reshape(total.shape)


def _scatter(
    scatter: Operation, shape: tuple[int, ...], total: Any, at: Any, rows: Any, scale: Any = None
) -> Any:
    names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
    settings = {name: scatter.eqn.params[name] for name in names}
    rows = (rows if scale is None else scale * rows.astype(jnp.float32)).astype(total.dtype)
    return jax.lax.scatter_add(total.reshape(shape), at, rows, **settings).reshape(total.shape)


def _summing_scan(
    scan: Op,
    scanned: Sequence[tuple[int, Addend]],
    sums: Sequence[Sum],
    totals: list[Any],
    on_mesh: bool,
) -> list[Op]:
    """Returns a scan that also carries the accumulators in `totals`, and updates that list."""
    fields = {"origin": scan.origin, "stage": scan.stage, "phase": scan.phase}
    views = tuple(
        (scan.outputs.index(addend.value), addend.view, sums[number].scale is not None)
        for number, addend in scanned
    )
    scales = filter(None, (sums[number].scale for number, _ in scanned))
    operands = (*scan.inputs, *(totals[number] for number, _ in scanned), *scales)
    ops, results = emit(_scan, operands, (scan.operation, views, on_mesh), **fields)
    summed = {addend.value: number for number, addend in scanned}
    for var, value in zip(scan.outputs, results, strict=True):
        if var in summed:
            totals[summed[var]] = value
        else:
            ops.append(identity_op(value, var, **fields))
    return ops


def _scan(
    scan: Operation, summed: tuple[tuple[int, View, bool], ...], on_mesh: bool, *args: Any
) -> list[Any]:
    """Runs the scan, and returns an updated accumulator for each result that is `summed`."""
    params, count = scan.eqn.params, len(scan.eqn.invars)
    constants, carried = compat.scan_layout(params)
    given = dict(zip((i for i, _, _ in summed), args[count:], strict=False))
    scales = args[count + len(summed) :]
    axes = {i: view.order.index(0) if view.order else 0 for i, view, _ in summed if i >= carried}
    body = _summing_body(scan, summed, [x.dtype for x in given.values()], axes, on_mesh)
    others = [i for i in range(carried) if i not in given]

    def iteration(state: dict[int, Any], entries: Any) -> Any:
        index, xs = entries
        own = [entry(state[i], index, axes[i]) if i in axes else state[i] for i in given]
        carry = (state[i] for i in others)
        results = dict(enumerate(body(*args[:constants], *carry, *xs, *own, *scales)))
        for i, axis in axes.items():
            results[i] = jax.lax.dynamic_update_index_in_dim(
                state[i], results[i], index, axis, allow_negative_indices=False
            )
        return {i: results.pop(i) for i in state}, results

    first = {i: args[constants + i] for i in others}
    first |= {i: given[i].reshape(view.shape) for i, view, _ in summed}
    xs = jnp.arange(params["length"], dtype="int32"), args[constants + carried : count]
    settings = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, ys = jax.lax.scan(iteration, first, xs, **settings)
    last |= {i: last[i].reshape(total.shape) for i, total in given.items()}
    return [value for _, value in sorted((last | ys).items())]


def _summing_body(
    scan: Operation, summed: Any, dtypes: Sequence[Any], axes: dict[int, int], on_mesh: bool
) -> Any:
    """Returns a body that also takes the accumulators, or their entries, and then the scales."""
    body, (constants, _) = scan_body(scan), compat.scan_layout(scan.eqn.params)
    sums, outputs = [], list(body.outputs)
    for (i, (shape, order), is_scaled), dtype in zip(summed, dtypes, strict=True):
        if i in axes:
            shape = (*shape[: axes[i]], *shape[axes[i] + 1 :])
            order = tuple(axis - 1 for axis in order if axis)
        before, outputs[i] = (Var(jax.core.ShapedArray(shape, dtype)) for _ in range(2))
        scale = Var(jax.core.ShapedArray((), jnp.float32)) if is_scaled else None
        order = () if order == tuple(sorted(order)) else order
        sums.append(Sum((body.outputs[i],), before, outputs[i], None, scale, order))
    skipped = {body.inputs[constants + i] for i, _, _ in summed if i not in axes}
    kept = [atom for atom, old in zip(outputs, body.outputs, strict=True) if atom is old]
    start = identity_op(sums[0].before, origin=Origin())  # in case the body has no op
    inputs = [var for var in body.inputs if var not in skipped]
    inputs += [*(each.before for each in sums), *filter(None, (each.scale for each in sums))]
    region = Region(
        tuple(inputs), tuple(add_up([start, *body.ops], sums, kept, on_mesh, skipped)), (*outputs,)
    )
    return rebound(to_jaxpr(region)) if on_mesh else as_function(region)
