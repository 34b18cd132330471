"""From the executor's timings to the record that a `Report` holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jipu.errors import refusal
from jipu.plan.types import Run
from jipu.report.records import MeasuredStep, MeasuredTask
from jipu.report.text import counted
from jipu.run.executor import Executor
from jipu.run.measure import Timing, time_step


def measure_step(executor: Any, leaves: Sequence[Any]) -> MeasuredStep:
    if not isinstance(executor, Executor):
        raise refusal(
            "A step that is spread over several processes cannot be measured.",
            "Measure it in one process, or use jax.profiler in each.",
        )
    timings, seconds = time_step(executor, leaves)
    layout = executor.layout
    rows: list[list[MeasuredTask]] = [[] for _ in range(layout.ipus)]
    for timing in timings:
        row, task = rows[timing.ipu], _task(timing)
        # Outlining cuts one pass of a stage into several programs.
        if row and replace(row[-1], start=row[-1].end, end=task.end) == task:
            task = replace(task, start=row.pop().start)
        row.append(task)
    devices = {device for ipu in range(layout.ipus) for device in layout.devices_of(ipu)}
    what = counted(len(devices), f"{layout.devices[0].platform.upper()} device")
    return MeasuredStep(seconds, what, tuple(map(tuple, rows)))


def _task(timing: Timing) -> MeasuredTask:
    run, _, start, end = timing
    if isinstance(run, Run):
        return MeasuredTask(run.task.kind, run.task.stage.id, run.micro_batch, start, end)
    return MeasuredTask("exchange", None, None, start, end)
