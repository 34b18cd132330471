"""Writes a drafted micro-batch loop into a plan, as one `Iterate` and what surrounds it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jax.extend.core import Var

from jipu.ir.convert import emit, identity_op, zeros_ops
from jipu.ir.ops import Op
from jipu.plan.actions import by_lane, waiting_values
from jipu.plan.drafts import Draft, interfaces
from jipu.plan.loop import DraftedLoop
from jipu.plan.totals import Total
from jipu.plan.types import Carry, Exchange, Instruction, Iterate
from jipu.plan.writer import Label, Writer
from jipu.schedule.actions import Lane
from jipu.trace.loop_primitive import starting_total


def write_loop(writer: Writer, loop: DraftedLoop, per_replica: bool) -> None:
    """Scatters the batch, runs the schedule from zeroed totals, and combines the replicas."""
    for whole, part in loop.scattered.items():
        source = writer.result(whole)
        writer.labels[part] = Label("input")
        target = writer.declare(part, writer.working_place(part, writer.buffers[source].ipu, True))
        writer.instructions.append(Exchange("scatter", (source,), (target,)))
    by_ipu = defaultdict(list)
    for total, last in loop.totals.items():
        by_ipu[total.stage.ipu].append(total)
        label = Label("sum", _name_of(total, loop, writer))
        writer.labels.update(dict.fromkeys((total.before, total.after, last), label))
    zeroing = [Draft(own[0].stage, "outer", _starts(own)) for own in by_ipu.values()]
    zeroing = [draft for draft in zeroing if draft.ops]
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
    trips = loop.pipeline.schedule.chain.micro_batches
    writer.instructions.append(Iterate(trips, actions, tuple(carries.values()), loop.pipeline))
    for totals in by_ipu.values() if per_replica else ():
        _combine_replicas(writer, {total: loop.totals[total] for total in totals if total.terms})


def _write_actions(
    writer: Writer, loop: DraftedLoop, per_replica: bool
) -> dict[Lane, tuple[Instruction, ...]]:
    """Each action's tasks, and after them the transfers of what they make for other IPUs."""
    stages, carried = loop.pipeline.stages, {total.after: total.before for total in loop.totals}
    regions = dict(zip(loop.drafts, interfaces(loop.drafts, carried), strict=True))
    turns_at_once = loop.pipeline.schedule.turns_at_once
    waiting = waiting_values(by_lane(loop.drafts), len(stages) - 1, turns_at_once)
    writer.stashed = {(var, stages[position].ipu) for var, position in waiting}
    made = {var for region in regions.values() for var in region.outputs}
    read_on: dict[Var, dict[int, None]] = defaultdict(dict)
    lanes = defaultdict(list)
    for draft, region in regions.items():
        lanes[draft.lane].append(draft)
        for var in region.inputs:
            read_on[var][draft.stage.ipu] = None
            if var not in made:  # it is sent once, ahead of the loop
                writer.locate(var, draft.stage.ipu)

    actions = {}
    for lane in loop.pipeline.schedule.lanes:
        with writer.block() as action:
            for draft in lanes[lane]:
                writer.run(draft, regions[draft], per_replica, carried)
            for var in (var for draft in lanes[lane] for var in regions[draft].outputs):
                for ipu in read_on[var]:
                    writer.locate(var, ipu)
        if action:
            actions[lane] = tuple(action)
    writer.stashed = set()
    return actions


def _combine_replicas(writer: Writer, totals: Mapping[Total, Var]) -> None:
    for how in ("sum", "gather"):
        if chosen := [t for t in totals if (t.collect == "sum") == (how == "sum")]:
            sources = tuple(writer.slots[total.after] for total in chosen)
            targets = tuple(
                writer.declare(totals[t], writer.working_place(totals[t], t.stage.ipu))
                for t in chosen
            )
            writer.instructions.append(Exchange(how, sources, targets))


def _starts(totals: Sequence[Total]) -> tuple[Op, ...]:
    """Ops that make each total's first value, except for state, which the user gives."""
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
