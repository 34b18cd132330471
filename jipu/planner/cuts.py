"""Searches for the cuts between stages that `auto_partition` asks for.

An unmarked or partly marked step goes in, and a marked step with its plan comes out. Cheap
estimates propose layouts. The most promising are planned in full, and each plan corrects the memory
estimates for the next.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jipu.errors import refusal
from jipu.frontend.step import Step
from jipu.ir.cost import total_bytes
from jipu.ir.ops import Loop, Stage, pipelines
from jipu.machines import modelled_rates, timed_on
from jipu.machines.rates import Rates
from jipu.options import Options
from jipu.passes.partition.checks import HOW_TO_LOOP, check_ipus, check_strict, unify_stages
from jipu.passes.partition.dead_code import eliminate_dead_code
from jipu.passes.partition.roles import argument_roles
from jipu.planner.estimate import Doubt, Estimator, Layout, Observation
from jipu.planner.even import EvenCuts
from jipu.planner.marks import Slots, check_marks, counterparts, find_slots, marked, with_loops
from jipu.planner.profile import Profile, Profiler
from jipu.planner.programs import sharding_of
from jipu.planner.propose import Proposal, balance, balanced, propose
from jipu.planner.segments import find_segments
from jipu.planner.token_loops import Stretch, with_stretches
from jipu.planner.trials import Bench, Trial, best_schedule, plan_size
from jipu.schedule.tables import stages_asked_for

# A cut inside a repeated layer costs compile time and code, so it must give this speed-up.
SPLIT_LAYER_PENALTY = 1.2
# A V schedule doubles the stages to compile, so "auto" picks it only for this speed-up.
WORTH_A_V = 1.03
# Once a plan fits, the search goes on only while all its plans' ops and actions stay below this. It
# is a count and not a time, so that the choice does not depend on the machine.
_EFFORT = 16_000


class _Care(NamedTuple):
    """Sets how hard a search tries."""

    most_plans: int
    plans_to_fit: int  # how many plans to try for one that fits, however large they are
    # The factors by which the estimates may be too high. Those for memory are tried in turn.
    time_doubt: float
    memory_doubts: tuple[Doubt, ...]


_FOR_TILES = _Care(40, 8, 1.08, (Doubt(), Doubt(1.15), Doubt(1.5), Doubt(1.5, seen=1.05)))
# A GPU or TPU is modelled as one pool of memory without code or padding, so estimates are closer.
_FOR_ONE_MEMORY = _Care(3, 4, 0.995, (Doubt(), Doubt(1.15)))


@dataclass(frozen=True, eq=False)
class Partition:
    trial: Trial
    stages: tuple[Stage, ...]
    layout: Layout


class Partitioner:
    """Cuts one step for any number of IPUs. Later searches reuse what was learnt about memory."""

    def __init__(self, step: Step, options: Options, bench: Bench) -> None:
        if options.strict_stages:
            check_strict(step.region)
        region = eliminate_dead_code(replace(step.region, ops=unify_stages(step.region.ops)))
        region = with_stretches(region)
        loops = list(map(find_segments, pipelines(region.ops)))
        if not loops:
            raise refusal(
                "auto_partition and explore cut a micro-batch loop, and this step has none.",
                f"{HOW_TO_LOOP} micro_batches=1 will do.",
            )
        self._step = replace(step, region=region)
        self._bench = bench
        rates = modelled_rates(options)
        self.main = max(loops, key=lambda segments: _weight(segments.loop, rates))
        self._others = {o: counterparts(region, self.main, o) for o in loops if o is not self.main}
        self.sharding = sharding_of(self._step, self.main, options)
        self._profiler = Profiler(self.main, self.sharding, bench.vjp)
        self._profiles: dict[Any, Profile] = {}
        self._even = EvenCuts(self.main)
        self._care = _FOR_TILES if timed_on(options.target).kind == "ipu" else _FOR_ONE_MEMORY
        self.state = _state_for_each_weight(self._step) if options.target else 0.0
        self._take(options)

    def _take(self, options: Options) -> None:
        self._options = replace(options, auto_partition=None, strict_stages=False)
        self._observations: dict[Any, list[Observation]] = defaultdict(list)
        if (axes := tuple(modelled_rates(options).wiring.inner)) not in self._profiles:
            self._profiles[axes] = self._profiler(options)
        self.profile = self._profiles[axes]
        parts = options.replicas if options.shard_optimizer_state else 1
        self.copies = 1 + (0 if options.offload_optimizer_state else self.state / parts)

    def under(self, options: Options) -> Partitioner:
        """Returns a partitioner for other `options`. If mesh sizes differ, it can only `guess`."""
        other = copy.copy(self)
        other._take(options)
        return other

    def guess(self, ipus: int) -> Proposal:
        """Returns a balanced layout and an estimate of its whole step, without building a plan."""
        options = self._options
        if options.schedule == "auto":
            options = replace(options, schedule="zero_bubble")
        slots = self._slots(ipus, options.schedule)
        estimator = self._estimator(slots, options)
        best = self._proposals(estimator, slots, Doubt(), balanced)[0]
        return best._replace(seconds=estimator.whole_step(best.layout, best.seconds))

    def partition(self, ipus: int) -> Partition:
        """Returns the fastest partition that fits, or else the one that comes closest."""
        slots = self._slots(ipus, self._options.schedule)
        if self._options.schedule != "auto":
            return self._search(slots, self._options)
        found: list[Partition] = []
        for preset in ("zero_bubble", "1f1b", "sequential"):  # each needs less memory than the last
            options = replace(self._options, schedule=preset)
            cut = self._search(slots, options)
            if all(cut.layout != other.layout for other in found):
                trial = best_schedule(self._bench, cut.trial.step, cut.trial.options, cut.trial)
                found.append(replace(cut, trial=trial))
            if cut.trial.fits and (preset == "1f1b" or not self._is_cramped(cut, slots)):
                break
        best = min(found, key=self._rank)
        if (folded := self._as_a_v(ipus, best)) is None:
            return best
        gains = WORTH_A_V * self._rank(folded)[1] < self._rank(best)[1]
        return folded if folded.trial.fits and (gains or not best.trial.fits) else best

    def _as_a_v(self, ipus: int, rival: Partition) -> Partition | None:
        """Returns a partition with two stages on each IPU, if that is allowed and may win."""
        if ipus == 1 or self.main.loop.objective is None or 2 * ipus > self.main.count:
            return None
        if any(op.stage for op in self.main.ops) or isinstance(self._options.recompute, Mapping):
            return None  # the user has numbered the stages
        options = replace(self._options, schedule="zero_bubble_v")
        slots = self._slots(ipus, options.schedule)
        hope = self._proposals(self._estimator(slots, options), slots, Doubt(1.15))[0]
        if hope.overflow > 1 or (rival.trial.fits and hope.seconds > self._rank(rival)[1]):
            return None
        cut = self._search(slots, options)
        trial = best_schedule(self._bench, cut.trial.step, cut.trial.options, cut.trial)
        return replace(cut, trial=trial)

    def may_fit(self, ipus: int) -> bool:
        """Returns whether the estimates say that any layout might fit. It builds no plan."""
        slots, options = self._slots(ipus, self._options.schedule), self._options
        leanest = "sequential" if options.schedule == "auto" else options.schedule
        estimator = self._estimator(slots, replace(options, schedule=leanest))

        def too_big(s: int, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
            return np.where(estimator.memory(s, start, stop, Doubt(1.5))[0] > 1, np.inf, 0)

        each = np.arange(self.main.count)
        if too_big(len(slots.stages) - 1, each, each + 1).any():  # the last stage holds the least
            return False
        return balance(slots.starts, too_big) is not None

    def _slots(self, ipus: int, schedule: Any) -> Slots:
        check_marks(self._step.region, ipus)
        slots = find_slots(self.main, ipus, stages_asked_for(schedule, ipus))
        check_ipus(ipus, self._options)
        return slots

    def _is_cramped(self, found: Partition, slots: Slots) -> bool:
        """Returns whether memory has ruled out a layout that would be faster."""
        estimator = self._estimator(
            slots, replace(self._options, schedule=found.trial.options.schedule)
        )
        proposals = self._proposals(estimator, slots, Doubt(math.inf, math.inf))
        own = (p.seconds for p in proposals if p.layout == found.layout)
        return next(own, math.inf) > _FOR_TILES.time_doubt * proposals[0].seconds

    def _search(self, slots: Slots, options: Options) -> Partition:
        estimator, care = self._estimator(slots, options), self._care
        tried: dict[Layout, Partition] = {}
        estimates: dict[Layout, float] = {}

        def promising(best: Partition | None) -> Iterator[Proposal]:
            fits = best is not None and best.trial.fits
            limit = care.time_doubt * estimates[best.layout] if best and fits else math.inf
            for doubt in care.memory_doubts[: None if options.target else 1]:
                proposals = self._proposals(estimator, slots, doubt)
                yield from (p for p in proposals if p.overflow <= 1 and p.seconds <= limit)
                if doubt == Doubt() and limit == math.inf:
                    yield proposals[0]  # though it seems not to fit, it comes closest

        best, effort = None, 0
        while new := next((p for p in promising(best) if p.layout not in tried), None):
            tried[new.layout] = found = self._try(slots, new.layout, options)
            estimates[new.layout] = new.seconds
            restacks = self._even.restacks(slots, new.layout.cuts)
            (estimator.restacking() if restacks else estimator).learn(
                new.layout, found.trial.shares
            )
            best = min(tried.values(), key=self._rank)
            effort += plan_size(found.trial.plan)
            is_spent = effort + effort / len(tried) > _EFFORT or len(tried) >= care.most_plans
            if is_spent and (best.trial.fits or len(tried) >= care.plans_to_fit):
                break
        return min(tried.values(), key=self._rank)

    def _estimator(self, slots: Slots, options: Options) -> Estimator:
        loop = self.main.loop
        count = max(1, loop.length // options.replicas)
        training, observations = loop.objective is not None, self._observations[options.schedule]
        facts = count, training, options, self.copies, observations, loop.origin.source
        return Estimator(self.profile, slots.stages, *facts, bool(options.working_copies))

    def _proposals(
        self, estimator: Estimator, slots: Slots, doubt: Doubt, how: Any = propose
    ) -> list[Proposal]:
        proposals = [p for own in self._even.starts(slots) for p in how(estimator, own, doubt)]
        if self.main.layers and len({stage.ipu for stage in slots.stages}) > 1:
            estimator = estimator.restacking()
        whole = [[k for k in starts if not self.main.splits_layer[k]] for starts in slots.starts]
        proposals += how(estimator, whole, doubt)
        if any(self.main.splits_layer) and (how is propose or not proposals):
            proposals += [
                p._replace(seconds=p.seconds * SPLIT_LAYER_PENALTY)
                for p in how(estimator, slots.starts, doubt)
                if self._splits_layer(p.layout)
            ]
        return sorted(proposals)

    def _splits_layer(self, layout: Layout) -> bool:
        return any(self.main.splits_layer[cut] for cut in layout.cuts)

    def _rank(self, found: Partition) -> tuple[float, float, int]:
        penalty = SPLIT_LAYER_PENALTY if self._splits_layer(found.layout) else 1
        return found.trial.overflow, penalty * found.trial.seconds, sum(found.layout.recomputes)

    def _try(self, slots: Slots, layout: Layout, options: Options) -> Partition:
        stages = segment_stages(slots.stages, layout)
        loops = {self.main.written: marked(self.main, stages)}
        for other, matches in self._others.items():
            loops[other.written] = marked(other, [stages[k] for k in matches])
        step = replace(self._step, region=with_loops(self._step.region, loops))
        pairs = zip(slots.stages, layout.recomputes, strict=True)
        if more := {stage.id: "stage" for stage, recomputes in pairs if recomputes}:
            given = options.recompute if isinstance(options.recompute, Mapping) else {}
            options = replace(options, recompute={**given, **more})
        return Partition(self._bench.trial(step, options), slots.stages, layout)


def segment_stages(stages: Sequence[Stage], layout: Layout) -> list[Stage]:
    spans = zip(stages, layout.cuts, layout.cuts[1:], strict=False)
    return [stage for stage, start, stop in spans for _ in range(start, stop)]


def _weight(loop: Loop, rates: Rates) -> tuple[bool, float]:
    """Ranks loops to choose the one that decides the cuts.

    A training loop wins, since it needs the most memory. After that, the longest loop does.
    """
    repeats = loop.repeats if isinstance(loop, Stretch) else 1
    return loop.objective is not None, repeats * loop.length * rates.ops_seconds(loop.ops)


def _state_for_each_weight(step: Step) -> float:
    """Returns the bytes of optimizer state for each byte of weights."""
    roles, _ = argument_roles(step)
    weights, state = (total_bytes(v for v in roles if roles[v] == r) for r in ("weight", "state"))
    return state / max(1, weights)
