"""Reads and places whole arrays over several processes: a step's arguments and its results.

Every process calls these functions in the same order. An array on other processes' devices is a
`jax.Array` here too: one with no shards.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jipu import compat
from jipu.options import REPLICA_AXIS
from jipu.run import cluster, transfers
from jipu.run.devices import assemble, key_data, like_keys, mesh_of, processes_of, put
from jipu.run.relocation import can_relocate, relocated

# How much of an array passes through a device at a time, on its way to the hosts.
_PIECE_BYTES = 4 << 20

# Both are keyed by id: the arrays that all processes created together, and the cached checksums of
# arrays that only this process has.
_made_together: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
_digests: dict[int, int | None] = {}


def device_get(tree: Any) -> Any:
    """Copies arrays to the host as `jax.device_get` does, also those that other processes hold.

    Every process must call it with the same tree, and each gets all of it in host memory. The
    devices hold only a few megabytes of it at a time.

    Args:
        tree: A pytree of arrays.

    Returns:
        The same pytree, with NumPy arrays.

    Examples:
        >>> jipu.device_get({"x": jipu.jit(jnp.negative)(jnp.ones(2))})
        {'x': array([-1., -1.], dtype=float32)}
    """
    if jax.process_count() == 1:
        return jax.device_get(tree)
    leaves, structure = jax.tree.flatten(tree)
    cluster.agree({"the call that it makes": "device_get", "the number of arrays": len(leaves)})
    return jax.device_get(structure.unflatten(_readable(leaves, [None] * len(leaves))))


def move(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """Puts each value on its sharding, if it has one."""
    if jax.process_count() == 1:
        pairs = zip(values, shardings, strict=True)
        return [x if sharding is None else put(x, sharding) for x, sharding in pairs]
    facts: dict[str, object] = {"the call that it makes": "move"}
    if not (positions := travellers(values, shardings)):
        if digests := own_digests(values, shardings, ["a frozen argument"] * len(values)):
            cluster.post(facts, digests)
        return place_all(values, shardings)
    facts["out_shardings"] = [_parts(shardings[i], values[i].shape) for i in positions]
    if not all(_is_broadcast(values[i], shardings[i]) for i in positions):
        cluster.agree(facts)
        return spread(values, shardings)
    cluster.post(facts)  # post without waiting, as for a step's scalars
    sent = [values[i] for i in positions]
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in sent)
    arrived = cluster.together(lambda: jax.block_until_ready(_broadcaster(types)(sent)))
    copies = dict(zip(positions, arrived, strict=True))
    return place_all([copies.get(i, value) for i, value in enumerate(values)], shardings)


_broadcaster = functools.lru_cache(maxsize=256)(transfers.broadcaster)


def _is_broadcast(value: jax.Array, sharding: Any) -> bool:
    """Tells whether `value` is small, and is to be copied whole to every process."""
    is_small = value.nbytes <= _PIECE_BYTES and value.sharding.memory_kind == "device"
    is_everywhere = len(processes_of(sharding.device_set)) == jax.process_count()
    is_whole = value.sharding.is_fully_replicated and sharding.is_fully_replicated
    return is_small and is_everywhere and is_whole


def own_digests(
    values: Sequence[Any], shardings: Sequence[Sharding | None], names: Sequence[str]
) -> dict[str, int]:
    """Returns, by name, a checksum of each value that every process passes its own copy of."""
    used = (each for each in zip(names, values, shardings, strict=True) if each[2] is not None)
    return {name: own for name, x, _ in used if (own := digest(x)) is not None}


def shard_digests(name: str, value: Any) -> dict[str, int]:
    """Returns a checksum of each shard of the caller's global array that other processes hold too.

    `jax.make_array_from_process_local_data` does not compare such copies.
    """
    if (
        not isinstance(value, jax.Array)
        or value.is_fully_addressable
        or id(value) in _made_together
    ):
        return {}
    data = key_data(value)
    others = data.sharding.devices_indices_map(data.shape).items()
    shared = [index for device, index in others if not transfers.holds_any([device])]
    copies = {str(s.index): s for s in data.addressable_shards if s.index in shared}
    starts = ((tuple(part.start or 0 for part in s.index), s.data) for s in copies.values())
    return {f"{name}, from index {at} on": digest(np.asarray(x)) or 0 for at, x in starts}


def made_alike(array: jax.Array) -> jax.Array:
    """Notes that each process has a copy of `array`, and that they need not be compared."""
    _remember(array, None)
    return array


def digest(value: Any) -> int | None:
    """Returns a checksum of `value`, or None if the processes made it together."""
    if not isinstance(value, jax.Array):
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if id(value) in _made_together or not value.is_fully_addressable:
        return None
    if id(value) not in _digests:
        _remember(value, digest(np.asarray(key_data(value))))
    return _digests[id(value)]


def _remember(array: jax.Array, checksum: int | None) -> None:
    _digests[id(array)] = checksum
    weakref.finalize(array, _digests.pop, id(array), None)


def travellers(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[int]:
    """Returns the positions of values that may have to cross processes, without communicating."""
    return [
        position
        for position, (value, sharding) in enumerate(zip(values, shardings, strict=True))
        if sharding is not None
        and isinstance(value, jax.Array)
        and value.sharding != sharding
        and (id(value) in _made_together or not value.is_fully_addressable)
        and not can_relocate(value, sharding)
    ]


def made_together(array: jax.Array) -> jax.Array:
    """Notes that the other processes have `array` too, though its shards may all be here."""
    _made_together[id(array)] = array
    return array


def spread(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """Does `move`, for shardings that the processes are known to agree on."""
    placed = list(values)
    chosen = [i for i, sharding in enumerate(shardings) if sharding is not None]
    wanted = [shardings[i] for i in chosen]
    readable = _readable([values[i] for i in chosen], wanted)
    for position, x in zip(
        chosen, cluster.together(lambda: place_all(readable, wanted)), strict=True
    ):
        placed[position] = x
    return placed


def place_all(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    return [x if s is None else place(x, s) for x, s in zip(values, shardings, strict=True)]


def place(value: Any, sharding: Any) -> Any:
    """Places this process's shards of a value, which it can read, on `sharding`."""
    if isinstance(value, jax.Array) and value.sharding == sharding:
        return value
    if can_relocate(value, sharding):
        return made_together(relocated(value, sharding))
    data = key_data(value)
    if not (isinstance(data, jax.Array) and data.is_fully_addressable):
        # A copy, since a device may adopt host memory, which its owner could go on to change.
        data = np.array(data, jax.typeof(data).dtype)
    shards = []
    for device, index in sharding.addressable_devices_indices_map(data.shape).items():
        home = compat.single_device_sharding(device).with_memory_kind(sharding.memory_kind)
        shards.append(put(data if sharding.is_fully_replicated else data[index], home))
    return made_together(like_keys(value, assemble(data, sharding, shards)))


def rebuilt(array: jax.Array) -> jax.Array:
    """Returns a new, strongly typed array of the same shards."""
    data = key_data(array)
    return like_keys(
        array, assemble(data, data.sharding, [s.data for s in data.addressable_shards])
    )


def is_readable(value: Any) -> bool:
    """Tells whether this process holds all of `value`."""
    if not isinstance(value, jax.Array) or value.is_fully_addressable:
        return True
    return value.is_fully_replicated and bool(value.sharding.addressable_devices)


def share(array: jax.Array) -> Any:
    """Returns all of `array` in this process's host memory, wherever its shards are."""
    data = key_data(array)
    whole = np.zeros(data.shape, data.dtype)
    for shard in data.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = np.asarray(shard.data)
    # Each byte is zero in all processes but one, so their sum is exact for any dtype.
    flat = whole.reshape(-1).view(np.uint8)
    for start in range(0, flat.size, _PIECE_BYTES):
        piece = flat[start : start + _PIECE_BYTES]
        padding = (1 << (piece.size - 1).bit_length()) - piece.size  # so that few sizes compile
        piece[:] = _add_up(np.pad(piece, (0, padding)))[: piece.size]
    return like_keys(array, jnp.asarray(whole)) if compat.is_key(array) else whole


def _readable(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """Replaces a value with a host copy if some process can neither read it nor leave it in place.

    The processes have to ask each other, because a stage's array looks like any local array to the
    process that holds it.
    """
    lacking = [
        not (is_readable(value) or value.sharding == sharding)
        and not (sharding and can_relocate(value, sharding))
        for value, sharding in zip(values, shardings, strict=True)
    ]
    positions = sorted({i for own in cluster.gather(np.flatnonzero(lacking).tolist()) for i in own})
    if not positions:
        return list(values)
    cluster.agree(
        {"where the arrays that it passes are": [_whereabouts(values[i]) for i in positions]}
    )
    shared = cluster.together(lambda: {position: share(values[position]) for position in positions})
    return [shared.get(position, value) for position, value in enumerate(values)]


def _whereabouts(value: Any) -> Any:
    if not isinstance(value, jax.Array):
        return None
    return value.shape, value.dtype, _parts(value.sharding, value.shape)


def _parts(sharding: Any, shape: tuple[int, ...]) -> list[Any]:
    return [(device.id, index) for device, index in sharding.devices_indices_map(shape).items()]


def _add_up(own: np.ndarray) -> np.ndarray:
    """Returns the sum of every process's array, which the processes' first devices compute."""
    by_process, add = _adder()
    table = jax.ShapeDtypeStruct((jax.process_count(), *own.shape), own.dtype)
    shard = jax.device_put(own[None], jax.local_devices()[0])
    return np.asarray(add(assemble(table, by_process, [shard])))


@functools.cache
def _adder() -> tuple[Sharding, Callable[[jax.Array], jax.Array]]:
    mesh = mesh_of(tuple(jax.local_devices(i)[0] for i in range(jax.process_count())))
    everywhere = NamedSharding(mesh, PartitionSpec())
    add = jax.jit(lambda table: table.sum(0, table.dtype), out_shardings=everywhere)
    return NamedSharding(mesh, PartitionSpec(REPLICA_AXIS)), add
