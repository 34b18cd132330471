"""`jit(...).explore`: from a traced step to the reports of its layouts."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import jax

from jipu import targets
from jipu.cost.describe import describe
from jipu.errors import check_count
from jipu.frontend.step import Step
from jipu.mesh.grid import tracing_on
from jipu.options import MOST_IPUS, MOST_REPLICAS, Options, is_given
from jipu.planner.layouts import Search
from jipu.planner.trials import Bench
from jipu.report.exploration import Exploration
from jipu.report.layouts import Unranked, share_of
from jipu.report.report import Report
from jipu.report.text import fullest


def explore(
    name: str,
    step: Step,
    options: Options,
    donated: Collection[int],
    result_ipus: Mapping[int, tuple[int, ...]],
    ipus: Any,
) -> Exploration:
    if ipus is None:
        ipus = options.mesh.size if options.mesh else jax.device_count()
    check_count("ipus", ipus, minimum=1, maximum=MOST_IPUS * MOST_REPLICAS)
    options = replace(options, target=options.target or targets.local())
    with step.settings.applied(), tracing_on(options.mesh):
        search = Search(step, options, Bench(donated, result_ipus), int(ipus))
    reports: list[Report] = []
    with step.settings.applied(), tracing_on(None):
        for guess, trial, chosen in search.planned:
            report = describe(
                trial.plan, trial.options, donated, name, jax.device_count(), trial.timed
            )
            reports.append(replace(report, chosen=chosen, options=guess.options))
    # Options that make no difference to this model give the same layout again.
    distinct: dict[Any, Report] = {}
    for report in sorted((report for report in reports if report.fits), key=_rank):
        layout = report.replicas, report.schedule.name, report.seconds, fullest(report).total
        distinct.setdefault(layout, report)
    fitting = list(distinct.values())
    closest = fitting[0] if fitting else min(reports, key=share_of)
    # An estimate leaves out the update and the like, so all are scaled as the best one had to be.
    guessed = next(each.guess for each in search.planned if each.guess.options is closest.options)
    scale = closest.seconds / guessed.seconds if guessed.seconds else 1.0
    others = [
        *(
            Unranked(r.options or options, r.seconds, share_of(r), True)
            for r in reports
            if not r.fits
        ),
        *(Unranked(g.options, scale * g.seconds, g.share, False) for g in search.left),
    ]
    return Exploration(tuple(fitting), tuple(others), closest)


def _rank(report: Report) -> tuple[Any, ...]:
    """Of layouts that take equally long, the one that idles least, is smallest and is plainest."""
    options = report.options or Options()
    costs = report.seconds, report.schedule.modelled_seconds, fullest(report).total
    return *costs, options.shard_optimizer_state, is_given(options.recompute)
