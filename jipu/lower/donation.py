"""Decides which inputs each program's results take over."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jipu.lower.calls import Call, distinct_calls
from jipu.lower.devices import DeviceMap
from jipu.machines.memory import Interface
from jipu.mesh.grid import within_stage
from jipu.plan.types import Plan, Run, Task


def task_interfaces(plan: Plan, devices: DeviceMap, calls: Sequence[Call]) -> dict[Task, Interface]:
    """A program is compiled once for its devices, so it uses up only what all its calls can."""
    runs: dict[Task, tuple[Run, Hashable]] = {}
    spare: dict[Hashable, frozenset[int]] = {}
    for call in distinct_calls(calls):
        if isinstance(run := call.instruction, Run):
            key: Hashable = run.task.program, devices.groups_of(run.task.stage.ipus)
            runs.setdefault(run.task, (run, key))
            spare[key] = spare.get(key, call.spare) & call.spare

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

    return {task: interface(run, spare[key]) for task, (run, key) in runs.items()}
