"""Gives the values of a step their specs on the axes that shard one micro-batch."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Var

from jipu.ir.convert import emit
from jipu.ir.ops import Atom, Loop, Op, Result, Scan, Stage, needed, rename
from jipu.mesh.grid import Sizes, Spec, merged, padded, trimmed
from jipu.mesh.propagate import spread_specs
from jipu.passes.differentiate.partial_sums import Shares, in_shares
from jipu.passes.differentiate.passes import Passes, Term
from jipu.plan.loop import DraftedLoop


class Sharder:
    """Follows a region's nodes in order, and adds to `specs` what each makes."""

    def __init__(self, specs: dict[Var, Spec], homes: dict[Var, Stage], sizes: Sizes) -> None:
        self._specs = specs
        self._homes = homes
        self._sizes = sizes

    def outer(self, ops: Sequence[Op]) -> None:
        if self._sizes:
            spread_specs(ops, self._specs, self._sizes)

    def scan(self, scan: Scan) -> None:
        """What a scan of steps carries stays as it came in."""
        body, given = scan.body, list(map(self._spec, scan.inputs))
        self._specs.update(zip(body.inputs, given, strict=True))
        for inner, outer, spec in zip(
            body.outputs[::-1], scan.outputs[::-1], given[::-1], strict=False
        ):
            self._specs.setdefault(outer, spec)
            if isinstance(inner, Var):
                self._specs.setdefault(inner, spec)

    def loop(
        self, loop: Loop, passes: Passes, fed: Collection[Var]
    ) -> tuple[list[Op], Loop, Passes, list[Op]]:
        """The loop and its passes, with outer ops to run before and after it."""
        if not self._sizes:
            return [], loop, passes, []
        before, inputs = [], []
        for binder, atom in zip(loop.binders, loop.inputs, strict=True):
            self._specs[binder] = self._spec(atom)
            if binder in loop.sliced and self._spec(atom):
                cutting, cut = self._cut(loop, binder, atom)
                if binder not in fed:
                    before += cutting
                    atom = cut
            inputs.append(atom)
        spread_specs(passes.ops, self._specs, self._sizes)
        for term in passes.terms:
            result = term.result
            own = self._spec(result.value if result.is_gradient else term.value)
            self._specs.setdefault(
                result.output, ((), *own) if own and result.collect == "stack" else own
            )
        loop, passes, after = self._defer_sums(replace(loop, inputs=tuple(inputs)), passes)
        return before, loop, passes, after

    def drafted(self, loop: DraftedLoop) -> None:
        """Pins the totals and each replica's part of the batch, then follows the loop's ops."""
        for whole, part in loop.scattered.items():
            binder = next(binder for binder, atom in loop.operands.items() if atom is part)
            self._specs[part] = trimmed([(), *self._spec(binder)])
            self._specs[whole] = trimmed([(), *self._specs[part]])
        for total, last in loop.totals.items():
            spec = self._spec(total.terms[0].result.output) if len(total.terms) == 1 else ()
            self._specs.setdefault(total.before, spec)
            self._specs.update(dict.fromkeys(total.values, spec := self._specs[total.before]))
            self._specs[last] = trimmed([*[()] * (last.aval.ndim - total.after.aval.ndim), *spec])
        self.outer([*loop.before, *(op for draft in loop.drafts for op in draft.ops), *loop.after])

    def _spec(self, atom: Atom) -> Spec:
        return self._specs.get(atom, ()) if isinstance(atom, Var) else ()

    def _cut(self, loop: Loop, binder: Var, batch: Atom) -> tuple[list[Op], Atom]:
        """Splits every micro-batch as the batch was split, once for all of them."""
        spec, shape = padded(self._spec(batch), batch.aval.ndim), binder.aval.shape
        guesses = [spec] if len(spec) == len(shape) else [spec[1:], spec[:1][: len(shape)]]
        self._specs[binder] = merged(shape, self._sizes, *guesses)
        stage = next(op.stage for op in loop.ops if any(x is binder for x in op.inputs))
        static = ((loop.micro_batches, *shape),)
        ops, (cut,) = emit(_reshaped, (batch,), static, origin=loop.origin, stage=stage)
        self._specs[cut] = trimmed([(), *self._specs[binder]])
        return ops, cut

    def _defer_sums(self, loop: Loop, passes: Passes) -> tuple[Loop, Passes, list[Op]]:
        sums = (t for t in passes.terms if t.result.is_gradient and t.result.collect == "sum")
        weights = {term: self._spec(term.result.value) for term in sums}
        passes, shares = in_shares(passes, weights, self._specs, self._sizes)
        owners = {term.result for term in shares}
        terms, addends = [], defaultdict(list)
        for term in passes.terms:
            if term.result in owners:
                own = shares.get(term)
                term = self._in_own_total(term, own)
                addends[term.result.value].append((term.result, own and own.axis))
            terms.append(term)
        after = []
        for result in (result for result in loop.results if result in owners):
            parts, axes = zip(*addends[result.value], strict=True)
            fields: dict[str, Any] = {"origin": loop.origin, "stage": self._homes[result.output]}
            ops, (total,) = emit(_total, [part.output for part in parts], (axes,), **fields)
            after += [rename(op, {total: result.output}) for op in ops]
        kept = (result for result in loop.results if result not in owners)
        results: tuple[Result, ...] = (*kept, *(r for own in addends.values() for r, _ in own))
        live = set(needed(passes.ops, [term.value for term in terms]))
        stages = (
            replace(s, backward=tuple(tuple(op for op in b if op in live) for b in s.backward))
            for s in passes.stages
        )
        return replace(loop, results=results), Passes(tuple(stages), tuple(terms)), after

    def _in_own_total(self, term: Term, shares: Shares | None) -> Term:
        value, output = shares.value if shares else term.value, term.result.output
        own = Var(ShapedArray(value.aval.shape, output.aval.dtype))
        spec = list(padded(self._spec(output), output.aval.ndim))
        if shares:
            spec.insert(shares.axis, shares.over)
        self._specs[own], self._homes[own] = trimmed(spec), self._homes[output]
        return Term(replace(term.result, output=own), value)


def _reshaped(shape: tuple[int, ...], batch: Any) -> Any:
    return (
        jax.lax.reshape(batch.reshape(-1), shape) if batch.shape == shape else batch.reshape(shape)
    )


def _total(axes: Sequence[int | None], *parts: Any) -> Any:
    sums = [x if axis is None else x.sum(axis) for x, axis in zip(parts, axes, strict=True)]
    return functools.reduce(jax.lax.add, sums)
