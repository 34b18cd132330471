"""Lists the differences between two reports, in words."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jipu.report.memory import CATEGORIES
from jipu.report.step import StepRecord
from jipu.report.text import (
    counted,
    device_noun,
    format_bytes,
    format_seconds,
    format_share,
    fullest,
    has_tiles,
    memory_basis,
)


class Difference(NamedTuple):
    name: str
    values: tuple[str, str]
    change: str = ""
    is_better: bool | None = None  # None where it is the same, or neither is better


def differences(a: StepRecord, b: StepRecord) -> Iterator[Difference]:
    def fact(name: str, read: Callable[[StepRecord], Any]) -> Iterator[Difference]:
        if read(a) != read(b):
            yield Difference(name, (str(read(a)), str(read(b))))

    def cost(name: str, read: Callable[[Any], float], show: Callable[[Any], str]) -> Difference:
        before, after = read(a), read(b)
        values = show(before), show(after)
        if values[0] == values[1]:
            return Difference(name, values, "same")
        if values[0].endswith("%"):  # a percentage of a percentage would mislead
            points = int(values[1][:-1].replace(",", "")) - int(values[0][:-1].replace(",", ""))
            return Difference(
                name,
                values,
                ("+" if points > 0 else "-") + counted(abs(points), "point"),
                after < before,
            )
        change = f"{after / before - 1:+.0%}" if before else "new"
        if 0 < 3 * before <= after:
            change = f"{after / before:.1f} times"
        if change in ("+0%", "-0%"):
            return Difference(name, values, "under 1%")
        return Difference(name, values, change, after < before)

    yield from fact("target", lambda r: r.target.name if r.target else "none")
    yield from fact(f"{device_noun(a)}s", lambda r: r.ipus)
    yield from fact("replicas", lambda r: r.replicas)
    yield from fact("stages", lambda r: len(r.stages))
    yield from fact("schedule", lambda r: r.schedule.name)
    yield from fact("micro-batches of a replica", lambda r: r.schedule.micro_batches)
    yield from fact("mesh", lambda r: r.mesh.shape if r.mesh else "none")
    if a.seconds and b.seconds:
        yield cost("modelled step time", lambda r: r.seconds, format_seconds)
    if a.schedules and b.schedules:
        yield cost("modelled loop time", lambda r: r.schedule.modelled_seconds, format_seconds)
        yield cost("modelled bubble", lambda r: r.schedule.bubble, "{:.0%}".format)
    if a.measured and b.measured:
        yield cost("measured step time", lambda r: r.measured.seconds, format_seconds)
    if not (a.memory and b.memory):
        return
    basis = " or ".join(dict.fromkeys(map(memory_basis, (a, b))))
    if a.target and b.target:
        yield from fact("fits", lambda r: "yes" if r.fits else "no")
        yield cost(
            f"{basis} fullest tile" if has_tiles(a) else f"{basis} share of the limit",
            lambda r: fullest(r).max_tile / (fullest(r).bytes_per_tile or 1),
            format_share,
        )
    yield cost(f"{basis} peak of the fullest {a.unit}", lambda r: fullest(r).total, format_bytes)
    for category in CATEGORIES:
        name = f"… of which {category.replace('_', ' ')}"
        part = cost(name, lambda r, c=category: fullest(r).by_category.get(c, 0), format_bytes)  # type: ignore[misc]
        if part.is_better is not None:
            yield part
    yield from fact("kernels", lambda r: len(r.kernels))
