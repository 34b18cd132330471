"""Searches the ways to use a set of devices, for `explore`.

A layout is judged in up to three ways, each costlier than the last: by a closed form, by the
planner's estimate, and by the report of a full plan. Only the promising ones go on to the next.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jipu.errors import Error
from jipu.machines import modelled_rates
from jipu.options import DEFAULT_RECOMPUTE, V_SCHEDULES, Options, is_given
from jipu.planner.copies import may_copy
from jipu.planner.cuts import WORTH_A_V, Partitioner
from jipu.planner.planner import Decision
from jipu.run.compile import Bar

# A layout is not planned if its estimate exceeds the memory limit, or the time of the fastest
# layout that fits, by these factors.
_TOO_LARGE, _TOO_SLOW = 1.15, 2.0
# A layout whose estimate is within this factor of the winner's may still beat it.
_CLOSE = 1.05
# The budget for the sizes of all plans together. It is doubled for layouts that may win. It is a
# count and not a time, so that the answer does not depend on the machine.
_EFFORT = 20_000
# The budget for the actions that estimates simulate, which applies once a layout fits. It is four
# times as large for layouts that may win.
_ESTIMATING = 40_000
_FEW = 3  # while fewer layouts than this fit, the budget for plans is doubled
_SIZE_OF_A_STAGE = 150  # what each stage of a plan costs, however few its ops
_SECONDS_BEFORE_BAR = 1
_FOLDED = ("interleaved", *V_SCHEDULES)  # these put two stages on each IPU
# The least idle time of each schedule, as a fraction of 1F1B's.
_BUBBLES = {"1f1b": 1, "gpipe": 1, "interleaved": 1 / 2, "zero_bubble": 1 / 3}


class Shape(NamedTuple):
    """Describes one way to use the devices: a depth, replicas or a mesh, and keyword arguments."""

    options: Options
    arguments: Mapping[str, Any]
    partitioner: Partitioner  # for estimates: it may have been made for a mesh of other sizes


class Guess(NamedTuple):
    """Holds a layout with its estimated time and memory."""

    options: Options
    arguments: Mapping[str, Any]
    seconds: float
    share: float  # the fraction of the memory limit that the fullest IPU needs

    @property
    def shape(self) -> Hashable:
        return self.options.auto_partition, self.options.mesh, *self.arguments.values()


class Outcome(NamedTuple):
    guess: Guess
    decision: Decision
    fits: bool
    seconds: float


class Search:
    """Runs the search. Fully planned layouts end up in `planned`, and other estimates in `left`."""

    def __init__(
        self, shapes: Sequence[Shape], plan: Callable[[Guess], tuple[Decision, list[int]]]
    ) -> None:
        """Takes `plan`, which plans a layout and also returns the size of each plan it tried."""
        self._decide, self._effort = plan, 0
        self.planned: list[Outcome] = []
        bar = Bar(
            desc="estimating", total=100, delay=_SECONDS_BEFORE_BAR, leave=False, disable=None
        )
        with bar:
            self.left = _guesses(shapes, bar)
            bar.set_description("planning", refresh=False)
            bar.total, bar.n = 100, 0
            while guess := self._next():
                self._plan(guess)
                bar.update(min(99, int(50 * self._effort / _EFFORT)) - bar.n)

    def _plan(self, guess: Guess) -> None:
        self.left = [other for other in self.left if other is not guess]
        try:
            decision, sizes = self._decide(guess)
        except Error:  # as with replicas of a step that carries state
            if not (self.planned or self.left):
                raise
            return
        assert decision.trial is not None
        self.planned.append(Outcome(guess, decision, decision.trial.fits, decision.trial.seconds))
        fixed = _SIZE_OF_A_STAGE * (1 + (guess.options.auto_partition or 1))
        self._effort += sum(size + fixed for size in sizes)

    def _next(self) -> Guess | None:
        """Picks the next layout to plan: first any that may be fastest, then the most novel."""
        hopeful = [guess for guess in self.left if guess.share <= _TOO_LARGE]
        fitting = [each.guess for each in self.planned if each.fits]
        if not self.planned and not hopeful:  # nothing seems to fit, so show the closest
            return min(self.left, key=lambda guess: guess.share, default=None)
        if not fitting and self._effort < 2 * _EFFORT:
            return min(hopeful, key=_promise, default=None)
        if not fitting:  # a last try, with the layout that needs least memory
            tried = min((each.guess.share for each in self.planned), default=math.inf)
            safer = (guess for guess in hopeful if guess.share < tried)
            return min(safer, key=lambda guess: guess.share, default=None)
        winner = min((each for each in self.planned if each.fits), key=lambda each: each.seconds)
        # Convert the winner's time to an estimate, by the largest ratio of the two seen so far.
        ratios = (each.guess.seconds / each.seconds for each in self.planned if each.seconds)
        best = max(winner.guess.seconds, winner.seconds * max(ratios, default=1.0))
        hopeful = [guess for guess in hopeful if guess.seconds <= _TOO_SLOW * best]
        rivals = [
            guess
            for guess in hopeful
            if guess.seconds <= _CLOSE * best
            and not any(_is_slower_kin(guess, other) for other in fitting)
        ]
        if rivals and self._effort < 2 * _EFFORT:
            return min(rivals, key=_promise)
        tried_shapes = Counter(each.guess.shape for each in self.planned)

        def novelty(guess: Guess) -> tuple[bool, int, float]:
            is_beaten = guess.share > 1 or any(_beats(other, guess) for other in fitting)
            return is_beaten, tried_shapes[guess.shape], guess.seconds

        goes_on = self._effort < _EFFORT * (2 if len(fitting) < _FEW else 1)
        return min(hopeful, key=novelty, default=None) if goes_on else None


def _guesses(shapes: Sequence[Shape], bar: Bar) -> list[Guess]:
    """Estimates layouts in the order of their closed forms, until the rest cannot be fastest."""
    layouts = [each for shape in shapes for each in _bounded(shape)]
    guesses, refusals = [], []
    best, effort, bar.total = math.inf, 0, len(layouts)
    for _, bound, size, shape in sorted(layouts, key=lambda each: each[:2]):
        is_spent = effort > _ESTIMATING * (4 if bound < best else 1)
        if best < math.inf and (is_spent or bound > _TOO_SLOW * best):
            break
        try:
            found = shape.partitioner.under(shape.options).guess(shape.options.auto_partition or 1)
            guesses.append(Guess(shape.options, shape.arguments, found.seconds, found.share))
            best, effort = min(best, found.seconds) if found.share <= 1 else best, effort + size
        except Error as error:  # the marks, the model's depth or the target rule it out
            refusals.append(error)
        bar.update()
    if not guesses:
        raise refusals[0]
    return guesses


def _bounded(shape: Shape) -> Iterator[tuple[bool, float, int, Shape]]:
    """Yields (clearly too large, closed-form time, cost to estimate, shape) for each layout."""
    partitioner, depth = shape.partitioner.under(shape.options), shape.options.auto_partition or 1
    count = max(1, partitioner.main.loop.length // shape.options.replicas)
    for options in _layouts(shape.options, partitioner):
        seconds, share = _closed_form(partitioner.under(options), options, depth, count)
        size = depth * (count + _SIZE_OF_A_STAGE)
        yield share > _TOO_LARGE, seconds, size, shape._replace(options=options)


def _closed_form(
    partitioner: Partitioner, options: Options, depth: int, count: int
) -> tuple[float, float]:
    """Returns the time and the fraction of the memory limit, if the model divided evenly."""
    p, rates, mode = partitioner.profile, modelled_rates(options), options.recompute

    def part(table: np.ndarray) -> float:
        return float(table[0, -1]) / depth

    room = rates.target.tiles * rates.target.usable_bytes_per_tile
    beside = p.copies + p.unreduced if options.working_copies else p.sums
    held = part(partitioner.copies * p.weights + beside) * (not options.offload_weights)
    in_flight = 1 if options.schedule == "sequential" else min(count, depth)
    stashed = in_flight * part(p.kept + p.recomputed * (mode == "none")) * (mode != "stage")
    again = part(p.forward) if mode == "stage" else part(p.again) * (mode != "none")
    if held + stashed > room and not is_given(mode):  # the slowest stage recomputes everything
        stashed, again = 0.0, part(p.forward)
    each, once = part(p.forward + p.backward) + again, part(p.summing)
    if options.working_copies:
        once += part(p.gathering + 2 * p.reducing)
    else:
        each += part(2 * p.gathering + p.reducing + 2 * p.sums / rates.target.exchange_bandwidth)
    if rates.crosses_hosts(0, 1) and depth > 1:
        sent = rates.transfer_seconds(float(np.median(p.cotangents)), 0, 1)
        each += min(4, depth) * sent * (2 if options.schedule in _FOLDED else 1)
    if options.schedule in _FOLDED:  # most layers then run on another IPU than the one storing them
        once += rates.transfer_seconds(2 * (depth - 1) * part(p.stacked), 0, depth - 1)
    idle = count if options.schedule == "sequential" else _BUBBLES.get(options.schedule, 1 / 4)  # type: ignore[arg-type]
    return each * (count + idle * (depth - 1)) + once, (held + stashed) / room


def _is_slower_kin(guess: Guess, planned: Guess) -> bool:
    """Returns whether `guess` differs from `planned` only in saving memory, and is no faster."""
    is_alike = guess.shape == planned.shape and guess.options.schedule == planned.options.schedule
    return is_alike and guess.seconds >= planned.seconds


def _promise(guess: Guess) -> tuple[bool, float]:
    """Ranks what to plan first. Two stages on each IPU plan slowly, so they are penalized."""
    is_folded = guess.options.schedule in _FOLDED
    return guess.share > 1, guess.seconds * (WORTH_A_V if is_folded else 1)


def _beats(planned: Guess, other: Guess) -> bool:
    """Returns whether, on the same devices, `other` seems neither faster nor smaller."""
    is_no_better = other.seconds > 0.995 * planned.seconds and other.share > 0.97 * planned.share
    return planned.shape == other.shape and is_no_better


def _layouts(options: Options, partitioner: Partitioner) -> Iterator[Options]:
    """Yields every layout of one shape that agrees with what the user has set, plainest first."""
    trains, depth = partitioner.main.loop.objective is not None, options.auto_partition or 1
    schedules: list[Any] = ["1f1b"]
    if trains and depth > 1:
        is_deep = 2 * depth <= partitioner.main.splits_layer.count(False) - 1  # in whole layers
        schedules += ["zero_bubble", *_FOLDED * is_deep, "sequential"]
    modes: list[Any] = [DEFAULT_RECOMPUTE, "none", "stage"][: 3 if trains else 1]
    may_shard = partitioner.state > 0 and options.replicas > 1
    may_shard &= not options.offload_optimizer_state
    has_copies = may_copy(options) and partitioner.profile.copies[0, -1] > 0
    for schedule, recompute, shards, copies in itertools.product(
        [options.schedule] if is_given(options.schedule) else schedules,
        [options.recompute] if is_given(options.recompute) else modes,
        dict.fromkeys([options.shard_optimizer_state, options.shard_optimizer_state or may_shard]),
        # With None, the planner would make several large plans to see which stages have room.
        [True, False] if has_copies else [options.working_copies],
    ):
        changes = {"shard_optimizer_state": shards, "working_copies": copies}
        yield replace(options, schedule=schedule, recompute=recompute, **changes)  # type: ignore[arg-type]
