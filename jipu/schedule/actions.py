"""Defines actions and schedules, and which action must finish before another starts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

# A lane is one pass of one stage, as (kind, stage). Every micro-batch goes through each lane.
Lane: TypeAlias = tuple[str, int]


class Action(NamedTuple):
    """Names one pass of one stage over one micro-batch."""

    kind: str  # "F" forward; "B" backward; "W" the weight gradients, where they are split from B
    stage: int  # the position in the chain of stages
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.micro_batch}"


@dataclass(frozen=True)
class Chain:
    """Describes the work to be scheduled for one replica."""

    ipus: tuple[int, ...]  # the IPU of each stage
    micro_batches: int
    training: bool

    @property
    def last(self) -> int:
        return len(self.ipus) - 1


@dataclass(frozen=True)
class Schedule:
    """Lists the actions of each IPU, in order."""

    name: str
    chain: Chain
    rows: Mapping[int, tuple[Action, ...]]
    splits_backward: bool = False
    overlaps: bool = True  # whether a micro-batch may start before the one before it has ended

    def __str__(self) -> str:
        return "\n".join(f"IPU {ipu}: {' '.join(map(str, row))}" for ipu, row in self.rows.items())

    @property
    def kinds(self) -> str:
        return "F" if not self.chain.training else "FBW" if self.splits_backward else "FB"

    @property
    def lanes(self) -> list[Lane]:
        """Returns the lanes in an order in which one micro-batch can go through them."""
        stages = range(len(self.chain.ipus))
        backward = ((kind, stage) for stage in reversed(stages) for kind in self.kinds[1:])
        return [*(("F", stage) for stage in stages), *backward]

    @property
    def turns_at_once(self) -> bool:
        """Returns whether the last stage runs each backward pass right after its forward pass."""
        last = self.chain.last
        pairs = itertools.pairwise(self.rows[self.chain.ipus[last]])
        return all(b[:2] == ("B", last) for a, b in pairs if a[:2] == ("F", last))

    def first(self, micro_batches: int) -> Schedule:
        """Returns this schedule for only its first `micro_batches` micro-batches."""
        rows = {
            ipu: tuple(action for action in row if action.micro_batch < micro_batches)
            for ipu, row in self.rows.items()
        }
        return replace(self, chain=replace(self.chain, micro_batches=micro_batches), rows=rows)

    def prerequisite(self, action: Action) -> Action | None:
        """Returns the action that must end before `action` starts."""
        kind, stage, micro_batch = action
        last = self.chain.last
        if kind == "W":
            return Action("B", stage, micro_batch)
        if kind == "B":
            return Action("F" if stage == last else "B", min(stage + 1, last), micro_batch)
        if stage > 0:
            return Action("F", stage - 1, micro_batch)
        if self.overlaps or micro_batch == 0:
            return None
        return (
            Action("B", 0, micro_batch - 1)
            if self.chain.training
            else Action("F", last, micro_batch - 1)
        )

    def depth(self, stage: int, since: str = "F", until: str = "B") -> int:
        """Returns the peak number of micro-batches between `since` and `until` in `stage`."""
        row = self.rows[self.chain.ipus[stage]]
        changes = ((a.kind == since) - (a.kind == until) for a in row if a.stage == stage)
        return max(itertools.accumulate(changes), default=0)

    def most_held(self, ipu: int, since: str = "F") -> int:
        """Returns the peak number of `since` actions on `ipu` with an unfinished backward pass."""
        changes = ((a.kind == since) - (a.kind == self.kinds[-1]) for a in self.rows[ipu])
        return max(itertools.accumulate(changes), default=0)
