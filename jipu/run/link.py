"""Resolves a plan, once, into calls on numbered slots: what to compile, donate and free."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jipu.plan.types import Exchange, Instruction, Iterate, Plan, Program, Run, Task, Transfer
from jipu.run.compile import Unit
from jipu.run.devices import Layout

_SAME = Program("exchange", lambda *values: values, ())
_EXCHANGES = {
    "sum": Program("sum_replicas", lambda *values: [x.sum(0, x.dtype) for x in values], ()),
    # The array is the same, and XLA moves its parts to where the result's sharding says.
    "gather": _SAME,
    "scatter": _SAME,
}


class Call(NamedTuple):
    instruction: Instruction
    target: Any  # a `Unit`; for an `Iterate`, its `Linked` plan; else None
    inputs: tuple[int, ...]
    outputs: Sequence[int]
    spare: frozenset[int]  # positions of the inputs that are owned and not needed again
    frees: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Linked:
    plan: Plan
    donated: frozenset[int]  # the arguments that the plan may use up
    calls: tuple[Call, ...]
    results: tuple[int, ...]
    borrowed: frozenset[int]  # positions of the results whose buffer someone else also holds

    def units(self) -> Iterator[Unit]:
        for call in self.calls:
            if isinstance(call.target, Linked):
                yield from call.target.units()
            elif call.target is not None:
                yield call.target


def link(plan: Plan, layout: Layout, donated: Collection[int]) -> Linked:
    instructions, results = _without_idle_transfers(plan, layout)
    borrowed = {*range(plan.argument_count), *plan.constants} - set(donated)
    needed_later = set(results)
    spares, frees = [], []
    for instruction in reversed(instructions):
        inputs = instruction.inputs
        dying = set(inputs) - needed_later
        owned = dying - borrowed
        if len(set(inputs)) < len(inputs):
            owned = {slot for slot in owned if inputs.count(slot) == 1}
        spares.append(frozenset(i for i, slot in enumerate(inputs) if slot in owned))
        frees.append((*dying, *(slot for slot in instruction.outputs if slot not in needed_later)))
        needed_later |= dying
    spares.reverse()
    frees.reverse()

    units = _task_units(plan, layout, instructions, spares)
    calls = []
    for instruction, spare, free in zip(instructions, spares, frees, strict=True):
        inputs, outputs = instruction.inputs, instruction.outputs
        target: Any = None
        if isinstance(instruction, Run):
            target, input_order, output_order = units[instruction.task]
            inputs, outputs = (
                tuple(inputs[i] for i in input_order),
                [outputs[i] for i in output_order],
            )
        elif isinstance(instruction, Exchange):
            target = _unit(_EXCHANGES[instruction.how], instruction, plan, layout)
        elif isinstance(instruction, Iterate):
            target = link(instruction.plan, layout, range(len(inputs) - len(outputs), len(inputs)))
        calls.append(Call(instruction, target, inputs, outputs, spare, free))

    first_use = {slot: position for position, slot in reversed(list(enumerate(results)))}
    shared = (i for i, slot in enumerate(results) if slot in borrowed or first_use[slot] != i)
    return Linked(plan, frozenset(donated), tuple(calls), results, frozenset(shared))


def _without_idle_transfers(plan: Plan, layout: Layout) -> tuple[list[Any], tuple[int, ...]]:
    """Where two IPUs share devices, a transfer's two buffers are one."""
    same: dict[int, int] = {}
    kept = []
    for instruction in plan.instructions:
        if same:
            instruction = instruction._replace(
                inputs=tuple(same.get(s, s) for s in instruction.inputs)
            )  # type: ignore[arg-type]
        if isinstance(instruction, Transfer):
            source, target = instruction.inputs[0], instruction.outputs[0]
            if layout.sharding(plan.buffers[source]) == layout.sharding(plan.buffers[target]):
                same[target] = source
                continue
        kept.append(instruction)
    return kept, tuple(same.get(slot, slot) for slot in plan.results)


def _task_units(
    plan: Plan, layout: Layout, instructions: Sequence[Any], spares: Sequence[frozenset[int]]
) -> dict[Task, tuple[Unit, list[int], list[int]]]:
    """A program donates an input only if all its calls can, so that it is compiled once."""
    plain: dict[Task, Unit] = {}
    always_spare: dict[Task, frozenset[int]] = {}
    for run, spare in zip(instructions, spares, strict=True):
        if isinstance(run, Run):
            if run.task not in plain:
                plain[run.task] = _unit(run.task.program, run, plan, layout)
            always_spare[run.task] = always_spare.get(run.task, spare) & spare
    donatable: dict[Unit, frozenset[int]] = {}
    for task, unit in plain.items():
        donatable[unit] = donatable.get(unit, always_spare[task]) & always_spare[task]

    units = {}
    for task, unit in plain.items():
        reuse = tuple(
            (output, input)
            for output, input in task.program.reuse
            if input in donatable[unit] and _same_place(unit.outputs[output], unit.inputs[input])
        )
        unit = replace(unit, reuse=reuse)
        units[task] = unit, unit.input_order, unit.output_order
    return units


def _unit(program: Program, instruction: Run | Exchange, plan: Plan, layout: Layout) -> Unit:
    inputs = [plan.buffers[slot] for slot in instruction.inputs]
    outputs = [plan.buffers[slot] for slot in instruction.outputs]
    is_run = isinstance(instruction, Run)
    ipu = instruction.task.stage.ipu if isinstance(instruction, Run) else outputs[0].ipu
    return Unit(
        program,
        layout.devices_of(ipu),
        tuple(map(layout.struct, inputs)),
        tuple(map(layout.struct, outputs)),
        replicas=plan.replicas if is_run and instruction.task.per_replica else 1,  # type: ignore[union-attr]
        per_replica=tuple(i for i, buffer in enumerate(inputs) if buffer.per_replica),
    )


def _same_place(first: Any, second: Any) -> bool:
    return (first.shape, first.sharding) == (second.shape, second.sharding)
