"""Builds the `Report` of a `Plan`, from the memory and time models."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from jipu.cost import placement
from jipu.cost.breakdown import batch_size, call_times, time_records
from jipu.cost.kernels import kernel_records
from jipu.cost.memory import MemoryModel
from jipu.cost.notes import notes
from jipu.cost.time import TimeModel, step_flops
from jipu.machines import modelled_rates
from jipu.options import Options
from jipu.plan.types import Pipeline, Plan
from jipu.report.report import Report
from jipu.targets import reserved_ipus


def describe(
    plan: Plan,
    options: Options,
    donated: Collection[int],
    name: str,
    device_count: int,
    time: TimeModel | None = None,
) -> Report:
    """Returns the plan's report. Pass `time` to reuse a time model that is already built."""
    groups = plan.grid.stages if plan.grid else plan.ipus
    each = plan.device_count // plan.ipus
    ipus = reserved_ipus(groups * each, options.target, options.auto_round_ipus)
    time = time or TimeModel(plan, options, donated, MemoryModel(plan, options, donated))
    model, rates = time.memory, modelled_rates(options)
    retimed = {loop: time.retimed(loop) for loop in plan.all_loops()}
    loops, when = list(retimed.values()), call_times(time, retimed)
    main = max(loops, key=lambda loop: loop.timeline.duration, default=None)
    interleavings = list(time.interleavings.values())
    stages = placement.stage_records(main.ops if main else plan.ops, main)
    flows = tuple(placement.flow_records(main)) if main else ()
    flight = max(interleavings, key=lambda each: each.schedule.modelled_seconds, default=None)
    if flight and (main is None or flight.schedule.modelled_seconds > main.timeline.duration):
        stages, flows = placement.interleaved_stage_records(flight), flight.flows
    schedules = [placement.schedule_record(loop, plan.ipus) for loop in loops]
    schedules += [flight.schedule for flight in interleavings]
    original = next((loop for loop in retimed if retimed[loop] is main), None)
    samples, tokens = batch_size(plan, original) if original else (0, 0)
    return Report(
        name=name,
        ipus=ipus,
        replicas=plan.replicas,
        pipelined=any(_overlaps(loop, plan.replicas) for loop in loops)
        or any(f.overlaps for f in interleavings),
        ops=tuple(placement.op_records(plan.ops)),
        stages=tuple(stages),
        flows=flows,
        stashes=tuple(stash for loop in loops for stash in placement.stash_records(loop)),
        schedules=tuple(replace(each, unit=rates.unit) for each in schedules),
        notes=(*notes(plan, loops, options, device_count), *plan.notes),
        target=options.target,
        memory=tuple(replace(model.record(i, when), unit=rates.unit) for i in range(ipus // each)),
        kernels=tuple(kernel_records(model.tasks, model.flats, options.outlining)),
        unmodelled=model.primitives_without_rule(),
        timed_on=rates.target,
        seconds=float(time.seconds),
        times=tuple(time_records(time, rates)),
        loops=tuple(placement.loop_record(new, time.starts[old]) for old, new in retimed.items()),
        samples=samples,
        tokens=tokens,
        working_copies=tuple(stage.id for stage in plan.copying_stages),
        collectives=time.collectives(),
        flops=step_flops(plan),
        mesh=None if options.mesh is None else placement.mesh_record(options.mesh),
    )


def _overlaps(loop: Pipeline, replicas: int) -> bool:
    chain = loop.schedule.chain
    return (
        loop.schedule.overlaps and len(set(chain.ipus)) > 1 and chain.micro_batches * replicas > 1
    )
