"""Which JAX devices stand in for each virtual IPU."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jipu import compat
from jipu.errors import check_count, refusal
from jipu.plan.types import Buffer

REPLICA_AXIS = "replica"
_HOST_MEMORY = "pinned_host"


def configure(*, devices: int) -> None:
    """Asks JAX for `devices` CPU devices. Call it before anything else uses JAX.

    Calling it again with the same count does nothing, so a notebook's cell can be run twice.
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


@dataclass(frozen=True)
class Layout:
    """The devices of each IPU's replicas. With too few, replicas fold and then IPUs share."""

    ipus: int
    replicas: int
    devices: tuple[Any, ...]

    @functools.cached_property
    def width(self) -> int:
        """How many devices one IPU's replicas are spread over."""
        room = max(1, len(self.devices) // self.ipus)
        return max(n for n in range(1, room + 1) if self.replicas % n == 0)

    def devices_of(self, ipu: int) -> tuple[Any, ...]:
        start = ipu % (len(self.devices) // self.width) * self.width
        return self.devices[start : start + self.width]

    def sharding(self, buffer: Buffer) -> Sharding:
        axis = 0 if buffer.per_replica else buffer.split_axis
        sharding = _sharding(self.devices_of(buffer.ipu), axis)
        return _on_host(sharding) if buffer.on_host else sharding

    def struct(self, buffer: Buffer) -> jax.ShapeDtypeStruct:
        """The array that holds `buffer` for all replicas."""
        aval = buffer.aval
        shape = (self.replicas, *aval.shape) if buffer.per_replica else aval.shape
        return jax.ShapeDtypeStruct(
            shape, aval.dtype, sharding=self.sharding(buffer), weak_type=aval.weak_type
        )


def are_several_cpus(devices: Collection[Any]) -> bool:
    """Whether XLA may hang if much work is queued on `devices`; see `queues.py`."""
    return len(devices) > 1 and all(device.platform == "cpu" for device in devices)


def put(value: Any, sharding: Sharding) -> jax.Array:
    """`jax.device_put`, by way of device memory: only there can JAX change an array's devices."""
    if isinstance(value, jax.Array) and value.sharding != sharding:
        route = value.sharding, sharding
        if any(stop.memory_kind == _HOST_MEMORY for stop in route):
            for stop in route:
                value = jax.device_put(value, stop.with_memory_kind("device"))
    return jax.device_put(value, sharding)


def copy(array: Any) -> jax.Array:
    """A buffer of its own. Copied within host memory, it would get a layout that cannot move."""
    if not isinstance(array, jax.Array) or array.sharding.memory_kind != _HOST_MEMORY:
        return _copy(array)
    if not array.sharding.addressable_devices:  # it is another process's
        return array
    return put(_copy(put(array, array.sharding.with_memory_kind("device"))), array.sharding)


_copy = jax.jit(lambda array: array.copy())


def mesh_of(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), (REPLICA_AXIS,))


@functools.cache
def _on_host(sharding: Any) -> Sharding:
    """`sharding` in host memory, on a backend that has any."""
    kinds = {memory.kind for memory in jax.local_devices()[0].addressable_memories()}
    return sharding.with_memory_kind(_HOST_MEMORY) if _HOST_MEMORY in kinds else sharding


@functools.cache
def _sharding(devices: tuple[Any, ...], axis: int | None) -> Sharding:
    if len(devices) == 1:
        return compat.single_device_sharding(devices[0])
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, REPLICA_AXIS)
    return NamedSharding(mesh_of(devices), spec)
