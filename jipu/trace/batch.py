"""Cutting a call's arguments into micro-batches, or saying why they cannot be cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jipu import compat
from jipu.errors import refusal
from jipu.trace.arguments import describe, is_array, spread_prefix

PASS_THE_MASK = "Pass its .filled(0), and its .mask as another argument."
_PASS_WHOLE = "pass it whole with None in in_axes"


def cut_batch(
    args: tuple[Any, ...], names: Sequence[str], in_axes: Any, micro_batches: int
) -> dict[int, Any]:
    """The leaves that are cut, by position, each with a new axis 0 that counts micro-batches."""
    leaves = jax.tree.leaves(args)
    for name, leaf in zip(names, leaves, strict=True):
        if isinstance(leaf, np.ma.MaskedArray):
            raise refusal(f"{name} is a masked array, and JAX has no masks.", PASS_THE_MASK)
    on_axis = {
        i: leaves[i]
        for i, axis in enumerate(_axes(in_axes, args))
        if axis == 0 and is_array(leaves[i])
    }
    keys = {i: leaf for i, leaf in on_axis.items() if leaf.ndim == 0 and compat.is_key(leaf)}
    arrays = {i: leaf for i, leaf in on_axis.items() if leaf.ndim > 0}
    if not keys and not arrays:
        found = [f"{name} is {describe(leaf)}" for name, leaf in zip(names, leaves, strict=True)]
        raise refusal(
            f"There is nothing to cut into micro-batches: {', '.join(found[-4:]) or 'no leaves'}.",
            "By default the first argument is passed whole, and arrays in the others are cut. "
            "Pass the batch by position; for a function with no parameters, say in_axes=0.",
        )
    _check_sizes({names[i]: leaf for i, leaf in arrays.items()}, micro_batches)
    cut = {i: jax.random.split(key, micro_batches) for i, key in keys.items()}
    for i, leaf in arrays.items():
        cut[i] = jnp.reshape(leaf, (micro_batches, len(leaf) // micro_batches, *leaf.shape[1:]))
    return cut


def check_axes(in_axes: Any) -> None:
    for axis in () if in_axes is ... else jax.tree.leaves(in_axes):
        if type(axis) is not int or axis != 0:
            raise refusal(
                f"in_axes holds {axis!r}.",
                "Use 0 to cut an argument along its first axis, or None to pass it whole.",
            )


def _axes(in_axes: Any, args: tuple[Any, ...]) -> Sequence[int | None]:
    if in_axes is ...:
        in_axes = tuple(0 if position else None for position in range(len(args)))
    return spread_prefix("in_axes", tuple(in_axes) if isinstance(in_axes, list) else in_axes, args)


def _check_sizes(arrays: dict[str, Any], micro_batches: int) -> None:
    for name, leaf in arrays.items():
        if leaf.dtype == jnp.uint32 and leaf.shape == (2,):
            raise refusal(
                f"{name} is {describe(leaf)}: an untyped PRNGKey, which cutting would destroy.",
                "Make it with jax.random.key, and each micro-batch gets a key of its own. "
                "If it is data, cast it to int32.",
            )
    first = next(iter(arrays), "")
    for name, leaf in arrays.items():
        if len(leaf) != len(arrays[first]):
            raise refusal(
                f"The batch sizes differ: {first} is {describe(arrays[first])}, "
                f"but {name} is {describe(leaf)}.",
                f"Give both the same size on axis 0. If one is not batched, {_PASS_WHOLE}.",
            )
        if len(leaf) == 0:
            raise refusal(
                f"The batch is empty: {name} is {describe(leaf)}.",
                f"Give at least one example for each of the {micro_batches} micro-batches.",
            )
        if len(leaf) % micro_batches:
            raise refusal(
                f"{name} is {describe(leaf)}, which does not divide into "
                f"{micro_batches} micro-batches.",
                f"Pad or trim the batch to a multiple of {micro_batches}, or choose micro_batches "
                f"that divides {len(leaf)}. If it is not batched, {_PASS_WHOLE}.",
            )
