"""Moves arrays between the processes of `jax.distributed`, with XLA's own collectives.

Every process calls these functions in the same order. An array on other processes' devices is a
`jax.Array` here too: one with no shards.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jipu import compat
from jipu.errors import refusal
from jipu.run.devices import REPLICA_AXIS, are_several_cpus, mesh_of, put

_MOST_FACTS = 8


def device_get(tree: Any) -> Any:
    """Like `jax.device_get`, but also for arrays that other processes hold.

    Every process must call it with the same tree, and each gets all of it.
    """
    if jax.process_count() == 1:
        return jax.device_get(tree)
    leaves, structure = jax.tree.flatten(tree)
    with watching_peers():
        agree({"the call that it makes": "device_get", "the number of arrays": len(leaves)})
        return jax.device_get(structure.unflatten(_readable(leaves, [None] * len(leaves))))


@contextlib.contextmanager
def watching_peers() -> Iterator[None]:
    """Explains the error with which a CPU collective fails when a peer is gone."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "gloo" not in str(error).lower():
            raise
        if "context initialization failed" in str(error):
            raise refusal(
                f"Process {jax.process_index()} waited in vain for its first contact with another.",
                "If that one is only slower to start, call jipu.device_get(()) in every process "
                "right after jax.distributed.initialize.",
            ) from error
        raise refusal(
            f"Process {jax.process_index()} cannot reach another process, which has most likely "
            "ended.",
            "See that process's output. Then start all of them again, from the last checkpoint.",
        ) from error


def move(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """Each value on its sharding, if it has one. What changes process goes through the hosts."""
    if jax.process_count() == 1:
        pairs = zip(values, shardings, strict=True)
        return [x if sharding is None else put(x, sharding) for x, sharding in pairs]
    with watching_peers():
        wanted = [s and _parts(s, x.shape) for x, s in zip(values, shardings, strict=True)]
        agree({"the call that it makes": "move", "out_shardings": wanted})
        return spread(values, shardings)


def spread(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """`move`, for shardings that the processes are known to agree on."""
    chosen = [i for i, sharding in enumerate(shardings) if sharding is not None]
    moved = list(values)
    readable = _readable([values[i] for i in chosen], [shardings[i] for i in chosen])
    for position, value in zip(chosen, readable, strict=True):
        moved[position] = place(value, shardings[position])
    return moved


def place(value: Any, sharding: Any) -> Any:
    """Puts this process's share of a value that it can read on `sharding`."""
    if isinstance(value, jax.Array) and value.sharding == sharding:
        return value
    data = _data(value)
    host = np.asarray(data, jax.typeof(data).dtype)
    parts = sharding.addressable_devices_indices_map(host.shape)
    # Copies, since a device may adopt host memory, which its owner could go on to change.
    memory = sharding.memory_kind  # the host's, for offloaded state
    homes = (compat.single_device_sharding(device).with_memory_kind(memory) for device in parts)
    shards = list(map(jax.device_put, (np.array(host[index]) for index in parts.values()), homes))
    return _like(value, _assemble(host, sharding, shards))


def absent(struct: jax.ShapeDtypeStruct) -> jax.Array:
    """Stands for an array on devices that this process does not hold."""
    return _like(struct, _assemble(_data_struct(struct), struct.sharding, []))


def rebuilt(array: jax.Array) -> jax.Array:
    """A new, strongly typed array of the same shards."""
    data = _data(array)
    return _like(array, _assemble(data, data.sharding, [s.data for s in data.addressable_shards]))


def is_readable(value: Any) -> bool:
    """Whether this process holds all of `value`."""
    if not isinstance(value, jax.Array) or value.is_fully_addressable:
        return True
    return value.is_fully_replicated and bool(value.sharding.addressable_devices)


def sender(
    sources: tuple[Any, ...], targets: tuple[Any, ...], result: jax.ShapeDtypeStruct
) -> Callable[[jax.Array], jax.Array]:
    """A function that copies each source device's shard to its target, asynchronously.

    Only the processes that hold one of these devices call it.
    """
    data = _data_struct(result)
    shard = jax.ShapeDtypeStruct(result.sharding.shard_shape(data.shape), data.dtype)
    receivers = [device for device in targets if device.process_index == jax.process_index()]
    pairs = [(i, len(sources) + i) for i in range(len(sources))]
    sharding, permute = _collective(
        sources + targets, lambda x: jax.lax.ppermute(x, REPLICA_AXIS, pairs)
    )
    compiled = permute.lower(shard.update(sharding=sharding)).compile()
    must_wait = are_several_cpus(sharding.addressable_devices)

    def send(value: jax.Array) -> jax.Array:
        shards = [part.data for part in _data(value).addressable_shards]
        shards += [jnp.zeros(shard.shape, shard.dtype, device=device) for device in receivers]
        arrived = compiled(_assemble(shard, sharding, shards))
        if must_wait:
            arrived.block_until_ready()
        shards = [part.data for part in arrived.addressable_shards if part.device in receivers]
        return _like(result, _assemble(data, result.sharding, shards))

    return send


def share(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """A copy of each array for this process alone, wherever its shards are."""
    if not arrays:
        return []
    hosts = []
    for data in map(_data, arrays):
        hosts.append(np.zeros(data.shape, data.dtype))
        for shard in data.addressable_shards:
            if shard.replica_id == 0:
                hosts[-1][shard.index] = np.asarray(shard.data)
    # Each byte is zero in all processes but one, so the sum is exact for any dtype.
    total = _add_up(np.concatenate([host.reshape(-1).view(np.uint8) for host in hosts]))
    parts = np.split(total, np.cumsum([host.nbytes for host in hosts[:-1]]))
    return [
        _like(array, jnp.asarray(part.view(host.dtype).reshape(host.shape)))
        for array, host, part in zip(arrays, hosts, parts, strict=True)
    ]


def agree(facts: Mapping[str, Any]) -> None:
    """Refuses, in every process, unless all have the same `facts`. Their `repr`s are compared."""
    # The table's size is fixed, so that processes which compare different things still meet.
    table = np.zeros((jax.process_count(), _MOST_FACTS, hashlib.sha256().digest_size), np.uint8)
    for number, fact in enumerate(facts.values()):
        digest = hashlib.sha256(repr(fact).encode()).digest()
        table[jax.process_index(), number] = np.frombuffer(digest, np.uint8)
    differs = ((table := _add_up(table)) != table[0]).any(axis=-1)
    for name, column in zip(facts, differs.T, strict=False):
        if column.any():
            raise refusal(
                f"Process {column.argmax()} differs from process 0 in {name}.",
                "Run the same script in every process, with the same options, versions and seeds, "
                "and make the same calls in the same order.",
            )


def _readable(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """`values`, with a local copy of each that some process can neither read nor leave in place.

    They must ask one another: to its holder, a stage's array looks like any local one.
    """
    lacking = [
        not (is_readable(value) or value.sharding == sharding)
        for value, sharding in zip(values, shardings, strict=True)
    ]
    readable = list(values)
    if positions := np.flatnonzero(_add_up(np.array(lacking, np.int32))).tolist():
        agree({"where the arrays that it passes are": [_whereabouts(values[i]) for i in positions]})
    for position in positions:
        (readable[position],) = share([values[position]])
    return readable


def _whereabouts(value: Any) -> Any:
    if not isinstance(value, jax.Array):
        return None
    return value.shape, value.dtype, _parts(value.sharding, value.shape)


def _parts(sharding: Any, shape: tuple[int, ...]) -> list[Any]:
    return [(device.id, index) for device, index in sharding.devices_indices_map(shape).items()]


def _add_up(array: np.ndarray) -> np.ndarray:
    """The sum of every process's `array`."""
    if not array.size:
        return array
    sharding, add = _adder()
    (device,) = sharding.addressable_devices
    return np.asarray(add(_assemble(array, sharding, [jax.device_put(array, device)])))


@functools.cache
def _adder() -> tuple[Any, Any]:
    devices = tuple(jax.local_devices(i)[0] for i in range(jax.process_count()))
    return _collective(devices, lambda x: jax.lax.psum(x, REPLICA_AXIS))


def _collective(devices: tuple[Any, ...], function: Callable[[Any], Any]) -> tuple[Any, Any]:
    """`function` on each device's own value. Calling those replicated spares a stacking axis."""
    mesh, spec = mesh_of(devices), PartitionSpec()
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return NamedSharding(mesh, spec), jax.jit(mapped)


def _assemble(like: Any, sharding: Any, shards: list[jax.Array]) -> jax.Array:
    return jax.make_array_from_single_device_arrays(like.shape, sharding, shards, dtype=like.dtype)


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and compat.is_key(value)


def _data(value: Any) -> Any:
    return jax.random.key_data(value) if _is_key(value) else value


def _data_struct(struct: jax.ShapeDtypeStruct) -> Any:
    return jax.eval_shape(_data, jax.ShapeDtypeStruct(struct.shape, struct.dtype))


def _like(value: Any, data: jax.Array) -> jax.Array:
    """Undoes `_data`."""
    return jax.random.wrap_key_data(data, dtype=value.dtype) if _is_key(value) else data
