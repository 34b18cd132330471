"""Describes an array that is cut into pieces on several IPUs, as a stack of layers is.

To the user such an array is one `jax.Array`, whose shards must be equal. Two ops convert between
that array and its shards. They move no data, and become instructions rather than code.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import Primitive

from jipu.ir.ops import Op, Stage

unstack_p = Primitive("jipu_unstack")
unstack_p.multiple_results = True
stack_p = Primitive("jipu_stack")


def with_length(aval: ShapedArray, axis: int, length: int) -> ShapedArray:
    """Returns `aval` with another size on one axis."""
    return aval.update(shape=(*aval.shape[:axis], length, *aval.shape[axis + 1 :]))


@unstack_p.def_abstract_eval
def _shards(whole: ShapedArray, *, axis: int, count: int) -> list[ShapedArray]:
    return [with_length(whole, axis, whole.shape[axis] // count)] * count


@stack_p.def_abstract_eval
def _whole(*shards: ShapedArray, axis: int) -> ShapedArray:
    return with_length(shards[0], axis, shards[0].shape[axis] * len(shards))


def is_stacking(op: Op) -> bool:
    """Returns whether `op` converts between an array and its shards."""
    return op.primitive in (stack_p, unstack_p)


def can_split(aval: ShapedArray, axis: int) -> bool:
    """Returns whether JAX can slice that axis. It cannot if an Explicit mesh axis splits it."""
    return bool(aval.size) and not any(aval.sharding.spec[axis : axis + 1])


class Piece(NamedTuple):
    """Names the entries from `start` to `stop`, and the stage that holds them."""

    start: int
    stop: int
    stage: Stage


@dataclass(frozen=True)
class Cuts:
    """Says how an array is cut along one axis. The pieces are in order, and cover the axis."""

    axis: int
    pieces: tuple[Piece, ...]

    @property
    def holders(self) -> list[Stage]:
        """Returns the first stage on each IPU that holds a piece."""
        first: dict[int, Stage] = {}
        for piece in self.pieces:
            first.setdefault(piece.stage.ipu, piece.stage)
        return list(first.values())

    @property
    def group(self) -> Stage:
        """Returns the stage that stands for all those IPUs together."""
        return replace(self.pieces[0].stage, group=tuple(stage.ipu for stage in self.holders))

    def moved(self, axes: int) -> Cuts:
        """Returns the same cuts for an array with this many more leading axes."""
        return replace(self, axis=self.axis + axes)

    def by_ipu(self) -> Cuts:
        """Returns the cuts with neighbouring pieces on one IPU merged."""
        runs = (list(run) for _, run in itertools.groupby(self.pieces, lambda p: p.stage.ipu))
        return Cuts(self.axis, tuple(run[0]._replace(stop=run[-1].stop) for run in runs))

    def sharded(self, aval: ShapedArray, stages: Iterable[Stage] = ()) -> Cuts:
        """Returns the equal shards in which such an array is kept between steps.

        The array is sharded along the same axis if the number of IPUs divides it, or else along the
        longest axis that it divides. If there is none, IPUs of `stages` are added until some axis
        divides, and failing that IPUs are dropped.
        """
        holders = self.holders
        others = {s.ipu: s for s in stages if s.ipu not in self.group.group}
        everyone = [*holders, *others.values()]
        axes = sorted(range(aval.ndim), key=lambda axis: (axis != self.axis, -aval.shape[axis]))
        for count in (*range(len(holders), len(everyone) + 1), *range(len(holders) - 1, 1, -1)):
            for axis in axes:
                if aval.shape[axis] % count == 0 and can_split(aval, axis):
                    return even_cuts(axis, aval.shape[axis], everyone[:count])
        return even_cuts(self.axis, aval.shape[self.axis], holders[:1])


def even_cuts(axis: int, length: int, stages: Sequence[Stage]) -> Cuts:
    """Returns cuts that give each of `stages` as nearly the same number of entries as can be."""
    ends = itertools.pairwise(length * i // len(stages) for i in range(len(stages) + 1))
    pieces = (Piece(*pair, stage) for pair, stage in zip(ends, stages, strict=True))
    return Cuts(axis, tuple(piece for piece in pieces if piece.start < piece.stop))
