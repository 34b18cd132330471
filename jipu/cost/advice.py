"""Writes the error message for a step that does not fit in memory.

Each option that it recommends has been tried, by planning the step with it.
"""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from jipu.cost.memory import peaks
from jipu.errors import Error
from jipu.options import PATTERNS, Options, proportion_for
from jipu.plan.types import Plan
from jipu.report.memory import MemoryRecord
from jipu.report.report import Report
from jipu.report.text import buffer_table, format_bytes, format_share, has_tiles, larger_fraction

_BUFFERS_NAMED = 6
_PROPORTIONS = (0.3, 0.15, 0.05)
# These need no new plan. The first is an argument of `jit` rather than an option.
_DONATE, _PROPORTION = "donate", "available_memory_proportion"
_SUMS = "accumulate_dtype"  # an argument of the loop
# These change the numbers or cost much time, so a combination takes them last.
_LAST_RESORTS = (_SUMS, "offload_stashes", "offload_weights")
_PIECES = 8


def out_of_memory_message(
    report: Report,
    plan: Plan,
    options: Options,
    donated: Collection[int],
    plan_with: Callable[..., Plan],
) -> str:
    """Returns a message that names the largest buffers and the changes that would help.

    `plan_with` plans the same step under other options, and with another `sum_dtype`.
    """
    worst = max(report.memory, key=lambda memory: memory.max_tile)
    capacity = worst.bytes_per_tile or 0
    residents = [i for i, buffer in enumerate(plan.arguments) if _is_updated(buffer, plan)]

    tiles, unit = len(worst.tiles), report.unit
    whole = "a tile" if has_tiles(report) else "a device"

    def share(changes: Mapping[str, Any]) -> float:
        other = replace(options, **{k: x for k, x in changes.items() if k not in (_DONATE, _SUMS)})
        try:
            is_same = changes.keys() <= {_DONATE, _PROPORTION}
            planned = plan if is_same else plan_with(other, sum_dtype=changes.get(_SUMS))
        except Error:
            return math.inf
        given = {*donated, *residents} if _DONATE in changes else donated
        return max(peak.max_tile for peak in peaks(planned, other, given)) / capacity

    def verdict(changes: Mapping[str, Any], tried: float) -> str:
        return _verdict(changes, tried, round((worst.max_tile - tried * capacity) * tiles), whole)

    changes = list(_changes(report, plan, options))
    if not set(residents) <= set(donated):
        changes.append((_DONATE, True))
    others = [
        str(memory.ipu) for memory in report.memory if not memory.fits and memory is not worst
    ]
    lines = [
        f"at {worst.peak_source or '<the arguments>'} ({worst.peak.label})",
        f"The {unit.split()[0]} needs {format_bytes(worst.total)} in all, and holds "
        f"{format_bytes(capacity * len(worst.tiles))}. Its largest buffers:",
        textwrap.indent(buffer_table(worst.buffers[:_BUFFERS_NAMED]), "  "),
        *([f"Other {unit}s that do not fit: {', '.join(others)}."] if others else []),
        "What to try:",
        *(f"  {line}" for line in [larger_fraction(report)] if line),
        *(f"  {line}" for line in _advice(changes, share, verdict, worst.max_tile / capacity)),
        *(f"  {line}" for line in _serializing(worst)),
        "The error's .report has every buffer; .report.save(path) writes it.",
    ]
    part = f"tile {worst.tiles.index(worst.max_tile)}" if has_tiles(report) else "a device"
    return (
        f"Out of memory on {unit} {worst.ipu}: {part} needs "
        f"{worst.max_tile:,} bytes and holds {capacity:,}.\n"
    ) + textwrap.indent("\n".join(lines), "  ")


def _is_updated(argument: Any, plan: Plan) -> bool:
    results = (plan.buffers[slot] for slot in plan.results)
    return argument.role != "input" and any(result.name == argument.name for result in results)


def _changes(report: Report, plan: Plan, options: Options) -> Iterator[tuple[str, Any]]:
    """Yields settings that might help, with the mildest value of each option first."""
    held = {name for memory in report.memory for name, size in memory.by_category.items() if size}
    if any(kind == "B" for loop in plan.all_loops() for kind, _ in loop.costs.durations):
        if options.recompute == "none":
            yield "recompute", "elementwise"
        if options.recompute != "stage":
            yield "recompute", "stage"
    if "optimizer_state" in held:
        if options.replicas > 1 and not options.shard_optimizer_state:
            yield "shard_optimizer_state", True
        if not options.offload_optimizer_state:
            yield "offload_optimizer_state", True
    if any(stash.depth > 1 for stash in report.stashes):
        if options.schedule != "1f1b":
            yield "schedule", "1f1b"
        yield "schedule", "sequential"
    if report.kernels and has_tiles(report):
        lowest = min(proportion_for(options, ipu) for ipu in range(plan.ipus))
        yield from ((_PROPORTION, share) for share in _PROPORTIONS if share < lowest)
    if options.patterns != PATTERNS:
        yield "patterns", PATTERNS
    if not options.outlining:
        yield "outlining", True
    buffers = [buffer for memory in report.memory for buffer in memory.buffers]
    if any(b.category == "gradient_sums" and b.dtype == "float32" for b in buffers):
        types = {buffer.dtype for buffer in buffers if buffer.category == "weights"}
        is_float16 = "float16" in types or (has_tiles(report) and "bfloat16" not in types)
        yield _SUMS, "float16" if is_float16 else "bfloat16"
    is_training = any(loop.schedule.chain.training for loop in plan.all_loops())
    if is_training and not options.offload_stashes:
        yield "offload_stashes", True
    if "weights" in held and not options.offload_weights:
        yield "offload_weights", True


def _serializing(memory: MemoryRecord) -> Iterator[str]:
    """Suggests `jipu.serialized` if one line's activations are a large part of the peak.

    The saving is only an estimate, because a change to the model cannot be planned here.
    """
    made: Counter[str] = Counter()
    for buffer in memory.buffers:
        if buffer.category == "activations" and buffer.source:
            made[buffer.source] += buffer.bytes
    for source, size in made.most_common(1):
        if _PIECES * size > memory.total:
            yield (
                f"jipu.serialized(f, {_PIECES}) around the code from {source} to where its values "
                f"are reduced could save about {format_bytes(size - size // _PIECES)}."
            )


def _advice(
    changes: list[tuple[str, Any]],
    share: Callable[[Mapping[str, Any]], float],
    verdict: Callable[[Mapping[str, Any], float], str],
    now: float,
) -> list[str]:
    """Returns lines that say what each change saves.

    Unless one mild change is enough, they start with a combination, which is grown greedily until
    the step fits.
    """
    best: dict[str, tuple[float, Any]] = {}
    for name, value in changes:
        so_far = best.get(name, (now, None))[0]
        if so_far > 1 and (tried := share({name: value})) < so_far:
            best[name] = tried, value

    def rank(name: str) -> tuple[int, float]:
        return ("", *_LAST_RESORTS).index(name * (name in _LAST_RESORTS)), best.get(name, (now,))[0]

    names = sorted(best, key=lambda name: (best[name][0] > 1, rank(name)))
    alone = [verdict({name: best[name][1]}, best[name][0]) for name in names]
    if names and best[names[0]][0] <= 1 and names[0] not in _LAST_RESORTS:
        return alone

    together: dict[str, Any] = {}
    lowest = now
    # A change that does nothing alone may yet lower the next highest peak.
    strongest = dict(changes) | {name: value for name, (_, value) in best.items()}
    for name in sorted(strongest, key=rank) if best else ():
        more = together | {name: strongest[name]}
        if (tried := share(more) if together else best.get(name, (now,))[0]) < lowest:
            together, lowest = more, tried
        if lowest <= 1:
            break
    is_news = len(together) > 1 and best.get([*together][-1], (now,))[0] > 1
    lines = [verdict(together, lowest), *alone] if is_news else alone
    if lowest <= 1:
        return lines
    return [
        *(lines or ["No option lowers this peak."]),
        "Use smaller micro-batches or a narrower dtype, make each large value just before it is "
        "used, or spread the stages over more devices.",
    ]


def _verdict(changes: Mapping[str, Any], share: float, saved: int, whole: str) -> str:
    special = {
        _DONATE: "donating the updated arguments (donate_argnums)",
        _SUMS: f"{_SUMS}=jnp.{changes.get(_SUMS)} (on the gradient)",
    }
    words = " with ".join(special.get(name, f"{name}={x!r}") for name, x in changes.items())
    outcome = "would fit, at" if share <= 1 else "would still need"
    return f"{words} {outcome} {format_share(share)} of {whole}, and save {format_bytes(saved)}."
