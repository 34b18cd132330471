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
from jipu.plan.accumulators import Total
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
    for total, last in loop.totals.items():
        by_ipu[total.stage.ipu].append(total)
        is_hosted = any(
            writer.is_hosted(term.result.output) for term in total.terms if term.result.is_gradient
        )
        label = Label(
            "sum", _name_of(total, loop, writer), memory="host" if is_hosted else "device"
        )
        writer.labels.update(dict.fromkeys((*total.values, last), label))
    groups = []
    for own in by_ipu.values():
        groups.append([total for total in own if not writer.is_hosted(total.before)])
        groups += _buckets([total for total in own if writer.is_hosted(total.before)], 0)
    zeroing = [Draft(own[0].stage, "outer", ops) for own in groups if (ops := _starts(own))]
    writer.run_once(zeroing, {total.before for total in loop.totals}, per_replica)

    starts = {}
    for total in loop.totals:
        if total.is_state:
            place = writer.working_place(total.before, total.stage.ipu)
            initial = writer.move(loop.operands[total.before], place)
        else:
            initial = writer.slots[total.before]
            place = writer.buffers[initial].placement
        starts[total] = initial, writer.declare(total.before, place, total.origin)
    actions = _write_actions(writer, loop, per_replica)
    carries = {}
    for total, (initial, before) in starts.items():
        after = writer.slots[total.after]
        last = total.after if per_replica else loop.totals[total]
        final = writer.declare(last, writer.buffers[before].placement, total.origin)
        carries[total] = Carry(initial, before, after, final)
    iterations = loop.pipeline.schedule.chain.micro_batches
    relays = tuple((writer.slots[v], c.before) for t, c in carries.items() for v in t.between)
    iterate = Iterate(iterations, actions, tuple(carries.values()), loop.pipeline, relays=relays)
    writer.instructions.append(iterate)
    for totals in by_ipu.values() if per_replica else ():
        _combine_replicas(writer, loop, [total for total in totals if total.terms])


def _write_actions(
    writer: Writer, loop: DraftedLoop, per_replica: bool
) -> dict[Lane, tuple[Instruction, ...]]:
    """Returns each action's instructions: its tasks, then transfers of results to other IPUs."""
    stages = loop.pipeline.stages
    carried = {new: old for total in loop.totals for old, new in itertools.pairwise(total.values)}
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


def _combine_replicas(writer: Writer, loop: DraftedLoop, totals: Sequence[Total]) -> None:
    for total in totals:
        last, result = loop.totals[total], total.terms[0].result
        is_gradient = len(total.terms) == 1 and result.is_gradient and total.collect == "sum"
        if is_gradient and writer.has_split_state(loop.operands[result.value]):
            writer.labels[last] = replace(writer.labels[last], over_replicas=True)
    least = 0 if any(writer.is_hosted(total.after) for total in totals) else _SMALLEST_BUCKET
    for how in ("sum", "gather"):
        for bucket in _buckets(
            [t for t in totals if (t.collect == "sum") == (how == "sum")], least
        ):
            lasts, ipu = [loop.totals[total] for total in bucket], bucket[0].stage.ipu
            sources = tuple(writer.locate(total.after, ipu) for total in bucket)
            targets = tuple(writer.declare(var, writer.working_place(var, ipu)) for var in lasts)
            writer.instructions.append(Exchange(how, sources, targets))
            writer.store(lasts)


def _buckets(totals: Sequence[Total], least: int) -> list[list[Total]]:
    """Groups accumulators into buckets. If `least` is 0, none exceeds the largest accumulator."""
    sizes = [size_bytes(total.after.aval) for total in totals]
    most = max(least, sum(sizes) // _BUCKETS) if least else max(sizes, default=0)
    buckets: list[list[Total]] = []
    room = 0
    for total, size in zip(totals, sizes, strict=True):
        if size > room or not buckets:
            buckets.append([])
            room = most
        buckets[-1].append(total)
        room -= size
    return buckets


def _starts(totals: Sequence[Total]) -> tuple[Op, ...]:
    """Returns the ops that initialize each accumulator, except state, which the user gives."""
    ops: list[Op] = []
    for total in totals:
        if total.collect == "max":
            made, (low,) = emit(starting_total, (), ("max", total.before.aval), origin=total.origin)
            ops += [*made, identity_op(low, total.before, origin=total.origin)]
        elif not total.is_state:
            ops += zeros_ops(total.before, origin=total.origin)
    return tuple(ops)


def _name_of(total: Total, loop: DraftedLoop, writer: Writer) -> str:
    if total.is_state:
        return writer.label(loop.operands[total.before]).name or total.terms[0].result.name
    result = next((term.result for term in total.terms if term.result.is_gradient), None)
    if result is None:
        return ""
    name = writer.label(loop.operands.get(result.value)).name or "a computed parameter"
    return name if len(total.terms) == 1 else f"{name} and {len(total.terms) - 1} more"
