"""Defers Ctrl-C during a step. Halfway through one, a donated carry could not be recovered."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers a first Ctrl-C when the block ends, and a second at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    held: list[Any] = []

    def hold(*arguments: Any) -> None:
        if held:
            handler(*held.pop())
        else:
            held.append(arguments)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held.pop())
