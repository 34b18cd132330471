"""Checks a schedule, and times it against given costs."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jipu.errors import Error
from jipu.schedule.actions import Action, Schedule


@dataclass(frozen=True)
class Costs:
    """Durations by kind of action and stage. An action that is not listed takes no time."""

    durations: Mapping[tuple[str, int], float]
    # How long after its prerequisite on another IPU has ended an action's input arrives.
    delays: Mapping[tuple[str, int], float] = field(default_factory=dict)

    @staticmethod
    def uniform(stages: int, **by_kind: float) -> Costs:
        return Costs({(kind, s): cost for kind, cost in by_kind.items() for s in range(stages)})

    def joined(self) -> Costs:
        """These costs, for a schedule that does not split the backward pass."""
        durations: Counter[tuple[str, int]] = Counter()
        for (kind, stage), duration in self.durations.items():
            durations["B" if kind == "W" else kind, stage] += duration  # type: ignore[assignment]
        return Costs(durations, self.delays)


@dataclass(frozen=True)
class Timeline:
    """The start and end of each action, in an order in which they can be dispatched."""

    spans: Mapping[Action, tuple[float, float]]
    ipus: int

    @property
    def duration(self) -> float:
        return max((end for _, end in self.spans.values()), default=0.0)

    @property
    def idle(self) -> float:
        """The time that an IPU spends waiting, on average."""
        return self.duration - sum(end - start for start, end in self.spans.values()) / self.ipus

    @property
    def bubble(self) -> float:
        return max(0.0, self.idle / self.duration) if self.duration else 0.0


class Clock:
    """Times actions one by one. With `np.maximum` for `later`, the costs may be arrays."""

    def __init__(
        self, schedule: Schedule, costs: Costs, later: Callable[[Any, Any], Any] = max
    ) -> None:
        self.spans: dict[Action, tuple[float, float]] = {}
        self.free_at = dict.fromkeys(schedule.chain.ipus, 0.0)
        self._schedule = schedule
        self._costs = costs if schedule.splits_backward else costs.joined()
        self._later = later

    def start_of(self, action: Action) -> Any:
        """When `action` could start next on its IPU; None until its prerequisite has run."""
        start = self.free_at[self._schedule.chain.ipus[action.stage]]
        if (before := self._schedule.prerequisite(action)) is None:
            return start
        if (span := self.spans.get(before)) is None:
            return None
        return self._later(start, span[1] + self._costs.delays.get(action[:2], 0.0))

    def run(self, action: Action, start: float) -> None:
        end = start + self._costs.durations.get(action[:2], 0.0)
        self.spans[action] = start, end
        self.free_at[self._schedule.chain.ipus[action.stage]] = end


def simulate(schedule: Schedule, costs: Costs) -> Timeline:
    """Starts each action as soon as it can. Refuses a schedule that is wrong or deadlocks."""
    _check_rows(schedule)
    clock = Clock(schedule, costs)
    queues = {ipu: deque(row) for ipu, row in schedule.rows.items()}
    waiting: dict[Action | None, list[int]] = {}
    ready = list(queues)
    while ready:
        queue = queues[ipu := ready.pop()]
        while queue:
            if (start := clock.start_of(action := queue[0])) is None:
                waiting.setdefault(schedule.prerequisite(action), []).append(ipu)
                break
            clock.run(queue.popleft(), start)
            ready += waiting.pop(action, ())
    if stuck := [f"IPU {ipu} waits at {queue[0]}" for ipu, queue in queues.items() if queue]:
        raise Error(f"The schedule {schedule.name!r} deadlocks: {', '.join(stuck)}.")
    spans = sorted(clock.spans.items(), key=lambda item: item[1][0])
    return Timeline(dict(spans), max(1, len(queues)))


def _check_rows(schedule: Schedule) -> None:
    """Each pass of a stage must take every micro-batch once, in order: totals rely on that."""
    chain, name = schedule.chain, f"The schedule {schedule.name!r}"
    taken: dict[tuple[int, str, int], list[int]] = {
        (ipu, kind, stage): [] for kind in schedule.kinds for stage, ipu in enumerate(chain.ipus)
    }
    for ipu, row in schedule.rows.items():
        for action in row:
            if (numbers := taken.get((ipu, action.kind, action.stage))) is None:
                raise Error(f"{name} has an extra {action} on IPU {ipu}.")
            numbers.append(action.micro_batch)
    required = list(range(chain.micro_batches))
    for (ipu, kind, stage), numbers in taken.items():
        if numbers != required:
            given, wanted = Counter(numbers), Counter(required)
            early = (m for m, due in zip(numbers, required, strict=False) if m != due)
            faults = (
                ("lacks", wanted - given),
                ("has an extra", given - wanted),
                ("has too early", early),
            )
            fault, number = next((fault, m) for fault, culprits in faults for m in culprits)
            raise Error(f"{name} {fault} {Action(kind, stage, number)} on IPU {ipu}.")
