"""Checks what is to be saved, and writes it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.tree_util import all_leaves

from jipu.api.binding import Binder, bind_shared
from jipu.archive import file, trees
from jipu.archive.file import Saved
from jipu.errors import Error, check_choice, refusal
from jipu.files import path_text
from jipu.frontend.arguments import describe
from jipu.mesh.grid import no_mesh_set
from jipu.run.collectives import is_readable

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def write_steps(
    path: str | os.PathLike[str], steps: Sequence[Saved], frozen: Any, platforms: Any
) -> None:
    path, first = path_text(path), steps[0]
    _check_frozen(frozen, first)
    if platforms is not None:
        _check_platforms(platforms)
        steps = [_for_platforms(step, tuple(dict.fromkeys(platforms))) for step in steps]
    _check_distinct(steps)
    with first.settings.applied():
        binders = [Binder(step, step.frozen_count) for step in steps]
        added, rests = bind_shared(binders, frozen, "frozen")
        leaves = (*first.frozen, *added)
        if not all(map(is_readable, leaves)):
            raise refusal(
                "frozen holds arrays that are on another process's devices.",
                "Fetch them first, with jipu.device_get in every process.",
            )
    steps = [replace(step, frozen_count=rests[0].start, frozen=leaves) for step in steps]
    with no_mesh_set():
        file.write(path, steps)


def _check_frozen(frozen: Any, step: Saved) -> None:
    if type(frozen) not in (tuple, list):
        raise refusal(
            f"frozen is {describe(frozen)}.",
            "Give a tuple of leading arguments, such as frozen=(params,).",
        )
    takes = step.positional[step.frozen_count :]
    if frozen and takes and takes[0].children and all_leaves(frozen[:1]):
        raise refusal(
            f"frozen starts with {describe(frozen[0])}, but the first argument is a pytree.",
            "Give a tuple of the arguments themselves, such as frozen=(params,).",
        )


def _check_platforms(platforms: Any) -> None:
    if not isinstance(platforms, tuple | list) or not platforms:
        raise refusal(
            f"platforms is {platforms!r:.80}.", 'Give a tuple of names, such as ("cpu", "cuda").'
        )
    for platform in platforms:
        check_choice("platform", platform, PLATFORMS)


def _for_platforms(step: Saved, platforms: tuple[str, ...]) -> Saved:
    if step.format is None:
        return replace(step, platforms=platforms)
    if set(platforms) != set(step.platforms):
        raise refusal(
            f"{step.name} was loaded from a file, which holds its code for {step.platforms}, not "
            f"for {platforms}.",
            "Leave platforms out, or compile it again from its source.",
        )
    return step


def _check_distinct(steps: Sequence[Saved]) -> None:
    for (i, one), (j, other) in itertools.combinations(enumerate(steps), 2):
        try:
            order = trees.match(one.arguments, other.arguments, "", (), {})
        except Error:
            continue
        pairs = zip(one.plan.arguments, (other.plan.arguments[n] for n in order), strict=True)
        if all((a.aval.shape, a.aval.dtype) == (b.aval.shape, b.aval.dtype) for a, b in pairs):
            raise refusal(
                f"Executables {i} ({one.name}) and {j} ({other.name}) take the same shapes and "
                "dtypes, so a call could not pick one.",
                "Leave one out, or save it to a file of its own.",
            )
