"""Makes `Options.place` divide every call of a model into the same stages.

A place is sticky, so the last one of a call would also cover the first layers of the next call.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from jax.extend.core import Var, primitives

from jipu.frontend.numbering import match_end
from jipu.ir.cost import has_contraction
from jipu.ir.ops import FIRST_STAGE, Node, Op, Stage, dependents, needed, variables


def restart_calls(nodes: Sequence[Node], places: Collection[str]) -> tuple[Node, ...]:
    """Moves the ops that lead up to a repeated place back to the stage they had the first time."""
    ops = [node for node in nodes if isinstance(node, Op) and not node.transposed]
    new: dict[Node, Op] = {}
    before: dict[str, Stage] = {}
    previous_stop = 0
    for name, start, stop in _visits(ops, places):
        if name not in before:
            before[name] = (ops[start - 1].stage if start else None) or FIRST_STAGE
        else:
            stages = _leading_stages(ops, range(previous_stop, start), stop, before[name])
            for position, stage in stages.items():
                moved = new[ops[position]] = replace(ops[position], stage=stage)
                ops[position] = moved
        previous_stop = stop
    return tuple(new.get(node, node) for node in nodes)


def _visits(ops: Sequence[Op], places: Collection[str]) -> Iterator[tuple[str, int, int]]:
    """Yields the name, start and stop of each run of ops under one place."""
    current, start = None, 0
    for position, op in enumerate(ops):
        path = tuple(op.origin.scope.split("/"))
        ends = [(end, name) for name in places if (end := match_end(name, path)) is not None]
        name = max(ends)[1] if ends else None
        if name != current:
            if current is not None:
                yield current, start, position
            current, start = name, position
    if current is not None:
        yield current, start, len(ops)


def _leading_stages(ops: Sequence[Op], gap: range, stop: int, first: Stage) -> dict[int, Stage]:
    """Returns new stages for the ops in `gap` that begin another call of the model.

    The first place of that call ends at `stop`.
    """
    stuck = ops[gap.start - 1].stage
    if stuck is None or stuck <= first:
        return {}
    later = [v for op in ops[: gap.start] if op.stage and op.stage > first for v in op.outputs]
    continuing = dependents(ops[gap.start : gap.stop], later)
    free = [
        op
        for op in ops[gap.start : gap.stop]
        if op.stage == stuck and continuing.isdisjoint(variables(op.inputs))
    ]
    read = [var for op in ops[gap.stop : stop] for var in variables(op.inputs)]
    leading = needed(free, read, effects=False)
    layers = [op for op in leading if has_contraction(op) or op.primitive is primitives.gather_p]
    started = dependents(leading, (var for op in layers for var in op.outputs))
    early = {op for op in leading if not started.isdisjoint(op.outputs)}

    # The rest, such as casts of weights, must be no later than what reads them.
    due: dict[Var, Stage] = {}
    for op in ops[gap.stop :]:
        due.update((v, min(op.stage or stuck, due.get(v, stuck))) for v in variables(op.inputs))
    stages, movable = {}, set(free)
    for position in reversed(gap):
        if (op := ops[position]) in movable:
            stage = first if op in early else min([stuck, *(due.get(v, stuck) for v in op.outputs)])
            due.update((v, min(stage, due.get(v, stage))) for v in variables(op.inputs))
            if stage != stuck:
                stages[position] = stage
    return stages
