"""Rewrites a plan so that it does not copy weights or caches needlessly.

`send_once` hoists invariant transfers out of sequential loops, and `take_over_stacks` lets the
stages update the shards of a cache in place.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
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
    """Lets the stages donate the shards of a donated or carried stack that is only unstacked.

    The caller's array would outlive its shards, and JAX 0.10 crashes if it is then used. So the
    array is first donated to an identity program, whose result is unstacked instead.
    """
    loops = [each for each in plan.walk() if isinstance(each, Iterate)]
    reads = Counter([*plan.results, *(slot for each in plan.walk() for slot in each.inputs)])
    reads.update(carry.after for loop in loops for carry in loop.carries)
    carried = (c.before for loop in loops if not loop.in_flight for c in loop.carries)
    donatable, buffers = {*donated, *carried}, list(plan.buffers)

    def is_taken_over(each: Instruction) -> bool:
        if not (isinstance(each, Exchange) and each.how == "unstack"):
            return False
        stack = each.inputs[0]
        is_on_device = buffers[stack].placement.memory == "device"
        return is_on_device and stack in donatable and reads[stack] == 1

    def taking_over(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
        stacks = defaultdict(list)  # one call takes over all those that are on the same IPUs
        for stack in (each.inputs[0] for each in instructions if is_taken_over(each)):
            stacks[buffers[stack].placement.ipus].append(stack)
        owned: dict[int, int] = {}
        for each in instructions:
            if isinstance(each, Iterate):
                actions = {lane: tuple(taking_over(a)) for lane, a in each.actions.items()}
                each = replace(each, actions=actions)
            elif is_taken_over(each):
                if given := stacks.pop(buffers[each.inputs[0]].placement.ipus, None):
                    owned.update(zip(given, itertools.count(len(buffers))))
                    buffers.extend(taken := [buffers[stack] for stack in given])
                    yield Run(_taking_over(taken), tuple(given), tuple(owned[x] for x in given))
                each = Exchange("unstack", (owned[each.inputs[0]],), each.outputs)
            yield each

    instructions = tuple(taking_over(plan.instructions))
    return replace(plan, buffers=tuple(buffers), instructions=instructions)


def _holds_pipeline(loop: Iterate) -> bool:
    return any(isinstance(each, Iterate) and each.pipeline for each in nested([loop]))


def _taking_over(stacks: Sequence[Buffer]) -> Task:
    given = tuple(Var(stack.aval) for stack in stacks)
    ops = tuple(identity_op(var, origin=Origin()) for var in given)
    region = Region(given, ops, tuple(op.outputs[0] for op in ops))
    reuse = tuple((i, i) for i in range(len(stacks)))
    program = Program("take_over", as_function(region), reuse, Work())
    stage = Stage(stacks[0].ipu, stacks[0].ipu, group=stacks[0].placement.ipus)
    return Task(program, stage, "outer", per_replica=False, region=region)
