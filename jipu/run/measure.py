"""Times the tasks of one real step, dispatched in the usual order and as asynchronously.

JAX says only when an array is ready. So a task's end is observed, by a thread that waits for it,
and its start is inferred: the latest of its dispatch, the ends of the tasks that made its inputs,
and the end of the task before it on the same devices.
"""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jipu.plan.types import Exchange, Run, Transfer
from jipu.run.compile import Unit
from jipu.run.devices import Layout, copy
from jipu.run.executor import Executor
from jipu.run.link import Call, Linked

# Waiting for a task's own result would race with the next task, which may be given it to overwrite.
_receipt = jax.jit(lambda _: jnp.zeros((), bool), keep_unused=True)


class Timing(NamedTuple):
    """Seconds from the start of the step."""

    instruction: Run | Exchange
    ipu: int
    start: float
    end: float


def time_step(executor: Executor, leaves: Sequence[Any]) -> tuple[list[Timing], float]:
    """Each task's times, and the step's. It runs twice, on copies of what it would use up."""
    linked = executor.linked
    for _ in range(2):  # the first run compiles the receipts and warms the caches
        own = [
            copy(leaf) if slot in linked.donated and isinstance(leaf, jax.Array) else leaf
            for slot, leaf in enumerate(leaves)
        ]
        own = jax.block_until_ready(executor.placed(own))
        log = _Log()
        timed = _Timed(linked, executor.layout, executor.compiled, log)
        try:
            began = time.perf_counter()
            jax.block_until_ready(timed(own))
            seconds = time.perf_counter() - began
            timings = log.timings(began)
        finally:
            log.close()
    return timings, max([seconds, *(timing.end for timing in timings)])


class _Entry(NamedTuple):
    instruction: Run | Exchange
    ipu: int
    devices: tuple[Any, ...]
    dispatched: float
    after: list[int]  # the entries that made its inputs
    ended: Future[float]


class _Log:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._makers: dict[int, tuple[weakref.ref[Any], int]] = {}  # by an array's id
        self._watchers: dict[Any, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "jipu-measure")
        )

    def task(self, call: Call, ipu: int, function: Callable[..., Any]) -> Callable[..., Any]:
        def logged(*inputs: Any) -> Any:
            after, devices = self._makers_of(inputs), call.target.devices
            dispatched = time.perf_counter()
            outputs = function(*inputs)
            receipt = _receipt(outputs[0]) if outputs else None
            ended = self._watchers[devices].submit(_time_when_ready, receipt)
            self._note(outputs, len(self._entries))
            entry = _Entry(call.instruction, ipu, devices, dispatched, after, ended)  # type: ignore[arg-type]
            self._entries.append(entry)
            return outputs

        return logged

    def transfer(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def logged(*inputs: Any) -> Any:
            outputs = function(*inputs)
            for maker in self._makers_of(inputs):
                self._note(outputs, maker)
            return outputs

        return logged

    def timings(self, began: float) -> list[Timing]:
        timings: list[Timing] = []
        free_at: dict[Any, float] = defaultdict(float)
        for entry in self._entries:
            arrivals = (timings[maker].end for maker in entry.after)
            start = max(entry.dispatched - began, free_at[entry.devices], *arrivals)
            # Another thread may have been slower to see the end of what came before.
            end = free_at[entry.devices] = max(start, entry.ended.result() - began)
            timings.append(Timing(entry.instruction, entry.ipu, start, end))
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


class _Timed(Executor):
    def __init__(
        self, linked: Linked, layout: Layout, compiled: Mapping[Unit, Any], log: _Log
    ) -> None:
        self._log = log
        super().__init__(linked, layout, compiled)

    def _function(self, call: Call) -> Callable[..., Sequence[Any]]:
        function, instruction = super()._function(call), call.instruction
        if isinstance(instruction, Run):
            return self._log.task(call, instruction.task.stage.ipu, function)
        if isinstance(instruction, Exchange):
            return self._log.task(call, self.linked.plan.buffers[call.outputs[0]].ipu, function)
        return self._log.transfer(function) if isinstance(instruction, Transfer) else function

    def _body(self, linked: Linked) -> Executor:
        return _Timed(linked, self.layout, self.compiled, self._log)


def _time_when_ready(receipt: jax.Array | None) -> float:
    if receipt is not None:
        receipt.block_until_ready()
    return time.perf_counter()
