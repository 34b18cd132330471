"""Puts the sections together: as a fragment for a notebook, and as a file of its own."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from markupsafe import Markup

from jipu.report.html.markup import (
    code,
    fallback,
    folded,
    join,
    remark,
    section,
    table,
    tag,
)
from jipu.report.html.memory import memory_section
from jipu.report.html.mesh import mesh_section
from jipu.report.html.stages import stages_section
from jipu.report.html.style import CSS, PAGE_CSS
from jipu.report.html.summary import summary
from jipu.report.html.timeline import measured_section, schedule_section
from jipu.report.html.times import times_section
from jipu.report.step import StepRecord
from jipu.report.text import (
    counted,
    format_ranges,
    has_tiles,
    memory_basis,
    program_columns,
    program_rows,
    short_source,
    working_copies,
)

_FEW_KERNELS, _FEW_CHOICES = 4, 10
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def report_fragment(report: StepRecord) -> Markup:
    time = [mesh_section(report), stages_section(report)]
    time += [remark(copies)] if (copies := working_copies(report)) else []
    time += [schedule_section(report), measured_section(report), times_section(report)]
    memory = memory_section(report)
    sections = [time, memory] if report.fits else [memory, time]
    return fragment(
        summary(report), _choices(report), sections, _programs(report), _kernels(report)
    )


def fragment(*children: Any) -> Markup:
    # The last two classes keep a notebook from reading dollar signs in names as mathematics.
    classes = "jipu-report tex2jax_ignore mathjax_ignore"
    hint = fallback(
        tag("i", "A plain view. For the full one, run this cell or trust the notebook.")
    )
    return tag("div", tag("style", Markup(CSS)), hint, *children, class_=classes)


def document(title: str, body: str) -> str:
    """Returns a complete HTML file around the fragment `body`."""
    head = tag("head", _HEAD, tag("title", title), tag("style", Markup(PAGE_CSS)))
    return join(Markup("<!doctype html>"), tag("html", head, tag("body", Markup(body)), lang="en"))


def _choices(report: StepRecord) -> Markup | None:
    if (chosen := report.chosen) is None:
        return None
    items = (tag("li", sentence) for sentence in chosen.sentences)
    options = remark("As options: ", code(chosen.options)) if chosen.options else None
    choices = tag("ul", items, class_="jipu-choices")
    if len(chosen.sentences) > _FEW_CHOICES:
        choices = folded(counted(len(chosen.sentences), "choice"), choices)
    return section("Chosen by the planner", None, choices, options)


def _programs(report: StepRecord) -> Markup | None:
    if not (rows := [(code(name), *rest) for name, *rest in program_rows(report)]):
        return None
    return section(
        "Programs",
        "compiled",
        remark("These figures come from XLA's compiler. Sizes are for one device."),
        folded(
            counted(len(rows), "program"),
            table(program_columns(report), rows, numeric=(2, 3)),
            is_open=memory_basis(report) == "compiled",
        ),
    )


def _kernels(report: StepRecord) -> Markup | None:
    if not report.kernels or (report.target and not has_tiles(report)):
        return None
    alike = defaultdict(list)
    for k in report.kernels:
        alike[k.kind, k.window, k.batch, k.m, k.k, k.n, k.dtypes].append(k)
    rows = []
    for group in sorted(alike.values(), key=lambda g: -g[0].batch * g[0].m * g[0].k * g[0].n):
        k = group[0]
        shape = (f"{k.batch} x " if k.batch > 1 else "") + f"[{k.m}, {k.k}] @ [{k.k}, {k.n}]"
        rows.append(
            (
                f"{k.kind} {'x'.join(map(str, k.window))}".strip(),
                code(shape),
                code(", ".join(dict.fromkeys(k.dtypes))),
                len(group),
                sum(each.calls for each in group),
                format_ranges(sorted({each.ipu for each in group})),
                code(short_source(k.source)),
            )
        )
    calls = sum(kernel.calls for kernel in report.kernels)
    header = "kind", "as a matmul", "types", "kernels", "calls", "on IPU", "first from"
    return section(
        "Kernels",
        "modelled",
        remark(
            f"{counted(len(report.kernels), 'kernel')} for {counted(calls, 'call')} of a matmul or "
            "convolution. On Graphcore's chips, each kernel takes code memory."
        ),
        folded(
            f"{counted(len(rows), 'shape')}, largest first",
            table(header, rows, numeric=(3, 4)),
            is_open=len(rows) <= _FEW_KERNELS,
        ),
    )
