"""What each IPU does over time: the modelled schedule, and a measured step."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from jipu.report.html import chart
from jipu.report.html.chart import Rows, Scale, box, boxes, key, label
from jipu.report.html.markup import fallback, folded, join, remark, section, tag
from jipu.report.html.style import GREY, INK, TASK_COLOURS
from jipu.report.records import ScheduleRecord
from jipu.report.spans import KIND_NAMES, Lanes, Span, measured_lanes, modelled_lanes
from jipu.report.step import StepRecord
from jipu.report.text import counted, format_seconds, modelled_chip

_IDLE_OPACITY = 0.16
_MOST_WITH_TIPS = 600
_MOST_DRAWN = 8000
_MOST_LOOPS = 4
_NARROWEST = 2.0  # pixels for each of a row's spans, on average; thinner ones blur
_BIN_WIDTH, _SHADES = 6.0, 5
_ENLARGED = 16  # spans of the busiest row


def schedule_section(report: StepRecord) -> Markup | None:
    main = report.schedule
    if not main.modelled_seconds:
        return None
    others = [schedule for schedule in report.schedules if schedule is not main]
    shown = [_schedule(report, schedule) for schedule in others[:_MOST_LOOPS]]
    summary = f"{counted(len(others), 'shorter loop')} in the same step"
    summary += f": the first {len(shown)}" if len(shown) < len(others) else ""
    rest = folded(summary, shown) if others else None
    return section("Schedule", "modelled", _schedule(report, main), rest)


def measured_section(report: StepRecord) -> Markup | None:
    if (measured := report.measured) is None:
        return None
    lanes = measured_lanes(measured)
    return section(
        "One real step",
        "measured",
        remark(
            f"{format_seconds(measured.seconds)} on {measured.devices}, idle {measured.idle:.0%} "
            f"of the time. The modelled times are for {modelled_chip(report)}: compare the shapes."
        ),
        _with_enlargement(lanes, measured.seconds, "measured", report.unit),
    )


def timeline(
    lanes: Lanes, seconds: float, basis: str, unit: str, width: int = chart.FULL_WIDTH
) -> Markup:
    """The first `seconds` of `lanes`. Where spans are too thin to see, it shows their mix."""
    rows, scale = Rows(len(lanes)), Scale(seconds, chart.LEFT, width - chart.RIGHT)
    is_dense = _is_dense(lanes, width)
    tracks = (
        (scale.start, rows.y(i), scale.length(min(seconds, _end(lanes))), rows.height)
        for i in range(len(lanes))
    )
    return chart.canvas(
        width,
        rows.bottom + chart.AXIS_HEIGHT,
        f"The {basis} work of each {unit} over time",
        boxes(tracks, fill=GREY, opacity=_IDLE_OPACITY),
        rows.names(unit),
        (_shades if is_dense else _bars)(lanes, rows, scale),
        chart.x_axis(scale, chart.time_ticks, rows.bottom, f"{basis} time"),
    )


def timeline_legend(timelines: Sequence[Lanes], width: int = chart.FULL_WIDTH) -> Markup:
    kinds = {span.kind for lanes in timelines for lane in lanes for span in lane}
    hint = "Numbers are micro-batches." if all(Rows(len(x)).height >= 12 for x in timelines) else ""
    if any(len(_stages_in(lane)) > 1 for lanes in timelines for lane in lanes):
        hint += " A row's stages alternate in shade."
    if any(_is_dense(lanes, width) for lanes in timelines):
        hint = "Fainter is more idle."
        kinds |= {"forward_backward"} if "backward" in kinds else set()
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
        _with_enlargement(
            modelled_lanes(schedule), schedule.modelled_seconds, "modelled", report.unit
        ),
        fallback(tag("pre", ([row, Markup("<br>")] for row in str(schedule).splitlines()))),
    )


def _with_enlargement(lanes: Lanes, seconds: float, basis: str, unit: str) -> Markup:
    whole = join(timeline(lanes, seconds, basis, unit), timeline_legend([lanes]))
    if not _is_dense(lanes, chart.FULL_WIDTH):
        return whole
    busiest = max(lanes, key=len)
    first = (len(busiest) - _ENLARGED) // 2
    since, until = busiest[first].start, busiest[first + _ENLARGED - 1].end
    middle = [
        [
            span._replace(start=max(span.start, since) - since, end=min(span.end, until) - since)
            for span in lane
            if span.start < until and span.end > since
        ]
        for lane in lanes
    ]
    title = f"{format_seconds(until - since)} from the middle, enlarged"
    return join(whole, folded(title, timeline(middle, until - since, basis, unit)))


def _end(lanes: Lanes) -> float:
    return max((lane[-1].end for lane in lanes if lane), default=0.0)


def _is_dense(lanes: Lanes, width: int) -> bool:
    longest = max(map(len, lanes), default=0)
    is_many = longest > _ENLARGED and sum(map(len, lanes)) > _MOST_DRAWN
    return is_many or longest * _NARROWEST > width - chart.LEFT - chart.RIGHT


def _stages_in(lane: Sequence[Span]) -> list[int | None]:
    return sorted(
        {span.stage for span in lane if span.micro_batch is not None}, key=lambda s: s or 0
    )


def _bars(lanes: Lanes, rows: Rows, scale: Scale) -> Iterator[Markup]:
    has_tips = sum(map(len, lanes)) <= _MOST_WITH_TIPS
    plain, labels = defaultdict(list), []
    for ipu, lane in enumerate(lanes):
        opacities = dict.fromkeys(_stages_in(lane)[1::2], 0.65)
        for span in lane:
            x, y, width = scale(span.start), rows.y(ipu), scale.length(span.end - span.start)
            shape = x, y, max(0.4, width - min(1.0, width / 5)), rows.height
            colour, opacity = TASK_COLOURS[span.kind], opacities.get(span.stage)
            if has_tips:
                tip = f"{span.description}: {format_seconds(span.end - span.start)}"
                yield box(*shape, tip, fill=colour, opacity=opacity)
            else:
                plain[colour, opacity].append(shape)
            text = "" if span.micro_batch is None else str(span.micro_batch)
            if text and rows.height >= 12 and len(text) * 5.8 + 2 <= width:
                labels.append(label(x + shape[2] / 2, y + rows.height / 2 + 3.5, text))
    for (colour, opacity), shapes in plain.items():
        yield boxes(shapes, fill=colour, opacity=opacity)
    yield tag("g", labels, fill=INK, font_size=10, text_anchor="middle", pointer_events="none")


def _shades(lanes: Lanes, rows: Rows, scale: Scale) -> Iterator[Markup]:
    """Each stretch of time in the colour of its work, and fainter the more of it is idle."""
    # A stretch is a whole number of the pipeline's beats, or a steady state would look ragged.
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
    """The main kind of work in each stretch, and the share of it that is busy."""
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
