"""Models the timeline of interleaved micro-batches that hold loops, as in decoding.

It replays the host's calls. Only the first iterations of a long loop are replayed, and the rest are
extrapolated at the same pace.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jipu.ir.cost import size_bytes
from jipu.ir.ops import Op, Stage
from jipu.lower.calls import Call, Handover, HostLoop, dispatched, is_program
from jipu.plan.types import Plan, Run, Transfer
from jipu.report.records import ActionRecord, FlowRecord, ScheduleRecord

_MOST_ITERATIONS = 64
_MOST_ROUNDS = 4096  # over all micro-batches

Seconds = Callable[[Any], float]  # of a program or a transfer


@dataclass(frozen=True, eq=False)
class Interleaving:
    """Holds what a report says about one interleaved loop."""

    schedule: ScheduleRecord
    busy: float  # the seconds that the IPUs work, added up
    overlaps: bool
    ops: tuple[Op, ...]
    seconds: dict[Stage, float]  # for one micro-batch, as are the flows
    flows: tuple[FlowRecord, ...]


def model_interleaving(loop: HostLoop, plan: Plan, seconds: Seconds) -> Interleaving:
    calls = list(with_counts(call for block in loop.blocks for call in block.calls))
    runs = [(each, count) for each, count in calls if isinstance(each, Run)]
    stages: dict[Stage, float] = defaultdict(float)
    for run, count in runs:
        stages[run.task.stage] += count * seconds(run)
    programs = [(each, count) for each, count in calls if is_program(each)]
    busy = loop.count * sum(n * seconds(each) * len(plan.ipus_of(each)) for each, n in programs)
    ipus = {ipu for each, _ in programs for ipu in plan.ipus_of(each)}

    most = max(2, min(_MOST_ITERATIONS, _MOST_ROUNDS // loop.count))
    shown = _Replay(loop, plan, seconds, most)
    end = shown.end
    if busy > shown.busy * (1 + 1e-9):
        half = _Replay(loop, plan, seconds, most // 2)
        end += (busy - shown.busy) * (end - half.end) / (shown.busy - half.busy)
    bubble = max(0.0, 1 - busy / (end * len(ipus))) if end else 0.0
    name = "round_robin" if loop.in_flight > 1 or loop.count == 1 else "sequential"
    return Interleaving(
        schedule=ScheduleRecord(name, loop.count, shown.actions(), end, bubble),
        busy=busy,
        overlaps=loop.in_flight > 1 and len(ipus) > 1,
        ops=tuple(op for run, _ in runs if run.task.region for op in run.task.region.ops),
        seconds=dict(stages),
        flows=_flows(calls, plan, stages),
    )


def with_counts(calls: Iterable[Call], times: int = 1) -> Iterator[tuple[Any, int]]:
    """Yields each instruction, and how often it runs."""
    for each in (call.instruction for call in calls):
        if isinstance(each, HostLoop):
            inner = (call for block in each.blocks for call in block.calls)
            yield from with_counts(inner, times * each.count)
        else:
            yield each, times


def _flows(
    calls: Iterable[tuple[Any, int]], plan: Plan, stages: Iterable[Stage]
) -> tuple[FlowRecord, ...]:
    """Returns the bytes sent between stages. An IPU with several stages counts as its first."""
    first = {stage.ipu: stage.id for stage in sorted(stages, reverse=True)}
    sizes: Counter[tuple[int, int]] = Counter()
    for each, count in calls:
        if isinstance(each, Transfer):
            source, target = (plan.buffers[slots[0]] for slots in (each.inputs, each.outputs))
            if source.ipu != target.ipu and first.keys() >= {source.ipu, target.ipu}:
                sizes[first[source.ipu], first[target.ipu]] += count * size_bytes(source.aval)
    return tuple(FlowRecord(*route, "forward", size) for route, size in sorted(sizes.items()))


class _Replay:
    """Simulates the calls. Each IPU runs its calls in order, and the host awaits each condition."""

    def __init__(self, loop: HostLoop, plan: Plan, seconds: Seconds, most_iterations: int) -> None:
        self._plan, self._seconds, self._most = plan, seconds, most_iterations
        self._carried = set(loop.carried)
        self._ready: dict[tuple[int | None, int], float] = defaultdict(float)
        self._free_at = [0.0] * plan.ipus
        self._host = self.busy = 0.0
        self._spans: list[tuple[Run, int, float, float]] = []
        for iteration, block in loop.walk(self._steps):
            for call, _ in dispatched(block.calls, iteration, most_iterations):
                self._follow(call.instruction, iteration)
        self.end = max(self._free_at)

    def actions(self) -> tuple[tuple[ActionRecord, ...], ...]:
        """Returns each IPU's actions for the timeline.

        If any tasks hold matmuls, only those are shown, since the others only do bookkeeping.
        """
        heavy = [s for s in self._spans if (work := s[0].task.program.work) and any(work[:2])]
        spans = heavy or self._spans
        rows: list[list[ActionRecord]] = [[] for _ in range(self._plan.ipus)]
        columns: dict[int, int] = defaultdict(int)  # each micro-batch's next free column
        for run, iteration, start, end in spans:
            row = rows[run.task.stage.ipu]
            column = max(columns[iteration], row[-1].column + 1 if row else 0)
            row.append(ActionRecord("F", run.task.stage.id, iteration, column, start, end))
            columns[iteration] = column + 1
        return tuple(map(tuple, rows))

    def _steps(self, loop: HostLoop, iteration: int | None) -> Iterator[int]:
        for step in range(loop.count)[: self._most]:
            if loop.condition is not None:
                self._host = max(self._host, self._ready[iteration, loop.condition])
            yield step

    def _follow(self, each: Any, iteration: int) -> None:
        inputs, outputs = (
            [(None if slot in self._carried else iteration, slot) for slot in slots]
            for slots in (each.inputs, each.outputs)
        )
        times = [self._ready[key] for key in inputs]
        if isinstance(each, Handover):
            self._ready.update(zip(outputs, times, strict=False))
            return
        end = start = max([self._host, *times])
        if is_program(each):
            ipus = self._plan.ipus_of(each)
            start = max(start, *(self._free_at[ipu] for ipu in ipus))
            end = start + self._seconds(each)
            self.busy += (end - start) * len(ipus)
            for ipu in ipus:
                self._free_at[ipu] = end
            if isinstance(each, Run):
                self._spans.append((each, iteration, start, end))
        elif isinstance(each, Transfer):
            end += self._seconds(each)
        self._ready.update(dict.fromkeys(outputs, end))
