"""Turns the marks met on a walk through a jaxpr into a stage for each op."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from jipu.errors import refusal
from jipu.frontend.layers import StagesBlock
from jipu.frontend.marks import Mark, Scopes
from jipu.ir.ops import Op, Origin, Stage


@dataclass(frozen=True)
class Position:
    """Holds what the marks so far leave in force. A walk can save one and restore it later."""

    sticky: Stage | None = None
    highest_id: int = 0
    inside: tuple[str, ...] = ()  # the `place` paths that the last op was under


@dataclass
class Numbering:
    place: Mapping[str, int | Sequence[int]]
    auto_stage: str
    position: Position = Position()
    _stages: dict[Mark, Stage] = field(default_factory=dict)
    _stage_at: dict[tuple[str, ...], Stage | None] = field(default_factory=dict)
    _blocks: dict[Mark | str, StagesBlock] = field(default_factory=dict)  # the latest run of each

    def begin(self, mark: Mark, origin: Origin, differentiated: bool = False) -> None:
        """Notes that `mark` starts here."""
        if mark.parts:
            self._begin_block(mark, f"jipu.{mark}", mark.parts, origin)
            self.position = replace(self.position, sticky=None)
            return
        if mark.sticky and differentiated:
            raise refusal(
                f"The sticky mark {mark} is under jax.grad, whose backward pass it cannot follow.",
                "Use jipu.value_and_grad, or a decorator or `with` block that is not sticky.",
                origin.source,
            )
        stage = self._number(mark, origin)
        if differentiated and self._stages.get(mark, stage).ipu != stage.ipu:
            raise refusal(
                f"The mark {mark} is traced once and runs on several IPUs, whose backward passes "
                "jax.grad does not tell apart.",
                "Use jipu.value_and_grad, or put the mark outside the jax.jit or scan.",
                origin.source,
            )
        self._stages[mark] = stage
        highest_id = max(self.position.highest_id, stage.id)
        self.position = replace(
            self.position, sticky=stage if mark.sticky else None, highest_id=highest_id
        )

    def stage_of(self, scopes: Scopes, origin: Origin, transposed: bool) -> Stage | None:
        """Returns the stage that marks give the next op, if any does."""
        if transposed:
            # The user's own backward pass goes where the forward pass of the same scope went.
            self.position = replace(self.position, sticky=None)
            return self._scoped(scopes, origin) or self._stage_at.get(scopes.path)
        if not self.place:
            return self.position.sticky or self._scoped(scopes, origin)
        self.enter_places(scopes.path, origin)
        stage = self._stage_at[scopes.path] = self.position.sticky or self._scoped(scopes, origin)
        return stage

    def block_of(self, scopes: Scopes) -> StagesBlock | None:
        """Returns the `jipu.stages`, or the place with a list, that the next op is under."""
        if scopes.innermost in self._blocks:
            return self._blocks[scopes.innermost]
        ends = {name: match_end(name, scopes.path) for name in self.place}
        _, name = max(
            ((end, name) for name, end in ends.items() if end is not None), default=(0, "")
        )
        return self._blocks.get(name)

    def leave_scan(self, block: StagesBlock, scopes: Scopes) -> None:
        """Keeps the ops after a scan in its last stage, if its block is a sticky place."""
        if scopes.innermost not in self._blocks:
            self.position = replace(self.position, sticky=block.following)

    def check_all_used(self) -> None:
        for block in self._blocks.values():
            block.check_used()
        for path in self.place:
            if all(match_end(path, seen) is None for seen in self._stage_at):
                scopes = {"/".join(seen[:n]) for seen in self._stage_at for n in range(1, 9)} - {""}
                nearest = difflib.get_close_matches(path, scopes, n=5, cutoff=0)
                raise refusal(
                    f"The place path {path!r} matches no op.",
                    f"The nearest scopes are {', '.join(map(repr, nearest))}."
                    if nearest
                    else "This function has no named scopes; add them with jax.named_scope.",
                )

    def _scoped(self, scopes: Scopes, origin: Origin) -> Stage | None:
        if (mark := scopes.innermost) is None or mark.parts:
            return None
        if mark not in self._stages:
            self._stages[mark] = self._number(mark, origin)
        return self._stages[mark]

    def enter_places(self, path: tuple[str, ...], origin: Origin) -> None:
        """Begins the mark of each `place` that `path` has just come under."""
        ends = {name: match_end(name, path) for name in self.place}
        inside = tuple(name for _, name in sorted((e, n) for n, e in ends.items() if e is not None))
        for name in inside:
            if name in self.position.inside:
                continue
            if isinstance(ipus := self.place[name], Sequence):
                self._begin_block(name, f"place[{name!r}]", [(None, ipu) for ipu in ipus], origin)
            else:
                self.begin(Mark(None, ipus, None, sticky=True), origin)
        self.position = replace(self.position, inside=inside)

    def _begin_block(
        self, key: Mark | str, label: str, parts: Sequence[tuple[int | None, int]], origin: Origin
    ) -> None:
        if key in self._blocks:
            self._blocks[key].check_used()
        stages: list[Stage] = []
        for (id, ipu), run in itertools.groupby(parts):
            stage = self._number(Mark(id, ipu, None, sticky=False), origin)
            self.position = replace(
                self.position, highest_id=max(self.position.highest_id, stage.id)
            )
            stages += [stage for _ in run]
        self._blocks[key] = StagesBlock(label, stages, origin)

    def _number(self, mark: Mark, origin: Origin) -> Stage:
        if mark.id is not None:
            number = mark.id
        elif self.auto_stage == "increment":
            number = self.position.highest_id + 1
        elif mark.ipu is not None:
            number = mark.ipu
        else:
            raise refusal(
                f"The mark {mark} has neither an id nor an IPU.",
                'Give it one, or use Options(auto_stage="increment").',
                origin.source,
            )
        ipu = number if mark.ipu is None else mark.ipu
        return Stage(number, ipu, mark.name or "", origin.source)


def check_marked(ops: Iterable[Op]) -> None:
    """Refuses an unmarked op after the first mark."""
    started = False
    for op in ops:
        if op.transposed:  # the model ends where the user's own backward pass begins
            break
        if started and op.stage is None:
            raise refusal(
                f"No active stage for {op.primitive.name}, and strict_stages is on.",
                "Move it into a marked function or `with` block, or make the mark before it "
                "sticky.",
                op.origin.source,
            )
        started |= op.stage is not None


def match_end(name: str, path: tuple[str, ...]) -> int | None:
    """Returns the index in `path` just past the first match of the scopes in `name`, or None."""
    parts = tuple(name.strip("/").split("/"))
    ends = range(len(parts), len(path) + 1)
    return next((end for end in ends if path[end - len(parts) : end] == parts), None)
