"""Maps a plan's IPUs to JAX devices, and its buffers to shardings on them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jipu import compat
from jipu.errors import check_count, refusal
from jipu.lower.devices import DeviceMap, Location
from jipu.options import REPLICA_AXIS
from jipu.plan.types import Buffer, Plan

_HOST_MEMORY = "pinned_host"


def configure(*, devices: int) -> None:
    """Asks JAX for `devices` CPU devices. Call it before anything else uses JAX.

    Calling it again with the same count does nothing, so a notebook's cell can be run twice.

    Importing jipu changes no setting of JAX.

    Args:
        devices: The number of CPU devices in this process. One for each core is a good start.

    Examples:
        >>> jipu.configure(devices=8)
        >>> len(jax.devices("cpu"))
        8
    """
    check_count("devices", devices, minimum=1)
    try:
        jax.config.update("jax_num_cpu_devices", int(devices))
    except RuntimeError:
        if (started := jax.local_device_count("cpu")) != devices:
            raise refusal(
                f"JAX has already started with {started} CPU device(s), not {devices}.",
                "Call jipu.configure before creating any array; in a notebook, restart the kernel. "
                "Or leave it out: IPUs share the devices that there are.",
            ) from None


def local_devices(plan: Plan) -> DeviceMap:
    """Maps the plan's IPUs to the devices that JAX has in this run."""
    kinds = {memory.kind for memory in jax.local_devices()[0].addressable_memories()}
    devices, inner = tuple(jax.devices()), tuple(plan.inner_axes.items())
    if (grid := plan.grid) is not None:
        if plan.device_count > len(devices):
            raise refusal(
                f"The step is planned for {plan.device_count} devices of a mesh, but JAX has "
                f"{len(devices)}.",
                "Run it where there are as many; on a CPU, jipu.configure(devices=...) makes more. "
                "A report needs none.",
            )
        if grid.devices and max(grid.devices) < len(devices):
            devices = tuple(devices[number] for number in grid.devices)
    return DeviceMap(plan.ipus, plan.replicas, devices, _HOST_MEMORY in kinds, inner)


def struct_of(buffer: Buffer, devices: DeviceMap) -> jax.ShapeDtypeStruct:
    """Returns the shape, dtype and sharding of the array that holds `buffer` for all replicas."""
    aval, placement = buffer.aval, buffer.placement
    shape = (devices.replicas, *aval.shape) if placement.varies else aval.shape
    sharding = sharding_of(devices.resolve(placement))
    return jax.ShapeDtypeStruct(shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def processes_of(devices: Iterable[Any]) -> set[int]:
    return {device.process_index for device in devices}


def are_several_cpus(devices: Collection[Any]) -> bool:
    """Tells whether XLA may hang if much is queued on `devices`; see `Machine.longest_queue`."""
    return len(devices) > 1 and all(device.platform == "cpu" for device in devices)


def put(value: Any, sharding: Sharding) -> jax.Array:
    """Does `jax.device_put` via device memory, as JAX cannot move host memory between devices."""
    if isinstance(value, jax.Array) and value.sharding != sharding:
        if _has_odd_layout(value):  # JAX 0.10 would misread it on another device
            value = copy(value)
        route = value.sharding, sharding
        if any(stop.memory_kind == _HOST_MEMORY for stop in route):
            for stop in route:
                value = jax.device_put(value, stop.with_memory_kind("device"))
    return jax.device_put(value, sharding)


def _has_odd_layout(array: jax.Array) -> bool:
    if array.ndim < 2 or array.sharding.memory_kind == _HOST_MEMORY:
        return False
    return compat.layout_of(array) != compat.default_layout(array.sharding, array)


def copy(array: Any) -> jax.Array:
    """Returns a copy in a new buffer.

    A host array is copied through device memory, because a copy made within host memory would get a
    layout that cannot be transferred.
    """
    if isinstance(array, jax.Array) and not array.sharding.addressable_devices:
        return array  # it is another process's
    if not isinstance(array, jax.Array) or array.sharding.memory_kind != _HOST_MEMORY:
        # `jax.jit` would move an array that is not committed to the default device.
        is_loose = isinstance(array, jax.Array) and not array.committed
        return _copy(jax.device_put(array, array.sharding) if is_loose else array)
    return put(_copy(put(array, array.sharding.with_memory_kind("device"))), array.sharding)


_copy = jax.jit(lambda array: array.copy())


def views(arrays: Sequence[jax.Array], types: Sequence[Any]) -> list[jax.Array]:
    """Returns arrays of the given `types` and shardings that reuse the shards of `arrays`."""
    shards = {}
    for array in map(key_data, arrays):
        if isinstance(sharding := array.sharding, NamedSharding):
            shards.update({shard.device: shard.data for shard in array.addressable_shards})
        else:
            shards.update(dict.fromkeys(sharding.addressable_devices, array))

    def view(like: Any) -> jax.Array:
        own = [shards[device] for device in like.sharding.addressable_devices]
        if own and not isinstance(like.sharding, NamedSharding):
            return like_keys(like, own[0])
        return like_keys(like, assemble(data_type(like), like.sharding, own))

    return list(map(view, types))


def mesh_of(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), (REPLICA_AXIS,))


@functools.cache
def sharding_of(location: Location) -> Sharding:
    devices, axes, spec, memory = location
    if not axes:
        sharding = compat.single_device_sharding(devices[0])
    else:
        names, sizes = zip(*axes, strict=True)
        mesh = Mesh(np.array(devices).reshape(sizes), names)
        sharding = NamedSharding(mesh, PartitionSpec(*(each or None for each in spec)))
    return sharding.with_memory_kind(_HOST_MEMORY) if memory == "host" else sharding


def assemble(like: Any, sharding: Any, shards: list[jax.Array]) -> jax.Array:
    return jax.make_array_from_single_device_arrays(like.shape, sharding, shards, dtype=like.dtype)


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and compat.is_key(value)


def key_data(value: Any) -> Any:
    return jax.random.key_data(value) if _is_key(value) else value


def data_type(struct: jax.ShapeDtypeStruct) -> Any:
    if not _is_key(struct):
        return struct
    return jax.eval_shape(key_data, jax.ShapeDtypeStruct(struct.shape, struct.dtype))


def like_keys(value: Any, data: jax.Array) -> jax.Array:
    """Undoes `key_data`."""
    return jax.random.wrap_key_data(data, dtype=value.dtype) if _is_key(value) else data
