"""Copies the arrays that a step closes over, so that the user cannot change or donate them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.interpreters import mlir

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.arguments import describe
from jipu.frontend.nested import established_form, map_code
from jipu.ir.ops import Atom

# An array that is part of a program's text. JAX would pass a large constant of a jaxpr to the
# compiled program by reference, where no saved file or fingerprint sees it.
constant_p = Primitive("jipu_constant")
constant_p.def_abstract_eval(lambda *, data, aval: aval)
constant_p.def_impl(lambda *, data, aval: jax.numpy.array(_unpacked(data, aval)))
mlir.register_lowering(
    constant_p, lambda ctx, *, data, aval: [mlir.ir_constant(_unpacked(data, aval), aval=aval)]
)

# Keyed by the original's id, so that every compilation of a function shares one copy.
_snapshots: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def snapshot(value: Any) -> Any:
    """Returns a copy of an array that the step closes over."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array):
        return value
    _check_alive(value)
    if not value.is_fully_addressable:
        return value
    if (copy := _snapshots.get(id(value))) is None:
        with jax.core.eval_context():
            copy = _snapshots[id(value)] = jax.device_put(value, may_alias=False)
        weakref.finalize(value, _snapshots.pop, id(value), None)
    return copy


def snapshot_literals(atoms: Sequence[Atom]) -> list[Atom]:
    """Copies each literal, since it may be a view of the user's own NumPy scalar array."""
    return [Literal(snapshot(a.val), a.aval) if isinstance(a, Literal) else a for a in atoms]


class Embedder:
    """Turns the constants of jaxprs into equations. Shared jaxprs stay shared."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Jaxpr, Jaxpr]] = {}  # the original keeps its id in use

    def equation(self, eqn: JaxprEqn) -> JaxprEqn:
        return map_code(established_form(eqn), self.jaxpr)

    def jaxpr(self, jaxpr: Jaxpr) -> Jaxpr:
        if id(jaxpr) not in self._done:
            closed = compat.closed(jaxpr)
            inner = closed.jaxpr
            pairs = zip(inner.constvars, closed.consts, strict=True)
            eqns = [eqn for var, value in pairs for eqn in _defining(var, value)]
            for eqn in map(self.equation, inner.eqns):
                has_literal = any(isinstance(atom, Literal) for atom in eqn.invars)
                eqns.append(
                    eqn.replace(invars=snapshot_literals(eqn.invars)) if has_literal else eqn
                )
            outputs = snapshot_literals(inner.outvars)
            new = compat.with_code(jaxpr, constvars=[], eqns=eqns, outvars=outputs)
            self._done[id(jaxpr)] = jaxpr, new
        return self._done[id(jaxpr)][1]


def _defining(var: Var, value: Any) -> list[JaxprEqn]:
    """Returns equations that give `var` the `value`."""
    if not isinstance(var.aval, jax.core.ShapedArray):
        raise refusal(
            "The step closes over a mutable Ref, which cannot be pipelined.",
            "Pass arrays in and return their new values.",
        )
    _check_alive(value)
    is_key = compat.is_key(var.aval)
    with jax.core.eval_context():
        array = np.asarray(jax.random.key_data(value) if is_key else value)
    aval = jax.core.ShapedArray(array.shape, array.dtype, weak_type=var.aval.weak_type)

    def make() -> jax.Array:
        data = constant_p.bind(data=array.tobytes(), aval=aval)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value)) if is_key else data

    *first, last = jax.make_jaxpr(make)().eqns
    return [*first, last.replace(outvars=[var])]


def _unpacked(data: bytes, aval: jax.core.ShapedArray) -> np.ndarray:
    return np.ndarray(aval.shape, aval.dtype, data)


def _check_alive(value: Any) -> None:
    if isinstance(value, jax.Array) and value.is_deleted():
        raise refusal(
            f"The step closes over {describe(value)}, which has been deleted, most likely by a "
            "call that it was donated to.",
            "Pass its new value as an argument, or leave it out of donate_argnums.",
        )
