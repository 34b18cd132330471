"""Renders the top of a report: the verdict, a few figures, and the notes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from jipu.report.html.markup import code, join, tag
from jipu.report.step import StepRecord
from jipu.report.text import (
    all_notes,
    counted,
    device_noun,
    format_bytes,
    format_flops,
    format_seconds,
    format_share,
    fullest,
    has_tiles,
    modelled_chip,
    short_source,
    throughput,
    utilization_noun,
)


def summary(report: StepRecord) -> Markup:
    notes = [tag("li", note) for note in all_notes(report)]
    figures = (
        tag("p", tag("small", name), " ", tag("b", value), " ", tag("small", detail))
        for name, value, detail in _figures(report)
    )
    return join(
        tag("h2", report.name),
        verdict(report, None if report.fits else _cause(report)),
        tag("div", figures, class_="jipu-figures"),
        tag("ul", notes) if notes else None,
    )


def verdict(report: StepRecord, *more: Any) -> Markup:
    tone, headline, detail = _judgement(report)
    lines = tag("p", tag("strong", headline)), tag("p", detail, more)
    return tag("div", lines, class_=f"jipu-verdict {tone}".strip())


def _judgement(report: StepRecord) -> tuple[str, str, str]:
    how = "pipelined" if report.pipelined else "not pipelined"
    devices = counted(report.ipus, device_noun(report))
    if report.target is None or not report.memory:
        detail = "No target is set, so no memory limit was checked."
        return "", f"{how.capitalize()}, on {devices}", detail
    worst, chip = fullest(report), report.target
    need = (
        f"In the model of {chip.name}, the fullest {'tile' if has_tiles(report) else 'device'} is "
        f"on {worst.unit} {worst.ipu}. It needs {format_bytes(worst.max_tile)}, and has room for "
        f"{format_bytes(worst.bytes_per_tile or 0)}."
    )
    if report.fits:
        return "jipu-fits", f"✓ Fits on {devices}, {how}", need
    over = sum(not memory.fits for memory in report.memory)
    many = f"{over * report.ipus // len(report.memory)} of {report.ipus}"
    where = (
        f"{worst.unit} {worst.ipu}" if over == 1 else f"{many} {device_noun(report).split()[-1]}s"
    )
    return "jipu-overflows", f"✕ Out of memory on {where}", need


def _cause(report: StepRecord) -> Markup:
    worst = fullest(report)
    category, size = max(worst.by_category.items(), key=lambda item: item[1])
    return join(
        f" The largest share of that {worst.unit}, {size / worst.total:.0%}, goes to ",
        tag("b", category.replace("_", " ")),
        f". Its peak is at {worst.peak.label}",
        [" (", code(short_source(worst.peak_source)), ")"] if worst.peak_source else None,
        ".",
    )


def _figures(report: StepRecord) -> Iterator[tuple[str, str, str]]:
    noun = device_noun(report)
    stages = counted(len(report.stages), "stage")
    replicas = f", {report.replicas} replicas" if report.replicas > 1 else ""
    yield (
        f"{noun[0].upper()}{noun[1:]}s",
        str(report.ipus),
        stages + replicas,
    )
    if report.schedules:
        schedule = report.schedule
        count = counted(schedule.micro_batches * report.replicas, "micro-batch")
        yield "Schedule", schedule.name, count
        yield "Modelled bubble", f"{schedule.bubble:.0%}", "of the loop is idle"
    if report.seconds:
        detail = " ".join(throughput(report) or [f"at {modelled_chip(report)}'s rates"])
        yield "Modelled step", format_seconds(report.seconds), detail
        yield (
            f"Modelled {utilization_noun(report)}",
            f"{report.utilization:.0%}",
            format_flops(report.flops),
        )
    if report.memory:
        worst = fullest(report)
        detail = f"on {worst.unit} {worst.ipu}"
        if worst.bytes_per_tile:
            share = format_share(worst.max_tile / worst.bytes_per_tile)
            detail = f"fullest tile {share}" if has_tiles(report) else f"{share} of the limit"
        yield f"{worst.basis.capitalize()} peak", format_bytes(worst.total), detail
    if measured := report.measured:
        yield "Measured step", format_seconds(measured.seconds), f"on {measured.devices}"
