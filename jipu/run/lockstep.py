"""Orders a plan for transfers that make both devices wait, as those between processes do.

A plan sends a value just before it is read, which would queue the transfer behind the sender's
later work. Here every instruction gets the time at which it would start if the stages were
balanced, and a value is sent as soon as it is made. Each device keeps the order of its own tasks.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from fractions import Fraction
from typing import Any

from jipu.plan.types import Instruction, Iterate, Plan, Run, Transfer, Wait
from jipu.run.devices import Layout

_BEATS = {"forward": 1, "backward": 2, "forward_backward": 3}
_SPLIT_BEATS = _BEATS | {"backward": 1, "forward_backward": 2, "weight_gradient": 1}
_INSTANT = Fraction(1, 1000)


def in_lockstep(plan: Plan, layout: Layout) -> Plan:
    tasks_in = Counter(filter(None, map(_action, plan.instructions)))
    beats = _SPLIT_BEATS if any(kind == "weight_gradient" for kind, *_ in tasks_in) else _BEATS
    ready: dict[int, Fraction] = defaultdict(Fraction)
    free: dict[Any, Fraction] = defaultdict(Fraction)
    made_in_loop: set[int] = set()
    timed: list[tuple[Fraction, bool, Instruction]] = []
    group: list[Instruction] = []  # waits and outer transfers stay with what follows them
    for instruction in plan.instructions:
        if isinstance(instruction, Transfer) and instruction.inputs[0] in made_in_loop:
            ready[instruction.outputs[0]] = ready[instruction.inputs[0]]
            timed.append((ready[instruction.inputs[0]], False, instruction))
            continue
        if isinstance(instruction, Iterate):
            instruction = instruction._replace(plan=in_lockstep(instruction.plan, layout))
        group.append(instruction)
        if isinstance(instruction, Transfer | Wait):
            continue

        places = {layout.devices_of(ipu) for ipu in _ipus(instruction, plan)}
        awaited = [ready[slot] for member in group for slot in member.inputs]
        start = max([*awaited, *(free[place] for place in places)])
        end = start + _INSTANT
        if action := _action(instruction):
            end = start + Fraction(beats[action[0]], tasks_in[action])
            made_in_loop.update(instruction.outputs)
        ready |= {slot: end for member in group for slot in member.outputs}
        free |= dict.fromkeys(places, end)
        timed += [(start, True, member) for member in group]
        group = []
    ordered = [instruction for *_, instruction in sorted(timed, key=lambda entry: entry[:2])]
    return replace(plan, instructions=(*ordered, *group))


def _action(instruction: Instruction) -> tuple[Any, ...] | None:
    if isinstance(instruction, Run) and instruction.micro_batch is not None:
        return instruction.task.kind, instruction.task.stage.id, instruction.micro_batch
    return None


def _ipus(instruction: Instruction, plan: Plan) -> range | list[int]:
    if isinstance(instruction, Run):
        return [instruction.task.stage.ipu]
    if isinstance(instruction, Iterate):
        return range(plan.ipus)
    return [plan.buffers[slot].ipu for slot in instruction.outputs]
