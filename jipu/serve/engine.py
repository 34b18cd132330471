"""Runs requests on two threads: one dispatches them in order, and one delivers their answers."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jipu.errors import refusal

QUEUE_LIMIT = 64


class Engine:
    """Runs jobs that dispatch work and return its arrays, which need not be ready yet.

    Args:
        depth: How many jobs may be on the devices at once.
    """

    def __init__(self, depth: int) -> None:
        self._own = threading.local()
        # This is not a method, because idle threads that referred to the engine would keep it alive
        # after its owner has dropped it.
        mark = functools.partial(setattr, self._own, "mark", True)
        self._dispatcher = ThreadPoolExecutor(1, "jipu-dispatch", mark)
        self._finisher = ThreadPoolExecutor(1, "jipu-finish", mark)
        self._on_devices = threading.Semaphore(depth)
        self.changed = threading.Condition()
        self._accepted = 0  # jobs that are not yet answered
        self.is_closed = False

    @property
    def is_calling_back(self) -> bool:
        """Tells whether this is one of the engine's threads, on which a callback must not wait."""
        return hasattr(self._own, "mark")

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        """Queues `job` and returns a future of its result. It waits while the queue is full."""
        answer: Future[Any] = Future()
        with self.changed:
            self.wait_for_room()
            self._dispatcher.submit(self._start, job, answer)
            self._accepted += 1
        return answer

    def wait_for_room(self) -> None:
        """Waits for room in the queue. While the caller holds `changed`, `submit` will not wait."""
        while self._accepted >= QUEUE_LIMIT and not (self.is_closed or self.is_calling_back):
            self.changed.wait()
        self.check_open()

    def call(self, job: Callable[[], Any]) -> Any:
        """Returns `submit(job).result()`, for a job whose order does not matter.

        If the engine is idle, the job runs on this thread, which saves three thread switches.
        """
        is_lone = False
        try:
            with self.changed:
                self.check_open()
                if not self._accepted:
                    is_lone, self._accepted = True, 1
            return jax.block_until_ready(job()) if is_lone else self.submit(job).result()
        finally:
            if is_lone:
                self._make_room()

    def check_open(self) -> None:
        if self.is_closed:
            raise refusal("This Runtime is closed.", "Make the call inside its `with` block.")

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()
        for pool in (self._dispatcher, self._finisher):
            pool.shutdown(wait=not self.is_calling_back)
        with self.changed:
            self.changed.wait_for(lambda: self._accepted <= 0 or self.is_calling_back)

    def _make_room(self) -> None:
        with self.changed:
            self._accepted -= 1
            self.changed.notify_all()

    def _start(self, job: Callable[[], Any], answer: Future[Any]) -> None:
        self._on_devices.acquire()
        result, failure = None, None
        try:
            if answer.set_running_or_notify_cancel():
                result = job()
        except BaseException as error:
            failure = error
        try:
            self._finisher.submit(self._finish, answer, result, failure)
        except RuntimeError:  # Python is exiting, or a callback has closed the engine
            self._finish(answer, result, failure)

    def _finish(self, answer: Future[Any], result: Any, failure: BaseException | None) -> None:
        try:
            jax.block_until_ready(result)
        except Exception as error:
            failure = error
        self._on_devices.release()
        self._make_room()
        if failure is not None:
            answer.set_exception(failure)
        elif not answer.cancelled():
            answer.set_result(result)
