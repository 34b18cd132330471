"""Splits a `device_put` or barrier over a pytree into an op for each leaf, so none has to move."""

from __future__ import annotations

import jax
from jax.extend.core import JaxprEqn, primitives

_FOR_EACH_LEAF = (primitives.device_put_p, jax.lax.optimization_barrier_p)


def split_by_leaf(eqn: JaxprEqn, is_marked: bool) -> list[JaxprEqn] | None:
    """Returns an equation for each operand, or None if `eqn` must stay whole.

    A barrier stays whole if it `is_marked`.
    """
    if eqn.primitive not in _FOR_EACH_LEAF or len(eqn.invars) < 2:
        return None
    if is_marked and eqn.primitive is jax.lax.optimization_barrier_p:
        return None
    return [
        eqn.replace(
            invars=[operand],
            outvars=[result],
            params={name: tuple(each[i : i + 1]) for name, each in eqn.params.items()},
        )
        for i, (operand, result) in enumerate(zip(eqn.invars, eqn.outvars, strict=True))
    ]
