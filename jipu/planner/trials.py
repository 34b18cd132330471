"""Builds trial plans, and judges them by the report's own models of time and memory.

It also searches for the fastest "auto" schedule within the memory limit.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from jipu.cost.memory import MemoryModel
from jipu.cost.time import TimeModel
from jipu.frontend.step import Step
from jipu.ir.cost import size_bytes
from jipu.machines import timed_on
from jipu.options import Options
from jipu.passes.differentiate.vjp import Differentiator
from jipu.plan.build import build_plan
from jipu.plan.types import Plan
from jipu.planner.copies import may_copy, with_copies_that_fit
from jipu.schedule.actions import Chain, Schedule
from jipu.schedule.auto import CostsFor, Scheduler, auto_schedule, depths
from jipu.schedule.presets import presets_for
from jipu.schedule.simulate import duration_of


@dataclass(frozen=True, eq=False)
class Trial:
    """Holds a fully marked step, its options and its plan, with the modelled time and memory."""

    step: Step
    options: Options
    plan: Plan
    shares: tuple[float, ...]  # each IPU's peak as a fraction of the limit; 0 with no target
    timed: TimeModel

    @property
    def seconds(self) -> float:
        return float(self.timed.seconds)

    @property
    def overflow(self) -> float:
        return max(1.0, *self.shares)

    @property
    def fits(self) -> bool:
        return self.overflow <= 1

    @property
    def rank(self) -> tuple[float, float]:
        return self.overflow, self.seconds


@dataclass(frozen=True, eq=False)
class Bench:
    """Builds the trials of one step, and holds what they have in common."""

    donated: Collection[int]
    result_ipus: Mapping[int, tuple[int, ...]]
    vjp: Differentiator = field(default_factory=Differentiator)
    sizes: list[int] = field(default_factory=list)  # of the plans so far

    def plan(self, step: Step, options: Options, scheduler: Scheduler = auto_schedule) -> Plan:
        plan = build_plan(step, options, self.result_ipus, vjp=self.vjp, scheduler=scheduler)
        self.sizes.append(plan_size(plan))
        return plan

    def trial(self, step: Step, options: Options, scheduler: Scheduler = auto_schedule) -> Trial:
        return self._judged(step, options, self.plan(step, options, scheduler))

    def with_copies(self, trial: Trial) -> Trial:
        """Returns `trial` under the same schedules, with the working copies that fit."""
        step, options = trial.step, trial.options
        if not (trial.fits and may_copy(options)):
            return trial
        schedules = {loop.schedule.chain: loop.schedule for loop in trial.plan.all_loops()}
        build = functools.partial(build_plan, step, options, self.result_ipus, vjp=self.vjp)
        build = functools.partial(build, scheduler=lambda chain, _: schedules[chain])
        plan, memory = with_copies_that_fit(lambda x: build(has_room=x), options, self.donated)
        self.sizes.append(plan_size(plan))
        return self._judged(step, options, plan, memory) if plan.copying_stages else trial

    def _judged(
        self, step: Step, options: Options, plan: Plan, memory: MemoryModel | None = None
    ) -> Trial:
        memory = memory or MemoryModel(plan, options, self.donated)
        limit = options.target.usable_bytes_per_tile if options.target else math.inf
        shares = tuple(memory.peak(ipu).max_tile / limit for ipu in range(plan.ipus))
        return Trial(step, options, plan, shares, TimeModel(plan, options, self.donated, memory))


def plan_size(plan: Plan) -> int:
    """Returns a count of ops and actions, as a proxy for the time that `plan` took to build."""
    return len(plan.ops) + sum(len(loop.timeline.spans) for loop in plan.all_loops())


def best_schedule(bench: Bench, step: Step, options: Options, known: Trial | None = None) -> Trial:
    """Returns the trial of the fastest schedule that fits, or else of the closest to fitting.

    `known` is a trial of the same step under a preset, which tells how much room there is.
    """
    options = replace(options, schedule="auto")
    if options.target is None:
        return bench.trial(step, options)
    limits = _depth_limits(known) if known else {}
    preset_seconds: dict[str, list[float]] = defaultdict(list)  # for each loop that it suits

    def within_limits(chain: Chain, costs: CostsFor) -> Schedule:
        for name, preset in presets_for(chain).items():
            schedule = preset(chain)
            seconds = duration_of(schedule, costs(schedule.splits_backward))
            preset_seconds[name].append(seconds)
        return auto_schedule(chain, costs, limits)

    trials = [known] if known else []
    while True:
        preset_seconds.clear()
        trials.append(latest := bench.trial(step, options, within_limits))
        lower = {ipu: n for ipu, n in _depth_limits(latest).items() if n < limits.get(ipu, n + 1)}
        if latest.fits or not lower:
            break
        limits |= lower
    best = min(reversed(trials), key=lambda trial: trial.rank)
    # Depth is only a guide to memory, so a preset that exceeds the limits may still fit.
    loops = len(preset_seconds["1f1b"])
    totals = {name: sum(own) for name, own in preset_seconds.items() if 0 < len(own) == loops}
    for name in sorted(totals, key=totals.__getitem__):
        taken = sum(loop.timeline.duration for loop in best.plan.all_loops())
        is_new = known is None or name != known.options.schedule
        if is_new and (not best.fits or totals[name] < taken * (1 - 1e-9)):
            preset_trial = bench.trial(step, replace(options, schedule=name))
            best = min(preset_trial, best, key=lambda trial: trial.rank)
    return best


def _depth_limits(trial: Trial) -> dict[int, int]:
    """Returns, for each IPU that stashes anything, the depth at which its stashes just fit."""
    target = timed_on(trial.options.target)
    deepest: Counter[int] = Counter()
    stashes = defaultdict(list)
    for loop in trial.plan.all_loops():
        for stage, depth in zip(loop.stages, depths(loop.schedule), strict=False):
            deepest[stage.ipu] = max(deepest[stage.ipu], depth)
        for stash in loop.stashes:
            stashes[stash.stage.ipu].append((size_bytes(stash.aval), stash.depth))
    limits = {}
    for ipu, depth in deepest.items():
        room = (1 - trial.shares[ipu]) * target.tiles * target.usable_bytes_per_tile
        if room < 0:
            while depth > 1 and room < 0:
                depth -= 1
                room += sum(size for size, copies in stashes[ipu] if copies > depth)
            limits[ipu] = depth
        elif each := sum(size for size, _ in stashes[ipu]):
            limits[ipu] = depth + int(room // each)
    return limits
