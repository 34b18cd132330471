"""Gives a loop an accumulator for each result, and makes the outer ops that finish them.

Drafts that compute one micro-batch's terms go in. Drafts that also add those terms to carried
buffers come out, so that no term has to be kept until the loop ends.
"""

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

from jipu.frontend.loop_primitive import collected_aval, mean_weights, weighted_sum
from jipu.ir.convert import emit, identity_op, zeros_ops
from jipu.ir.ops import Loop, Op, Origin, Result, Stage, free_variables, rewire
from jipu.ir.primitives import UPDATES
from jipu.options import Options
from jipu.passes.differentiate.passes import Term
from jipu.plan.addends import Sum
from jipu.plan.adding import add_up
from jipu.plan.drafts import Draft
from jipu.plan.pack import is_small, join, may_pack, unpack

_WRITES = UPDATES | {"optimization_barrier", "scan"}  # what `written_through` ends with


@dataclass(frozen=True, eq=False)
class Accumulator:
    """Describes an accumulator, a buffer that tasks update in place for each micro-batch.

    Small sums share one accumulator. An accumulator with no terms counts the micro-batches.
    """

    before: Var
    after: Var
    terms: tuple[Term, ...]
    stage: Stage
    origin: Origin
    # If several tasks add to it, as for a tied weight, these are its values between them.
    between: tuple[Var, ...] = ()
    # How many actions add to a running mean. It averages all their terms, so it is scaled by this.
    factor: int = 1

    @property
    def values(self) -> tuple[Var, ...]:
        return self.before, *self.between, self.after

    @property
    def collect(self) -> str:
        return self.terms[0].result.collect if self.terms else "sum"

    @property
    def is_state(self) -> bool:
        """Returns whether it is the user's carried state, whose binder is then `before`."""
        return any(term.result.replaces is not None for term in self.terms)


class Accumulation:
    """Rewrites drafts so that they add each term to an accumulator as soon as it is computed.

    A sum has one accumulator on each IPU that adds to it, and a draft's small sums share one.
    `index` stands for the number of the micro-batch, out of `count` in each replica.
    """

    def __init__(self, terms: Sequence[Term], index: Var, count: int, options: Options) -> None:
        self._terms = defaultdict(list)
        for term in terms:
            self._terms[term.value].append(term)
        self._index, self._count, self._replicas = index, count, options.replicas
        self._packs = may_pack(options.mesh) and not options.offload_weights
        self._on_mesh = options.mesh is not None
        self._accumulators: dict[Any, Accumulator] = {}
        # The lanes of the drafts that add to each sum.
        self._lanes: dict[Any, list[Any]] = defaultdict(list)

    def __call__(self, drafts: Sequence[Draft]) -> tuple[list[Draft], list[Accumulator]]:
        """Returns the new `drafts`, which are in one iteration's order, and their accumulators."""
        for draft in drafts:
            for result in self._sums(draft):
                self._lanes[result, draft.stage.ipu].append(draft.lane)
        read = {var for draft in drafts for var in free_variables(draft.ops)}
        done = [self._counting(self._summing(draft, read)) for draft in drafts]
        return done, list(self._accumulators.values())

    def _made(self, ops: Sequence[Op]) -> list[Term]:
        return [term for op in ops for var in op.outputs for term in self._terms.get(var, ())]

    def _is_packed(self, term: Term) -> bool:
        return self._packs and term.result.collect == "sum" and is_small(term.value.aval)

    def _sums(self, draft: Draft) -> dict[Result, list[Term]]:
        """Returns the terms of each sum that has an accumulator to itself."""
        sums = defaultdict(list)
        for term in self._made(draft.ops):
            if term.result.collect == "sum" and not self._is_packed(term):
                sums[term.result].append(term)
        return sums

    def _summing(self, draft: Draft, read: set[Var]) -> Draft:
        own = self._sums(draft)
        summed = {term for terms in own.values() for term in terms}
        others = [term for term in self._made(draft.ops) if term not in summed]
        origins = {var: op.origin for op in draft.ops for var in op.outputs}
        ops: list[Op] = []
        weights: Any = ()
        if any(term.result.is_mean for term in (*summed, *others)):
            ops, weights = emit(
                _weights, (self._index,), (self._replicas,), origin=draft.ops[0].origin
            )
        sums = [self._sum(draft, t, origins[t[0].value], weights, ops) for t in own.values()]
        wanted = [acc.after for acc in self._accumulators.values() if not acc.terms]
        collecting, afters = self._collecting(draft, others, weights)
        ops += collecting
        if sums:
            wanted += [*afters, *(var for var in origins if var in read)]
            ops = add_up(ops, sums, wanted, self._on_mesh)
        return replace(draft, ops=tuple(ops))

    def _sum(
        self, draft: Draft, terms: Sequence[Term], origin: Origin, weights: Any, ops: list[Op]
    ) -> Sum:
        """Returns one draft's part of a sum, and appends the ops that it needs first to `ops`."""
        result = terms[0].result
        key = result, draft.stage.ipu
        aval = jax.core.ShapedArray(terms[0].value.aval.shape, result.output.aval.dtype)
        lanes, earlier = self._lanes[key], self._accumulators.get(key)
        done = len(earlier.values) - 1 if earlier else 0
        begins_action = not done or lanes[done - 1] != draft.lane
        factor = len(set(lanes)) if result.is_mean else 1
        if factor > 1:  # the schedule interleaves those actions, so they share one counter
            if begins_action:
                counter = Accumulator(
                    Var(self._index.aval), Var(self._index.aval), (), draft.stage, origin
                )
                seen, after = self._extend((*key, "count"), counter)
                counting, (count,) = emit(_count, (seen,), origin=origin)
                ops += [*counting, identity_op(count, after, origin=origin)]
            counter = self._accumulators[(*key, "count")]
            weighing, weights = emit(
                _weights_after, (counter.after,), (self._replicas,), origin=origin
            )
            ops += weighing
        acc = Accumulator(Var(aval), Var(aval), (terms[0],), draft.stage, origin, factor=factor)
        decay, scale = weights if result.is_mean else (None, None)
        values = tuple(term.value for term in terms)
        return Sum(values, *self._extend(key, acc), decay if begins_action else None, scale)

    def _extend(self, key: Any, new: Accumulator) -> tuple[Var, Var]:
        """Returns an accumulator's values around one more update. `new` describes the first."""
        if (old := self._accumulators.get(key)) is not None:
            new = replace(old, between=(*old.between, old.after), after=new.after)
        self._accumulators[key] = new
        return new.values[-2], new.after

    def _collecting(
        self, draft: Draft, terms: Sequence[Term], weights: Any
    ) -> tuple[list[Op], list[Var]]:
        """Returns the draft's ops with those that collect `terms`, and the new accumulators."""
        groups: dict[Any, list[Term]] = defaultdict(list)
        for term in terms:
            kind = term.result.output.aval.dtype, term.result.is_mean
            groups[kind if self._is_packed(term) else term].append(term)
        ending_at = defaultdict(list)
        for group in groups.values():
            ending_at[group[-1].value].append(group)

        ops, afters = [], []
        for op in draft.ops:
            ops.append(op)
            for group in (group for var in op.outputs for group in ending_at.get(var, ())):
                result, values = group[0].result, [term.value for term in group]
                aval = collected_aval(values[0].aval, result.collect, self._count)
                if result.collect == "sum":
                    aval = aval.update(dtype=result.output.aval.dtype)
                if len(group) > 1:
                    aval = aval.update(shape=(sum(value.aval.size for value in values),))
                before = result.replaces or Var(aval)
                extras = (self._index,) if result.collect == "stack" else weights * result.is_mean
                update = _mean if result.is_mean else _UPDATES[result.collect]
                updating, (after,) = emit(update, (before, *extras, *values), origin=op.origin)
                if result.replaces and op.primitive.name in _WRITES and values[0].aval == aval:
                    # A cache is already written in place, and overwriting would need its old value.
                    updating = [identity_op(values[0], after, origin=op.origin)]
                ops += updating
                afters.append(after)
                self._accumulators[after] = Accumulator(
                    before, after, tuple(group), draft.stage, op.origin
                )
        return ops, afters

    def _counting(self, draft: Draft) -> Draft:
        """Makes `draft` count the micro-batches itself, so that the host sends no index."""
        reader = next((op for op in draft.ops if any(x is self._index for x in op.inputs)), None)
        if reader is None:
            return draft
        own = Var(self._index.aval)
        counting, (after,) = emit(_count, (own,), origin=reader.origin)
        self._accumulators[after] = Accumulator(own, after, (), draft.stage, reader.origin)
        return replace(
            draft, ops=(*(rewire(op, {self._index: own}) for op in draft.ops), *counting)
        )


def finish(
    loop: Loop, accumulators: Mapping[Accumulator, Var], homes: Mapping[Var, Stage], replicas: int
) -> list[Op]:
    """Returns the outer ops that compute the loop's outputs from the final accumulators.

    With replicas, the accumulators have already been summed or gathered over them.
    """
    ops: list[Op] = []
    addends: dict[Result, list[Var]] = defaultdict(list)
    for acc, value in ((t, value) for t, value in accumulators.items() if t.terms):
        fields: dict[str, Any] = {"origin": loop.origin, "stage": acc.stage}
        parts = [value]
        if len(acc.terms) > 1:
            parts = [Var(term.result.output.aval) for term in acc.terms]
            ops += [op for taking in unpack(value, parts, **fields) for op in taking]
        elif replicas > 1 and acc.collect != "sum":
            merging, merged = emit(_merge_replicas, parts, (acc.collect,), **fields)
            ops, parts = ops + merging, list(merged)
        elif acc.factor > 1:
            scaling, scaled = emit(_times, parts, (acc.factor,), **fields)
            ops, parts = ops + scaling, list(scaled)
        for term, part in zip(acc.terms, parts, strict=True):
            addends[term.result].append(part)
    for result in loop.results:
        fields = {"origin": loop.origin, "stage": homes[result.output]}
        if result not in addends:
            ops += zeros_ops(result.output, **fields)
            continue
        adding, (value,) = emit(_add_all, addends[result], **fields)
        ops += [*adding, identity_op(value, result.output, **fields)]
    return ops


def _add(acc: Any, *values: Any) -> Any:
    return acc + _joined(acc.dtype, values).reshape(acc.shape)


def _mean(acc: Any, decay: Any, scale: Any, *values: Any) -> Any:
    return weighted_sum(acc, _joined(jnp.float32, values).reshape(acc.shape), decay, scale)


def _joined(dtype: Any, values: Sequence[Any]) -> Any:
    cast = [value.astype(dtype) for value in values]
    return join(*cast) if len(cast) > 1 else cast[0]


def _weights(replicas: int, seen: Any) -> Any:
    return mean_weights(seen, replicas)


def _weights_after(replicas: int, count: Any) -> Any:
    return mean_weights(count - 1, replicas)


def _times(factor: int, acc: Any) -> Any:
    return acc * factor


def _max(acc: Any, value: Any) -> Any:
    return jnp.maximum(acc, value.astype(acc.dtype))


def _count(index: Any) -> Any:
    return index + np.int32(1)


def _stack(acc: Any, index: Any, value: Any) -> Any:
    return jax.lax.dynamic_update_index_in_dim(acc, value, index, 0, allow_negative_indices=False)


def _overwrite(acc: Any, value: Any) -> Any:
    return jax.lax.select(jnp.ones(acc.shape, bool), jnp.asarray(value, acc.dtype), acc)


_UPDATES = {"sum": _add, "max": _max, "stack": _stack, "last": _overwrite}


def _merge_replicas(collect: str, gathered: Any) -> Any:
    """Merges the replicas' results. Replica `i % replicas` ran micro-batch `i`."""
    if collect == "last":
        return gathered[-1]
    if collect == "max":
        return gathered.max(axis=0)
    return jax.lax.collapse(jnp.swapaxes(gathered, 0, 1), 0, 2)


def _add_all(*values: Sequence[Any]) -> Any:
    return functools.reduce(jax.lax.add, values)  # type: ignore[arg-type]
