"""Reads a request as rows, and finds the saved steps that take such rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray

from jipu import compat
from jipu.api.binding import Binder, Fit
from jipu.api.signature import check_alive, leaf_types
from jipu.archive import trees
from jipu.errors import Error, refusal
from jipu.report.text import counted


@dataclass(frozen=True, eq=False)
class Family:
    """Groups the saved steps whose arguments differ only in the number of rows."""

    binder: Binder  # of the first step
    arguments: tuple[ShapedArray, ...]  # the types of a request's leaves, in the first step
    key_results: Mapping[int, ShapedArray]  # the results that are typed keys, by position
    steps: dict[int, int]  # for each number of rows, the step's position in the file

    @property
    def largest(self) -> int:
        return max(self.steps)


class Rows(NamedTuple):
    """Holds a request that has been checked against its family."""

    family: Family
    size: int
    leaves: list[np.ndarray]  # copies, in the saved order; a typed key is its data
    fit: Fit


def find_families(binders: Sequence[Binder]) -> list[Family]:
    """Groups steps into families. Raises unless axis 0 of every argument and result is rows."""
    families: dict[Any, Family] = {}
    for number, binder in enumerate(binders):
        saved, size = binder.saved, _saved_size(binder)
        arguments = tuple(buffer.aval for buffer in saved.plan.arguments[binder.first_leaf :])
        keys = {i: aval for i, aval in enumerate(_results(binder)) if compat.is_key(aval)}
        form = saved.positional[binder.start :], saved.arguments.children[1], _row_types(arguments)
        family = families.setdefault(form, Family(binder, arguments, keys, {}))
        if _answer_form(binder) != _answer_form(family.binder):
            raise refusal(
                f"batch_timeout is given, but {saved.name} for {counted(size, 'row')} answers a "
                f"row in another form than {family.binder.saved.name} for {min(family.steps)}.",
                "Save one function for several batch sizes, or leave batch_timeout out.",
            )
        family.steps[size] = number
    return list(families.values())


def read_rows(families: Sequence[Family], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Rows:
    leaves, tree = jax.tree.flatten((args, kwargs))
    faults = []
    for family in families:
        try:
            return _read(family, leaves, family.binder.fit(tree))
        except Error as error:
            faults.append(error)
    if len(faults) == 1:
        raise faults[0]
    reasons = dict.fromkeys(str(fault).partition("\n")[0] for fault in faults)
    raise refusal(
        "The request fits none of the saved programs:\n    " + "\n    ".join(reasons),
        "Send rows of a shape that `jipu inspect FILE` lists.",
    )


def _read(family: Family, leaves: Sequence[Any], fit: Fit) -> Rows:
    leaves, names = [leaves[i] for i in fit.argument_order], family.binder.names
    types = leaf_types(leaves, lambda: names)
    check_alive(leaves, names)
    for name, (shape, dtype, _), aval in zip(names, types, family.arguments, strict=True):
        if not shape or (shape[1:], dtype) != (aval.shape[1:], aval.dtype):
            raise refusal(
                f"{name} is {dtype} of shape {shape}, but the program takes {aval.dtype} of shape "
                f"({', '.join(map(str, ('rows', *aval.shape[1:])))}).",
                "Pass that shape and dtype. A single row needs its axis 0 too, as in x[None].",
            )
        if shape[0] != (size := types[0][0][0]):
            raise refusal(
                f"{names[0]} has {counted(size, 'row')}, but {name} has {shape[0]}.",
                "Give every array of a request the same size along axis 0.",
            )
    if not 0 < size <= family.largest:
        raise refusal(
            f"The request has {size} rows, and the largest saved size is {family.largest}.",
            f"Send from 1 to {counted(family.largest, 'row')} at a time.",
        )
    return Rows(family, size, list(map(_on_host, leaves, family.arguments)), fit)


def _on_host(leaf: Any, aval: ShapedArray) -> np.ndarray:
    if compat.is_key(aval):
        return np.array(jax.random.key_data(leaf))
    return np.asarray(leaf).astype(aval.dtype)


def _saved_size(binder: Binder) -> int:
    saved, fix = binder.saved, "or leave batch_timeout out."
    avals = [buffer.aval for buffer in saved.plan.arguments[binder.first_leaf :]]
    if not avals:
        raise refusal(
            f"batch_timeout is given, but {saved.name} has no arguments left for a request.",
            f"Give fewer leading arguments, {fix}",
        )
    size = avals[0].shape[0] if avals[0].shape else 0
    results = (f"result{path}" for path in trees.leaf_paths(saved.results))
    for name, aval in zip((*binder.names, *results), (*avals, *_results(binder)), strict=True):
        if not size or aval.shape[:1] != (size,):
            raise refusal(
                f"batch_timeout is given, but {name} of {saved.name} has the shape {aval.shape}, "
                f"not one entry along axis 0 for each row{f' of {size}' if size else ''}.",
                f"Return only rows, and pass what all rows share as a leading argument; {fix}",
            )
    return size


def _results(binder: Binder) -> list[ShapedArray]:
    plan = binder.saved.plan
    return [plan.buffers[slot].aval for slot in plan.results]


def _row_types(avals: Sequence[ShapedArray]) -> tuple[Any, ...]:
    return tuple((aval.shape[1:], aval.dtype) for aval in avals)


def _answer_form(binder: Binder) -> Any:
    return list(trees.leaf_paths(binder.saved.results)), _row_types(_results(binder))
