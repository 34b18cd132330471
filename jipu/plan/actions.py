"""Groups a differentiated loop's ops into actions, and finds what each costs, keeps and sends.

An action is the forward ("F"), backward ("B") or weight-gradient ("W") pass of one stage. The
scheduler needs their costs, and the plan needs a draft of each task.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from jax.extend.core import Var

from jipu.ir.cost import size_bytes
from jipu.ir.ops import Op, Stage, free_variables, needed, variables
from jipu.machines.rates import Message, Rates
from jipu.passes.differentiate.passes import Passes
from jipu.plan.drafts import Draft, recomputation
from jipu.plan.fission import split_scan
from jipu.plan.types import Stash
from jipu.schedule.actions import Action, Lane, Schedule
from jipu.schedule.simulate import Costs, simulate

# Blocks of ops for each lane.
Actions: TypeAlias = Mapping[Lane, Sequence[Sequence[Op]]]

_TASK_KINDS = {"F": "forward", "B": "backward", "W": "weight_gradient"}


def split_actions(passes: Passes, on_mesh: bool, splits_backward: bool) -> Actions:
    """Returns the ops of each action that has any.

    With `splits_backward`, "B" holds only what other stages wait for, and "W" holds the rest.
    """
    backward = [[op for block in stage.backward for op in block] for stage in passes.stages]
    awaited = {var for ops in backward for var in free_variables(ops)}
    actions: dict[Lane, Sequence[Sequence[Op]]] = {}
    for position, stage in enumerate(passes.stages):
        actions["F", position] = [stage.forward]
        actions["B", position] = stage.backward
        if splits_backward:
            read = awaited.union(
                *(variables(op.inputs) for op in needed(backward[position], awaited))
            )
            blocks = [
                [new for op in b for new in split_scan(op, read, on_mesh)] for b in stage.backward
            ]
            urgent = set(needed([op for block in blocks for op in block], awaited))
            actions["B", position] = [[op for op in b if op in urgent] for b in blocks]
            actions["W", position] = [[op for op in b if op not in urgent] for b in blocks]
    return {action: blocks for action, blocks in actions.items() if any(blocks)}


def flows(actions: Actions) -> dict[tuple[str, int, int], int]:
    """Returns the bytes that stages send for each micro-batch, keyed by (kind, from, to)."""
    producer = {
        var: at for (_, at), ops in _flat(actions).items() for op in ops for var in op.outputs
    }
    sent: Counter[tuple[str, int, int]] = Counter()
    seen = set()
    for (kind, position), ops in _flat(actions).items():
        for var in free_variables(ops):
            if producer.get(var, position) != position and (var, position) not in seen:
                seen.add((var, position))
                sent[kind, producer[var], position] += size_bytes(var.aval)
    return dict(sent)


def model_costs(actions: Actions, stages: Sequence[Stage], rates: Rates) -> Costs:
    lanes, shards = _flat(actions), rates.wiring.shards
    kept = {var for ops in lanes.values() for var in free_variables(ops)}
    messages = (
        Message(size / shards, ("F" if a < b else "B", a), awaiting((kind, b)), *ipus)
        for (kind, a, b), size in flows(actions).items()
        for ipus in [(stages[a].ipu, stages[b].ipu)]
    )
    durations = {lane: rates.ops_seconds(ops, kept) for lane, ops in lanes.items()}
    return Costs(*rates.with_messages(durations, messages))


def awaiting(lane: Lane) -> Lane:
    """Returns the lane that waits for data sent to `lane`. A "W" waits only for its own "B"."""
    return ("B", lane[1]) if lane[0] == "W" else lane


def waiting_values(
    lanes: Mapping[Lane, Sequence[Op]], last_stage: int, turns_at_once: bool = True
) -> dict[tuple[Var, int], tuple[Op, str, str]]:
    """Finds the values that a stage keeps for a later action.

    Maps (value, stage position) to the producer, the kind of action that holds the producer, and
    the kind of action that the value is kept for.
    """
    made_by = {v: (op, kind) for (kind, _), ops in lanes.items() for op in ops for v in op.outputs}
    waiting = {}
    for position in range(last_stage + 1):
        # Where the last stage's "B" follows its "F" at once, only "W" waits for anything.
        for until in "W" if position == last_stage and turns_at_once else "BW":
            for var in free_variables(lanes.get((until, position), ())):
                if var in made_by and made_by[var][1] != until:
                    waiting[var, position] = *made_by[var], until
    return waiting


def find_stashes(
    actions: Actions, stages: Sequence[Stage], schedule: Schedule, costs: Costs
) -> list[Stash]:
    """Returns the values that wait for a later action, with how many of each wait at once."""

    @functools.cache
    def depth_of(position: int, since: str, until: str) -> int:
        if since == "F" or (since, position) in actions or position == len(stages) - 1:
            return schedule.depth(position, since, until)
        # An action with no work may stand anywhere, so a cotangent waits from when it is sent.
        spans, numbers = simulate(schedule, costs).spans, range(schedule.chain.micro_batches)
        events = [(spans[Action(since, position + 1, m)][1], 1) for m in numbers]
        events += [(spans[Action(until, position, m)][1], -1) for m in numbers]
        return max(itertools.accumulate(change for _, change in sorted(events)))

    waiting = waiting_values(_flat(actions), len(stages) - 1, schedule.turns_at_once)
    return [
        Stash(stages[position], var.aval, producer.origin, depth_of(position, since, until))
        for (var, position), (producer, since, until) in waiting.items()
    ]


def by_lane(drafts: Sequence[Draft]) -> dict[Lane, list[Op]]:
    lanes: dict[Lane, list[Op]] = defaultdict(list)
    for draft in drafts:
        if draft.lane is not None:
            lanes[draft.lane] += draft.ops
    return lanes


def action_drafts(
    actions: Actions, stages: Sequence[Stage], turns_at_once: bool = True
) -> list[Draft]:
    """Returns a draft for each action, split wherever XLA could undo a recomputation.

    Within one program XLA merges a recomputation with the forward pass, and is free to recompute
    every segment at once.
    """
    drafts = []
    for (kind, position), blocks in actions.items():
        runs: list[list[Op]] = [[]]
        for block in blocks:
            if recomputation(block) == "contractions":
                runs.append([])
            runs[-1] += block
        stage, lane = stages[position], (kind, position)
        drafts += [Draft(stage, _TASK_KINDS[kind], tuple(run), lane) for run in runs if run]

    last = len(stages) - 1
    forward = next((d for d in drafts if d.lane == ("F", last)), None)
    backward = next((d for d in drafts if d.lane == ("B", last)), None)
    if turns_at_once and forward and backward and not any(map(recomputation, actions["B", last])):
        fused = Draft(forward.stage, "forward_backward", forward.ops + backward.ops, ("B", last))
        drafts = [fused if d is backward else d for d in drafts if d is not forward]
    return drafts


def _flat(actions: Actions) -> dict[Lane, list[Op]]:
    return {action: [op for block in blocks for op in block] for action, blocks in actions.items()}
