"""Adjusts the stages of split ops in a micro-batch loop, so that data still flows forward."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from jax.extend.core import Var

from jipu.ir.ops import FIRST_STAGE, Loop, Op, Stage, dependents, latest_stage, variables


def in_stage_order(loop: Loop, placed: Collection[Op], partials: Collection[Op]) -> Loop:
    """Returns `loop` with no data flowing back to an earlier stage because of the `placed` ops.

    Those ops start with the stage of their piece. One that reads only weights loses its stage, and
    so goes with its readers, unless it is among the `partials` of a reduction.
    """
    if not placed:
        return loop
    batch = dependents(loop.ops, loop.sliced)
    varying = batch | dependents(loop.ops, loop.carries)
    start = next((op.stage for op in loop.ops if op.stage and op.stage.id == 0), FIRST_STAGE)
    latest: dict[Var, Stage] = {}
    stages: dict[Op, Stage | None] = {}
    before_first_mark = True
    for op in loop.ops:
        read, stage = variables(op.inputs), op.stage
        after = latest_stage(read, latest)
        if stage and op in placed:
            floats = after is None and varying.isdisjoint(read) and op not in partials
            stage = None if floats or op.transposed else max(stage, after or stage)
        elif stage:
            before_first_mark = False
        elif before_first_mark and after is None and not batch.isdisjoint(read):
            stage = start
        stages[op] = stage
        if own := stage or after:
            latest.update(dict.fromkeys(op.outputs, own))

    earliest: dict[Var, Stage] = {}
    for op in reversed(loop.ops):
        until = min((earliest[var] for var in op.outputs if var in earliest), default=None)
        if (stage := stages[op]) and until and op in placed:
            stages[op] = min(stage, until)
        if (own := stages[op] or until) and not op.transposed:
            earliest.update((v, min(own, earliest.get(v, own))) for v in variables(op.inputs))
    ops = (op if stage is op.stage else replace(op, stage=stage) for op, stage in stages.items())
    return replace(loop, ops=tuple(ops))
