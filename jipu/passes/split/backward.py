"""Propagates the ranges that stages read backward, through the axis rules, to their sources.

If stage 1 reads `w[4:]` and `w = stack * 2`, then stage 1 also demands `stack[4:]`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from jax.extend.core import Var

from jipu.ir.ops import Atom, Op, Stage
from jipu.ir.ranges import Move, Write
from jipu.ir.stacks import Cuts
from jipu.passes.split.demands import Demand, bounds, demands_for, merged, resolve, sources
from jipu.passes.split.survey import Edge, Scope, Survey, is_selection


class Demands:
    """Holds the demands on each value."""

    def __init__(self, survey: Survey) -> None:
        self.readers: dict[Var, Stage] = {}  # the first stage that reads each, directly or not
        self._survey = survey
        self._on: dict[Var, set[Demand]] = defaultdict(set)

    def on(self, var: Var) -> list[Demand]:
        """Returns the demands on `var`."""
        return merged(self._on[var]) if var in self._on else []

    def cuts(self, var: Var) -> Cuts | None:
        """Returns the cuts that the readers of `var` ask for."""
        return resolve(var.aval, self._on[var]) if var in self._on else None

    def add(self, atom: Atom, demands: Iterable[Demand]) -> None:
        if isinstance(atom, Var) and (new := list(demands)):
            self._on[atom].update(new)

    def add_cuts(self, atom: Atom, cuts: Cuts | None) -> None:
        """Asks for exactly these cuts."""
        if cuts:
            self.add(atom, (Demand(cuts.axis, stage, a, b) for a, b, stage in cuts.pieces))

    def is_of_layers(self, var: Var) -> bool:
        """Returns whether `var` is read as layers are, not sliced like features and labels."""
        return all(each.kind != "slice" for each in self.on(var))

    def sweep(self) -> None:
        """Passes all demands as far back as they go."""
        for step in reversed(self._survey.steps):
            if isinstance(step, Edge):
                self._across(step)
            else:
                self._through(*step)

    def _read(self, atom: Atom, stage: Stage | None) -> None:
        if stage and isinstance(atom, Var):
            self.readers[atom] = min(stage, self.readers.get(atom, stage))

    def _across(self, edge: Edge) -> None:
        if edge.kind == "in":
            self._read(edge.source, self.readers.get(edge.target))
        if edge.kind in ("in", "next") or (
            edge.kind == "sliced" and self.is_of_layers(edge.target)
        ):
            asked = self.on(edge.target)
            self.add(edge.source, (d._replace(axis=d.axis - edge.added_axes) for d in asked))

    def _through(self, op: Op, scope: Scope) -> None:
        later = min((self.readers[v] for v in op.outputs if v in self.readers), default=None)
        stage, moves = op.stage or later, self._survey.moves(op)
        told = {operand for move in moves for operand in self._through_move(op, move, stage)}
        for write in self._survey.writes(op):
            told |= self._through_write(op, write)
        for position, atom in enumerate(op.inputs):
            self._read(atom, None if position in told else stage)
        if any(var in self._on for var in op.outputs) and not self._survey.is_pinned(op):
            self._through_factors(op, scope)

    def _through_write(self, op: Op, write: Write) -> set[int]:
        """Passes demands back through a write.

        Returns the operands whose readers it has recorded.
        """
        asked, told = [d for d in self.on(op.outputs[0]) if d.axis == write.axis], set()
        self.add(op.inputs[0], asked)
        if op.stage and op.inputs[0].aval.ndim > 1:
            self.add(op.inputs[0], [Demand(write.axis, op.stage, *bounds(write.window), "run")])
        for each in () if op.stage else asked:
            if part := sources(range(len(write.window)), write.window, each.start, each.stop):
                self._read(update := op.inputs[write.update], each.stage)
                told.add(write.update)
                if write.update_axis is not None:
                    self.add(update, [Demand(write.update_axis, each.stage, *bounds(part))])
        return told

    def _through_factors(self, op: Op, scope: Scope) -> None:
        rule = self._survey.rule(op, scope)
        for result, named in zip(op.outputs, rule.results, strict=True):
            for each in (each for each in self.on(result) if named[each.axis] is not None):
                length = result.aval.shape[each.axis]
                for atom, own in zip(op.inputs, rule.operands, strict=True):
                    for axis in (i for i, factor in enumerate(own) if factor == named[each.axis]):
                        # A cut that a reshape puts inside an entry moves to its nearer end.
                        size = atom.aval.shape[axis]
                        a, b = ((2 * end * size + length) // (2 * length) for end in each[2:4])
                        self.add(atom, [Demand(axis, each.stage, a, b, each.kind)] * (a < b))

    def _through_move(self, op: Op, move: Move, stage: Stage | None) -> set[int]:
        """Passes demands back through a move.

        Returns the operands whose readers it has recorded.
        """
        result, told = op.outputs[move.result], set()
        asked = [each for each in self.on(result) if each.axis == move.result_axis]
        stage = self.readers.get(result, op.stage) if is_selection(op) else stage
        is_whole = not asked
        if is_whole and stage:
            kind = "layers" if move.length == 1 or result in self._survey.scanned else "slice"
            asked = [Demand(0, stage, 0, move.length, kind)]
        for run, span in move.spans():
            atom = op.inputs[run.operand]
            for each in asked:
                if part := sources(run.entries, span, each.start, each.stop):
                    self._read(atom, each.stage)
                    told.add(run.operand)
                    if run.has_axis and not (is_whole and len(part) == atom.aval.shape[move.axis]):
                        self.add(atom, demands_for(move.axis, each.stage, part, each.kind))
        return told
