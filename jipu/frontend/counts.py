"""Implements `reduce=None`: a sum that is divided by a count is divided by the whole batch's.

The counts' reductions are computed ahead of the loop. Each micro-batch then returns its term of
the ratio, scaled so that the mean over the `n` micro-batches is the whole batch's value:

    (ce * mask).sum() / maximum(mask.sum(), 1)
    n * (ce * mask).sum() / maximum(whole_batch_sum_of_mask, 1)

That is right only where a result is linear in the ratio. Anything else, such as `exp(loss)` or
carried state, goes on reading the micro-batch's own ratio.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval

from jipu import compat
from jipu.frontend.batch_kinds import PARAMETERS, Kind, Kinds, carries_ratio, is_float, power
from jipu.frontend.inlining import Inlined, has_matmul, inlined
from jipu.frontend.marks import mark_p
from jipu.frontend.nested import map_code
from jipu.ir.convert import struct, with_type
from jipu.ir.ops import Atom, Origin, substitute, variables

_COMBINERS: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.sum,
    "max": jnp.max,
    "min": jnp.min,
    "mul": jnp.prod,
    "bitwise_or": jnp.bitwise_or.reduce,
    "bitwise_and": jnp.bitwise_and.reduce,
    "bitwise_xor": jnp.bitwise_xor.reduce,
}


@dataclass(frozen=True)
class Body:
    """Describes a micro-batch loop's body, by the positions of its inputs and outputs."""

    jaxpr: Jaxpr  # its first output is the objective
    micro_batches: int
    parameters: Collection[int]
    batch_axes: Mapping[int, int | None]  # for each input that is split; None for a key
    carried: Mapping[int, int]  # for each input that is state, the output that replaces it
    averaged: Collection[int]  # the outputs whose mean should be the whole batch's value


def with_whole_counts(body: Body, operands: Sequence[Any]) -> tuple[Jaxpr, list[str]]:
    """Returns a body that closes over the whole batch's counts, which it computes from `operands`.

    The second result lists the lines at which the loss still divides by a micro-batch's value.
    """
    kinds = _kinds(body)
    outputs = {i: kinds[kinds.code.outputs[i]] for i in body.averaged}
    ratios = {i for i, kind in outputs.items() if kind.is_ratio and kind.form == "pooled"}
    rewrite = _Rewrite(kinds, body.micro_batches, ratios)
    lines = _local_divisions(rewrite.code, kinds)
    if not ratios:
        return body.jaxpr, lines
    totals = _ahead(body, kinds, list(rewrite.totals), operands) if rewrite.totals else ()
    constants = kinds.code.constants | dict(zip(rewrite.totals.values(), totals, strict=True))
    return replace(rewrite.code, constants=constants).jaxpr(), lines


def _kinds(body: Body) -> Kinds:
    code = inlined(body.jaxpr)
    inputs = [
        Kind(
            "rows" if i in body.batch_axes or i in body.carried else "fixed",
            PARAMETERS * (i in body.parameters),
            body.batch_axes.get(i),
        )
        for i in range(len(code.inputs))
    ]
    while True:  # state that is computed from the parameters needs them in later micro-batches
        kinds = Kinds(code, inputs)
        late = [
            i for i, at in body.carried.items() if kinds[code.outputs[at]].needs > inputs[i].needs
        ]
        if not late:
            return kinds
        for i in late:
            inputs[i] = Kind("rows", PARAMETERS)


def _local_divisions(code: Inlined, kinds: Kinds) -> list[str]:
    """Returns the lines of the original divisions by the batch that the objective still needs."""
    live, lines = set(variables(code.outputs[:1])), []
    for eqn in reversed(code.eqns):
        if not live.isdisjoint(eqn.outvars):
            live.update(filter(is_float, variables(eqn.invars)))
            if kinds.divides_by_batch(eqn):
                lines.append(Origin(traceback=eqn.source_info.traceback).source)
    return list(dict.fromkeys(reversed(lines)))


def _ahead(body: Body, kinds: Kinds, reductions: Sequence[Var], operands: Sequence[Any]) -> Any:
    """Computes the `reductions` for the whole batch, with a scan over the micro-batches."""
    code, carried = kinds.code, list[int]()
    while True:
        step = code.only([*reductions, *(code.outputs[body.carried[i]] for i in carried)]).jaxpr()
        live_part, used = partial_eval.dce_jaxpr(
            compat.lift_constants(step).jaxpr, [True] * len(step.out_avals)
        )
        read = list(itertools.compress(range(-len(step.consts), len(operands)), used))
        if not (more := [i for i in read if i in body.carried and i not in carried]):
            break
        carried += more  # such as a stream of random keys
    given = dict(enumerate([*step.consts, *operands], -len(step.consts)))
    function = core.jaxpr_as_fun(_with_marks_if_heavy(live_part))

    def one(state: dict[int, Any], batch: dict[int, Any]) -> Any:
        results = function(*map((given | state | batch).get, read))
        return dict(zip(carried, results[len(reductions) :], strict=True)), results[
            : len(reductions)
        ]

    state, batch = ({i: given[i] for i in read if i in own} for own in (carried, body.batch_axes))
    _, parts = jax.lax.scan(one, state, batch, length=body.micro_batches)
    pairs = zip(reductions, parts, strict=True)
    return [with_type(_COMBINERS[kinds.reductions[var]](x, 0), var.aval) for var, x in pairs]


def _with_marks_if_heavy(jaxpr: Jaxpr) -> Jaxpr:
    """Drops the marks, unless the counts need a model, such as a frozen teacher, on its stages."""
    eqns, leads_to_matmul, is_heavy = [], False, any(map(has_matmul, jaxpr.eqns))
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive is not mark_p or leads_to_matmul:
            bare = eqn.source_info.replace(name_stack=source_info_util.new_name_stack())
            eqns.append(eqn if is_heavy else eqn.replace(source_info=bare))
        leads_to_matmul = eqn.primitive is not mark_p and (leads_to_matmul or has_matmul(eqn))
    return compat.make_jaxpr(jaxpr.invars, eqns[::-1], jaxpr.outvars)


class _Rewrite:
    """Builds `code`, which computes the `ratios` among the outputs from whole-batch counts.

    Each new equation follows the one that it replaces, and so has the same stage.
    """

    def __init__(self, kinds: Kinds, micro_batches: int, ratios: Collection[int]) -> None:
        self.totals: dict[Var, Var] = {}  # each reduction's value for the whole batch
        self._kinds, self._micro_batches = kinds, micro_batches
        self._whole, self._share = (
            functools.cache(self._new_whole),
            functools.cache(self._new_share),
        )
        self._after: dict[int, list[JaxprEqn]] = defaultdict(list)  # by the id of the original
        self._reruns: dict[int, Sequence[Atom]] = {}
        old = kinds.code
        outputs = [self.share(x) if i in ratios else x for i, x in enumerate(old.outputs)]
        eqns, checkpoints = self._after[id(None)], dict(old.checkpoints)
        for eqn in old.eqns:
            eqns += (run := [eqn, *self._after[id(eqn)]])
            if id(eqn) in old.checkpoints:
                checkpoints |= dict.fromkeys(map(id, run), old.checkpoints[id(eqn)])
        self.code = replace(old, eqns=eqns, checkpoints=checkpoints).only(outputs, effects=True)

    def share(self, atom: Atom, degree: float = 0) -> Atom:
        """Returns a value whose mean over the micro-batches is the whole batch's `atom`.

        `degree` is that of the counts by which it will be divided.
        """
        return atom if self._kinds[atom].form == "fixed" else self._share(atom, degree)

    def whole(self, atom: Atom) -> Atom:
        """Returns the whole batch's value of a count, and any other value as it is."""
        return self._whole(atom) if self._kinds[atom].is_count else atom

    def _new_whole(self, var: Var) -> Atom:
        if var in self._kinds.reductions:
            return self.totals.setdefault(var, Var(var.aval))
        if (eqn := self._kinds.made_by.get(var)) is None:  # a scan or cond is given it whole
            return var
        value = self._again(eqn, map(self.whole, eqn.invars))[eqn.outvars.index(var)]
        return self._scaled(value, -1, eqn) if self._kinds.is_mean(eqn) else value

    def _new_share(self, var: Var, degree: float) -> Atom:
        kinds = self._kinds
        kind, eqn = kinds[var], kinds.made_by.get(var)
        if kind.is_count and (kinds.is_inner or eqn is None or power(eqn) < 0):
            return self.whole(var)
        # Only the terms that come from the batch are scaled, so a sum is taken apart.
        is_sum = eqn and eqn.primitive.name in ("add", "sub") and kind.form == "pooled" and degree
        if eqn is None or not (kind.is_ratio or is_sum):
            return self._scaled(var, 1 if degree > 0 and kind.degree == 1 else degree, eqn)
        if degree and (kind.form == "rows" or id(eqn) in kinds.bodies):
            return self._scaled(self.share(var), degree, eqn)
        if id(eqn) in kinds.bodies:
            return self._with_bodies(eqn)[eqn.outvars.index(var)]
        if (at := kinds.count_factor(eqn)) is None:
            return self._again(eqn, (self._operand(x, kind, degree) for x in eqn.invars))[0]
        degree += kinds[eqn.invars[at]].degree * (1 if eqn.primitive.name == "div" else -1)
        operands = enumerate(eqn.invars)
        return self._again(
            eqn, (self.whole(x) if i == at else self.share(x, degree) for i, x in operands)
        )[0]

    def _operand(self, atom: Atom, result: Kind, degree: float) -> Atom:
        """Returns what a linear op reads in place of `atom`."""
        kind = self._kinds[atom]
        if not is_float(atom):  # the condition of a selection
            return self.whole(atom)
        if result.form == "rows" and not carries_ratio(kind, result):
            return atom
        if result.form == "rows" and kind.is_count:
            return self._scaled(self.whole(atom), -kind.degree, self._kinds.made_by.get(atom))
        return self.share(atom, degree) if kind.is_ratio or kind.form == "pooled" else atom

    def _with_bodies(self, eqn: JaxprEqn) -> Sequence[Atom]:
        """Returns the results of a scan or cond whose bodies divide by the whole batch's counts."""
        kinds = self._kinds
        if id(eqn) not in self._reruns:
            ratios = [i for i, var in enumerate(eqn.outvars) if kinds[var].is_ratio]
            bodies = (_Rewrite(body, self._micro_batches, ratios) for body in kinds.bodies[id(eqn)])
            params = map_code(eqn, lambda _: next(bodies).code.jaxpr()).params
            operands = (
                self.share(x) if kinds[x].is_ratio and not kinds[x].is_count else self.whole(x)
                for x in eqn.invars
            )
            self._reruns[id(eqn)] = self._again(eqn, operands, params=params)
        return self._reruns[id(eqn)]

    def _again(self, eqn: JaxprEqn, operands: Iterable[Atom], **changes: Any) -> list[Var]:
        outputs = [Var(var.aval) for var in eqn.outvars]
        new = eqn.replace(invars=list(operands), outvars=outputs, **changes)
        self._after[id(eqn)].append(new)
        return outputs

    def _scaled(self, atom: Atom, degree: float, like: JaxprEqn | None) -> Atom:
        """Returns `atom` times that power of the number of micro-batches."""
        if not degree:
            return atom
        factor = float(self._micro_batches) ** degree
        with like.ctx.manager if like else contextlib.nullcontext():
            traced = jax.make_jaxpr(lambda x: x * factor)(struct(atom.aval)).jaxpr
        for eqn in traced.eqns:
            operands = list(substitute(eqn.invars, {traced.invars[0]: atom}))
            info = (like or eqn).source_info
            self._after[id(like)].append(eqn.replace(invars=operands, source_info=info))
        return traced.outvars[0]
