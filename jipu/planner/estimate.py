"""Estimates the time and memory of many layouts at once, without building their plans.

The estimates come from the segments' `Profile`. Memory is then corrected by the plans that have
been built. It is given as a "share": the fraction of the memory limit that an IPU needs.
"""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jipu.ir.ops import Stage
from jipu.machines import modelled_rates
from jipu.machines.rates import Message
from jipu.options import REPLICA_AXIS, Options, may_recompute_more, recompute_for
from jipu.planner.profile import Profile
from jipu.schedule.actions import Chain, Schedule
from jipu.schedule.auto import auto_schedule
from jipu.schedule.simulate import Costs, run_rows
from jipu.schedule.tables import schedule_for


class Layout(NamedTuple):
    """Holds the planner's choice of cuts and recomputation."""

    cuts: tuple[int, ...]  # where each stage begins, and the last one ends
    recomputes: tuple[bool, ...]  # for each stage, whether it is switched to recompute="stage"


class Doubt(NamedTuple):
    """Holds divisors for memory estimates, so that a stage that may just fit is still tried."""

    guessed: float = 1.0
    seen: float = 1.0  # even in a real plan, a stage's peak depends a little on its neighbours


class Observation(NamedTuple):
    """Records how much memory a stage needed in a real plan."""

    setting: tuple[int, int]  # the number of stages, and its position among them
    start: int
    stop: int
    recomputes: bool
    share: float  # the fraction of a tile's memory that its IPU needs at its peak
    error: float  # the plan's share minus the estimate
    restacks: bool


@functools.lru_cache(maxsize=64)
def _schedule(
    wanted: Any, chain: Chain, ids: tuple[int, ...], source: str
) -> tuple[Schedule, dict[int, int], dict[int, int]]:
    """Returns a schedule, and the most passes that each IPU holds after "F" and after "B"."""
    made = schedule_for(wanted, chain, ids, lambda _: Costs({}), auto_schedule, source)
    held = {ipu: made.most_held(ipu) for ipu in made.rows}
    return made, held, {ipu: made.most_held(ipu, "B") for ipu in made.rows}


@dataclass
class Estimator:
    """Estimates the time and memory of stages.

    Most methods take a stage's position `s`, and arrays of the cuts at which it starts and stops.
    """

    profile: Profile
    stages: Sequence[Stage]
    micro_batches: int  # of one replica
    training: bool
    options: Options  # with any schedule but "auto"
    copies: float  # bytes held for each byte of weights: the weight and its optimizer state
    observations: list[Observation]
    source: str  # the line of the loop
    has_copies: bool = False  # whether the stages keep working copies
    schedule: Schedule = field(init=False)
    restacks: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        ipus = tuple(stage.ipu for stage in self.stages)
        chain, ids = Chain(ipus, self.micro_batches, self.training), [s.id for s in self.stages]
        wanted = self.options.schedule
        self.schedule, held, late = _schedule(wanted, chain, tuple(ids), self.source)
        # Assume that an IPU holds as much for each of its other stages as for this one.
        self._sharing = [ipus.count(ipu) for ipu in ipus]
        self._depths = [held[ipu] for ipu in ipus]
        self._late = [late[ipu] for ipu in ipus]  # delayed weight gradients
        self._turns_at_once = self.schedule.turns_at_once
        self._rates = modelled_rates(self.options)

    def restacking(self) -> Estimator:
        """Returns an estimator for layouts that cut a stack unevenly.

        Between steps such a stack is sharded in equal parts, so each stage copies its layers.
        """
        other = copy.copy(self)
        other.restacks = True
        return other

    def learn(self, layout: Layout, shares: Sequence[float]) -> None:
        """Records the share of memory that each IPU needs in the plan for `layout`."""
        for s, stage in enumerate(self.stages):
            span, share = (*layout.cuts[s : s + 2], layout.recomputes[s]), shares[stage.ipu]
            error = share - float(self._raw_share(s, *span))  # type: ignore[arg-type]
            setting = len(self.stages), s
            self.observations.append(Observation(setting, *span, share, error, self.restacks))  # type: ignore[arg-type, call-arg]

    def memory(
        self, s: int, start: np.ndarray, stop: np.ndarray, doubt: Doubt
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the stage's share of memory, and whether it has to recompute more for that."""
        share = self._share(s, start, stop, False, doubt)
        if not (self.training and may_recompute_more(self.options, self.stages[s].id)):
            return share, np.zeros(share.shape, bool)
        less = self._share(s, start, stop, True, doubt)
        recomputes = (share > 1) & (less < share)
        return np.where(recomputes, less, share), recomputes

    def least_seconds(
        self, s: int, start: np.ndarray, stop: np.ndarray, recomputes: np.ndarray
    ) -> np.ndarray:
        """Estimates the step's time if this stage never waits once it has begun."""
        p = self.profile
        durations, delays = self._costs(s, start, stop, recomputes)
        own, waits = sum(durations.values()), sum(delays.values())
        before = p.forward[0, start] + p.backward[0, start]
        return before + self.micro_batches * own + waits + self._copying(p.weights[start, stop])

    def seconds(self, cuts: np.ndarray, recomputes: np.ndarray) -> np.ndarray:
        """Returns the modelled time for each row of `cuts`, simulating all of them at once."""
        spans = [(cuts[:, s], cuts[:, s + 1]) for s in range(len(self.stages))]
        costs = [self._costs(s, *span, recomputes[:, s]) for s, span in enumerate(spans)]
        durations, delays = (
            {(kind, s): x for s, by_kind in enumerate(table) for kind, x in by_kind.items()}
            for table in zip(*costs, strict=True)
        )
        many = Costs(durations, delays)  # type: ignore[arg-type]
        ends, _ = run_rows(self.schedule, many, self.schedule.rows, np.maximum)
        copied = sum(self.profile.weights[span] for span in spans) - self.profile.weights[0, -1]
        if self.restacks:
            copied = copied + self._restacked(spans)
        return functools.reduce(np.maximum, ends.values()) + self._copying(copied)

    def _restacked(self, spans: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Returns the bytes of the layers that are stored on one IPU but run on another."""
        before = self.profile.stacked[0]
        part, moved = before[-1] / len(self.schedule.rows), before[-1]
        for stage, (start, stop) in zip(self.stages, spans, strict=True):
            own = stage.ipu * part, (stage.ipu + 1) * part
            moved = moved - (before[stop].clip(*own) - before[start].clip(*own))
        return moved

    def whole_step(self, layout: Layout, loop_seconds: float) -> float:
        """Adds what follows the loop: the sums over replicas and data axes, and the update."""
        p, chip, spans = self.profile, self._rates.target, (layout.cuts[:-1], layout.cuts[1:])
        rounds = 2 + self.options.shard_optimizer_state  # it also gathers a sharded update
        sums = (p.unreduced if self.has_copies else p.sums)[spans]
        devices = self._rates.wiring.first(self.options.replicas, REPLICA_AXIS)
        size = float(rounds * (p.sums[spans] * self._sharing).max())
        moved = 2 * (self.copies * p.sums[spans] + sums + self.has_copies * p.copies[spans])
        own = moved / chip.exchange_bandwidth + p.summing[spans]
        # Gradients that have been added up in float32 are twice the size.
        own += self.has_copies * (p.gathering[spans] + 2 * p.reducing[spans])
        after = self._rates.collective_seconds("all-gather", size, devices)
        hosts = Counter(self._rates.host_of_ipu(stage.ipu) for stage in self.stages)
        calls = self.micro_batches * len(self.schedule.kinds) * max(hosts.values())
        seconds = loop_seconds + after + float((own * self._sharing).max())
        return max(seconds, calls * chip.call_seconds)

    def _copying(self, size: np.ndarray) -> np.ndarray:
        """Returns the time to send tied weights to the last IPU, and their gradients back."""
        ends = self.stages[0].ipu, max(stage.ipu for stage in self.stages)
        size = size * (2 if self.training else 1)
        return self._rates.transfer_seconds(size, *ends) * (ends[0] != ends[1])

    def _costs(
        self, s: int, start: np.ndarray, stop: np.ndarray, recomputes: np.ndarray
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Returns a stage's durations and delays, by kind of action."""
        p, span = self.profile, (start, stop)
        # A pass without working copies gathers its weights and casts them, every time.
        bandwidth, is_direct = self._rates.target.exchange_bandwidth, not self.has_copies
        casting = np.minimum(p.forward[span] / 4, (p.copies + p.weights)[span] / bandwidth)
        preparing = p.gathering[span] if is_direct else -casting * (p.copies[span] > 0)
        durations = {"F": p.forward[span] + preparing}
        if not self.training:
            return self._with_messages(s, start, stop, durations)
        mode = recompute_for(self.options, self.stages[s].id)
        whole = durations["F"]
        again = whole if mode == "stage" else p.again[span] * (mode != "none")
        again = np.where(recomputes, whole, again)
        if s == len(self.stages) - 1 and self._turns_at_once:
            again = np.where(p.checkpoints[span] > 0, again, np.minimum(again, p.again[span]))
        backward = p.backward[span] + again
        if is_direct:
            backward = backward + preparing + p.reducing[span] + 2 * p.sums[span] / bandwidth
        late = (self._weight_gradients(span) if s else backward) * self.schedule.splits_backward
        durations |= {"B": backward - late, "W": late}
        return self._with_messages(s, start, stop, durations)

    def _weight_gradients(self, span: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Returns the time of a "W" pass. Working copies unroll a scan, which lets it be split."""
        p = self.profile
        is_unrolled = self.has_copies and p.stacked[0, -1] > 0
        return np.maximum(p.weight_gradients[span], is_unrolled * p.backward[span] / 2)

    def _with_messages(
        self, s: int, start: np.ndarray, stop: np.ndarray, durations: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Adds the transfers between stage `s` and its neighbours, whose passes are "other"."""
        p = self.profile
        before, own, after = (
            self.stages[min(max(n, 0), len(self.stages) - 1)].ipu for n in (s - 1, s, s + 1)
        )
        messages = [
            Message(p.received[start, stop], "other", "F", before, own),
            Message(p.received[stop, -1], "F", "other", own, after),
            Message(p.cotangents[stop], "other", "B", after, own),
            Message(p.cotangents[start], "B", "other", own, before),
        ]
        held, delays = self._rates.with_messages(durations, messages[: 4 if self.training else 2])
        return {k: held[k] for k in durations}, {k: x for k, x in delays.items() if k != "other"}

    def _raw_share(
        self, s: int, start: np.ndarray, stop: np.ndarray, recomputes: bool
    ) -> np.ndarray:
        p, span, target = self.profile, (start, stop), self.options.target
        if target is None:
            return np.zeros(np.broadcast(start, stop).shape)
        beside = p.copies[span] + p.unreduced[span] if self.has_copies else p.sums[span]
        held = self._sharing[s] * (self.copies * p.weights[span] + beside)
        held = held * (not self.options.offload_weights)
        held += self.micro_batches * p.batch[span] + p.working[span]
        if self.restacks:
            between_steps = p.stacked[0, -1] / len(self.schedule.rows)
            held += (
                self.copies * between_steps - (self.copies - 1) * self._sharing[s] * p.stacked[span]
            )
        mode = "stage" if recomputes else recompute_for(self.options, self.stages[s].id)
        if self.training and mode == "stage":
            held += self._depths[s] * (p.received[span] + p.checkpoints[span])
            held += p.between_checkpoints[span]
        elif self.training:
            held += self._depths[s] * (p.kept[span] + p.recomputed[span] * (mode == "none"))
        # Cotangents and recomputed values are kept for the delayed weight gradients. Those are half
        # of a backward pass if all of it is split.
        split = (2 * self._weight_gradients(span) / (p.backward[span] + 1e-30)).clip(0, 1)
        late = max(0, self._late[s] - (mode != "stage"))
        held += late * split * (p.kept[span] + p.recomputed[span] * (mode != "none"))
        return held / (target.tiles * target.usable_bytes_per_tile)

    def _share(
        self, s: int, start: np.ndarray, stop: np.ndarray, recomputes: bool, doubt: Doubt
    ) -> np.ndarray:
        """Returns the memory estimate, corrected by the most similar stage of a real plan."""
        raw = self._raw_share(s, start, stop, recomputes)
        error, nearest = np.zeros(raw.shape), np.full(raw.shape, np.inf)
        known, at_least = np.full(raw.shape, np.nan), np.zeros(raw.shape)
        first, last = np.min(start), np.max(stop)
        for seen in self.observations:
            same_place = seen.setting == (len(self.stages), s)
            is_alike = (seen.recomputes, seen.restacks) == (recomputes, self.restacks)
            if not (is_alike and first < seen.stop and seen.start < last):
                continue
            distance = abs(start - seen.start) + abs(stop - seen.stop) + (not same_place) / 2
            is_nearer = (distance <= nearest) & (start < seen.stop) & (seen.start < stop)
            error = np.where(is_nearer, seen.error, error)
            nearest = np.where(is_nearer, distance, nearest)
            if same_place:
                known = np.where(distance == 0, seen.share, known)
                holds_it = (start <= seen.start) & (seen.stop <= stop)
                at_least = np.maximum(at_least, holds_it * seen.share)
        guess = np.maximum(at_least / doubt.seen, (raw + error) / doubt.guessed)
        return np.where(np.isnan(known), guess, known / doubt.seen)
