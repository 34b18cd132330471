"""The schedule "auto": the fastest of the presets and of list schedules made from the costs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from jipu.schedule.actions import Chain, Schedule
from jipu.schedule.greedy import list_schedule
from jipu.schedule.presets import PRESETS
from jipu.schedule.simulate import Costs, simulate

# A loop's costs, with or without split backward passes.
CostsFor: TypeAlias = Callable[[bool], Costs]
Scheduler: TypeAlias = Callable[[Chain, CostsFor], Schedule]

# More tasks or more memory must gain this factor on a schedule that is as fast as the presets.
_WORTH_MORE = 1.01
_ROUNDING = 1 + 1e-12


def auto_schedule(chain: Chain, costs: CostsFor, limits: Mapping[int, int] = {}) -> Schedule:
    """`limits` has, by IPU, the most micro-batches that each of its stages may hold."""
    most = [max(1, limits.get(ipu, chain.micro_batches)) for ipu in chain.ipus]
    presets = [
        schedule
        for schedule in (preset(chain) for preset in PRESETS.values())
        if all(depth <= limit for depth, limit in zip(depths(schedule), most, strict=False))
    ]
    schedules = [*presets, *_list_schedules(chain, costs, most)]
    times = [simulate(each, costs(each.splits_backward)).duration for each in schedules]
    enough = min(_WORTH_MORE * min(times), *times[: len(presets)]) * _ROUNDING
    fast = (schedule for schedule, time in zip(schedules, times, strict=True) if time <= enough)
    return min(fast, key=lambda schedule: (schedule.splits_backward, sum(depths(schedule))))


def depths(schedule: Schedule) -> tuple[int, ...]:
    """The most micro-batches that each stage holds for their backward pass; none in inference."""
    stages = range(len(schedule.chain.ipus)) if schedule.chain.training else ()
    return tuple(schedule.depth(stage, "F", schedule.kinds[-1]) for stage in stages)


def _list_schedules(chain: Chain, costs: CostsFor, most: list[int]) -> Iterator[Schedule]:
    if not chain.training:
        yield list_schedule("auto", chain, costs(False), most)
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
    limited = (
        tuple(min(*pair, chain.micro_batches) for pair in zip(s, most, strict=True)) for s in shapes
    )
    for shape in dict.fromkeys(limited):
        for splits in (False, True):
            yield list_schedule("auto", chain, costs(splits), shape, splits)
