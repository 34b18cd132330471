"""Ops between one array that holds all the layers, and the pieces of it that the stages hold.

Equal, consecutive pieces are simply the array's shards. Any others cannot be, so then the array
rests split on another axis, and the IPUs exchange their parts of it once a step.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive, Var

from jipu.ir.convert import emit, identity_op, struct
from jipu.ir.ops import Atom, Op, Origin, Stage
from jipu.ir.slicing import Slice, slice_ops

# Both move no data, and become instructions rather than code. Their `rests` says, for the shapes
# that a stack takes on, which axis its IPUs split between steps; None if each holds all of it.
unstack_p = Primitive("jipu_unstack")
unstack_p.multiple_results = True
stack_p = Primitive("jipu_stack")


def _resized(aval: ShapedArray, axis: int, size: int) -> ShapedArray:
    return aval.update(shape=(*aval.shape[:axis], size, *aval.shape[axis + 1 :]))


@unstack_p.def_abstract_eval
def _shards(whole: ShapedArray, *, axis: int, count: int, rests: Any) -> list[ShapedArray]:
    return [_resized(whole, axis, whole.shape[axis] // count)] * count


@stack_p.def_abstract_eval
def _whole(*shards: ShapedArray, axis: int, rests: Any) -> ShapedArray:
    return _resized(shards[0], axis, shards[0].shape[axis] * len(shards))


def is_stacking(op: Op) -> bool:
    return op.primitive in (stack_p, unstack_p)


@dataclass(frozen=True)
class Cuts:
    """How a stack's layers are shared out."""

    axis: int
    pieces: tuple[
        tuple[int, int, Stage], ...
    ]  # start, stop and stage, in order; they tile the axis
    others: tuple[int, ...] = ()  # further IPUs that help to hold the stack between steps

    @functools.cached_property
    def group(self) -> Stage:
        ipus = tuple(dict.fromkeys([*(stage.ipu for *_, stage in self.pieces), *self.others]))
        return replace(self.pieces[0][2], group=ipus)

    @functools.cached_property
    def held(self) -> list[list[tuple[int, int, Stage]]]:
        """The pieces of each IPU of the group."""
        return [[p for p in self.pieces if p[2].ipu == ipu] for ipu in self.group.group]

    @functools.cached_property
    def longest(self) -> int:
        return max(sum(stop - start for start, stop, _ in own) for own in self.held)

    @functools.cached_property
    def offsets(self) -> dict[int, int]:
        """Where each piece begins, by its start, once each IPU's are together and padded alike."""
        offsets: dict[int, int] = {}
        for number, own in enumerate(self.held):
            ends = itertools.accumulate((b - a for a, b, _ in own), initial=number * self.longest)
            offsets.update(zip((start for start, *_ in own), ends, strict=False))
        return offsets

    @property
    def is_even(self) -> bool:
        fills = self.longest * len(self.held) == self.pieces[-1][1]
        return fills and all(start == offset for start, offset in self.offsets.items())

    def resting_axis(self, shape: Sequence[int]) -> int | None:
        if self.is_even:
            return self.axis
        axes = sorted(range(len(shape)), key=lambda axis: (axis == self.axis, -shape[axis]))
        return next((axis for axis in axes if shape[axis] % len(self.held) == 0), None)


def deal(stack: Var, cuts: Cuts, pieces: Mapping[int, Var], origin: Origin) -> list[Op]:
    """Outer ops that make each of `pieces`, by its start, on its IPU."""
    ops: list[Op] = []
    dealing, shards = emit(_deal, (stack,), (cuts,), origin=origin, stage=cuts.group)
    ops += dealing
    for number, (shard, own) in enumerate(zip(shards, cuts.held, strict=True)):
        for start, stop, stage in own:
            at, value = cuts.offsets[start] - number * cuts.longest, shard
            if stop - start == cuts.longest:
                outputs = (
                    pieces[start] if var is shard else var for var in ops[len(dealing) - 1].outputs
                )
                ops[len(dealing) - 1] = replace(ops[len(dealing) - 1], outputs=tuple(outputs))
                continue
            slicing, value = slice_ops(
                Slice(shard, cuts.axis, at, at + stop - start), origin=origin, stage=stage
            )
            ops += [*slicing, identity_op(value, pieces[start], origin=origin, stage=stage)]
    return ops


def collect(pieces: Mapping[int, Var], cuts: Cuts, stack: Var, origin: Origin) -> list[Op]:
    """Outer ops that make `stack` of `pieces`, by their starts, and leave it on their IPUs."""
    ops: list[Op] = []
    shards: list[Atom] = []
    aval = _resized(stack.aval, cuts.axis, cuts.longest)
    for ipu, own in zip(cuts.group.group, cuts.held, strict=True):
        stage = own[0][2] if own else replace(cuts.group, ipu=ipu, group=())
        parts = [pieces[start] for start, *_ in own]
        filling, (shard,) = emit(_filled, parts, (aval, cuts.axis), origin=origin, stage=stage)
        ops += filling
        shards.append(shard)
    static = cuts, stack.aval.shape
    *first, last = emit(_collect, shards, static, origin=origin, stage=cuts.group)[0]
    return [*ops, *first, replace(last, outputs=(stack,))]


def _rests(cuts: Cuts, shape: tuple[int, ...]) -> tuple[tuple[tuple[int, ...], int | None], ...]:
    padded = (*shape[: cuts.axis], cuts.longest * len(cuts.held), *shape[cuts.axis + 1 :])
    return tuple((each, cuts.resting_axis(shape)) for each in (shape, padded))


def _deal(cuts: Cuts, stack: Any) -> Any:
    rests = _rests(cuts, stack.shape)
    if not cuts.is_even:
        shard = _resized(jax.typeof(stack), cuts.axis, cuts.longest)
        shards = [
            _filled(
                shard,
                cuts.axis,
                *(jax.lax.slice_in_dim(stack, a, b, axis=cuts.axis) for a, b, _ in own),
            )
            for own in cuts.held
        ]
        stack = jax.lax.concatenate(shards, cuts.axis)
    return unstack_p.bind(stack, axis=cuts.axis, count=len(cuts.held), rests=rests)


def _collect(cuts: Cuts, shape: tuple[int, ...], *shards: Any) -> Any:
    padded = stack_p.bind(*shards, axis=cuts.axis, rests=_rests(cuts, shape))
    if cuts.is_even:
        return padded
    spans = ((cuts.offsets[start], stop - start) for start, stop, _ in cuts.pieces)
    pieces = [jax.lax.slice_in_dim(padded, at, at + size, axis=cuts.axis) for at, size in spans]
    return jax.lax.concatenate(pieces, cuts.axis)


def _filled(shard: ShapedArray, axis: int, *pieces: Any) -> Any:
    """`pieces` end to end, and then zeros up to the size of `shard`."""
    missing = shard.shape[axis] - sum(piece.shape[axis] for piece in pieces)
    padding = [jnp.zeros_like(struct(_resized(shard, axis, missing)))] if missing else []
    return jax.lax.concatenate([*pieces, *padding], axis)
