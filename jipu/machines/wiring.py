"""Maps IPUs, replicas and shards to device numbers, which decide the link between any two."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jipu.options import REPLICA_AXIS, STAGE_AXIS, Options


@dataclass(frozen=True)
class Wiring:
    """Describes a mesh by the stride of each axis. Devices are numbered host by host."""

    # For each axis of the mesh: its size, and how far apart two neighbours along it are.
    axes: tuple[tuple[str, int, int], ...] = ((STAGE_AXIS, 1, 1),)

    @property
    def inner(self) -> list[tuple[str, int, int]]:
        return [axis for axis in self.axes if axis[0] not in (STAGE_AXIS, REPLICA_AXIS)]

    @property
    def shards(self) -> int:
        """Returns how many devices work together on one micro-batch."""
        return math.prod(size for _, size, _ in self.inner)

    def stride(self, name: str) -> int:
        return next((stride for own, _, stride in self.axes if own == name), 1)

    def along(self, names: Iterable[str]) -> list[int]:
        """Returns the devices that differ from device 0 only along these axes, in their order."""
        axes, devices = {name: (size, stride) for name, size, stride in self.axes}, [0]
        for size, stride in (axes[name] for name in names if name in axes):
            devices = [device + index * stride for device in devices for index in range(size)]
        return devices

    def first(self, count: int, name: str) -> range:
        """Returns the first `count` devices along an axis."""
        return range(0, count * self.stride(name), self.stride(name))


def wiring_of(options: Options) -> Wiring:
    """Returns the wiring. Without a mesh, an IPU's replicas are neighbours, as at run time."""
    if options.mesh is None:
        return Wiring(((STAGE_AXIS, 1, options.replicas), (REPLICA_AXIS, options.replicas, 1)))
    numbers = device_numbers(options.mesh)
    spans = (int(np.ptp(numbers, axis).max()) for axis in range(numbers.ndim))
    return Wiring(
        tuple(
            (name, size, max(1, span // max(1, size - 1)))
            for (name, size), span in zip(options.mesh.shape.items(), spans, strict=True)
        )
    )


def device_numbers(mesh: Mesh | AbstractMesh) -> np.ndarray:
    """Returns each device's position in `jax.devices()`, in the mesh's shape.

    The devices of an abstract mesh are numbered in order.
    """
    if not isinstance(mesh, Mesh):
        return np.arange(mesh.size).reshape(tuple(mesh.shape.values()))
    numbers = {device: number for number, device in enumerate(jax.devices())}
    return np.array([numbers[device] for device in mesh.devices.flat]).reshape(mesh.devices.shape)
