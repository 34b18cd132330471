"""Makes dispatch asynchronous where XLA's is not, with a thread for each group of devices.

XLA starts a GPU program on the calling thread, and a `cond`, a `while_loop` or a callback blocks
it; so does a callback on a CPU. With one thread, a stage that blocks would stop all the others.
So the host walks the calls as usual, but hands each to its devices' thread and gets placeholders
for the results. Each device still gets its calls in the plan's order.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jipu.frontend.settings import current_settings

# How many calls may wait for one thread. The plan's own waits bound the memory of large ones.
_MOST_QUEUED = 256


@dataclass(slots=True, eq=False)
class Pending:
    """Stands for an array. Its `value` is available once `produced` is set."""

    value: Any = None
    produced: threading.Event | None = None
    # Set once the latest call that writes or reads it has been dispatched. The next call waits for
    # this, because it may donate the array.
    released: threading.Event | None = None


class _Job(NamedTuple):
    after: set[threading.Event | None]
    function: Callable[..., Sequence[Any]]
    args: Sequence[Any]
    results: Sequence[Pending]
    done: threading.Event


class Dispatcher:
    """Owns one step's threads. They end with the `with` block, which raises their first error."""

    def __init__(self) -> None:
        self._settings = current_settings()  # a new thread does not inherit them
        self._workers: dict[Hashable, tuple[threading.Thread, queue.Queue[_Job | None]]] = {}
        self._latest: dict[Hashable, threading.Event] = {}
        self._error: BaseException | None = None

    def __enter__(self) -> Dispatcher:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._error = self._error or error  # after which the threads skip what is queued
        try:
            self._join()
        except BaseException as interrupt:
            self._error = interrupt
            self._join()
        if self._error is not None and error is None:
            raise self._error

    def submit(
        self,
        streams: Sequence[Hashable],
        function: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        count: int,
    ) -> list[Pending]:
        """Queues a call after the earlier ones of all its `streams`, on the first one's thread.

        A call waits only for calls that were submitted before it, so the threads cannot deadlock.
        """
        if self._error is not None:
            raise self._error
        done, after = threading.Event(), set(map(self._latest.get, streams))
        self._latest.update(dict.fromkeys(streams, done))
        for arg in args:
            if type(arg) is Pending:
                after.add(arg.released)
                arg.released = done
        if streams[0] not in self._workers:
            jobs: queue.Queue[_Job | None] = queue.Queue(_MOST_QUEUED)
            # It is a daemon, because a wait for a process that has failed would never return.
            thread = threading.Thread(None, self._work, "jipu-launch", (jobs,), daemon=True)
            self._workers[streams[0]] = thread, jobs
            thread.start()
        results = [Pending(None, done, done) for _ in range(count)]
        self._workers[streams[0]][1].put(_Job(after - {done}, function, args, results, done))
        return results

    def value(self, value: Any) -> Any:
        """Waits until the call that produces `value` has been made, and returns its array."""
        if type(value) is not Pending:
            return value
        if value.produced is not None:
            value.produced.wait()
        if self._error is not None:
            raise self._error
        return value.value

    def _join(self) -> None:
        running = [worker for worker in self._workers.values() if worker[0].is_alive()]
        for _, jobs in running:
            jobs.put(None)
        for thread, _ in running:
            thread.join()

    def _work(self, jobs: queue.Queue[_Job | None]) -> None:
        with self._settings.applied():
            while self._make(jobs.get()):
                pass
            # JAX tracks effects by thread, so the caller's own barrier would miss these.
            self._make(_Job(set(), lambda: jax.effects_barrier() or (), (), (), threading.Event()))

    def _make(self, job: _Job | None) -> bool:
        if job is None:
            return False
        for event in filter(None, job.after):
            event.wait()
        try:
            if self._error is None:
                args = [arg.value if type(arg) is Pending else arg for arg in job.args]
                for result, value in zip(job.results, job.function(*args), strict=True):
                    result.value = value
        except BaseException as error:
            self._error = self._error or error
        job.done.set()
        return True
