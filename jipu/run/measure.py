"""Times the tasks of one real step, dispatched in the usual order and as asynchronously.

JAX says only when an array is ready. So a task's end is observed, by a thread that waits for it,
and its start is inferred: the latest of its dispatch, the ends of the tasks that made its inputs,
and the end of the task before it on the same devices.
"""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from jipu.lower.calls import Call, Lowered, is_program
from jipu.plan.types import Exchange, Run, Transfer
from jipu.run.executor import Executor, Function


class Timing(NamedTuple):
    """Seconds from the start of the step."""

    instruction: Run | Exchange
    micro_batch: int | None
    start: float
    end: float


def time_step(executor: Executor, leaves: Sequence[Any]) -> tuple[list[Timing], float]:
    """Each task's times, and the step's. It runs twice, on copies of what it would use up."""
    for _ in range(2):  # the first run warms the caches
        own = jax.block_until_ready(executor.placed(executor.spared(leaves)))
        log = _Log(executor.lowered)
        try:
            began = time.perf_counter()
            jax.block_until_ready(executor(own, log.watch))
            seconds = time.perf_counter() - began
            timings = log.timings(began)
        finally:
            log.close()
    return timings, max([seconds, *(timing.end for timing in timings)])


class _Entry(NamedTuple):
    instruction: Run | Exchange
    micro_batch: int | None
    groups: tuple[int, ...]  # of devices
    dispatched: float
    after: list[int]  # the entries that made its inputs
    ended: Future[float]


class _Log:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._entries: list[_Entry] = []
        self._makers: dict[int, tuple[weakref.ref[Any], int]] = {}  # by an array's id
        self._watchers: dict[int, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "jipu-measure")
        )

    def watch(self, call: Call, part: int | None, function: Function, args: Sequence[Any]) -> Any:
        instruction, after = call.instruction, self._makers_of(args)
        dispatched = time.perf_counter()
        outputs = function(*args)
        if is_program(instruction):
            groups = self._lowered.devices.groups_of(self._lowered.plan.ipus_of(instruction))
            ended = self._watchers[groups[0]].submit(_time_when_ready, outputs[-1])
            self._note(outputs, len(self._entries))
            self._entries.append(_Entry(instruction, part, groups, dispatched, after, ended))
        elif isinstance(instruction, Transfer) and after:
            self._note(outputs, after[0])
        return outputs

    def timings(self, began: float) -> list[Timing]:
        timings: list[Timing] = []
        free_at: dict[int, float] = defaultdict(float)
        for entry in self._entries:
            arrivals = (timings[maker].end for maker in entry.after)
            start = max(entry.dispatched - began, *(free_at[g] for g in entry.groups), *arrivals)
            # Another thread may have been slower to see the end of what came before.
            end = max(start, entry.ended.result() - began)
            free_at.update(dict.fromkeys(entry.groups, end))
            timings.append(Timing(entry.instruction, entry.micro_batch, start, end))
        return timings

    def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.shutdown(cancel_futures=True)

    def _note(self, arrays: Sequence[Any], maker: int) -> None:
        for array in arrays:
            self._makers[id(array)] = weakref.ref(array), maker

    def _makers_of(self, arrays: Sequence[Any]) -> list[int]:
        # An id may have passed to another array since it was noted.
        noted = ((array, self._makers.get(id(array))) for array in arrays)
        return [note[1] for array, note in noted if note and note[0]() is array]


def _time_when_ready(receipt: jax.Array) -> float:
    receipt.block_until_ready()
    return time.perf_counter()
