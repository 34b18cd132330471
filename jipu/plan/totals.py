"""The buffers in which a loop collects its results, and the outer ops that finish them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jipu.differentiate.passes import Term
from jipu.ir.convert import emit, identity_op, zeros_ops
from jipu.ir.ops import Loop, Op, Origin, Result, Stage, rewire
from jipu.ir.primitives import UPDATES
from jipu.plan.drafts import Draft
from jipu.plan.pack import is_small, join, unpack
from jipu.trace.loop_primitive import collected_aval, sum_dtype

_WRITES = UPDATES | {"optimization_barrier"}  # what `written_through` ends with


@dataclass(frozen=True, eq=False)
class Total:
    """A buffer that a task updates in place for each micro-batch. Small sums share one.

    One with no terms counts the micro-batches.
    """

    before: Var
    after: Var
    terms: tuple[Term, ...]
    stage: Stage
    origin: Origin

    @property
    def collect(self) -> str:
        return self.terms[0].result.collect if self.terms else "sum"

    @property
    def is_state(self) -> bool:
        """Whether it is the user's carried state. `before` is then the loop's binder for it."""
        return any(term.result.replaces is not None for term in self.terms)


def accumulate(
    draft: Draft, terms: Mapping[Var, list[Term]], index: Var, count: int, packs: bool
) -> tuple[Draft, list[Total]]:
    """`draft`, adding each of the `terms` that it makes to a total as soon as it is made.

    `index` stands for the number of the micro-batch, out of `count`. With `packs`, small sums
    share a total.
    """
    groups: dict[Any, list[Term]] = defaultdict(list)
    for term in (term for op in draft.ops for var in op.outputs for term in terms.get(var, ())):
        aval = term.value.aval
        shares = packs and term.result.collect == "sum" and is_small(aval)
        groups[sum_dtype(aval.dtype) if shares else term].append(term)
    ending_at = defaultdict(list)
    for group in groups.values():
        ending_at[group[-1].value].append(group)

    ops, totals = [], []
    for op in draft.ops:
        ops.append(op)
        for group in (group for var in op.outputs for group in ending_at.get(var, ())):
            collect, values = group[0].result.collect, [term.value for term in group]
            aval = collected_aval(values[0].aval, collect, count)
            if len(group) > 1:
                aval = aval.update(shape=(sum(value.aval.size for value in values),))
            before = group[0].result.replaces or Var(aval)
            args = (before, index, *values) if collect == "stack" else (before, *values)
            updating, (after,) = emit(_UPDATES[collect], args, origin=op.origin)
            if group[0].result.replaces and op.primitive.name in _WRITES and values[0].aval == aval:
                # A cache is already written in place, and overwriting would need its old value.
                updating = [identity_op(values[0], after, origin=op.origin)]
            ops += updating
            totals.append(Total(before, after, tuple(group), draft.stage, op.origin))
    if reader := next((op for op in ops if any(atom is index for atom in op.inputs)), None):
        own = Var(index.aval)  # on the device, so that the host sends nothing for a micro-batch
        counting, (after,) = emit(_count, (own,), origin=reader.origin)
        ops = [*(rewire(op, {index: own}) for op in ops), *counting]
        totals.append(Total(own, after, (), draft.stage, reader.origin))
    return replace(draft, ops=tuple(ops)), totals


def finish(
    loop: Loop, totals: Mapping[Total, Var], homes: Mapping[Var, Stage], replicas: int
) -> list[Op]:
    """Outer ops that make the loop's outputs from the last value of each total.

    With replicas, those values have been summed over them, or else gathered.
    """
    ops: list[Op] = []
    shares: dict[Result, list[Var]] = defaultdict(list)
    for total, value in ((t, value) for t, value in totals.items() if t.terms):
        fields: dict[str, Any] = {"origin": loop.origin, "stage": total.stage}
        parts = [value]
        if len(total.terms) > 1:
            parts = [Var(term.result.output.aval) for term in total.terms]
            ops += [op for taking in unpack(value, parts, **fields) for op in taking]
        elif replicas > 1 and total.collect != "sum":
            merging, merged = emit(_merge_replicas, parts, (total.collect,), **fields)
            ops, parts = ops + merging, list(merged)
        for term, part in zip(total.terms, parts, strict=True):
            shares[term.result].append(part)
    for result in loop.results:
        fields = {"origin": loop.origin, "stage": homes[result.output]}
        if result not in shares:
            ops += zeros_ops(result.output, **fields)
            continue
        adding, (value,) = emit(_add_all, shares[result], **fields)
        ops += [*adding, identity_op(value, result.output, **fields)]
    return ops


def _add(total: Any, *values: Any) -> Any:
    widened = [value.astype(total.dtype) for value in values]
    return total + (join(*widened) if len(values) > 1 else widened[0])


def _max(total: Any, value: Any) -> Any:
    return jnp.maximum(total, value.astype(total.dtype))


def _count(index: Any) -> Any:
    return index + np.int32(1)


def _stack(total: Any, index: Any, value: Any) -> Any:
    return jax.lax.dynamic_update_index_in_dim(total, value, index, 0, allow_negative_indices=False)


def _overwrite(total: Any, value: Any) -> Any:
    return jax.lax.select(jnp.ones(total.shape, bool), jnp.asarray(value, total.dtype), total)


_UPDATES = {"sum": _add, "max": _max, "stack": _stack, "last": _overwrite}


def _merge_replicas(collect: str, gathered: Any) -> Any:
    """Micro-batch `i` was the entry `i // replicas` of replica `i % replicas`."""
    if collect == "last":
        return gathered[-1]
    if collect == "max":
        return gathered.max(axis=0)
    return jax.lax.collapse(jnp.swapaxes(gathered, 0, 1), 0, 2)


def _add_all(*values: Sequence[Any]) -> Any:
    return functools.reduce(jax.lax.add, values)  # type: ignore[arg-type]
