"""When each of a plan's buffers lives, and what each task may do with its inputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jipu.machines.memory import Interface
from jipu.plan.types import Buffer, Iterate, Plan, Run, Task, Wait


@dataclass(frozen=True, eq=False)
class Lives:
    """A plan with one trip of each iterated plan written out. Times are positions in it."""

    buffers: Sequence[Buffer]
    instructions: Sequence[Any]
    results: Sequence[int]
    born: Sequence[int]  # -1 for arguments and constants
    last_read: Sequence[int]  # past the end for what outlives the step
    interfaces: dict[Task, Interface]


def lives(plan: Plan, donated: Collection[int], frees_arguments: bool) -> Lives:
    """Without `frees_arguments`, a donated argument lives on unless a result takes its memory."""
    buffers = list(plan.buffers)
    instructions: list[Any] = []
    results = _write_out(plan, list(range(len(buffers))), buffers, instructions)
    end = len(instructions)
    born, last_read = [-1] * len(buffers), [end] * len(buffers)
    for time, instruction in enumerate(instructions):
        for slot in instruction.inputs:
            last_read[slot] = time
        for slot in instruction.outputs:
            born[slot] = last_read[slot] = time
    donated = set(donated)
    for slot in (*results, *(s for s, time in enumerate(born) if time < 0 and s not in donated)):
        last_read[slot] = end

    interfaces = _interfaces(buffers, instructions, last_read)
    for slot in donated if not frees_arguments else ():
        reader = instructions[last_read[slot]] if last_read[slot] < end else None
        reuse = interfaces[reader.task].reuse if isinstance(reader, Run) else ()
        if not any(reader.inputs[position] == slot for _, position in reuse):  # type: ignore[union-attr]
            last_read[slot] = end
    return Lives(buffers, instructions, results, born, last_read, interfaces)


def _write_out(
    plan: Plan, slots: list[int], buffers: list[Buffer], written: list[Any]
) -> list[int]:
    """Appends the instructions of `plan`, whose buffers have the numbers in `slots`."""
    renumbered = slots != list(range(len(slots)))
    for instruction in plan.instructions:
        if renumbered:
            instruction = instruction._replace(
                inputs=tuple(slots[slot] for slot in instruction.inputs),
                outputs=[slots[slot] for slot in instruction.outputs],  # type: ignore[arg-type]
            )
        if not isinstance(instruction, Iterate):
            written.append(instruction)
            continue
        body, first = instruction.plan, len(buffers)
        buffers += body.buffers[body.argument_count :]
        inner = [*instruction.inputs, *range(first, len(buffers))]
        results = _write_out(body, inner, buffers, written)
        # The next trip reads the fixed operands again.
        written.append(Wait(instruction.inputs[: len(instruction.inputs) - len(results)]))
        for output, result in zip(instruction.outputs, results, strict=True):
            slots[slots.index(output)] = result
            buffers[output] = _nothing(buffers[output])
        renumbered = True
    return [slots[slot] for slot in plan.results]


def _nothing(buffer: Buffer) -> Buffer:
    return Buffer(buffer.aval.update(shape=(0,)), buffer.ipu, buffer.role)


def _interfaces(
    buffers: Sequence[Buffer], instructions: Sequence[Any], last_read: Sequence[int]
) -> dict[Task, Interface]:
    """A program is compiled once for an IPU, so it uses up only what all its calls there can."""
    spare: dict[tuple[Any, int], Collection[int]] = {}
    first_runs: dict[Task, Run] = {}
    for time, run in enumerate(instructions):
        if isinstance(run, Run):
            first_runs.setdefault(run.task, run)
            key, inputs = (run.task.program, run.task.stage.ipu), run.inputs
            positions = spare.get(key, range(len(inputs)))
            spare[key] = [i for i in positions if last_read[inputs[i]] == time]
            if len(set(inputs)) < len(inputs):
                spare[key] = [i for i in spare[key] if inputs.count(inputs[i]) == 1]

    def split(slots: Sequence[int]) -> frozenset[int]:
        return frozenset(i for i, slot in enumerate(slots) if buffers[slot].split_axis is not None)

    interfaces = {}
    for task, run in first_runs.items():
        free = frozenset(spare[task.program, task.stage.ipu])
        inputs, outputs = split(run.inputs), split(run.outputs)  # type: ignore[assignment]
        reuse = tuple(
            (o, i) for o, i in task.program.reuse if i in free and (o in outputs) == (i in inputs)
        )
        interfaces[task] = Interface(free, reuse, inputs, outputs)  # type: ignore[arg-type]
    return interfaces
