"""Which devices stand in for each virtual IPU."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jipu.plan.resting import trimmed
from jipu.plan.types import REPLICA_AXIS, STAGE_AXIS, Placement, Plan, Spec


class Location(NamedTuple):
    """A `Placement` on real devices. Arrays in equal ones need no transfer."""

    devices: tuple[Any, ...]
    mesh: tuple[tuple[str, int], ...]  # the names and sizes of its axes that have several devices
    spec: Spec  # with the axis that `Placement.varies` adds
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

    def groups_of(self, ipus: Sequence[int]) -> tuple[int, ...]:
        """The set of devices of each IPU. If any share one, all go to the first's."""
        groups = tuple(ipu % self.groups for ipu in ipus)
        return groups if len(set(groups)) == len(groups) else groups[:1]

    def resolve(self, placement: Placement) -> Location:
        groups, width = self.groups_of(placement.ipus), self.width
        devices = tuple(d for group in groups for d in self.devices[group * width :][:width])
        mesh = {name: n for name, n in ((STAGE_AXIS, len(groups)), (REPLICA_AXIS, width)) if n > 1}
        spec = (placement.varies, *placement.spec) if placement.varies else placement.spec
        spec = trimmed([tuple(name for name in names if name in mesh) for names in spec])
        memory = placement.memory if self.has_host_memory else "device"
        return Location(devices, tuple(mesh.items()), spec, memory)

    def devices_of(self, *ipus: int) -> tuple[Any, ...]:
        return self.resolve(Placement(ipus)).devices
