"""Rewrites a plan so that it does not copy weights or caches needlessly.

`send_once` hoists invariant transfers out of sequential loops, and `take_over_stacks` lets the
stages update the shards of a cache in place.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from jax.extend.core import Var

from jipu.ir.convert import as_function, identity_op
from jipu.ir.cost import Work
from jipu.ir.ops import Origin, Region, Stage
from jipu.plan.types import (
    Buffer,
    Exchange,
    Instruction,
    Iterate,
    Plan,
    Program,
    Run,
    Task,
    Transfer,
    nested,
)


def send_once(plan: Plan) -> Plan:
    """Hoists the transfers that every iteration would repeat, such as a tied embedding's."""

    def hoisted(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
        for loop in instructions:
            if not isinstance(loop, Iterate) or _holds_pipeline(loop):
                yield loop
                continue
            changing, actions = {carry.before for carry in loop.carries}, {}
            for lane, action in loop.actions.items():
                kept = []
                for each in hoisted(action):
                    if changing.isdisjoint(each.inputs) and is_between_devices(each):
                        yield each
                    else:
                        changing.update(each.outputs)
                        kept.append(each)
                actions[lane] = tuple(kept)
            yield replace(loop, actions=actions)

    def is_between_devices(each: Instruction) -> bool:
        memories = {plan.buffers[slot].placement.memory for slot in (*each.inputs, *each.outputs)}
        return isinstance(each, Transfer | Exchange) and memories == {"device"}

    return replace(plan, instructions=tuple(hoisted(plan.instructions)))


def take_over_stacks(plan: Plan, donated: Collection[int]) -> Plan:
    """Lets the stages donate the shards of a donated or carried cache that is only unstacked.

    The caller's array would outlive its shards, and JAX 0.10 crashes if it is then used. So the
    array is first donated to an identity program, whose result is unstacked instead.
    """
    loops = [each for each in plan.walk() if isinstance(each, Iterate)]
    reads = Counter([*plan.results, *(slot for each in plan.walk() for slot in each.inputs)])
    reads.update(carry.after for loop in loops for carry in loop.carries)
    carried = (c.before for loop in loops if not loop.in_flight for c in loop.carries)
    donatable, buffers = {*donated, *carried}, list(plan.buffers)

    def taking_over(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
        for each in instructions:
            is_cut = isinstance(each, Exchange) and each.how == "unstack"
            is_cut = is_cut and buffers[each.inputs[0]].placement.memory == "device"
            if isinstance(each, Iterate):
                actions = {lane: tuple(taking_over(a)) for lane, a in each.actions.items()}
                each = replace(each, actions=actions)
            elif is_cut and (stack := each.inputs[0]) in donatable and reads[stack] == 1:
                owned = (len(buffers),)
                buffers.append(buffers[stack])
                yield Run(_taking_over(buffers[stack]), each.inputs, owned)
                each = Exchange("unstack", owned, each.outputs)
            yield each

    instructions = tuple(taking_over(plan.instructions))
    return replace(plan, buffers=tuple(buffers), instructions=instructions)


def _holds_pipeline(loop: Iterate) -> bool:
    return any(isinstance(each, Iterate) and each.pipeline for each in nested([loop]))


def _taking_over(stack: Buffer) -> Task:
    op = identity_op(given := Var(stack.aval), origin=Origin())
    region = Region((given,), (op,), op.outputs)
    program = Program("take_over", as_function(region), ((0, 0),), Work())
    stage = Stage(stack.ipu, stack.ipu, group=stack.placement.ipus)
    return Task(program, stage, "outer", per_replica=False, region=region)
