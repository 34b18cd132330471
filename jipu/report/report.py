"""`Report`: what a step would do, known before anything is compiled."""

from __future__ import annotations

from dataclasses import dataclass

from jipu.report import text
from jipu.report.records import FlowRecord, OpRecord, ScheduleRecord, StageRecord, StashRecord


@dataclass(frozen=True, repr=False)
class Report:
    """Where each op runs and in what order. `str(report)` is a summary.

    Attributes:
        name: The function's.
        ipus: The IPUs reserved, replicas included.
        replicas: Copies of the pipeline. All that follows describes one.
        pipelined: Whether a micro-batch loop overlaps work on more than one IPU.
        ops: In program order, a loop's body once.
        stages: Those of the main loop: the one that takes longest.
        flows: What those stages send one another.
        stashes: What waits for a backward pass; never weights.
        schedules: One for each micro-batch loop.
        notes: What may surprise: shared devices, weights that are copied.
    """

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

    @property
    def schedule(self) -> ScheduleRecord:
        """The main loop's schedule; an empty one if there is no loop."""
        empty = ScheduleRecord("none", 0, (), 0.0, 0.0)
        return max(self.schedules, key=lambda schedule: schedule.modelled_seconds, default=empty)

    def __repr__(self) -> str:
        return text.render(self)
