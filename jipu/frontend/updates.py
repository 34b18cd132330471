"""Finds what a traced function changes: in the objects that it is given, and in carried state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.arguments import is_array
from jipu.frontend.recording import forward_pass, has_tangent, is_users_rule
from jipu.ir.cost import is_contraction
from jipu.ir.ops import Atom, nested_eqns, variables

_TAG = "jipu.update:"
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", primitives.remat_p.name)


class Updates:
    """Refuses a function that changes an object in place, as NNX code does, and drops the change.

    While tracing, call `watch` before the function and `note` after it; then `check` the jaxpr.
    """

    def __init__(self) -> None:
        self._holders: list[tuple[Any, list[Any]]] = []
        self._names: dict[int, str] = {}
        self._changed: list[str] = []

    def watch(self, tree: Any, names: Sequence[str]) -> None:
        """Records the objects in `tree` and their children. `names` are those of its leaves."""
        self._names = dict(zip(map(id, jax.tree.leaves(tree)), names, strict=True))
        self._holders = list(_holders(tree))

    def note(self, results: Any) -> None:
        """Tags each new value that is not itself among `results`, so that `check` finds it."""
        returned = set(map(id, jax.tree.leaves(results)))
        for holder, before in self._holders:
            try:
                after = _children(holder)
            except ValueError:  # Equinox's `State` cannot be read once it has a successor
                continue
            for old, new in zip(before, after, strict=False):
                is_dropped = new is not old and id(new) not in returned
                if is_dropped and is_array(new) and isinstance(old, jax.core.Tracer):
                    for end, value in (("old", old), ("new", jnp.asarray(new))):
                        checkpoint_name(value, f"{_TAG}{end}{len(self._changed)}")
                    self._changed.append(self._names[id(old)])
        self._holders = []

    def check(self, jaxpr: Jaxpr, fix: str) -> None:
        if not self._changed:
            return
        tagged = {
            eqn.params["name"]: eqn.invars[0]
            for eqn in jaxpr.eqns
            if eqn.primitive is primitives.name_p
        }
        sources = passed_through(jaxpr)
        for number, name in enumerate(self._changed):
            old, new = (tagged[f"{_TAG}{end}{number}"] for end in ("old", "new"))
            if source_of(new, sources) is not old and not _is_returned(new, jaxpr):
                raise refusal(
                    f"The function updates {name} in place and does not return it, so the update "
                    "would be lost.",
                    fix,
                )


def passed_through(jaxpr: Jaxpr, is_differentiated: bool = True) -> dict[Var, Atom]:
    """Maps each variable that a call or a loop returns unchanged to its original value.

    NNX's transforms return all of a module's state, whether or not it has changed. For a scan
    over another axis than 0 they move that axis to the front, and back.
    """
    sources: dict[Var, Atom] = {}
    transposes: dict[Var, JaxprEqn] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive is primitives.transpose_p:
            transposes[eqn.outvars[0]], given = eqn, source_of(eqn.invars[0], sources)
            if isinstance(given, Var) and (first := transposes.get(given)):
                order = [first.params["permutation"][axis] for axis in eqn.params["permutation"]]
                if order == sorted(order):
                    sources[eqn.outvars[0]] = source_of(first.invars[0], sources)
        for output, position in _unchanged(eqn, is_differentiated):
            sources[eqn.outvars[output]] = source_of(eqn.invars[position], sources)
    return sources


def source_of(atom: Atom, sources: dict[Var, Atom]) -> Atom:
    return sources.get(atom, atom) if isinstance(atom, Var) else atom


def _unchanged(eqn: JaxprEqn, is_differentiated: bool) -> set[tuple[int, int]]:
    """Returns the positions (result, operand) of each result that equals an operand."""
    name = eqn.primitive.name
    if name not in (*_CALLS, "scan", "cond"):
        return set()
    pairs, bodies = [], list(compat.inner_jaxprs(eqn.params))
    # A rule may change what its function hands on. Most rules call that function again, but JAX
    # does not differentiate such a call, so its rule does not run.
    if is_differentiated and is_users_rule(eqn):
        bodies, is_differentiated = bodies + _forward_rule(eqn), False
    for body in bodies:
        skipped = len(eqn.invars) - len(body.jaxpr.invars)  # a cond's index
        positions = {var: skipped + i for i, var in enumerate(body.jaxpr.invars)}
        sources = passed_through(body, is_differentiated)
        ends = enumerate(source_of(atom, sources) for atom in body.jaxpr.outvars)
        pairs.append({(o, positions[v]) for o, v in ends if isinstance(v, Var) and v in positions})
    common = set.intersection(*pairs) if pairs else set()
    if name != "scan":
        return common
    constants, carried = compat.scan_layout(eqn.params)
    return {
        (o, i)
        for o, i in common
        if (i == constants + o if o < carried else i >= constants + carried)
    }


def _forward_rule(eqn: JaxprEqn) -> list[Jaxpr]:
    """Returns what a custom derivative runs in its function's place, if it can be traced."""
    inputs = [Var(atom.aval) for atom in eqn.invars]
    alone = compat.make_jaxpr(inputs, [eqn.replace(invars=inputs)], eqn.outvars)
    closed_over = eqn.params["num_consts"]
    perturbed = [i >= closed_over and has_tangent(var.aval) for i, var in enumerate(inputs)]
    with contextlib.suppress(Exception):  # if the rule is needed, it will raise again
        return [forward_pass(alone, perturbed)]
    return []


def _is_returned(value: Atom, jaxpr: Jaxpr) -> bool:
    """Returns whether an output derives from `value` and resembles it, as a cast or select does."""

    def kind(atom: Atom) -> tuple[Any, ...]:
        return atom.aval.shape, jnp.issubdtype(atom.aval.dtype, jnp.inexact)

    reached = set(variables([value]))
    for eqn in jaxpr.eqns:
        if not reached.isdisjoint(variables(eqn.invars)) and not any(
            is_contraction(inner.primitive, inner.params) for inner in nested_eqns(eqn)
        ):
            reached.update(var for var in eqn.outvars if kind(var) == kind(value))
    return not reached.isdisjoint(variables(jaxpr.jaxpr.outvars))


def _children(node: Any) -> list[Any]:
    return jax.tree.leaves(node, is_leaf=lambda child: child is not node)


def _holders(node: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Yields each object in a pytree, with its children.

    Dicts, lists and tuples are skipped, since a function may use those as scratch space.
    """
    children = _children(node)
    if not (children and children[0] is node):
        if not isinstance(node, dict | list | tuple):
            yield node, children
        for child in children:
            yield from _holders(child)
