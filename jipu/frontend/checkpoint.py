"""Implements `jipu.recomputation_checkpoint` as a `checkpoint_name` that later passes look for."""

from __future__ import annotations

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

CHECKPOINT_NAME = "jipu.checkpoint"


def recomputation_checkpoint(*values: Any) -> Any:
    """Marks values that the backward pass keeps instead of computing them again.

    A checkpoint after each layer, with `Options(recompute="stage")`, leaves one layer's activations
    in memory at a time.

    Args:
        *values: Arrays or pytrees.

    Returns:
        The value, or a tuple of several.

    Examples:
        >>> def layer(h, w):
        ...     return jipu.recomputation_checkpoint(jnp.tanh(h @ w))
        >>> print(layer(jnp.zeros(2), jnp.eye(2)))
        [0. 0.]
    """

    def keep(leaf: Any) -> Any:
        return checkpoint_name(leaf, CHECKPOINT_NAME) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(keep, values[0] if len(values) == 1 else values)
