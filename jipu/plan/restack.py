"""Gives each layer of an unrolled scan its own accumulators, and stacks them once, after the loop.

    for each micro-batch:                for each micro-batch:
        dws += stack(dw0, dw1)      ->       sum0 += dw0;  sum1 += dw1
                                         dws = stack(sum0, sum1)

Linear ops between the stack and the gradient, such as a reshape, also move out of the loop.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

from jipu.ir.axes import primitive_rule
from jipu.ir.convert import emit, identity_op
from jipu.ir.ops import Atom, Loop, Op, Operation, Result, Stage, producers, variables
from jipu.mesh.grid import Spec, trimmed
from jipu.passes.differentiate.linear import is_addition, is_reshaping, is_widening
from jipu.passes.differentiate.passes import Passes, Term
from jipu.plan.unroll import stacked


def restack(
    loop: Loop,
    passes: Passes,
    stacks: Mapping[Var, Sequence[Atom]],
    specs: dict[Var, Spec],
    homes: dict[Var, Stage],
) -> tuple[Loop, Passes, list[Op]]:
    """Returns the loop and its passes with a result for each layer, and the ops that follow it.

    `stacks` has the entries of each stacked value. The new results go into `specs` and `homes`.
    """
    restacker = _Restacker(passes.ops, stacks, specs, homes)
    terms = defaultdict(list)
    for term in passes.terms:
        terms[term.result].append(term.value)
    replaced = set()
    for result, values in terms.items():
        if result.is_gradient and result.collect == "sum" and restacker.holds_stack(values):
            replaced.add(result)
            weight = loop.operands[result.value]
            restacker.replace(
                result, values, specs.get(weight, ()) if isinstance(weight, Var) else ()
            )
    results = (
        *(r for r in loop.results if r not in replaced),
        *(t.result for t in restacker.terms),
    )
    kept = (*(term for term in passes.terms if term.result not in replaced), *restacker.terms)
    passes = replace(passes, terms=kept).without_dead_ops()
    return replace(loop, results=results), passes, restacker.after


class _Restacker:
    def __init__(
        self,
        ops: Sequence[Op],
        stacks: Mapping[Var, Sequence[Atom]],
        specs: dict[Var, Spec],
        homes: dict[Var, Stage],
    ) -> None:
        self.terms: list[Term] = []
        self.after: list[Op] = []
        self._stacks, self._specs, self._homes = stacks, specs, homes
        self._producers = producers(ops)
        self._movable: set[Var] = set()  # the stacks, and what linear ops make of them
        for op in ops:
            summands = _summands(op)
            is_made_here = all(isinstance(x, Var) and x in self._producers for x in summands)
            if not stacks.keys().isdisjoint(op.outputs) or (
                is_made_here and self.holds_stack(summands)
            ):
                self._movable.update(op.outputs)

    def holds_stack(self, values: Sequence[Atom]) -> bool:
        return not self._movable.isdisjoint(variables(values))

    def replace(self, result: Result, values: Sequence[Var], spec: Spec) -> None:
        """Computes the output of `result` after the loop. `spec` is the sharding of its weight."""
        origin = self._producers[values[0]].origin
        fields: dict[str, Any] = {"origin": origin, "stage": self._homes[result.output]}
        adding, (value,) = emit(_add_all, [self._sum(result, x, spec) for x in values], **fields)
        self.after += [*adding, identity_op(value, result.output, **fields)]
        self._specs.setdefault(result.output, spec)

    def _sum(self, result: Result, value: Any, spec: Spec) -> Atom:
        """Returns the outer variable that holds `value`, summed over the micro-batches."""
        op = self._producers[value]
        fields: dict[str, Any] = {"origin": op.origin, "stage": op.stage}
        if value in self._stacks:
            entries = [self._sum(result, x, spec[1:]) for x in self._stacks[value]]
            ops, (total,) = emit(stacked, entries, **fields)
        elif value in self._movable:
            operands = [self._sum(result, x, _operand_spec(op, spec)) for x in _summands(op)]
            ops, (total,) = emit(_apply, operands, (op.operation,), **fields)
        else:
            ops, total = [], Var(ShapedArray(value.aval.shape, result.output.aval.dtype))
            self._specs[total], self._homes[total] = spec, op.stage or self._homes[result.output]
            self.terms.append(Term(replace(result, output=total), value))
        self.after += ops
        return total


_UNCHANGED = ("name", "sharding_constraint", "reshard", "convert_element_type")


def _summands(op: Op) -> Sequence[Atom]:
    """Returns the operands in which `op` is jointly linear, or () if it is not linear."""
    name = op.primitive.name
    if name == "pad":
        filler = op.inputs[1]
        return op.inputs[:1] if isinstance(filler, Literal) and not np.any(filler.val) else ()
    if name == "convert_element_type":
        return op.inputs if is_widening(op) else ()
    is_linear = name in (*_UNCHANGED, "concatenate", "rev", "transpose")
    return op.inputs if is_linear or is_addition(op) or is_reshaping(op) else ()


def _operand_spec(op: Op, spec: Spec) -> Spec:
    """Returns how the operands of `op` are sharded if its result has `spec`."""
    rule = primitive_rule(op.operation.eqn)
    known = dict(zip(rule.results[0], spec, strict=False))
    return trimmed([known.get(f, ()) if f is not None else () for f in rule.operands[0]])


def _apply(operation: Operation, *sums: jax.Array) -> jax.Array:
    """Applies a linear op to accumulators, which may have a wider type than its own operands."""
    primitive, params = operation.eqn.primitive, dict(operation.eqn.params)
    if primitive.name in _UNCHANGED:
        return sums[0]
    filler = [np.zeros((), sums[0].dtype)] if primitive.name == "pad" else []
    return primitive.bind(*sums, *filler, **params | dict.fromkeys(params.keys() & {"sharding"}))


def _add_all(*values: jax.Array) -> jax.Array:
    return functools.reduce(jax.lax.add, values)
