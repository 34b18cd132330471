"""Replays lowered calls, to find what each IPU holds during each."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jipu.lower.calls import Call, Handover, Lowered
from jipu.plan.types import Exchange, Run, Task, Transfer


class Moment(NamedTuple):
    """The height of one call."""

    bytes: int
    time: int  # the call's position in the step; -1 is the start
    call: Call | None = None
    micro_batch: int | None = None


class Levels:
    """A loop of steps is replayed for one step, since all of them are alike."""

    def __init__(
        self,
        lowered: Lowered,
        sizes: Sequence[int],
        extra: Callable[[Task], int],
        frees_arguments: bool,
    ) -> None:
        """`sizes` has each buffer's bytes on a device; `extra`, what a task adds as it runs."""
        self._lowered = lowered
        self._sizes = sizes
        self._extra = extra
        self._frees_arguments = frees_arguments
        self._at_start = [*range(lowered.plan.argument_count), *lowered.plan.constants]
        self._callers = set(self._at_start)
        self._steps = list(lowered.dispatched(most_steps=1))

    @functools.cached_property
    def curves(self) -> dict[int, list[Moment]]:
        """For each IPU, the most data that it holds during each of its calls."""
        levels = self._by_ipu(self._at_start)
        curves: dict[int, list[Moment]] = defaultdict(lambda: [Moment(0, -1)])
        curves.update({ipu: [Moment(level, -1)] for ipu, level in levels.items()})
        effects: dict[int, tuple[Counter[int], Counter[int]]] = {}
        for time, (call, micro_batch) in enumerate(self._steps):
            if id(call) not in effects:
                change = self._by_ipu(call.instruction.outputs)
                change.subtract(self._by_ipu(self._freed(call)))
                effects[id(call)] = self._during(call), change
            during, change = effects[id(call)]
            for ipu, more in during.items():
                curves[ipu].append(Moment(levels[ipu] + more, time, call, micro_batch))
            for ipu, more in change.items():
                levels[ipu] += more
        return curves

    def held(self, time: int) -> Counter[int]:
        """The copies of each buffer that exist when a call begins, with those that it makes."""
        copies = Counter(self._at_start)
        calls = {id(call): call for call, _ in self._steps[: max(0, time)]}
        for key, count in Counter(id(call) for call, _ in self._steps[: max(0, time)]).items():
            copies.update(dict.fromkeys(calls[key].instruction.outputs, count))
            copies.subtract(dict.fromkeys(self._freed(calls[key]), count))
        if time >= 0:
            copies.update(_allocated(self._steps[time][0]))
        return +copies

    def _during(self, call: Call) -> Counter[int]:
        if isinstance(run := call.instruction, Run):
            return Counter(dict.fromkeys(run.task.stage.ipus, self._extra(run.task)))
        return self._by_ipu(_allocated(call))

    def _freed(self, call: Call) -> list[int]:
        """The caller holds an argument to the end, unless it is donated and its memory is taken."""
        inputs, taken = call.instruction.inputs, set()
        if isinstance(run := call.instruction, Run):
            taken = {inputs[position] for _, position in self._lowered.interfaces[run.task].reuse}
        elif isinstance(call.instruction, Handover):
            taken = {inputs[position] for position in call.spare}
        given_up = self._lowered.donated if self._frees_arguments else taken
        return [*(s for s in call.frees if s not in self._callers or s in given_up), *call.unused]

    def _by_ipu(self, slots: Sequence[int]) -> Counter[int]:
        totals: Counter[int] = Counter()
        for slot in slots:
            for ipu in self._lowered.plan.buffers[slot].placement.ipus:
                totals[ipu] += self._sizes[slot]
        return totals


def _allocated(call: Call) -> Sequence[int]:
    outputs = call.instruction.outputs
    if isinstance(call.instruction, Exchange) and call.instruction.is_view:
        return ()
    if isinstance(call.instruction, Run | Transfer | Exchange):
        return outputs
    return [slot for position, slot in enumerate(outputs) if position not in call.spare]
