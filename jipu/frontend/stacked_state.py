"""Cuts the carried state of stacked layers into one carried value for each stage.

Whole, it would be read by the first stage and written by the last.
"""

from __future__ import annotations

from dataclasses import replace

from jax.extend.core import Var, primitives

from jipu.ir.convert import identity_op
from jipu.ir.ops import Loop, Node, Op, Result, needed
from jipu.ir.slicing import slices_taken
from jipu.ir.stacks import Cuts, collect, deal


def split_state(loop: Loop) -> list[Node]:
    """The loop, between the outer ops that take such state apart and put it together again."""
    before: list[Node] = []
    after: list[Node] = []
    live = needed(loop.ops, loop.roots)
    makers = {var: op for op in live for var in op.outputs}
    for binder, result in loop.carries.items():
        readers = [op for op in live if any(atom is binder for atom in op.inputs)]
        operands = dict(zip(loop.binders, loop.inputs, strict=True))
        cuts = _cuts(result, makers)
        if cuts is None or any(root is binder for root in loop.roots) or not _tile(readers, cuts):
            continue
        values = dict(
            zip((start for start, *_ in cuts.pieces), makers[result.value].inputs, strict=True)
        )
        first, inner, last = ({at: Var(x.aval) for at, x in values.items()} for _ in range(3))
        before += deal(operands.pop(binder), cuts, first, loop.origin)
        after += collect(last, cuts, result.output, loop.origin)
        operands |= {inner[at]: first[at] for at in values}
        pieces = [
            replace(result, value=values[at], output=last[at], replaces=inner[at]) for at in values
        ]
        loop = replace(
            loop,
            inputs=tuple(operands.values()),
            binders=tuple(operands),
            results=(*(other for other in loop.results if other is not result), *pieces),
        )
        reading = {
            op: [
                identity_op(
                    inner[part.start], var, origin=op.origin, stage=op.stage, phase=op.phase
                )
                for var, part in slices_taken(op)
            ]
            for op in readers
        }
        live = [new for op in live for new in reading.get(op, [op])]
        loop = replace(loop, ops=tuple(live))
    return [*before, loop, *after]


def _cuts(result: Result, makers: dict[Var, Op]) -> Cuts | None:
    """How the next value is joined, if it is joined from parts that several stages make."""
    joining = makers.get(result.value) if isinstance(result.value, Var) else None
    if joining is None or joining.primitive is not primitives.concatenate_p:
        return None
    axis, pieces, start = joining.params["dimension"], [], 0
    for part in joining.inputs:
        if not isinstance(part, Var) or part not in makers or not (stage := makers[part].stage):
            return None
        pieces.append((start, start := start + part.aval.shape[axis], stage))
    return Cuts(axis, tuple(pieces)) if len({stage for *_, stage in pieces}) > 1 else None


def _tile(readers: list[Op], cuts: Cuts) -> bool:
    """Whether `readers` take nothing but whole pieces."""
    ranges = {(cuts.axis, start, stop) for start, stop, _ in cuts.pieces}
    return all(
        [var.aval.shape for var in op.outputs]
        == [part.fresh().aval.shape for _, part in slices_taken(op) if part[1:] in ranges]
        for op in readers
    )
