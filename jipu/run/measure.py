"""Times the tasks of one real step, which is dispatched asynchronously and in its usual order.

JAX says only when an array is ready. So a task's end is observed, by a thread that waits for it,
and its start is inferred: the latest of its dispatch, the ends of the tasks that produced its
inputs, and the end of the task before it on the same devices. Each process observes its own tasks,
on a clock that starts when all of them have met.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from jipu.lower.calls import Call, Handover, Lowered, is_program
from jipu.plan.types import Exchange, Run
from jipu.run import cluster
from jipu.run.executor import Executor
from jipu.run.interpreter import Function


class Timing(NamedTuple):
    """Holds one call's start and end, in seconds from the start of the step."""

    instruction: Run | Exchange
    micro_batch: int | None
    start: float
    end: float


def time_step(executor: Executor, leaves: Sequence[Any]) -> tuple[list[Timing], float]:
    """Returns each task's times, and the step's. It runs twice, on copies of what it donates."""
    for _ in range(2):  # the first run warms the caches
        own = jax.block_until_ready(executor.undonated(leaves))
        log = _Log(executor.lowered)
        try:
            cluster.gather(None)
            began = time.perf_counter()
            jax.block_until_ready(executor(own, log.watch))
            seconds = max(cluster.gather(time.perf_counter() - began))
            timings = log.timings(began)
        finally:
            log.close()
    return timings, max([seconds, *(timing.end for timing in timings)])


class _Entry(NamedTuple):
    instruction: Run | Exchange
    micro_batch: int | None
    groups: tuple[int, ...]  # of devices
    after: list[int]  # the entries that produced its inputs


class _Log:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._entries: list[_Entry] = []
        self._observed: dict[int, tuple[float, Future[float]]] = {}  # an entry's dispatch and end
        # Maps (slot, micro-batch) to the entry that last wrote it. (slot, None) has the last writer
        # in any micro-batch.
        self._producers: dict[tuple[int, int | None], int | None] = {}
        self._observers: dict[int, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "jipu-measure")
        )

    def watch(self, call: Call, micro_batch: int | None, function: Function) -> Function:
        each, number, known = call.instruction, len(self._entries), self._producers
        after = [known.get((slot, micro_batch), known.get((slot, None))) for slot in each.inputs]
        for position, slot in enumerate(each.outputs):
            own = number if is_program(each) else after[position if type(each) is Handover else 0]
            known[slot, micro_batch] = known[slot, None] = own
        if not is_program(each):
            return function
        groups = self._lowered.devices.groups_of(self._lowered.plan.ipus_of(each))
        self._entries.append(_Entry(each, micro_batch, groups, [i for i in after if i is not None]))
        observer = self._observers[groups[0]]

        def timed(*args: Any) -> Sequence[Any]:
            dispatched = time.perf_counter()
            results = function(*args)
            if results[-1] is not None:  # None for another process's program
                self._observed[number] = dispatched, observer.submit(_time_when_ready, results[-1])
            return results

        return timed

    def timings(self, began: float) -> list[Timing]:
        own = [(i, at - began, end.result() - began) for i, (at, end) in self._observed.items()]
        observed: dict[int, tuple[float, float]] = {}
        for number, *times in (row for rows in cluster.gather(own) for row in rows):
            observed[number] = max(observed.get(number, (0.0, 0.0)), (times[0], times[1]))
        timings: list[Timing] = []
        free_at: dict[int, float] = defaultdict(float)
        for number, entry in enumerate(self._entries):
            dispatched, end = observed[number]
            arrivals = (timings[producer].end for producer in entry.after)
            start = max(dispatched, *(free_at[group] for group in entry.groups), *arrivals)
            end = max(start, end)  # another thread may have been slower to see an earlier end
            free_at.update(dict.fromkeys(entry.groups, end))
            timings.append(Timing(entry.instruction, entry.micro_batch, start, end))
        return timings

    def close(self) -> None:
        for observer in self._observers.values():
            observer.shutdown(cancel_futures=True)


def _time_when_ready(token: jax.Array) -> float:
    token.block_until_ready()
    return time.perf_counter()
