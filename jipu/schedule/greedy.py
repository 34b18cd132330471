"""Builds list schedules, in which a free IPU always takes the most urgent ready action."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import Any

from jipu.schedule.actions import Action, Chain, Lane, Schedule
from jipu.schedule.simulate import Costs, tracks_of


def list_schedule(
    name: str, chain: Chain, costs: Costs, depths: Sequence[int], splits_backward: bool = False
) -> Schedule:
    """Returns a schedule in which stage `s` never holds more than `depths[s]` micro-batches.

    Actions are prioritized by their order in plain 1F1B with an IPU for each stage. Weight
    gradients only fill the gaps.
    """
    shell = Schedule(name, chain, {}, splits_backward)
    return with_lanes(shell, list_lanes(shell, costs, depths)[1])


def with_lanes(shell: Schedule, lanes: dict[int, list[Lane]]) -> Schedule:
    """Fills `shell` with rows in which each IPU runs its `lanes`, numbering the micro-batches."""
    numbers = {lane: iter(range(shell.chain.micro_batches)) for lane in shell.lanes}
    rows = {
        ipu: tuple([Action(*lane, next(numbers[lane])) for lane in row])
        for ipu, row in sorted(lanes.items())
    }
    return Schedule(shell.name, shell.chain, rows, shell.splits_backward)


def list_lanes(
    shell: Schedule, costs: Costs, depths: Sequence[int], limit: float = math.inf
) -> tuple[float, dict[int, list[Lane]]]:
    """Returns a list schedule's time and each IPU's lanes. Past `limit`, the time is infinite."""
    chain, tracks = shell.chain, tracks_of(shell, costs)
    count, never = chain.micro_batches, 3 * (chain.micro_batches + len(chain.ipus))
    choices: dict[int, list[Any]] = {ipu: [] for ipu in chain.ipus}
    affected: dict[Lane, set[int]] = {lane: {chain.ipus[lane[1]]} for lane in tracks}
    left = dict.fromkeys(chain.ipus, 0.0)  # the work that each IPU has yet to do
    for lane, track in tracks.items():
        kind, stage = lane
        ipu, hops = chain.ipus[stage], stage if kind == "F" else 2 * chain.last + 1 - stage
        # The last stage's backward pass may be one task with its forward pass.
        turn = -never if lane == ("B", chain.last) else hops + never * (kind == "W")
        room = depths[stage] if kind == "F" and chain.training else count
        choices[ipu].append((lane, *track[:3], turn, room, tracks[shell.kinds[-1], stage].ends))
        left[ipu] += count * track.duration
        if before := shell.prerequisite(Action(*lane, 0)):
            affected[before[:2]].add(ipu)

    clocks = dict.fromkeys(chain.ipus, 0.0)
    rows: dict[int, list[Lane]] = {ipu: [] for ipu in chain.ipus}
    offers: dict[int, Any] = {}
    queue: list[Any] = []
    changed = set(chain.ipus)
    while True:
        for ipu in changed:
            now, best = clocks[ipu], None
            for lane, ends, awaited, delay, turn, room, finished in choices[ipu]:
                if (number := len(ends)) < len(awaited) and number - len(finished) < room:
                    start = awaited[number] + delay
                    offer = (start if start > now else now), 2 * number + turn, lane, ipu
                    best = offer if best is None or offer < best else best
            offers[ipu] = best
            if best:
                heapq.heappush(queue, best)
        while queue and offers[queue[0][3]] is not queue[0]:
            heapq.heappop(queue)  # something better came up after it was queued
        if not queue:
            return max(clocks.values()), rows
        start, _, lane, ipu = heapq.heappop(queue)
        if start + left[ipu] > limit:
            return math.inf, rows
        track, changed = tracks[lane], affected[lane]
        clocks[ipu] = end = start + track.duration
        left[ipu] -= track.duration
        track.ends.append(end)
        rows[ipu].append(lane)
