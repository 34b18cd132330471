"""Inlines a jaxpr's calls and checkpoints for analysis, and puts the checkpoints back after."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.extend.source_info_util import SourceInfo

from jipu import compat
from jipu.frontend.effects import with_effects
from jipu.frontend.marks import mark_p
from jipu.ir.convert import call_or_checkpoint, from_jaxpr, is_library_call, struct
from jipu.ir.cost import is_contraction
from jipu.ir.ops import Atom, Checkpoint, nested_eqns, variables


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
    region = from_jaxpr(compat.lift_constants(jaxpr), _unless_layer, records_checkpoints=True)
    constants = dict(zip(region.inputs, jaxpr.consts, strict=False))
    code = Inlined([*region.inputs[len(constants) :]], [], region.outputs, constants)
    for op in region.ops:
        eqn = op.operation.eqn
        info = _source_info([*op.origin.calls, eqn])
        code.eqns.append(eqn.replace(invars=[*op.inputs], outvars=[*op.outputs], source_info=info))
        code.checkpoints |= {id(code.eqns[-1]): op.checkpoint} if op.checkpoint else {}
    return code


def _source_info(nested: Sequence[JaxprEqn]) -> SourceInfo:
    """Returns the source of the last equation, with the scopes of the calls that it is inside."""
    outer = nested[0].source_info
    for call, eqn in itertools.pairwise(nested):
        info = eqn.source_info
        traceback = (outer if is_library_call(call) else info).traceback or outer.traceback
        outer = info.replace(traceback=traceback, name_stack=outer.name_stack + info.name_stack)
    return outer


def has_matmul(eqn: JaxprEqn) -> bool:
    return any(is_contraction(inner.primitive, inner.params) for inner in nested_eqns(eqn))


def _unless_layer(eqn: JaxprEqn) -> Jaxpr | None:
    """Returns the code to inline for `eqn`. Layers stay calls, so that they share their jaxpr.

    A layer is a call with a matmul, and one activation as its result.
    """
    body = call_or_checkpoint(eqn)
    is_activation = body is not None and len(eqn.outvars) == 1 and eqn.outvars[0].aval.ndim > 1
    return None if is_activation and has_matmul(eqn) else body
