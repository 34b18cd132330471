"""Validates a plan that was read from a file, before any use. Faults raise `ValueError`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from jipu.archive.programs import LoadedFunction
from jipu.mesh.grid import Sizes
from jipu.options import REPLICA_AXIS, STAGE_AXIS
from jipu.plan.inspection import check_dataflow
from jipu.plan.types import (
    Buffer,
    Exchange,
    Iterate,
    Plan,
    Run,
    Transfer,
)


def check_plan(plan: Plan) -> None:
    check_dataflow(plan)
    for buffer in set(plan.buffers):
        _check_placement(buffer, plan.inner_axes)
    for slot in (*range(plan.argument_count), *plan.results):
        _require(not plan.buffers[slot].placement.varies, "an argument or a result varies")
    for each in plan.walk():
        inputs, outputs = ([plan.buffers[s] for s in side] for side in (each.inputs, each.outputs))
        match each:
            case Run():
                _check_run(each, inputs, outputs)
            case Transfer() if each.how != "transfer":
                _check_part(each, inputs, outputs)
            case Transfer():
                fits = len(inputs) == 1 and _types(inputs) == _types(outputs)
                _require(fits, "a transfer changes a type")
                _require(_varying(inputs) == _varying(outputs), "a transfer changes what varies")
            case Exchange():
                _check_exchange(each.how, inputs, outputs, plan.replicas)
            case Iterate():
                _check_loop(each, plan)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _types(buffers: Iterable[Buffer]) -> list[Any]:
    return [(buffer.aval.shape, buffer.aval.dtype) for buffer in buffers]


def _varying(buffers: Iterable[Buffer]) -> set[bool]:
    return {bool(buffer.placement.varies) for buffer in buffers}


def _check_placement(buffer: Buffer, inner: Sizes) -> None:
    place = buffer.placement
    axes = [*itertools.chain(*place.spec), *place.varies]
    _require(0 < len(place.ipus) == len(set(place.ipus)), "a placement has no IPU, or one twice")
    _require(place.memory in ("device", "host"), "a placement names an unknown memory")
    _require(len(place.spec) <= buffer.aval.ndim, "a placement has more axes than its array")
    are_known = set(axes) <= {STAGE_AXIS, REPLICA_AXIS, *inner} and len(axes) == len(set(axes))
    _require(are_known, "a placement names an unknown mesh axis, or one twice")


def _check_run(run: Run, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
    task, function = run.task, run.task.program.function
    if isinstance(function, LoadedFunction):
        wanted = [[(x.shape, x.dtype) for x in xs] for xs in (function.inputs, function.outputs)]
        _require([_types(inputs), _types(outputs)] == wanted, "a run does not fit its program")
    for buffer in (*inputs, *outputs):
        is_there = set(buffer.placement.ipus) <= set(task.stage.ipus)
        _require(is_there, "a task uses a buffer on another IPU")
    _require(task.per_replica or True not in _varying([*inputs, *outputs]), "a shared task varies")
    reuse = task.program.reuse
    for output, position in reuse:
        _require(_types([outputs[output]]) == _types([inputs[position]]), "a reuse changes a type")
    for side in zip(*reuse, strict=True):
        _require(len(set(side)) == len(reuse), "a buffer is reused twice")


def _check_part(how: Transfer, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
    buffers, axis = [*inputs, *outputs], how.axis
    fits = len(outputs) == 1 and (len(inputs) == 1 or (how.how == "join" and len(inputs) > 1))
    fits = fits and len({buffer.aval.dtype for buffer in buffers}) == 1
    fits = fits and all(x.placement.memory == "host" and axis < x.aval.ndim for x in inputs)
    _require(fits, f"a {how.how} does not fit its buffers")
    whole, made = inputs[0].aval, outputs[0].aval
    if how.how == "feed":
        fits = made.size * whole.shape[axis] == whole.size * how.rows > 0
    else:
        others = {(x.aval.ndim, *x.aval.shape[:axis], *x.aval.shape[axis + 1 :]) for x in buffers}
        fits = len(others) == len({buffer.placement for buffer in buffers}) == 1
        room = sum(x.aval.shape[axis] for x in inputs) - how.start
        fits = fits and (room == made.shape[axis] or (how.how == "cut" and room > made.shape[axis]))
    _require(fits, f"a {how.how} does not fit its buffers")


def _check_exchange(
    how: str, inputs: Sequence[Buffer], outputs: Sequence[Buffer], replicas: int
) -> None:
    if how in ("unstack", "scatter"):
        inputs, outputs = outputs, inputs
    if how in ("stack", "unstack"):
        fits = len(outputs) == 1 and len(inputs) == len(outputs[0].placement.ipus)
    elif how == "reshard":
        fits = _types(inputs) == _types(outputs)
    else:
        stacked = () if how == "sum" else (replicas,)
        fits = (
            [((*stacked, *shape), dtype) for shape, dtype in _types(inputs)] == _types(outputs)
            and (_varying(inputs), _varying(outputs)) == ({True}, {False})
            and len({buffer.placement.ipus for buffer in (*inputs, *outputs)}) == 1
        )
    _require(fits, f"a {how} does not fit its buffers")


def _check_loop(loop: Iterate, plan: Plan) -> None:
    _require(bool(loop.actions), "a loop has no actions")
    forms = (loop.pipeline is not None) + loop.is_while + bool(loop.in_flight)
    _require(forms <= 1, "a loop is of two kinds")
    _require(
        loop.in_flight <= loop.iterations, "a loop has more iterations in flight than it makes"
    )
    if loop.is_while:
        first = [plan.buffers[carry.before] for carry in loop.carries[:1]]
        is_flag = _types(first) == [((), bool)] and _varying(first) == {False}
        _require(is_flag, "a loop's condition is not one boolean")
    made = {slot for action in loop.actions.values() for each in action for slot in each.outputs}
    for carry in loop.carries:
        buffers = [plan.buffers[slot] for slot in carry]
        kinds = {*_types(buffers)}, {buffer.placement for buffer in buffers}
        _require(all(len(kind) == 1 for kind in kinds), "a carry changes its type or placement")
        _require(loop.pipeline is None or carry.after in made, "no action makes a carry")
    for each in itertools.chain(*loop.actions.values()):
        if isinstance(each, Transfer) and each.how == "feed":
            rows = plan.buffers[each.inputs[0]].aval.shape[each.axis : each.axis + 1]
            fits = (
                rows == (loop.iterations * plan.replicas * each.rows,) and loop.pipeline is not None
            )
            _require(fits and each.inputs[0] < plan.argument_count, "a feed does not fit its loop")
    befores = {carry.before for carry in loop.carries}
    for slot, before in loop.relays:
        is_known = loop.pipeline is not None and slot in made and before in befores
        _require(is_known, "a relay is not from an action to a carry")
        buffers = [plan.buffers[slot], plan.buffers[before]]
        kinds = {*_types(buffers)}, {buffer.placement for buffer in buffers}
        _require(all(len(kind) == 1 for kind in kinds), "a relay changes its type or placement")
