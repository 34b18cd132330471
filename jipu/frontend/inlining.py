"""Inlines a jaxpr's calls and checkpoints for analysis, and puts the checkpoints back after."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from jipu import compat
from jipu.frontend.effects import with_effects
from jipu.frontend.marks import mark_p
from jipu.ir.convert import called_jaxpr, is_library_call, struct
from jipu.ir.cost import is_contraction
from jipu.ir.ops import Atom, Checkpoint, inner_code, nested_eqns, substitute, variables


@dataclass
class Inlined:
    """Holds straight-line code. Each equation has the scopes of the calls that were around it."""

    inputs: list[Var]
    eqns: list[JaxprEqn] = field(default_factory=list)
    outputs: Sequence[Atom] = ()
    constants: dict[Var, Any] = field(default_factory=dict)
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)  # by the equation's id

    def only(self, outputs: Sequence[Atom], effects: bool = False) -> Inlined:
        """Eliminates the code that `outputs` do not need. It keeps marks and, if asked, effects."""
        live, kept = set(variables(outputs)), []
        for eqn in reversed(self.eqns):
            is_kept = eqn.primitive is mark_p or (effects and with_effects(eqn).effects)
            if is_kept or not live.isdisjoint(eqn.outvars):
                live.update(variables(eqn.invars))
                kept.append(eqn)
        return replace(self, eqns=kept[::-1], outputs=outputs)

    def jaxpr(self) -> Jaxpr:
        """Returns the code as a closed jaxpr, with its checkpoints put back."""
        runs = itertools.groupby(self.eqns, lambda eqn: self.checkpoints.get(id(eqn)))
        groups, live = [], set(variables(self.outputs))
        for checkpoint, eqns in reversed([(key, list(run)) for key, run in runs]):
            made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
            read = dict.fromkeys(v for eqn in eqns for v in variables(eqn.invars) if v not in made)
            groups.append((checkpoint, [*read], eqns, [var for var in made if var in live]))
            live.update(read)

        def run(*args: Any) -> Any:
            values = self.constants | dict(zip(self.inputs, args, strict=True))
            for checkpoint, inputs, eqns, outputs in reversed(groups):
                function = core.jaxpr_as_fun(compat.make_jaxpr(inputs, eqns, outputs))
                if checkpoint is not None:
                    function = jax.checkpoint(function, policy=checkpoint.policy)
                values.update(zip(outputs, function(*map(values.get, inputs)), strict=True))
            results = core.jaxpr_as_fun(compat.make_jaxpr([*values], [], self.outputs))
            return results(*values.values())

        return jax.make_jaxpr(run)(*(struct(var.aval) for var in self.inputs))


def inlined(jaxpr: Jaxpr) -> Inlined:
    """Returns `jaxpr` with its jits and outermost checkpoints inlined, except for layers."""
    code = Inlined([Var(var.aval) for var in jaxpr.jaxpr.invars])

    def add(jaxpr: Jaxpr, args: Any, call: Any, checkpoint: Checkpoint | None) -> Sequence[Atom]:
        names = dict(zip(jaxpr.jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True):
            code.constants[names.setdefault(var, Var(var.aval))] = value
        for eqn in jaxpr.jaxpr.eqns:
            info, operands = eqn.source_info, substitute(eqn.invars, names)
            if call is not None:
                traceback = (call.source_info if is_library_call(call) else info).traceback
                stack = call.source_info.name_stack + info.name_stack
                info = info.replace(
                    traceback=traceback or call.source_info.traceback, name_stack=stack
                )
            results: Sequence[Atom] = [Var(var.aval) for var in eqn.outvars]
            new = eqn.replace(invars=list(operands), outvars=results, source_info=info)
            is_checkpoint = eqn.primitive is primitives.remat_p and not eqn.params["differentiated"]
            if (called_jaxpr(eqn) or (is_checkpoint and not checkpoint)) and not _is_layer(eqn):
                inside = Checkpoint(eqn.params["policy"]) if is_checkpoint else checkpoint
                results = add(inner_code(eqn)[0], operands, new, inside)
            else:
                code.eqns.append(new)
                code.checkpoints |= {id(new): checkpoint} if checkpoint else {}
            names.update(zip(eqn.outvars, results, strict=True))
        return substitute(jaxpr.jaxpr.outvars, names)

    code.outputs = add(jaxpr, code.inputs, None, None)
    return code


def has_matmul(eqn: JaxprEqn) -> bool:
    return any(is_contraction(inner.primitive, inner.params) for inner in nested_eqns(eqn))


def _is_layer(call: JaxprEqn) -> bool:
    """Returns whether `call` is a layer, with a matmul and one activation as its result.

    Layers are not inlined, so that they still share their jaxpr.
    """
    return len(call.outvars) == 1 and call.outvars[0].aval.ndim > 1 and has_matmul(call)
