"""Keeps the weights of a differentiated scan from being copied for each micro-batch."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.convert import identity_op, only_results, replacing, scan_like
from jipu.ir.ops import Op, Operation, dependents, like, variables


def with_weights_apart(ops: Sequence[Op], varying: set[Var]) -> list[Op]:
    """Splits the `ys` that depend only on weights into scans of their own.

    JAX returns a block's weights as residuals if the block contains another scan. Once split off,
    they are recomputed for the backward pass instead of being stashed. This removes them from
    `varying`.
    """
    done = []
    for op in ops:
        is_scan = op.primitive is primitives.scan_p and not op.effects
        fixed = _fixed_results(op, varying) if is_scan and varying.issuperset(op.outputs) else []
        others = [var for var in op.outputs if var not in fixed]
        apart = [new for var in fixed for new in _apart(op, var)]
        if fixed and varying.isdisjoint(var for each in apart for var in variables(each.inputs)):
            varying.difference_update(fixed)
            rest = only_results(op, others)
            varying.update(var for each in rest for var in each.outputs)
            done += [*apart, *rest]
        else:
            done.append(op)
    return done


def _fixed_results(scan: Op, varying: Collection[Var]) -> list[Var]:
    constants, carried = compat.scan_layout(scan.params)
    body = scan.params["jaxpr"].jaxpr
    pairs = zip(body.invars, scan.inputs, strict=True)
    changing = {binder for binder, x in pairs if isinstance(x, Var) and x in varying}
    changing.update(body.invars[constants:][:carried])
    for eqn in body.eqns:
        changing.update(() if changing.isdisjoint(variables(eqn.invars)) else eqn.outvars)
    results = list(zip(body.outvars, scan.outputs, strict=True))[carried:]
    return [
        var for x, var in results if isinstance(x, Var) and x not in changing and x.aval.ndim > 1
    ]


def _apart(scan: Op, result: Var) -> list[Op]:
    body = scan.params["jaxpr"].jaxpr
    value = body.outvars[scan.outputs.index(result)]
    for binder, operand in zip(body.invars, scan.inputs, strict=True):
        if binder is value and operand.aval == result.aval:
            return [identity_op(operand, result, **like(scan))]
    return only_results(scan, [result])


def reading_in_place(ops: Iterable[Op], transposed: Mapping[Var, Op]) -> list[Op]:
    """Makes scans index their weights directly, instead of scanning a `transposed` copy.

    `nn.scan` and `nnx.scan` make that copy for layers that are stacked on an axis other than 0.
    """
    done = []
    for op in ops:
        start = sum(compat.scan_layout(op.params)) if op.primitive is primitives.scan_p else None
        stacks = list(enumerate(op.inputs))[start:] if start is not None else ()
        own = {i: transposed[x] for i, x in stacks if isinstance(x, Var) and x in transposed}
        if not own:
            done.append(op)
            continue
        orders = tuple((i, tuple(each.params["permutation"])) for i, each in own.items())
        args = [own[i].inputs[0] if i in own else x for i, x in enumerate(op.inputs)]
        done += replacing(op, _indexing, op.operation, orders, args=args)
    return done


def transposed_weights(ops: Sequence[Op], varying: Iterable[Var]) -> dict[Var, Op]:
    """Returns the ops that move another axis of a weight to the front, by their results."""
    changing = dependents(ops, varying)
    moving = (op for op in ops if op.primitive is primitives.transpose_p)
    return {
        op.outputs[0]: op
        for op in moving
        if op.outputs[0] not in changing and op.params["permutation"][0]
    }


def _indexing(scan: Operation, orders: Sequence[tuple[int, Sequence[int]]], *args: Any) -> Any:
    def body(*own: Any) -> Any:
        entries = list(own)
        for i, order in orders:
            entry = jax.lax.dynamic_index_in_dim(
                args[i], own[i], order[0], allow_negative_indices=False
            )
            entries[i] = entry.transpose(order).squeeze(0)
        return core.jaxpr_as_fun(scan.eqn.params["jaxpr"])(*entries)

    numbers = jnp.arange(scan.eqn.params["length"], dtype=jnp.int32)
    return scan_like(
        scan.eqn, body, [numbers if i in dict(orders) else x for i, x in enumerate(args)]
    )
