"""Gives a stage to every op in a micro-batch loop, and sorts the ops into a chain of stages.

An unmarked op goes to the latest stage among its operands. If none has a stage, it goes to stage 0
if it reads the batch before the first mark, and otherwise to its consumers. Data that flows back to
an earlier stage is refused, except in the user's own backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jax.extend.core import Literal, Var

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.rules import has_backward_rule
from jipu.ir.convert import identity_op
from jipu.ir.ops import (
    FIRST_STAGE,
    Atom,
    Loop,
    Op,
    Stage,
    dependents,
    free_variables,
    needed,
    producers,
    variables,
)
from jipu.passes.partition.floating import copy_to_places, follow_consumers


class _Visit(NamedTuple):
    """Names a stage, and how many times the data has gone back to an earlier stage before it.

    Only the user's own `jax.grad` sends data back.
    """

    returns: int
    stage: Stage


def partition_loop(loop: Loop) -> Loop:
    """Returns `loop` with a stage on every op, and its ops in the order of the chain."""
    loop = _make_roots_results(loop)
    batch = dependents(loop.ops, loop.sliced)
    fixed = _follow_operands(loop.ops, batch)
    fixed |= _weight_reductions(loop.ops, fixed, batch | dependents(loop.ops, loop.carries))
    fixed |= _state_from_state(loop, fixed)
    first = min(fixed.values(), default=_Visit(0, FIRST_STAGE))
    places, _ = follow_consumers(loop.ops, fixed, choose=lambda op, at: _once(op, at or [first]))
    copies = [copy for copies in copy_to_places(loop.ops, places).values() for copy in copies]
    copies = [*_hold_state(loop, copies), *copies]
    copies.sort(key=lambda copy: copy[0])
    ops = (op if op.stage is at.stage else replace(op, stage=at.stage) for at, op in copies)
    return replace(loop, ops=tuple(ops))


def _once(op: Op, visits: list[_Visit]) -> list[_Visit]:
    """Keeps only the first visit for an op that must not be copied.

    An effect must happen once. Each copy would also get only a part of the cotangent, and a custom
    rule (one that clips it, say) or an extended dtype must see all of it.
    """
    adds_its_own_way = any(compat.stored_dtype(var.aval.dtype) is not None for var in op.outputs)
    has_rule = has_backward_rule(op.operation.eqn)
    return visits[:1] if op.effects or has_rule or adds_its_own_way else visits


def _state_from_state(loop: Loop, fixed: dict[Op, _Visit]) -> dict[Op, _Visit]:
    """Places an update that reads state and no activation, after that state's own writer."""
    made_by = producers(loop.ops) if loop.carries else {}
    writers = {binder: made_by[result.value] for binder, result in loop.carries.items()}
    sources = {}
    for op in (op for op in writers.values() if op not in fixed):
        read = free_variables(needed(loop.ops, op.outputs, effects=False))
        sources[op] = [writers[var] for var in read if var in writers]
    placed: dict[Op, _Visit] = {}
    for _ in sources:  # each round settles one more link of a chain of such updates
        for op, others in sources.items():
            if visits := [at for other in others if (at := fixed.get(other) or placed.get(other))]:
                placed[op] = max(visits)
    return placed


def _hold_state(loop: Loop, copies: Sequence[tuple[_Visit, Op]]) -> list[tuple[_Visit, Op]]:
    """Returns ops that make each stage read the state that it writes, so the state lives there.

    It refuses state that an earlier stage reads.
    """
    if not (carries := loop.carries):
        return []
    made_at = {var: at for at, op in copies for var in op.outputs}
    held = set()
    for at, op in copies:
        for binder in carries.keys() & variables(op.inputs):
            writer = made_at[carries[binder].value]
            if at == writer:
                held.add(binder)
            elif at < writer:
                raise refusal(
                    f"{carries[binder].name} is carried state that {at.stage} reads and "
                    f"{writer.stage} writes, so a micro-batch could not start before the last "
                    "one had reached that stage.",
                    "Give each stage a leaf of its own, or read and write this one in one stage. "
                    "To update it once a step, return it as aux and leave it out of the state.",
                    op.origin.source,
                )
    return [
        (made_at[result.value], identity_op(binder, origin=loop.origin, phase="forward"))
        for binder, result in carries.items()
        if binder not in held
    ]


def _make_roots_results(loop: Loop) -> Loop:
    """Gives an op, and so a stage, to an input or literal that is returned as it is."""
    binders = set(loop.binders)
    added: list[Op] = []

    def made(atom: Atom) -> Atom:
        if not isinstance(atom, Literal) and atom not in binders:
            return atom
        added.append(identity_op(atom, origin=loop.origin, phase="forward"))
        return added[-1].outputs[0]

    results = tuple(r if r.is_gradient else replace(r, value=made(r.value)) for r in loop.results)
    objective = None if loop.objective is None else made(loop.objective)
    return replace(loop, ops=(*loop.ops, *added), results=results, objective=objective)


def _follow_operands(ops: Sequence[Op], batch: set[Var]) -> dict[Op, _Visit]:
    """Places the marked ops, and each unmarked one at the latest stage among its operands."""
    start = next((op.stage for op in ops if op.stage and op.stage.id == 0), FIRST_STAGE)
    fixed: dict[Op, _Visit] = {}
    made_by: dict[Var, Op] = {}
    before_first_mark = True
    for op in ops:
        sources = (made_by[var] for var in variables(op.inputs) if var in made_by)
        latest = max(sources, key=fixed.__getitem__, default=None)
        if op.stage is not None:
            before_first_mark = False
            fixed[op] = _Visit(_visit_number(op, op.stage, latest, fixed), op.stage)
        elif latest is not None:
            fixed[op] = fixed[latest]
        elif before_first_mark and not batch.isdisjoint(variables(op.inputs)):
            fixed[op] = _Visit(0, start)
        else:
            continue
        made_by.update(dict.fromkeys(op.outputs, op))
    return fixed


def _visit_number(op: Op, stage: Stage, source: Op | None, fixed: dict[Op, _Visit]) -> int:
    if source is None:
        return 0
    returns, source_stage = fixed[source]
    if source_stage <= stage:
        return returns
    if op.transposed or source.transposed:
        return returns + 1
    raise refusal(
        f"Data flows from {source_stage} ({source.primitive.name} at {source.origin.source}) "
        f"back to {stage}, but it must go from lower stage ids to higher.",
        f"To return to IPU {stage.ipu}, open a new stage: jipu.stage({source_stage.id + 1}, "
        f'ipu={stage.ipu}). For marks with no id, Options(auto_stage="increment") does so.',
        op.origin.source,
    )


def _weight_reductions(
    ops: Sequence[Op], fixed: dict[Op, _Visit], batch: set[Var]
) -> dict[Op, _Visit]:
    """Reduces weights where they live, or an L2 penalty would copy them all to the last stage."""
    reductions = {
        op
        for op in ops
        if op not in fixed
        and op.primitive.name.startswith("reduce_")
        and batch.isdisjoint(op.outputs)
    }
    if not reductions:
        return {}
    consumers, _ = follow_consumers(ops, fixed)
    _, demand = follow_consumers([op for op in ops if op not in reductions], fixed)
    made = {var for op in ops for var in op.outputs}
    home = {var: min(visits) for var, visits in demand.items() if visits and var not in made}
    anchored = {}
    for op in ops:
        homes = [home[var] for var in variables(op.inputs) if var in home]
        if homes and op not in fixed:
            home.update(dict.fromkeys(op.outputs, max(homes)))
            if op in reductions and all(max(homes) <= visit for visit in consumers[op]):
                anchored[op] = max(homes)
    return anchored
