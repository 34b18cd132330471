"""Defines the record that holds a `Report`'s data. The views read it, and `Report` offers them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from jipu.options import Options
from jipu.report.choices import ChoiceRecord
from jipu.report.memory import KernelRecord, MemoryRecord
from jipu.report.programs import ProgramRecord
from jipu.report.records import (
    FlowRecord,
    LoopRecord,
    MeasuredStep,
    MeshRecord,
    OpRecord,
    ScheduleRecord,
    StageRecord,
    StashRecord,
)
from jipu.report.times import TimeRecord
from jipu.targets import MK2, Target


@dataclass(frozen=True, repr=False)
class StepRecord:
    """Holds the fields of a `Report`, whose docstring describes each."""

    name: str
    ipus: int
    replicas: int
    pipelined: bool
    ops: tuple[OpRecord, ...]
    stages: tuple[StageRecord, ...]
    flows: tuple[FlowRecord, ...]
    stashes: tuple[StashRecord, ...]
    schedules: tuple[ScheduleRecord, ...]
    notes: tuple[str, ...]
    target: Target | None = None
    memory: tuple[MemoryRecord, ...] = ()
    kernels: tuple[KernelRecord, ...] = ()
    unmodelled: tuple[str, ...] = ()
    chosen: ChoiceRecord | None = None
    measured: MeasuredStep | None = None
    seconds: float = 0.0
    flops: int = 0
    mesh: MeshRecord | None = None
    collectives: dict[str, int] = field(default_factory=dict, hash=False)
    timed_on: Target = MK2  # the default is for files of earlier releases
    working_copies: tuple[int, ...] = ()
    times: tuple[TimeRecord, ...] = field(default=(), compare=False)  # they hold source lines
    loops: tuple[LoopRecord, ...] = ()
    samples: int = 0
    tokens: int = 0
    # They depend on the compiler and the devices, so they are not compared.
    programs: tuple[ProgramRecord, ...] | None = field(default=None, compare=False)
    # Options may hold functions and devices, so they are neither saved nor compared.
    options: Options | None = field(default=None, compare=False, metadata={"saved": False})
    arguments: dict[str, Any] = field(
        default_factory=dict, compare=False, metadata={"saved": False}
    )

    @property
    def unit(self) -> str:
        """Says what the views call the place where a stage runs, such as "IPU" or "GPU"."""
        devices = len(self.mesh.groups[0][0]) if self.mesh else 1
        return (self.target or self.timed_on).unit(devices)

    @property
    def utilization(self) -> float:
        """Returns the useful FLOPs, as a share of what all the devices could do in 16 bits."""
        target = self.target or self.timed_on
        devices = self.ipus * target.thread_gain
        devices = min(devices, target.cores) if target.kind == "cpu" else devices
        return self.flops / (self.seconds * devices * target.float16_flops) if self.seconds else 0.0

    @property
    def fits(self) -> bool:
        """Says whether every tile holds what it must. With no target, no limit is checked."""
        return all(memory.fits for memory in self.memory)

    @property
    def schedule(self) -> ScheduleRecord:
        """Returns the main loop's schedule, or an empty one if there is no loop."""
        empty = ScheduleRecord("none", 0, (), 0.0, 0.0)
        return max(self.schedules, key=lambda schedule: schedule.modelled_seconds, default=empty)
