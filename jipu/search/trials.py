"""Real plans, judged by the report's own models; and "auto" schedules within the memory limit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from jipu.analyse.memory import peaks
from jipu.differentiate.vjp import Differentiator
from jipu.ir.cost import size_bytes
from jipu.options import Options
from jipu.plan.build import build_plan
from jipu.plan.types import Plan, PlannedLoop, Transfer
from jipu.schedule.actions import Chain, Schedule
from jipu.schedule.auto import CostsFor, Scheduler, auto_schedule, depths
from jipu.schedule.presets import PRESETS
from jipu.schedule.simulate import simulate
from jipu.targets import MK2
from jipu.trace.step import Step


@dataclass(frozen=True, eq=False)
class Trial:
    """A marked step and options that leave no cut open, with their plan."""

    step: Step
    options: Options
    plan: Plan
    seconds: float
    shares: tuple[float, ...]  # of a tile, at each IPU's peak; zeros with no target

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
    """What all the trials of one step have in common."""

    donated: Collection[int]
    result_ipus: Mapping[int, int]
    vjp: Differentiator = field(default_factory=Differentiator)

    def plan(self, step: Step, options: Options, scheduler: Scheduler = auto_schedule) -> Plan:
        return build_plan(step, options, self.result_ipus, vjp=self.vjp, scheduler=scheduler)

    def trial(self, step: Step, options: Options, scheduler: Scheduler = auto_schedule) -> Trial:
        plan = self.plan(step, options, scheduler)
        shares = [0.0] * plan.ipus
        if (target := options.target) is not None:
            shares = [
                p.max_tile / target.bytes_per_tile for p in peaks(plan, options, self.donated)
            ]
        return Trial(step, options, plan, step_seconds(plan, options), tuple(shares))


def loops_of(plan: Plan) -> list[PlannedLoop]:
    return [loop for each in plan.plans() for loop in each.loops]


def step_seconds(plan: Plan, options: Options) -> float:
    """The modelled time of the loops, and of sending tied weights out and their gradients back."""
    loops = loops_of(plan)
    sent = (
        each.buffers[instruction.inputs[0]]
        for each in plan.plans()
        for instruction in each.instructions
        if isinstance(instruction, Transfer)
    )
    copied = sum(size_bytes(buffer.aval) for buffer in sent if buffer.role == "weight")
    trips = 2 if any(loop.schedule.chain.training for loop in loops) else 1
    link = (options.target or MK2).link_bandwidth
    return sum(loop.timeline.duration for loop in loops) + trips * copied / link


def best_schedule(bench: Bench, step: Step, options: Options) -> Trial:
    """The fastest schedule that fits, or else the one that comes closest."""
    options = replace(options, schedule="auto")
    limits: dict[int, int] = {}
    preset_seconds: Counter[str] = Counter()

    def within_limits(chain: Chain, costs: CostsFor) -> Schedule:
        for name, preset in PRESETS.items() if options.target and not limits else ():
            schedule = preset(chain)
            preset_seconds[name] += simulate(schedule, costs(schedule.splits_backward)).duration  # type: ignore[assignment]
        return auto_schedule(chain, costs, limits)

    best = latest = bench.trial(step, options, within_limits)
    if best.fits:
        return best
    while not latest.fits and (lower := _lower_limits(latest)):
        limits |= lower
        latest = bench.trial(step, options, within_limits)
        best = min(best, latest, key=lambda trial: trial.rank)
    # Depth is only a guide to memory, so a preset that the limits shut out may fit all the same.
    for name in sorted(PRESETS, key=preset_seconds.__getitem__):
        taken = sum(loop.timeline.duration for loop in loops_of(best.plan))
        if not best.fits or preset_seconds[name] < taken:
            preset_trial = bench.trial(step, replace(options, schedule=name))
            best = min(preset_trial, best, key=lambda trial: trial.rank)
    return best


def _lower_limits(trial: Trial) -> dict[int, int]:
    """For each IPU that is too full, a depth at which its stashes would leave room."""
    target = trial.options.target or MK2
    deepest: Counter[int] = Counter()
    each: Counter[int] = Counter()  # bytes for one micro-batch
    for loop in loops_of(trial.plan):
        for stage, depth in zip(loop.stages, depths(loop.schedule), strict=False):
            deepest[stage.ipu] = max(deepest[stage.ipu], depth)
        for stash in loop.stashes:
            each[stash.stage.ipu] += size_bytes(stash.aval)
    limits = {}
    for ipu, share in enumerate(trial.shares):
        if share > 1 and deepest[ipu] > 1:
            excess = (share - 1) * target.tiles * target.bytes_per_tile
            limits[ipu] = max(1, deepest[ipu] - math.ceil(excess / max(1, each[ipu])))
    return limits
