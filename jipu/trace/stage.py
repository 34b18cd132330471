"""`jipu.stage`: the decorator, context manager and statement that users mark their code with."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jipu.errors import check_count, encodable, refusal
from jipu.options import MOST_IPUS, MOST_STAGES
from jipu.trace import instances, marks
from jipu.trace.functions import WrappedFunction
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
        """A new function or module instance whose calls are under this mark."""
        if isinstance(target, staticmethod | classmethod):
            return cast(_Callable, type(target)(self(target.__func__)))
        _check_markable(target, repr(self))
        if (existing := _mark_on(target)) is not None:
            raise refusal(
                f"{_name(target)} is already marked {existing}, so it cannot be marked {self}.",
                "Mark the original, or take the old mark off with jipu.remove_stages first.",
            )
        return cast(_Callable, _wrap(target, self.mark))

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
    `jipu.jit` a mark does nothing. Applied to a module instance, it gives a new instance with the
    same parameters, whose calls are marked.

    Args:
        id: The stage's number. Without one, `Options.auto_stage` chooses it.
        ipu: The virtual IPU that runs the stage; by default its `id`.
        name: A label for reports.
        sticky: Whether the mark lasts past the end of the call or block, until the next mark.
    """
    if callable(id):
        raise refusal("jipu.stage was given a function.", "Give it an id first: @jipu.stage(0).")
    if id is not None:
        check_count("The stage id", id, minimum=0, maximum=MOST_STAGES - 1)
    if ipu is not None:
        check_count("The stage's ipu", ipu, minimum=0, maximum=MOST_IPUS - 1)
    elif id is not None and id >= MOST_IPUS:
        raise refusal(
            f"The stage id is {id}, and so is its IPU, which is beyond jipu's limit.",
            f"Give {MOST_IPUS - 1:,} or less, or say which IPU with ipu=.",
        )
    if not isinstance(name, str | None):
        raise refusal(f"The stage's name is {name!r}.", "Give a string.")
    id, ipu = (None if number is None else int(number) for number in (id, ipu))
    return Marker(Mark(id, ipu, name and encodable(name), bool(sticky)))


def remove_stages(f: _Callable) -> _Callable:
    """A new function or module instance, with every mark inside it switched off.

    `f` itself keeps its marks. The result, and the layers that it holds, may be marked afresh.
    """
    if not instances.is_module(f):
        _check_markable(f, "remove_stages")
    return cast(_Callable, _wrap(instances.without_marks(f), None))


def _wrap(target: Any, mark: Mark | None) -> Any:
    if isinstance(target, jax.tree_util.Partial):  # its arguments are its leaves
        return jax.tree_util.Partial(
            WrappedFunction(target.func, mark), *target.args, **target.keywords
        )
    if instances.is_module(target):
        return instances.wrap(target, mark and dataclasses.replace(mark, on_instance=True))
    return WrappedFunction(target, mark)


def _mark_on(target: Any) -> Mark | None:
    """The mark that covers the whole of a call of `target`, and so would hide a new one."""
    if isinstance(target, WrappedFunction) or instances.is_wrapped(target):
        return target.jipu_mark
    if inspect.ismethod(target):
        return _mark_on(target.__func__)
    if isinstance(target, jax.tree_util.Partial):
        return _mark_on(target.func)
    if instances.is_module(target):
        # Equinox's bound methods are modules, and Linen puts a wrapper around each method.
        method = getattr(target, "__func__", type(target).__call__)
        method = inspect.unwrap(method, stop=lambda f: isinstance(f, WrappedFunction))
        return method.jipu_mark if isinstance(method, WrappedFunction) else None
    return None


def _check_markable(target: Any, action: str) -> None:
    if isinstance(target, type):
        problem, fix = "is a class", "Apply it to an instance, or to the class's methods."
    elif not callable(target):
        problem, fix = "is not callable", instances.OTHER_WAYS
    elif any(
        test(target)
        for test in (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
        )
    ):
        problem, fix = "runs only after its call has returned", instances.OTHER_WAYS
    else:
        return
    raise refusal(f"{action} cannot be applied to {_name(target)}, which {problem}.", fix)


def _name(target: Any) -> str:
    return getattr(target, "__name__", f"this {type(target).__name__}")
