"""Rewrites a micro-batch loop that contains loops across stages, as token generation does.

A schedule gives each stage a micro-batch once. Here a micro-batch comes back to the stages, perhaps
a number of times that is known only at run time. So the loop's body becomes outer code, and
its iterations are interleaved.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

from jipu.frontend.loop_primitive import combine, starting_total, weighted_sum
from jipu.frontend.windows import Windows, find_windows
from jipu.ir.convert import emit, with_type
from jipu.ir.cost import has_contraction
from jipu.ir.ops import (
    FIRST_STAGE,
    Atom,
    Loop,
    Node,
    Op,
    Order,
    Region,
    Result,
    Stage,
    carrying_loop,
    is_outer_loop,
    is_pipeline,
    walk,
)
from jipu.ir.windows import Cut, take_ops

# One micro-batch for each IPU keeps them all busy. A second hides the host's time between rounds.
_IN_FLIGHT_AN_IPU = 2
_ENTRIES = Cut(0, None)


def with_token_loops(region: Region) -> Region:
    """Returns `region` with no loop inside a pipelined one."""
    nodes: list[Node] = []
    outdated: set[Op] = set()
    for node in region.ops:
        if is_outer_loop(node):
            nodes.append(node.map_body(with_token_loops))
        elif is_pipeline(node) and any(map(is_outer_loop, node.ops)):
            windows = find_windows(node, region)
            with node.context():
                nodes += _interleaved(node, windows)
            outdated.update(op for window in windows.given.values() for op in window.joining)
        elif node not in outdated:
            nodes.append(node)
    return replace(region, ops=tuple(nodes))


def _interleaved(loop: Loop, windows: Windows) -> list[Node]:
    """Returns the ops that initialize the accumulators, followed by the interleaved loop."""
    if min(_stages(loop)).id > 0:
        loop = replace(loop, ops=_with_first_stage(loop.ops))
    stages = _stages(loop)
    counter, count = Var(ShapedArray((), jnp.int32)), loop.length
    taking, (index,) = emit(_next, (counter,), origin=loop.origin, stage=min(stages))
    operands: dict[Var, Atom] = {}
    wholes: dict[Var, Var] = {}
    for binder, operand in loop.operands.items():
        if window := windows.taken.get(binder):
            operands[wholes.setdefault(binder, Var(window.whole.aval))] = window.whole
            taking += take_ops(window.cut(count), wholes[binder], index, binder, origin=loop.origin)
        elif binder in loop.sliced:
            operands[stack := Var(operand.aval)] = operand
            taking += take_ops(_ENTRIES, stack, index, binder, origin=loop.origin)
        else:
            operands[binder] = operand

    first: dict[Var, Atom] = {counter: Literal(np.int32(-1), counter.aval)}
    before, collecting, nexts, outputs = [], list[Op](), [index], [Var(counter.aval)]
    for result in loop.results:
        outputs.append(windows.given[result].whole if result in windows.given else result.output)
        if result in windows.replaced or result.replaces:
            total = result.replaces or wholes[windows.replaced[result]]
            first[total] = operands.pop(total)
        else:
            static = result.collect, (total := Var(outputs[-1].aval)).aval
            ops, (first[total],) = emit(starting_total, (), static, origin=loop.origin)
            before += ops
        ops, values = _collect(result, windows, total, index, loop)
        collecting, nexts = collecting + ops, [*nexts, *values]
    body = Region((*operands, *first), (*taking, *loop.ops, *collecting), tuple(nexts))
    inputs = (*operands.values(), *first.values())
    in_flight = 1 if loop.carries else _in_flight(count, stages)
    interleaved = carrying_loop(inputs, body, outputs, count, loop.origin, Order.INTERLEAVED)
    return [*before, replace(interleaved, in_flight=in_flight)]


def _stages(loop: Loop) -> set[Stage]:
    marked = {op.stage for op in walk(loop.ops) if isinstance(op, Op) and op.stage}
    return marked or {FIRST_STAGE}


def _with_first_stage(nodes: Sequence[Any]) -> tuple[Any, ...]:
    """Puts the matmuls before the first mark on stage 0, in a micro-batch and in its loops."""
    done, has_begun = [], False
    for node in nodes:
        if isinstance(node, Loop):
            node = replace(node, ops=_with_first_stage(node.ops))
        has_begun |= isinstance(node, Loop) or node.stage is not None
        is_first = not has_begun and has_contraction(node)
        done.append(replace(node, stage=FIRST_STAGE) if is_first else node)
    return tuple(done)


def _collect(result: Result, windows: Windows, total: Var, index: Atom, loop: Loop) -> Any:
    args = total, index, result.value
    if result in windows.given:
        return emit(Cut.put, args, (windows.given[result].cut(loop.length),), origin=loop.origin)
    return emit(
        _collected,
        args,
        (result.collect, loop.length if result.is_mean else 0),
        origin=loop.origin,
    )


def _in_flight(count: int, stages: set[Stage]) -> int:
    """Returns how many micro-batches decode at once.

    Equal groups keep the last group from leaving IPUs idle.
    """
    waves = math.ceil(count / (_IN_FLIGHT_AN_IPU * len({stage.ipu for stage in stages})))
    return math.ceil(count / waves)


def _next(index: Any) -> Any:
    return index + np.int32(1)


def _collected(how: str, mean_of: int, total: Any, index: Any, value: Any) -> Any:
    if mean_of:
        return weighted_sum(total, value, scale=1 / mean_of)
    if how == "stack":
        return _ENTRIES.put(total, index, value)
    return with_type(combine(how, total, value), jax.typeof(total))
