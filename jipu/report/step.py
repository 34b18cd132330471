"""All that a `Report` knows. The views read this record, and `Report` offers the views."""

from __future__ import annotations

from dataclasses import dataclass

from jipu.report.choices import ChoiceRecord
from jipu.report.memory import KernelRecord, MemoryRecord
from jipu.report.records import (
    FlowRecord,
    MeasuredStep,
    OpRecord,
    ScheduleRecord,
    StageRecord,
    StashRecord,
)
from jipu.targets import Target


@dataclass(frozen=True, repr=False)
class StepRecord:
    """The fields of a `Report`, whose docstring describes each."""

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

    @property
    def fits(self) -> bool:
        """Whether every tile holds what it must. With no target, it does."""
        return all(memory.fits for memory in self.memory)

    @property
    def schedule(self) -> ScheduleRecord:
        """The main loop's schedule; an empty one if there is no loop."""
        empty = ScheduleRecord("none", 0, (), 0.0, 0.0)
        return max(self.schedules, key=lambda schedule: schedule.modelled_seconds, default=empty)
