"""Defines the records of an exploration, and builds its table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jipu.options import Options, is_given
from jipu.report.printable import printable
from jipu.report.step import StepRecord
from jipu.report.text import (
    counted,
    device_noun,
    format_bytes,
    format_seconds,
    format_share,
    fullest,
    larger_fraction,
    modelled_chip,
    throughput,
    utilization_noun,
)

_SEARCHED = (
    *("auto_partition", "replicas", "schedule", "recompute"),
    *("shard_optimizer_state", "working_copies"),
)


@dataclass(frozen=True)
class Unranked:
    """Describes a layout that does not fit, or that was not planned."""

    options: Options
    seconds: float
    share: float  # of the memory limit, on the fullest IPU
    is_planned: bool  # if not, those two figures are only estimates
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @staticmethod
    def of(report: StepRecord) -> Unranked:
        options = report.options or Options()
        return Unranked(options, report.seconds, share_of(report), True, report.arguments)


def share_of(report: StepRecord) -> float:
    worst = fullest(report)
    return worst.max_tile / (worst.bytes_per_tile or worst.max_tile or 1)


def settings(layout: Unranked, report: StepRecord | None = None) -> dict[str, str]:
    """Returns the columns of the table that say what a layout is."""
    options, mode = layout.options, layout.options.recompute
    words = mode if isinstance(mode, str) else "by stage" if isinstance(mode, Mapping) else "policy"
    recomputed = report.chosen.recomputed if report and report.chosen else ()
    state = "sharded" if options.shard_optimizer_state else "whole"
    depth = "IPUs" if options.target is None or options.target.unit() == "IPU" else "stages"
    shape = {depth: options.auto_partition, "replicas": options.replicas}
    copies = bool(report.working_copies) if report else options.working_copies
    columns = {
        **(options.mesh.shape if options.mesh else shape),
        **{f"{name}=": repr(value) for name, value in layout.arguments.items()},
        "schedule": options.schedule if isinstance(options.schedule, str) else "table",
        "recompute": f"{words}, stage in {len(recomputed)}" if recomputed else words,
        "state": "offloaded" if options.offload_optimizer_state else state,
        "copies": {True: "yes", False: "no", None: "if they fit"}[copies],
    }
    return {printable(str(name)): printable(str(value)) for name, value in columns.items()}


def figures(report: StepRecord) -> dict[str, tuple[str, float]]:
    """Returns the columns that say how good a layout is, with keys that sort the best first."""
    seconds, rate, share = report.seconds, throughput(report), share_of(report)
    return {
        "step": (f"{seconds:.2f} s" if seconds >= 1 else format_seconds(seconds), seconds),
        **({rate[1]: (rate[0], seconds / report.samples)} if rate else {}),
        utilization_noun(report): (f"{report.utilization:.0%}", -report.utilization),
        "bubble": (f"{report.schedule.bubble:.0%}", report.schedule.bubble),
        "peak": (format_bytes(fullest(report).total), fullest(report).total),
        "of limit": (format_share(share), share),
    }


def header(report: StepRecord) -> tuple[str, ...]:
    return "", *(name.rstrip("=") for name in settings(Unranked.of(report))), *figures(report)


def to_paste(best: StepRecord) -> str:
    """Returns code that makes the mesh and the options of a layout."""
    options, lines = best.options or Options(), ["import dataclasses"]
    if (mesh := options.mesh) is not None:
        types = ", ".join(f"AxisType.{kind.name}" for kind in mesh.axis_types) + ","
        lines += [
            "from jax.sharding import AxisType",
            f"mesh = jax.make_mesh({mesh.axis_sizes}, {mesh.axis_names}, ({types}))",
        ]
    chosen = {name: getattr(options, name) for name in _SEARCHED}
    words = [
        f"{name}={value!r}"
        for name, value in chosen.items()
        if is_given(value) and value is not getattr(Options, name) and isinstance(value, str | int)
    ]
    words = ["options", *["mesh=mesh"] * (mesh is not None), *words]
    keywords = ", ".join(f"{name}={value!r}" for name, value in best.arguments.items())
    lines.append(f"options = dataclasses.replace({', '.join(words)})")
    return "\n".join(
        map(printable, [*lines, *[f"# Call the step with {keywords}."] * bool(keywords)])
    )


def rows(reports: Sequence[StepRecord]) -> list[list[tuple[str, float | str]]]:
    """Returns the cells under the first report's `header`, each with the key that it sorts by."""
    names = list(figures(reports[0])) if reports else []
    return [
        [
            (str(rank), rank),
            *((text, text.zfill(8)) for text in settings(Unranked.of(report), report).values()),
            *(figures(report).get(name, ("", math.inf)) for name in names),
        ]
        for rank, report in enumerate(reports)
    ]


def headline(best: StepRecord) -> str:
    noun = "device" if best.unit == "IPU" else device_noun(best)
    devices = f"{counted(best.ipus, noun)}, modelled on {printable(modelled_chip(best))}"
    if best.fits:
        return f"Layouts of {devices}, fastest first.{_limit(best)}"
    needs = f"The closest needs {format_share(share_of(best))} of the limit."
    return f"No layout fits {devices}. {needs} {larger_fraction(best)}".rstrip()


def _limit(report: StepRecord) -> str:
    if (chip := report.target) is None or chip.memory_fraction == 1:
        return ""
    limit = format_bytes(chip.tiles * chip.usable_bytes_per_tile)
    return f" The limit is {limit}, {chip.memory_fraction:.0%} of the memory."


def footnote(others: Sequence[Unranked]) -> str:
    large = sum(other.share > 1 for other in others)
    parts = [f"{large} that need too much memory"] * (large > 0)
    parts += [f"{len(others) - large} that seem slower"] * (len(others) > large)
    return f"Left out: {', and '.join(parts)}." if parts else ""
