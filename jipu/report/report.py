"""`Report`: what a step would do, known before anything is compiled."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from jipu.errors import refusal
from jipu.report import text
from jipu.report.choices import ChoiceRecord
from jipu.report.data import to_dict
from jipu.report.memory import KernelRecord, MemoryRecord
from jipu.report.records import FlowRecord, OpRecord, ScheduleRecord, StageRecord, StashRecord
from jipu.targets import Target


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
        target: The chip that was modelled, or None.
        memory: The modelled peak of each IPU.
        kernels: The distinct matmul and convolution code on each IPU.
        unmodelled: Primitives that the memory model has no rule for. Each is taken to need its
            results and nothing more.
        chosen: What `auto_partition` and `schedule="auto"` chose; None without them.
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
    target: Target | None = None
    memory: tuple[MemoryRecord, ...] = ()
    kernels: tuple[KernelRecord, ...] = ()
    unmodelled: tuple[str, ...] = ()
    chosen: ChoiceRecord | None = None

    @property
    def fits(self) -> bool:
        """Whether every tile holds what it must. With no target, it does."""
        return all(memory.fits for memory in self.memory)

    @property
    def schedule(self) -> ScheduleRecord:
        """The main loop's schedule; an empty one if there is no loop."""
        empty = ScheduleRecord("none", 0, (), 0.0, 0.0)
        return max(self.schedules, key=lambda schedule: schedule.modelled_seconds, default=empty)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report in the format that the suffix of `path` names."""
        file = Path(path)
        if (view := _VIEWS.get(file.suffix.lower())) is None:
            raise refusal(
                f"A report cannot be saved as {file.name!r}.",
                f"End the name with {' or '.join(_VIEWS)}.",
            )
        file.write_text(view(self), encoding="utf-8")

    def __repr__(self) -> str:
        return text.render(self)


def _as_json(report: Report) -> str:
    return json.dumps({"fits": report.fits, **to_dict(report)})


_VIEWS = {".json": _as_json}
