"""Rewrites a step so that each op works on the pieces that `Propagation` chose.

This comes before differentiation, or each slice's gradient would be padded to the whole array.

    w = stack * 2                         w0 = stack0 * 2           on stage 0
    h = scan(w[:4])     on stage 0   ->   w1 = stack1 * 2           on stage 1
    h = scan(w[4:])     on stage 1        h = scan(w0); h = scan(w1)

An op that needs a cut axis whole gets the pieces concatenated, which is always right.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jipu.ir.convert import emit, identity_op, with_type
from jipu.ir.cost import size_bytes
from jipu.ir.nested import resized
from jipu.ir.ops import (
    Atom,
    Loop,
    Node,
    Op,
    Operation,
    Region,
    Result,
    Stage,
    is_pipeline,
    like,
    rewire,
    variables,
)
from jipu.ir.ranges import Move, Write, finish, shifted
from jipu.ir.stacks import Cuts, is_stacking, stack_p, unstack_p, with_length
from jipu.passes.split.demands import sources
from jipu.passes.split.expand import propagated
from jipu.passes.split.order import in_stage_order
from jipu.passes.split.pieces import Held, Pieces
from jipu.passes.split.propagate import Propagation, Split, is_plain
from jipu.passes.split.survey import is_selection

_WORTH_A_NOTE = 1 << 20


def split_arrays(
    region: Region, constants: Mapping[Var, Any], successors: Sequence[tuple[Var, Var]] = ()
) -> tuple[Region, list[str]]:
    """Returns `region` with its cut arrays in pieces, and notes on what that costs.

    `successors` pairs an argument with the result that is its next value, and is cut like it.
    """
    region, decided = propagated(region, constants, successors)
    if not decided.plans and not decided.cuts:
        return region, []
    top = _Block(decided, {})
    for var in region.inputs:
        if cuts := decided.cuts.get(var):
            top.unstack(var, cuts)
    top.write(region.ops)
    alike = {new: decided.cuts[old] for old, new in successors if old in decided.cuts}
    outputs = top.results(region, alike)
    if top.exchanges:
        top.notes["exchanges"] = (
            "Some stacked layers are kept on one stage and needed on another, as when they are not "
            "cut into equal, consecutive parts. Those are exchanged once a step, and a stage holds "
            "a copy of its own."
        )
    return Region(region.inputs, tuple(top.nodes), outputs), list(top.notes.values())


def loop_in_pieces(loop: Loop) -> Loop:
    """Returns `loop` with a binder for each piece of its stacks, for the planner's estimates.

    Each is bound to its whole stack, so the loop cannot be run.
    """
    top = _Block(Propagation(Region((), (loop,), ()), {}, ()), {})
    top.write([loop])
    *slices, cut = top.nodes
    assert isinstance(cut, Loop)
    return rewire(cut, {op.outputs[0]: op.inputs[0] for op in slices})


class _Block(Pieces):
    """Rewrites the step's own code, or the body of one loop."""

    def __init__(self, decided: Propagation, notes: dict[str, str], loop: Loop | None = None):
        super().__init__()
        self.notes = notes  # by their cause, which the ops for each leaf share
        self.partials: set[Op] = set()
        self._decided = decided
        self._loop = loop
        self._resized = functools.cache(self._resize)

    def write(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if not isinstance(node, Op):
                self.like = {"origin": node.origin}
                self.nodes.append(self._cut(node))
                continue
            self.like = like(node)
            del self.like["stage"]
            match self._decided.plans.get(node):
                case Split() as split:
                    self._split(node, split)
                case Write() as write:
                    self._write(node, write)
                case Cuts() as cuts:
                    self._unsplit(replace(node, stage=cuts.group))
                    self.unstack(node.outputs[0], cuts)
                case [*moves]:
                    for move in moves:
                        self._move(node, move)
                case _:
                    self._note(node)
                    self._unsplit(node)

    def unstack(self, var: Var, cuts: Cuts) -> None:
        """Takes the shards of an array that is kept in these equal `cuts`."""
        shards: Sequence[Atom] = [var]
        if cuts.pieces[1:]:
            static = cuts.axis, len(cuts.pieces)
            ops, shards = emit(_unstack, [var], static, stage=cuts.group, **self.like)
            self.nodes += ops
        elif size_bytes(var.aval) >= _WORTH_A_NOTE:
            self.notes["whole"] = (
                f"One stage keeps all of a stack of shape {var.aval.shape}, since none of its axes "
                "divides by a number of stages. Cut the layers into equal parts."
            )
        self.held[var] = Held(cuts, shards, self._decided.demands.readers.get(var))

    def results(self, region: Region, alike: Mapping[Var, Cuts]) -> tuple[Atom, ...]:
        """Returns the step's results. One that is in pieces becomes a sharded array."""
        cuts: dict[Var, Cuts] = {}
        for var in filter(is_plain, set(variables(region.outputs)).difference(region.inputs)):
            if var in alike or var in self.held:
                own = alike.get(var) or self.held[var].cuts.sharded(
                    var.aval, self._decided.survey.stages
                )
                cuts[var] = own
        results = {
            var: [var] if var in region.inputs else self._result(var, cuts.get(var))
            for var in dict.fromkeys(variables(region.outputs))
        }
        # No two results may share memory, nor a result and an argument's shard.
        own_memory = {
            var
            for node in self.nodes
            if not (isinstance(node, Op) and is_stacking(node))
            for var in node.outputs
        }
        for var, values in results.items():
            stages = [piece.stage for piece in cuts[var].pieces] if var in cuts else [None]
            for at, (value, stage) in enumerate(zip(values, stages, strict=True)):
                if value is not var and not (isinstance(value, Var) and value in own_memory):
                    self.nodes.append(copy := identity_op(value, stage=stage, **self.like))
                    (values[at],) = copy.outputs
                own_memory.difference_update(variables([value]))
            if values[1:]:
                values[:] = [self.add(_stack, (cuts[var].axis,), values, cuts[var].group)]
        return tuple(results[x][0] if isinstance(x, Var) else x for x in region.outputs)

    def _result(self, var: Var, cuts: Cuts | None) -> list[Atom]:
        return self.in_pieces(var, cuts) if cuts else [self.whole(var)]

    def _unsplit(self, op: Op) -> None:
        inputs = tuple(map(self.whole, op.inputs))
        is_same = all(new is old for new, old in zip(inputs, op.inputs, strict=True))
        self.nodes.append(op if is_same else replace(op, inputs=inputs))

    def _note(self, op: Op) -> None:
        """Notes an op that needs a whole stack of weights or gradients, or that makes one."""
        decided = self._decided
        read = [var for var in variables(op.inputs) if var.aval.ndim > 1]
        is_mixed = any(
            var in self.held and var not in decided.survey.activations for var in read
        ) or any(
            var not in decided.survey.activations
            and var.aval.ndim > 1
            and decided.demands.cuts(var)
            for var in op.outputs
            if any(var.aval.size <= operand.aval.size for operand in read)
        )
        if is_mixed:
            self.notes[op.origin.source] = (
                f"{op.primitive.name} at {op.origin.source} needs all the layers of a stack at "
                "once, so they are copied to each stage that runs it."
            )

    def _hold(self, op: Op, result: Var, cuts: Cuts, values: Sequence[Atom]) -> None:
        decided = self._decided
        reader = None if self._loop else decided.demands.readers.get(result)
        self.held[result] = Held(
            cuts, values, op.stage if result in decided.survey.activations else reader
        )

    def _resize(self, operation: Operation, factors: frozenset[int], share: Fraction) -> Operation:
        is_differentiated = self._loop is not None and self._loop.objective is not None
        return Operation(resized(operation.eqn, factors, share, is_differentiated))

    def _split(self, op: Op, split: Split) -> None:
        """Applies `op` to each piece."""
        operands = [
            self.in_pieces(atom, cuts)
            if (cuts := split.cuts(atom, named))
            else [self.whole(atom)] * len(split.pieces)
            for atom, named in zip(op.inputs, split.rule.operands, strict=True)
        ]
        parts = []
        for (start, stop, stage), *inputs in zip(split.pieces, *operands, strict=True):
            part = self._resized(op.operation, split.factors, Fraction(stop - start, split.parts))
            outputs = tuple(Var(var.aval) for var in part.eqn.outvars)
            parts.append(
                replace(op, operation=part, inputs=(*inputs,), outputs=outputs, stage=stage)
            )
        self.nodes += parts
        self.placed.update(parts)
        for at, (result, named) in enumerate(zip(op.outputs, split.rule.results, strict=True)):
            values = [part.outputs[at] for part in parts]
            if cuts := split.cuts(result, named):
                self._hold(op, result, cuts, values)
            elif any(map(split.rule.is_reduced, split.factors)):
                static = split.rule.combiner, result.aval
                self.names[result] = self.add(_combine, static, values, op.stage)
                self.partials.update(parts)
            else:
                self.names[result] = values[0]

    def _write(self, op: Op, write: Write) -> None:
        """Updates the pieces that the window overlaps, and leaves the others unchanged."""
        cuts, window = self._decided.cuts[op.outputs[0]], write.window
        values = self.in_pieces(op.inputs[0], cuts)
        for at, (start, stop, stage) in enumerate(cuts.pieces):
            low, high = (
                max(start, window.start) - window.start,
                min(stop, window.stop) - window.start,
            )
            if low >= high:
                continue
            args = [
                self.take(atom, write.update_axis, low, high, stage)
                if position == write.update and write.update_axis is not None
                else self.whole(atom)
                for position, atom in list(enumerate(op.inputs))[1:]
            ]
            static = op.operation, write.axis, start - low
            own = op.stage if op.stage and op.stage.ipu == stage.ipu else stage
            values[at] = self.add(shifted, static, [values[at], *args], own)
        self._hold(op, op.outputs[0], cuts, values)

    def _move(self, op: Op, move: Move) -> None:
        """Makes each piece of a result from the entries that it holds."""
        result = op.outputs[move.result]
        cuts, reader = self._decided.cuts.get(result), self._decided.demands.readers.get(result)
        own = reader or op.stage if is_selection(op) else op.stage
        joins = op.primitive.name in ("concatenate", "stack")
        others = [] if joins else list(map(self.whole, op.inputs[1:]))
        values = []
        for start, stop, stage in cuts.pieces if cuts else [(0, move.length, own)]:
            parts = list(self._entries(op, move, start, stop, stage))
            entries = self.joined(parts, move.axis, result, stage)
            static = op.operation, move, result.aval
            values.append(self.add(_finish, static, [entries, *others], stage))
        if cuts:
            self._hold(op, result, cuts, values)
        else:
            (self.names[result],) = values

    def _entries(
        self, op: Op, move: Move, start: int, stop: int, stage: Stage | None
    ) -> Iterator[Atom]:
        """Yields the operands' parts that make the result's entries from `start` to `stop`."""
        for run, span in move.spans():
            atom, entries = op.inputs[run.operand], sources(run.entries, span, start, stop)
            if entries and run.has_axis:
                yield from self.entries(atom, move.axis, entries, stage)
            elif entries:
                aval = (op.outputs if op.primitive.name == "stack" else op.inputs)[0].aval
                static = move.axis, with_length(aval, move.axis, len(entries)).shape
                yield self.add(_repeat, static, [self.whole(atom)], stage)

    def _bound(self, inner: _Block, binder: Var, operand: Atom) -> Iterator[tuple[Var, Atom]]:
        """Yields the binders that stand for `binder` in a loop's body, each with its operand."""
        if (cuts := self._decided.cuts.get(binder)) is None:
            yield binder, self.whole(operand)
            return
        operands = self.in_pieces(operand, cuts.moved(operand.aval.ndim - binder.aval.ndim))
        yield from zip(inner.receive(binder, cuts), operands, strict=True)

    def _cut(self, loop: Loop) -> Loop:
        inner = _Block(self._decided, self.notes, loop if is_pipeline(loop) else None)
        parts = {var: dict(self._bound(inner, var, x)) for var, x in loop.operands.items()}
        with loop.context():
            inner.write(loop.ops)
        results = [new for result in loop.results for new in self._collected(inner, result, parts)]
        # While a carry is rearranged, another micro-batch could write to it.
        is_rearranged = not inner.rearranged.isdisjoint([*loop.carries, *variables(loop.roots)])
        loop = loop.bound_to(
            {binder: operand for own in parts.values() for binder, operand in own.items()},
            sliced=frozenset(var for binder in loop.sliced for var in parts.get(binder, ())),
            parameters=frozenset(var for p in loop.parameters for var in parts.get(p, ())),
            objective=None if loop.objective is None else inner.whole(loop.objective),
            results=tuple(results),
            ops=tuple(inner.nodes),
            in_flight=min(loop.in_flight, 1) if is_rearranged else loop.in_flight,
        )
        return in_stage_order(loop, inner.placed, inner.partials) if is_pipeline(loop) else loop

    def _collected(
        self, inner: _Block, result: Result, parts: Mapping[Var, Mapping[Var, Atom]]
    ) -> list[Result]:
        """Returns a result of the loop for each piece of `result`."""
        if (cuts := self._decided.cuts.get(result.output)) is None:
            return [
                result if result.is_gradient else replace(result, value=inner.whole(result.value))
            ]
        values = inner.in_pieces(result.value, cuts.moved(-(result.collect == "stack")))
        states = [None] * len(values) if result.replaces is None else parts[result.replaces]
        each = zip(values, self.receive(result.output, cuts), states, strict=True)
        return [replace(result, value=v, output=output, replaces=s) for v, output, s in each]


def _unstack(axis: int, count: int, whole: Any) -> Any:
    return unstack_p.bind(whole, axis=axis, count=count)


def _stack(axis: int, *shards: Any) -> Any:
    return stack_p.bind(*shards, axis=axis)


def _combine(combiner: str, like: jax.core.ShapedArray, *partials: Any) -> Any:
    return with_type(functools.reduce(getattr(jax.lax, combiner), partials), like)


def _finish(operation: Operation, move: Move, like: jax.core.ShapedArray, *args: Any) -> Any:
    return with_type(finish(operation, move, *args), like)


def _repeat(axis: int, shape: tuple[int, ...], entry: Any) -> Any:
    kept = [other for other in range(len(shape)) if other != axis] if jnp.ndim(entry) else []
    return jax.lax.broadcast_in_dim(entry, shape, kept)
