"""List scheduling: whenever an IPU is free, it takes the most urgent action that is ready."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from jipu.schedule.actions import Action, Chain, Schedule
from jipu.schedule.simulate import Clock, Costs


def list_schedule(
    name: str, chain: Chain, costs: Costs, depths: Sequence[int], splits_backward: bool = False
) -> Schedule:
    """A schedule in which stage `s` never holds more than `depths[s]` micro-batches.

    An action is as urgent as it is early in plain 1F1B with an IPU for each stage. Weight
    gradients only fill the gaps.
    """
    shell = Schedule(name, chain, {}, splits_backward)
    clock = Clock(shell, costs)
    rows: dict[int, list[Action]] = {ipu: [] for ipu in sorted(set(chain.ipus))}
    lanes = {
        ipu: [(kind, s) for kind in shell.kinds for s, at in enumerate(chain.ipus) if at == ipu]
        for ipu in rows
    }
    done = {lane: 0 for ipu in rows for lane in lanes[ipu]}

    def earliest(action: Action) -> float | None:
        kind, stage, micro_batch = action
        is_full = kind == "F" and micro_batch - done[shell.kinds[-1], stage] >= depths[stage]
        if micro_batch == chain.micro_batches or (chain.training and is_full):
            return None
        return clock.start_of(action)

    def turn(action: Action) -> int:
        if action[:2] == ("B", chain.last):
            return -1  # it may be one task with its forward pass
        hops = action.stage if action.kind == "F" else 2 * chain.last + 1 - action.stage
        return 2 * action.micro_batch + hops

    def best(ipu: int) -> tuple[float, bool, int, Action] | None:
        actions = (Action(kind, stage, done[kind, stage]) for kind, stage in lanes[ipu])
        options = [
            (start, action.kind == "W", turn(action), action)
            for action in actions
            if (start := earliest(action)) is not None
        ]
        return min(options, default=None)

    queue = [choice for ipu in rows if (choice := best(ipu))]
    heapq.heapify(queue)
    while queue:
        choice = heapq.heappop(queue)
        start, *_, action = choice
        if choice != best(ipu := chain.ipus[action.stage]):
            continue  # something better came up after it was queued
        rows[ipu].append(action)
        done[action[:2]] += 1
        clock.run(action, start)
        for neighbour in set(chain.ipus[max(0, action.stage - 1) : action.stage + 2]):
            if choice := best(neighbour):
                heapq.heappush(queue, choice)
    return Schedule(name, chain, {ipu: tuple(row) for ipu, row in rows.items()}, splits_backward)
