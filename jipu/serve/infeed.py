"""Defines `Infeed`, whose thread loads the next elements of a stream while the devices work."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jipu.errors import check_count, refusal
from jipu.frontend.arguments import describe

# Python cannot stop a thread that is inside the user's loader, so it is waited for only this long.
_SECONDS_TO_STOP = 2.0
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.1


@dataclass(frozen=True)
class _Failure:
    error: BaseException  # a StopIteration at the end of the stream


class Infeed:
    """Feeds a stream of pytrees to `repeat`, loading them ahead in the background.

    Each `repeat` goes on where the last one stopped, and reads no more than it needs.

    Args:
        iterable: Any iterable of pytrees: a list, a generator, a Grain or PyTorch loader.
        prefetch: How many elements may wait on the devices.

    Examples:
        >>> import numpy as np
        >>> infeed = jipu.Infeed(np.arange(5, dtype="float32"))
        >>> add = lambda total, x: (total + x, None)
        >>> [float(jipu.repeat(2, add, np.float32(0), infeed)) for _ in range(2)]
        [1.0, 5.0]
    """

    def __init__(self, iterable: Iterable[Any], prefetch: int = 3) -> None:
        check_count("prefetch", prefetch, minimum=1)
        is_iterable = isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")
        if not is_iterable or isinstance(iterable, Mapping | str | bytes):
            raise refusal(
                f"jipu.Infeed was given {describe(iterable)}.",
                "Give an iterable of batches, such as a list or the result of calling a generator.",
            )
        self._iterator = iter(iterable)
        self._prefetch = prefetch
        self._changed = threading.Condition()
        self._ready: deque[Any] = deque()
        self._wanted = 0  # how many more elements the running `repeat` needs
        self._is_in_use = False
        self._thread: threading.Thread | None = None
        self._is_loading = False
        self._place: Callable[[Any], Any] | None = None

    @contextlib.contextmanager
    def _reading(self, count: int) -> Iterator[None]:
        """Loads up to `count` elements. Those that are not taken stay for the next time."""
        with self._changed:
            if self._is_in_use:
                raise refusal(
                    "This Infeed is being read by another jipu.repeat.", "Give each its own."
                )
            self._is_in_use = True
        try:
            with self._changed:
                self._wanted = count
                if not self._is_loading:
                    self._thread = threading.Thread(None, self._load, "jipu-infeed", daemon=True)
                    self._thread.start()
                    self._is_loading = True
                self._changed.notify_all()
            yield
        finally:
            with self._changed:
                self._wanted, self._place, self._is_in_use = 0, None, False
                self._changed.notify_all()
            if self._thread is not None and self._thread.is_alive():
                self._thread.join(_SECONDS_TO_STOP)

    def _peek(self) -> Any:
        """Waits for the next element, or raises what the iterator raised in its place."""
        with self._changed:
            while not self._ready:
                self._changed.wait(_SECONDS_BETWEEN_SIGNAL_CHECKS)
            if isinstance(self._ready[0], _Failure):
                raise self._ready.popleft().error
            return self._ready[0]

    def _advance(self) -> None:
        with self._changed:
            self._ready.popleft()
            self._wanted -= 1
            self._changed.notify_all()

    def _load(self) -> None:
        while self._wait_for_room():
            try:
                element = jax.tree.map(snapshot, next(self._iterator))
                if (place := self._place) is not None:
                    element = place(element)
            except BaseException as error:
                element = _Failure(error)
            with self._changed:
                self._ready.append(element)
                self._changed.notify_all()

    def _wait_for_room(self) -> bool:
        """Waits until another element may be loaded. Returns False if no more are needed."""
        with self._changed:
            while len(self._ready) < self._wanted:
                if self._ready and isinstance(self._ready[-1], _Failure):
                    break
                if len(self._ready) < self._prefetch:
                    return True
                self._changed.wait()
            self._is_loading = False
            return False


def snapshot(leaf: Any) -> Any:
    """Copies an array that is not JAX's to NumPy, since its owner may overwrite its memory."""
    if isinstance(leaf, jax.Array) or not hasattr(leaf, "__array__"):
        return leaf
    return np.asarray(leaf).copy()
