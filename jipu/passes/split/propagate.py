"""Decides which arrays are cut over IPUs, and along which axis each op works on their pieces.

Two sweeps alternate until nothing changes, as in sharding propagation. Going backward, the ranges
that marked ops read pass through the axis rules to the arrays that they come from, and cut those.
Going forward, an op that reads a cut array is split too, which asks the same cuts of its other
operands. That is how optimizer state comes to be cut like its weight. No decision is taken back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from jipu.ir.axes import Factors, Rule, granularity
from jipu.ir.cost import has_contraction
from jipu.ir.ops import Atom, Op, Region, Stage, latest_stage, variables
from jipu.ir.primitives import VIEWS
from jipu.ir.ranges import Move, Write
from jipu.ir.stacks import Cuts, Piece, can_split, even_cuts
from jipu.passes.split.backward import Demands
from jipu.passes.split.demands import demands_for, longest_first, sources, targets, tiled
from jipu.passes.split.survey import Edge, Scope, Survey, is_selection


class Split(NamedTuple):
    """Says that an op runs once for each piece.

    The split axis is divided into `parts` equal units, and the pieces' bounds count those units.
    """

    rule: Rule
    factors: frozenset[int]
    parts: int
    pieces: tuple[Piece, ...]

    def cuts(self, atom: Atom, named: Factors) -> Cuts | None:
        """Returns the cuts of the operand or result whose axes have the factors `named`."""
        axis = next((axis for axis, factor in enumerate(named) if factor in self.factors), None)
        if axis is None:
            return None
        size = atom.aval.shape[axis] // self.parts
        return Cuts(axis, tuple(Piece(a * size, b * size, stage) for a, b, stage in self.pieces))


class Propagation:
    """Holds the decisions for one region: `cuts` for its variables, and `plans` for its ops.

    An op whose plan is `Cuts` makes its result in those shards, with XLA partitioning it.
    """

    def __init__(
        self, region: Region, constants: Mapping[Var, Any], successors: Sequence[tuple[Var, Var]]
    ) -> None:
        """Runs the propagation. `successors` pairs each argument with its next value."""
        self.survey = Survey(region, constants)
        self.demands = Demands(self.survey)
        self.cuts: dict[Var, Cuts] = {}
        self.plans: dict[Op, Split | Write | Cuts | list[Move]] = {}
        self._latest: dict[Var, Stage] = {}  # the last stage among what each is made from
        # What the step does with an argument counts first, and then how its next value is cut.
        for pairs in (), (*successors, *(pair[::-1] for pair in successors)):
            decided = -1
            while decided < (decided := len(self.cuts) + len(self.plans)) and (
                decided or not pairs
            ):
                for one, other in (pair for pair in pairs if pair[0] in self.cuts):
                    self.demands.add_cuts(other, self._sharded(one, self.cuts[one]))
                self.demands.sweep()
                self._sweep(region.inputs)

    def _sharded(self, var: Var, cuts: Cuts) -> Cuts:
        return cuts.sharded(var.aval, self.survey.stages)

    def _cuts_of(self, atom: Atom) -> Cuts | None:
        return self.cuts.get(atom) if isinstance(atom, Var) else None

    def _sweep(self, arguments: Sequence[Var]) -> None:
        for var in arguments:
            if var not in self.cuts and is_plain(var) and (cuts := self.demands.cuts(var)):
                self.cuts[var] = self._sharded(var, cuts)
        for step in self.survey.steps:
            if isinstance(step, Edge):
                self._across(step)
            elif step[0] not in self.plans:
                self._decide(*step)

    def _across(self, edge: Edge) -> None:
        source, target, shift = edge.source, edge.target, edge.added_axes
        stages = self.demands.readers if edge.kind == "gradient" else self._latest
        if edge.kind in ("out", "gradient") and isinstance(source, Var) and source in stages:
            self._latest[target] = stages[source]
        if target in self.cuts:
            return
        cuts = self._cuts_of(source)
        cuts = cuts.moved(shift) if cuts and cuts.axis + shift >= 0 else None
        if edge.kind in ("in", "sliced"):
            if cuts and edge.loop and not {op.stage for op in edge.loop.ops} >= {*cuts.holders}:
                cuts = None  # a loop that is marked for other stages gets the array whole
            if edge.kind == "in" or self.demands.is_of_layers(target):
                cuts = self.demands.cuts(target) or cuts
        if cuts and len(cuts.holders) > 1:
            self.cuts[target] = cuts
            self.demands.add_cuts(target, cuts)

    def _decide(self, op: Op, scope: Scope) -> None:
        """Plans `op`, if an operand is cut or its results are wanted in pieces."""
        read = variables(op.inputs)
        if latest := op.stage or latest_stage(read, self._latest):
            self._latest.update(dict.fromkeys(op.outputs, latest))
        cut = max((v for v in read if v in self.cuts), key=lambda v: v.aval.size, default=None)
        wanted = next((var for var in op.outputs if self.demands.cuts(var)), None)
        if moves := self._moves(op, cut, wanted):
            self._plan_moves(op, moves)
        elif write := self._write(op):
            self.plans[op], self.cuts[op.outputs[0]] = write, self.cuts[op.inputs[0]]
        elif wanted and not cut and op.primitive.name == "random_bits" and not scope.loop:
            self._plan_bits(op, wanted)
        elif self._may_split(op, scope, cut, wanted) and (
            split := next(filter(None, self._splits(op, scope, cut, wanted)), None)
        ):
            self._plan_split(op, split)

    def _may_split(self, op: Op, scope: Scope, cut: Var | None, wanted: Var | None) -> bool:
        """Returns whether `op` may be split.

        Arithmetic on activations may be split only if it is unmarked and has a cut operand.
        """
        if not self.survey.is_pinned(op):
            return bool(cut or wanted)
        is_marked = op.stage is not None and not op.transposed
        return bool(cut) and not is_marked and not (scope.loop and has_contraction(op))

    def _plan_bits(self, op: Op, bits: Var) -> None:
        """Plans sharded random bits.

        Each depends only on its position, so each IPU makes its own.
        """
        cuts = self.demands.cuts(bits)
        if cuts and not op.inputs[0].aval.ndim and (shards := self._sharded(bits, cuts)).pieces[1:]:
            self.plans[op] = self.cuts[bits] = shards
        elif cuts and (split := self._following(op, Scope(), bits, cuts)):
            self._plan_split(op, split)

    def _plan_split(self, op: Op, split: Split) -> None:
        self.plans[op] = split
        for atom, named in zip(op.inputs, split.rule.operands, strict=True):
            if self._cuts_of(atom) is None:
                self.demands.add_cuts(atom, split.cuts(atom, named))
        for var, named in zip(op.outputs, split.rule.results, strict=True):
            if cuts := split.cuts(var, named):
                self.cuts[var] = cuts

    def _splits(
        self, op: Op, scope: Scope, cut: Var | None, wanted: Var | None
    ) -> Iterator[Split | None]:
        """Yields the ways to split `op`, the best first. `cut` is its largest cut operand."""
        asked = wanted and self._following(op, scope, wanted, self.demands.cuts(wanted))
        is_view = op.primitive.name in VIEWS
        yield asked if cut is None or (is_view and scope.is_top) else None
        if cut is None:
            return
        cuts = self.cuts[cut]
        following = self._following(op, scope, cut, cuts)
        if scope.is_top and following != asked and not is_view:
            # An update is done in the shards that hold the optimizer's state between steps.
            yield self._following(op, scope, cut, self._sharded(cut, cuts))
        yield following
        if (
            not scope.loop
            and not op.stage
            and any(2 * v.aval.size >= cut.aval.size for v in op.outputs)
        ):
            # The op mixes the entries of that axis, so it is split over the IPUs along another.
            for axis, size in sorted(enumerate(cut.aval.shape), key=lambda pair: -pair[1]):
                if size > 1:
                    yield self._following(op, scope, cut, even_cuts(axis, size, cuts.holders))

    def _following(self, op: Op, scope: Scope, var: Var, cuts: Cuts | None) -> Split | None:
        """Returns the split of `op` that gives its operand or result `var` these `cuts`, if any."""
        rule, atoms = self.survey.rule(op, scope), (*op.inputs, *op.outputs)
        arrays = list(zip(atoms, (*rule.operands, *rule.results), strict=True))
        named = next(own for atom, own in arrays if atom is var)
        if cuts is None or (factor := named[cuts.axis]) is None:
            return None
        if rule.is_reduced(factor):
            # Only a sum keeps its derivative when split. Each part gives a full-size partial
            # result.
            is_exact = rule.combiner == "add" or (rule.combiner and not scope.is_differentiated)
            if not is_exact or op.outputs[0].aval.size * len(cuts.holders) > var.aval.size:
                return None
        factors = self._cut_alike(arrays, factor, cuts) if op.outputs[1:] else frozenset([factor])
        count, length = granularity(op.operation.eqn, rule, factors), cuts.pieces[-1].stop
        scaled = (Piece(a * count // length, b * count // length, s) for a, b, s in cuts.pieces)
        split = Split(rule, factors, count, tuple(p for p in scaled if p.start < p.stop))
        can = all(can_split(x.aval, c.axis) for x, own in arrays if (c := split.cuts(x, own)))
        return split if can and len(split.pieces) >= min(2, len(cuts.pieces)) else None

    def _cut_alike(
        self, arrays: Sequence[tuple[Atom, Factors]], factor: int, cuts: Cuts
    ) -> frozenset[int]:
        """Returns `factor` and the others that are cut like it, in an op over several stacks."""

        def shares(cuts: Cuts) -> list[tuple[Fraction, int]]:
            return [(Fraction(p.stop, cuts.pieces[-1].stop), p.stage.ipu) for p in cuts.pieces]

        found = {factor}
        for atom, named in arrays:
            own = self._cuts_of(atom)
            other = named[own.axis] if own and shares(own) == shares(cuts) else None
            if other is not None and all(found.isdisjoint(x) for _, x in arrays if other in x):
                found.add(other)
        return frozenset(found)

    def _write(self, op: Op) -> Write | None:
        writes = self.survey.writes(op)
        cuts = self._cuts_of(op.inputs[0]) if writes else None
        return next((write for write in writes if cuts and write.axis == cuts.axis), None)

    def _moves(self, op: Op, cut: Var | None, wanted: Var | None) -> list[Move]:
        """Returns how `op` moves entries along the axis that is cut or is to be, if it does."""
        every = self.survey.moves(op)
        if cut is not None:
            return [
                move
                for move in every
                if move.axis == self.cuts[cut].axis
                and any(run.has_axis and op.inputs[run.operand] is cut for run in move.runs)
            ]
        if is_selection(op) and op.inputs[0] in self.survey.activations:
            # An activation stays whole, but each stage's slice of it is taken before it is sent.
            along = self.demands.cuts(op.inputs[0])
            return [move for move in every if along and move.axis == along.axis]
        along = wanted and self.demands.cuts(wanted)
        moves = [m for m in every if _is_stacking(op, m) or (along and along.axis == m.result_axis)]
        return moves if any(self._moved(op, move) for move in moves) else []

    def _plan_moves(self, op: Op, moves: list[Move]) -> None:
        self.plans[op] = moves
        for move in moves:
            result, cuts = op.outputs[move.result], self._moved(op, move)
            if cuts is None:
                self._latest.update((result, piece.stage) for piece in self._held(op, move)[:1])
                continue
            self.cuts[result] = cuts
            for run, span in move.spans():
                parts = ((sources(run.entries, span, a, b), stage) for a, b, stage in cuts.pieces)
                asked = (d for x, stage in parts if x for d in demands_for(move.axis, stage, x))
                self.demands.add(op.inputs[run.operand], asked if run.has_axis else ())

    def _moved(self, op: Op, move: Move) -> Cuts | None:
        """Returns the cuts of a moved result.

        Entries stay where they are, or else go where wanted.
        """
        result = op.outputs[move.result]
        if move.result_axis is None or (
            op.stage and result in self.survey.scanned and is_selection(op)
        ):
            return None  # a stage's scan gets its own layers, wherever they come from
        asked = (each for each in self.demands.on(result) if each.axis == move.result_axis)
        claims = *self._held(op, move), *longest_first(result.aval, asked)
        return tiled(result.aval, move.result_axis, claims)

    def _held(self, op: Op, move: Move) -> list[Piece]:
        """Returns the stages that now hold the entries of a result, as far as that is known."""
        pieces = []
        for run, span in move.spans():
            atom = op.inputs[run.operand]
            if run.has_axis and (cuts := self._cuts_of(atom)) and cuts.axis == move.axis:
                parts = ((targets(run.entries, span, a, b), stage) for a, b, stage in cuts.pieces)
                pieces += [Piece(part.start, part.stop, stage) for part, stage in parts if part]
            elif move.runs[1:] and span and isinstance(atom, Var) and atom in self._latest:
                pieces.append(Piece(span.start, span.stop, self._latest[atom]))
        return pieces


def _is_stacking(op: Op, move: Move) -> bool:
    """Returns whether `op` may stack layers. A skip connection concatenates on a later axis."""
    is_join = op.primitive.name in ("concatenate", "stack") and op.outputs[0].aval.ndim > 1
    return is_join and (move.axis == 0 or move.length == len(move.runs))


def is_plain(var: Var) -> bool:
    """Returns whether `var` is an ordinary array, whose shards can be taken as views."""
    return not jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.extended)
