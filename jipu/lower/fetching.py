"""Keeps the host one task ahead of a device that works from host memory.

Dispatch is asynchronous, so a task's operands arrive while the task before it runs. With no waits
all of them would, and the device would hold the whole model.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jipu.ir.cost import size_bytes
from jipu.lower.calls import Drain, Enqueue, is_program
from jipu.lower.devices import DeviceMap
from jipu.plan.types import Iterate, Plan, Transfer, Wait

# If fewer bytes than this move to or from host memory, the host may run ahead freely.
_WORTH_WAITING = 1 << 20


def direction(instruction: Any, plan: Plan) -> str:
    """Returns "fetch" for a transfer from host memory, "store" for one to it, and else ""."""
    if not isinstance(instruction, Transfer):
        return ""
    ends = (plan.buffers[slots[0]].placement.memory for slots in instruction[:2])
    return {("host", "device"): "fetch", ("device", "host"): "store"}.get(tuple(ends), "")  # type: ignore[arg-type]


def in_phases(instructions: Sequence[Any], plan: Plan, devices: DeviceMap) -> list[list[Any]]:
    """Splits `instructions` into phases that each fetch, run and store.

    A phase starts only when the last phase but one has finished.
    """
    moved = (plan.buffers[each.outputs[0]] for each in instructions if direction(each, plan))
    if sum(size_bytes(buffer.aval) for buffer in moved) < _WORTH_WAITING:
        return [list(instructions)]
    parts: list[list[Any]] = [[]]
    has_run = has_stored = False
    for each in instructions:
        way, is_loop = direction(each, plan), isinstance(each, Iterate)
        if (has_run and way == "fetch") or (has_stored and is_program(each)) or is_loop:
            parts.append([])
            has_run = has_stored = False
        parts[-1].append(each)
        has_run |= is_program(each)
        has_stored |= has_run and way == "store"
        if is_loop:  # nothing may be fetched while the loop still holds its memory
            parts += [[Wait(each.outputs)], []]
    return [_waiting(part, plan, devices) for part in parts if part]


def _waiting(part: list[Any], plan: Plan, devices: DeviceMap) -> list[Any]:
    last = next((i for i in reversed(range(len(part))) if is_program(part[i])), None)
    if last is None:
        return part
    queue = "phases", devices.groups_of(plan.ipus_of(part[last]))
    return [Drain(queue, 1), *part, Enqueue(queue)]
