"""The records of an exploration, and its table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jipu.options import Options
from jipu.report.printable import printable
from jipu.report.step import StepRecord
from jipu.report.text import (
    counted,
    format_bytes,
    format_seconds,
    format_share,
    fullest,
    modelled_chip,
)

HEADER = (
    *("", "IPUs", "replicas", "schedule", "recompute", "state"),
    *("step", "utilization", "bubble", "peak", "of limit"),
)


@dataclass(frozen=True)
class Unranked:
    """A layout that does not fit, or that was not planned."""

    options: Options
    seconds: float
    share: float  # of the memory limit, on the fullest IPU
    is_planned: bool  # if not, those two figures are only estimates


def share_of(report: StepRecord) -> float:
    worst = fullest(report)
    return worst.max_tile / (worst.bytes_per_tile or worst.max_tile or 1)


def settings(options: Options, recomputed: Sequence[int] = ()) -> tuple[str, ...]:
    """The first columns of the table."""
    mode = options.recompute
    words = mode if isinstance(mode, str) else "by stage" if isinstance(mode, Mapping) else "policy"
    state = "sharded" if options.shard_optimizer_state else "whole"
    return (
        str(options.auto_partition),
        str(options.replicas),
        options.schedule if isinstance(options.schedule, str) else "table",
        f"{words}, stage in {len(recomputed)}" if recomputed else words,
        "offloaded" if options.offload_optimizer_state else state,
    )


def rows(reports: Sequence[StepRecord]) -> list[tuple[str, ...]]:
    return [
        (
            str(rank),
            *settings(
                report.options or Options(), report.chosen.recomputed if report.chosen else ()
            ),
            f"{report.seconds:.2f} s" if report.seconds >= 1 else format_seconds(report.seconds),
            f"{report.utilization:.0%}",
            f"{report.schedule.bubble:.0%}",
            format_bytes(fullest(report).total),
            format_share(share_of(report)),
        )
        for rank, report in enumerate(reports)
    ]


def headline(best: StepRecord) -> str:
    devices = f"{counted(best.ipus, 'device')}, modelled on {printable(modelled_chip(best))}"
    if best.fits:
        return f"Layouts of {devices}, fastest first."
    return (
        f"No layout fits {devices}. The closest needs {format_share(share_of(best))} of the limit."
    )


def footnote(others: Sequence[Unranked]) -> str:
    large = sum(other.share > 1 for other in others)
    parts = [f"{large} that need too much memory"] * (large > 0)
    parts += [f"{len(others) - large} that seem slower"] * (len(others) > large)
    return f"Left out: {', and '.join(parts)}." if parts else ""
