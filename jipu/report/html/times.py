"""Draws where the time goes: by IPU, stage and layer, and by kind of work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from markupsafe import Markup

from jipu.report.html import chart
from jipu.report.html.markup import Sorted, code, folded, remark, section, table, tag
from jipu.report.html.style import WORK_COLOURS
from jipu.report.step import StepRecord
from jipu.report.text import format_ranges, format_seconds, short_source
from jipu.report.times import KINDS, TimeRecord, by_kind, grouped

_WORK = KINDS[:3]  # the kinds that belong to a stage and a layer
_FEW_ROWS = 16


def times_section(report: StepRecord) -> Markup | None:
    if not report.times or not report.seconds:
        return None
    ipus = dict(sorted(grouped(report.times, lambda record: record.ipu).items()))
    work = [record for record in report.times if record.stage is not None]
    used = [kind for kind, seconds in by_kind(report.times).items() if seconds]
    shares_ipus = any(len({r.stage for r in own} - {None}) > 1 for own in ipus.values())
    return section(
        "Where the time goes",
        "modelled",
        remark(
            "One step. Transfers and host are what the step would save if they took no time. "
            "Click a heading to sort."
        ),
        _bars(report, ipus),
        chart.legend(chart.key(WORK_COLOURS[kind], kind) for kind in used),
        _table(report.unit, used, list(_ipu_rows(report, ipus))),
        _table("stage", _WORK, list(_stage_rows(report, work))) if shares_ipus else None,
        _table(f"layer, over all {report.unit}s", _WORK, list(_layer_rows(work))) if work else None,
    )


# A row's leading cells, its modelled seconds by kind, and its last cells. A float is in seconds.
_Row = tuple[Mapping[str, object], Mapping[str, float], Mapping[str, object]]


def _table(noun: str, kinds: Sequence[str], rows: Sequence[_Row]) -> Markup:
    kinds = [kind for kind in kinds if any(seconds[kind] for _, seconds, _ in rows)]
    first, _, last = rows[0]
    header = [*first, *kinds, *last]
    cells = [[*a.values(), *(b[k] for k in kinds), *c.values()] for a, b, c in rows]
    # One unit for the whole table lets the eye compare its times.
    unit, size = chart.time_unit(max(x for row in cells for x in row if isinstance(x, float)))
    cells = [
        [Sorted(f"{x / size:,.2f}" if x else "", -x) if isinstance(x, float) else x for x in row]
        for row in cells
    ]
    shown = table(header, cells, numeric=range(len(first), len(header)), sorts=True)
    title = f"By {noun}, in {unit}"
    return folded(title, shown, is_open=len(rows) <= _FEW_ROWS)


def _busy(seconds: Mapping[str, float]) -> float:
    return sum(seconds[kind] for kind in _WORK)


def _stages_of(records: Sequence[TimeRecord]) -> Sorted:
    ids = sorted({record.stage for record in records if record.stage is not None})
    return Sorted(format_ranges(ids), min(ids, default=-1))


def _ipu_rows(report: StepRecord, ipus: Mapping[int, list[TimeRecord]]) -> Iterator[_Row]:
    for ipu, own in ipus.items():
        seconds = by_kind(own)
        totals = {"busy": _busy(seconds)}
        if measured := report.measured:
            busy = sum(task.end - task.start for task in measured.tasks[ipu])
            totals["measured busy"] = float(busy)
            totals["measured idle"] = max(0.0, measured.seconds - busy)
        yield {report.unit: Sorted(ipu, ipu), "stages": _stages_of(own)}, seconds, totals


def _stage_rows(report: StepRecord, work: Sequence[TimeRecord]) -> Iterator[_Row]:
    names = {stage.id: stage.name for stage in report.stages}
    measured: dict[tuple[int | None, int], float] = defaultdict(float)
    for ipu, tasks in enumerate(report.measured.tasks if report.measured else ()):
        for task in tasks:
            measured[task.stage, ipu] += task.end - task.start
    for (stage, ipu), own in sorted(grouped(work, lambda r: (r.stage or 0, r.ipu)).items()):
        seconds, name = by_kind(own), f"{stage} {names.get(stage, '')}".rstrip()
        totals = {"busy": _busy(seconds)}
        totals |= {"measured busy": measured[stage, ipu]} if report.measured else {}
        yield {"stage": Sorted(name, stage), report.unit: Sorted(ipu, ipu)}, seconds, totals


def _layer_rows(work: Sequence[TimeRecord]) -> Iterator[_Row]:
    """Yields the layers, slowest first, with their times added up over the IPUs."""
    whole = _busy(by_kind(work)) or 1.0
    layers = grouped(work, lambda record: record.layer)
    for layer, own in sorted(layers.items(), key=lambda item: -_busy(by_kind(item[1]))):
        seconds, line = by_kind(own), max(own, key=lambda record: record.seconds).source
        busy = _busy(seconds)
        names = {
            "layer": code(layer) or "unnamed",
            "slowest line": code(short_source(line)),
            "stages": _stages_of(own),
        }
        yield names, seconds, {"busy": busy, "share": Sorted(f"{busy / whole:.0%}", -busy)}


def _bars(report: StepRecord, ipus: Mapping[int, list[TimeRecord]]) -> Markup:
    rows = chart.RowLayout(max(ipus) + 1)
    scale = chart.Scale(report.seconds, chart.LEFT, chart.FULL_WIDTH - chart.RIGHT)
    bars = []
    for ipu, own in ipus.items():
        x = scale.start
        for kind, seconds in by_kind(own).items():
            if width := scale.length(seconds):
                tip = f"{report.unit} {ipu}, {kind}: {format_seconds(seconds)}"
                bars += [
                    chart.box(x, rows.y(ipu), width, rows.height, tip, fill=WORK_COLOURS[kind])
                ]
                x += width
    return chart.canvas(
        chart.FULL_WIDTH,
        rows.bottom + chart.AXIS_HEIGHT,
        f"The modelled time of each {report.unit}, by kind of work",
        rows.names(report.unit),
        tag("g", bars),
        chart.x_axis(scale, chart.time_ticks, rows.bottom, "modelled time in one step"),
    )
