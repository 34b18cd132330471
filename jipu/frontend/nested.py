"""Rewrites the jaxprs nested in an equation, and finds those that JAX does not expose."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn

from jipu import compat
from jipu.ir.convert import struct
from jipu.ir.ops import inner_code, is_opaque


def map_code(eqn: JaxprEqn, change: Callable[[Jaxpr], Jaxpr]) -> JaxprEqn:
    """Returns `eqn` with `change` applied to each jaxpr in it, or itself if none changes."""

    def mapped(value: Any) -> Any:
        if compat.is_jaxpr(value):
            return change(value)
        if isinstance(value, tuple) and any(map(compat.is_jaxpr, value)):
            items = list(map(mapped, value))
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return tuple.__new__(type(value), items)
        return value

    if not inner_code(eqn):
        return eqn
    params = {name: mapped(value) for name, value in eqn.params.items()}
    is_same = all(params[name] is value for name, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def hidden_code(eqn: JaxprEqn) -> list[Jaxpr]:
    """Returns the jaxprs buried in a primitive's parameters, or those that it will expand to."""
    if compat.high_primitive(eqn) is not None:
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        return [jax.make_jaxpr(expand)(*(struct(atom.aval) for atom in eqn.invars))]
    if is_opaque(eqn):
        return []
    return [compat.closed(jaxpr) for jaxpr in _jaxprs_in(list(eqn.params.values()), depth=4)]


def established_form(eqn: JaxprEqn) -> JaxprEqn:
    """Converts a `jax.checkpoint` traced under `jax_remat3` to the usual primitive.

    Any other equation is returned unchanged.
    """
    held: Any = compat.high_primitive(eqn)
    if type(held).__name__ != "RematTraced":
        return eqn
    function = jax.checkpoint(core.jaxpr_as_fun(held.jaxpr), policy=held.policy)
    (usual,) = jax.make_jaxpr(function)(*(struct(atom.aval) for atom in eqn.invars)).eqns
    return eqn.replace(primitive=usual.primitive, params=usual.params)


def _jaxprs_in(value: Any, depth: int) -> Iterator[Jaxpr]:
    if compat.is_jaxpr(value):
        yield value
    elif depth and not callable(value) and not isinstance(value, str | int | None):
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for part in value if isinstance(value, list | tuple) else parts.values():
            yield from _jaxprs_in(part, depth - 1)
