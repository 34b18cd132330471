"""Turns a differentiated micro-batch loop into a `DraftedLoop`.

It chooses the schedule, groups the ops into drafts of tasks, adds the accumulators, and makes the
outer ops that go before and after the loop.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var, mapped_aval, unmapped_aval

from jipu.errors import refusal
from jipu.ir.convert import emit, identity_op
from jipu.ir.ops import FIRST_STAGE, Atom, Loop, Op, Stage, free_variables, rewire, variables
from jipu.machines import modelled_rates
from jipu.options import Options
from jipu.passes.differentiate.passes import Passes, StagePasses
from jipu.plan.accumulators import Accumulation, Accumulator, finish
from jipu.plan.actions import action_drafts, find_stashes, flows, model_costs, split_actions
from jipu.plan.addends import split_terms
from jipu.plan.drafts import Draft
from jipu.plan.offload import can_wait_on_host, in_phases, take_over_offloads
from jipu.plan.outline import outline, with_shared_literals
from jipu.plan.pack import before_first_use, may_pack, pack
from jipu.plan.types import Pipeline
from jipu.schedule.actions import Chain
from jipu.schedule.auto import Scheduler
from jipu.schedule.tables import schedule_for


@dataclass(frozen=True, eq=False)
class DraftedLoop:
    """Holds a loop that is ready to be written into a plan."""

    pipeline: Pipeline
    micro_batches: int  # over all replicas
    drafts: tuple[Draft, ...]
    accumulators: Mapping[Accumulator, Var]  # each with the outer variable for its last value
    scattered: Mapping[Var, Var]  # outer variables, and each replica's part of them
    before: tuple[Op, ...]
    after: tuple[Op, ...]
    operands: Mapping[Var, Atom]  # what each of the loop's binders stands for
    fed: Mapping[Var, int]  # the binders that are fed from host memory, and their batch axes
    offloaded: frozenset[Var]  # the values that go to host memory if a later pass needs them

    @functools.cached_property
    def inputs(self) -> tuple[Atom, ...]:
        """Returns the outer values that it reads, without weights that working copies replace."""
        read = {*free_variables(op for draft in self.drafts for op in draft.ops), *self.fed}
        read.update(acc.before for acc in self.accumulators)
        pairs = ((b, x) for b, x in self.operands.items() if isinstance(x, Var))
        return (*(x for b, x in pairs if b in read or x in read), *self.scattered)


def draft_loop(
    loop: Loop,
    passes: Passes,
    homes: Mapping[Var, Stage],
    options: Options,
    constants: dict[Var, Any],
    scheduler: Scheduler,
    fed: Mapping[Var, int],
) -> DraftedLoop:
    count = loop.length // options.replicas
    index = Var(jax.core.ShapedArray((), jnp.int32))
    fed = {binder: fed[binder] for binder in loop.binders if binder in fed}
    operands, scattered, before = _share_out(loop, options.replicas, fed)
    ops = passes.ops
    passes, offloaded = take_over_offloads(passes)
    passes = _read_state_once(split_terms(passes), loop, options.replicas)
    fixed = {b: atom for b, atom in operands.items() if b not in loop.carries and b not in fed}
    passes = replace(
        passes, stages=tuple(_bind(s, loop, fixed, index, count) for s in passes.stages)
    )
    stages = tuple(stage.stage for stage in passes.stages) or (FIRST_STAGE,)
    chain = Chain(tuple(stage.ipu for stage in stages), count, loop.objective is not None)
    split = functools.cache(functools.partial(split_actions, passes, options.mesh is not None))
    timed = functools.cache(lambda how: model_costs(split(how), stages, modelled_rates(options)))
    ids = [stage.id for stage in stages]
    schedule = schedule_for(options.schedule, chain, ids, timed, scheduler, loop.origin.source)
    actions, costs = split(schedule.splits_backward), timed(schedule.splits_backward)
    pipeline = Pipeline(
        stages=stages,
        ops=ops,
        sliced=loop.sliced.union(loop.carries),
        schedule=schedule,
        costs=costs,
        stashes=tuple(find_stashes(actions, stages, schedule, costs)),
        flows=flows(actions),
    )

    drafts = action_drafts(actions, stages, schedule.turns_at_once)
    if options.offload_weights or options.offload_stashes or offloaded:
        weights = variables(atom for binder, atom in fixed.items() if binder not in loop.sliced)
        gradients = {term.value for term in passes.terms if term.result.is_gradient}
        drafts = with_shared_literals(in_phases(drafts, set(weights), gradients), constants)
    elif options.outlining:
        drafts = outline(drafts, constants)
    packs, rank = may_pack(options.mesh), {lane: i for i, lane in enumerate(schedule.lanes)}
    accumulate = Accumulation(passes.terms, index, count, options)
    drafts, made = accumulate(sorted(drafts, key=lambda draft: rank[draft.lane]))  # type: ignore[index]
    accumulators = {acc: _last_value(acc, options.replicas) for acc in made}
    kept = {var for acc in accumulators for var in acc.values}
    drafts = pack(drafts, kept | offloaded) if packs else drafts
    if options.offload_stashes:
        offloaded = {var for draft in drafts for op in draft.ops for var in op.outputs} - kept
    return DraftedLoop(
        pipeline=pipeline,
        micro_batches=loop.length,
        drafts=tuple(drafts),
        accumulators=accumulators,
        scattered=scattered,
        before=tuple(before),
        after=tuple(finish(loop, accumulators, homes, options.replicas)),
        operands=operands,
        fed=fed,
        offloaded=frozenset(filter(can_wait_on_host, offloaded)),
    )


def _share_out(
    loop: Loop, replicas: int, fed: Collection[Var]
) -> tuple[dict[Var, Atom], dict[Var, Var], list[Op]]:
    """Splits the batch over the replicas, if there are several.

    Returns each binder's operand, each replica's part of the scattered values, and the outer ops
    that prepare those values.
    """
    operands = dict(loop.operands)
    scattered, ops = {}, []
    for binder in loop.binders if replicas > 1 else ():
        if binder in loop.sliced and binder not in fed:
            readers = (op.stage for op in loop.ops if any(x is binder for x in op.inputs))
            stage = next(readers, FIRST_STAGE)  # unrolling a scan may leave an operand unread
            shape = (loop.length // replicas, replicas, *binder.aval.shape)
            scattering, (parts,) = emit(
                _scatter, (operands[binder],), (shape,), origin=loop.origin, stage=stage
            )
            ops += scattering
            operands[binder] = scattered[parts] = Var(mapped_aval(replicas, 0, parts.aval))
    return operands, scattered, ops


def _read_state_once(passes: Passes, loop: Loop, replicas: int) -> Passes:
    """Makes the passes read a copy of the incoming state, taken by the stage that updates it.

    By the time of a backward pass or a later stage, other micro-batches have replaced the state.
    """
    carries = loop.carries
    if not carries:
        return passes
    if replicas > 1:
        raise refusal(
            f"{next(iter(carries.values())).name} is carried state that depends on the batch, "
            f"but with replicas={replicas} consecutive micro-batches run side by side.",
            'Split each micro-batch over a mesh axis "data" instead. Or return the statistics as '
            'aux, with collect="mean", and leave them out of the state.',
            loop.origin.source,
        )
    read = carries.keys() & free_variables(passes.ops)
    copies = {var: identity_op(var, origin=loop.origin) for var in carries if var in read}
    names = {var: op.outputs[0] for var, op in copies.items()}
    stages = []
    for stage in passes.stages:
        made = {var for op in stage.forward for var in op.outputs}
        own = {names[var]: [op] for var, op in copies.items() if carries[var].value in made}
        forward = [rewire(op, names) for op in stage.forward]
        unread = own.keys() - free_variables(forward)
        forward = [*(own[var][0] for var in own if var in unread), *before_first_use(forward, own)]
        blocks = (tuple(rewire(op, names) for op in block) for block in stage.backward)
        stages.append(replace(stage, forward=tuple(forward), backward=tuple(blocks)))
    return replace(passes, stages=tuple(stages))


def _bind(
    passes: StagePasses, loop: Loop, operands: Mapping[Var, Atom], index: Var, count: int
) -> StagePasses:
    """Returns the stage reading the loop's operands, and slicing its own micro-batch from them."""
    names = dict(operands)
    cutting = {}
    backward = [op for block in passes.backward for op in block]
    for binder in free_variables([*passes.forward, *backward]):
        if binder in loop.sliced and binder in operands:
            shape = (count, *binder.aval.shape)
            ops, (entry,) = emit(_entry, (operands[binder], index), (shape,), origin=loop.origin)
            names[binder], cutting[entry] = entry, ops
    forward = before_first_use([rewire(op, names) for op in passes.forward], cutting)
    forward += [op for ops in cutting.values() if ops[-1] not in forward for op in ops]
    blocks = (tuple(rewire(op, names) for op in block) for block in passes.backward)
    return StagePasses(passes.stage, tuple(forward), tuple(blocks))


def _last_value(acc: Accumulator, replicas: int) -> Var:
    aval = acc.before.aval
    is_gathered = replicas > 1 and acc.collect != "sum"
    return Var(unmapped_aval(replicas, 0, aval) if is_gathered else aval)


def _scatter(shape: tuple[int, ...], batch: Any) -> Any:
    return jnp.swapaxes(batch.reshape(shape), 0, 1)


def _entry(shape: tuple[int, ...], batch: Any, index: Any) -> Any:
    return jax.lax.dynamic_index_in_dim(
        batch.reshape(shape), index, keepdims=False, allow_negative_indices=False
    )
