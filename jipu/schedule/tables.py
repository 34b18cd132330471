"""Builds the schedule that `Options.schedule` asks for, from a name or the user's own table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jipu.errors import Error, refusal
from jipu.schedule.actions import Action, Chain, Schedule
from jipu.schedule.auto import CostsFor, Scheduler
from jipu.schedule.presets import one_f_one_b, presets_for
from jipu.schedule.simulate import find_fault, run_rows
from jipu.schedule.v_shapes import V_PRESETS, v_shape

_FIXES = {
    "lacks": "Each pass of a stage takes every micro-batch of a replica.",
    "has an extra": "Each pass of a stage takes every micro-batch of a replica just once.",
    "has too early": "Each pass of a stage takes the micro-batches in order, from 0.",
}
_WAITS_NAMED = 8


def schedule_for(
    wanted: str | Sequence[Sequence[Any]],
    chain: Chain,
    ids: Sequence[int],
    costs: CostsFor,
    scheduler: Scheduler,
    source: str,
) -> Schedule:
    """Returns the `wanted` schedule for `chain`.

    `ids` are the user's numbers for the stages, and `source` is the loop's line, for errors.
    """
    if not isinstance(wanted, str):
        return _from_table(wanted, chain, ids, costs, source)
    if wanted == "auto":
        return scheduler(chain, costs)
    if wanted == "interleaved":
        return replace(one_f_one_b(chain), name=wanted)
    if (preset := presets_for(chain).get(wanted)) is None:
        raise refusal(
            f"The schedule {wanted!r} needs two stages on each IPU, placed 0, 1, .., n-1, n-1, .., "
            f"0, but this loop's are on IPU {', '.join(map(str, chain.ipus))}.",
            "Mark them so, as in jipu.stages(range(4), ipus=[0, 1, 1, 0]), or leave the model "
            "unmarked and give auto_partition.",
            source,
        )
    return preset(chain)


def stages_asked_for(wanted: str | Sequence[Sequence[Any]], ipus: int) -> dict[int, int]:
    """Returns the IPU of each stage id, if the schedule itself says where the stages are."""
    if wanted == "interleaved":
        return {stage: stage % ipus for stage in range(2 * ipus)}
    if isinstance(wanted, str):
        return dict(enumerate(v_shape(ipus))) if wanted in V_PRESETS else {}
    return {stage: ipu for ipu, row in enumerate(wanted) for _, stage, _ in row}


def _from_table(
    table: Sequence[Sequence[Any]], chain: Chain, ids: Sequence[int], costs: CostsFor, source: str
) -> Schedule:
    """Checks and completes a user's table, which may omit lanes with no work, as a report does."""

    def refuse(problem: str, fix: str) -> Error:
        return refusal(f"The schedule's table {problem}.", fix, source)

    def named(action: Action) -> Action:
        return action._replace(stage=ids[action.stage])

    positions = {number: position for position, number in enumerate(ids)}
    for ipu, row in enumerate(table):
        for action in map(Action._make, row):
            if action.stage not in positions:
                stages = ", ".join(map(str, ids))
                raise refuse(f"has {action} on IPU {ipu}", f"The loop's stages are {stages}.")
            if (home := chain.ipus[positions[action.stage]]) != ipu:
                fix = f"Stage {action.stage} is on IPU {home}: move it to that row."
                raise refuse(f"has {action} on IPU {ipu}", fix)
            if action.kind != "F" and not chain.training:
                raise refuse(f"has {action} on IPU {ipu}", "This loop has only forward passes.")
    rows: dict[int, tuple[Action, ...]] = dict.fromkeys(chain.ipus, ())
    for ipu, row in enumerate(table):
        rows[ipu] = tuple(Action(kind, positions[stage], number) for kind, stage, number in row)
    given = {action[:2] for row in rows.values() for action in row}
    schedule = Schedule("table", chain, rows, any(kind == "W" for kind, _ in given))
    own = costs(schedule.splits_backward)
    lanes = [lane for lane in schedule.lanes if lane in given or lane in own.durations]
    if fault := find_fault(schedule, lanes):
        raise refuse(f"{fault[0]} {named(fault[1])} on IPU {fault[2]}", _FIXES[fault[0]])

    numbers = range(chain.micro_batches)
    idle = {
        lane: [Action(*lane, m) for m in numbers] for lane in schedule.lanes if lane not in lanes
    }
    spans: dict[Action, tuple[float, float]] = {}
    stuck = run_rows(schedule, own, {**rows, **idle}, spans=spans)[1]
    if waits := [(ipu, action) for ipu, action in stuck.items() if ipu in rows]:
        words = (
            f"IPU {ipu} waits at {named(at)} for {named(schedule.prerequisite(at) or at)}"
            for ipu, at in waits[:_WAITS_NAMED]
        )
        raise refuse(
            f"deadlocks: {', '.join(words)}",
            "A micro-batch goes forward through the stages and then back, and W follows its B.",
        )
    if schedule.turns_at_once and chain.training:  # no idle action may come between the two
        spans |= {Action("B", chain.last, m): spans[Action("F", chain.last, m)] for m in numbers}
    whole: dict[int, list[Action]] = {ipu: [] for ipu in sorted(set(chain.ipus))}
    for action in sorted(spans, key=lambda action: spans[action][0]):
        whole[chain.ipus[action.stage]].append(action)
    return replace(schedule, rows={ipu: tuple(row) for ipu, row in whole.items()})
