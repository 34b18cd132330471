"""Chooses the dtypes in which values are summed, and finds 64-bit values that JAX would narrow."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jipu.errors import refusal
from jipu.ir.ops import nested_eqns


def summand(value: jax.Array, collect: str) -> jax.Array:
    """Casts an integer `value` to the dtype in which `jnp.sum` or `jnp.mean` would add it."""
    if collect not in ("sum", "mean") or jnp.issubdtype(value.dtype, jnp.inexact):
        return value
    if value.dtype.kind == "V":  # narrower than a byte, which `jnp.sum` does not take
        value = value.astype(
            "uint8" if jnp.issubdtype(value.dtype, jnp.unsignedinteger) else "int8"
        )
    reduce = jnp.mean if collect == "mean" else jnp.sum
    return value.astype(jax.eval_shape(reduce, value).dtype)


def float_dtype(name: str, given: Any, choices: Sequence[str]) -> np.dtype[Any]:
    """Returns `given` as a dtype, which must be one of `choices`."""
    with contextlib.suppress(TypeError, ValueError):
        if given is not None and (dtype := jnp.dtype(given)).name in choices:
            return dtype
    raise refusal(f"{name} is {given!r}.", f"Use one of {', '.join(f'jnp.{x}' for x in choices)}.")


def needs_x64(jaxpr: Jaxpr) -> bool:
    """Returns whether `jaxpr` has 64-bit values from a `jax.enable_x64()` block that has ended."""
    if jax.dtypes.canonicalize_dtype(float) == jnp.float64:
        return False
    eqns = (inner for eqn in jaxpr.eqns for inner in nested_eqns(eqn))
    dtypes = {getattr(var.aval, "dtype", None) for eqn in eqns for var in eqn.outvars}
    dtypes.update(getattr(aval, "dtype", None) for aval in jaxpr.in_avals)
    return not dtypes.isdisjoint(map(jnp.dtype, ("int64", "uint64", "float64", "complex128")))
