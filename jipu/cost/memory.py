"""Predicts what each IPU holds in memory, as a pure function of a plan and its options.

Each distinct program is analysed once, and the result is replayed over the lowered calls.
`peaks` is the cheap answer, for searches; `MemoryModel.record` is the full one.
"""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from jipu import machines
from jipu.cost.levels import Levels, Moment
from jipu.cost.names import layer_name
from jipu.ir.cost import size_bytes
from jipu.ir.ops import Origin
from jipu.ir.primitives import KNOWN
from jipu.lower.calls import Lowered, distinct_calls, is_program
from jipu.lower.devices import DeviceMap
from jipu.lower.liveness import shard_bases
from jipu.lower.passes import lower
from jipu.machines.flat import Flat, flat_form, origin_of
from jipu.machines.machine import Machine
from jipu.machines.memory import Footprint, Scratch, TaskPeak, tile_bytes
from jipu.mesh.grid import within_stage
from jipu.mesh.spmd import on_one_device
from jipu.options import REPLICA_AXIS, STAGE_AXIS, Options
from jipu.plan.types import Buffer, Exchange, Plan, Program, Run, Task, Transfer
from jipu.report.memory import CATEGORIES, BufferRecord, CurvePoint, MemoryRecord

_Span: TypeAlias = tuple[float, float]
# Gives the modelled start and end of a program, for a micro-batch.
When: TypeAlias = Callable[[Run | Exchange, int | None], _Span]

_CURVE_POINTS = 200
_CATEGORY_OF_ROLE = {
    "weight": "weights",
    "state": "optimizer_state",
    "input": "inputs",
    "constant": "inputs",
    "sum": "gradient_sums",
    "stash": "stashes",
    "activation": "activations",
}


class Peak(NamedTuple):
    """Holds one IPU's peak in bytes, both overall and on its fullest tile."""

    total: int
    max_tile: int


def peaks(plan: Plan, options: Options, donated: Collection[int] = ()) -> tuple[Peak, ...]:
    """Returns the peak of each IPU of a replica. `donated` has positions of arguments."""
    model = MemoryModel(plan, options, donated)
    return tuple(model.peak(ipu) for ipu in range(plan.ipus))


class _Memory:
    """Replays lowered calls on a machine, given what each task needs while it runs."""

    def __init__(
        self,
        lowered: Lowered,
        machine: Machine,
        flats: dict[Program, Flat],
        compiled: Mapping[Run | Exchange, int] | None = None,
    ) -> None:
        self.lowered, self.flats, self.tasks = lowered, flats, list(lowered.interfaces)
        self._machine, self._plan, self._compiled = machine, lowered.plan, compiled
        shards = shard_bases(self._plan)
        self._footprints = [
            machine.footprint(
                self.size(b) if b.placement.memory == "device" and slot not in shards else 0
            )
            for slot, b in enumerate(self._plan.buffers)
        ]
        sizes = [footprint.bytes for footprint in self._footprints]
        self._levels = Levels(
            lowered, sizes, lambda run: self._peak_of(run).extra, machine.frees_arguments, compiled
        )

    def _peak_of(self, run: Run) -> TaskPeak:
        raise NotImplementedError

    def peak(self, ipu: int) -> Peak:
        tiles = self._tiles(*self._held(ipu, self._highest(ipu)))
        return Peak(int(tiles.sum()), int(tiles.max()))

    def record(self, ipu: int, when: When | None = None) -> MemoryRecord:
        """Describes an IPU's peak, and its memory through the step."""
        highest = self._highest(ipu)
        slots, blocks = self._held(ipu, highest)
        tiles = self._tiles(slots, blocks)
        task = run.task if (run := _run_at(highest)) else None
        buffers = _grouped([*self._slot_records(slots), *(_block_record(b, task) for b in blocks)])
        by_category = dict.fromkeys(CATEGORIES, 0)
        for buffer in buffers:
            by_category[buffer.category] += buffer.bytes
        origin = origin_of(self._peak_of(run).site, run.task.region) if run else None
        curve = [
            CurvePoint(moment.time + 1, _label(moment), moment.bytes + by_category["code"], span)
            for moment, span in _thinned(self._levels.curves[ipu], when)
        ]
        return MemoryRecord(
            ipu=ipu,
            total=int(tiles.sum()),
            max_tile=int(tiles.max()),
            bytes_per_tile=self._machine.bytes_per_tile,
            always_live=sum(buffer.bytes for buffer in buffers if buffer.always_live),
            offloaded=self._offloaded(ipu),
            peak=max(curve, key=lambda point: point.bytes),
            peak_source=origin.source if origin else "",
            by_category=by_category,
            tiles=tuple(tiles.tolist()),
            buffers=buffers,
            curve=tuple(curve),
            basis="modelled" if self._compiled is None else "compiled",
        )

    def _offloaded(self, ipu: int) -> int:
        """Returns the host bytes of an IPU's weights, state, and peak accumulators and stashes."""
        hosted = (b for b in self._plan.arguments if b.placement.memory == "host")
        resident = sum(
            self.size(b) for b in hosted if ipu in b.placement.ipus and b.role != "input"
        )
        curve = self._host_curves[ipu] if self._host_curves else ()
        return resident + max((moment.bytes for moment in curve), default=0)

    @functools.cached_property
    def _host_curves(self) -> dict[int, list[Moment]]:
        sizes = [
            self.size(b) if b.placement.memory == "host" and b.role in ("sum", "stash") else 0
            for b in self._plan.buffers
        ]
        return Levels(self.lowered, sizes, lambda _: 0, True).curves if any(sizes) else {}

    def size(self, buffer: Buffer) -> int:
        """Returns a buffer's bytes on one device."""
        sizes = {STAGE_AXIS: len(buffer.placement.ipus), REPLICA_AXIS: self._plan.replicas}
        sizes |= self._plan.inner_axes
        parts = math.prod(sizes[name] for names in buffer.placement.spec for name in names)
        return size_bytes(buffer.aval) // parts

    def _highest(self, ipu: int) -> Moment:
        return max(self._levels.curves[ipu], key=lambda moment: moment.bytes)

    def _held(self, ipu: int, moment: Moment) -> tuple[list[int], list[Scratch]]:
        """Returns the plan's buffers and the other memory on `ipu` at the peak of a call."""
        copies = self._levels.held(moment.time, ipu)
        blocks = list(self._code(ipu)) if self._machine.counts_code else []
        if run := _run_at(moment):
            peak = self._peak_of(run)
            copies.subtract(set(run.outputs) - {run.outputs[i] for i in peak.made})
            copies.subtract(run.inputs[i] for i in peak.freed)
            blocks += peak.blocks
        elif moment.call and isinstance(exchange := moment.call.instruction, Exchange):
            staged = self._machine.footprint(self._levels.staged(exchange))
            blocks.append(Scratch(staged, "temporaries", _label(moment)))
        return sorted(copies.elements()), blocks

    def _code(self, ipu: int) -> Iterator[Scratch]:
        return iter(())

    def _tiles(self, slots: list[int], blocks: list[Scratch]) -> np.ndarray:
        footprints = [*(self._footprints[s] for s in slots), *(b.footprint for b in blocks)]
        return tile_bytes(footprints, self._machine.tiles)

    def _slot_records(self, slots: list[int]) -> Iterator[BufferRecord]:
        plan, donated = self._plan, self.lowered.donated
        # A donated weight and its updated value count as one always-live buffer.
        given = (b for slot in donated if (b := plan.buffers[slot]).placement.memory == "device")
        residents = {(b.name, ipu) for b in given for ipu in b.placement.ipus}
        for slot in slots:
            buffer = plan.buffers[slot]
            category = _CATEGORY_OF_ROLE[buffer.role]
            if buffer.role == "sum" and not buffer.name:
                category = "activations"
            stays = (slot < plan.argument_count or slot in plan.constants) and slot not in donated
            if buffer.role in ("weight", "state") and (buffer.name, buffer.ipu) in residents:
                stays = True
                residents.remove((buffer.name, buffer.ipu))
            name, origin = self._producers.get(slot, ("constant", None))
            origin = buffer.origin if buffer.name else origin or buffer.origin
            yield BufferRecord(
                buffer.name or name,
                origin.source if origin else "",
                category,
                buffer.aval.shape,
                str(buffer.aval.dtype),
                1,
                self._footprints[slot].bytes,
                stays,
                layer_name(origin) if origin and not buffer.name else "",
            )

    @functools.cached_property
    def _producers(self) -> dict[int, tuple[str, Origin | None]]:
        """Maps each buffer to the primitive and origin that produce it, or to its argument."""
        found: dict[int, tuple[str, Origin | None]] = {
            slot: (buffer.name, None) for slot, buffer in enumerate(self._plan.arguments)
        }
        for call in distinct_calls(self.lowered.calls):
            each = call.instruction
            if not isinstance(each, Run):
                sources = (found.get(slot, ("constant", None)) for slot in each.inputs)
                found.update(zip(each.outputs, sources, strict=False))
            elif flat := self.flats.get(each.task.program):
                for slot, node in zip(each.outputs, map(flat.producer, flat.outputs), strict=True):
                    origin = node and origin_of(node.site, each.task.region)
                    found[slot] = node.name if node else "copy", origin
            else:  # a program that holds a loop has no flat form
                found.update(dict.fromkeys(each.outputs, ("loop", None)))
        return found


class MemoryModel(_Memory):
    """Predicts each task's memory from its ops, with nothing compiled."""

    def __init__(self, plan: Plan, options: Options, donated: Collection[int]) -> None:
        machine = machines.modelled(options)
        lowered = lower(plan, DeviceMap.ample(plan), machine, donated, fuses_loops=False)
        super().__init__(lowered, machine, _flat_forms(lowered))
        if plan.grid:
            self.flats = self._on_one_device()
        task_peak = functools.cache(machine.task_peak)
        self._peaks = {
            task: task_peak(
                self.flats[task.program], interface, task.stage.ipu, self.parts_of(task)
            )
            for task, interface in lowered.interfaces.items()
        }

    def primitives_without_rule(self) -> tuple[str, ...]:
        nodes = (node for flat in self.flats.values() for node in flat.walk())
        return tuple(sorted({node.name for node in nodes if not node.bodies} - KNOWN))

    def parts_of(self, task: Task) -> int:
        """Returns the number of shards of each of a task's split values."""
        return len(task.stage.group) or self._plan.replicas

    def _peak_of(self, run: Run) -> TaskPeak:
        return self._peaks[run.task]

    def _on_one_device(self) -> dict[Program, Flat]:
        """Returns each program with per-device shapes, using the shardings of one of its calls."""
        calls = (call.instruction for call in distinct_calls(self.lowered.calls))
        runs = {run.task.program: run for run in calls if isinstance(run, Run)}
        flats, buffers = {}, self._plan.buffers
        for program, flat in self.flats.items():
            inputs, outputs = (
                [within_stage(buffers[slot].placement.spec) for slot in slots]
                for slots in (runs[program].inputs, runs[program].outputs)
            )
            sizes, region = self._plan.inner_axes, runs[program].task.region
            flats[program] = on_one_device(flat, inputs, outputs, sizes, region)
        return flats

    def _code(self, ipu: int) -> Iterator[Scratch]:
        plan = self._plan
        programs = dict.fromkeys(task.program for task in self.tasks if ipu in task.stage.ipus)
        # All micro-batches that are fed from the host share one copy of the transfer code.
        fed = (i.outputs[0] for i in plan.walk() if isinstance(i, Transfer) and i.how == "feed")
        given = (slot for slot in range(plan.argument_count) if slot not in plan.fed)
        ends = [plan.buffers[slot] for slot in (*given, *fed, *plan.results)]
        streamed = sum(self.size(buffer) for buffer in ends if ipu in buffer.placement.ipus)
        for name, part in self._machine.code([self.flats[each] for each in programs], streamed):
            yield Scratch(part, "code", name)


class CompiledMemory(_Memory):
    """Takes each program's temporaries from XLA, which reports only their combined size."""

    def __init__(
        self, lowered: Lowered, machine: Machine, temporaries: Mapping[Run | Exchange, int]
    ) -> None:
        super().__init__(lowered, machine, _flat_forms(lowered), temporaries)
        self._temporaries = temporaries

    def _peak_of(self, run: Run) -> TaskPeak:
        donors = dict(self.lowered.interfaces[run.task].reuse)
        new = (self._footprints[s].bytes for i, s in enumerate(run.outputs) if i not in donors)
        block = Scratch(Footprint(self._temporaries[run], 1), "temporaries", "XLA's temporaries")
        extra = sum(new) + self._temporaries[run]
        return TaskPeak(extra, (block,), range(len(run.outputs)), tuple(donors.values()))


def _flat_forms(lowered: Lowered) -> dict[Program, Flat]:
    regions = {task.program: task.region for task in lowered.interfaces}
    return {program: flat_form(region) for program, region in regions.items() if region}


def _run_at(moment: Moment) -> Run | None:
    instruction = moment.call and moment.call.instruction
    return instruction if isinstance(instruction, Run) else None


def _label(moment: Moment) -> str:
    if run := _run_at(moment):
        part = "" if moment.micro_batch is None else f", micro-batch {moment.micro_batch}"
        return f"{run.task.kind}, stage {run.task.stage.id}{part}"
    if moment.call is None:
        return "start"
    if isinstance(exchange := moment.call.instruction, Exchange):
        return (
            "exchange of shards" if exchange.how == "reshard" else f"{exchange.how} over replicas"
        )
    return "transfer"


def _block_record(block: Scratch, task: Task | None) -> BufferRecord:
    origin = origin_of(block.site, task.region if task else None)
    shape, dtype = ((), "") if block.aval is None else (block.aval.shape, str(block.aval.dtype))
    source, size = origin.source if origin else "", block.footprint.bytes
    is_code = block.category == "code"
    scope = layer_name(origin) if origin else ""
    return BufferRecord(block.name, source, block.category, shape, dtype, 1, size, is_code, scope)


def _grouped(records: list[BufferRecord]) -> tuple[BufferRecord, ...]:
    """Merges like buffers, largest first. "layer3" and "layer4" become "layer*"."""
    alike = defaultdict(list)
    for r in records:
        if r.bytes:
            alike[replace(r, bytes=0), r.source, re.sub(r"\d+", "*", r.scope)].append(r)
    merged = (
        replace(
            group[0],
            copies=len(group) if group[0].dtype else 1,
            bytes=sum(r.bytes for r in group),
            scope=pattern if any(r.scope != group[0].scope for r in group) else group[0].scope,
        )
        for (_, _, pattern), group in alike.items()
    )
    return tuple(sorted(merged, key=lambda record: -record.bytes))


def _thinned(curve: list[Moment], when: When | None) -> Iterator[tuple[Moment, _Span | None]]:
    """Downsamples a curve to at most `_CURVE_POINTS` intervals, yielding each one's peak and times.

    Only programs have a modelled time. Any other call counts from the end of the one before it.
    """
    stride, end = -(-len(curve) // _CURVE_POINTS), 0.0
    for first in range(0, len(curve), stride):
        stretch, starts = curve[first : first + stride], []
        for _, _, call, micro_batch in stretch if when else ():
            start = end
            if when and call and is_program(call.instruction):
                start, until = when(call.instruction, micro_batch)
                start, end = max(start, end), max(until, end)
            starts.append(float(start))
        span = (starts[0], float(end)) if starts else None
        yield max(stretch, key=lambda moment: moment.bytes), span
