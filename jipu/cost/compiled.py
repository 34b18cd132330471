"""Describes a step from its compiled programs, where the rest of `cost` uses a model.

XLA knows the memory of each program, and the plan knows which arrays wait between programs.
Replaying the step's calls with both gives the peak of each device.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from jax.stages import Compiled

from jipu import machines
from jipu.cost.levels import Levels
from jipu.ir.cost import size_bytes
from jipu.lower.calls import Call, HostLoop, Lowered, distinct_calls, is_program
from jipu.lower.liveness import shard_bases
from jipu.plan.types import Buffer, Exchange, Run
from jipu.report.programs import MemoryAnalysis, ProgramRecord
from jipu.run.compile import Unit, unit_of
from jipu.run.hlo import collective_bytes


def program_records(
    lowered: Lowered, compiled: Mapping[Unit, Compiled]
) -> tuple[ProgramRecord, ...]:
    """Returns a record for each of the `compiled` programs."""
    calls: dict[Unit, Counter[int]] = defaultdict(Counter)
    for call, times in call_counts(lowered.calls):
        if is_program(each := call.instruction):
            calls[unit_of(each, lowered)].update(dict.fromkeys(lowered.plan.ipus_of(each), times))
    return tuple(
        ProgramRecord(
            name=unit.name,
            ipus=tuple(sorted(calls[unit])),
            calls=max(calls[unit].values()),
            hlo=(text := program.as_text() or ""),
            temp_bytes=_statistic(program, "temp_size_in_bytes"),
            collectives=collective_bytes(text),
        )
        for unit, program in compiled.items()
    )


def call_counts(calls: Iterable[Call], times: int = 1) -> Iterator[tuple[Call, int]]:
    """Yields each distinct call, and how often a step makes it."""
    for call in calls:
        yield call, times
        if isinstance(loop := call.instruction, HostLoop):
            turns = Counter(block for block, _ in loop.order or ())
            for number, block in enumerate(loop.blocks):
                yield from call_counts(block.calls, times * turns.get(number, loop.count))


def temporaries(lowered: Lowered, compiled: Mapping[Unit, Compiled]) -> dict[Run | Exchange, int]:
    """Returns the bytes that each program call needs beyond its planned inputs and outputs.

    Those are XLA's temporaries, and any output that XLA did not put in the buffer donated for it.
    """
    found = {}
    for call in distinct_calls(lowered.calls):
        if is_program(each := call.instruction) and (unit := unit_of(each, lowered)) in compiled:
            buffers = (lowered.plan.buffers[each.outputs[position]] for position, _ in unit.reuse)
            donated = sum(_size(buffer, lowered) for buffer in buffers)
            missed = max(0, donated - _statistic(compiled[unit], "alias_size_in_bytes"))
            found[each] = _statistic(compiled[unit], "temp_size_in_bytes") + missed
    return found


def memory_analysis(lowered: Lowered, compiled: Mapping[Unit, Compiled]) -> MemoryAnalysis:
    """Returns the figures of the fullest device. A program not in `compiled` has no temporaries."""
    plan, devices, views = lowered.plan, lowered.devices, shard_bases(lowered.plan)
    own = [_size(buffer, lowered) for buffer in plan.buffers]
    sizes = [0 if slot in views else size for slot, size in enumerate(own)]
    needs = temporaries(lowered, compiled)

    def added(run: Run) -> int:
        reused = dict(lowered.interfaces[run.task].reuse)
        new = (sizes[slot] for position, slot in enumerate(run.outputs) if position not in reused)
        return sum(new) + needs.get(run, 0)

    levels = Levels(lowered, sizes, added, machines.local().frees_arguments, needs)
    peaks = {group: max(moment.bytes for moment in curve) for group, curve in levels.curves.items()}
    fullest, peak = max(peaks.items(), key=lambda item: item[1], default=(0, 0))

    def held(slots: Iterable[int]) -> int:
        ipus = {slot: plan.buffers[slot].placement.ipus for slot in slots}
        return sum(own[slot] for slot in ipus if fullest in devices.groups_of(ipus[slot]))

    arguments, outputs = held(range(plan.argument_count)), held(plan.results)
    at_start = levels.curves[fullest][0].bytes
    aliased = min(arguments, outputs, max(0, at_start + outputs - levels.at_end(fullest)))
    device = devices.devices_of(fullest)[0]
    programs = (program for unit, program in compiled.items() if device in unit.devices)
    code = sum(_statistic(program, "generated_code_size_in_bytes") for program in programs)
    rest = peak - (arguments + outputs - aliased)
    return MemoryAnalysis(arguments, outputs, aliased, rest, code, peak)


def _statistic(program: Compiled, name: str) -> int:
    """Reads one of XLA's figures. JAX gives None for a backend that has no analysis."""
    return getattr(program.memory_analysis(), name, 0)


def _size(buffer: Buffer, lowered: Lowered) -> int:
    """Returns a buffer's bytes on one device, which may stand in for several replicas."""
    location = lowered.devices.resolve(buffer.placement)
    parts = math.prod(dict(location.mesh)[name] for names in location.spec for name in names)
    copies = lowered.plan.replicas if buffer.placement.varies else 1
    return copies * size_bytes(buffer.aval) // parts if location.memory == "device" else 0
