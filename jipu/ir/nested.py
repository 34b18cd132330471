"""Derives the axis rules of calls, control flow and custom derivatives from the code inside them.

An axis of such an op can be split if every op in its body can be split along it, with no
reduction over it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jipu import compat
from jipu.ir.axes import Factors, Rule, on_part, primitive_rule, whole_rule
from jipu.ir.convert import struct
from jipu.ir.signature import CUSTOM_RULES

_WHOLE = "whole"


class _Body(NamedTuple):
    """Holds a closed jaxpr that an op runs, and its wiring to the op's operands and results."""

    jaxpr: Jaxpr
    # Each pairs an input or output of the jaxpr with a position in (*operands, *results).
    links: Sequence[tuple[Any, int]]


def rule_of(eqn: JaxprEqn, differentiated: bool = True) -> Rule:
    """Returns the axis rule of any equation. An equation with effects lets no axis be split.

    If the op may be `differentiated`, its custom derivatives must allow the split too.
    """
    if eqn.effects:
        return whole_rule(eqn)
    bodies = _bodies(eqn, differentiated)
    return _Unified(eqn, bodies, differentiated).rule if bodies else primitive_rule(eqn)


def resized(
    eqn: JaxprEqn, factors: Collection[int], share: Fraction, differentiated: bool = True
) -> JaxprEqn:
    """Returns `eqn` with each axis that names one of `factors` scaled by the fraction `share`."""
    if not (bodies := _bodies(eqn, differentiated)):
        return on_part(eqn, primitive_rule(eqn), factors, share)
    unified = _Unified(eqn, bodies, differentiated)
    part = on_part(eqn, unified.rule, factors, share)
    new = [unified.resized(body.jaxpr, factors, share) for body in bodies]
    if eqn.primitive in CUSTOM_RULES:
        return _call(part, _with_rule(part, *new) if new[1:] else core.jaxpr_as_fun(new[0]))
    replacement = {id(body.jaxpr.jaxpr): jaxpr for body, jaxpr in zip(bodies, new, strict=True)}

    def replaced(value: Any) -> Any:
        if not compat.is_jaxpr(value):
            return value
        jaxpr = replacement[id(compat.closed(value).jaxpr)]
        return jaxpr if isinstance(value, core.ClosedJaxpr) else jaxpr.jaxpr

    params = {
        name: tuple(map(replaced, value)) if name == "branches" else replaced(value)
        for name, value in eqn.params.items()
    }
    if eqn.primitive is core.primitives.scan_p and unified.factor("iterations") in factors:
        params["length"] = int(eqn.params["length"] * share)
    return part.replace(params=params)


def _bodies(eqn: JaxprEqn, differentiated: bool) -> list[_Body]:
    """Returns the code inside `eqn`, if it is of a kind whose wiring is known."""
    name, params, count = eqn.primitive.name, eqn.params, len(eqn.invars)
    operands, results = range(count), range(count, count + len(eqn.outvars))

    def body(jaxpr: Jaxpr, inputs: Sequence[int], outputs: Sequence[int], *more: Any) -> _Body:
        inner = (jaxpr := compat.closed(jaxpr)).jaxpr
        ends = *zip(inner.invars, inputs, strict=True), *zip(inner.outvars, outputs, strict=False)
        return _Body(jaxpr, [*ends, *zip(inner.outvars, more, strict=False)])

    if name in ("jit", "closed_call", core.primitives.remat_p.name):
        return [body(next(compat.inner_jaxprs(params)), operands, results)]
    if name == "cond":
        return [body(branch, operands[1:], results) for branch in params["branches"]]
    if name == "scan":
        constants, carried = compat.scan_layout(params)
        return [body(params["jaxpr"], operands, results, *operands[constants:][:carried])]
    if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
        tests, carry = params["cond_nconsts"], operands[count - len(results) :]
        test = body(params["cond_jaxpr"], [*operands[:tests], *carry], ())
        return [test, body(params["body_jaxpr"], operands[tests:], results, *carry)]
    if eqn.primitive in CUSTOM_RULES and not differentiated:
        return [body(params["call_jaxpr"], operands, results)]
    if eqn.primitive in CUSTOM_RULES and (derivative := _derivative(eqn)) is not None:
        moving = [operands[i] for i in _moving(eqn)]
        floats = [results[i] for i in _floats(eqn.outvars)]
        given, made = (moving, floats) if _is_jvp(eqn) else (floats, moving)
        return [*_bodies(eqn, False), body(derivative, [*operands, *given], [*results, *made])]
    return []


class _Unified:
    """Unifies the factors of all the ops in some bodies, with a union-find over axes."""

    def __init__(self, eqn: JaxprEqn, bodies: Sequence[_Body], differentiated: bool) -> None:
        # The code in a custom derivative is not differentiated again, and often calls the same
        # function.
        self._differentiated = differentiated and eqn.primitive not in CUSTOM_RULES
        self._parents: dict[Hashable, Hashable] = {}
        self._rules: dict[int, Rule] = {}
        arrays = [Var(atom.aval) for atom in (*eqn.invars, *eqn.outvars)]
        every = list(arrays)
        for body in bodies:
            for atom, position in body.links:
                self._link(atom, arrays[position])
            for var in body.jaxpr.jaxpr.constvars:
                self._name(var, (None,) * var.aval.ndim, None)
            for inner in body.jaxpr.jaxpr.eqns:
                self._add(inner)
                every += inner.outvars
        if eqn.primitive is core.primitives.scan_p and compat.scan_layout(eqn.params)[1]:
            self._join("iterations", _WHOLE)
        for var in every:  # an outer product, say, would need all pairs of parts
            roots = [self._root(axis) for axis in _axes(var)]
            for root in {root for root in roots if roots.count(root) > 1}:
                self._join(root, _WHOLE)
        count = len(eqn.invars)
        kept = dict.fromkeys(self._root(axis) for var in arrays[count:] for axis in _axes(var))
        self._numbers = {root: n for n, root in enumerate(kept) if root != self._root(_WHOLE)}
        named = tuple(tuple(map(self.factor, _axes(var))) for var in arrays)
        self.rule = Rule(named[:count], named[count:])

    def factor(self, axis: Hashable) -> int | None:
        return self._numbers.get(self._root(axis))

    def resized(self, jaxpr: Jaxpr, factors: Collection[int], share: Fraction) -> Jaxpr:
        """Returns one of the bodies, with the axes of `factors` scaled by the fraction `share`."""

        @functools.cache
        def part(var: Var) -> Var:
            sizes = zip(var.aval.shape, map(self.factor, _axes(var)), strict=True)
            shape = tuple(int(n * share) if f in factors else n for n, f in sizes)
            return var if shape == var.aval.shape else Var(var.aval.update(shape=shape))

        def parts(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else part(atom) for atom in atoms]

        inner, eqns = jaxpr.jaxpr, []
        for eqn in inner.eqns:
            named = (f for own in self._rules[id(eqn)].results for f in own if f is not None)
            split = {f for f in named if self.factor((id(eqn), f)) in factors}
            new = resized(eqn, split, share, self._differentiated) if split else eqn
            eqns.append(new.replace(invars=parts(eqn.invars), outvars=parts(eqn.outvars)))
        ends = {"invars": parts(inner.invars), "outvars": parts(inner.outvars)}
        return compat.with_code(jaxpr, eqns=eqns, **ends)

    def _link(self, inner: Any, outer: Var) -> None:
        """Unifies the axes of two values.

        A scan's `xs` and `ys` have one more, for the iterations.
        """
        extra = ["iterations"] * (outer.aval.ndim - inner.aval.ndim)
        for own, other in zip([*extra, *_axes(inner)], _axes(outer), strict=True):
            self._join(own, other)

    def _add(self, eqn: JaxprEqn) -> None:
        rule = self._rules[id(eqn)] = rule_of(eqn, self._differentiated)
        for atom, factors in zip(eqn.invars, rule.operands, strict=True):
            kept = tuple(None if f is None or rule.is_reduced(f) else f for f in factors)
            self._name(atom, kept, eqn)
        for var, factors in zip(eqn.outvars, rule.results, strict=True):
            self._name(var, factors, eqn)

    def _name(self, atom: Any, factors: Factors, eqn: JaxprEqn | None) -> None:
        for axis, factor in zip(_axes(atom), factors, strict=True):
            self._join(axis, _WHOLE if factor is None else (id(eqn), factor))

    def _root(self, axis: Hashable) -> Hashable:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = axis = self._parents.get(parent, parent)
        return axis

    def _join(self, one: Hashable, other: Hashable) -> None:
        self._parents[self._root(one)] = self._root(other)


def _axes(atom: Any) -> Iterator[Hashable]:
    """Names the axes of `atom`. A literal cannot be split."""
    for axis in range(len(getattr(atom.aval, "shape", ()))):
        yield _WHOLE if isinstance(atom, Literal) else (atom, axis)


def _floats(atoms: Sequence[Any]) -> list[int]:
    return [i for i, atom in enumerate(atoms) if jnp.issubdtype(atom.aval.dtype, jnp.inexact)]


def _moving(eqn: JaxprEqn) -> list[int]:
    """Returns the positions of the operands that a custom derivative can differentiate."""
    return [i for i in _floats(eqn.invars) if i >= eqn.params["num_consts"]]


def _is_jvp(eqn: JaxprEqn) -> bool:
    return eqn.primitive is core.primitives.custom_jvp_call_p


def _derivative(eqn: JaxprEqn) -> Jaxpr | None:
    """Returns the jaxpr of a custom derivative, or None if it is not a pure, closed function.

    For a `custom_jvp` it maps (operands, their tangents) to (results, their tangents). For a
    `custom_vjp` it maps (operands, the results' cotangents) to (results, the operands' cotangents).
    """
    inputs, outputs = ([Var(x.aval) for x in atoms] for atoms in (eqn.invars, eqn.outvars))
    alone = compat.make_jaxpr(inputs, [eqn.replace(invars=inputs, outvars=outputs)], outputs)
    moving, floats = _moving(eqn), _floats(outputs)

    def both(args: list[Any], given: list[Any]) -> Any:
        def call(*chosen: Any) -> Any:
            own = dict(zip(moving, chosen, strict=True))
            results = core.jaxpr_as_fun(alone)(*(own.get(i, x) for i, x in enumerate(args)))
            return [results[i] for i in floats], results

        if _is_jvp(eqn):
            _, tangents, results = jax.jvp(call, [args[i] for i in moving], given, has_aux=True)
            return results, tangents
        _, pull_back, results = jax.vjp(call, *(args[i] for i in moving), has_aux=True)
        return results, pull_back(given)

    given = [inputs[i] for i in moving] if _is_jvp(eqn) else [outputs[i] for i in floats]
    try:
        with eqn.ctx.manager:
            traced = jax.make_jaxpr(both)(*([struct(x.aval) for x in xs] for xs in (inputs, given)))
    except Exception:  # The rule may never be used, so leave the op unsplit and do not raise.
        return None
    is_closed = not any(isinstance(value, jax.core.Tracer) for value in traced.consts)
    return traced if is_closed and not traced.effects else None


def _with_rule(like: JaxprEqn, plain: Jaxpr, derivative: Jaxpr) -> Callable[..., Any]:
    """Returns `plain` as a function with a custom `derivative`, in the form of `_derivative`."""
    moving, floats, count = _moving(like), _floats(like.outvars), len(like.outvars)
    both: Callable[..., Any] = core.jaxpr_as_fun(derivative)

    def push_forward(args: Any, tangents: Any) -> Any:
        made = both(*args, *(tangents[i] for i in moving))
        own = dict(zip(floats, made[count:], strict=True))
        zeros = (np.zeros(var.aval.shape, jax.dtypes.float0) for var in like.outvars)
        return made[:count], [own.get(i, zero) for i, zero in enumerate(zeros)]

    def forward(*args: Any) -> Any:
        zeros = (jnp.zeros_like(struct(like.outvars[i].aval)) for i in floats)
        return both(*args, *zeros)[:count], args

    def backward(args: Any, cotangents: Any) -> Any:
        gradients = both(*args, *(cotangents[i] for i in floats))[count:]
        return tuple(map(dict(zip(moving, gradients, strict=True)).get, range(len(args))))

    kind = jax.custom_jvp if _is_jvp(like) else jax.custom_vjp
    function: Any = kind(lambda *args: core.jaxpr_as_fun(plain)(*args))
    function.defjvp(push_forward) if _is_jvp(like) else function.defvjp(forward, backward)
    return function


def _call(like: JaxprEqn, function: Callable[..., Any]) -> JaxprEqn:
    """Returns one equation that applies `function` to operands of the types that `like` has."""
    with like.ctx.manager:
        call = jax.jit(lambda *args: function(*args))
        traced = jax.make_jaxpr(call)(*(struct(var.aval) for var in like.invars))
    return traced.eqns[0].replace(source_info=like.source_info)
