"""Chooses the schedule "auto": the fastest of the presets and of several list schedules.

The list schedules are built from the loop's modelled costs, so they can suit unequal stages.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from jipu.schedule.actions import Chain, Schedule
from jipu.schedule.greedy import list_lanes, with_lanes
from jipu.schedule.presets import presets_for
from jipu.schedule.simulate import Costs, duration_of

# Returns a loop's costs, given whether its backward passes are split.
CostsFor: TypeAlias = Callable[[bool], Costs]
Scheduler: TypeAlias = Callable[[Chain, CostsFor], Schedule]

# A list schedule with more tasks or memory is chosen over another only for this speed-up.
_WORTH_MORE = 1.01
_ROUNDING = 1 + 1e-12


def auto_schedule(chain: Chain, costs: CostsFor, limits: Mapping[int, int] = {}) -> Schedule:
    """Returns the fastest schedule for `chain`.

    `limits` maps an IPU to the most micro-batches that each of its stages may hold.
    """
    most = [max(1, limits.get(ipu, chain.micro_batches)) for ipu in chain.ipus]
    timed = [
        (duration_of(schedule, costs(schedule.splits_backward)), schedule)
        for schedule in (preset(chain) for preset in presets_for(chain).values())
        if not limits or all(d <= limit for d, limit in zip(depths(schedule), most, strict=False))
    ]
    enough = min(time for time, _ in timed) * _ROUNDING
    found = []
    for shape, splits in _shapes(chain, most):
        shell = Schedule("auto", chain, {}, splits)
        if _least_time(shell, costs(splits)) <= enough:
            time, lanes = list_lanes(shell, costs(splits), shape, enough * _ROUNDING)
            enough = min(enough, _WORTH_MORE * time * _ROUNDING)
            found.append((time, shell, lanes))
    fast = [schedule for time, schedule in timed if time <= enough]
    fast += [with_lanes(shell, lanes) for time, shell, lanes in found if time <= enough]
    return min(fast, key=lambda schedule: (schedule.splits_backward, sum(depths(schedule))))


def depths(schedule: Schedule) -> tuple[int, ...]:
    """Returns the most micro-batches that each stage stashes at once, or () for inference."""
    stages = range(len(schedule.chain.ipus)) if schedule.chain.training else ()
    return tuple(schedule.depth(stage, "F", schedule.kinds[-1]) for stage in stages)


def _least_time(shell: Schedule, costs: Costs) -> float:
    """Returns a lower bound on the time: each IPU's wait for its first input, plus its work."""
    chain, busy = shell.chain, Counter[int]()
    costs = costs if shell.splits_backward else costs.joined()
    for (_, stage), duration in costs.durations.items():
        busy[chain.ipus[stage]] += chain.micro_batches * duration  # type: ignore[assignment]
    # Unless the backward pass is split, the last micro-batch then has to go all the way back.
    kinds = "F" if shell.splits_backward else shell.kinds
    iteration = (sum(costs.durations.get((k, s), 0.0) for k in kinds) for s in range(chain.last))
    before = [0.0, *itertools.accumulate(iteration)]
    return max(before[chain.ipus.index(ipu)] + work for ipu, work in busy.items()) if busy else 0.0


def _shapes(chain: Chain, most: list[int]) -> Iterator[tuple[tuple[int, ...], bool]]:
    """Yields the depths to try and whether to split "B", with the likeliest winners first."""
    if not chain.training:
        yield tuple(most), False
        return
    count = len(chain.ipus)
    ahead = range(count, 0, -1)  # the depths of 1F1B
    shapes = (
        list(ahead),
        [depth + 1 for depth in ahead],  # hides the transfers
        [count] * count,  # room to hold back weight gradients
        [2 * depth - 1 for depth in ahead],  # fills the warm-up with forward passes
        [2 * count] * count,
        most,
    )
    limited = dict.fromkeys(
        tuple(min(*pair, chain.micro_batches) for pair in zip(s, most, strict=True)) for s in shapes
    )
    for splits in (True, False):
        yield from ((shape, splits) for shape in reversed(limited))
