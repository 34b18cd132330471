"""The types in which values are added up, and the way back to their own."""

from __future__ import annotations

import jax
import jax.numpy as jnp


def with_type(array: jax.Array, like: jax.core.ShapedArray) -> jax.Array:
    """`array` with the dtype of `like`, and weakly typed if that is."""
    aval = jax.typeof(array)
    if (aval.dtype, aval.weak_type) == (like.dtype, like.weak_type):
        return array
    if not like.weak_type:
        return jax.lax.convert_element_type(array, like.dtype)
    cast = jax.lax.convert_element_type_p
    return cast.bind(array, new_dtype=like.dtype, weak_type=True, sharding=None)


def summand(value: jax.Array, collect: str) -> jax.Array:
    """`value`, with integers in the type that `jnp.sum` or `jnp.mean` would add them in."""
    if collect not in ("sum", "mean") or jnp.issubdtype(value.dtype, jnp.inexact):
        return value
    reduce = jnp.mean if collect == "mean" else jnp.sum
    return value.astype(jax.eval_shape(reduce, value).dtype)
