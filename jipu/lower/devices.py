"""Maps a plan's virtual IPUs and replicas onto the available devices.

A plan names no devices, so the same plan can run on fewer devices than it has IPUs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jipu.mesh.grid import Spec, trimmed
from jipu.options import REPLICA_AXIS, STAGE_AXIS
from jipu.plan.types import Placement, Plan


class Location(NamedTuple):
    """Describes a `Placement` on real devices. Equal locations need no transfer between them."""

    devices: tuple[Any, ...]
    mesh: tuple[tuple[str, int], ...]  # its axes and their sizes; jipu's own only if above 1
    spec: Spec  # with the axis that `Placement.varies` adds
    memory: str


@dataclass(frozen=True)
class DeviceMap:
    """Assigns devices to the replicas of each IPU.

    If there are too few devices, replicas share them first, and then IPUs do.
    """

    ipus: int
    replicas: int
    devices: Sequence[Hashable]
    has_host_memory: bool = True
    inner: tuple[tuple[str, int], ...] = ()  # the axes of one replica's devices for one IPU

    @staticmethod
    def ample(plan: Plan) -> DeviceMap:
        """Returns a map onto enough numbered devices that none is shared, as a report assumes."""
        numbers, inner = range(plan.device_count), tuple(plan.inner_axes.items())
        return DeviceMap(plan.ipus, plan.replicas, numbers, inner=inner)

    @functools.cached_property
    def shards(self) -> int:
        """Returns how many devices work on one micro-batch in one stage."""
        return math.prod(size for _, size in self.inner)

    @functools.cached_property
    def width(self) -> int:
        """Returns how many of an IPU's replicas run side by side."""
        room = max(1, len(self.devices) // (self.ipus * self.shards))
        return max(n for n in range(1, room + 1) if self.replicas % n == 0)

    @property
    def groups(self) -> int:
        """Returns how many groups of devices there are. Each serves one or more IPUs."""
        return min(self.ipus, len(self.devices) // (self.width * self.shards))

    def groups_of(self, ipus: Sequence[int]) -> tuple[int, ...]:
        """Returns each IPU's group of devices, or only the first IPU's if any two share one."""
        groups = tuple(ipu % self.groups for ipu in ipus)
        return groups if len(set(groups)) == len(groups) else groups[:1]

    def resolve(self, placement: Placement) -> Location:
        groups, width = self.groups_of(placement.ipus), self.width
        each = width * self.shards
        devices = tuple(d for group in groups for d in self.devices[group * each :][:each])
        mesh = {name: n for name, n in ((STAGE_AXIS, len(groups)), (REPLICA_AXIS, width)) if n > 1}
        mesh |= self.inner
        spec = (placement.varies, *placement.spec) if placement.varies else placement.spec
        spec = trimmed([tuple(name for name in names if name in mesh) for names in spec])
        memory = placement.memory if self.has_host_memory else "device"
        return Location(devices, tuple(mesh.items()), spec, memory)

    def devices_of(self, *ipus: int) -> tuple[Any, ...]:
        return self.resolve(Placement(ipus)).devices
