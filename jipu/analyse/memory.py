"""The memory model: a pure function from a plan and its options to what each IPU holds.

Each distinct program is analysed once, and the result is replayed over the plan's instructions.
`peaks` is the cheap answer, for searches; `MemoryModel.record` is the full one.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jipu import machines
from jipu.analyse.replay import lives
from jipu.ir.cost import size_bytes
from jipu.ir.primitives import KNOWN
from jipu.machines.flat import Flat, flat_form, origin_of
from jipu.machines.memory import Footprint, Scratch, TaskPeak, tile_bytes
from jipu.options import Options
from jipu.plan.types import Buffer, Exchange, Plan, Program, Run, Task
from jipu.report.memory import CATEGORIES, BufferRecord, CurvePoint, MemoryRecord

_CURVE_POINTS = 400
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
    """The most that one IPU holds, in bytes: in all, and on its fullest tile."""

    total: int
    max_tile: int


def peaks(plan: Plan, options: Options, donated: Collection[int] = ()) -> tuple[Peak, ...]:
    """The peak of each IPU of a replica. `donated` has positions among the plan's arguments."""
    model = MemoryModel(plan, options, donated)
    return tuple(model.peak(ipu) for ipu in range(plan.ipus))


class _Moment(NamedTuple):
    bytes: int
    time: int


class MemoryModel:
    def __init__(self, plan: Plan, options: Options, donated: Collection[int]) -> None:
        self._plan = plan
        self._options = options
        self._target = options.target
        self._machine = machines.modelled(options)
        self._donated = frozenset(donated)
        self._lives = lives(plan, donated, frees_arguments=self._target is not None)
        self.tasks = list(self._lives.interfaces)
        regions = {task.program: task.region for task in self.tasks}
        self.flats: dict[Program, Flat] = {p: flat_form(r) for p, r in regions.items() if r}
        self._profiles = self._profile_tasks()
        self._footprints = list(map(functools.cache(self._footprint), self._lives.buffers))
        self._slots = defaultdict(list)
        for slot, buffer in enumerate(self._lives.buffers):
            self._slots[buffer.ipu].append(slot)
        self._curves = self._replay()

    def peak(self, ipu: int) -> Peak:
        tiles = self._tiles(*self._held(ipu, self._peak_time(ipu)))
        return Peak(int(tiles.sum()), int(tiles.max()))

    def record(self, ipu: int) -> MemoryRecord:
        time = self._peak_time(ipu)
        slots, blocks = self._held(ipu, time)
        tiles = self._tiles(slots, blocks)
        task = self._task_at(time)
        buffers = _grouped([*self._slot_records(slots), *(_block_record(b, task) for b in blocks)])
        by_category = dict.fromkeys(CATEGORIES, 0)
        for buffer in buffers:
            by_category[buffer.category] += buffer.bytes
        origin = origin_of(self._profiles[task].site, task.region) if task else None
        curve = [
            CurvePoint(
                moment.time + 1, self._label(moment.time), moment.bytes + by_category["code"]
            )
            for moment in _thinned(self._curves[ipu])
        ]
        return MemoryRecord(
            ipu=ipu,
            total=int(tiles.sum()),
            max_tile=int(tiles.max()),
            bytes_per_tile=self._target.bytes_per_tile if self._target else None,
            always_live=sum(buffer.bytes for buffer in buffers if buffer.always_live),
            offloaded=sum(
                self._size(b) for b in self._plan.arguments if b.on_host and b.ipu == ipu
            ),
            peak=max(curve, key=lambda point: point.bytes),
            peak_source=origin.source if origin else "",
            by_category=by_category,
            tiles=tuple(tiles.tolist()),
            buffers=buffers,
            curve=tuple(curve),
        )

    def primitives_without_rule(self) -> tuple[str, ...]:
        nodes = (node for flat in self.flats.values() for node in flat.walk())
        return tuple(sorted({node.name for node in nodes if not node.bodies} - KNOWN))

    def _profile_tasks(self) -> dict[Task, TaskPeak]:
        peak, replicas = functools.cache(self._machine.task_peak), self._plan.replicas
        return {
            t: peak(self.flats[t.program], each, t.stage.ipu, replicas)
            for t, each in self._lives.interfaces.items()
        }

    def _size(self, buffer: Buffer) -> int:
        return size_bytes(buffer.aval) // (1 if buffer.split_axis is None else self._plan.replicas)

    def _footprint(self, buffer: Buffer) -> Footprint:
        return self._machine.footprint(0 if buffer.on_host else self._size(buffer))

    def _replay(self) -> dict[int, list[_Moment]]:
        """For each IPU, the most data that it holds during each of its instructions."""
        buffers, instructions = self._lives.buffers, self._lives.instructions
        changes: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for buffer, footprint, born, last_read in zip(
            buffers, self._footprints, self._lives.born, self._lives.last_read, strict=True
        ):
            change = changes[buffer.ipu]
            change[born] += footprint.bytes
            change[last_read] -= footprint.bytes
        levels = defaultdict(int, {ipu: change[-1] for ipu, change in changes.items()})
        curves: dict[int, list[_Moment]] = defaultdict(lambda: [_Moment(0, -1)])
        curves.update({ipu: [_Moment(level, -1)] for ipu, level in levels.items()})
        for time, instruction in enumerate(instructions):
            if isinstance(instruction, Run):
                ipus: Any = (instruction.task.stage.ipu,)
                curves[ipus[0]].append(
                    _Moment(levels[ipus[0]] + self._profiles[instruction.task].extra, time)
                )
            else:
                ipus = {buffers[slot].ipu for slot in (*instruction.inputs, *instruction.outputs)}
                if instruction.outputs:
                    ipu = buffers[instruction.outputs[0]].ipu
                    made = sum(self._footprints[slot].bytes for slot in instruction.outputs)
                    curves[ipu].append(_Moment(levels[ipu] + made, time))
            for ipu in ipus:
                levels[ipu] += changes[ipu].get(time, 0)
        return curves

    def _peak_time(self, ipu: int) -> int:
        return max(self._curves[ipu], key=lambda moment: moment.bytes).time

    def _task_at(self, time: int) -> Task | None:
        return getattr(self._lives.instructions[time], "task", None) if time >= 0 else None

    def _held(self, ipu: int, time: int) -> tuple[list[int], list[Scratch]]:
        """The plan's buffers, and all else, that are on `ipu` at the height of an instruction."""
        born, last_read = self._lives.born, self._lives.last_read
        slots = [slot for slot in self._slots[ipu] if born[slot] <= time <= last_read[slot]]
        blocks = list(self._code(ipu))
        if task := self._task_at(time):
            run, profile = self._lives.instructions[time], self._profiles[task]
            absent = set(run.outputs) - {run.outputs[i] for i in profile.made}
            absent.update(run.inputs[i] for i in profile.freed)
            slots = [slot for slot in slots if slot not in absent]
            blocks += profile.blocks
        return slots, blocks

    def _code(self, ipu: int) -> Iterator[Scratch]:
        if self._target is not None:
            programs = dict.fromkeys(task.program for task in self.tasks if task.stage.ipu == ipu)
            plan = self._plan
            ends = (*plan.arguments, *(plan.buffers[slot] for slot in plan.results))
            streamed = sum(self._size(buffer) for buffer in ends if buffer.ipu == ipu)
            flats = [self.flats[program] for program in programs]
            for name, part in self._machine.code(flats, streamed):
                yield Scratch(part, "code", name)

    def _tiles(self, slots: list[int], blocks: list[Scratch]) -> np.ndarray:
        footprints = [*(self._footprints[s] for s in slots), *(b.footprint for b in blocks)]
        return tile_bytes(footprints, self._target.tiles if self._target else 1)

    def _slot_records(self, slots: list[int]) -> Iterator[BufferRecord]:
        # A donated weight and its next value are one resident, whichever is there at the moment.
        donated = (self._plan.buffers[slot] for slot in self._donated)
        residents = {(buffer.name, buffer.ipu) for buffer in donated if not buffer.on_host}
        for slot in slots:
            buffer = self._lives.buffers[slot]
            category = _CATEGORY_OF_ROLE[buffer.role]
            if buffer.role == "sum" and not buffer.name:
                category = "activations"
            stays = self._lives.born[slot] < 0 and slot not in self._donated
            if buffer.role in ("weight", "state") and (buffer.name, buffer.ipu) in residents:
                stays = True
                residents.remove((buffer.name, buffer.ipu))
            yield BufferRecord(
                buffer.name or self._maker(slot),
                buffer.origin.source if buffer.origin else "",
                category,
                buffer.aval.shape,
                str(buffer.aval.dtype),
                1,
                self._footprints[slot].bytes,
                stays,
            )

    def _maker(self, slot: int) -> str:
        """The primitive that makes a buffer, on whichever IPU."""
        while (born := self._lives.born[slot]) >= 0:
            instruction = self._lives.instructions[born]
            position = instruction.outputs.index(slot)
            if isinstance(instruction, Run):
                return self.flats[instruction.task.program].makers[position]
            slot = instruction.inputs[position]
        return self._lives.buffers[slot].name or "constant"

    def _label(self, time: int) -> str:
        instruction = self._lives.instructions[time] if time >= 0 else None
        if isinstance(instruction, Run):
            part = (
                ""
                if instruction.micro_batch is None
                else f", micro-batch {instruction.micro_batch}"
            )
            return f"{instruction.task.kind}, stage {instruction.task.stage.id}{part}"
        if isinstance(instruction, Exchange):
            return f"{instruction.how} over replicas"
        return "start" if instruction is None else "transfer"


def _block_record(block: Scratch, task: Task | None) -> BufferRecord:
    origin = origin_of(block.site, task.region if task else None)
    shape, dtype = ((), "") if block.aval is None else (block.aval.shape, str(block.aval.dtype))
    source, size = origin.source if origin else "", block.footprint.bytes
    is_code = block.category == "code"
    return BufferRecord(block.name, source, block.category, shape, dtype, 1, size, is_code)


def _grouped(records: list[BufferRecord]) -> tuple[BufferRecord, ...]:
    alike = defaultdict(list)
    for r in records:
        if r.bytes:
            alike[r.name, r.source, r.category, r.shape, r.dtype, r.always_live].append(r.bytes)
    merged = (
        BufferRecord(*key[:5], len(sizes) if key[4] else 1, sum(sizes), key[5])
        for key, sizes in alike.items()
    )
    return tuple(sorted(merged, key=lambda record: -record.bytes))


def _thinned(curve: list[_Moment]) -> list[_Moment]:
    """The highest moment of each of at most `_CURVE_POINTS` equal stretches."""
    stride = -(-len(curve) // _CURVE_POINTS)
    stretches = (curve[start : start + stride] for start in range(0, len(curve), stride))
    return [max(stretch, key=lambda moment: moment.bytes) for stretch in stretches]
