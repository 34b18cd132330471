"""Transfers arrays between the devices of different processes, within a step.

Every process calls these functions in the same order, whether or not it holds one of the devices.
An array on other processes' devices is a `jax.Array` here too: one with no shards.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Device, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec

from jipu import compat
from jipu.ir.convert import with_type
from jipu.options import REPLICA_AXIS
from jipu.run.devices import (
    are_several_cpus,
    assemble,
    data_type,
    key_data,
    like_keys,
    mesh_of,
    processes_of,
)
from jipu.run.relocation import from_own_shards

Devices: TypeAlias = tuple[Device, ...]
Send: TypeAlias = Callable[[jax.Array], jax.Array]


def holds_any(devices: Iterable[Device]) -> bool:
    return jax.process_index() in processes_of(devices)


def crosses(sources: Devices, targets: Devices) -> bool:
    """Tells whether a shard changes process on the way from its source to its target."""
    return any(a.process_index != b.process_index for a, b in zip(sources, targets, strict=True))


def is_direct(sources: Devices, targets: Devices) -> bool:
    """Tells whether `jax.device_put` can make a transfer between processes.

    It runs beside the devices' programs, and needs no buffer but the value's at each end.
    """
    return compat.can_put_across_processes() and processes_of(sources) != processes_of(targets)


@functools.lru_cache(maxsize=4096)
def absent(struct: ShapeDtypeStruct) -> jax.Array:
    """Returns a stand-in for an array on devices that this process does not hold."""
    return like_keys(struct, assemble(data_type(struct), struct.sharding, []))


@functools.lru_cache(maxsize=1024)
def sender(sources: Devices, targets: Devices, result: ShapeDtypeStruct) -> Send:
    """Returns a function that copies each source device's shard to its target."""
    if is_direct(sources, targets):  # JAX numbers these transfers, so every process must call it
        return functools.partial(_put_directly, result)
    if not holds_any(sources + targets):
        return lambda _: absent(result)
    if sources == targets or len(processes_of(sources + targets)) == 1:
        return lambda value: jax.device_put(value, result.sharding)
    if not crosses(sources, targets):
        return functools.partial(from_own_shards, sharding=result.sharding)
    return _by_permutation(sources, targets, result)


def _put_directly(result: ShapeDtypeStruct, value: jax.Array) -> jax.Array:
    data = key_data(value)
    # JAX takes an uncommitted array for one that its receiver has too, and would send nothing.
    data = data if data.committed else jax.device_put(data, data.sharding)
    return like_keys(result, jax.device_put(data, result.sharding))


def _by_permutation(sources: Devices, targets: Devices, result: ShapeDtypeStruct) -> Send:
    """Sends with a `ppermute`, which occupies both ends and holds the value twice on each."""
    data = data_type(result)
    shape = result.sharding.shard_shape(data.shape)
    receivers = [device for device in targets if holds_any([device])]
    pairs = [(i, len(sources) + i) for i in range(len(sources))]
    mesh, spec = mesh_of(sources + targets), PartitionSpec(REPLICA_AXIS)
    # The devices' shards are concatenated along axis 0 of one array.
    rows = shape or (1,)
    both = ShapeDtypeStruct(
        (mesh.size * rows[0], *rows[1:]), data.dtype, sharding=NamedSharding(mesh, spec)
    )
    permute = functools.partial(jax.lax.ppermute, axis_name=REPLICA_AXIS, perm=pairs)
    compiled = (
        jax.jit(jax.shard_map(permute, mesh=mesh, in_specs=spec, out_specs=spec))
        .lower(both)
        .compile()
    )
    zeros = functools.partial(jax.lax.full, rows, 0, data.dtype)
    homes = map(compat.single_device_sharding, receivers)
    blanks = [jax.jit(zeros, out_shardings=home).lower().compile() for home in homes]
    must_wait = are_several_cpus(both.sharding.addressable_devices)

    def send(value: jax.Array) -> jax.Array:
        shards = [part.data.reshape(rows) for part in key_data(value).addressable_shards]
        arrived = compiled(assemble(both, both.sharding, shards + [blank() for blank in blanks]))
        if must_wait:
            arrived.block_until_ready()
        parts = (part for part in arrived.addressable_shards if part.device in receivers)
        shards = [part.data.reshape(shape) for part in parts]
        return like_keys(result, assemble(data, result.sharding, shards))

    return send


def broadcaster(types: Sequence[ShapeDtypeStruct]) -> Callable[[Sequence[jax.Array]], list[Any]]:
    """Returns a function that copies small, unsplit arrays to each process's first device.

    Those of one type and place travel together.
    """
    alike = defaultdict(list)
    for position, each in enumerate(types):
        alike[each].append(position)
    routes = [(positions, _relay(each, len(positions))) for each, positions in alike.items()]

    def broadcast(scalars: Sequence[jax.Array]) -> list[Any]:
        copies: dict[int, jax.Array] = {}
        for positions, relay in routes:
            copies.update(zip(positions, relay([scalars[i] for i in positions]), strict=True))
        return [copies[position] for position in range(len(scalars))]

    return broadcast


def _relay(scalar: ShapeDtypeStruct, count: int) -> Callable[[Sequence[jax.Array]], Any]:
    """Returns a function that spreads `count` scalars to all processes, doubling at each hop.

    Each process that has them sends them to one that does not. A collective would make their holder
    wait for the slowest process.
    """
    me, data = jax.process_index(), data_type(scalar)
    ordered = sorted(scalar.sharding.device_set, key=lambda device: -device.id)
    holders = {device.process_index: device for device in ordered}
    lacking = [jax.local_devices(i)[0] for i in range(jax.process_count()) if i not in holders]
    have, hops = sorted(holders.values(), key=lambda device: device.id), []
    packed = ShapeDtypeStruct((count, *data.shape), data.dtype)
    while lacking:
        targets, lacking = tuple(lacking[: len(have)]), lacking[len(have) :]
        sources = tuple(have[: len(targets)])
        start, end = (NamedSharding(mesh_of(each), PartitionSpec()) for each in (sources, targets))
        hops.append((start, sender(sources, targets, packed.update(sharding=end))))
        have += targets
    pack = jax.jit(lambda scalars: jnp.stack(list(map(key_data, scalars))))
    unpack = jax.jit(lambda own: [with_type(like_keys(scalar, x), scalar) for x in own])  # type: ignore[arg-type]

    def send(own: jax.Array | None) -> list[jax.Array]:
        for start, hop in hops:
            shards = [own] if own is not None and start.addressable_devices else []
            for shard in hop(assemble(packed, start, shards)).addressable_shards:
                own = shard.data
        return unpack(jax.device_put(own, jax.local_devices()[0]))

    def relay(scalars: Sequence[jax.Array]) -> list[jax.Array]:
        if me not in holders:
            return send(None)
        shards = (shard for x in scalars for shard in key_data(x).addressable_shards)
        return send(pack([shard.data for shard in shards if shard.device == holders[me]]))

    # Connect now, since connecting has a much shorter timeout than a later transfer.
    blank = np.zeros(packed.shape, packed.dtype)
    jax.block_until_ready(send(jax.device_put(blank, holders[me]) if me in holders else None))
    return relay
