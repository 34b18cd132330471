"""Replays the lowered calls, to find how many bytes each IPU holds during each call."""

from __future__ import annotations

import bisect
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jipu.lower.calls import Call, Handover, HostLoop, Lowered, distinct_calls
from jipu.lower.donation import chunks_of, in_place
from jipu.lower.fetching import direction
from jipu.plan.types import Exchange, Run, Transfer


class Moment(NamedTuple):
    """Holds an IPU's highest memory use during one call."""

    bytes: int
    time: int  # the call's position in the step; -1 is the start
    call: Call | None = None
    micro_batch: int | None = None


class Levels:
    """Tracks live bytes through a step.

    Only one step of a loop of steps is replayed, since all of them are alike.
    """

    def __init__(
        self,
        lowered: Lowered,
        sizes: Sequence[int],
        extra: Callable[[Run], int],
        frees_arguments: bool,
        compiled: Mapping[Run | Exchange, int] | None = None,
    ) -> None:
        """Prepares the replay. IPUs that share devices count as one.

        `sizes` has each buffer's bytes on a device, and `extra` gives the bytes that a task adds as
        it runs. `compiled` has XLA's temporaries for the exchanges.
        """
        self._compiled = compiled or {}
        self._lowered = lowered
        self._groups_of = functools.cache(lowered.devices.groups_of)
        self._sizes = sizes
        self._extra = extra
        self._frees_arguments = frees_arguments
        self._at_start = [*range(lowered.plan.argument_count), *lowered.plan.constants]
        self._callers = set(self._at_start)
        self._steps = _prefetching(lowered)

    @functools.cached_property
    def curves(self) -> dict[int, list[Moment]]:
        """Returns, for each IPU, the most bytes that it holds during each of its calls."""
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

    def held(self, time: int, ipu: int) -> Counter[int]:
        """Counts the live copies of each of an IPU's buffers at a call, including its outputs."""
        copies = Counter(self._at_start)
        for call, times in self._calls_by_ipu[ipu]:
            count = bisect.bisect_left(times, time)
            copies.update(dict.fromkeys(call.instruction.outputs, count))
            copies.subtract(dict.fromkeys(self._freed(call), count))
        if time >= 0:
            copies.update(self._allocated(self._steps[time][0]))
        buffers = self._lowered.plan.buffers
        return +Counter({s: n for s, n in copies.items() if ipu in buffers[s].placement.ipus})

    def at_end(self, group: int) -> int:
        """Returns the bytes that these devices still hold when the step has ended."""
        made = [slot for call, _ in self._steps for slot in call.instruction.outputs]
        freed = [slot for call, _ in self._steps for slot in self._freed(call)]
        return self._by_ipu([*self._at_start, *made])[group] - self._by_ipu(freed)[group]

    @functools.cached_property
    def _calls_by_ipu(self) -> dict[int, list[tuple[Call, list[int]]]]:
        """Returns each IPU's calls that allocate or free buffers, with the times of each."""
        calls: dict[int, tuple[Call, list[int]]] = {}
        for time, (call, _) in enumerate(self._steps):
            calls.setdefault(id(call), (call, []))[1].append(time)
        found, buffers = defaultdict(list), self._lowered.plan.buffers
        for call, times in calls.values():
            slots = (*call.instruction.outputs, *self._freed(call))
            for ipu in {ipu for slot in slots for ipu in buffers[slot].placement.ipus}:
                found[ipu].append((call, times))
        return found

    def staged(self, exchange: Exchange) -> int:
        """Returns an exchange's temporary bytes: XLA's figure, or what an in-place sum copies."""
        if exchange in self._compiled:
            return self._compiled[exchange]
        places = in_place(exchange, self._lowered) if exchange.how == "sum" else ()
        size = sum(self._sizes[exchange.outputs[i]] for i in places)
        return min(size, 2 * size // chunks_of(size, len(exchange.inputs)))

    def _during(self, call: Call) -> Counter[int]:
        if isinstance(run := call.instruction, Run):
            return Counter(dict.fromkeys(self._groups_of(run.task.stage.ipus), self._extra(run)))
        during = self._by_ipu(self._allocated(call))
        if isinstance(run, Exchange) and (copied := self.staged(run)):
            during.update(dict.fromkeys(self._groups_of(self._lowered.plan.ipus_of(run)), copied))
        return during

    def _freed(self, call: Call) -> list[int]:
        """Returns the buffers that are freed after `call`.

        The caller holds an argument until the step ends, unless it is donated and the machine frees
        or reuses its memory.
        """
        inputs, taken = call.instruction.inputs, set()
        if isinstance(run := call.instruction, Run):
            taken = {inputs[position] for _, position in self._lowered.interfaces[run.task].reuse}
        elif isinstance(call.instruction, Handover):
            taken = {inputs[position] for position in call.donatable}
        given_up = self._lowered.donated if self._frees_arguments else taken
        return [*(s for s in call.frees if s not in self._callers or s in given_up), *call.unused]

    def _by_ipu(self, slots: Sequence[int]) -> Counter[int]:
        totals: Counter[int] = Counter()
        for slot in slots:
            for ipu in self._groups_of(self._lowered.plan.buffers[slot].placement.ipus):
                totals[ipu] += self._sizes[slot]
        return totals

    def _allocated(self, call: Call) -> Sequence[int]:
        each, taken = call.instruction, call.donatable
        if isinstance(each, Exchange) and each.is_view:
            return ()
        if isinstance(each, Run | Transfer | Exchange):
            taken = frozenset(in_place(each, self._lowered) if isinstance(each, Exchange) else ())
        return [slot for position, slot in enumerate(each.outputs) if position not in taken]


def _prefetching(lowered: Lowered) -> list[tuple[Call, int | None]]:
    """Returns the step's calls, with each fetch moved ahead of the task that it overlaps."""
    plan, steps = lowered.plan, lowered.dispatched(most_steps=1)
    fetches = {
        id(call): plan.buffers[call.instruction.outputs[0]].ipu
        for call in distinct_calls(lowered.calls)
        if direction(call.instruction, plan) == "fetch"
    }
    if not fetches:
        return list(steps)
    groups: list[list[tuple[Call, int | None]]] = []
    running: dict[int | None, list[tuple[Call, int | None]]] = {}
    for step in steps:
        if (group := running.get(fetches.get(id(step[0])))) is not None:
            group.insert(-1, step)
            continue
        groups.append([step])
        if isinstance(each := step[0].instruction, Run):
            running[each.task.stage.ipu] = groups[-1]
        elif isinstance(each, HostLoop):
            running.clear()
    return [step for group in groups for step in group]
