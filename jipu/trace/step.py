"""Traces the function given to `jipu.jit`, for one set of argument types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Var

from jipu.errors import refusal
from jipu.ir.ops import Region
from jipu.options import Options
from jipu.trace.flatten import flatten


@dataclass(frozen=True, eq=False)
class Step:
    """A traced function. The region's inputs are the leaves of its arguments, then `constants`."""

    region: Region
    constants: dict[Var, Any]
    names: tuple[str, ...]  # of the arguments' leaves
    in_tree: Any  # of `(args, kwargs)`
    out_tree: Any

    @property
    def arguments(self) -> tuple[Var, ...]:
        return self.region.inputs[: len(self.names)]


def trace(
    function: Callable[..., Any],
    in_tree: Any,
    leaves: Sequence[jax.ShapeDtypeStruct],
    names: Sequence[str],
    options: Options,
) -> Step:
    def flat(*values: Any) -> Any:
        args, kwargs = in_tree.unflatten(values)
        return function(*args, **kwargs)

    jaxpr, results = jax.make_jaxpr(flat, return_shape=True)(*leaves)
    region, constants = flatten(jaxpr, options)
    if any(isinstance(value, jax.core.Tracer) for value in constants.values()):
        raise refusal(
            "The function given to jipu.jit closes over a traced value.",
            "Make jipu.jit the outermost transformation.",
        )
    return Step(region, constants, tuple(names), in_tree, jax.tree.structure(results))
