"""Encodes and decodes a pipeline's stages, schedule and modelled costs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jipu.archive.arrays import pick, whole_number
from jipu.errors import Error
from jipu.ir.ops import Stage
from jipu.plan.types import Pipeline
from jipu.schedule.actions import Action, Chain, Lane, Schedule
from jipu.schedule.simulate import Costs


def encode_stage(stage: Stage) -> dict[str, Any]:
    entry = {"id": int(stage.id), "ipu": int(stage.ipu), "name": stage.name}
    return entry | {"group": list(map(int, stage.group))}


def decode_stage(entry: Mapping[str, Any], ipus: int) -> Stage:
    ipu, *group = (pick(range(ipus), each) for each in (entry["ipu"], *entry.get("group", ())))
    return Stage(whole_number(entry["id"]), ipu, str(entry["name"]), group=tuple(group))


def encode_pipeline(pipeline: Pipeline) -> dict[str, Any]:
    """Returns a pipeline as JSON data.

    A lane takes its micro-batches in order, so each IPU's row lists only lanes, which compresses
    well.
    """
    schedule, costs = pipeline.schedule, pipeline.costs
    numbers = {lane: number for number, lane in enumerate(schedule.lanes)}
    return {
        "stages": list(map(encode_stage, pipeline.stages)),
        "name": schedule.name,
        "kinds": schedule.kinds,
        "overlaps": schedule.overlaps,
        "rows": [[ipu, [numbers[a[:2]] for a in row]] for ipu, row in schedule.rows.items()],
        "durations": [[*lane, seconds] for lane, seconds in costs.durations.items()],
        "delays": [[*lane, seconds] for lane, seconds in costs.delays.items()],
    }


def decode_pipeline(entry: Mapping[str, Any], iterations: int, ipus: int) -> Pipeline:
    stages = tuple(decode_stage(stage, ipus) for stage in entry["stages"])
    chain = Chain(tuple(stage.ipu for stage in stages), iterations, "B" in entry["kinds"])
    rows: dict[int, tuple[Action, ...]] = {}
    schedule = Schedule(str(entry["name"]), chain, rows, "W" in entry["kinds"], entry["overlaps"])
    lanes = schedule.lanes
    rows.update((ipu, tuple(_actions(lanes, row))) for ipu, row in entry["rows"])
    if not 0 < sum(map(len, rows.values())) == iterations * len(lanes):
        raise ValueError("a schedule does not fit its loop")
    durations, delays = (
        {(kind, stage): float(seconds) for kind, stage, seconds in entry[key]}
        for key in ("durations", "delays")
    )
    if not all(0 <= seconds < math.inf for seconds in (*durations.values(), *delays.values())):
        raise ValueError("a modelled time is out of range")
    pipeline = Pipeline(stages, schedule, Costs(durations, delays))
    try:
        _ = pipeline.timeline
    except Error as error:
        raise ValueError(str(error)) from None
    return pipeline


def _actions(lanes: Sequence[Lane], row: Sequence[int]) -> Iterator[Action]:
    counts: dict[int, Iterator[int]] = defaultdict(itertools.count)
    for number in row:
        kind, stage = pick(lanes, number)
        yield Action(kind, stage, next(counts[number]))
