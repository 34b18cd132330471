"""Draws the stages on their IPUs, and what flows between them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from markupsafe import Markup

from jipu.report.html.chart import FULL_WIDTH, box, canvas, clipped, faint, key, label, legend
from jipu.report.html.markup import code, folded, number, remark, section, table, tag
from jipu.report.html.style import GREY, TASK_COLOURS
from jipu.report.records import FlowRecord, StageRecord
from jipu.report.step import StepRecord
from jipu.report.text import counted, format_bytes, format_seconds, short_source

_HEADING, _PADDING = 22, 8
_MOST_DRAWN = 256  # stages; the table has the rest


@dataclass(frozen=True)
class _Grid:
    """Lays out a frame for each IPU, in rows. A frame holds a card for each of its stages."""

    ipus: int
    depth: int  # the most stages on one IPU
    has_far_flows: bool  # which no arrow can show, so the cards name them

    @property
    def is_compact(self) -> bool:
        return self.ipus > 12 or self.depth > 4

    @property
    def columns(self) -> int:
        return min(self.ipus, 8 if self.ipus > 12 else 4 if self.ipus in (7, 8) else 6)

    @property
    def gap(self) -> float:
        return 46.0 if self.columns > 6 else 60.0 if self.columns > 4 else 84.0

    @property
    def width(self) -> float:
        return min(418.0, (FULL_WIDTH - 2 + self.gap) / self.columns - self.gap)

    @property
    def card_height(self) -> int:
        return (30 if self.is_compact else 50) + 14 * self.has_far_flows

    @property
    def height(self) -> int:
        return _HEADING + self.depth * self.card_height

    def corner(self, ipu: int) -> tuple[float, float]:
        row, column = divmod(ipu, self.columns)
        return 1 + column * (self.width + self.gap), 1 + row * (self.height + 10.0)


def stages_section(report: StepRecord) -> Markup | None:
    if not report.stages:
        return None
    has_loop = bool(report.schedules)
    phases = ["forward"] + ["backward"] * any(s.modelled_backward_seconds for s in report.stages)
    return section(
        "Stages",
        "modelled" if has_loop else None,
        remark(_summary(report)),
        _diagram(report),
        legend(key(TASK_COLOURS[phase], phase) for phase in phases) if has_loop else None,
        folded("Stages and flows as tables", _stage_table(report), _flow_table(report)),
    )


def _seconds(stage: StageRecord) -> float:
    return stage.modelled_forward_seconds + stage.modelled_backward_seconds


def _summary(report: StepRecord) -> str:
    if not report.schedules:
        return "There is no micro-batch loop, so each stage runs once."
    text = "Bars are the time, and arrows the bytes sent, for one micro-batch."
    slowest = max(report.stages, key=_seconds)
    mean = sum(map(_seconds, report.stages)) / len(report.stages)
    if _seconds(slowest) > 1.1 * mean:
        text += (
            f" Stage {slowest.id} is the slowest, at {_seconds(slowest) / mean:.1f} times the mean."
        )
    return text


def _diagram(report: StepRecord) -> Markup:
    stages = report.stages[:_MOST_DRAWN]
    depths: Counter[int] = Counter()
    places = {}
    for stage in stages:
        places[stage.id] = stage.ipu, depths[stage.ipu]
        depths[stage.ipu] += 1
    ipus, depth = max(depths) + 1, max(depths.values())
    columns = _Grid(ipus, depth, False).columns
    near, far = [], defaultdict(list)
    for flow in report.flows:
        if flow.source in places and flow.target in places:
            (a, a_level), (b, b_level) = places[flow.source], places[flow.target]
            is_next = b - a == (1 if flow.phase == "forward" else -1)
            if is_next and (a_level, a // columns) == (b_level, b // columns):
                near.append(flow)
            else:
                far[flow.source].append(flow)
    grid = _Grid(ipus, depth, bool(far))

    def corner(stage: int) -> tuple[float, float]:
        ipu, level = places[stage]
        x, y = grid.corner(ipu)
        return x, y + _HEADING + level * grid.card_height

    longest = max(map(_seconds, stages))
    return canvas(
        FULL_WIDTH,
        grid.corner(ipus - 1)[1] + grid.height + 2,
        f"The stages on their {report.unit}s",
        (_frame(grid, ipu, report.unit) for ipu in range(ipus)),
        (_card(grid, *corner(s.id), s, longest, far[s.id]) for s in stages),
        (_arrow(grid, *corner(flow.source), flow) for flow in near),
    )


def _frame(grid: _Grid, ipu: int, unit: str) -> Iterator[Markup]:
    x, y = grid.corner(ipu)
    paint = {"fill": GREY, "fill_opacity": 0.08, "stroke": GREY, "stroke_opacity": 0.45}
    yield box(x, y, grid.width, grid.height, "", rx=6, **paint)
    yield faint(x + _PADDING, y + 16, f"{unit} {ipu}")


def _card(
    grid: _Grid, x: float, y: float, stage: StageRecord, longest: float, far: list[FlowRecord]
) -> Markup:
    x, room = x + _PADDING, grid.width - 2 * _PADDING
    name = f"{stage.id} · {stage.name}" if stage.name else f"stage {stage.id}"
    facts = [format_seconds(_seconds(stage))] if longest else []
    facts += [counted(stage.ops, "op"), short_source(stage.source)]
    sends = [f"{format_bytes(flow.bytes)} to stage {flow.target}" for flow in far]
    size = 11 if grid.is_compact else 13
    parts = [
        tag("title", " · ".join([name, *facts, *sends])),
        label(x, y + 11, clipped(name, room * 11 / size), font_size=size, font_weight=600),
    ]
    start = x
    for phase, seconds in (
        ("forward", stage.modelled_forward_seconds),
        ("backward", stage.modelled_backward_seconds),
    ):
        if seconds:
            parts.append(box(start, y + 17, room * seconds / longest, 6, fill=TASK_COLOURS[phase]))
            start += room * seconds / longest
    if not grid.is_compact:
        parts.append(faint(x, y + 38, _as_many_as_fit([facts], room)))
    if far:
        brief = [f"→ stage {flow.target}" for flow in far]
        text = _as_many_as_fit([[f"→ {s}" for s in sends], brief], room)
        parts.append(faint(x, y + grid.card_height - 10, text, font_size=10))
    return tag("g", parts)


def _as_many_as_fit(wordings: list[list[str]], room: float) -> str:
    """Returns the first wording that fits, or else as much of the last one as fits."""
    last = wordings[-1]
    tries = [*wordings, *(last[:count] for count in range(len(last) - 1, 0, -1))]
    texts = [" · ".join(filter(None, parts)) for parts in tries]
    return next((text for text in texts if clipped(text, room * 1.15) == text), texts[-1])


def _arrow(grid: _Grid, x: float, y: float, flow: FlowRecord) -> Iterator[Markup]:
    way = 1 if flow.phase == "forward" else -1
    start = x + grid.width + 4 if way > 0 else x - 4
    y += (2 if grid.is_compact else 8) - 5 * way
    length = way * (grid.gap - 8)
    path = f"M{number(start)} {number(y)}h{number(length)}m{-5 * way} -3l{5 * way} 3l{-5 * way} 3"
    yield tag("path", d=path, fill="none", stroke=TASK_COLOURS[flow.phase], stroke_width=1.6)
    text = format_bytes(flow.bytes).replace(".0 ", " ")
    size = 9 if grid.columns > 6 else 11
    text_y = y - 6 if way > 0 else y + size + 4
    yield faint(start + length / 2, text_y, text, "middle", font_size=size)


def _stage_table(report: StepRecord) -> Markup:
    stashed: Counter[int] = Counter()
    for stash in report.stashes:
        stashed[stash.stage] += stash.bytes
    rows = (
        (
            stage.id,
            stage.ipu,
            stage.ops,
            format_seconds(stage.modelled_forward_seconds),
            format_seconds(stage.modelled_backward_seconds),
            format_bytes(stashed[stage.id]),
            code(stage.name),
            code(short_source(stage.source)),
        )
        for stage in report.stages
    )
    held = "stashed by all its devices" if report.mesh else "stashed"
    header = "stage", report.unit, "ops", "forward", "backward", held, "name", "from"
    return table(header, rows, numeric=range(6))


def _flow_table(report: StepRecord) -> Markup | None:
    rows = [(f.phase, f.source, f.target, format_bytes(f.bytes)) for f in report.flows]
    header = "pass", "from stage", "to stage", "for each micro-batch"
    return table(header, rows, numeric=(1, 2, 3)) if rows else None
