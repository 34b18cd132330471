"""Draws what each IPU does over time, in the modelled schedule and in a measured step."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from jipu.report.html import chart
from jipu.report.html.chart import RowLayout, Scale, box, boxes, key, label
from jipu.report.html.markup import code, fallback, folded, join, remark, section, tag
from jipu.report.html.style import GREY, INK, TASK_COLOURS
from jipu.report.records import ScheduleRecord
from jipu.report.spans import KIND_NAMES, Lanes, Span, measured_lanes, modelled_lanes
from jipu.report.step import StepRecord
from jipu.report.text import counted, format_seconds, modelled_chip

_IDLE_OPACITY = 0.16
_MOST_WITH_TIPS = 600
_MOST_DRAWN = 70_000  # each takes some 25 bytes
_MOST_LOOPS = 4
_ROOM = chart.FULL_WIDTH - chart.LEFT - chart.RIGHT
_NARROWEST = 3.0  # pixels for each of a row's spans, on average; thinner ones blur
_BIN_WIDTH, _SHADES = 6.0, 5
_DETAIL_WIDTH = 9.0  # pixels for each span, on average, in the timeline that scrolls
_MARKED = 8  # where rows are too thin for numbers, one micro-batch in this many is darker
_PERFETTO = remark(
    "To zoom, run ",
    code('report.save_trace("trace.json")'),
    ", go to ui.perfetto.dev and choose Open trace file.",
)


def schedule_section(report: StepRecord) -> Markup | None:
    main = report.schedule
    if not main.modelled_seconds:
        return None
    others = [schedule for schedule in report.schedules if schedule is not main]
    shown = [_schedule(report, schedule) for schedule in others[:_MOST_LOOPS]]
    summary = f"{counted(len(others), 'shorter loop')} in the same step"
    summary += f": the first {len(shown)}" if len(shown) < len(others) else ""
    rest = folded(summary, shown) if others else None
    return section("Schedule", "modelled", _schedule(report, main), rest, _PERFETTO)


def measured_section(report: StepRecord) -> Markup | None:
    if (measured := report.measured) is None:
        return None
    lanes = measured_lanes(measured)
    return section(
        "One real step",
        "measured",
        remark(
            f"{format_seconds(measured.seconds)} on {measured.devices}, idle {measured.idle:.0%} "
            f"of the time. The modelled times are for {modelled_chip(report)}: compare the shapes. "
            "The shortest tasks are drawn wider than they are."
        ),
        _with_detail(lanes, measured.seconds, "measured", report.unit),
    )


def timeline(
    lanes: Lanes, seconds: float, basis: str, unit: str, width: int = chart.FULL_WIDTH
) -> Markup:
    """Draws the first `seconds` of `lanes`."""
    rows, scale = RowLayout(len(lanes)), Scale(seconds, chart.LEFT, width - chart.RIGHT)
    return chart.canvas(
        width,
        rows.bottom + chart.AXIS_HEIGHT,
        f"The {basis} work of each {unit} over time",
        rows.names(unit),
        draw_lanes(lanes, rows, scale, widens=basis == "measured"),
        chart.x_axis(scale, chart.time_ticks, rows.bottom, f"{basis} time"),
    )


def draw_lanes(lanes: Lanes, rows: RowLayout, scale: Scale, widens: bool = False) -> Markup:
    """Draws a bar for each span or, where they would be too thin to see, their mix.

    If it `widens`, even the shortest span gets room for its number, as far as the row allows.
    """
    room = scale.end - scale.start
    if _is_dense(lanes, room):
        return join(_tracks(lanes, rows, scale), _shades(lanes, rows, scale))
    least = min(_label_width(lanes) + 2, room / 2 / max([1, *map(len, lanes)]))
    return join(_tracks(lanes, rows, scale), _bars(lanes, rows, scale, least if widens else 1.5))


def timeline_legend(timelines: Sequence[Lanes], width: int = chart.FULL_WIDTH) -> Markup:
    room = width - chart.LEFT - chart.RIGHT
    return _legend(timelines, is_mixed=any(_is_dense(lanes, room) for lanes in timelines))


def _legend(timelines: Sequence[Lanes], is_mixed: bool = False) -> Markup:
    hint = "Fainter is more idle." if is_mixed else ""
    kinds = {span.kind for lanes in timelines for lane in lanes for span in lane}
    if is_mixed:
        kinds |= {"forward_backward"} if "backward" in kinds else set()
    else:
        if all(RowLayout(len(lanes)).height >= 12 for lanes in timelines):
            hint = "Numbers are micro-batches."
        elif sum(len(lane) for lanes in timelines for lane in lanes) > _MOST_WITH_TIPS:
            hint = f"Every {_MARKED}th micro-batch is darker."
        if any(len(_stages_in(lane)) > 1 for lanes in timelines for lane in lanes):
            hint += " A row's stages alternate in shade."
    keys = (key(colour, KIND_NAMES[kind]) for kind, colour in TASK_COLOURS.items() if kind in kinds)
    return chart.legend(keys, key(GREY, "idle (bubble)", 2 * _IDLE_OPACITY), tag("i", hint))


def _schedule(report: StepRecord, schedule: ScheduleRecord) -> Markup:
    each = " for each replica" if report.replicas > 1 else ""
    return join(
        remark(
            f"{schedule.name} over {counted(schedule.micro_batches, 'micro-batch')}{each}: "
            f"{format_seconds(schedule.modelled_seconds)} at {modelled_chip(report)}'s rates, "
            f"idle {schedule.bubble:.0%} of the time."
        ),
        _with_detail(modelled_lanes(schedule), schedule.modelled_seconds, "modelled", report.unit),
        fallback(tag("pre", ([row, Markup("<br>")] for row in str(schedule).splitlines()))),
    )


def _with_detail(lanes: Lanes, seconds: float, basis: str, unit: str) -> Markup:
    """Draws a timeline. If that shows only the mix of work, a wide one has every action."""
    whole = join(timeline(lanes, seconds, basis, unit), timeline_legend([lanes]))
    count = sum(map(len, lanes))
    if not _is_dense(lanes, _ROOM) or count > _MOST_DRAWN:
        return whole
    rows = RowLayout(len(lanes))
    busiest = max(sum(span.end - span.start for span in lane) for lane in lanes)
    length = _DETAIL_WIDTH * max(map(len, lanes)) * min(3.0, seconds / (busiest or seconds))
    scale, height = Scale(seconds, 6.0, 6.0 + length), rows.bottom + chart.AXIS_HEIGHT
    names = chart.canvas(chart.LEFT - 6, height, f"The names of the {unit}s", rows.names(unit))
    wide = chart.canvas(
        scale.end + chart.RIGHT,
        height,
        f"Every {basis} action of each {unit}",
        _tracks(lanes, rows, scale),
        _bars(lanes, rows, scale),
        chart.x_axis(scale, chart.time_ticks, rows.bottom, ""),
    )
    detail = tag("div", names, wide, class_="jipu-wide"), _legend([lanes])
    return join(whole, folded(f"All {count:,} actions: scroll sideways", detail, is_open=True))


def _tracks(lanes: Lanes, rows: RowLayout, scale: Scale) -> Markup:
    length = scale.length(min(scale.limit, _end(lanes)))
    tracks = ((scale.start, rows.y(row), length, rows.height) for row in range(len(lanes)))
    return boxes(tracks, fill=GREY, opacity=_IDLE_OPACITY)


def _end(lanes: Lanes) -> float:
    return max((lane[-1].end for lane in lanes if lane), default=0.0)


def _is_dense(lanes: Lanes, room: float) -> bool:
    return max(map(len, lanes), default=0) * _NARROWEST > room


def _stages_in(lane: Sequence[Span]) -> list[int | None]:
    return sorted(
        {span.stage for span in lane if span.micro_batch is not None}, key=lambda s: s or 0
    )


def _edges(lane: Sequence[Span], scale: Scale, least: float) -> list[tuple[float, float]]:
    """Returns where each span's bar begins and ends. A short one takes room from its neighbours."""
    edges, right = [], scale.start
    for span in lane:
        left = max(right, scale(span.start))
        right = max(left + least, scale(span.end))
        edges.append((left, right))
    left = scale.end  # bars that were pushed past the end now push back
    for i in reversed(range(len(edges))):
        right = min(left, edges[i][1])
        left = min(right - least, edges[i][0])
        edges[i] = left, right
    return edges


def _bars(lanes: Lanes, rows: RowLayout, scale: Scale, least: float = 1.5) -> Iterator[Markup]:
    has_tips = sum(map(len, lanes)) <= _MOST_WITH_TIPS
    plain, labels, needed = defaultdict(list), [], _label_width(lanes)
    for ipu, lane in enumerate(lanes):
        opacities, y = dict.fromkeys(_stages_in(lane)[1::2], 0.65), rows.y(ipu)
        for span, (x, right) in zip(lane, _edges(lane, scale, least), strict=True):
            width = right - x - min(1.0, (right - x) / 5)
            colour, opacity = TASK_COLOURS[span.kind], opacities.get(span.stage)
            if has_tips:
                tip = f"{span.description}: {format_seconds(span.end - span.start)}"
                yield box(x, y, width, rows.height, tip, fill=colour, opacity=opacity)
            else:
                plain[colour, opacity].append((x, y, width, rows.height))
                if (
                    rows.height < 12
                    and span.micro_batch is not None
                    and not span.micro_batch % _MARKED
                ):
                    plain[INK, 0.4].append((x, y, width, rows.height))
            text = "" if span.micro_batch is None else str(span.micro_batch)
            if text and rows.height >= 12 and needed <= right - x + 0.01:
                labels.append(label(x + width / 2, y + rows.height / 2 + 3.2, text))
    for (colour, opacity), shapes in sorted(plain.items(), key=lambda item: item[0][0] == INK):
        yield boxes(shapes, fill=colour, opacity=opacity)
    yield tag("g", labels, fill=INK, font_size=9, text_anchor="middle", pointer_events="none")


def _label_width(lanes: Lanes) -> float:
    """Returns the room for the longest number, so that like bars either all have one or none."""
    last = max((span.micro_batch or 0 for lane in lanes for span in lane), default=0)
    return len(str(last)) * 5.2 + 2


def _shades(lanes: Lanes, rows: RowLayout, scale: Scale) -> Iterator[Markup]:
    """Colours each interval of time by its work, more faintly the more of it is idle."""
    # An interval is a whole number of micro-batch periods, or a steady state would look ragged.
    count = len({span.micro_batch for lane in lanes for span in lane} - {None}) or 1
    beat = max(sum(span.end - span.start for span in lane) for lane in lanes) / count
    least = _BIN_WIDTH / scale.length(1.0)
    stretch = beat * math.ceil(least / beat) if 0 < beat < 4 * least else least
    end = _end(lanes)
    shapes = defaultdict(list)
    for ipu, lane in enumerate(lanes):
        start = 0.0
        for shade, alike in itertools.groupby(_stretches(lane, stretch, end)):
            stop = min(end, start + stretch * len(list(alike)))
            shapes[shade].append(
                (scale(start), rows.y(ipu), scale.length(stop - start), rows.height)
            )
            start = stop
    for (kind, share), each in shapes.items():
        if share:
            yield boxes(each, fill=TASK_COLOURS[kind], opacity=share)


def _stretches(lane: Sequence[Span], stretch: float, end: float) -> Iterator[tuple[str, float]]:
    """Yields the main kind of work in each interval, and the fraction of it that is busy."""
    busy: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for span in lane:
        for i in range(int(span.start / stretch), int(span.end / stretch) + 1):
            busy[i][span.kind] += min(span.end, (i + 1) * stretch) - max(span.start, i * stretch)
    for i in range(math.ceil(end / stretch)):
        kinds, length = busy[i], min(stretch, end - i * stretch) or stretch
        main = max(kinds, key=kinds.__getitem__, default="outer")
        is_mixed = {"forward", "backward"} <= kinds.keys()
        share = math.ceil(_SHADES * sum(kinds.values()) / length - 1e-6) / _SHADES
        yield "forward_backward" if is_mixed else main, min(1.0, share)
