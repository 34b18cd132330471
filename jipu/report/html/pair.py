"""Draws two reports side by side, on shared scales."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup

from jipu.report.differences import Difference, differences
from jipu.report.html import memory
from jipu.report.html.chart import HALF_WIDTH
from jipu.report.html.markup import remark, section, table, tag
from jipu.report.html.page import fragment
from jipu.report.html.summary import verdict
from jipu.report.html.timeline import timeline, timeline_legend
from jipu.report.spans import Lanes, measured_lanes, modelled_lanes
from jipu.report.step import StepRecord


def comparison_fragment(title: str, reports: Sequence[StepRecord], labels: Sequence[str]) -> Markup:
    rows = ((d.name, *d.values, _change(d)) for d in differences(*reports))
    unit = reports[0].unit
    parts = [
        tag("h2", title),
        _columns(labels, map(verdict, reports)),
        table(("", *labels, "change"), rows, numeric=(1, 2, 3)),
    ]
    if all(report.schedule.modelled_seconds for report in reports):
        lanes = [modelled_lanes(report.schedule) for report in reports]
        seconds = max(report.schedule.modelled_seconds for report in reports)
        parts.append(_timelines("Schedule", "modelled", labels, lanes, seconds, unit))
    if len(steps := [report.measured for report in reports if report.measured]) == 2:
        lanes, seconds = list(map(measured_lanes, steps)), max(step.seconds for step in steps)
        parts.append(_timelines("One real step", "measured", labels, lanes, seconds, unit))
    if all(report.memory for report in reports):
        both = [each for report in reports for each in report.memory]
        reach = memory.axis_reach(both)
        bars = (memory.category_bars(report.memory, reach, HALF_WIDTH) for report in reports)
        curves = (memory.liveness(report, (), reach, HALF_WIDTH) for report in reports)
        charts = [
            _columns(labels, bars),
            memory.category_legend(both),
            tag("h4", "Live memory through the step"),
            remark(f"On the fullest {unit} of each."),
            tag("div", (tag("div", curve) for curve in curves), class_="jipu-pair"),
        ]
        parts.append(section("Memory", "modelled", charts))
    return fragment(parts)


def _columns(labels: Sequence[str], contents: Iterable[Any]) -> Markup:
    columns = (tag("div", tag("h4", name), x) for name, x in zip(labels, contents, strict=True))
    return tag("div", columns, class_="jipu-pair")


def _timelines(
    title: str, basis: str, labels: Sequence[str], lanes: Sequence[Lanes], seconds: float, unit: str
) -> Markup:
    charts = _columns(labels, (timeline(each, seconds, basis, unit, HALF_WIDTH) for each in lanes))
    return section(title, basis, charts, timeline_legend(lanes, HALF_WIDTH))


def _change(difference: Difference) -> Markup:
    tone = {True: "jipu-better", False: "jipu-worse", None: None}[difference.is_better]
    return tag("span", difference.change, class_=tone)
