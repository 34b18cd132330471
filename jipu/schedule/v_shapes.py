"""Defines the schedules for stages placed in a V, on IPUs 0, 1, .., n-1, n-1, .., 0.

Each IPU has one early and one late stage, so all hold about the same number of stashes. In the rows
here, a capital letter is a pass of the early stage, and a small letter one of the late stage.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from jipu.schedule.actions import Chain, Schedule
from jipu.schedule.greedy import list_schedule, with_lanes
from jipu.schedule.simulate import Costs


def v_shape(ipus: int) -> tuple[int, ...]:
    return (*range(ipus), *reversed(range(ipus)))


def is_v_shaped(chain: Chain) -> bool:
    return chain.ipus == chain.ipus[::-1] and len(chain.ipus) == 2 * len(set(chain.ipus))


def zero_bubble_v(chain: Chain) -> Schedule:
    """Returns ZB-V (Qi and others), which has almost no bubble.

    No IPU holds more than the first one does under 1F1B.
    """

    def row(rank: int, ipus: int, count: int) -> str:
        ahead, steady = ipus - rank, count - 2 * ipus + rank + 1
        warm_up = "F" * (2 * ahead - 1) + "fF" * rank + "fbw" * ahead
        middle = "FBWfbw" * steady + "BWfbw" * (ahead - 1)
        return warm_up + middle + "Bb" * rank + "BW" * ahead + "w" * rank + "W" * rank

    return _from_rows("zero_bubble_v", chain, row)


def dualpipe_v(chain: Chain) -> Schedule:
    """Returns DeepSeek's DualPipeV, which pairs one stage's "F" with the other stage's "B".

    An IPU runs a whole pass between sending a value and needing the reply, which hides transfers.
    """

    def row(rank: int, ipus: int, count: int) -> str:
        ahead, steady = ipus - rank - 1, count - 2 * ipus + rank + 1
        warm_up = "F" * 2 * ahead + "Ff" * (rank + 1) + "bwf" * ahead
        middle = "FbwfBW" * steady + "bwfBW" * ahead
        # From halfway through the last backward passes, the weight gradients are delayed.
        passes = "bB" * (rank + 1)
        whole = "".join(kind + ("w" if kind == "b" else "W") for kind in passes[: rank + 1])
        held, end = deque("w" if kind == "b" else "W" for kind in passes[rank + 1 :]), ""
        for _ in range(ahead):
            end += held.popleft() + "B"
            held.append("W")
        return warm_up + middle + whole + passes[rank + 1 :] + end + "".join(held)

    return _from_rows("dualpipe_v", chain, row)


V_PRESETS: dict[str, Callable[[Chain], Schedule]] = {
    "zero_bubble_v": zero_bubble_v,
    "dualpipe_v": dualpipe_v,
}


def _from_rows(name: str, chain: Chain, row: Callable[[int, int, int], str]) -> Schedule:
    stages = len(chain.ipus)
    if not chain.training:
        return list_schedule(name, chain, Costs.uniform(stages, F=1), [1] * stages)
    # The patterns need a full pipeline, so extra micro-batches are added and then dropped.
    full = replace(chain, micro_batches=max(stages, chain.micro_batches))
    lanes = {
        chain.ipus[rank]: [
            (letter.upper(), rank if letter.isupper() else chain.last - rank)
            for letter in row(rank, stages // 2, full.micro_batches)
        ]
        for rank in range(stages // 2)
    }
    return with_lanes(Schedule(name, full, {}, True), lanes).first(chain.micro_batches)
