"""Slices and concatenates arrays in host memory with NumPy, for feeding and offloading."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jipu import compat
from jipu.plan.types import Transfer
from jipu.run.devices import assemble


def feed(how: Transfer, replicas: int, like: Any, batch: Any, iteration: int) -> jax.Array:
    """Returns each replica's micro-batch for this iteration, or several if `like` holds several."""
    if not like.sharding.addressable_devices:
        return assemble(like, like.sharding, [])
    axis, shape = how.axis, batch.shape
    rows = like.size // (batch.size // shape[axis])
    part = batch[_along(axis, iteration * replicas * how.rows, rows)]
    part = part.reshape(*shape[:axis], -1, replicas, how.rows, *shape[axis + 1 :])
    # A copy, since a device may adopt host memory, which its owner could go on to change.
    part = np.array(np.moveaxis(part, (axis + 1, axis), (0, 1)), like.dtype, order="C")
    part, places = (
        part.reshape(like.shape),
        like.sharding.addressable_devices_indices_map(like.shape),
    )
    return _from_shards(like, [part[places[device]] for device in _devices(like.sharding)])


def readable(batch: Any) -> Any:
    """Returns `batch` as a NumPy array, or None if another process holds it.

    A batch that is already in host memory is not copied.
    """
    if not isinstance(batch, jax.Array):
        return np.asarray(batch)
    return jax.device_get(batch) if batch.sharding.addressable_devices else None


def cut(how: Transfer, like: Any, whole: jax.Array) -> jax.Array:
    """Returns a slice of `whole`. The axis is not sharded, so each shard is sliced alike."""
    index = _along(how.axis, how.start, like.shape[how.axis])
    return _from_shards(like, [shard[index].copy() for shard in _shards(whole)])


def join(how: Transfer, like: Any, *pieces: jax.Array) -> jax.Array:
    shards = zip(*map(_shards, pieces), strict=True)
    return _from_shards(like, [np.concatenate(own, how.axis) for own in shards])


def _along(axis: int, start: int, length: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, start + length))


def _shards(array: jax.Array) -> list[np.ndarray]:
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    return [jax.device_get(shards[device]) for device in _devices(array.sharding)]


def _devices(sharding: Any) -> list[Any]:
    """Returns this process's devices of `sharding`, in mesh order."""
    mesh = getattr(sharding, "mesh", None)
    return list(sharding.addressable_devices) if mesh is None else mesh.local_devices


def _from_shards(like: Any, shards: Sequence[np.ndarray]) -> jax.Array:
    if len(shards) == len(like.sharding.device_set) == 1:
        return jax.device_put(shards[0], like.sharding)
    homes = map(compat.single_device_sharding, _devices(like.sharding))
    in_memory = [home.with_memory_kind(like.sharding.memory_kind) for home in homes]
    return assemble(like, like.sharding, jax.device_put(list(shards), in_memory))
