"""Carries a cache through a micro-batch loop that cuts it, updates it and joins it again.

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

from jipu.frontend.windows import Windows
from jipu.ir.convert import emit
from jipu.ir.forwarding import in_pieces, latest_stages, written_cuts
from jipu.ir.ops import Atom, Loop, Node, Op, Result, Stage, dependents
from jipu.ir.slicing import Slice
from jipu.ir.stacks import collect, deal
from jipu.ir.windows import Cut, take_ops, written_through


class _Part(NamedTuple):
    """What one stage holds of a cache."""

    stage: Stage
    old: Var  # a micro-batch's window, in the loop
    new: Atom
    first: Var  # all the rows, outside it
    last: Var


def with_caches_carried(loop: Loop, windows: Windows) -> tuple[list[Node], set[Op]]:
    """`loop` among new outer ops, and the outer ops that those outdate."""
    index, outdated = Var(ShapedArray((), jnp.int32)), set[Op]()
    before: list[Op] = []
    after: list[Op] = []
    for result, binder in () if any(op.transposed for op in loop.ops) else windows.replaced.items():
        given, joined = windows.taken[binder], windows.given[result]
        ops, parts, around = _parts(
            loop, result.value, binder, given.whole, joined.whole, given.axis
        )
        if parts and all(_stays_in_its_stage(part, ops) for part in parts):
            loop = _without(replace(loop, ops=tuple(ops)), binder, result)
            for part in parts:
                loop = _carrying(loop, part, given.cut(loop.micro_batches), index)
            before, after = before + around[0], after + around[1]
            outdated.update(joined.joining)
    if not outdated:
        return [loop], outdated
    counting, numbers = emit(_numbers, (), (loop.micro_batches,), origin=loop.origin)
    inputs, binders = (*loop.inputs, *numbers), (*loop.binders, index)
    loop = replace(loop, inputs=inputs, binders=binders, sliced=loop.sliced | {index})
    return [*before, *counting, loop, *after], outdated


def _parts(
    loop: Loop, new: Atom, old: Var, first: Var, last: Var, axis: int
) -> tuple[Sequence[Op], list[_Part], tuple[list[Op], list[Op]]]:
    """The loop's ops for those parts, and the outer ops that go before and after it."""
    if (cuts := written_cuts(new, loop.ops)) is None or cuts.axis == axis:
        stage = latest_stages(loop.ops).get(new)
        return loop.ops, [_Part(stage, old, new, first, last)] if stage else [], ([], [])
    others = [atom for atom in loop.roots if atom is not new]
    split = in_pieces(loop.ops, old, new, others, cuts, origin=loop.origin, phase="forward")
    if split is None or len(others) + 1 < len(loop.roots):
        return loop.ops, [], ([], [])
    ops, olds, news = split
    firsts, lasts = (
        {start: Slice(first, cuts.axis, start, stop).fresh() for start, stop, _ in cuts.pieces}
        for _ in range(2)
    )
    stages = (stage for *_, stage in cuts.pieces)
    parts = list(map(_Part, stages, olds, news, firsts.values(), lasts.values()))
    around = deal(first, cuts, firsts, loop.origin), collect(lasts, cuts, last, loop.origin)
    return ops, parts, around


def _stays_in_its_stage(part: _Part, ops: Sequence[Op]) -> bool:
    """Whether no earlier stage reads it, so that micro-batches can still overlap."""
    reached = dependents(ops, [part.old])
    readers = (op for op in ops if not reached.isdisjoint(op.outputs))
    return all(op.stage >= part.stage for op in readers if op.stage)


def _without(loop: Loop, binder: Var, result: Result) -> Loop:
    kept = [i for i, var in enumerate(loop.binders) if var is not binder]
    return replace(
        loop,
        inputs=tuple(loop.inputs[i] for i in kept),
        binders=tuple(loop.binders[i] for i in kept),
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
    return replace(
        loop,
        inputs=(*loop.inputs, part.first),
        binders=(*loop.binders, state),
        ops=(*early, *take_ops(cut, state, index, part.old, **fields), *later),
        results=(*loop.results, Result(value, "last", part.last, replaces=state, name="a cache")),
    )


def _numbers(count: int) -> Any:
    return jnp.arange(count, dtype=jnp.int32)
