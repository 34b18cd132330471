"""Wraps a function so that it runs under a mark, or with its marks switched off."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from jipu.frontend import marks
from jipu.frontend.marks import Mark
from jipu.frontend.naming import reduce_by_name


def label(mark: Mark | None) -> str:
    """Returns what the user wrote to get a wrapper: `stage(...)`, or else `remove_stages`."""
    return "remove_stages" if mark is None else repr(mark)


class WrappedFunction:
    """Calls a function under `jipu_mark` or, if that is `None`, with its marks switched off.

    It is a class because a closure has a poor `repr` and cannot be pickled.
    """

    # Slots, because a later decorator's `functools.wraps` copies `__dict__`.
    __slots__ = ("__dict__", "__weakref__", "_jipu_function", "jipu_mark")

    def __init__(self, function: Callable[..., Any], mark: Mark | None) -> None:
        self._jipu_function = function
        self.jipu_mark = mark
        has_own_attributes = isinstance(function, types.FunctionType)
        functools.update_wrapper(self, function, updated=("__dict__",) * has_own_attributes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with marks.switched_off() if self.jipu_mark is None else marks.marked(self.jipu_mark):
            return self._jipu_function(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = hasattr(type(self._jipu_function), "__get__")
        if instance is None or not binds or isinstance(self._jipu_function, types.MethodType):
            return self
        return types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `__deepcopy__` and its like would leave the mark behind
            raise AttributeError(name)
        return getattr(self._jipu_function, name)

    def __repr__(self) -> str:
        return f"{label(self.jipu_mark)}({self._jipu_function!r})"

    def __reduce__(self) -> Any:
        # These are set again from the function, and annotations need not pickle.
        copied = (*functools.WRAPPER_ASSIGNMENTS, "__wrapped__")
        added = {name: value for name, value in vars(self).items() if name not in copied}
        rebuild = WrappedFunction, (self._jipu_function, self.jipu_mark), added or None
        return reduce_by_name(self) or rebuild

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WrappedFunction) and (
            (self._jipu_function, self.jipu_mark) == (other._jipu_function, other.jipu_mark)
        )

    def __hash__(self) -> int:
        return hash((self._jipu_function, self.jipu_mark))
