"""Custom derivatives, whose rules JAX runs only after the forward trace has ended."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core, linear_util
from jax.extend.core import Jaxpr, JaxprEqn

from jipu import compat
from jipu.errors import is_machinery, refusal
from jipu.frontend.arguments import is_array
from jipu.frontend.nested import map_code
from jipu.ir.convert import struct
from jipu.ir.ops import Origin, nested_eqns
from jipu.ir.signature import CUSTOM_RULES


def is_custom_rule(eqn: JaxprEqn) -> bool:
    return eqn.primitive in CUSTOM_RULES or compat.high_primitive(eqn) is not None


def has_custom_rule(eqn: JaxprEqn) -> bool:
    return any(map(is_custom_rule, nested_eqns(eqn)))


def has_backward_rule(eqn: JaxprEqn) -> bool:
    """Whether it has a `custom_vjp`, whose gradients need not be linear in its cotangents."""
    rules = filter(is_custom_rule, nested_eqns(eqn))
    return any(rule.primitive is not core.primitives.custom_jvp_call_p for rule in rules)


def record_rules(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Jaxpr]]:
    """`jaxpr` with its rules traced now, as `jax.grad` would trace them; and those traces.

    Later, a `with` block may have ended, or a variable that a rule reads may have changed.
    """
    done: dict[int, Jaxpr] = {}
    traces: list[Jaxpr] = []

    def equation(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive not in CUSTOM_RULES:
            return map_code(eqn, recorded)
        # A rule that is told of zeros has a trace for each pattern of them, which is not known yet.
        if eqn.params["symbolic_zeros"] or _is_jaxs_own(eqn):
            return eqn
        pinned = _pinned(eqn)
        with contextlib.suppress(Exception):  # if the rule is needed, it will raise again
            traces.append(_trace_rule(pinned))
            return pinned
        return eqn

    def recorded(code: Jaxpr) -> Jaxpr:
        if id(code) not in done:
            eqns = list(map(equation, code.eqns))
            is_same = all(new is old for new, old in zip(eqns, code.eqns, strict=True))
            done[id(code)] = code if is_same else compat.with_code(code, eqns=eqns)
        return done[id(code)]

    return recorded(jaxpr), traces


def rule_traces(eqn: JaxprEqn) -> list[Jaxpr]:
    """Both passes of each custom derivative in `eqn`."""
    alone = compat.make_jaxpr([], [eqn], [])
    return record_rules(alone)[1]


def trace_derivative(
    function: Callable[..., Any], args: Sequence[Any], eqns: Iterable[JaxprEqn]
) -> Jaxpr:
    """The jaxpr of `function`, which differentiates `eqns` and closes over no traced value."""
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


def _is_jaxs_own(eqn: JaxprEqn) -> bool:
    """Its rules read nothing but JAX's settings, which the loop keeps."""
    rule = eqn.params.get("bwd") or eqn.params["jvp_jaxpr_fun"]
    return is_machinery(rule.debug_info.func_filename or "")


def _pinned(eqn: JaxprEqn) -> JaxprEqn:
    """`eqn` with rules that repeat their first trace. JAX does that itself for a `custom_jvp`."""
    if "bwd" not in eqn.params:
        return eqn
    forward, backward = eqn.params["fwd_jaxpr_thunk"], eqn.params["bwd"]
    first: list[Any] = []

    def same_forward(*perturbed: bool) -> Any:
        if not first:
            first.append(perturbed)
        # JAX remembers that trace, and on each call puts back the structure of its residuals.
        return forward.call_wrapped(*first[0])

    rules = {
        "fwd_jaxpr_thunk": linear_util.wrap_init(same_forward, debug_info=forward.debug_info),
        "bwd": linear_util.wrap_init(
            _traced_once(backward.call_wrapped), debug_info=backward.debug_info
        ),
    }
    return eqn.replace(params={**eqn.params, **rules})


def _traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of arrays, run once for each set of types. Its results may hold other leaves."""
    traces: dict[Any, tuple[Jaxpr, list[Any]]] = {}

    def replay(*given: Any) -> Any:
        args = [_zeros(x.aval) if isinstance(x, SymbolicZero) else x for x in given]
        key = tuple((aval.shape, aval.dtype) for aval in map(jax.typeof, args))
        if key not in traces:
            layout: list[Any] = []

            def arrays(*values: Any) -> list[Any]:
                leaves, tree = jax.tree.flatten(function(*values))
                layout.extend((tree, [None if is_array(x) else x for x in leaves]))
                return list(filter(is_array, leaves))

            traces[key] = jax.make_jaxpr(arrays)(*args), layout
        jaxpr, (tree, others) = traces[key]
        results = iter(core.jaxpr_as_fun(jaxpr)(*args))
        return tree.unflatten([next(results) if x is None else x for x in others])

    return replay


def _zeros(aval: Any) -> Any:
    return (np if aval.dtype == jax.dtypes.float0 else jnp).zeros(aval.shape, aval.dtype)
