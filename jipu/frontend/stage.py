"""Defines `jipu.stage`, `jipu.stages` and `jipu.remove_stages`, which mark the user's code."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax

from jipu.errors import check_count, encodable, refusal
from jipu.frontend import instances, marks
from jipu.frontend.functions import WrappedFunction
from jipu.frontend.marks import Mark
from jipu.options import MOST_IPUS, MOST_STAGES, checked_numbers

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


class _OpenBlocks(threading.local):
    """Holds each thread's open `with` blocks.

    A marker cannot, since it may be shared between threads or entered twice.
    """

    def __init__(self) -> None:
        self.stack: list[contextlib.AbstractContextManager[None]] = []


_open_blocks = _OpenBlocks()


@dataclasses.dataclass(frozen=True)
class Marker:
    """Applies a mark from `jipu.stage` or `jipu.stages`, as a decorator or a `with` block."""

    mark: Mark

    def __call__(self, target: _Callable) -> _Callable:
        """Returns a new function or module instance whose calls are under this mark."""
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
        if self.mark.parts:
            raise refusal(f"{self} has no end.", "Use it as a `with` block or a decorator.")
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
        ipu: The IPU that runs the stage: a device, or on a mesh a group of devices. The default is
            `id`.
        name: A label for reports.
        sticky: Whether the mark lasts past the end of the call or block, until the next mark.

    Returns:
        A mark, to use in a `with` statement, to apply to a function or module, or to `.begin()`.

    Examples:
        >>> double = jipu.stage(1)(lambda x: 2 * x)
        >>> jipu.jit(double)(1.0).devices() == {jax.devices()[1]}
        True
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


def stages(ids: Iterable[int], *, ipus: Iterable[int] | None = None) -> Marker:
    """Divides a scan over stacked layers into stages.

    The layers are the iterations of all outermost scans in the block that run over weights. They
    are cut, in the order that they run, into `len(ids)` parts that differ by at most one. Each IPU
    then holds only its layers' weights, gradient accumulators and optimizer state. Outside
    `jipu.jit` it does nothing.

    Args:
        ids: The stage of each part, as in `range(4)`, or for an uneven cut `[0] * 3 + [1] * 5`.
        ipus: The IPU of each part; by default its id.

    Returns:
        A mark to put around the scan, as a `with` block or a decorator.

    Examples:
        >>> def model(layers, h):
        ...     with jipu.stages(range(2)):
        ...         return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, layers)[0]
        >>> step = jipu.jit(jipu.pipeline(model, micro_batches=4))
        >>> [stage.ipu for stage in step.report(jnp.ones((6, 3, 3)), jnp.ones((8, 3))).stages]
        [0, 1]
    """
    numbers = checked_numbers("ids", ids, MOST_IPUS if ipus is None else MOST_STAGES)
    homes = numbers if ipus is None else checked_numbers("ipus", ipus, MOST_IPUS)
    if len(homes) != len(numbers):
        raise refusal(
            f"jipu.stages has {len(numbers)} ids and {len(homes)} ipus.", "Give an IPU for each id."
        )
    if list(numbers) != sorted(numbers):
        raise refusal(
            f"The ids of jipu.stages are {marks.spelled(numbers)}, but they must not fall.",
            "To return to an IPU, give a higher id: stages(range(4), ipus=[0, 1, 0, 1]).",
        )
    return Marker(Mark(None, None, None, False, parts=tuple(zip(numbers, homes, strict=True))))


def remove_stages(f: _Callable) -> _Callable:
    """Switches off every mark inside a function or module.

    Args:
        f: A function or module instance. It keeps its own marks.

    Returns:
        A new function or instance. It, and the layers that it holds, may be marked afresh.

    Examples:
        >>> double = jipu.stage(1)(lambda x: 2 * x)
        >>> jipu.jit(jipu.remove_stages(double))(1.0).devices() == {jax.devices()[0]}
        True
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
    """Returns the mark that covers the whole of a call of `target`, and so would hide a new one."""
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
