"""Converts the executor's timings to the record that a `Report` holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jipu.lower.fuse import ipus_of
from jipu.plan.types import Run
from jipu.report.records import MeasuredStep, MeasuredTask
from jipu.report.text import counted
from jipu.run.executor import Executor
from jipu.run.measure import Timing, time_step


def measure_step(executor: Executor, leaves: Sequence[Any]) -> MeasuredStep:
    """Runs the step, and returns a row of measured tasks for each IPU."""
    timings, seconds = time_step(executor, leaves)
    plan, devices = executor.lowered.plan, executor.lowered.devices
    rows: list[list[MeasuredTask]] = [[] for _ in range(plan.ipus)]
    for timing in timings:
        run = timing.instruction
        for ipu in ipus_of(run.task) if isinstance(run, Run) else plan.ipus_of(run):
            row, task = rows[ipu], _task(timing, ipu)
            # One pass of a stage may be several calls.
            if row and replace(row[-1], start=row[-1].end, end=task.end) == task:
                task = replace(task, start=row.pop().start)
            row.append(task)
    platform = devices.devices_of(0)[0].platform.upper()
    what = counted(devices.groups * devices.width, f"{platform} device")
    return MeasuredStep(seconds, what, tuple(map(tuple, rows)))


def _task(timing: Timing, ipu: int) -> MeasuredTask:
    run, micro_batch, start, end = timing
    if not isinstance(run, Run):
        return MeasuredTask("exchange", None, None, start, end)
    stage = next(part.stage for part in run.task.parts or (run.task,) if ipu in part.stage.ipus)
    return MeasuredTask(run.task.kind, stage.id, micro_batch, start, end)
