"""Keeps optimizer state in host memory, and on its IPU only around the tasks that use it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from jipu.plan.types import Iterate, Plan, Transfer


def offload(plan: Plan) -> Plan:
    """`plan`, fetching state just before it is first read and storing it once it is last read."""
    buffers = list(plan.buffers)
    for slot, buffer in enumerate(plan.arguments):
        buffers[slot] = replace(buffer, on_host=buffer.role == "state")
    last_use = {
        slot: position
        for position, instruction in enumerate(plan.instructions)
        for slot in (*instruction.inputs, *instruction.outputs)
    }
    finished = defaultdict(list)
    for slot in dict.fromkeys(plan.results):
        if buffers[slot].role == "state" and slot in last_use:
            finished[last_use[slot]].append(slot)

    instructions: list[Any] = []
    twins: dict[int, int] = {}

    def located(slot: int, on_host: bool) -> int:
        if buffers[slot].on_host == on_host:
            return slot
        if slot not in twins:
            twins[slot] = len(buffers)
            buffers.append(replace(buffers[slot], on_host=on_host))
            instructions.append(Transfer((slot,), range(twins[slot], len(buffers))))
        return twins[slot]

    hosted = {slot for slot, buffer in enumerate(plan.arguments) if buffer.role == "state"}
    for position, instruction in enumerate(plan.instructions):
        wanted = [False] * len(instruction.inputs)
        if isinstance(instruction, Iterate):
            body = offload(instruction.plan)
            instruction = instruction._replace(plan=body)
            wanted = [buffer.on_host for buffer in body.arguments]
            for slot, result in zip(instruction.outputs, body.results, strict=True):
                buffers[slot] = replace(buffers[slot], on_host=body.buffers[result].on_host)
            hosted.update(slot for slot in instruction.outputs if buffers[slot].on_host)
        if any(wanted) or not hosted.isdisjoint(instruction.inputs):
            inputs = tuple(map(located, instruction.inputs, wanted))
            instruction = instruction._replace(inputs=inputs)  # type: ignore[arg-type]
        instructions.append(instruction)
        for slot in finished.get(position, ()):
            located(slot, on_host=True)
    results = tuple(located(s, True) if buffers[s].role == "state" else s for s in plan.results)
    return replace(plan, buffers=tuple(buffers), instructions=tuple(instructions), results=results)
