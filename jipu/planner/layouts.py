"""The search behind `explore`: estimates rule layouts out, and the best of the rest are planned."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jipu.errors import Error, refusal
from jipu.frontend.step import Step
from jipu.options import DEFAULT_RECOMPUTE, MOST_IPUS, STAGE_AXIS, V_SCHEDULES, Options, is_given
from jipu.planner.cuts import Partitioner
from jipu.planner.planner import decide_cuts
from jipu.planner.trials import Bench, Trial
from jipu.report.choices import ChoiceRecord
from jipu.run.compile import Bar

# A layout is not planned if its estimate is this many times the limit, or the fastest that fits.
_TOO_LARGE, _TOO_SLOW = 1.15, 2.0
# One whose estimate is within this factor of the winner's may yet beat it.
_CLOSE = 1.03
# Plans are made while their sizes stay within this in all, or twice this for layouts that may win.
# That is for 8 devices, and more get more. It is a count and not a time, so that the answer does
# not depend on the machine.
_EFFORT = 20_000
_FEW = 3  # with fewer layouts that fit, the search goes on as for a winner
_SIZE_OF_A_STAGE = 150  # what each stage of a plan costs, however few its ops
_SECONDS_BEFORE_BAR = 1


class Guess(NamedTuple):
    """A layout, and what the estimates say of it."""

    options: Options
    seconds: float
    share: float  # of the memory limit, on the fullest IPU


class Outcome(NamedTuple):
    guess: Guess
    trial: Trial
    chosen: ChoiceRecord | None


class Search:
    """`planned` has the layouts that were planned in full, and `left` the others."""

    def __init__(self, step: Step, options: Options, bench: Bench, devices: int) -> None:
        self._step, self._bench = step, bench
        self._partitioner = Partitioner(step, options, bench)
        self.planned: list[Outcome] = []
        self._effort, self._budget = 0, _EFFORT * math.cbrt(max(1, devices / 8))
        layouts = list(_layouts(options, devices, self._partitioner))
        bar = Bar(
            desc="estimating",
            total=len(layouts),
            delay=_SECONDS_BEFORE_BAR,
            leave=False,
            disable=None,
        )
        with bar:
            self.left = self._guesses(layouts, bar)
            bar.set_description("planning", refresh=False)
            bar.total, bar.n = 100, 0
            while guess := self._next():
                self._plan(guess)
                bar.update(min(99, int(50 * self._effort / self._budget)) - bar.n)

    def _guesses(self, layouts: Sequence[Options], bar: Bar) -> list[Guess]:
        guesses, refusals = [], []
        for options in layouts:
            try:
                found = self._partitioner.under(options).guess(options.auto_partition or 1)
                guesses.append(Guess(options, found.seconds, found.share))
            except Error as error:  # the marks, the model's depth or the target rule it out
                refusals.append(error)
            bar.update()
        if not guesses:
            raise refusals[0]
        return guesses

    def _plan(self, guess: Guess) -> None:
        options, bench, before = guess.options, self._bench, len(self._bench.sizes)
        self.left.remove(guess)
        try:
            decision = decide_cuts(self._partitioner.under(options), self._step, options, bench)
            assert decision.trial is not None
            self.planned.append(Outcome(guess, decision.trial, decision.chosen))
        except Error:  # as with replicas of a step that carries state
            if not (self.planned or self.left):
                raise
        fixed = _SIZE_OF_A_STAGE * (1 + (options.auto_partition or 1))
        self._effort += sum(size + fixed for size in bench.sizes[before:])

    def _next(self) -> Guess | None:
        """Whatever may be fastest; and after those, what differs most from the layouts so far."""
        hopeful = [guess for guess in self.left if guess.share <= _TOO_LARGE]
        fitting = [each.guess for each in self.planned if each.trial.fits]
        if not self.planned and not hopeful:  # to show how close it comes
            return min(self.left, key=lambda guess: guess.share, default=None)
        if not fitting and self._effort < 2 * self._budget:
            return min(hopeful, key=_promise, default=None)
        if not fitting:  # a last try, with the likeliest
            tried = min((each.guess.share for each in self.planned), default=math.inf)
            safer = (guess for guess in hopeful if guess.share < tried)
            return min(safer, key=lambda guess: guess.share, default=None)
        winner = min(self.planned, key=lambda each: each.trial.rank).guess
        hopeful = [guess for guess in hopeful if guess.seconds <= _TOO_SLOW * winner.seconds]
        rivals = [
            guess
            for guess in hopeful
            if guess.seconds <= _CLOSE * winner.seconds
            and not any(_is_slower_kin(guess, other) for other in fitting)
        ]
        if rivals and self._effort < 2 * self._budget:
            return min(rivals, key=_promise)
        depths = Counter(each.guess.options.auto_partition for each in self.planned)

        def novelty(guess: Guess) -> tuple[Any, ...]:
            is_beaten = guess.share > 1 or any(_beats(other, guess) for other in fitting)
            return is_beaten, depths[guess.options.auto_partition], guess.seconds

        goes_on = self._effort < self._budget * (2 if len(fitting) < _FEW else 1)
        return min(hopeful, key=novelty, default=None) if goes_on else None


def _is_slower_kin(guess: Guess, planned: Guess) -> bool:
    """Whether it differs from `planned` only in saving memory, which gains no time."""
    shapes = {(each.options.auto_partition, each.options.schedule) for each in (guess, planned)}
    return len(shapes) == 1 and guess.seconds >= planned.seconds


def _promise(guess: Guess) -> tuple[bool, float]:
    return guess.share > 1, guess.seconds


def _beats(planned: Guess, other: Guess) -> bool:
    """Whether, on as many IPUs, `other` seems neither faster nor smaller."""
    is_alike = planned.options.auto_partition == other.options.auto_partition
    return (
        is_alike and other.seconds > 0.995 * planned.seconds and other.share > 0.97 * planned.share
    )


def _layouts(options: Options, devices: int, partitioner: Partitioner) -> Iterator[Options]:
    """Every layout that agrees with what the user has set, the plainest first."""
    loop = partitioner.main.loop
    trains = loop.objective is not None
    for depth, replicas in _shapes(options, devices, loop.micro_batches):
        schedules: list[Any] = ["1f1b"]
        if trains and depth > 1:
            is_deep = 2 * depth <= partitioner.main.splits_layer.count(False) - 1  # in whole layers
            schedules += ["zero_bubble", *V_SCHEDULES[: 2 * is_deep], "sequential"]
        modes: list[Any] = [DEFAULT_RECOMPUTE, "none", "stage"][: 3 if trains else 1]
        may_shard = partitioner.state > 0 and replicas > 1 and not options.offload_optimizer_state
        for schedule, recompute, shards in itertools.product(
            [options.schedule] if is_given(options.schedule) else schedules,
            [options.recompute] if is_given(options.recompute) else modes,
            dict.fromkeys(
                [options.shard_optimizer_state, options.shard_optimizer_state or may_shard]
            ),
        ):
            yield replace(
                options,
                auto_partition=depth,
                replicas=options.replicas if options.mesh else replicas,
                schedule=schedule,
                recompute=recompute,
                shard_optimizer_state=shards,
            )


def _shapes(options: Options, devices: int, micro_batches: int) -> list[tuple[int, int]]:
    """The ways to make replicas of a pipeline out of `devices`: its IPUs, and their count."""
    if (mesh := options.mesh) is not None:
        if devices != mesh.size:
            raise refusal(
                f"ipus is {devices}, but the mesh {dict(mesh.shape)} has {mesh.size} devices.",
                "Leave ipus out. A model is traced for its mesh, so explore each mesh in turn.",
            )
        return [(options.auto_partition or mesh.shape[STAGE_AXIS], options.replicas)]
    shapes = [
        (depth, devices // depth)
        for depth in range(1, min(devices, MOST_IPUS) + 1)
        if devices % depth == 0 and micro_batches % (devices // depth) == 0
        if options.auto_partition in (None, depth)
        if options.replicas == devices // depth or not is_given(options.replicas)
    ]
    if not shapes:
        raise refusal(
            f"No layout of {devices} devices suits {options} and {micro_batches} micro-batches.",
            "The IPUs of a pipeline times its replicas must make that many, and the replicas must "
            "share the micro-batches equally. Leave auto_partition and replicas unset.",
        )
    return shapes
