"""Checks a schedule, and simulates it with given costs to get a `Timeline`.

The timeline gives the modelled time of a loop, and the order in which the host dispatches it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jipu.errors import Error
from jipu.schedule.actions import Action, Lane, Schedule


@dataclass(frozen=True)
class Costs:
    """Holds durations by kind of action and stage. An action that is not listed takes no time."""

    durations: Mapping[tuple[str, int], float]
    # The time that an action's input takes to arrive from its prerequisite on another IPU.
    delays: Mapping[tuple[str, int], float] = field(default_factory=dict)

    @staticmethod
    def uniform(stages: int, **by_kind: float) -> Costs:
        return Costs({(kind, s): cost for kind, cost in by_kind.items() for s in range(stages)})

    def joined(self) -> Costs:
        """Returns these costs with each "W" added to its "B", for an unsplit backward pass."""
        durations: Counter[tuple[str, int]] = Counter()
        for (kind, stage), duration in self.durations.items():
            durations["B" if kind == "W" else kind, stage] += duration  # type: ignore[assignment]
        return Costs(durations, self.delays)


@dataclass(frozen=True)
class Timeline:
    """Holds the start and end of each action, in an order in which they can be dispatched."""

    spans: Mapping[Action, tuple[float, float]]
    ipus: int

    @property
    def duration(self) -> float:
        return max((end for _, end in self.spans.values()), default=0.0)

    @property
    def idle(self) -> float:
        """Returns the time that an IPU spends waiting, on average."""
        return self.duration - sum(end - start for start, end in self.spans.values()) / self.ipus

    @property
    def bubble(self) -> float:
        return max(0.0, self.idle / self.duration) if self.duration else 0.0


class Track(NamedTuple):
    """Holds a lane's state during simulation. `ends` has an entry for each micro-batch so far."""

    ends: list[Any]
    awaited: list[Any]  # the ends of its prerequisites
    delay: Any
    duration: Any
    waiting: list[Hashable]  # the rows that are blocked until this lane advances


def tracks_of(schedule: Schedule, costs: Costs) -> dict[Lane, Track]:
    costs = costs if schedule.splits_backward else costs.joined()
    ends: dict[Lane, list[Any]] = {lane: [] for lane in schedule.lanes}
    tracks = {}
    for lane in ends:
        before = schedule.prerequisite(Action(*lane, 1))
        awaited = ends[before[:2]] if before else [0.0] * schedule.chain.micro_batches
        delay = costs.delays.get(lane, 0.0) if before else 0.0
        tracks[lane] = Track(ends[lane], awaited, delay, costs.durations.get(lane, 0.0), [])
    return tracks


def run_rows(
    schedule: Schedule,
    costs: Costs,
    rows: Mapping[Any, Sequence[Action]],
    later: Callable[[Any, Any], Any] = max,
    spans: dict[Action, tuple[float, float]] | None = None,
) -> tuple[dict[Any, Any], dict[Any, Action]]:
    """Simulates `rows`, and returns each row's end time and the action at which any is stuck.

    Each action's start and end are added to `spans`. With `np.maximum` for `later`, the costs may
    be arrays.
    """
    tracks = tracks_of(schedule, costs)
    lag = 0 if schedule.overlaps else 1  # a micro-batch may wait for the one before it
    clocks, done = dict.fromkeys(rows, 0.0), dict.fromkeys(rows, 0)
    ready = list(rows)
    while ready:
        key = ready.pop()
        row, now, position = rows[key], clocks[key], done[key]
        while position < len(row):
            kind, stage, number = action = row[position]
            ends, awaited, delay, duration, waiting = tracks[kind, stage]
            number -= lag and kind == "F" and not stage
            if number >= len(awaited):
                tracks[schedule.prerequisite(action)[:2]].waiting.append(key)  # type: ignore[index]
                break
            start = later(now, awaited[number] + delay) if number >= 0 else now
            ends.append(now := start + duration)
            if spans is not None:
                spans[action] = start, now
            if waiting:
                ready += waiting
                waiting.clear()
            position += 1
        clocks[key], done[key] = now, position
    return clocks, {key: row[done[key]] for key, row in rows.items() if done[key] < len(row)}


def duration_of(schedule: Schedule, costs: Costs) -> float:
    """Returns the duration of a schedule that is known to be valid."""
    return max(run_rows(schedule, costs, schedule.rows)[0].values(), default=0.0)


def simulate(schedule: Schedule, costs: Costs) -> Timeline:
    """Starts each action as soon as it can. Refuses a schedule that is wrong or deadlocks."""
    if fault := find_fault(schedule, schedule.lanes):
        raise Error(f"The schedule {schedule.name!r} {fault[0]} {fault[1]} on IPU {fault[2]}.")
    spans: dict[Action, tuple[float, float]] = {}
    if stuck := run_rows(schedule, costs, schedule.rows, spans=spans)[1]:
        waits = ", ".join(f"IPU {ipu} waits at {action}" for ipu, action in stuck.items())
        raise Error(f"The schedule {schedule.name!r} deadlocks: {waits}.")
    ordered = sorted(spans.items(), key=lambda item: item[1][0])
    return Timeline(dict(ordered), max(1, len(schedule.rows)))


def find_fault(schedule: Schedule, lanes: Sequence[Lane]) -> tuple[str, Action, int] | None:
    """Returns the schedule's first fault as (problem, action, IPU), or None if it has none.

    Each of `lanes` must take every micro-batch once and in order, since accumulators rely on that.
    """
    ipus = schedule.chain.ipus
    taken: dict[tuple[int, str, int], list[int]] = {(ipus[s], kind, s): [] for kind, s in lanes}
    for ipu, row in schedule.rows.items():
        for action in row:
            if (numbers := taken.get((ipu, action[0], action[1]))) is None:
                return "has an extra", action, ipu
            numbers.append(action[2])
    required = list(range(schedule.chain.micro_batches))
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
            return fault, Action(kind, stage, number), ipu
    return None
