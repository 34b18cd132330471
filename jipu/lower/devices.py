"""Which devices stand in for each virtual IPU."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jipu.plan.types import Placement, Plan


class Location(NamedTuple):
    """A `Placement` on real devices. Arrays in equal ones need no transfer."""

    devices: tuple[Any, ...]
    spec: tuple[tuple[str, ...], ...]  # with the axis that `Placement.varies` adds
    memory: str


@dataclass(frozen=True)
class DeviceMap:
    """The devices of each IPU's replicas. With too few, replicas fold and then IPUs share."""

    ipus: int
    replicas: int
    devices: tuple[Hashable, ...]
    has_host_memory: bool = True

    @staticmethod
    def ample(plan: Plan) -> DeviceMap:
        """Numbers for devices, one for each IPU of each replica: what a report describes."""
        return DeviceMap(plan.ipus, plan.replicas, tuple(range(plan.ipus * plan.replicas)))

    @functools.cached_property
    def width(self) -> int:
        """How many devices one IPU's replicas are spread over."""
        room = max(1, len(self.devices) // self.ipus)
        return max(n for n in range(1, room + 1) if self.replicas % n == 0)

    @property
    def groups(self) -> int:
        """How many sets of devices there are that work side by side."""
        return min(self.ipus, len(self.devices) // self.width)

    def group_of(self, ipu: int) -> int:
        return ipu % self.groups

    def devices_of(self, ipu: int) -> tuple[Any, ...]:
        start = self.group_of(ipu) * self.width
        return self.devices[start : start + self.width]

    def resolve(self, placement: Placement) -> Location:
        devices = self.devices_of(placement.ipus[0])
        spec = (placement.varies, *placement.spec) if placement.varies else placement.spec
        memory = placement.memory if self.has_host_memory else "device"
        return Location(devices, spec if len(devices) > 1 else (), memory)
