"""Renders a report as text, and formats the numbers and words that the other views share."""

from __future__ import annotations

import itertools
import math
import os
import textwrap
from collections.abc import Iterable, Sequence

from jipu.report.memory import CATEGORIES, BufferRecord, MemoryRecord
from jipu.report.printable import printable
from jipu.report.step import StepRecord
from jipu.report.times import by_kind

_LARGEST_FRACTION = 0.97  # the driver and the collectives need memory too


def render(report: StepRecord) -> str:
    sections = [_headline(report), _mesh(report), _stages(report), _chosen(report)]
    sections += [
        working_copies(report),
        *_schedules(report),
        _step(report),
        _measured(report),
        _memory(report),
        _programs(report),
        _notes(report),
    ]
    return "\n\n".join(filter(None, sections))


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def format_flops(flops: float) -> str:
    for unit in ("", "k", "M", "G", "T", "P"):
        if flops < 1000:
            return f"{flops:.3g} {unit}FLOP"
        flops /= 1000
    return f"{flops:,.1f} EFLOP"


def throughput(report: StepRecord) -> tuple[str, str] | None:
    """Returns the modelled rate and its unit: tokens a second if there are any, else samples."""
    count, noun = (report.tokens, "tokens") if report.tokens else (report.samples, "samples")
    if not count or not report.seconds:
        return None
    rate = float(f"{count / report.seconds:.3g}")
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:g}", f"{noun}/s"


def format_ranges(numbers: Iterable[int]) -> str:
    """Formats numbers as ranges, such as "0-3, 7", in the order given."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in spans)


def format_share(share: float) -> str:
    """Formats a percentage, rounded up so that what does not fit never reads as 100%."""
    return f"{math.ceil(100 * share):,}%"


def short_source(source: str) -> str:
    return os.path.basename(source)


def buffer_type(buffer: BufferRecord) -> str:
    copies = f"{buffer.copies} x " if buffer.copies > 1 else ""
    return copies + (f"{buffer.dtype}{list(buffer.shape)}" if buffer.dtype else "")


def fullest(report: StepRecord) -> MemoryRecord:
    return max(report.memory, key=lambda memory: memory.max_tile)


def modelled_chip(report: StepRecord) -> str:
    """Returns the name of the chip whose rates give the modelled times."""
    return (report.target or report.timed_on).name


def has_tiles(report: StepRecord) -> bool:
    """Tells whether the report's target is an IPU. Any other target has one pool of memory."""
    return report.target is not None and report.target.kind == "ipu"


def device_noun(report: StepRecord) -> str:
    """Returns the word for what `report.ipus` counts."""
    if report.unit != "IPU":
        return report.unit.split()[0]
    is_ipu = report.mesh is None and (report.target is None or has_tiles(report))
    return "virtual IPU" if is_ipu else "device"


def utilization_noun(report: StepRecord) -> str:
    """Returns the word for `report.utilization`. MFU stands for model FLOPs utilization."""
    return "utilization" if report.unit == "IPU" else "MFU"


def larger_fraction(report: StepRecord) -> str:
    """Names the setting that lets a step fit, if it only lacks memory that JAX holds back."""
    if report.fits or (chip := report.target) is None:
        return ""
    share = math.ceil(100 * fullest(report).max_tile / chip.bytes_per_tile) / 100
    if share > _LARGEST_FRACTION:
        return ""
    if chip.kind != "gpu":
        return f"It would fit with a Target whose memory_fraction is {share} or more."
    return (
        f"It would fit with XLA_PYTHON_CLIENT_MEM_FRACTION={share} or more. "
        f"The limit is now {chip.memory_fraction:.0%} of the GPU's memory."
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def buffer_table(buffers: Iterable[BufferRecord]) -> str:
    rows = [
        (
            format_bytes(buffer.bytes),
            buffer.category.replace("_", " "),
            buffer.full_name,
            buffer_type(buffer),
            buffer.source,
        )
        for buffer in buffers
    ]
    return table(("size", "category", "name", "type", "from"), rows)


def _headline(report: StepRecord) -> str:
    replicas = f" in {report.replicas} replicas" if report.replicas > 1 else ""
    overlap = "pipelined" if report.pipelined else "not pipelined"
    devices = counted(report.ipus, device_noun(report))
    return f"{printable(report.name)}: {devices}{replicas}, {overlap}"


def _mesh(report: StepRecord) -> str:
    if (mesh := report.mesh) is None:
        return ""
    rows = [
        (
            ipu,
            format_ranges(stage.id for stage in report.stages if stage.ipu == ipu) or "none",
            textwrap.shorten(" | ".join(map(format_ranges, group)), 80, placeholder=" …"),
        )
        for ipu, group in enumerate(mesh.groups)
    ]
    header = report.unit, "stages", "devices, by replica" if report.replicas > 1 else "devices"
    title = "Abstract mesh" if mesh.is_abstract else "Mesh"
    return f"{title}: {printable(mesh.shape)}\n{table(header, rows)}"


def _step(report: StepRecord) -> str:
    if not report.seconds:  # a file of format 1 has none
        return ""
    return (
        f"Modelled step on {printable(modelled_chip(report))}: {format_seconds(report.seconds)} "
        f"for {format_flops(report.flops)}, {report.utilization:.0%} "
        + ("of the peak" if report.unit == "IPU" else "MFU")
        + (f", {' '.join(rate)}" if (rate := throughput(report)) else "")
        + _shares(report)
    )


def _shares(report: StepRecord) -> str:
    seconds = by_kind(report.times)
    shares = (f"{kind} {x / sum(seconds.values()):.0%}" for kind, x in seconds.items() if x)
    return f"\nWhere the time goes: {', '.join(shares)}" if report.times else ""


def _stages(report: StepRecord) -> str:
    """Tabulates the stages. Both kinds of time are for one micro-batch."""
    measured = report.measured.stage_seconds if report.measured else {}
    count = sum(schedule.micro_batches for schedule in report.schedules) or 1
    times = {stage: format_seconds(seconds / count) for stage, seconds in measured.items()}
    rows = [
        (
            f"{stage.id} {stage.name}".rstrip(),
            stage.ipu,
            stage.ops,
            format_seconds(stage.modelled_forward_seconds + stage.modelled_backward_seconds),
            *[times.get(stage.id, "")] * bool(times),
            format_bytes(sum(stash.bytes for stash in report.stashes if stash.stage == stage.id)),
            beginning,
        )
        for stage, beginning in zip(report.stages, _beginnings(report), strict=True)
    ]
    stashed = "stashed by all its devices" if report.mesh else "stashed"
    kinds = f"modelled on {modelled_chip(report)}", *["measured"] * bool(times)
    return table(("stage", report.unit, "ops", *kinds, stashed, "from"), rows) if rows else ""


def _beginnings(report: StepRecord) -> list[str]:
    """Says where each stage begins. Its first scope is added if that tells stages apart."""
    lines = [short_source(stage.source) for stage in report.stages]
    firsts = {op.stage: op.scope for op in reversed(report.ops) if op.phase == "forward"}
    scoped = [
        f"{line} in {scope}" if (scope := firsts.get(stage.id)) else line
        for stage, line in zip(report.stages, lines, strict=True)
    ]
    return scoped if len(set(scoped)) > len(set(lines)) else lines


def _chosen(report: StepRecord) -> str:
    choices = textwrap.indent(str(report.chosen or ""), "  ")
    return f"Chosen by the planner\n{choices}" if choices else ""


def working_copies(report: StepRecord) -> str:
    """Says which stages keep working copies, if any do."""
    if not (ids := report.working_copies):
        return ""
    stages = f"Stages {format_ranges(ids)} keep" if ids[1:] else f"Stage {ids[0]} keeps"
    return f"{stages} working copies of the weights. working_copies=False saves their memory."


def _schedules(report: StepRecord) -> list[str]:
    each = " for each replica" if report.replicas > 1 else ""
    return [
        f"Schedule {schedule.name}, {counted(schedule.micro_batches, 'micro-batch')}{each}, "
        f"modelled bubble {schedule.bubble:.0%}\n{schedule}"
        for schedule in report.schedules
    ]


def _measured(report: StepRecord) -> str:
    if (step := report.measured) is None:
        return ""
    return f"Measured step: {format_seconds(step.seconds)} on {step.devices}, {step.idle:.0%} idle"


def _memory(report: StepRecord) -> str:
    if not report.memory:
        return ""
    used = [name for name in CATEGORIES if any(m.by_category.get(name) for m in report.memory)]
    header = [report.unit, "peak", *(name.split("_")[-1] for name in used)]
    rows = [
        [m.ipu, format_bytes(m.total), *(format_bytes(m.by_category.get(name, 0)) for name in used)]
        for m in report.memory
    ]
    if report.target is None:
        title = "Modelled memory per device: with no target, no limit was checked"
        return f"{title}\n{table(header, rows)}"
    header.insert(2, "max tile" if has_tiles(report) else "of limit")
    for row, memory in zip(rows, report.memory, strict=True):
        row.insert(2, format_share(memory.max_tile / (memory.bytes_per_tile or 1)))
    verdict = "fits" if report.fits else "does not fit"
    title = f"{memory_basis(report).capitalize()} memory on {printable(report.target.name)}"
    return f"{title}: {verdict}\n{table(header, rows)}"


def memory_basis(report: StepRecord) -> str:
    """Says whether the report's memory is "modelled" or "compiled"."""
    return next((memory.basis for memory in report.memory), "modelled")


def program_columns(report: StepRecord) -> tuple[str, ...]:
    return "program", f"on {report.unit}", "calls", "temporaries", "collectives in one call"


def program_rows(report: StepRecord) -> list[tuple[str, str, int, str, str]]:
    """Returns the cells under `program_columns`."""
    return [
        (
            program.name,
            format_ranges(program.ipus),
            program.calls,
            format_bytes(program.temp_bytes),
            ", ".join(f"{kind} {format_bytes(size)}" for kind, size in program.collectives.items()),
        )
        for program in report.programs or ()
    ]


def _programs(report: StepRecord) -> str:
    rows = program_rows(report)
    return f"Programs, as XLA compiled them\n{table(program_columns(report), rows)}" if rows else ""


def _notes(report: StepRecord) -> str:
    return "\n".join(textwrap.fill(f"Note: {printable(note)}", 100) for note in all_notes(report))


def all_notes(report: StepRecord) -> list[str]:
    notes = [*report.notes, *filter(None, [larger_fraction(report)])]
    if report.unmodelled:
        notes.append(
            f"The memory model has no rule for {', '.join(report.unmodelled)}, and counts only "
            "their results."
        )
    return notes
