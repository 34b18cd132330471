"""Writes a drafted micro-batch loop into a plan, as one `Iterate` and what surrounds it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jax.extend.core import Var

from jipu.frontend.loop_primitive import starting_total
from jipu.ir.convert import emit, identity_op, zeros_ops
from jipu.ir.cost import size_bytes
from jipu.ir.ops import Op
from jipu.plan.accumulators import Accumulator
from jipu.plan.actions import by_lane, waiting_values
from jipu.plan.drafts import Draft, interfaces
from jipu.plan.labels import Label
from jipu.plan.loop import DraftedLoop
from jipu.plan.offload import offloaded_after
from jipu.plan.types import Carry, Exchange, Instruction, Iterate
from jipu.plan.writer import Writer
from jipu.schedule.actions import Lane

# Replicas sum their accumulators in about this many buckets, since XLA may copy a full bucket.
_BUCKETS = 16
_SMALLEST_BUCKET = 1 << 20  # a smaller one is not worth a call


def write_loop(writer: Writer, loop: DraftedLoop, per_replica: bool) -> None:
    """Scatters the batch, initializes the accumulators, runs the loop and combines the replicas."""
    for whole, part in loop.scattered.items():
        source = writer.result(whole)
        writer.labels[part] = Label("input")
        target = writer.declare(part, writer.working_place(part, writer.buffers[source].ipu, True))
        writer.instructions.append(Exchange("scatter", (source,), (target,)))
    by_ipu = defaultdict(list)
    for acc, last in loop.accumulators.items():
        by_ipu[acc.stage.ipu].append(acc)
        is_hosted = any(
            writer.is_hosted(term.result.output) for term in acc.terms if term.result.is_gradient
        )
        label = Label("sum", _name_of(acc, loop, writer), memory="host" if is_hosted else "device")
        writer.labels.update(dict.fromkeys((*acc.values, last), label))
    groups = []
    for own in by_ipu.values():
        groups.append([acc for acc in own if not writer.is_hosted(acc.before)])
        groups += _buckets([acc for acc in own if writer.is_hosted(acc.before)], 0)
    zeroing = [Draft(own[0].stage, "outer", ops) for own in groups if (ops := _starts(own))]
    writer.run_once(zeroing, {acc.before for acc in loop.accumulators}, per_replica)

    starts = {}
    for acc in loop.accumulators:
        if acc.is_state:
            place = writer.working_place(acc.before, acc.stage.ipu)
            initial = writer.move(loop.operands[acc.before], place)
        else:
            initial = writer.slots[acc.before]
            place = writer.buffers[initial].placement
        starts[acc] = initial, writer.declare(acc.before, place, acc.origin)
    actions = _write_actions(writer, loop, per_replica)
    carries = {}
    for acc, (initial, before) in starts.items():
        after = writer.slots[acc.after]
        last = acc.after if per_replica else loop.accumulators[acc]
        final = writer.declare(last, writer.buffers[before].placement, acc.origin)
        carries[acc] = Carry(initial, before, after, final)
    iterations = loop.pipeline.schedule.chain.micro_batches
    relays = tuple((writer.slots[v], c.before) for t, c in carries.items() for v in t.between)
    iterate = Iterate(iterations, actions, tuple(carries.values()), loop.pipeline, relays=relays)
    writer.instructions.append(iterate)
    for accumulators in by_ipu.values() if per_replica else ():
        _combine_replicas(writer, loop, [acc for acc in accumulators if acc.terms])


def _write_actions(
    writer: Writer, loop: DraftedLoop, per_replica: bool
) -> dict[Lane, tuple[Instruction, ...]]:
    """Returns each action's instructions: its tasks, then transfers of results to other IPUs."""
    stages = loop.pipeline.stages
    carried = {new: old for acc in loop.accumulators for old, new in itertools.pairwise(acc.values)}
    regions = dict(zip(loop.drafts, interfaces(loop.drafts, carried), strict=True))
    turns_at_once = loop.pipeline.schedule.turns_at_once
    waiting = waiting_values(by_lane(loop.drafts), len(stages) - 1, turns_at_once)
    writer.stashed = {(var, stages[at].ipu) for var, at in waiting if var not in carried}
    offloaded = offloaded_after(regions, loop.offloaded)
    writer.stashed.update((var, draft.stage.ipu) for draft, own in offloaded.items() for var in own)
    made = {*loop.fed, *(var for region in regions.values() for var in region.outputs)}
    read_on: dict[Var, dict[int, None]] = defaultdict(dict)
    lanes = defaultdict(list)
    for draft, region in regions.items():
        lanes[draft.lane].append(draft)
        for var in region.inputs:
            read_on[var][draft.stage.ipu] = None
            if var not in made:
                writer.bring_near(var, draft.stage.ipu)

    actions = {}
    for lane in loop.pipeline.schedule.lanes:
        with writer.block() as action:
            own = stages[lane[1]].ipu
            read = dict.fromkeys(var for draft in lanes[lane] for var in regions[draft].inputs)
            for var in (var for var in read if var in loop.fed):
                place = writer.working_place(var, own, per_replica)
                writer.feed(var, loop.operands[var], loop.fed[var], place, loop.micro_batches)
            for draft in lanes[lane]:
                writer.run(draft, regions[draft], per_replica, carried)
                for var in offloaded.get(draft, ()):
                    writer.offload(var, own)
            for var in (var for draft in lanes[lane] for var in regions[draft].outputs):
                for ipu in (ipu for ipu in read_on[var] if ipu != own):
                    writer.locate(var, ipu)
        if action:
            actions[lane] = tuple(action)
    writer.stashed, writer.offloaded = set(), {}
    return actions


def _combine_replicas(
    writer: Writer, loop: DraftedLoop, accumulators: Sequence[Accumulator]
) -> None:
    for acc in accumulators:
        last, result = loop.accumulators[acc], acc.terms[0].result
        is_gradient = len(acc.terms) == 1 and result.is_gradient and acc.collect == "sum"
        if is_gradient and writer.has_split_state(loop.operands[result.value]):
            writer.labels[last] = replace(writer.labels[last], over_replicas=True)
    least = 0 if any(writer.is_hosted(acc.after) for acc in accumulators) else _SMALLEST_BUCKET
    for how in ("sum", "gather"):
        for bucket in _buckets(
            [t for t in accumulators if (t.collect == "sum") == (how == "sum")], least
        ):
            lasts, ipu = [loop.accumulators[acc] for acc in bucket], bucket[0].stage.ipu
            sources = tuple(writer.locate(acc.after, ipu) for acc in bucket)
            targets = tuple(writer.declare(var, writer.working_place(var, ipu)) for var in lasts)
            writer.instructions.append(Exchange(how, sources, targets))
            writer.store(lasts)


def _buckets(accumulators: Sequence[Accumulator], least: int) -> list[list[Accumulator]]:
    """Groups accumulators into buckets. If `least` is 0, none exceeds the largest accumulator."""
    sizes = [size_bytes(acc.after.aval) for acc in accumulators]
    most = max(least, sum(sizes) // _BUCKETS) if least else max(sizes, default=0)
    buckets: list[list[Accumulator]] = []
    room = 0
    for acc, size in zip(accumulators, sizes, strict=True):
        if size > room or not buckets:
            buckets.append([])
            room = most
        buckets[-1].append(acc)
        room -= size
    return buckets


def _starts(accumulators: Sequence[Accumulator]) -> tuple[Op, ...]:
    """Returns the ops that initialize each accumulator, except state, which the user gives."""
    ops: list[Op] = []
    for acc in accumulators:
        if acc.collect == "max":
            made, (low,) = emit(starting_total, (), ("max", acc.before.aval), origin=acc.origin)
            ops += [*made, identity_op(low, acc.before, origin=acc.origin)]
        elif not acc.is_state:
            ops += zeros_ops(acc.before, origin=acc.origin)
    return tuple(ops)


def _name_of(acc: Accumulator, loop: DraftedLoop, writer: Writer) -> str:
    if acc.is_state:
        return writer.label(loop.operands[acc.before]).name or acc.terms[0].result.name
    result = next((term.result for term in acc.terms if term.result.is_gradient), None)
    if result is None:
        return ""
    name = writer.label(loop.operands.get(result.value)).name or "a computed parameter"
    return name if len(acc.terms) == 1 else f"{name} and {len(acc.terms) - 1} more"
