"""Defines the named schedules, each as a function from a chain of stages to a `Schedule`.

In these four the last stage runs a micro-batch's backward pass straight after its forward pass.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable

from jipu.schedule.actions import Action, Chain, Schedule
from jipu.schedule.greedy import list_schedule
from jipu.schedule.simulate import Costs
from jipu.schedule.v_shapes import V_PRESETS, is_v_shaped


def sequential(chain: Chain) -> Schedule:
    """Runs one micro-batch at a time through every stage and back, which takes least memory."""
    stages = range(len(chain.ipus))
    iteration = [("F", s) for s in stages] + [("B", s) for s in reversed(stages) if chain.training]
    order = (Action(kind, s, m) for m in range(chain.micro_batches) for kind, s in iteration)
    return Schedule("sequential", chain, _rows(chain, order), overlaps=False)


def gpipe(chain: Chain) -> Schedule:
    """Runs all forward passes, then all backward passes."""
    micro_batches = range(chain.micro_batches)
    turn = "FB" if chain.training else "F"
    order = [Action("F", s, m) for s in range(chain.last) for m in micro_batches]
    order += [Action(kind, chain.last, m) for m in micro_batches for kind in turn]
    if chain.training:
        order += [Action("B", s, m) for s in reversed(range(chain.last)) for m in micro_batches]
    return Schedule("gpipe", chain, _rows(chain, order))


def one_f_one_b(chain: Chain) -> Schedule:
    """Alternates forward and backward passes after a warm-up, so that few are in flight."""
    stages = len(chain.ipus)
    ring = tuple(dict.fromkeys(chain.ipus))
    is_round_robin = chain.ipus == ring * (stages // len(ring))
    if chain.training and is_round_robin and len(ring) > 1:
        rows = {ipu: _round_robin_row(chain, rank, len(ring)) for rank, ipu in enumerate(ring)}
        return Schedule("1f1b", chain, dict(sorted(rows.items())))
    costs = Costs.uniform(stages, F=1, B=2)
    return list_schedule("1f1b", chain, costs, [stages - stage for stage in range(stages)])


def zero_bubble(chain: Chain) -> Schedule:
    """Runs 1F1B with the weight gradients delayed, to fill the time in which an IPU would wait.

    The n-th IPU delays n of them, and so never holds more micro-batches than the first.
    """
    base = dataclasses.replace(one_f_one_b(chain), name="zero_bubble")
    if not chain.training:
        return base
    ranks = {ipu: rank for rank, ipu in enumerate(dict.fromkeys(chain.ipus))}
    rows = {ipu: _hold_back_weights(row, ranks[ipu]) for ipu, row in base.rows.items()}
    return dataclasses.replace(base, rows=rows, splits_backward=True)


PRESETS: dict[str, Callable[[Chain], Schedule]] = {
    "1f1b": one_f_one_b,
    "gpipe": gpipe,
    "sequential": sequential,
    "zero_bubble": zero_bubble,
}


def presets_for(chain: Chain) -> dict[str, Callable[[Chain], Schedule]]:
    """Returns the presets that suit the placement of the stages."""
    return PRESETS | V_PRESETS if is_v_shaped(chain) else PRESETS


def _rows(chain: Chain, order: Iterable[Action]) -> dict[int, tuple[Action, ...]]:
    rows: dict[int, list[Action]] = {ipu: [] for ipu in sorted(set(chain.ipus))}
    for action in order:
        rows[chain.ipus[action.stage]].append(action)
    return {ipu: tuple(row) for ipu, row in rows.items()}


def _round_robin_row(chain: Chain, rank: int, ipus: int) -> tuple[Action, ...]:
    """Returns one IPU's row, which takes groups of `ipus` micro-batches through each stage."""
    stages = range(rank, len(chain.ipus), ipus)
    # The last group is padded to keep the IPUs in step, and the padding is dropped at the end.
    groups = [range(start, start + ipus) for start in range(0, chain.micro_batches, ipus)]
    forward = [Action("F", s, m) for group in groups for s in stages for m in group]
    backward = [Action("B", s, m) for group in groups for s in reversed(stages) for m in group]
    ahead = ipus - rank - 1
    warm_up = min(len(forward), ahead + (len(stages) - 1) * ipus)
    steady = [action for pair in zip(forward[warm_up:], backward, strict=False) for action in pair]
    row = forward[:warm_up] + steady + backward[len(forward) - warm_up :]
    return tuple(action for action in row if action.micro_batch < chain.micro_batches)


def _hold_back_weights(row: Iterable[Action], count: int) -> tuple[Action, ...]:
    held: deque[Action] = deque()
    split = []
    for action in row:
        split.append(action)
        if action.kind == "B":
            held.append(action._replace(kind="W"))
            if len(held) > count:
                split.append(held.popleft())
    return (*split, *held)
