"""Puts modelled and measured work in one form, for the timelines and for a Chrome trace."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from jipu.report.records import MeasuredStep, ScheduleRecord
from jipu.report.step import StepRecord
from jipu.report.text import modelled_chip

KIND_NAMES = {
    "forward": "forward",
    "backward": "backward",
    "weight_gradient": "weight gradients",
    "forward_backward": "forward and backward",
    "exchange": "exchange between replicas",
    "outer": "outside the loop",
}
_KIND_OF_ACTION = {"F": "forward", "B": "backward", "W": "weight_gradient"}


class Span(NamedTuple):
    kind: str
    stage: int | None
    micro_batch: int | None
    start: float
    end: float

    @property
    def description(self) -> str:
        numbers = ("stage", self.stage), ("micro-batch", self.micro_batch)
        return ", ".join(
            [KIND_NAMES[self.kind], *(f"{a} {n}" for a, n in numbers if n is not None)]
        )


Lanes: TypeAlias = Sequence[Sequence[Span]]  # by IPU, each in order of time


def modelled_lanes(schedule: ScheduleRecord) -> Lanes:
    return [
        [
            Span(_KIND_OF_ACTION[a.kind], a.stage, a.micro_batch, a.modelled_start, a.modelled_end)
            for a in row
        ]
        for row in schedule.actions
    ]


def step_lane(report: StepRecord, ipu: int) -> list[Span]:
    """Returns an IPU's passes in all the loops, timed from the start of the step."""
    spans = [
        span._replace(start=span.start + timed.start, end=span.end + timed.start)
        for loop, timed in zip(report.schedules, report.loops, strict=False)
        for lane in modelled_lanes(replace(loop, actions=loop.actions[ipu : ipu + 1]))
        for span in lane
    ]
    return sorted(spans, key=lambda span: span.start)


def measured_lanes(measured: MeasuredStep) -> Lanes:
    return [
        [Span(t.kind, t.stage, t.micro_batch, t.start, t.end) for t in row]
        for row in measured.tasks
    ]


def chrome_trace(report: StepRecord) -> str:
    """Returns Trace Event JSON, with a process for each timeline and a thread for each IPU."""
    timelines = [
        (f"modelled: {schedule.name} at {modelled_chip(report)}'s rates", modelled_lanes(schedule))
        for schedule in report.schedules
    ]
    if measured := report.measured:
        timelines.insert(0, (f"measured: on {measured.devices}", measured_lanes(measured)))
    names = {stage.id: stage.name for stage in report.stages if stage.name}
    events = [
        event
        for process, (title, lanes) in enumerate(timelines, 1)
        for event in _events(process, title, lanes, names, report.unit)
    ]
    return json.dumps({"traceEvents": events})


def _events(
    process: int, title: str, lanes: Lanes, names: dict[Any, str], unit: str
) -> Iterator[Any]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
    for ipu, lane in enumerate(lanes):
        place = {"pid": process, "tid": process * 10_000 + ipu}  # thread ids are global
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"{unit} {ipu}"}}
        for span in lane:
            # Whole nanoseconds, as viewers keep them, so that neighbours do not come to overlap.
            start, end = round(span.start * 1e9), round(span.end * 1e9)
            name = span._replace(micro_batch=None).description
            yield {
                "ph": "X",
                "name": name + (f" ({names[span.stage]})" if span.stage in names else ""),
                "cat": title.partition(":")[0],
                **place,
                "ts": start / 1000,
                "dur": (end - start) / 1000,
                "args": {"stage": span.stage, "micro_batch": span.micro_batch},
            }
