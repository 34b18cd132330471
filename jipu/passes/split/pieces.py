"""Emits the ops that read any range of an array, however that array is split into pieces."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from jipu.ir.convert import emit, with_type
from jipu.ir.ops import Atom, Node, Op, Origin, Stage, substitute
from jipu.ir.slicing import sliced
from jipu.ir.stacks import Cuts, with_length
from jipu.passes.split.demands import bounds, targets


class Held(NamedTuple):
    """Holds a value for each piece of an array."""

    cuts: Cuts
    values: Sequence[Atom]
    stage: Stage | None = None  # where the pieces are concatenated, if an op needs it whole


class Pieces:
    """Collects the new nodes of one block of code, and knows where each old value now is."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.held: dict[Var, Held] = {}
        self.names: dict[Var, Atom] = {}  # the old values that are whole under another name
        self.like: dict[str, Any] = {"origin": Origin()}  # the fields of new ops
        self.placed: set[Op] = set()  # the ops whose stage is that of a piece, and not a mark
        self.exchanges = False  # whether part of a stack changes IPU
        self.rearranged: set[Var] = set()  # the arrays that are read other than piece by piece
        self._taken: dict[Hashable, Atom] = {}

    def add(
        self,
        function: Callable[..., Any],
        static: tuple[Hashable, ...],
        args: Sequence[Atom],
        stage: Stage | None,
    ) -> Atom:
        """Appends the ops of `function(*static, *args)`, and returns its result."""
        ops, (value,) = emit(function, args, static, stage=stage, **self.like)
        self.nodes += ops
        self.placed.update(ops if stage else ())
        return value

    def receive(self, var: Var, cuts: Cuts, stage: Stage | None = None) -> list[Var]:
        """Returns a new variable for each piece of `var`, which the caller defines."""
        values = [Var(with_length(var.aval, cuts.axis, b - a)) for a, b, _ in cuts.pieces]
        self.held[var] = Held(cuts, values, stage)
        return values

    def whole(self, atom: Atom) -> Atom:
        """Returns `atom` as one array."""
        if isinstance(atom, Var) and atom in self.held and atom not in self.names:
            cuts, values, stage = self.held[atom]
            self.rearranged.add(atom)
            self.names[atom] = self.joined(values, cuts.axis, atom, stage)
        return substitute([atom], self.names)[0]

    def in_pieces(self, atom: Atom, cuts: Cuts) -> list[Atom]:
        """Returns a value for each of these pieces of `atom`."""
        return [self.take(atom, cuts.axis, *piece) for piece in cuts.pieces]

    def take(self, atom: Atom, axis: int, start: int, stop: int, stage: Stage | None) -> Atom:
        """Returns a range of `atom` on `stage`. Each part is sliced where it is, and then sent."""
        if not isinstance(atom, Var) or atom not in self.held:
            return self._sliced(self.whole(atom), axis, start, stop, None)
        if (key := (atom, axis, start, stop, stage)) not in self._taken:
            cuts, values, _ = self.held[atom]
            parts = []
            for (low, high, holder), value in zip(cuts.pieces, values, strict=True):
                own = (max(start, low) - low, min(stop, high) - low)
                ends = own if axis == cuts.axis else (start, stop)
                if ends[0] < ends[1]:
                    parts.append(self._sliced(value, axis, *ends, holder))
                    self.exchanges |= bool(stage and stage.ipu != holder.ipu and atom.aval.ndim > 1)
            self._taken[key] = self.joined(parts, cuts.axis, atom, stage)
            if all(value is not self._taken[key] for value in values):
                self.rearranged.add(atom)
        return self._taken[key]

    def entries(self, atom: Atom, axis: int, entries: range, stage: Stage | None) -> Iterator[Atom]:
        """Yields parts of `atom` that hold these `entries` in order, whatever their step."""
        if entries.step == 1:
            yield self.take(atom, axis, *bounds(entries), stage)
            return
        held = self.held.get(atom) if isinstance(atom, Var) else None
        pieces = held.cuts.pieces if held and held.cuts.axis == axis else [(*bounds(entries), None)]
        for start, stop, holder in pieces[:: 1 if entries.step > 0 else -1]:
            if own := targets(entries, entries, start, stop):
                part = self.take(atom, axis, *bounds(own), holder)
                self.exchanges |= bool(stage and holder and stage.ipu != holder.ipu)
                yield self.add(_every, (axis, entries.step), [part], holder) if own[1:] else part

    def joined(self, parts: Sequence[Atom], axis: int, like: Atom, stage: Stage | None) -> Atom:
        """Returns the concatenation of `parts`, with the dtype of `like`."""
        if len(parts) == 1 and parts[0].aval.weak_type == like.aval.weak_type:
            return parts[0]
        return self.add(_join, (axis, like.aval), parts, stage)

    def _sliced(self, value: Atom, axis: int, start: int, stop: int, stage: Stage | None) -> Atom:
        if stop - start == value.aval.shape[axis]:
            return value
        return self.add(sliced, (axis, start, stop), [value], stage)


def _join(axis: int, like: jax.core.ShapedArray, *parts: Any) -> Any:
    return with_type(jax.lax.concatenate(parts, axis), like)


def _every(axis: int, step: int, part: Any) -> Any:
    ordered = part if step > 0 else jax.lax.rev(part, [axis])
    return jax.lax.slice_in_dim(ordered, 0, None, abs(step), axis)
