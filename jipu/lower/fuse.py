"""Fuses consecutive tasks on a device into fewer calls.

A plan has a task for each layer, and each call costs the host time. Tasks stay separate where the
machine model says that this time is negligible (the calls are "free"), since equal tasks are then
compiled only once.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from jipu.ir.cost import total_work
from jipu.lower.bundle import bundled
from jipu.lower.compose import Composer
from jipu.lower.devices import DeviceMap
from jipu.lower.relays import handing_back, reading_carries
from jipu.machines.machine import Machine
from jipu.plan.types import Instruction, Iterate, Plan, Run, Task, action_readers

_LOOP_CALLS_FOR_ONE = 8
# A program is slow to compile if it holds this many equal layers and this many ops.
_DEEP_LAYERS, _DEEP_OPS = 8, 1024
# It is then split into calls of this many ops, which outlast their dispatch however small.
_OPS_FOR_A_CALL = 256


def fuse_tasks(plan: Plan, devices: DeviceMap, machine: Machine, fuses_loops: bool) -> Plan:
    """Returns `plan` with its tasks fused.

    With `fuses_loops`, one call may also run several of a loop's iterations, or all of them.
    """
    fuser = _Fuser(plan, devices, machine, fuses_loops)
    instructions = fuser.block(plan.instructions, plan.results)
    return replace(plan, instructions=instructions, buffers=tuple(fuser.composer.buffers))


class _Fuser:
    def __init__(self, plan: Plan, devices: DeviceMap, machine: Machine, fuses_loops: bool) -> None:
        self._devices = devices
        self._machine = machine
        self._fuses_loops = fuses_loops
        self.composer = Composer(plan.buffers)
        self._unrolls = any(loop.unrolls_scans for loop in plan.all_loops())
        # If a step has long loops, its outer code can afford more calls than its own work would.
        loops = [each for each in plan.walk() if isinstance(each, Iterate) and each.pipeline]
        free = sum(loop.iterations * self._free_calls(_runs(loop)) for loop in loops)
        self._beside_loops = free / devices.groups / _LOOP_CALLS_FOR_ONE

    def block(
        self, instructions: Sequence[Instruction], wanted: Iterable[int]
    ) -> tuple[Instruction, ...]:
        """Fuses `instructions` into fewer calls, which still make the `wanted` buffers."""
        looped = (self._loop(i) if isinstance(i, Iterate) else i for i in instructions)
        groups: list[list[Any]] = []
        for place, stretch in itertools.groupby(looped, self._place):
            runs: list[Any] = list(stretch)
            groups += [[each] for each in runs] if place is None else self._cut(runs)
        needed = set(wanted)
        fused = []
        for group in reversed(groups):
            fused.append(group[0] if len(group) == 1 else self.composer.sequence(group, needed))
            needed.update(fused[-1].inputs)
        return tuple(reversed(fused))

    def _loop(self, loop: Iterate) -> Iterate | Run:
        afters = [carry.after for carry in loop.carries]
        if self._fuses_loops and loop.pipeline and self._is_one_call(loop):
            return self.composer.loop(loop, _spans_ipus(_runs(loop)))
        readers = action_readers(loop.actions)
        actions = {
            lane: self.block(action, [*afters, *(s for s, by in readers.items() if by != {lane})])
            for lane, action in loop.actions.items()
        }
        loop = reading_carries(replace(loop, actions=actions))
        if not self._fuses_loops:
            return handing_back(loop)
        if not loop.pipeline and self._is_one_call(loop):
            return self.composer.loop(loop, _spans_ipus(_runs(loop)))
        return handing_back(bundled(loop, self.composer, self._devices, self._machine.rates))

    def _is_one_call(self, loop: Iterate) -> bool:
        """Returns whether the whole loop should become one call.

        IPUs that share a device cannot overlap, so they gain nothing from separate calls.
        """
        places = {self._place(each) for action in loop.actions.values() for each in action}
        if len(places) != 1 or None in places:
            return False
        runs = _runs(loop)
        # Unrolling a scan for working copies must not make the step slower to compile.
        if self._unrolls and _calls_for_depth(runs):
            return False
        is_shared = _spans_ipus(runs)
        guarded = ("contractions",) if is_shared else ("contractions", "elementwise")
        if not self._machine.keeps_barriers and any(r.task.recomputes in guarded for r in runs):
            return False
        return is_shared or self._free_calls(runs) < len(loop.actions)

    def _place(self, instruction: Instruction) -> Hashable:
        """Returns a key that is equal for instructions that can be fused, or else None."""
        if not isinstance(instruction, Run) or instruction.task.program.work is None:
            return None
        return self._devices.groups_of(instruction.task.stage.ipus), instruction.task.per_replica

    def _cut(self, runs: list[Run]) -> list[list[Run]]:
        """Groups `runs` into as many calls as are free, since equal calls are compiled once."""
        bonus = self._beside_loops if runs[0].task.kind == "outer" else 0
        # An accelerator would wait for the extra calls, so it gets them only for an unrolled scan.
        spares_compiler = self._unrolls or self._machine.rates.target.kind == "cpu"
        most = max(_calls_for_depth(runs) * spares_compiler, self._free_calls(runs) + bonus)
        most = 1 if _spans_ipus(runs) and not self._unrolls else most
        repeats = [list(like) for _, like in itertools.groupby(runs, lambda run: run.task.program)]
        calls, layers = [runs], 1
        while 2 * layers <= max(map(len, repeats)):
            if len(finer := _in_runs_of(layers, repeats)) <= most:
                calls = finer
                break
            layers *= 2
        if self._machine.keeps_barriers:
            return calls
        return [part for call in calls for part in _before_each_recomputation(call)]

    def _free_calls(self, runs: Sequence[Run]) -> float:
        rates = self._machine.rates
        amount = total_work(run.task.program.work for run in runs if run.task.program.work)
        return rates.free_calls(rates.seconds(amount), self._devices.groups)


def _calls_for_depth(runs: Sequence[Run]) -> float:
    """Returns how many calls `runs` need to compile quickly, or 0 if one call will do."""
    ops = sum(run.task.program.work.ops for run in runs if run.task.program.work)
    layers = max(Counter(run.task.program for run in runs).values())
    # The 2 is for the tasks before and after the layers.
    return 2 + ops / _OPS_FOR_A_CALL if layers >= _DEEP_LAYERS and ops >= _DEEP_OPS else 0


def _in_runs_of(layers: int, repeats: Sequence[list[Run]]) -> list[list[Run]]:
    """Returns a call for every `layers` equal tasks, and one for the tasks between such calls."""
    calls: list[list[Run]] = [[]]
    for like in repeats:
        whole = len(like) // layers * layers if len(like) >= 2 * layers else 0
        if whole:
            calls += [*(like[start : start + layers] for start in range(0, whole, layers)), []]
        calls[-1] += like[whole:]
    return [call for call in calls if call]


def _before_each_recomputation(runs: Sequence[Run]) -> list[list[Run]]:
    parts: list[list[Run]] = []
    for run in runs:
        if not parts or run.task.recomputes == "contractions":
            parts.append([])
        parts[-1].append(run)
    return parts


def _runs(loop: Iterate) -> list[Run]:
    return [each for action in loop.actions.values() for each in action if isinstance(each, Run)]


def _spans_ipus(runs: Iterable[Run]) -> bool:
    return len({ipu for run in runs for ipu in ipus_of(run.task)}) > 1


def ipus_of(task: Task) -> set[int]:
    """Returns the IPUs whose work `task` does."""
    return {ipu for part in task.parts or (task,) for ipu in part.stage.ipus}
