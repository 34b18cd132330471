"""Turns a cache that a loop splits, updates and concatenates again into carried state.

Each micro-batch then replaces its own rows of the one array, so the result takes the argument's
memory. Otherwise the loop would fill a second cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Var

from jipu.frontend.windows import Windows, find_windows
from jipu.ir.convert import emit
from jipu.ir.ops import (
    Atom,
    Loop,
    Node,
    Op,
    Region,
    Result,
    Stage,
    dependents,
    inferred_stages,
    is_outer_loop,
    producers,
)
from jipu.ir.windows import Cut, take_ops, updates_between, written_through


class _Part(NamedTuple):
    """Names the cache that one stage updates."""

    stage: Stage
    old: Var  # a micro-batch's window, in the loop
    new: Atom
    first: Var  # all the rows, outside it
    last: Var


def with_caches_carried(region: Region, shares: bool) -> Region:
    """Returns `region` with the caches of its undifferentiated micro-batch loops carried.

    If `shares` is true, the token loops of interleaved micro-batches also update one shared cache.
    """
    nodes: list[Node] = []
    outdated: set[Op] = set()
    for node in region.ops:
        if is_outer_loop(node):
            node = node.map_body(lambda body: with_caches_carried(body, shares))
            for binder in node.carries if shares and node.in_flight else ():
                node = _shared(node, binder)
            nodes.append(node)
        elif isinstance(node, Loop) and node.objective is None:
            with node.context():
                nodes += _with_caches(node, find_windows(node, region), outdated)
        elif node not in outdated:
            nodes.append(node)
    return replace(region, ops=tuple(nodes))


def _shared(loop: Loop, whole: Var) -> Loop:
    """Returns `loop` with its token loop carrying the cache `whole`, not a copy of its rows."""
    result = loop.carries[whole]
    reading = [node for node in loop.ops if any(atom is whole for atom in node.inputs)]
    names = [
        isinstance(op, Op) and op.origin is loop.origin and op.primitive.name for op in reading
    ]
    if names != ["dynamic_slice", "dynamic_update_slice"] or reading[1].outputs != (result.value,):
        return loop
    (taking, putting), index = reading, loop.results[0].value
    (old,), new = taking.outputs, putting.inputs[1]
    cut = next((Cut(i, n) for i, n in enumerate(old.aval.shape) if n < whole.aval.shape[i]), None)
    if cut is None or not isinstance(new, Var):
        return loop
    inner = list(filter(is_outer_loop, updates_between(loop.ops, old, new, cut)))
    if inner != [producers(loop.ops).get(new)]:
        return loop
    fields = {"origin": loop.origin, "stage": putting.stage, "phase": putting.phase}
    others = [node for node in loop.ops if node is not putting]
    ops, value = written_through(others, old, new, cut, whole, index, **fields)
    results = (replace(each, value=value) if each is result else each for each in loop.results)
    return replace(loop, ops=tuple(ops), results=tuple(results))


def _with_caches(loop: Loop, windows: Windows, outdated: set[Op]) -> list[Node]:
    """Returns `loop` and what must precede it. The outer ops that it replaces become `outdated`."""
    if any(op.transposed for op in loop.ops):
        return [loop]
    index, stages, given = Var(ShapedArray((), jnp.int32)), inferred_stages(loop.ops), loop
    for result, binder in windows.replaced.items():
        taken, joined = windows.taken[binder], windows.given[result]
        if (stage := stages.get(result.value)) is not None:
            part = _Part(stage, binder, result.value, taken.whole, joined.whole)
            if _stays_in_its_stage(part, loop.ops):
                cut = taken.cut(loop.length)
                loop = _carrying(_without(loop, binder, result), part, cut, index)
                outdated.update(joined.joining)
    if loop is given:
        return [loop]
    counting, numbers = emit(_numbers, (), (loop.length,), origin=loop.origin)
    operands = {**loop.operands, index: numbers[0]}
    return [*counting, loop.bound_to(operands, sliced=loop.sliced | {index})]


def _stays_in_its_stage(part: _Part, ops: Sequence[Op]) -> bool:
    """Returns whether no earlier stage reads the cache, so that micro-batches can still overlap."""
    reached = dependents(ops, [part.old])
    readers = (op for op in ops if not reached.isdisjoint(op.outputs))
    return all(op.stage >= part.stage for op in readers if op.stage)


def _without(loop: Loop, binder: Var, result: Result) -> Loop:
    return loop.bound_to(
        {var: atom for var, atom in loop.operands.items() if var is not binder},
        sliced=loop.sliced - {binder},
        results=tuple(other for other in loop.results if other is not result),
    )


def _carrying(loop: Loop, part: _Part, cut: Cut, index: Var) -> Loop:
    state = Var(part.first.aval)
    fields: dict[str, Any] = {"origin": loop.origin, "phase": "forward", "stage": part.stage}
    # What comes before the first mark is in stage 0, so the new marks must not come earlier.
    marked = next(i for i, op in enumerate(loop.ops) if op.stage)
    reached = dependents(loop.ops[:marked], [part.old])
    early = dict.fromkeys(op for op in loop.ops[:marked] if reached.isdisjoint(op.outputs))
    later = [op for op in loop.ops if op not in early]
    later, value = written_through(later, part.old, part.new, cut, state, index, **fields)
    return loop.bound_to(
        {**loop.operands, state: part.first},
        ops=(*early, *take_ops(cut, state, index, part.old, **fields), *later),
        results=(*loop.results, Result(value, "last", part.last, replaces=state, name="a cache")),
    )


def _numbers(count: int) -> Any:
    return jnp.arange(count, dtype=jnp.int32)
