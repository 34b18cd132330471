"""Gives an array that spans processes another sharding, without gathering it on any host.

Every process knows all of such an array's sharding, so they choose the same way without asking.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jipu.run.devices import assemble, key_data, like_keys

Window = tuple[range, ...]  # a shard's indices along each axis


def can_relocate(value: Any, sharding: Sharding) -> bool:
    return isinstance(value, jax.Array) and _can_relocate(value.sharding, sharding, value.shape)


def relocated(value: jax.Array, sharding: Sharding) -> jax.Array:
    """All the processes that hold a part of `value` call this together."""
    if _sources(value.sharding, sharding, value.shape) is None:
        value = jax.device_put(value, _with_copies(sharding, value.sharding))
    return from_own_shards(value, sharding)


def from_own_shards(value: jax.Array, sharding: Sharding) -> jax.Array:
    """`value` on `sharding`, each of whose shards lies within one that its process has."""
    data = key_data(value)
    held = {shard.device: shard.data for shard in data.addressable_shards}
    sources = _sources(data.sharding, sharding, data.shape) or {}
    shards = []
    for device in sharding.addressable_devices:
        source, index = sources[device]
        part = held[source] if index is None else held[source][index]
        # A copy, since the step may use it up.
        shards.append(jax.device_put(part, device, may_alias=False))
    return like_keys(value, assemble(data, sharding, shards))


@functools.lru_cache(maxsize=4096)
def _can_relocate(given: Sharding, wanted: Sharding, shape: tuple[int, ...]) -> bool:
    devices: set[Any] = given.device_set
    spans = len({device.process_index for device in devices}) > 1
    if given == wanted or not spans or not given.memory_kind == wanted.memory_kind == "device":
        return False
    fills = wanted.device_set <= given.device_set and not given.num_devices % wanted.num_devices
    return fills or _sources(given, wanted, shape) is not None


@functools.lru_cache(maxsize=4096)
def _sources(given: Sharding, wanted: Sharding, shape: tuple[int, ...]) -> dict[Any, Any] | None:
    """For each wanted device, one of its process that has its shard, and the index there."""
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
    """`wanted`, repeated over the rest of `given`'s devices: XLA reshards only within one set."""
    own, names, spec = np.array(list(wanted.device_set)), ("device",), PartitionSpec()
    if isinstance(wanted, NamedSharding):
        own, names, spec = wanted.mesh.devices, wanted.mesh.axis_names, wanted.spec  # type: ignore[assignment]
    others = sorted(given.device_set - wanted.device_set, key=operator.attrgetter("id"))
    devices = np.array([*own.flat, *others]).reshape(-1, *own.shape)
    return NamedSharding(Mesh(devices, ("jipu_copies", *names)), spec)
