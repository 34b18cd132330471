"""Implements `jipu.stochastic_round`, which rounds to half precision without bias."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.arguments import describe, is_array, is_numeric, leaf_names
from jipu.frontend.dtypes import float_dtype

_FLOAT32_MANTISSA = 23
_RANDOM_BITS = 16


def stochastic_round(key: jax.Array, tree: Any, dtype: Any) -> Any:
    """Rounds each floating-point leaf of `tree` to `dtype`, up or down at random, without bias.

    The nearer neighbour is the likelier, so on average an update counts in full even if it is far
    smaller than the step between two half-precision numbers. Other leaves are returned as they are.

    Args:
        key: A PRNG key. Use a new one for each step.
        tree: A pytree. Values beyond the range of `dtype` are rounded as by `astype`.
        dtype: float16 or bfloat16.

    Returns:
        A pytree with the same structure, whose floating-point leaves have `dtype`.

    Examples:
        >>> exact = jnp.full(10_000, 1 + 2**-12)  # to the nearest float16, that is 1
        >>> rounded = jipu.stochastic_round(jax.random.key(0), exact, jnp.float16)
        >>> print(rounded.dtype, f"{rounded.astype(jnp.float32).mean():.4f}")
        float16 1.0002
    """
    dtype = float_dtype("The dtype of stochastic_round", dtype, ("float16", "bfloat16"))
    is_typed = is_array(key) and compat.is_key(key) and not key.shape
    if not is_typed and not (is_array(key) and key.dtype == jnp.uint32 and key.ndim == 1):
        raise refusal(
            f"The key of stochastic_round is {describe(key)}.",
            "Give one key from jax.random.key first, and then the tree.",
        )
    leaves, structure = jax.tree.flatten(tree)
    for number, (name, leaf) in enumerate(zip(leaf_names({"tree": tree}), leaves, strict=True)):
        if not is_numeric(leaf) or not jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact):
            continue
        if jnp.iscomplexobj(leaf):
            raise refusal(
                f"{name} is {describe(leaf)}, which has no half-precision form.",
                "Leave it out of the tree, or round its real and imaginary parts.",
            )
        leaves[number] = leaf = jnp.asarray(leaf)
        if leaf.dtype != dtype:
            noise = jax.random.bits(jax.random.fold_in(key, number), leaf.shape, jnp.uint16)
            leaves[number] = _round(dtype, leaf.astype(jnp.float32), noise)
    return structure.unflatten(leaves)


def _round(dtype: np.dtype[Any], x: jax.Array, noise: jax.Array) -> jax.Array:
    """Rounds `x` stochastically. On average this is a cast, so it has a cast's derivative."""
    return (x + _shift(dtype, jax.lax.stop_gradient(x), noise)).astype(dtype)


def _shift(dtype: np.dtype[Any], x: jax.Array, noise: jax.Array) -> jax.Array:
    """Returns how far `x` moves if noise is added to the bits that `dtype` then drops.

    It works in float32, since XLA may skip a cast to `dtype` and back.
    """
    info = jnp.finfo(dtype)
    dropped = _FLOAT32_MANTISSA - info.nmant
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    bits += noise.astype(jnp.uint32) >> (_RANDOM_BITS - dropped)
    rounded = jax.lax.bitcast_convert_type(bits >> dropped << dropped, jnp.float32)
    size = jnp.abs(x)
    if dtype == jnp.float16:  # below its normal numbers, the step no longer shrinks
        step = float(info.smallest_subnormal)
        steps = jnp.floor(size / step)
        is_up = noise.astype(jnp.float32) < (size / step - steps) * 2**_RANDOM_BITS
        tiny = jax.lax.sign(x) * (steps + is_up.astype(jnp.float32)) * step
        rounded = jax.lax.select(size < float(info.tiny), tiny, rounded)
    return jax.lax.select(size <= float(info.max), rounded - x, jnp.zeros_like(x))
