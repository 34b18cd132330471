"""Defines jipu's exceptions, and finds the user's source line for their messages."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import jax

UNKNOWN_LINE = "<unknown>"
_MACHINERY = tuple(os.path.dirname(path) + os.sep for path in (__file__, jax.__file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Error(Exception):
    """Reports whatever jipu refuses. The message names the thing, the source line and the fix.

    Examples:
        >>> try:
        ...     jipu.Options(replicas=0)
        ... except jipu.Error as error:
        ...     print("replicas is 0" in str(error))
        True
    """


class OutOfMemoryError(Error):
    """Reports a step that does not fit its target, or the accelerator that is to run it.

    Attributes:
        report: The `Report` of the step, which says where the memory goes.

    Examples:
        >>> step = jipu.jit(jnp.sin, jipu.Options(target=jipu.targets.MK2))
        >>> try:
        ...     step.compile(jax.ShapeDtypeStruct((2**30,), "float32"))
        ... except jipu.OutOfMemoryError as error:
        ...     print(error.report.fits)
        False
    """

    def __init__(self, message: str, report: Any) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> Any:
        return type(self), (*self.args, self.report)


def refusal(problem: str, fix: str, source: str | None = None) -> Error:
    """Returns an `Error` that points at `source`, or else at the user's current line."""
    return Error(f"{problem}\n  at {source or running_line()}\n  {fix}")


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    """Refuses a `value` that is none of `choices`."""
    choices = tuple(choices)
    if not isinstance(value, str) or value not in choices:
        raise refusal(f"Unknown {name} {value!r}.", f"Use one of {', '.join(map(repr, choices))}.")


def check_count(name: str, value: Any, minimum: int, maximum: int | None = None) -> None:
    """Refuses a `value` that is no whole number, or is out of range."""
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool | jax.Array)
    if not is_whole or value < minimum:
        raise refusal(f"{name} is {value!r}.", f"Give a whole number, {minimum} or more.")
    if maximum is not None and value > maximum:
        raise refusal(
            f"{name} is {value!r}, which is beyond jipu's limit.", f"Give {maximum:,} or less."
        )


def encodable(name: str) -> str:
    """Escapes lone surrogates in `name`, since no file, terminal or compiler takes them."""
    return name.encode("utf-8", "backslashreplace").decode("utf-8")


def running_line() -> str:
    return users_line(_running_frames())


def users_line(frames: Iterable[tuple[str, int]], otherwise: str = UNKNOWN_LINE) -> str:
    """Returns the innermost `file:line` in the user's code or, failing that, in a library."""
    library_line = None
    for filename, line in frames:
        if (owner := _owner(filename)) == "user":
            return source_line(filename, line)
        if owner == "library" and library_line is None:
            library_line = source_line(filename, line)
    return library_line or otherwise


def source_line(filename: str, line: int) -> str:
    """Returns `file:line`.

    A notebook's cell is named as in `In[3]:5`, not by its temporary file.
    """
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    cell = name_cell(filename) if name_cell else None
    return f"{cell[1] if cell else filename}:{line}"


def is_users_file(filename: str) -> bool:
    """Tells whether `filename` is neither Python's nor an installed package's."""
    return _owner(filename) == "user"


def is_machinery(filename: str) -> bool:
    """Tells whether `filename` is Python's, JAX's or jipu's."""
    return _owner(filename) == "machinery"


@functools.cache
def _owner(filename: str) -> str:
    if filename.startswith((*_MACHINERY, "<frozen")):
        return "machinery"
    if "site-packages" in filename or "dist-packages" in filename:
        return "library"
    return "machinery" if filename.startswith(_STANDARD_LIBRARY) else "user"


def _running_frames() -> Iterator[tuple[str, int]]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        # A dataclass's generated __init__ has no file.
        if (frame.f_code.co_filename, frame.f_code.co_name) != ("<string>", "__init__"):
            yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
