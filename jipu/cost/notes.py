"""Writes a report's notes, about plans that run correctly but may not be what the user meant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jipu import compat
from jipu.ir.cost import has_contraction
from jipu.ir.ops import dependents, holds, variables
from jipu.machines import modelled_rates
from jipu.options import Options
from jipu.plan.types import Instruction, Iterate, Pipeline, Plan, Run, nested
from jipu.report.text import counted, short_source

_WEIGHTS_NAMED = 3


def notes(
    plan: Plan, loops: Sequence[Pipeline], options: Options, device_count: int
) -> Iterator[str]:
    unit = modelled_rates(options).unit
    yield from _no_state(plan, options)
    yield from _repeated_draws(loops, plan.replicas)
    yield from _uncut_batch(loops, plan.replicas)
    yield from _idle_ipus(plan, loops, unit)
    yield from _idle_groups(plan, unit)
    # otherwise the plan is for another machine
    if options.target is None or options.target.kind in ("ipu", "cpu"):
        yield from shared_devices(plan, device_count)
    yield from _copied_weights(plan, unit)


def division_notes(lines: Sequence[str]) -> Iterator[str]:
    """Yields a note for each line where `reduce=None` could not use the whole batch's divisor."""
    for line in dict.fromkeys(lines):
        yield (
            f"At {short_source(line)} the loss divides by a value of each micro-batch, and not of "
            "the whole batch: that value cannot be computed ahead of the loop, or the loss is not "
            'linear in the ratio. If the mean over micro-batches is meant, say reduce="mean".'
        )


def missing_marks(plan: Plan) -> Iterator[str]:
    """Yields advice on pipelining a step that has no marks, if its loop has several layers."""
    loop = plan.main_loop()
    heavy = [op for op in loop.ops if op.phase == "forward" and has_contraction(op)] if loop else []
    if plan.ipus == 1 and (len(heavy) > 1 or any(holds(op, "scan") for op in heavy)):
        yield (
            "The model has no marks, so it is one stage. To pipeline it, put jipu.stages around "
            "its scan or jipu.stage around its layers, or give Options(auto_partition=...)."
        )


def shared_devices(plan: Plan, device_count: int) -> Iterator[str]:
    if (ipus := plan.ipus * plan.replicas) > device_count and plan.grid is None:
        yield (
            f"{ipus} virtual IPUs share {counted(device_count, 'device')}: the same numbers, with "
            "less overlap. On a CPU, jipu.configure(devices=...) makes more."
        )


def _idle_groups(plan: Plan, unit: str) -> Iterator[str]:
    if plan.grid and plan.ipus < plan.grid.stages:
        yield (
            f'The mesh\'s axis "stage" has size {plan.grid.stages}, but the step uses '
            f"{counted(plan.ipus, unit)}. The other devices idle."
        )


def _copied_weights(plan: Plan, unit: str) -> Iterator[str]:
    routes = defaultdict(list)
    for source, target in plan.transfers():
        if source.role == "weight":
            routes[source.ipu, target.ipu].append(source.name)
    for (home, reader), names in routes.items():
        more = f" and {len(names) - _WEIGHTS_NAMED} more" if len(names) > _WEIGHTS_NAMED else ""
        yield (
            f"Copied whole from {unit} {home}, where it lives, to {unit} {reader} once a step: "
            f"{', '.join(names[:_WEIGHTS_NAMED])}{more}."
        )


def _repeated_draws(loops: Sequence[Pipeline], replicas: int) -> Iterator[str]:
    for loop in loops:
        varying = dependents(loop.ops, loop.sliced)
        for op in loop.ops if loop.schedule.chain.micro_batches * replicas > 1 else ():
            keys = [var for var in variables(op.inputs) if compat.is_key(var.aval)]
            if keys and varying.isdisjoint(keys) and holds(op, "random_bits"):
                line = short_source(op.origin.source)
                yield (
                    f"Every micro-batch draws from the same key at {line}. "
                    "For a new dropout mask in each, pass the key with the batch, by position."
                )
                break


def _uncut_batch(loops: Sequence[Pipeline], replicas: int) -> Iterator[str]:
    for loop in loops:
        count = loop.schedule.chain.micro_batches * replicas
        read = loop.sliced.intersection(var for op in loop.ops for var in variables(op.inputs))
        if count > 1 and loop.ops and all(compat.is_key(var.aval) for var in read):
            yield (
                f"No array is cut for the loop that runs {short_source(loop.ops[0].origin.source)}"
                f", so its {count} micro-batches all work on the same data. If the function closes "
                "over its batch, pass the batch as an argument, by position."
            )


def _no_state(plan: Plan, options: Options) -> Iterator[str]:
    if all(buffer.role != "state" for buffer in plan.arguments):
        for name in ("shard_optimizer_state", "offload_optimizer_state"):
            if getattr(options, name):
                yield f"{name} finds no state: no argument that only an update reads comes back."
    if options.offload_weights and all(buffer.role != "weight" for buffer in plan.arguments):
        yield "offload_weights finds no weights among the arguments. Closed-over arrays stay put."
    is_offloaded = (b.role == "stash" and b.placement.memory == "host" for b in plan.buffers)
    if options.offload_stashes and not any(is_offloaded):
        yield "offload_stashes finds nothing that waits for a backward pass of a micro-batch."


def _idle_ipus(plan: Plan, loops: Sequence[Pipeline], unit: str) -> Iterator[str]:
    used = {stage.ipu for loop in loops for stage in loop.stages}
    if used and (idle := sorted(set(range(max(used))) - used)):
        yield (
            f"No stage of a micro-batch loop is on {unit} {', '.join(map(str, idle))}. "
            f"{unit}s are numbered from 0, and a gap still takes a device."
        )
    is_training = any(op.transposed for op in plan.ops)
    if not loops and not is_training and any(map(_takes_one_at_a_time, plan.instructions)):
        yield (
            "In a loop across stages only one stage works at a time. Put jipu.pipeline around "
            "the function that holds the loop, so that micro-batches take turns."
        )
    if not loops and is_training and plan.ipus > 1:
        yield (
            "With jax.grad the stages run one after another. "
            "jipu.value_and_grad cuts the batch into micro-batches, which overlap."
        )


def _takes_one_at_a_time(loop: Instruction) -> bool:
    if not isinstance(loop, Iterate) or any(getattr(x, "in_flight", 0) for x in nested([loop])):
        return False
    return len({each.task.stage.ipu for each in nested([loop]) if isinstance(each, Run)}) > 1
