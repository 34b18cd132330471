"""Says which ops a sum may be moved across. An op that is not recognised here is not linear."""

from __future__ import annotations

import jax.numpy as jnp
from jax.extend.core import primitives

from jipu.ir.ops import Op


def is_addition(op: Op) -> bool:
    """Returns whether `op` adds floats of one shape. Integers wrap, so their sums stay in place."""
    if op.primitive.name not in ("add", "add_any"):
        return False
    aval = op.outputs[0].aval
    is_alike = all(x.aval.shape == aval.shape for x in op.inputs)
    return is_alike and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_reshaping(op: Op) -> bool:
    """Returns whether `op` changes only a shape, as a sum over axes of size one does."""
    name = op.primitive.name
    if name == "reshape":
        return op.params["dimensions"] is None
    is_known = name in ("squeeze", "broadcast_in_dim", "reduce_sum")
    return is_known and op.inputs[0].aval.size == op.outputs[0].aval.size > 0


def is_widening(op: Op) -> bool:
    """Returns whether `op` casts floats to a type that holds every one of them exactly."""
    if op.primitive is not primitives.convert_element_type_p:
        return False
    dtypes = op.inputs[0].aval.dtype, op.outputs[0].aval.dtype
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return False
    old, new = map(jnp.finfo, dtypes)
    return old.nmant <= new.nmant and old.maxexp <= new.maxexp and old.minexp >= new.minexp


def is_bfloat16_rounding(op: Op) -> bool:
    """Returns whether `op` casts float32 to bfloat16, which loses digits but keeps the range."""
    is_cast = op.primitive is primitives.convert_element_type_p
    dtypes = [atom.aval.dtype for atom in (*op.inputs, *op.outputs)]
    return is_cast and dtypes == [jnp.float32, jnp.bfloat16]
