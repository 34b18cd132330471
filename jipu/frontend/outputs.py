"""Describes the results of a looped function, and combines them over its iterations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jipu import compat
from jipu.errors import check_choice, refusal
from jipu.frontend.arguments import is_numeric, leaf_names, spread_prefix
from jipu.frontend.batch import axis_within, join_parts
from jipu.ir.convert import with_type

# What the loop does for each `collect` word; `Output.finish` does the rest.
IN_LOOP = {"stack": "stack", "concat": "stack", "sum": "sum", "mean": "sum", "last": "last"}


@dataclass(frozen=True)
class Output:
    """Describes an array that the function returns, and how it is collected."""

    word: str
    axis: int
    aval: jax.core.ShapedArray  # in one micro-batch

    def finish(self, collected: jax.Array, count: int) -> jax.Array:
        if self.word == "stack":
            collected = jnp.moveaxis(collected, 0, self.axis)
        if self.word == "concat" and self.aval.shape:
            collected = join_parts(collected, self.axis)
        if self.word == "mean":
            collected = collected / count
        if IN_LOOP[self.word] == "sum" and not jnp.issubdtype(self.aval.dtype, jnp.inexact):
            return collected
        return with_type(collected, self.aval)


def describe_outputs(
    tree: Any, name: str, collect: Any, out_axes: Any, reduce: str = "mean"
) -> list[Any]:
    """Returns the leaves of `tree` with an `Output` for each array, so that no tracer is kept.

    Where `collect` is `...`, a floating-point scalar follows `reduce` and the rest is concatenated.
    """
    leaves = jax.tree.leaves(tree)
    words = spread_prefix("collect", collect, tree)
    axes = spread_prefix("out_axes", out_axes, tree)
    for i, label in enumerate(leaf_names({name: tree})):
        if is_numeric(leaves[i]):
            aval, word, axis = jax.typeof(jnp.asarray(leaves[i])), words[i], axes[i]
            if word is ...:
                is_like_loss = not aval.shape and jnp.issubdtype(aval.dtype, jnp.inexact)
                word = reduce if is_like_loss else "concat"
            _check_collectable(word, aval)
            if word == "stack" or (word == "concat" and aval.shape):
                axis = axis_within("out_axes", axis, aval.ndim + (word == "stack"), label, aval)
            leaves[i] = Output(word, axis, aval)
    return leaves


def _check_collectable(word: Any, aval: Any) -> None:
    check_choice("collect", word, IN_LOOP)
    if IN_LOOP[word] == "sum" and compat.is_key(aval):
        raise refusal(
            f"collect={word!r} cannot add up PRNG keys.", 'Use "last" or "stack" for that result.'
        )
    if not compat.is_key(aval) and (stored := compat.stored_dtype(aval.dtype)) is not None:
        raise refusal(
            f"A result has the extended dtype {aval.dtype}, which cannot be collected.",
            f"Convert it to {stored} before you return it.",
        )
