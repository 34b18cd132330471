"""Traces the rules of custom derivatives at the moment when `jax.grad` would call them.

jipu traces a loss first and differentiates it later, and JAX calls a rule only then. By that time a
`with` block may have ended, or a loop variable that the rule reads may have moved on. So each rule
is traced early, and replaced by one that replays that trace.

A rule with `symbolic_zeros=True` has one trace for each pattern of zero tangents. A pattern that
was not recorded reuses a trace that has more tangents, and passes real zeros for those.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core, linear_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from jipu import compat
from jipu.errors import is_machinery
from jipu.frontend.arguments import is_array
from jipu.frontend.nested import map_code
from jipu.ir.convert import struct
from jipu.ir.ops import nested_eqns
from jipu.ir.signature import CUSTOM_RULES

Pattern = tuple[bool, ...]  # for each operand of a rule, whether its tangent is not zero


@contextlib.contextmanager
def recording_rules(parameters: Iterable[jax.Array]) -> Iterator[None]:
    """Records each rule that the block applies to `parameters`, or to what is made from them."""
    with core.take_current_trace() as trace, core.set_current_trace(_Recorder(trace, parameters)):
        yield


class _Recorder:
    """Acts as a JAX trace that records rules, and forwards every op to the parent trace."""

    def __init__(self, parent: Any, parameters: Iterable[jax.Array]) -> None:
        self._parent = parent
        self._perturbed = {id(x): x for x in parameters}  # holding it stops its id being reused
        self._replaying = Replaying()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("process_"):
            return functools.partial(self._process, name)
        return getattr(self._parent, name)

    def _process(self, method: str, primitive: Primitive, *args: Any, **kwargs: Any) -> Any:
        operands = next(arg for arg in args if isinstance(arg, list | tuple))
        is_perturbed = any(id(x) in self._perturbed for x in operands)
        if not (is_perturbed and _applies_users_rule(primitive, args)):
            results = getattr(self._parent, method)(primitive, *args, **kwargs)
        else:

            def apply() -> Any:
                with core.take_current_trace() as trace:
                    return getattr(trace, method)(primitive, *args, **kwargs)

            with core.set_current_trace(self._parent):
                results = self._record(jax.make_jaxpr(apply)(), args)
            results = results if primitive.multiple_results else results[0]
        if is_perturbed and primitive is not jax.lax.stop_gradient_p:
            made = results if primitive.multiple_results else [results]
            self._perturbed.update((id(x), x) for x in made if has_tangent(jax.typeof(x)))
        return results

    def _record(self, call: Jaxpr, args: Sequence[Any]) -> list[Any]:
        """Differentiates `call` abstractly, and then applies it. Its constants are the operands."""
        code = self._replaying.jaxpr(compat.lift_constants(call))
        with contextlib.suppress(Exception):  # if the rule is needed, it will raise again
            forward_pass(code, [id(x) in self._perturbed for x in call.consts])
        # JAX reads the results' structure from the function or its rule, and insists that only one
        # of them has run. Under `jax.grad` that is the rule.
        if isinstance(args[0], linear_util.WrappedFun) and _has_run(args[1]):
            for store in filter(None, args[0].stores):
                store.reset()
        # The traceback in `call` ends where its trace began, short of the user's line.
        return jax.core.eval_jaxpr(code.jaxpr, (), *call.consts, propagate_source_info=False)


def _has_run(rule: linear_util.WrappedFun) -> bool:
    try:
        return bool([store.val for store in rule.stores if store is not None])
    except linear_util.StoreException:
        return False


def _applies_users_rule(primitive: Primitive, args: Sequence[Any]) -> bool:
    if primitive in CUSTOM_RULES:
        return not _is_jaxs_own(args[1])
    bodies = compat.inner_jaxprs(args[1]) if isinstance(args[1], dict) else ()
    return any(users_rules(body.jaxpr.eqns) for body in bodies)


def users_rules(eqns: Iterable[JaxprEqn]) -> list[JaxprEqn]:
    """Returns the custom derivatives in `eqns`, at any depth, whose rules JAX did not write."""
    return [rule for eqn in eqns for rule in nested_eqns(eqn) if is_users_rule(rule)]


def is_users_rule(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` is a custom derivative whose rules JAX did not write."""
    is_custom = eqn.primitive in CUSTOM_RULES
    return is_custom and not _is_jaxs_own(eqn.params.get("bwd") or eqn.params["jvp_jaxpr_fun"])


def _is_jaxs_own(rule: linear_util.WrappedFun) -> bool:
    """Returns whether `rule` reads nothing but JAX's settings, which the loop keeps."""
    file = rule.debug_info.func_filename or ""
    # The rules that `defjvps` and `custom_gradient` make there call the user's functions.
    return is_machinery(file) and not file.endswith("custom_derivatives.py")


def forward_pass(code: Jaxpr, perturbed: Sequence[bool]) -> Jaxpr:
    """Returns `code` as it runs when those inputs are differentiated: with its forward rules."""

    def primal(*args: Any) -> Any:
        def run(chosen: dict[int, Any]) -> Any:
            return core.jaxpr_as_fun(code)(*(chosen.get(i, x) for i, x in enumerate(args)))

        chosen = dict(itertools.compress(enumerate(args), perturbed))
        return jax.vjp(lambda chosen: ((), run(chosen)), chosen, has_aux=True)[2]

    return jax.make_jaxpr(primal)(*map(struct, code.in_avals))


class Replaying:
    """Makes the user's rules replay their first trace. Shared jaxprs stay shared."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Jaxpr, Jaxpr]] = {}  # the original keeps its id in use

    def jaxpr(self, code: Jaxpr) -> Jaxpr:
        if id(code) not in self._done:
            eqns = list(map(self._equation, code.eqns))
            is_same = all(map(operator.is_, eqns, code.eqns))
            self._done[id(code)] = code, code if is_same else compat.with_code(code, eqns=eqns)
        return self._done[id(code)][1]

    def _equation(self, eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive not in CUSTOM_RULES:
            return map_code(eqn, self.jaxpr)
        if not is_users_rule(eqn) or not ("bwd" in eqn.params or eqn.params["symbolic_zeros"]):
            return eqn  # JAX itself keeps the one trace of an ordinary `custom_jvp`
        params, is_symbolic = dict(eqn.params), eqn.params["symbolic_zeros"]
        replays = {
            "jvp_jaxpr_fun": _replay_jvp,
            "fwd_jaxpr_thunk": _replay_forward,
            "bwd": _replay_backward,
        }
        for name in replays.keys() & params.keys():
            replay = replays[name](params[name].call_wrapped, is_symbolic)
            params[name] = linear_util.wrap_init(replay, debug_info=params[name].debug_info)
        return eqn.replace(params=params)


def _covering(recorded: Iterable[Pattern], asked: Pattern) -> Pattern:
    """Returns the smallest recorded pattern that has all the tangents of `asked`, or else that."""
    return min((p for p in recorded if all(map(operator.ge, p, asked))), key=sum, default=asked)


def _replay_forward(thunk: Callable[..., Any], is_symbolic: bool) -> Callable[..., Any]:
    """Wraps JAX's `thunk`, which traces a `custom_vjp`'s forward rule once for each pattern."""
    recorded: list[Pattern] = []

    def replay(*asked: bool) -> Any:
        pattern = _covering(recorded, asked) if is_symbolic or not recorded else recorded[0]
        trace = thunk(*pattern)  # each call also puts back the structure of the residuals
        recorded.append(pattern)
        return trace

    return replay


def _replay_jvp(thunk: Callable[..., Any], _: bool) -> Callable[..., Any]:
    """Wraps JAX's `thunk`, which traces a `custom_jvp`'s rule once for each pattern of zeros."""
    recorded: list[Pattern] = []

    def replay(*zeros: bool) -> Any:
        pattern = _covering(recorded, asked := tuple(not zero for zero in zeros))
        jaxpr, consts, out_zeros = thunk(*(not has for has in pattern))
        recorded.append(pattern)
        if pattern == asked:
            return jaxpr, consts, out_zeros
        is_given = [*(True for _ in asked), *itertools.compress(asked, pattern)]
        avals = [var.aval for var in jaxpr.invars[-len(is_given) :]]

        def with_zeros(*args: Any) -> Any:
            given = iter(args)
            filled = (next(given) if g else _zeros(a) for g, a in zip(is_given, avals, strict=True))
            return jax.core.eval_jaxpr(jaxpr, consts, *filled)

        fewer = jax.make_jaxpr(with_zeros)(*map(struct, itertools.compress(avals, is_given)))
        return fewer.jaxpr, fewer.consts, out_zeros

    return replay


def _replay_backward(rule: Callable[..., Any], is_symbolic: bool) -> Callable[..., Any]:
    """Wraps a `custom_vjp`'s backward `rule`, whose results may hold leaves that are no arrays."""
    recorded: dict[Any, dict[Pattern, tuple[Jaxpr, Any, list[Any]]]] = {}

    def trace(given: Sequence[Any], pattern: Pattern, args: Sequence[Any]) -> Any:
        layout: list[Any] = []

        def arrays(*values: Any) -> list[Any]:
            rest = iter(values)
            operands = (next(rest) if has else x for x, has in zip(given, pattern, strict=True))
            leaves, tree = jax.tree.flatten(rule(*operands))
            layout.extend((tree, [None if is_array(x) else x for x in leaves]))
            return list(filter(is_array, leaves))

        return jax.make_jaxpr(arrays)(*args), *layout

    def replay(*given: Any) -> Any:
        is_zero = [isinstance(x, SymbolicZero) for x in given]
        avals = [x.aval if zero else jax.typeof(x) for x, zero in zip(given, is_zero, strict=True)]
        traces = recorded.setdefault(tuple((aval.shape, aval.dtype) for aval in avals), {})
        pattern = _covering(traces, tuple(not (zero and is_symbolic) for zero in is_zero))
        kept = itertools.compress(given, pattern)
        args = [_zeros(x.aval) if isinstance(x, SymbolicZero) else x for x in kept]
        if pattern not in traces:
            traces[pattern] = trace(given, pattern, args)
        jaxpr, tree, others = traces[pattern]
        results = iter(core.jaxpr_as_fun(jaxpr)(*args))
        return tree.unflatten([next(results) if x is None else x for x in others])

    return replay


def has_tangent(aval: Any) -> bool:
    """Returns whether a value of this type can be differentiated."""
    is_array_type = isinstance(aval, jax.core.ShapedArray)
    return is_array_type and core.primal_dtype_to_tangent_dtype(aval.dtype) != jax.dtypes.float0


def _zeros(aval: Any) -> Any:
    return (np if aval.dtype == jax.dtypes.float0 else jnp).zeros(aval.shape, aval.dtype)
