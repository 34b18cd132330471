"""Adds the effects that JAX does not declare, so that an op with any effect runs exactly once."""

from __future__ import annotations

from collections.abc import Iterable

from jax.extend.core import Effect, Jaxpr, JaxprEqn, primitives

from jipu.ir.ops import nested_eqns


class _Draws(Effect):
    """Marks `lax.rng_uniform`, which takes no key and gives new numbers each time that it runs."""


DRAWS = _Draws()


def all_effects(jaxprs: Iterable[Jaxpr]) -> frozenset[Effect]:
    return frozenset().union(*(with_effects(eqn).effects for j in jaxprs for eqn in j.eqns))


def with_effects(eqn: JaxprEqn, more: frozenset[Effect] = frozenset()) -> JaxprEqn:
    """Returns `eqn` with the effects `more`, and with `DRAWS` if it contains `lax.rng_uniform`.

    Such an equation may be evaluated, but not lowered.
    """
    if any(inner.primitive is primitives.rng_uniform_p for inner in nested_eqns(eqn)):
        more |= {DRAWS}
    return eqn.replace(effects=more.union(eqn.effects)) if more else eqn
