"""Propagates shardings within a stage through a step's outer code and loops.

Each value gets a spec on the mesh axes that shard one micro-batch. A gradient that needs a
reduction across devices is accumulated as partial sums, and reduced once after the loop.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Var, primitives

from jipu.ir.convert import emit
from jipu.ir.ops import (
    Atom,
    Loop,
    Op,
    Result,
    Stage,
    dependents,
    nested_eqns,
    pipelines,
    rename,
    variables,
)
from jipu.mesh.grid import (
    Sizes,
    Spec,
    can_regroup,
    merged,
    padded,
    partition_spec,
    parts_in,
    spec_of,
    trimmed,
)
from jipu.mesh.propagate import spread_specs
from jipu.options import REPLICA_AXIS
from jipu.passes.differentiate.partial_sums import PartialSums, as_partial_sums
from jipu.passes.differentiate.passes import Passes, Term
from jipu.plan.loop import DraftedLoop


class Sharder:
    """Visits a region's nodes in order, and records the spec of each result in `specs`."""

    def __init__(self, specs: dict[Var, Spec], homes: dict[Var, Stage], sizes: Sizes) -> None:
        self.specs = specs
        self._homes = homes
        self._sizes = sizes

    def outer(self, ops: Sequence[Op]) -> None:
        if self._sizes:
            spread_specs(ops, self.specs, self._sizes)

    def inside(self, loop: Loop, replicas: int) -> Sharder:
        """Returns the sharder for the body of `loop`.

        A micro-batch that holds token loops has its rows sharded like the batch, and over replicas.
        """
        if not loop.in_flight:
            return self
        sizes = {**({REPLICA_AXIS: replicas} if replicas > 1 else {}), **self._sizes}
        windows = (op for op in loop.ops if isinstance(op, Op) and op.origin is loop.origin)
        for op in (op for op in windows if op.primitive is primitives.dynamic_slice_p):
            whole, shape = op.inputs[0], op.outputs[0].aval.shape
            spec = padded(self.spec(whole), len(shape))
            pairs = zip(spec, whole.aval.shape, shape, strict=True)
            rows = [(*own, *[REPLICA_AXIS] * (replicas > 1 and n < size)) for own, size, n in pairs]
            self.specs[op.outputs[0]] = merged(shape, sizes, rows, spec)
        return Sharder(self.specs, self._homes, sizes)

    def outer_loop(self, loop: Loop, made: Collection[Var]) -> None:
        """Gives each carry of `loop` the spec of its initial value.

        The exception is an unsharded initial value in `made`, which the step computes itself, such
        as an empty cache. It takes the spec that the body gives the carry.
        """
        if self._sizes and not loop.in_flight and not pipelines(loop.ops):
            trial = Sharder(dict(self.specs), self._homes, self._sizes)
            trial.specs.update((var, self.spec(x)) for var, x in loop.operands.items())
            trial._follow(loop.ops)
            for binder, result in loop.carries.items():
                first = loop.operands[binder]
                if isinstance(first, Var) and first in made and not self.spec(first):
                    self.specs[first] = trial.spec(result.value)
        self.specs.update({var: self.spec(x) for var, x in loop.operands.items()})
        for binder, result in reversed(loop.carries.items()):
            for var in variables([result.output, result.value]):
                self.specs.setdefault(var, self.specs[binder])

    def _follow(self, nodes: Sequence[Any]) -> None:
        for kind, group in itertools.groupby(nodes, type):
            if kind is Op:
                self.outer(list(group))
            for loop in group if kind is Loop else ():
                self.outer_loop(loop, {v for op in nodes if isinstance(op, Op) for v in op.outputs})

    def loop(
        self, loop: Loop, passes: Passes, fed: Collection[Var], copying: Collection[Stage]
    ) -> tuple[list[Op], Loop, Passes, list[Op]]:
        """Shards a loop, and returns the ops before it, the loop, its passes and the ops after it.

        The `copying` stages have gathered their weights, and leave their gradients unreduced.
        """
        if not self._sizes:
            return [], loop, passes, []
        before, inputs = [], []
        for binder, atom in loop.operands.items():
            self.specs[binder] = self.spec(atom)
            if binder in loop.sliced and self.spec(atom):
                cutting, cut = self._cut(loop, binder, atom)
                if binder not in fed:
                    before += cutting
                    atom = cut
            inputs.append(atom)
        spread_specs(passes.ops, self.specs, self._sizes)
        for term in passes.terms:
            result = term.result
            own = self.spec(result.value if result.is_gradient else term.value)
            self.specs.setdefault(
                result.output, ((), *own) if own and result.collect == "stack" else own
            )
        stages = (stage for stage in passes.stages if stage.stage in copying)
        made = (var for stage in stages for op in stage.ops for var in op.outputs)
        unreduced = dict.fromkeys(made, self.batch_axes(loop))
        loop, passes, after = self._defer_sums(
            replace(loop, inputs=tuple(inputs)), passes, unreduced
        )
        return before, loop, passes, after

    def drafted(self, loop: DraftedLoop) -> None:
        """Sets the specs of the accumulators and the scattered batch, and propagates them."""
        for whole, part in loop.scattered.items():
            binder = next(binder for binder, atom in loop.operands.items() if atom is part)
            self.specs[part] = trimmed([(), *self.spec(binder)])
            self.specs[whole] = trimmed([(), *self.specs[part]])
        for acc, last in loop.accumulators.items():
            spec = self.spec(acc.terms[0].result.output) if len(acc.terms) == 1 else ()
            self.specs.setdefault(acc.before, spec)
            self.specs.update(dict.fromkeys(acc.values, spec := self.specs[acc.before]))
            self.specs[last] = trimmed([*[()] * (last.aval.ndim - acc.after.aval.ndim), *spec])
        self.outer([*loop.before, *(op for draft in loop.drafts for op in draft.ops), *loop.after])

    def spec(self, atom: Atom) -> Spec:
        return self.specs.get(atom, ()) if isinstance(atom, Var) else ()

    def batch_axes(self, loop: Loop) -> frozenset[str]:
        """Returns the mesh axes that shard the rows of a micro-batch.

        If the batch arrives unsharded, the first constraint on a value derived from it decides.
        """
        pairs = [(b, x) for b, x in loop.operands.items() if b in loop.sliced]
        rows = [self.spec(x)[: 1 + (b.aval.ndim < x.aval.ndim)] for b, x in pairs]
        if self._sizes and not any(map(any, rows)):
            varying = dependents(loop.ops, loop.sliced)
            ops = (op for op in loop.ops if not varying.isdisjoint(op.outputs))
            eqns = (eqn for op in ops for eqn in nested_eqns(op.operation.eqn))
            given = (
                e.params["sharding"] for e in eqns if e.primitive.name == "sharding_constraint"
            )
            rows = [spec_of(each.spec, self._sizes)[:1] for each in itertools.islice(given, 1)]
        return frozenset(name for spec in rows for names in spec for name in names)

    def _cut(self, loop: Loop, binder: Var, batch: Atom) -> tuple[list[Op], Atom]:
        """Reshapes the batch, once before the loop, into micro-batches that are sharded like it."""
        spec, shape = padded(self.spec(batch), batch.aval.ndim), binder.aval.shape
        guesses = [spec] if len(spec) == len(shape) else [spec[1:], spec[:1][: len(shape)]]
        self.specs[binder] = merged(shape, self._sizes, *guesses)
        stage = next(op.stage for op in loop.ops if any(x is binder for x in op.inputs))
        spec = trimmed([(), *self.specs[binder]])
        static = (loop.length, *shape), spec
        ops, (cut,) = emit(_reshaped, (batch,), static, origin=loop.origin, stage=stage)
        self.specs[cut] = spec
        return ops, cut

    def _defer_sums(
        self, loop: Loop, passes: Passes, unreduced: Mapping[Var, frozenset[str]]
    ) -> tuple[Loop, Passes, list[Op]]:
        sums = (t for t in passes.terms if t.result.is_gradient and t.result.collect == "sum")
        weights = {
            term: spec_of(
                self.spec(term.result.value), self._sizes.keys() - unreduced.get(term.value, ())
            )
            for term in sums
        }
        passes, partials = as_partial_sums(passes, weights, self.specs, self._sizes)
        owners = {term.result for term in partials}
        terms, addends = [], defaultdict(list)
        for term in passes.terms:
            if term.result in owners:
                own = partials.get(term)
                whole, term = term.result, self._in_own_accumulator(term, own)
                addends[whole].append((term.result, own and own.axis))
            terms.append(term)
        after = []
        for result in (result for result in loop.results if result in owners):
            parts, axes = zip(*addends[result], strict=True)
            fields: dict[str, Any] = {"origin": loop.origin, "stage": self._homes[result.output]}
            ops, (total,) = emit(_total, [part.output for part in parts], (axes,), **fields)
            after += [rename(op, {total: result.output}) for op in ops]
        kept = (result for result in loop.results if result not in owners)
        results: tuple[Result, ...] = (*kept, *(r for own in addends.values() for r, _ in own))
        passes = Passes(passes.stages, tuple(terms)).without_dead_ops()
        return replace(loop, results=results), passes, after

    def _in_own_accumulator(self, term: Term, partials: PartialSums | None) -> Term:
        value, output = partials.value if partials else term.value, term.result.output
        own = Var(ShapedArray(value.aval.shape, output.aval.dtype))
        others = self._sizes.keys() - (partials.over if partials else ())
        spec = list(padded(spec_of(self.spec(output), others), output.aval.ndim))
        if partials:
            spec.insert(partials.axis, partials.over)
        self.specs[own], self._homes[own] = trimmed(spec), self._homes[output]
        return Term(replace(term.result, output=own), value)


def _reshaped(shape: tuple[int, ...], spec: Spec, batch: Any) -> Any:
    """Returns the batch as micro-batches, each of which is split by `spec`.

    Left to itself, XLA would split them over the replicas first, and then warn that it has to
    gather the whole batch.
    """
    mesh = jax.sharding.get_abstract_mesh()
    cut = (
        jax.lax.reshape(batch.reshape(-1), shape) if batch.shape == shape else batch.reshape(shape)
    )
    if mesh.explicit_axes:  # the batch's type constrains it already
        return cut
    if not can_regroup(shape[0], parts_in(padded(spec, 2)[1], mesh.shape)):
        cut = jax.lax.with_sharding_constraint(cut, partition_spec(((), (), *spec[2:])[: cut.ndim]))
    return jax.lax.with_sharding_constraint(cut, partition_spec(spec))


def _total(axes: Sequence[int | None], *parts: Any) -> Any:
    sums = [x if axis is None else x.sum(axis) for x, axis in zip(parts, axes, strict=True)]
    return functools.reduce(jax.lax.add, sums)
