"""Runs the passes that turn a `Plan` into the calls of a `Lowered`.

They hoist invariant transfers, remove those that shared devices make needless, fuse tasks, order
the calls, and decide what each call donates and frees.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from jipu.lower.ahead import send_once, take_over_stacks
from jipu.lower.calls import Lowered
from jipu.lower.devices import DeviceMap
from jipu.lower.donation import task_interfaces
from jipu.lower.fuse import fuse_tasks
from jipu.lower.liveness import write_calls
from jipu.lower.stacks import fold_stacks
from jipu.machines.machine import Machine
from jipu.plan.types import Carry, Exchange, Instruction, Iterate, Plan, Transfer


def lower(
    plan: Plan,
    devices: DeviceMap,
    machine: Machine,
    donated: Collection[int],
    *,
    fuses_loops: bool = True,
) -> Lowered:
    """Returns the calls that run `plan`. They may overwrite the `donated` arguments."""
    plan = without_idle_transfers(fold_stacks(send_once(plan), devices), devices)
    plan = take_over_stacks(fuse_tasks(plan, devices, machine, fuses_loops), donated)
    plan, calls = write_calls(plan, devices, machine, donated)
    return Lowered(plan, devices, frozenset(donated), calls, task_interfaces(plan, devices, calls))


def without_idle_transfers(plan: Plan, devices: DeviceMap) -> Plan:
    """Removes each transfer whose two ends are the same memory, and merges its buffers."""
    same: dict[int, int] = {}

    def is_idle(*slots: int) -> bool:
        return len({devices.resolve(plan.buffers[slot].placement) for slot in slots}) == 1

    def kept(instructions: Iterable[Instruction]) -> tuple[Instruction, ...]:
        done: list[Instruction] = []
        for each in instructions:
            if isinstance(each, Iterate):
                actions = {lane: kept(action) for lane, action in each.actions.items()}
                carries = tuple(Carry(*(same.get(slot, slot) for slot in c)) for c in each.carries)
                done.append(replace(each, actions=actions, carries=carries))
                continue
            each = each._replace(inputs=tuple(same.get(slot, slot) for slot in each.inputs))
            if isinstance(each, Transfer | Exchange) and each.how in ("transfer", "reshard"):
                pairs = dict(zip(each.outputs, each.inputs, strict=True))
                same.update(pair for pair in pairs.items() if is_idle(*pair))
                if not (pairs := {new: old for new, old in pairs.items() if new not in same}):
                    continue
                each = each._replace(inputs=tuple(pairs.values()), outputs=tuple(pairs))
            done.append(each)
        return tuple(done)

    instructions = kept(plan.instructions)
    results = tuple(same.get(slot, slot) for slot in plan.results)
    return replace(plan, instructions=instructions, results=results)
