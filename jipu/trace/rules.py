"""Replays custom derivatives, whose rules JAX runs only after the forward trace has ended."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from jipu import compat
from jipu.errors import refusal
from jipu.ir.convert import struct
from jipu.ir.ops import Origin, nested_eqns
from jipu.ir.signature import CUSTOM_RULES


def trace_derivative(function: Callable[..., Any], args: Sequence[Any], eqns: Iterable[Any]) -> Any:
    """The jaxpr of `function`, which differentiates `eqns` and closes over no traced value."""
    if (jaxpr := _trace_without_leak(function, args)) is not None:
        return jaxpr
    rules = (rule for eqn in eqns for rule in nested_eqns(eqn) if rule.primitive in CUSTOM_RULES)
    culprit = next(filter(_leaks, rules), None)
    raise refusal(
        "The rule of a custom derivative closes over a traced value, so it cannot be replayed "
        "for each micro-batch.",
        "Pass that value as an argument of the function with the custom derivative.",
        culprit and Origin(traceback=culprit.source_info.traceback).source,
    )


def _trace_without_leak(function: Callable[..., Any], args: Sequence[Any]) -> Any | None:
    try:
        jaxpr = jax.make_jaxpr(function)(*args)
    except jax.errors.UnexpectedTracerError:
        return None
    # JAX often takes a dead tracer for a constant, and fails only when it lowers the program.
    return None if any(isinstance(value, jax.core.Tracer) for value in jaxpr.consts) else jaxpr


def _leaks(eqn: Any) -> bool:
    inputs = [core.Var(atom.aval) for atom in eqn.invars]
    call = core.jaxpr_as_fun(compat.make_jaxpr(inputs, [eqn.replace(invars=inputs)], eqn.outvars))
    closed_over = eqn.params["num_consts"]

    def both_passes(*args: Any) -> Any:
        results, pull_back = jax.vjp(
            lambda *moving: call(*args[:closed_over], *moving), *args[closed_over:]
        )
        return pull_back(results)

    return _trace_without_leak(both_passes, [struct(var.aval) for var in inputs]) is None
