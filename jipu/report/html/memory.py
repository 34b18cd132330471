"""Draws each IPU's peak memory by category, its use over the step, and the largest buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from markupsafe import Markup

from jipu.report.html import chart
from jipu.report.html.chart import RowLayout, Scale, box, faint, key, label, line
from jipu.report.html.markup import code, folded, join, number, remark, section, table, tag
from jipu.report.html.style import CATEGORY_COLOURS, GREY, HEAT, RED
from jipu.report.html.tiles import heat_map
from jipu.report.html.timeline import draw_lanes
from jipu.report.memory import CurvePoint, MemoryRecord
from jipu.report.spans import step_lane
from jipu.report.step import StepRecord
from jipu.report.text import (
    buffer_type,
    format_bytes,
    fullest,
    has_tiles,
    memory_basis,
    short_source,
)

_LARGEST, _LARGEST_OF_OTHERS = 8, 5
_MOST_OTHERS = 7
_VALUE_WIDTH = 70
_CURVE_HEIGHT = 150
# A limit this many times the need would squeeze the data into a sliver, so it is left off the axis.
_FAR = 4


def memory_section(report: StepRecord) -> Markup | None:
    if not report.memory:
        return None
    worst = fullest(report)
    others = sorted((m for m in report.memory if m is not worst), key=lambda m: -m.max_tile)
    others = [memory for memory in others[:_MOST_OTHERS] if memory.total]
    reach = axis_reach(report.memory)
    return section(
        "Memory",
        memory_basis(report),
        remark(_summary(report.memory, reach)),
        category_bars(report.memory, reach),
        category_legend(report.memory),
        tag("h4", f"Live memory through the step, on {worst.unit} {worst.ipu}"),
        liveness(report, others, reach),
        heat_map(report.memory) if has_tiles(report) else None,
        tag("h4", f"Largest buffers at the peak of {worst.unit} {worst.ipu}"),
        _buffers(worst, _LARGEST),
        _other_buffers(others) if others else None,
    )


def axis_reach(memories: Sequence[MemoryRecord]) -> int:
    """Returns how many bytes an axis must span, to show these peaks and any limit that is near."""
    most = max((memory.total for memory in memories), default=0)
    return max([most, *(limit for m in memories if (limit := _limit(m)) <= _FAR * most)])


def category_bars(
    memories: Sequence[MemoryRecord], reach: int, width: int = chart.FULL_WIDTH
) -> Markup:
    limit = _limit(memories[0])
    shows_limit = 0 < limit <= reach
    rows = RowLayout(len(memories), top=18.0 if shows_limit else 2.0)
    scale = Scale(reach, chart.LEFT, width - _VALUE_WIDTH)
    worst = max(memories, key=lambda memory: memory.max_tile)
    parts = []
    for row, memory in enumerate(memories):
        x, y = scale.start, rows.y(row)
        for category, size in memory.by_category.items():
            if size:
                tip = f"{memory.unit} {memory.ipu}, {_words(category)}: {format_bytes(size)}"
                parts.append(box(x, y, scale.length(size), rows.height, tip, fill=_hue(category)))
                x += scale.length(size)
        if rows.pitch > 12 or memory is worst:
            paint = {} if memory.fits else {"fill": RED, "font_weight": 700}
            y += rows.height / 2 + 4
            parts.append(label(width - 1, y, format_bytes(memory.total), "end", **paint))
    if shows_limit:
        parts.append(_limit_line(scale(limit), 14, scale(limit), rows.bottom))
        parts.append(label(scale(limit), 10, f"limit {format_bytes(limit)}", "middle", fill=RED))
    return chart.canvas(
        width,
        rows.bottom + chart.AXIS_HEIGHT,
        f"Each {worst.unit}'s {worst.basis} peak memory, by category",
        rows.names(worst.unit),
        parts,
        chart.x_axis(
            scale, chart.byte_ticks, rows.bottom, f"{worst.basis} bytes at each {worst.unit}'s peak"
        ),
    )


def category_legend(memories: Sequence[MemoryRecord]) -> Markup:
    used = (name for name in CATEGORY_COLOURS if any(m.by_category.get(name) for m in memories))
    return chart.legend(key(_hue(name), _words(name)) for name in used)


def liveness(
    report: StepRecord, others: Sequence[MemoryRecord], reach: int, width: int = chart.FULL_WIDTH
) -> Markup:
    """Draws the fullest IPU's memory through the step, above its row of the schedule."""
    memory = fullest(report)
    is_timed = memory.peak.modelled_span is not None
    lane = step_lane(report, memory.ipu) if is_timed else []
    lasts = (each.curve[-1] for each in (memory, *others))
    ends = (p.modelled_span[1] if p.modelled_span else p.position + 1 for p in lasts)
    last = max([*ends, *(span.end for span in lane)])
    x = Scale(last, chart.LEFT, width - chart.RIGHT)
    y = Scale(reach, 20.0 + _CURVE_HEIGHT, 20.0)
    outline = _steps(memory, x, y)
    parts = [
        tag("path", d=f"{outline}V{number(y.start)}H{x.start}z", fill=HEAT, opacity=0.18),
        box(x.start, y(memory.always_live), x.end - x.start, -y.length(memory.always_live),
            fill=HEAT, opacity=0.25),
        *(tag("path", d=_steps(m, x, y), fill="none", stroke=GREY, opacity=0.4) for m in others),
        tag("path", d=outline, fill="none", stroke=HEAT, stroke_width=1.6, stroke_linejoin="round"),
    ]  # fmt: skip
    keys = [key(HEAT, f"{memory.unit} {memory.ipu}")]
    keys.append(key(HEAT, f"always live: {format_bytes(memory.always_live)}", 0.4))
    if others:
        keys.append(
            key(GREY, f"{memory.unit} " + ", ".join(map(str, sorted(m.ipu for m in others))))
        )
    if 0 < (limit := _limit(memory)) <= reach:
        parts.append(_limit_line(x.start, y(limit), x.end, y(limit)))
        keys.append(key(RED, "limit"))
    row = RowLayout(1 if lane else 0, top=y.start + 4 * bool(lane))
    axis = (
        (chart.time_ticks, row.bottom, "modelled time")
        if is_timed
        else (chart.count_ticks, row.bottom, "the step's tasks and transfers, in order")
    )
    canvas = chart.canvas(
        width,
        row.bottom + chart.AXIS_HEIGHT,
        f"The {memory.basis} live memory of {memory.unit} {memory.ipu} through the step",
        _byte_grid(x, y),
        parts,
        _peak(memory, x, y),
        lane and [faint(x.start - 8, row.y(0) + 16, "passes", "end"), draw_lanes([lane], row, x)],
        chart.x_axis(x, *axis),
    )
    return join(canvas, chart.legend(keys))


def _summary(memories: Sequence[MemoryRecord], reach: int) -> str:
    limit, unit = _limit(memories[0]), memories[0].unit
    if not limit:
        text = "With no target, no limit was checked."
    elif limit > reach:
        text = f"Each {unit} at its own peak, all far below the limit of {format_bytes(limit)}."
    elif len(memories[0].tiles) == 1:
        text = f"One device of each {unit}, at its own peak."
    elif any(not memory.fits and memory.total <= limit for memory in memories):
        text = "An IPU can be under its limit in all, yet have a tile that is over: see Tiles."
    else:
        text = "Each IPU at its own peak. It fits only if every one of its tiles does."
    if offloaded := sum(memory.offloaded for memory in memories):
        text += f" Another {format_bytes(offloaded)} is kept in host memory."
    return text


def _limit(memory: MemoryRecord) -> int:
    return (memory.bytes_per_tile or 0) * len(memory.tiles)


def _limit_line(x1: float, y1: float, x2: float, y2: float) -> Markup:
    return line(x1, y1, x2, y2, RED, stroke_width=1.5, stroke_dasharray="5 3")


def _hue(category: str) -> str:
    return CATEGORY_COLOURS.get(category, GREY)


def _words(category: str) -> str:
    return category.replace("_", " ")


def _place(point: CurvePoint) -> float:
    return point.modelled_span[0] if point.modelled_span else point.position


def _steps(memory: MemoryRecord, x: Scale, y: Scale) -> str:
    corners = (f"H{x(_place(point)):.1f}V{y(point.bytes):.1f}" for point in memory.curve)
    return f"M{x.start} {y(memory.curve[0].bytes):.1f}{''.join(corners)}H{x.end}"


def _byte_grid(x: Scale, y: Scale) -> Iterator[Markup]:
    for value, text in chart.byte_ticks(y.limit, 5):
        yield line(x.start, y(value), x.end, y(value), opacity=0.2)
        yield faint(x.start - 8, y(value) + 4, text, "end")


def _peak(memory: MemoryRecord, x: Scale, y: Scale) -> Iterator[Markup]:
    at, height = x(_place(memory.peak)), y(memory.peak.bytes)
    text = f"peak {format_bytes(memory.peak.bytes)}: {memory.peak.label}"
    half = len(text) * chart.CHARACTER_WIDTH / 2.2
    yield line(at, 14, at, height, opacity=0.7)
    yield tag("circle", cx=at, cy=height, r=3.5, fill=HEAT if memory.fits else RED)
    yield label(min(max(at, x.start + half), x.end - half), 10, text, "middle")


def _buffers(memory: MemoryRecord, count: int) -> Markup:
    rows: list[Sequence[str]] = [
        (
            format_bytes(buffer.bytes),
            f"{buffer.bytes / memory.total:.0%}",
            key(_hue(buffer.category), _words(buffer.category)),
            code(buffer.full_name),
            code(buffer_type(buffer)),
            code(short_source(buffer.source)),
        )
        for buffer in memory.buffers[:count]
    ]
    if rest := sum(buffer.bytes for buffer in memory.buffers[count:]):
        rows.append((format_bytes(rest), f"{rest / memory.total:.0%}", "the rest", "", "", ""))
    return table(("size", "share", "category", "name", "type", "from"), rows, numeric=(0, 1))


def _other_buffers(others: Sequence[MemoryRecord]) -> Markup:
    tables = ([tag("h4", f"{m.unit} {m.ipu}"), _buffers(m, _LARGEST_OF_OTHERS)] for m in others)
    return folded(f"Largest buffers of the next fullest {others[0].unit}s", tables)
