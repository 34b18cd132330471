"""Replaces a `cond` over the arrays of several IPUs by ops that can each stay on their own IPU.

Every branch is inlined and the results are selected, so only the index has to travel. An op that is
not known to be harmless keeps a `cond` of its own. An SVD, for example, never ends if it is given
the inf that the user's condition guards against.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from jipu.ir.convert import as_function, from_jaxpr, replacing, struct, with_type
from jipu.ir.ops import Op, Region, free_variables, nested_eqns
from jipu.ir.primitives import KNOWN

# The running time of these depends only on their shapes, so they are safe on any values.
_HARMLESS = KNOWN | {"jit", "closed_call", "cond", "scan", "custom_jvp_call", "custom_vjp_call"}
_HARMLESS |= {primitives.remat_p.name, "sharding_constraint", "reshard"}


def can_inline(op: Op) -> bool:
    """Returns whether `op` is an unmarked `cond` that does more than guard a single op."""
    if op.primitive is not primitives.cond_p or op.stage is not None or op.effects:
        return False
    eqns = (eqn for branch in op.params["branches"] for eqn in branch.jaxpr.eqns)
    working = [eqn for eqn in eqns if any(not isinstance(x, Literal) for x in eqn.invars)]
    is_guard = len(working) == 1 and working[0].primitive is not primitives.cond_p
    is_guard = is_guard and len(working[0].invars) + 1 >= len(op.inputs)
    return bool(_possible_branches(op.operation.eqn)) and not (is_guard and _is_risky(working[0]))


def inlined_branches(cond: Op) -> list[Op]:
    """Returns ops that make the results of `cond`."""
    return replacing(cond, lambda *args: _select(cond.operation.eqn, None, *args))


def _select(cond: JaxprEqn, is_chosen: Any, index: Any, *operands: Any) -> list[Any]:
    """Runs every branch and selects the results of one.

    For a nested `cond`, `is_chosen` says whether the enclosing branch was chosen. Otherwise it is
    None.
    """
    branches, outcomes = _possible_branches(cond), []
    for number, branch in enumerate(branches):
        own = index == number if branches[1:] else jnp.array(True)
        outcomes.append(_guarded(branch, own if is_chosen is None else own & is_chosen, operands))
    return [
        with_type(jax.lax.select_n(index, *cases) if cases[1:] else cases[0], var.aval)
        for var, cases in zip(cond.outvars, zip(*outcomes, strict=True), strict=True)
    ]


def _guarded(branch: Jaxpr, is_chosen: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs `branch`. Unless it `is_chosen`, each op that may do harm gives zeros instead."""
    region = from_jaxpr(branch)
    values = dict(zip(region.inputs, operands, strict=True))

    def read(atoms: Sequence[core.Var | Literal]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for op in region.ops:
        inputs, eqn = tuple(free_variables([op])), op.operation.eqn
        apply = as_function(Region(inputs, (op,), op.outputs))
        if not _is_risky(eqn):
            results = apply(*read(inputs))
        elif op.primitive is primitives.cond_p and _possible_branches(eqn):
            results = _select(eqn, is_chosen, *read(op.inputs))
        else:
            zeros = [struct(var.aval) for var in op.outputs]
            skip = functools.partial(_zeros, zeros)
            results = jax.lax.cond(is_chosen, apply, skip, *read(inputs))
        values.update(zip(op.outputs, results, strict=True))
    return read(region.outputs)


def _zeros(types: Sequence[jax.ShapeDtypeStruct], *_: Any) -> list[Any]:
    return list(map(jnp.zeros_like, types))


def _is_risky(eqn: JaxprEqn) -> bool:
    return any(inner.primitive.name not in _HARMLESS for inner in nested_eqns(eqn))


def _possible_branches(cond: JaxprEqn) -> Sequence[Jaxpr]:
    """Leaves out the branches of `lax.platform_dependent` that may not even compile here."""
    branches, platforms = cond.params["branches"], cond.params.get("branches_platforms")
    if platforms is None:
        return branches
    here = jax.export.default_export_platform()
    pairs = zip(branches, platforms, strict=True)
    return [branch for branch, names in pairs if names is None or here in names][:1]
