"""Builds hashable keys that are equal when two equations, or two jaxprs, compute the same thing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from jipu import compat

CUSTOM_RULES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


class Key:
    """Wraps a tuple and caches its hash."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, *parts: Hashable) -> None:
        self._parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._hash == other._hash and self._parts == other._parts


def eqn_key(eqn: JaxprEqn) -> Key:
    """Returns a key of the primitive, parameters and types of `eqn`.

    Custom derivative rules are left out.
    """
    params = eqn.params
    if eqn.primitive in CUSTOM_RULES:
        params = {"call_jaxpr": params["call_jaxpr"]}
    return Key(
        eqn.primitive,
        tuple((name, _value_key(value)) for name, value in params.items()),
        tuple(atom.aval for atom in eqn.invars),
        eqn.ctx,
    )


def jaxpr_key(jaxpr: Jaxpr) -> Key:
    """Returns a key of the equations, wiring and constants of a closed jaxpr."""
    inner = jaxpr.jaxpr
    steps = ((eqn_key(eqn), eqn.invars, eqn.outvars) for eqn in inner.eqns)
    wiring = wiring_key([*inner.constvars, *inner.invars], steps, inner.outvars)
    return Key(wiring, *map(_array_key, jaxpr.consts))


def wiring_key(
    inputs: Sequence[Any],
    steps: Iterable[tuple[Hashable, Sequence[Any], Sequence[Any]]],
    outputs: Sequence[Any],
) -> Key:
    """Returns a key for straight-line code, given each step's own key, operands and results."""
    numbers = {var: number for number, var in enumerate(inputs)}

    def refer(atoms: Sequence[Any]) -> tuple[Hashable, ...]:
        return tuple(literal_key(a) if isinstance(a, Literal) else numbers[a] for a in atoms)

    parts = []
    for key, operands, results in steps:
        parts.append((key, refer(operands)))
        for var in results:
            numbers[var] = len(numbers)
    return Key(tuple(var.aval for var in inputs), tuple(parts), refer(outputs))


def literal_key(literal: Literal) -> Hashable:
    return literal.aval, _array_key(literal.val)


def _array_key(value: Any) -> Hashable:
    is_traced = isinstance(value, jax.core.Tracer)
    if is_traced or (isinstance(value, jax.Array) and compat.is_key(value)):
        return id(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def _value_key(value: Any) -> Hashable:
    if compat.is_jaxpr(value):
        return jaxpr_key(compat.closed(value))
    if isinstance(value, tuple | list):
        return tuple(map(_value_key, value))
    if isinstance(value, float | np.ndarray):
        return _array_key(value)  # by bits, since 0.0 == -0.0
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value
