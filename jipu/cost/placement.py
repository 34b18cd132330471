"""Builds the report's records of where and when ops and stages run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jipu import compat
from jipu.cost.interleaving import Interleaving
from jipu.frontend.marks import mark_p, read_scopes
from jipu.ir.convert import called_jaxpr, is_identity, is_library_call
from jipu.ir.cost import size_bytes
from jipu.ir.ops import FIRST_STAGE, Op, Origin, inner_code
from jipu.machines.wiring import device_numbers
from jipu.options import REPLICA_AXIS, STAGE_AXIS
from jipu.plan.types import Pipeline
from jipu.report.records import (
    ActionRecord,
    FlowRecord,
    LoopRecord,
    MeshRecord,
    OpRecord,
    ScheduleRecord,
    StageRecord,
    StashRecord,
)
from jipu.schedule.simulate import Costs, simulate


def op_records(ops: Sequence[Op]) -> Iterator[OpRecord]:
    """Yields a record for each op, and for each equation inside it."""
    for op in ops:
        if not is_identity(op):
            stage = op.stage or FIRST_STAGE
            for name, origin, again in _equations(op.operation.eqn, op.origin, own_sources=True):
                phase = "recompute" if again and op.phase == "backward" else op.phase
                yield OpRecord(name, origin.scope, origin.source, stage.id, stage.ipu, phase)


def _equations(eqn: Any, origin: Origin, own_sources: bool) -> Iterator[tuple[str, Origin, bool]]:
    """Yields each primitive's name and origin, and whether `jax.checkpoint` recomputes it."""
    if called_jaxpr(eqn) is None and eqn.primitive is not mark_p:
        yield eqn.primitive.name, origin, False
    own_sources &= not is_library_call(eqn)
    for inner in (inner for jaxpr in inner_code(eqn) for inner in jaxpr.jaxpr.eqns):
        names = compat.name_stack(inner)[0]
        scope = "/".join(filter(None, (origin.scope, *read_scopes(names).path)))
        traceback = inner.source_info.traceback if own_sources else origin.traceback
        for name, at, again in _equations(inner, Origin(scope, traceback), own_sources):
            yield name, at, again or "rematted_computation" in names


def stage_records(ops: Sequence[Op], loop: Pipeline | None) -> Iterator[StageRecord]:
    """Yields a record for each stage of `loop`, or of the whole step if `loop` is None."""
    members = defaultdict(list)
    for op in ops:
        if not is_identity(op) and (loop is None or op.phase == "forward"):
            members[op.stage].append(op)
    seconds: Counter[Any] = Counter()
    if loop is not None:
        for (kind, position), duration in loop.costs.durations.items():
            seconds[loop.stages[position], kind == "F"] += duration  # type: ignore[assignment]
    for stage in sorted(set(loop.stages) if loop else filter(None, members)):
        own = members[stage]
        source = stage.source or (own[0].origin.source if own else "")
        times = float(seconds[stage, True]), float(seconds[stage, False])
        yield StageRecord(stage.id, stage.ipu, stage.name, source, len(own), *times)


def interleaved_stage_records(flight: Interleaving) -> Iterator[StageRecord]:
    seconds: dict[int, float] = defaultdict(float)
    for stage, duration in flight.seconds.items():
        seconds[stage.id] += duration
    for record in stage_records([op for op in flight.ops if op.stage and not op.stage.group], None):
        yield replace(record, modelled_forward_seconds=seconds[record.id])


def flow_records(loop: Pipeline) -> Iterator[FlowRecord]:
    sizes: Counter[tuple[int, int, str]] = Counter()
    for (kind, source, target), size in loop.flows.items():
        phase = "forward" if kind == "F" else "backward"
        sizes[loop.stages[source].id, loop.stages[target].id, phase] += size
    return (FlowRecord(*route, size) for route, size in sorted(sizes.items()))


def stash_records(loop: Pipeline) -> Iterator[StashRecord]:
    for stash in loop.stashes:
        aval, depth = stash.aval, stash.depth
        size = depth * size_bytes(aval)
        yield StashRecord(
            stash.stage.id, aval.shape, str(aval.dtype), depth, size, stash.origin.source
        )


def schedule_record(loop: Pipeline, ipus: int) -> ScheduleRecord:
    schedule, timeline = loop.schedule, loop.timeline
    grid = simulate(schedule, Costs(dict.fromkeys(loop.costs.durations, 1))).spans
    rows = (
        tuple(
            ActionRecord(
                a.kind, loop.stages[a.stage].id, a.micro_batch, int(grid[a][0]), *timeline.spans[a]
            )
            for a in schedule.rows.get(ipu, ())
            if a[:2] in loop.costs.durations
        )
        for ipu in range(ipus)
    )
    count = schedule.chain.micro_batches
    return ScheduleRecord(schedule.name, count, tuple(rows), timeline.duration, timeline.bubble)


def loop_record(loop: Pipeline, start: float) -> LoopRecord:
    tables = loop.costs.durations, loop.costs.delays
    durations, delays = (tuple((*lane, float(x)) for lane, x in each.items()) for each in tables)
    return LoopRecord(float(start), durations, delays)


def with_times(loop: Pipeline, record: LoopRecord | None) -> Pipeline:
    """Returns `loop` with the times in a saved report. An older file has none."""
    if record is None:
        return loop
    tables = record.durations, record.delays
    return replace(loop, costs=Costs(*({(k, at): x for k, at, x in each} for each in tables)))


def mesh_record(mesh: Mesh | AbstractMesh) -> MeshRecord:
    own = [mesh.axis_names.index(name) for name in (STAGE_AXIS, REPLICA_AXIS) if name in mesh.shape]
    numbers = np.moveaxis(device_numbers(mesh), own, range(len(own)))
    stages = numbers.reshape(mesh.shape[STAGE_AXIS], mesh.shape.get(REPLICA_AXIS, 1), -1).tolist()
    groups = tuple(tuple(map(tuple, replicas)) for replicas in stages)
    return MeshRecord(tuple(mesh.shape.items()), groups, not isinstance(mesh, Mesh))
