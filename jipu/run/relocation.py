"""Reshards an array over several processes, without gathering it on any host.

Every process knows the array's full sharding, so all choose the same method without communicating.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jipu.run.devices import assemble, key_data, like_keys, processes_of, put

Window = tuple[range, ...]  # a shard's indices along each axis


def can_relocate(value: Any, sharding: Sharding) -> bool:
    return isinstance(value, jax.Array) and _can_relocate(value.sharding, sharding, value.shape)


def relocated(value: jax.Array, sharding: Sharding) -> jax.Array:
    """Moves `value`. All the processes that hold a part of it call this together."""
    if len(processes_of(value.sharding.device_set)) == 1:
        data = key_data(value)
        moved = put(data, sharding).addressable_shards if data.is_fully_addressable else ()
        return like_keys(value, assemble(data, sharding, [shard.data for shard in moved]))
    if _sources(value.sharding, sharding, value.shape) is None:
        value = jax.device_put(value, _with_copies(sharding, value.sharding))
    return from_own_shards(value, sharding)


def from_own_shards(value: jax.Array, sharding: Sharding) -> jax.Array:
    """Puts `value` on `sharding`, by slicing each new shard from one in the same process."""
    data = key_data(value)
    held = {shard.device: shard.data for shard in data.addressable_shards}
    sources = _sources(data.sharding, sharding, data.shape) or {}
    shards = []
    for device in sharding.addressable_devices:
        source, index = sources[device]
        part = held[source] if index is None else held[source][index]
        part = jax.device_put(part, device, may_alias=False)  # a copy, which a step may donate
        shards.append(put(part, part.sharding.with_memory_kind(sharding.memory_kind)))
    return like_keys(value, assemble(data, sharding, shards))


@functools.lru_cache(maxsize=4096)
def _can_relocate(given: Sharding, wanted: Sharding, shape: tuple[int, ...]) -> bool:
    if len(processes_of(given.device_set)) == 1:
        return given != wanted and processes_of(given.device_set) == processes_of(wanted.device_set)
    if given == wanted or given.memory_kind != "device":
        return False
    fills = wanted.device_set <= given.device_set and not given.num_devices % wanted.num_devices
    return fills or _sources(given, wanted, shape) is not None


@functools.lru_cache(maxsize=4096)
def _sources(given: Sharding, wanted: Sharding, shape: tuple[int, ...]) -> dict[Any, Any] | None:
    """Maps each wanted device to a device of its process that has its data, and the index there.

    Returns None if some device has no such source.
    """
    held = defaultdict(list)
    for device, window in _windows(given, shape).items():
        held[device.process_index].append((device, window))
    sources = {}
    for device, window in _windows(wanted, shape).items():
        covering = [each for each in held[device.process_index] if _covers(each[1], window)]
        if not covering:
            return None
        source, outer = min(covering, key=lambda each: each[0] != device)
        pairs = zip(window, outer, strict=True)
        index = tuple(slice(own.start - all.start, own.stop - all.start) for own, all in pairs)
        sources[device] = source, None if window == outer else index
    return sources


def _windows(sharding: Sharding, shape: tuple[int, ...]) -> dict[Any, Window]:
    return {
        device: tuple(range(size)[part] for size, part in zip(shape, index, strict=True))
        for device, index in sharding.devices_indices_map(shape).items()
    }


def _covers(outer: Window, inner: Window) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


@functools.lru_cache(maxsize=1024)
def _with_copies(wanted: Sharding, given: Sharding) -> NamedSharding:
    """Repeats `wanted` over the rest of `given`'s devices: XLA reshards only within one set."""
    own, names, spec = np.array(list(wanted.device_set)), ("device",), PartitionSpec()
    if isinstance(wanted, NamedSharding):
        own, names, spec = wanted.mesh.devices, wanted.mesh.axis_names, wanted.spec  # type: ignore[assignment]
    others = sorted(given.device_set - wanted.device_set, key=operator.attrgetter("id"))
    devices = np.array([*own.flat, *others]).reshape(-1, *own.shape)
    return NamedSharding(Mesh(devices, ("jipu_copies", *names)), spec)
