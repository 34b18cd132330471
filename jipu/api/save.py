"""Implements `jipu.save`, which writes several compiled steps to one file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from jipu.api.executable import Executable
from jipu.api.writing import write_steps
from jipu.errors import refusal
from jipu.frontend.arguments import describe

_COMPILE = "Give a list of what jipu.jit(f).compile(*args) returns, one for each shape."


def save(
    path: str | os.PathLike[str],
    executables: Sequence[Executable],
    *,
    frozen: Sequence[Any] = (),
    platforms: Sequence[str] | None = None,
) -> None:
    """Writes several `Executable`s to one file. `jipu.load` picks among them by argument shapes.

    Args:
        path: The file to write.
        executables: The compiled steps, such as one function at several batch sizes.
        frozen: Leading arguments of all of them, such as `(params,)`. They are stored once.
        platforms: Where the file is to run, such as `("cpu", "cuda")`. The default is the current
            platform.

    Examples:
        >>> import numpy as np
        >>> step, w = jipu.jit(lambda w, x: x @ w), np.ones((3, 2), "float32")
        >>> sizes = [step.compile(w, np.ones((rows, 3), "float32")) for rows in (1, 8)]
        >>> jipu.save("model.jipu", sizes, frozen=(w,))
        >>> jipu.load("model.jipu")(np.ones((8, 3), "float32")).shape
        (8, 2)
    """
    if not isinstance(executables, list | tuple):
        raise refusal(f"executables is {describe(executables)}.", _COMPILE)
    if not executables:
        raise refusal("executables is empty.", _COMPILE)
    for position, executable in enumerate(executables):
        if not isinstance(executable, Executable):
            raise refusal(f"executables[{position}] is {describe(executable)}.", _COMPILE)
    steps = [step for executable in executables for step in executable._as_saved()]
    if len(executables) > 1 and any(step.frozen_count for step in steps):
        raise refusal(
            "One of the executables was loaded with frozen arguments, which the others lack.",
            "Save it to a file of its own, or compile it again from its source.",
        )
    write_steps(path, steps, frozen, platforms)
