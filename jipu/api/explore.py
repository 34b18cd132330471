"""`jit(...).explore`: from a traced step to the reports of its layouts."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import jax

from jipu import targets
from jipu.analyse.describe import describe
from jipu.errors import check_count
from jipu.mesh.grid import tracing_on
from jipu.options import MOST_IPUS, MOST_REPLICAS, Options
from jipu.planner.layouts import Search
from jipu.planner.trials import Bench
from jipu.report.exploration import Exploration
from jipu.report.layouts import Unranked, share_of
from jipu.report.report import Report
from jipu.trace.step import Step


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
    fitting = sorted((report for report in reports if report.fits), key=lambda r: r.seconds)
    # An estimate leaves out the update and the like, so all are scaled as the best one had to be.
    best = min(search.planned, key=lambda each: each.trial.rank)
    scale = best.trial.seconds / best.guess.seconds if best.guess.seconds else 1.0
    others = [
        *(
            Unranked(r.options or options, r.seconds, share_of(r), True)
            for r in reports
            if not r.fits
        ),
        *(Unranked(g.options, scale * g.seconds, g.share, False) for g in search.left),
    ]
    closest = fitting[0] if fitting else min(reports, key=share_of)
    return Exploration(tuple(fitting), tuple(others), closest)
