"""Splits a call's arguments into micro-batches, or explains why they cannot be split."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.arguments import describe, is_array, leaf_spans, spread_prefix
from jipu.mesh.grid import can_regroup, check_reduced, names_in, parts_in

PASS_THE_MASK = "Pass its .filled(0), and its .mask as another argument."
_PASS_WHOLE = "pass it whole with None in in_axes"


def leaf_axes(
    in_axes: Any, args: tuple[Any, ...], whole: Collection[int], carry: int | None
) -> Sequence[int | None]:
    """Returns the axis to split for each leaf. By default the `whole` arguments have none."""
    positions = range(len(args))
    if in_axes is ...:
        in_axes = tuple(None if i in whole or i == carry else 0 for i in positions)
    elif isinstance(in_axes, int):
        in_axes = tuple(None if i == carry else in_axes for i in positions)
    axes = spread_prefix("in_axes", tuple(in_axes) if isinstance(in_axes, list) else in_axes, args)
    if carry is not None and any(axes[i] is not None for i in leaf_spans(args)[carry]):
        raise refusal(
            f"in_axes cuts argument {carry}, which is the carried state.",
            "Give it None: each micro-batch gets the whole state.",
        )
    return axes


def cut_batch(
    leaves: Sequence[Any], names: Sequence[str], axes: Sequence[Any], micro_batches: int
) -> dict[int, Any]:
    """Returns the split leaves by position, each with a new leading axis of micro-batches."""
    for name, leaf in zip(names, leaves, strict=True):
        if isinstance(leaf, np.ma.MaskedArray):
            raise refusal(f"{name} is a masked array, and JAX has no masks.", PASS_THE_MASK)
    on_axis = {i: x for i, x in enumerate(leaves) if axes[i] is not None and is_array(x)}
    keys = {i: leaf for i, leaf in on_axis.items() if leaf.ndim == 0 and compat.is_key(leaf)}
    arrays = {i: leaf for i, leaf in on_axis.items() if leaf.ndim > 0}
    if not keys and not arrays:
        found = [f"{name} is {describe(leaf)}" for name, leaf in zip(names, leaves, strict=True)]
        raise refusal(
            f"There is nothing to cut into micro-batches: {', '.join(found[-4:]) or 'no leaves'}.",
            "By default the parameters are passed whole, and arrays in other arguments are cut. "
            "Pass the batch by position; for a function with no parameters, say in_axes=0.",
        )
    along = {i: axis_within("in_axes", axes[i], x.ndim, names[i], x) for i, x in arrays.items()}
    _check_sizes({names[i]: (leaf, along[i]) for i, leaf in arrays.items()}, micro_batches)
    cut = {i: jax.random.split(key, micro_batches) for i, key in keys.items()}
    for i, leaf in arrays.items():
        shape, axis = leaf.shape, along[i]
        parts = (*shape[:axis], micro_batches, shape[axis] // micro_batches, *shape[axis + 1 :])
        cut[i] = jnp.moveaxis(_in_parts(leaf, parts, axis, names[i]), axis, 0)
    return cut


def join_parts(stacked: jax.Array, axis: int) -> jax.Array:
    """Concatenates the entries of `stacked` along their own `axis`."""
    axis %= stacked.ndim - 1
    parts = jnp.moveaxis(stacked, 0, axis)
    shape = (*parts.shape[:axis], math.prod(parts.shape[axis : axis + 2]), *parts.shape[axis + 2 :])
    spec = jax.typeof(stacked).sharding.spec
    return jnp.reshape(parts, shape, out_sharding=PartitionSpec(*spec[1:]) if any(spec) else None)


def _in_parts(leaf: Any, parts: tuple[int, ...], axis: int, name: str) -> jax.Array:
    """Reshapes `leaf` to `parts`. Explicit mesh axes that shard it then shard each micro-batch."""
    sharding = jax.typeof(leaf).sharding
    if not any(spec := check_reduced(sharding.spec)):
        return jnp.reshape(leaf, parts)
    if parts[axis + 1] % (shards := parts_in(names_in(spec[axis]), sharding.mesh.shape)):
        raise refusal(
            f"A micro-batch of {name} has {parts[axis + 1]} rows, which the {shards} devices of "
            f"the mesh axis {spec[axis]!r} cannot share.",
            "Use a larger batch, or fewer micro-batches.",
        )
    split = PartitionSpec(*spec[:axis], None, *spec[axis:])
    if can_regroup(parts[axis], shards):
        return jnp.reshape(leaf, parts, out_sharding=split)
    gathered = PartitionSpec(*spec[:axis], None, None, *spec[axis + 1 :])
    return jax.sharding.reshard(jnp.reshape(leaf, parts, out_sharding=gathered), split)


def axis_within(option: str, axis: int, rank: int, name: str, leaf: Any) -> int:
    """Returns `axis` as a non-negative number, or refuses it if it is out of range."""
    if not -rank <= axis < rank:
        raise refusal(
            f"{option} names axis {axis} of {name}, which is {describe(leaf)}.",
            f"Give that leaf an axis from {-rank} to {rank - 1}: {option} may be a pytree prefix.",
        )
    return axis % rank


def check_axes(in_axes: Any, out_axes: Any) -> None:
    for axis in () if in_axes is ... else jax.tree.leaves(in_axes):
        if type(axis) is not int:
            raise refusal(
                f"in_axes holds {axis!r}.",
                "Give the axis along which to cut an argument, or None to pass it whole.",
            )
    for axis in jax.tree.leaves(out_axes, is_leaf=lambda entry: entry is None):
        if type(axis) is not int:
            raise refusal(
                f"out_axes holds {axis!r}.",
                "Give an axis. For a result that is the same in all micro-batches, use "
                'collect="last".',
            )


def _check_sizes(arrays: dict[str, tuple[Any, int]], micro_batches: int) -> None:
    for name, (leaf, _) in arrays.items():
        if leaf.dtype == jnp.uint32 and leaf.shape == (2,):
            raise refusal(
                f"{name} is {describe(leaf)}: an untyped PRNGKey, which cutting would destroy.",
                "Make it with jax.random.key, and each micro-batch gets a key of its own. "
                "If it is data, cast it to int32.",
            )
    first = next(iter(arrays), "")
    for name, (leaf, axis) in arrays.items():
        size, (other, other_axis) = leaf.shape[axis], arrays[first]
        if size != other.shape[other_axis]:
            where = f"axis {axis}" if axis == other_axis else f"axes {other_axis} and {axis}"
            raise refusal(
                f"The batch sizes differ: {first} is {describe(other)}, "
                f"but {name} is {describe(leaf)}.",
                f"Give both the same size on {where}. If one is not batched, {_PASS_WHOLE}.",
            )
        if size == 0:
            raise refusal(
                f"The batch is empty: {name} is {describe(leaf)}.",
                f"Give at least one example for each of the {micro_batches} micro-batches.",
            )
        if size % micro_batches:
            raise refusal(
                f"{name} is {describe(leaf)}, which does not divide into "
                f"{micro_batches} micro-batches.",
                f"Pad or trim the batch to a multiple of {micro_batches}, or choose micro_batches "
                f"that divides {size}. If it is not batched, {_PASS_WHOLE}.",
            )
