"""Differentiates a partitioned loop into the forward and backward pass of each stage."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var
from jax.interpreters import ad

from jipu import compat
from jipu.frontend.rules import has_backward_rule, has_custom_rule
from jipu.ir.convert import defining, emit, identity_op
from jipu.ir.ops import (
    Atom,
    Loop,
    Op,
    Result,
    Stage,
    dependents,
    free_variables,
    needed,
    rewire,
    substitute,
    variables,
)
from jipu.options import Options, Recompute, recompute_for
from jipu.passes.differentiate.recompute import just_in_time, recompute_instead
from jipu.passes.differentiate.scanned_weights import with_weights_apart
from jipu.passes.differentiate.segments import Segment, cut_segments
from jipu.passes.differentiate.vjp import Differentiator, is_float
from jipu.passes.rewrite.extended import is_extended, with_plain_arrays


@dataclass(frozen=True, eq=False)
class StagePasses:
    stage: Stage
    forward: tuple[Op, ...]
    # One block for each segment, with its backward pass and its recomputation.
    backward: tuple[tuple[Op, ...], ...] = ()

    @property
    def ops(self) -> tuple[Op, ...]:
        return (*self.forward, *(op for block in self.backward for op in block))

    def map_blocks(self, change: Callable[[Sequence[Op]], Iterable[Op]]) -> StagePasses:
        """Applies `change` to the forward pass and to each block of the backward pass."""
        forward, *blocks = (tuple(change(ops)) for ops in (self.forward, *self.backward))
        return StagePasses(self.stage, forward, tuple(filter(None, blocks)))


@dataclass(frozen=True, eq=False)
class Term:
    """Holds what one stage adds to a result. A tied weight's gradient has several terms."""

    result: Result
    value: Var


@dataclass(frozen=True, eq=False)
class Passes:
    """Holds one micro-batch's work, by stage. A gradient with no term is zero."""

    stages: tuple[StagePasses, ...]
    terms: tuple[Term, ...]

    @property
    def ops(self) -> tuple[Op, ...]:
        """Returns all the ops, in the order in which one micro-batch runs them."""
        forward = (op for stage in self.stages for op in stage.forward)
        backward = (op for stage in reversed(self.stages) for ops in stage.backward for op in ops)
        return (*forward, *backward)

    def map_blocks(self, change: Callable[[Sequence[Op]], Iterable[Op]]) -> Passes:
        return replace(self, stages=tuple(stage.map_blocks(change) for stage in self.stages))

    def without_dead_ops(self) -> Passes:
        live = set(needed(self.ops, [term.value for term in self.terms]))
        return self.map_blocks(lambda ops: (op for op in ops if op in live))


def differentiate(loop: Loop, options: Options, vjp: Differentiator) -> Passes:
    with loop.context():
        passes = _differentiate(loop, options, vjp)
    return _with_plain_arrays(passes)


def _differentiate(loop: Loop, options: Options, vjp: Differentiator) -> Passes:
    chain: list[tuple[Any, list[Op]]] = [
        (stage, list(ops)) for stage, ops in itertools.groupby(loop.ops, lambda op: op.stage)
    ]
    values = [result for result in loop.results if not result.is_gradient]
    if loop.objective is None:
        forward = tuple(StagePasses(stage, tuple(ops)) for stage, ops in chain)
        return Passes(forward, tuple(Term(result, result.value) for result in values))

    sweep = _Sweep(loop, vjp)
    swept = [
        sweep.stage(stage, ops, recompute_for(options, stage.id), position == len(chain) - 1)
        for position, (stage, ops) in reversed(list(enumerate(chain)))
    ][::-1]
    terms = [Term(result, result.value) for result in values] + sweep.terms
    everything = [op for passes, _ in swept for op in passes.forward]
    drawn = (var for op in everything if op.effects for var in op.outputs)
    varying = dependents(everything, [*loop.sliced, *loop.carries, *drawn])
    stages = []
    for passes, not_kept in swept:
        ops = with_weights_apart(passes.forward, varying)
        blocks = recompute_instead(ops, passes.backward, varying, not_kept)
        stages.append(StagePasses(passes.stage, tuple(ops), tuple(map(tuple, blocks))))
    return Passes(tuple(stages), tuple(terms)).without_dead_ops()


class _Sweep:
    """Walks the stages from last to first, carrying the cotangents."""

    def __init__(self, loop: Loop, vjp: Differentiator) -> None:
        self.terms: list[Term] = []
        self._vjp = vjp
        self._gradients = {result.value: result for result in loop.results if result.is_gradient}
        self._active = _depending_on(loop.ops, _moving(loop))
        self._behind_rules = _behind_rules(loop, self._active)
        self._batched = dependents(loop.ops, loop.sliced)
        self._read_later = set(variables(loop.roots))
        self._cotangents: dict[Var, list[Atom]] = defaultdict(list)
        aval = loop.objective.aval  # type: ignore[union-attr]
        self._cotangents[loop.objective].append(Literal(np.ones((), aval.dtype), aval))

    def stage(
        self, stage: Stage, ops: Sequence[Op], mode: Recompute, is_last: bool
    ) -> tuple[StagePasses, set[Var]]:
        """Returns the stage's passes, and the values between its segments that are not stashed."""
        # A print has no derivative, so it need not cut the stage into segments.
        prints = [
            op for op in ops if not op.outputs and not any(map(compat.is_ordered, op.effects))
        ]
        self._read_later.update(free_variables(prints))
        forward, blocks, not_kept = list(prints), [], set()
        sums: dict[Var, Atom] = {}  # this stage's partial sum of each cotangent
        others = [op for op in ops if op not in prints]
        for segment in reversed(cut_segments(others, mode, is_last, self._batched)):
            segment_forward, block = self._segment(segment, sums)
            forward[:0] = segment_forward
            blocks.append(block)
            if mode == "stage" and segment.policy is not None and segment.ops[0].checkpoint is None:
                not_kept.update(free_variables(segment.ops))

        made = {var for block in blocks for op in block for var in op.outputs}
        for var, value in sums.items():
            if isinstance(value, Literal) or value not in made:  # it passes straight through
                blocks[-1].append(identity_op(value, **_like(ops[0])))
                value = blocks[-1][-1].outputs[0]
            if var in self._gradients:
                self._add_term(self._gradients[var], value, blocks[-1], ops[0])
            else:
                self._cotangents[var].append(value)
        return StagePasses(stage, tuple(forward), tuple(map(tuple, blocks))), not_kept

    def _add_term(self, result: Result, value: Var, block: list[Op], like: Op) -> None:
        """Adds a term. A maximum needs whole gradients, so a tied weight's are summed first."""
        if result.collect == "max":
            later = [term for term in self.terms if term.result is result]
            self.terms = [term for term in self.terms if term not in later]
            value = _add([value, *(term.value for term in later)], block, like)
        self.terms.append(Term(result, value))

    def _segment(self, segment: Segment, sums: dict[Var, Atom]) -> tuple[list[Op], list[Op]]:
        outputs = [var for op in segment.ops for var in op.outputs if var in self._read_later]
        self._read_later.update(free_variables(segment.ops))
        backward: list[Op] = []
        seeds = {}
        for var in outputs:
            addends = self._cotangents.pop(var, []) + ([sums.pop(var)] if var in sums else [])
            if addends and var in self._active:
                seeds[var] = _add(addends, backward, segment.ops[-1])
        # Even with no cotangent, JAX runs a custom rule's forward pass in place of its function.
        moving = (op for op in segment.ops if not self._active.isdisjoint(variables(op.inputs)))
        has_rule = any(has_custom_rule(op.operation.eqn) for op in moving)
        if not seeds and not has_rule:
            return list(segment.ops), []

        zeros = self._behind_rules.intersection(outputs).difference(seeds) if has_rule else ()
        derivative = self._vjp(segment, outputs, self._active, seeds, zeros)
        forward, renamed = _define(outputs, derivative.outputs, derivative.forward, segment.ops[-1])
        backward += [rewire(op, renamed) for op in just_in_time(derivative.backward)]
        for var, gradient in derivative.gradients.items():
            addends = [*([sums[var]] if var in sums else []), *substitute([gradient], renamed)]
            sums[var] = _add(addends, backward, segment.ops[0])
        return forward, backward


def _moving(loop: Loop) -> set[Var]:
    """Returns what to differentiate. A custom rule runs even for a gradient that is not used."""
    used = {result.value for result in loop.results if result.is_gradient}
    has_rule = any(has_custom_rule(op.operation.eqn) for op in loop.ops)
    return used | loop.parameters if has_rule else used


def _depending_on(ops: Sequence[Op], parameters: set[Var]) -> set[Var]:
    """Returns the values that may have a derivative with respect to `parameters`."""
    active = set(parameters)
    for op in ops:
        if op.primitive.name != "stop_gradient" and not active.isdisjoint(variables(op.inputs)):
            active.update(filter(is_float, op.outputs))
    return active


def _behind_rules(loop: Loop, active: set[Var]) -> set[Var]:
    """Returns the values that reach the objective through a `custom_vjp`.

    JAX runs the custom rules that produce them even if that `custom_vjp` returns no cotangent.
    Flax's fp8 layers rely on it to update their state.
    """
    live = set(variables([loop.objective]))
    behind: set[Var] = set()
    for op in reversed(loop.ops):
        if not live.isdisjoint(active.intersection(op.outputs)):
            read = active.intersection(variables(op.inputs))
            live |= read
            if not behind.isdisjoint(op.outputs) or has_backward_rule(op.operation.eqn):
                behind |= read
    return behind


def _like(op: Op, phase: str = "backward") -> dict[str, Any]:
    return {"origin": op.origin, "stage": op.stage, "phase": phase}


def _add(addends: Sequence[Atom], ops: list[Op], like: Op) -> Atom:
    """Returns the sum of `addends`, and appends the ops that add them to `ops`."""
    total = addends[0]
    for addend in addends[1:]:
        add = ad.add_jaxvals if is_extended(addend) else jax.lax.add  # it has its own way to add
        with like.operation.eqn.ctx.manager:
            adding, (total,) = emit(add, (total, addend), **_like(like))
        ops += adding
    return total


def _define(
    outputs: Sequence[Var], values: Sequence[Atom], ops: Sequence[Op], like: Op
) -> tuple[list[Op], dict[Var, Atom]]:
    """Returns `ops` with their results `values` renamed to `outputs`, and that renaming."""
    forward = defining(outputs, values, ops, **_like(like, "forward"))
    before, after = ([var for op in each for var in op.outputs] for each in (ops, forward))
    return forward, {old: new for old, new in zip(before, after, strict=False) if old is not new}


def _with_plain_arrays(passes: Passes) -> Passes:
    plain: dict[Var, Var] = {}
    new = {op: with_plain_arrays(op, plain) for op in passes.ops}
    return passes.map_blocks(lambda ops: (new[op] for op in ops)) if plain else passes
