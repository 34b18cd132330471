"""Cuts a stage into the pieces that are differentiated, each under its own checkpoint policy."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import primitives

from jipu import compat
from jipu.errors import refusal
from jipu.ir.cost import CONTRACTIONS
from jipu.ir.ops import Op, nested_eqns
from jipu.ir.repeats import find_repeats
from jipu.options import Recompute
from jipu.trace.checkpoint import CHECKPOINT_NAME

# Layers of at least this many equations become pieces, so that equal ones are traced once.
_SMALLEST_LAYER = 24


@dataclass(frozen=True, eq=False)
class Piece:
    ops: tuple[Op, ...]
    policy: Callable[..., Any] | None  # what `jax.checkpoint` may keep; None: no recomputation
    is_layer: bool = False


def cut_pieces(ops: Sequence[Op], mode: Recompute, is_last_stage: bool) -> list[Piece]:
    pieces = []
    # An effect that is recomputed happens twice, so such an op stands alone.
    for owner, group in itertools.groupby(ops, lambda op: op if op.effects else op.checkpoint):
        run = tuple(group)
        if isinstance(owner, Op):
            pieces.append(Piece(run, None))
        elif owner is not None:
            pieces.append(Piece(run, _policy(owner.policy or "stage")))
        elif mode == "stage":
            pieces += [Piece(part, _policy(mode)) for part in _between_checkpoints(run)]
        elif mode in ("none", "elementwise"):
            pieces += _layers(run, None if mode == "none" else _policy(mode))
        else:
            pieces.append(Piece(run, _policy(mode)))
    if is_last_stage and pieces and not _recomputing_saves_memory(pieces[-1], mode):
        pieces[-1] = replace(pieces[-1], policy=None)
    return pieces


def is_checkpoint(primitive: Any, params: Any) -> bool:
    return primitive is primitives.name_p and params["name"] == CHECKPOINT_NAME


@functools.lru_cache(maxsize=64)
def _policy(mode: Recompute) -> Callable[..., Any]:
    def keeps(primitive: Any, *avals: Any, **params: Any) -> Any:
        if any(aval.dtype.kind == "c" for aval in avals if not compat.is_key(aval)):
            return False  # `jax.checkpoint` rounds what it keeps, and cannot round these
        if is_checkpoint(primitive, params):
            return True
        if callable(mode):
            return _ask(mode, primitive, *avals, **params)
        return mode == "elementwise" and primitive in CONTRACTIONS

    return keeps


def _ask(policy: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
    with contextlib.suppress(TypeError):
        if not callable(answer := policy(*args, **params)):
            return answer
    raise refusal(
        f"recompute holds {policy!r}, which is no jax.checkpoint policy.",
        'If it makes one, call it first, as in save_only_these_names("h").',
    )


def _between_checkpoints(ops: tuple[Op, ...]) -> list[tuple[Op, ...]]:
    kept = [is_checkpoint(op.primitive, op.params) for op in ops]
    cuts = [0, *(i for i in range(1, len(ops)) if kept[i - 1] and not kept[i]), len(ops)]
    return [ops[start:stop] for start, stop in itertools.pairwise(cuts)]


def _layers(ops: tuple[Op, ...], policy: Callable[..., Any] | None) -> list[Piece]:
    pieces, done = [], 0
    for repeat in find_repeats(ops, _SMALLEST_LAYER):
        pieces.append(Piece(ops[done : repeat.start], policy))
        for start in range(repeat.start, repeat.stop, repeat.period):
            pieces.append(Piece(ops[start : start + repeat.period], policy, is_layer=True))
        done = repeat.stop
    return [piece for piece in (*pieces, Piece(ops[done:], policy)) if piece.ops]


def _recomputing_saves_memory(final: Piece, mode: Recompute) -> bool:
    """Whether to recompute the model's final piece, whose backward pass follows at once."""
    if final.is_layer or final.ops[0].checkpoint is not None:
        return True
    scans = [op.operation.eqn for op in final.ops if op.primitive is primitives.scan_p]
    inside = (eqn for scan in scans for eqn in nested_eqns(scan))
    return any(mode != "stage" or is_checkpoint(eqn.primitive, eqn.params) for eqn in inside)
