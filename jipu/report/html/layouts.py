"""Draws an exploration: each layout's time against its memory, and a table of those that fit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from markupsafe import Markup

from jipu.report import layouts
from jipu.report.html import chart
from jipu.report.html.chart import Scale, faint, key, label, line
from jipu.report.html.markup import Sorted, badge, join, remark, table, tag
from jipu.report.html.page import fragment
from jipu.report.html.style import DEPTH_COLOURS, GREY, RED
from jipu.report.layouts import Unranked, settings, share_of
from jipu.report.step import StepRecord
from jipu.report.text import counted, format_bytes, format_seconds, format_share, fullest

_HEIGHT, _TOP = 280, 24.0
# The axes end at these multiples of the limit, and of the fastest layout's time.
_MOST_SHARE, _MOST_TIME = 1.6, 2.2
_LABEL_ROOM = 14


def layouts_fragment(
    reports: Sequence[StepRecord], others: Sequence[Unranked], closest: StepRecord
) -> Markup:
    header = layouts.header(closest)
    columns, figures = range(len(header)), len(layouts.figures(closest))
    numeric = *columns[: header.index("schedule")], *columns[-figures:]
    rows = ([Sorted(*cell) for cell in row] for row in layouts.rows(reports))
    shown = table(header, rows, numeric, sorts=True)
    code = ([line, Markup("<br>")] for line in layouts.to_paste(closest).splitlines())
    return fragment(
        tag("h2", closest.name, " ", badge("modelled")),
        remark(layouts.headline(closest)),
        _scatter(reports, others, closest),
        shown if reports else None,
        remark(layouts.footnote(others)),
        [remark("To use the first:"), tag("pre", tag("code", code))] if reports else None,
    )


def _scatter(
    reports: Sequence[StepRecord], others: Sequence[Unranked], closest: StepRecord
) -> Markup:
    ranked = list(map(Unranked.of, reports))
    widest = _MOST_SHARE * max(1.0, share_of(closest))
    near = [o for o in others if o.share <= widest and o.seconds <= _MOST_TIME * closest.seconds]
    points = [*near, *ranked]
    worst = fullest(closest)
    limit = (worst.bytes_per_tile or 0) * len(worst.tiles)
    most = max(point.share for point in points) if points else 1.0
    reach = 1.05 * limit * (max(most, 1.0) if most > 0.25 else most)
    slowest = max((point.seconds for point in points), default=closest.seconds)
    x = Scale(reach, chart.LEFT, chart.FULL_WIDTH - chart.RIGHT)
    y = Scale(1.08 * slowest, _TOP + _HEIGHT, _TOP)
    depths = sorted({point.options.auto_partition or 1 for point in points})
    hues = {depth: DEPTH_COLOURS[i % len(DEPTH_COLOURS)] for i, depth in enumerate(depths)}
    parts = [_dot(point, x(point.share * limit), y(point.seconds), hues) for point in points]
    if limit <= reach:
        parts.append(line(x(limit), y.start, x(limit), 16, RED, stroke_dasharray="5 3"))
        parts.append(label(x(limit), 11, f"limit {format_bytes(limit)}", "middle", fill=RED))
    canvas = chart.canvas(
        chart.FULL_WIDTH,
        y.start + chart.AXIS_HEIGHT,
        "The modelled time of each layout, against its memory",
        _time_grid(x, y),
        parts,
        _ranks([(x(point.share * limit), y(point.seconds)) for point in ranked], x, y, x(limit)),
        chart.x_axis(x, chart.byte_ticks, y.start, "modelled peak of the fullest device"),
    )
    keys = [key(hue, f"pipeline of {counted(depth, closest.unit)}") for depth, hue in hues.items()]
    hint = tag("i", "Dots were planned in full; rings are estimates.")
    return join(canvas, chart.legend(keys, hint))


def _dot(point: Unranked, x: float, y: float, hues: Mapping[int, str]) -> Markup:
    words = ", ".join(f"{name.rstrip('=')} {value}" for name, value in settings(point).items())
    tip = f"{words}: {format_seconds(point.seconds)}, {format_share(point.share)} of the limit"
    hue = hues.get(point.options.auto_partition or 1, GREY)
    paint = {"fill": hue} if point.is_planned else {"fill": "transparent", "stroke": hue}
    return tag("circle", tag("title", tip), cx=x, cy=y, r=5 if point.is_planned else 3.5, **paint)


def _ranks(
    places: Sequence[tuple[float, float]], xs: Scale, ys: Scale, limit: float
) -> Iterator[Markup]:
    """Writes each row's number in the nearest free spot to its dot, with a line if that is far."""
    taken = list(places)
    for rank, (x, y) in enumerate(places):
        spots = (
            (x + ring * _LABEL_ROOM * math.sin(angle), y + ring * _LABEL_ROOM * math.cos(angle))
            for ring in range(1, 20)
            for angle in (step * math.pi / 4 / ring for step in range(8 * ring))
        )
        inside = (s for s in spots if xs.start < s[0] < xs.end + 10 and ys.end < s[1] < ys.start)
        clear = (s for s in inside if abs(s[0] - limit) > _LABEL_ROOM / 2)
        free = (s for s in clear if all(math.dist(s, other) > _LABEL_ROOM - 1 for other in taken))
        taken.append(spot := next(free, (x, y)))
        if (distance := math.dist(spot, (x, y))) > 1.5 * _LABEL_ROOM:
            reach = 1 - _LABEL_ROOM / 2 / distance
            yield line(x, y, x + (spot[0] - x) * reach, y + (spot[1] - y) * reach, opacity=0.7)
        yield label(spot[0], spot[1] + 4, str(rank), "middle", font_weight=600)


def _time_grid(x: Scale, y: Scale) -> Iterator[Markup]:
    yield faint(x.start, 11, "modelled step")
    for value, text in chart.time_ticks(y.limit, 6):
        yield line(x.start, y(value), x.end, y(value), opacity=0.2)
        yield faint(x.start - 8, y(value) + 4, text, "end")
