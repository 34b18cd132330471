"""Checks a schedule, and times it against given costs."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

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


def simulate(schedule: Schedule, costs: Costs) -> Timeline:
    """Starts each action as soon as it can. Refuses a schedule that is incomplete or deadlocks."""
    _check_complete(schedule)
    costs = costs if schedule.splits_backward else costs.joined()
    queues = {ipu: deque(row) for ipu, row in schedule.rows.items()}
    free_at = dict.fromkeys(queues, 0.0)
    spans: dict[Action, tuple[float, float]] = {}
    waiting: dict[Action, list[int]] = {}
    ready = list(queues)
    while ready:
        queue = queues[ipu := ready.pop()]
        while queue:
            action, start = queue[0], free_at[ipu]
            if (before := schedule.prerequisite(action)) is not None:
                if before not in spans:
                    waiting.setdefault(before, []).append(ipu)
                    break
                start = max(start, spans[before][1] + costs.delays.get(action[:2], 0.0))
            free_at[ipu] = start + costs.durations.get(action[:2], 0.0)
            spans[queue.popleft()] = start, free_at[ipu]
            ready += waiting.pop(action, ())
    if stuck := [f"IPU {ipu} waits at {queue[0]}" for ipu, queue in queues.items() if queue]:
        raise Error(f"The schedule {schedule.name!r} deadlocks: {', '.join(stuck)}.")
    return Timeline(dict(sorted(spans.items(), key=lambda item: item[1][0])), max(1, len(queues)))


def _check_complete(schedule: Schedule) -> None:
    given = Counter((ipu, action) for ipu, row in schedule.rows.items() for action in row)
    required = Counter((schedule.chain.ipus[a.stage], a) for a in schedule.required())
    for fault, actions in (("lacks", required - given), ("has an extra", given - required)):
        for ipu, action in actions:
            raise Error(f"The schedule {schedule.name!r} {fault} {action} on IPU {ipu}.")
