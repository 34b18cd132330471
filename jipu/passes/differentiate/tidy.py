"""Simplifies the ops that JAX's autodiff emits. Each rewrite saves a copy and changes no value.

It drops roundings that do nothing and reshapes that cancel, and rewrites a weight's gradient:

    (dy.T @ x).T    ->    x.T @ dy
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.convert import as_body, emit, from_jaxpr
from jipu.ir.ops import Atom, Op, Operation, Region, needed, nested_eqns, rewire, substitute
from jipu.mesh.grid import inner_axes
from jipu.passes.differentiate.linear import is_reshaping


def tidy(region: Region) -> Region:
    names: dict[Var, Atom] = {}
    made_by: dict[Var, Op] = {}
    ops: list[Op] = []
    is_sharded = bool(inner_axes(jax.sharding.get_abstract_mesh()))
    for op in (rewire(op, names) for op in region.ops):
        source = made_by.get(op.inputs[0]) if op.inputs and isinstance(op.inputs[0], Var) else None
        if _rounds_nothing(op, source):
            names[op.outputs[0]] = op.inputs[0]
        elif source is not None and _undoes(op, source):
            names[op.outputs[0]] = source.inputs[0]
        elif source is not None and _is_weight_gradient(source, op):
            params = source.params
            sharding = params["out_sharding"] and op.outputs[0].aval.sharding
            settings = params["precision"], params["preferred_element_type"], is_sharded, sharding
            with source.operation.eqn.ctx.manager:
                direct, (names[op.outputs[0]],) = emit(
                    _outer, source.inputs, settings, origin=op.origin
                )
            # Inside a scan, only an equation's own source tells a report where it was written.
            written = op.operation.eqn.source_info
            eqns = (each.operation.eqn.replace(source_info=written) for each in direct)
            ops += [replace(x, operation=Operation(e)) for x, e in zip(direct, eqns, strict=True)]
        else:
            ops.append(_with_tidy_body(op))
            made_by.update(dict.fromkeys(op.outputs, op))
    outputs = substitute(region.outputs, names)
    return Region(region.inputs, tuple(needed(ops, outputs)), outputs)


def _with_tidy_body(op: Op) -> Op:
    """Tidies inside a scan or checkpoint, where a scanned model's backward pass is."""
    eqn = op.operation.eqn
    if op.primitive not in (primitives.scan_p, primitives.remat_p) or op.effects:
        return op
    if not any(inner.primitive.name in ("transpose", "squeeze") for inner in nested_eqns(eqn)):
        return op
    closed = compat.closed(given := eqn.params["jaxpr"])
    body = as_body(tidy(from_jaxpr(closed, lambda _: None)))
    params = eqn.params | {"jaxpr": body if closed is given else body.jaxpr}
    return replace(op, operation=Operation(eqn.replace(params=params)))


def _rounds_nothing(op: Op, source: Op | None) -> bool:
    """Returns whether `op` is a `reduce_precision` from `jax.checkpoint` that does nothing.

    Rounding a residual to its own dtype matters only if XLA holds it in a wider one. XLA does not
    do that for 32 bits or more, or for a matmul's stored result.
    """
    if op.primitive is not primitives.reduce_precision_p:
        return False
    own = jnp.finfo(op.outputs[0].aval.dtype)
    is_stored = own.bits >= 32 or (
        source is not None and source.primitive is primitives.dot_general_p
    )
    return is_stored and op.params == {"exponent_bits": own.nexp, "mantissa_bits": own.nmant}


def _undoes(op: Op, source: Op) -> bool:
    """Returns whether `op` restores the shape that `source` changed."""
    return is_reshaping(op) and is_reshaping(source) and op.outputs[0].aval == source.inputs[0].aval


def _is_weight_gradient(product: Op, op: Op) -> bool:
    """Returns whether `op` is `(cotangent.T @ x).T`, JAX's form of the gradient of `x @ w`."""
    if (
        op.primitive is not primitives.transpose_p
        or product.primitive is not primitives.dot_general_p
    ):
        return False
    leading = tuple(tuple(range(atom.aval.ndim - 1)) for atom in product.inputs)
    contracted, batch = product.params["dimension_numbers"]
    is_outer = tuple(map(tuple, contracted)) == leading and not batch[0]
    # An algorithm may round its two operands differently, so they could not be swapped.
    can_swap = isinstance(product.params["precision"], tuple | None)
    return is_outer and can_swap and tuple(op.params["permutation"]) == (1, 0)


def _outer(
    precision: Any, dtype: Any, is_sharded: bool, sharding: Any, cotangent: Any, x: Any
) -> Any:
    """Computes `x.T @ cotangent` on matrices. With more axes XLA would copy to transpose."""
    if not is_sharded:  # merging axes that a mesh splits could make XLA gather them
        x, cotangent = (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) for a in (x, cotangent))
    precision = precision[::-1] if isinstance(precision, tuple) else precision
    leading = tuple(range(x.ndim - 1))
    axes = (leading, leading), ((), ())
    return jax.lax.dot_general(x, cotangent, axes, precision, dtype, out_sharding=sharding)
