"""Decides which input buffers each program's results reuse.

Liveness says what a single call may donate. A program is compiled once for many calls, so it needs
one answer that suits them all.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jipu.lower.calls import Call, Lowered, distinct_calls
from jipu.lower.devices import DeviceMap
from jipu.machines.memory import Interface
from jipu.mesh.grid import within_stage
from jipu.options import REPLICA_AXIS
from jipu.plan.types import Exchange, Plan, Run, Task

_CHUNK, _MOST_CHUNKS = 1 << 20, 16


def task_interfaces(plan: Plan, devices: DeviceMap, calls: Sequence[Call]) -> dict[Task, Interface]:
    """Returns each task's interface. A program donates only what all its calls can donate."""
    runs: dict[Task, tuple[Run, Hashable]] = {}
    donatable: dict[Hashable, frozenset[int]] = {}
    for call in distinct_calls(calls):
        if isinstance(run := call.instruction, Run):
            key: Hashable = run.task.program, devices.groups_of(run.task.stage.ipus)
            runs.setdefault(run.task, (run, key))
            donatable[key] = donatable.get(key, call.donatable) & call.donatable

    def interface(run: Run, free: frozenset[int]) -> Interface:
        inputs, outputs = ([plan.buffers[s].placement for s in side] for side in run[1:3])
        reuse = tuple(
            (output, input)
            for output, input in run.task.program.reuse
            if input in free
            and outputs[output].varies == inputs[input].varies
            and devices.resolve(outputs[output]) == devices.resolve(inputs[input])
        )
        split = (
            frozenset(i for i, p in enumerate(side) if p.spec != within_stage(p.spec))
            for side in (inputs, outputs)
        )
        return Interface(free, reuse, *split)

    return {task: interface(run, donatable[key]) for task, (run, key) in runs.items()}


def chunks_of(size: int, operands: int) -> int:
    """Returns in how many chunks the replicas sum an array of `size` bytes in place.

    XLA holds a copy of what it sums, or of only two chunks if it sums them in turn. An array is
    chunked only if it is the call's one operand.
    """
    return min(_MOST_CHUNKS, size // _CHUNK) if operands == 1 and size >= 4 * _CHUNK else 1


def in_place(exchange: Exchange, lowered: Lowered) -> list[int]:
    """Returns the positions at which an exchange's result reuses the memory of its operand.

    This is safe because a plan builds an accumulator, or a batch to scatter, for that exchange
    alone.
    """
    devices, buffers = lowered.devices, lowered.plan.buffers
    if exchange.how not in ("sum", "scatter") or not 1 < devices.width == devices.replicas:
        return []
    whole = exchange.outputs if exchange.how == "sum" else exchange.inputs
    is_split = [any(REPLICA_AXIS in names for names in buffers[s].placement.spec) for s in whole]
    return [i for i, split in enumerate(is_split) if split == (exchange.how == "scatter")]
