"""Finds the custom derivatives in a loss, and traces their rules to learn of their effects."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.recording import Replaying, users_rules
from jipu.ir.convert import struct
from jipu.ir.ops import Origin, nested_eqns
from jipu.ir.signature import CUSTOM_RULES


def is_custom_rule(eqn: JaxprEqn) -> bool:
    return eqn.primitive in CUSTOM_RULES or compat.high_primitive(eqn) is not None


def has_custom_rule(eqn: JaxprEqn) -> bool:
    return any(map(is_custom_rule, nested_eqns(eqn)))


def has_backward_rule(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` has a `custom_vjp`, whose gradients need not be linear."""
    rules = filter(is_custom_rule, nested_eqns(eqn))
    return any(rule.primitive is not core.primitives.custom_jvp_call_p for rule in rules)


def record_rules(jaxpr: Jaxpr, wrt: Sequence[int]) -> tuple[Jaxpr, list[Jaxpr]]:
    """Returns the loss `jaxpr` with rules that replay what they do now, and traces of those rules.

    `recording_rules` has already traced the forward rules. The backward ones are due now.
    """
    jaxpr = Replaying().jaxpr(jaxpr)
    rules = users_rules(jaxpr.eqns)
    distinct = {id(rule): rule for rule in rules}.values()
    traces = [trace for rule in distinct for trace in rule_traces(rule)]
    # Only the derivative of the whole loss tells which cotangents are zero.
    if any(rule.params["symbolic_zeros"] for rule in rules):

        def loss(*args: Any) -> Any:
            return core.jaxpr_as_fun(jaxpr)(*args)[0]

        with contextlib.suppress(Exception):  # the loop's own derivative will raise it again
            traces.append(jax.make_jaxpr(jax.grad(loss, wrt))(*map(struct, jaxpr.in_avals)))
    return jaxpr, traces


def rule_traces(eqn: JaxprEqn) -> list[Jaxpr]:
    """Traces both passes of each of the user's rules in `eqn` that has no `symbolic_zeros`."""
    traces = []
    for rule in (rule for rule in users_rules([eqn]) if not rule.params["symbolic_zeros"]):
        with contextlib.suppress(Exception):  # if the rule is needed, it will raise again
            traces.append(_trace_rule(rule))
    return traces


def trace_derivative(
    function: Callable[..., Any], args: Sequence[Any], eqns: Iterable[JaxprEqn]
) -> Jaxpr:
    """Returns the jaxpr of `function`, which differentiates `eqns`, or refuses a leaking rule."""
    if (jaxpr := _without_leak(lambda: jax.make_jaxpr(function)(*args))) is not None:
        return jaxpr
    rules = (rule for eqn in eqns for rule in nested_eqns(eqn) if rule.primitive in CUSTOM_RULES)
    leaking = (r for r in rules if _without_leak(functools.partial(_trace_rule, r)) is None)
    culprit = next(leaking, None)
    raise refusal(
        "The rule of a custom derivative closes over a traced value, so it cannot be replayed "
        "for each micro-batch.",
        "Pass that value as an argument of the function with the custom derivative.",
        culprit and Origin(traceback=culprit.source_info.traceback).source,
    )


def _without_leak(trace: Callable[[], Jaxpr]) -> Jaxpr | None:
    try:
        jaxpr = trace()
    except jax.errors.UnexpectedTracerError:
        return None
    # JAX often takes a dead tracer for a constant, and fails only when it lowers the program.
    return None if any(isinstance(value, jax.core.Tracer) for value in jaxpr.consts) else jaxpr


def _trace_rule(eqn: JaxprEqn) -> Jaxpr:
    inputs = [core.Var(atom.aval) for atom in eqn.invars]
    outputs = [core.Var(var.aval) for var in eqn.outvars]
    floats = [var for var in outputs if jnp.issubdtype(var.aval.dtype, jnp.inexact)]
    alone = compat.make_jaxpr(inputs, [eqn.replace(invars=inputs, outvars=outputs)], floats)
    call, closed_over = core.jaxpr_as_fun(alone), eqn.params["num_consts"]

    def both_passes(*args: Any) -> Any:
        results, pull_back = jax.vjp(
            lambda *moving: call(*args[:closed_over], *moving), *args[closed_over:]
        )
        return pull_back(results)

    return jax.make_jaxpr(both_passes)(*(struct(var.aval) for var in inputs))
