"""The ops of each action of a loop, and what those actions cost, keep and send."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from jipu.differentiate.passes import Passes
from jipu.ir.cost import size_bytes, total_bytes, work
from jipu.ir.ops import Op, Stage, free_variables, needed
from jipu.machines.machine import Rates
from jipu.plan.drafts import Draft
from jipu.plan.types import Stash
from jipu.schedule.actions import Schedule
from jipu.schedule.simulate import Costs

# Blocks of ops for each kind of action ("F", "B", "W") and position in the chain.
Actions: TypeAlias = Mapping[tuple[str, int], Sequence[Sequence[Op]]]

_TASK_KINDS = {"F": "forward", "B": "backward", "W": "weight_gradient"}
# Recomputing less than this saves too little memory to be worth a call of its own.
_WORTH_FREEING = 1 << 20


def split_actions(passes: Passes, splits_backward: bool) -> Actions:
    """With `splits_backward`, "B" is only what other stages wait for, and "W" the rest."""
    backward = [[op for block in stage.backward for op in block] for stage in passes.stages]
    awaited = {var for ops in backward for var in free_variables(ops)}
    actions: dict[tuple[str, int], Sequence[Sequence[Op]]] = {}
    for position, stage in enumerate(passes.stages):
        actions["F", position] = [stage.forward]
        actions["B", position] = stage.backward
        if splits_backward:
            urgent = set(needed(backward[position], awaited))
            actions["B", position] = [[op for op in b if op in urgent] for b in stage.backward]
            actions["W", position] = [[op for op in b if op not in urgent] for b in stage.backward]
    return {action: blocks for action, blocks in actions.items() if any(blocks)}


def flows(actions: Actions) -> dict[tuple[str, int, int], int]:
    """The bytes that one stage sends another for each micro-batch: (kind, from, to)."""
    maker = {var: at for (_, at), ops in _flat(actions).items() for op in ops for var in op.outputs}
    sent: Counter[tuple[str, int, int]] = Counter()
    seen = set()
    for (kind, position), ops in _flat(actions).items():
        for var in free_variables(ops):
            if maker.get(var, position) != position and (var, position) not in seen:
                seen.add((var, position))
                sent[kind, maker[var], position] += size_bytes(var.aval)
    return dict(sent)


def model_costs(actions: Actions, stages: Sequence[Stage], rates: Rates) -> Costs:
    delays: dict[tuple[str, int], float] = defaultdict(float)
    for (kind, source, position), size in flows(actions).items():
        if stages[source].ipu != stages[position].ipu:
            delays[kind, position] += rates.transfer_seconds(size)
    durations = {action: rates.ops_seconds(ops) for action, ops in _flat(actions).items()}
    return Costs(durations, dict(delays))


def find_stashes(actions: Actions, stages: Sequence[Stage], schedule: Schedule) -> list[Stash]:
    flat = _flat(actions)
    makers = {var: (action, op) for action, ops in flat.items() for op in ops for var in op.outputs}
    stashes = []
    depth_of = functools.cache(schedule.depth)
    for position, stage in enumerate(stages):
        # The last stage's "B" is one task with its "F", so there only "W" waits for anything.
        kinds = "W" if position == len(stages) - 1 else "BW"
        last_reader = {v: k for k in kinds for v in free_variables(flat.get((k, position), ()))}
        for var, until in last_reader.items():
            if var in makers and (since := makers[var][0][0]) != until:
                depth = depth_of(position, since, until)
                stashes.append(Stash(stage, var.aval, makers[var][1].origin, depth))
    return stashes


def action_drafts(actions: Actions, stages: Sequence[Stage]) -> list[Draft]:
    """A task for each action, cut wherever XLA would otherwise undo the recomputation.

    Within one program XLA merges a recomputation with the forward pass, and is free to recompute
    every segment at once.
    """
    drafts = []
    for (kind, position), blocks in actions.items():
        runs: list[list[Op]] = [[]]
        for block in blocks:
            if _recomputes(block) and any(work(op for op in block if op.phase == "recompute")[:2]):
                runs.append([])
            runs[-1] += block
        stage, action = stages[position], (kind, position)
        drafts += [Draft(stage, _TASK_KINDS[kind], tuple(run), action) for run in runs if run]

    last = len(stages) - 1
    forward = next((d for d in drafts if d.action == ("F", last)), None)
    backward = next((d for d in drafts if d.action == ("B", last)), None)
    if forward and backward and not any(map(_recomputes, actions["B", last])):
        fused = Draft(forward.stage, "forward_backward", forward.ops + backward.ops, ("B", last))
        drafts = [fused if d is backward else d for d in drafts if d is not forward]
    return drafts


def _recomputes(ops: Sequence[Op]) -> bool:
    again = (var for op in ops if op.phase == "recompute" for var in op.outputs)
    return total_bytes(again) >= _WORTH_FREEING


def _flat(actions: Actions) -> dict[tuple[str, int], list[Op]]:
    return {action: [op for block in blocks for op in block] for action, blocks in actions.items()}
