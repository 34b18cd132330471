"""`jipu.stage`: the decorator, context manager and statement that users mark their code with."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jipu.errors import check_count, refusal
from jipu.trace import marks
from jipu.trace.marks import Mark

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


class _OpenBlocks(threading.local):
    """A marker may be shared between threads and entered twice, so it cannot hold its block."""

    def __init__(self) -> None:
        self.stack: list[contextlib.AbstractContextManager[None]] = []


_open_blocks = _OpenBlocks()


@dataclasses.dataclass(frozen=True)
class Marker:
    """What `jipu.stage` returns."""

    mark: Mark

    def __call__(self, target: _Callable) -> _Callable:
        @functools.wraps(target)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return target(*args, **kwargs)

        return cast(_Callable, call)

    def __enter__(self) -> None:
        block = marks.marked(self.mark)
        block.__enter__()
        _open_blocks.stack.append(block)

    def __exit__(self, *exception: Any) -> None:
        _open_blocks.stack.pop().__exit__(*exception)

    def begin(self) -> None:
        """Marks everything from here until the next mark."""
        marks.announce(dataclasses.replace(self.mark, sticky=True))

    def __repr__(self) -> str:
        return repr(self.mark)


def stage(
    id: int | None = None, *, ipu: int | None = None, name: str | None = None, sticky: bool = False
) -> Marker:
    """Marks code as one stage of a pipeline: a decorator, a `with` block, or `.begin()`.

    Data flows from lower stage ids to higher. In nested calls the innermost mark wins. Outside
    `jipu.jit` a mark does nothing.

    Args:
        id: The stage's number. Without one, `Options.auto_stage` chooses it.
        ipu: The virtual IPU that runs the stage; by default its `id`.
        name: A label for reports.
        sticky: Whether the mark lasts past the end of the call or block, until the next mark.
    """
    if callable(id):
        raise refusal("jipu.stage was given a function.", "Give it an id first: @jipu.stage(0).")
    if id is not None:
        check_count("The stage id", id, minimum=0)
    if ipu is not None:
        check_count("The stage's ipu", ipu, minimum=0)
    if not isinstance(name, str | None):
        raise refusal(f"The stage's name is {name!r}.", "Give a string.")
    id, ipu = (None if number is None else int(number) for number in (id, ipu))
    return Marker(Mark(id, ipu, name, bool(sticky)))
