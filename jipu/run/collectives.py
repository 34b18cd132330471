"""Moves arrays between the processes of `jax.distributed`, with XLA's own collectives.

Every process calls these functions in the same order. An array on other processes' devices is a
`jax.Array` here too: one with no shards.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jipu import compat
from jipu.errors import refusal
from jipu.ir.convert import with_type
from jipu.options import REPLICA_AXIS
from jipu.run.agreement import agree, everywhere, gather, stacked
from jipu.run.devices import (
    are_several_cpus,
    assemble,
    data_type,
    key_data,
    like_keys,
    mesh_of,
    put,
)
from jipu.run.relocation import can_relocate, relocated

_made_together: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def device_get(tree: Any) -> Any:
    """Like `jax.device_get`, but also for arrays that other processes hold.

    Every process must call it with the same tree, and each gets all of it.

    >>> jipu.device_get({"x": jipu.jit(jnp.negative)(jnp.ones(2))})
    {'x': array([-1., -1.], dtype=float32)}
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
    """Each value on its sharding, if it has one. See `relocation` for those that skip the hosts."""
    if jax.process_count() == 1:
        pairs = zip(values, shardings, strict=True)
        return [x if sharding is None else put(x, sharding) for x, sharding in pairs]
    if not travellers(values, shardings):
        return place_all(values, shardings)
    with watching_peers():
        wanted = [s and _parts(s, x.shape) for x, s in zip(values, shardings, strict=True)]
        agree({"the call that it makes": "move", "out_shardings": wanted})
        return spread(values, shardings)


def travellers(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[int]:
    """The positions of the values that may have to change process, found without asking."""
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
    """`move`, for shardings that the processes are known to agree on."""
    chosen = [i for i, sharding in enumerate(shardings) if sharding is not None]
    readable = _readable([values[i] for i in chosen], [shardings[i] for i in chosen])
    fetched = dict(zip(chosen, readable, strict=True))
    return place_all([fetched.get(i, value) for i, value in enumerate(values)], shardings)


def place_all(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    return [x if s is None else place(x, s) for x, s in zip(values, shardings, strict=True)]


def place(value: Any, sharding: Any) -> Any:
    """Puts this process's share of a value that it can read on `sharding`."""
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


def broadcaster(types: Sequence[jax.ShapeDtypeStruct]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function that gives each process its own copy of such arrays, and waits for nothing."""
    holders = [min(d.process_index for d in each.sharding.device_set) for each in types]
    blanks = [stacked(np.zeros(data.shape, data.dtype)) for data in map(data_type, types)]

    def pick(tables: list[Any]) -> list[Any]:
        chosen = (like_keys(t, x[at]) for t, x, at in zip(types, tables, holders, strict=True))
        return list(map(with_type, chosen, types))  # type: ignore[arg-type]

    pick_locally = jax.jit(pick)

    def broadcast(arrays: Sequence[Any]) -> list[Any]:
        tables = [
            stacked(key_data(array).addressable_data(0)) if holder == jax.process_index() else blank
            for array, holder, blank in zip(arrays, holders, blanks, strict=True)
        ]
        return pick_locally([table.addressable_data(0) for table in gather(tables)])

    return broadcast if types else list


def absent(struct: jax.ShapeDtypeStruct) -> jax.Array:
    """Stands for an array on devices that this process does not hold."""
    return like_keys(struct, assemble(data_type(struct), struct.sharding, []))


def rebuilt(array: jax.Array) -> jax.Array:
    """A new, strongly typed array of the same shards."""
    data = key_data(array)
    return like_keys(
        array, assemble(data, data.sharding, [s.data for s in data.addressable_shards])
    )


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
    data = data_type(result)
    shape = result.sharding.shard_shape(data.shape)
    receivers = [device for device in targets if device.process_index == jax.process_index()]
    pairs = [(i, len(sources) + i) for i in range(len(sources))]
    mesh, spec = mesh_of(sources + targets), PartitionSpec(REPLICA_AXIS)
    # The devices' shards lie end to end along axis 0 of one array.
    rows = shape or (1,)
    both = jax.ShapeDtypeStruct(
        (mesh.size * rows[0], *rows[1:]), data.dtype, sharding=NamedSharding(mesh, spec)
    )
    permute = functools.partial(jax.lax.ppermute, axis_name=REPLICA_AXIS, perm=pairs)
    compiled = (
        jax.jit(jax.shard_map(permute, mesh=mesh, in_specs=spec, out_specs=spec))
        .lower(both)
        .compile()
    )
    must_wait = are_several_cpus(both.sharding.addressable_devices)

    def send(value: jax.Array) -> jax.Array:
        shards = [part.data.reshape(rows) for part in key_data(value).addressable_shards]
        shards += [jnp.zeros(rows, data.dtype, device=device) for device in receivers]
        arrived = compiled(assemble(both, both.sharding, shards))
        if must_wait:
            arrived.block_until_ready()
        parts = (part for part in arrived.addressable_shards if part.device in receivers)
        shards = [part.data.reshape(shape) for part in parts]
        return like_keys(result, assemble(data, result.sharding, shards))

    return send


def share(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """A copy of each array for this process alone, wherever its shards are."""
    if not arrays:
        return []
    hosts = []
    for data in map(key_data, arrays):
        hosts.append(np.zeros(data.shape, data.dtype))
        for shard in data.addressable_shards:
            if shard.replica_id == 0:
                hosts[-1][shard.index] = np.asarray(shard.data)
    # Each byte is zero in all processes but one, so the sum is exact for any dtype.
    total = _add_up(np.concatenate([host.reshape(-1).view(np.uint8) for host in hosts]))
    parts = np.split(total, np.cumsum([host.nbytes for host in hosts[:-1]]))
    return [
        like_keys(array, jnp.asarray(part.view(host.dtype).reshape(host.shape)))
        for array, host, part in zip(arrays, hosts, parts, strict=True)
    ]


def _readable(values: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """`values`, with a local copy of each that some process can neither read nor leave in place.

    They must ask one another: to its holder, a stage's array looks like any local one.
    """
    lacking = [
        not (is_readable(value) or value.sharding == sharding)
        and not (sharding and can_relocate(value, sharding))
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
    return np.asarray(_adder()(stacked(array)))


@functools.cache
def _adder() -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda table: table.sum(0, table.dtype), out_shardings=everywhere())
