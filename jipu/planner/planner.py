"""Turns a traced step into a plan, deciding whatever the options leave open.

That may be the cuts, the recomputation, the schedule and the working copies. The result is a
`Decision`, which also records the choices for the report.
"""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from jipu.errors import Error
from jipu.frontend.step import Step
from jipu.machines import modelled_rates
from jipu.options import Options
from jipu.plan.build import build_plan
from jipu.plan.types import Plan
from jipu.planner.copies import with_copies_that_fit
from jipu.planner.cuts import Partitioner
from jipu.planner.explain import cut_records, place_for, scan_records, schedule_choice
from jipu.planner.trials import Bench, Trial, best_schedule
from jipu.report.choices import ChoiceRecord
from jipu.report.text import counted


@dataclass(frozen=True, eq=False)
class Decision:
    plan: Plan
    options: Options  # those of the plan: the user's, and what was chosen
    plan_with: Callable[[Options], Plan]  # the same step and cuts, under other options
    chosen: ChoiceRecord | None = None
    # Lines to add to the error if it does not fit. They may take more searches.
    remarks: Callable[[], str] = str
    trial: Trial | None = None  # of `plan`, if the planner chose its cuts


def decide(
    step: Step,
    options: Options,
    donated: Collection[int],
    result_ipus: Mapping[int, tuple[int, ...]],
) -> Decision:
    is_auto = options.schedule == "auto"
    if options.auto_partition is None and not is_auto:
        plan_with = functools.partial(build_plan, step, result_ipus=result_ipus)
        plan, _ = with_copies_that_fit(
            lambda room: plan_with(options, has_room=room), options, donated
        )
        return Decision(plan, options, plan_with)

    bench = Bench(donated, result_ipus)
    if options.auto_partition is not None:
        return decide_cuts(Partitioner(step, options, bench), step, options, bench)
    trial = bench.with_copies(best_schedule(bench, step, options))
    plan_with = functools.partial(build_plan, trial.step, result_ipus=result_ipus)
    return Decision(trial.plan, trial.options, plan_with, schedule_choice(trial, is_auto))


def decide_cuts(partitioner: Partitioner, step: Step, options: Options, bench: Bench) -> Decision:
    """Decides a step under `auto_partition`, with a `partitioner` that has not yet searched."""
    partition = partitioner.partition(options.auto_partition or 1)
    trial = bench.with_copies(partition.trial)
    stages = zip(partition.stages, partition.layout.recomputes, strict=True)
    chosen = replace(
        schedule_choice(trial, options.schedule == "auto"),
        cuts=cut_records(partitioner.main, partition),
        scans=scan_records(partitioner.main, partition),
        place=place_for(partitioner.main, partition),
        recomputed=tuple(stage.id for stage, recomputes in stages if recomputes),
    )
    remarks = functools.partial(_remarks, step, options, bench, partitioner, chosen)
    plan_with = functools.partial(build_plan, trial.step, result_ipus=bench.result_ipus)
    why = str if trial.fits else remarks
    return Decision(trial.plan, trial.options, plan_with, chosen, why, trial)


def _remarks(
    step: Step, options: Options, bench: Bench, partitioner: Partitioner, chosen: ChoiceRecord
) -> str:
    if isinstance(shares := options.available_memory_proportion, tuple):  # one for each IPU
        options = replace(options, available_memory_proportion=min(shares))
        partitioner = Partitioner(step, options, bench)
    enough = _fewest_ipus(partitioner, options)
    unit = modelled_rates(options).unit
    lines = [
        f"The planner found no cuts that fit {counted(options.auto_partition or 0, unit)}. "
        "The closest:",
        textwrap.indent(str(chosen) or "One stage", "  "),
        f"The fewest {unit}s that fit are {enough}: use auto_partition={enough}."
        if enough
        else f"It found no number of {unit}s that would fit.",
    ]
    return "\n" + textwrap.indent("\n".join(lines), "  ")


def _fewest_ipus(partitioner: Partitioner, options: Options) -> int | None:
    for ipus in range(1 + (options.auto_partition or 0), 1 + partitioner.main.count):
        try:
            if partitioner.may_fit(ipus) and partitioner.partition(ipus).trial.fits:
                return ipus
        except Error:  # the target or the marks do not allow this number
            continue
    return None
