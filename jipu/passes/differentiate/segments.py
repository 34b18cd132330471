"""Cuts a stage into the segments that are differentiated, each under its own checkpoint policy."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Offloadable
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, Var, primitives

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.checkpoint import CHECKPOINT_NAME
from jipu.ir.cost import is_contraction
from jipu.ir.ops import Op, inner_code
from jipu.ir.repeats import find_repeats
from jipu.mesh.grid import tracing_on
from jipu.options import Recompute

# Layers of at least this many equations become segments, so that equal ones are traced once.
_SMALLEST_LAYER = 24
# Below this many attention scores, the memory saved is not worth recomputing a matmul.
_FEWEST_SCORES = 4096
# The policy of an op that does its own recomputation, and needs no checkpoint around it.
AS_WRITTEN = "none"


@dataclass(frozen=True, eq=False)
class Segment:
    ops: tuple[Op, ...]
    policy: Callable[..., Any] | None  # what `jax.checkpoint` may keep; None: no recomputation
    is_layer: bool = False


def cut_segments(
    ops: Sequence[Op], mode: Recompute, is_last_stage: bool, batched: Collection[Var]
) -> list[Segment]:
    """Returns a stage's segments in order. `batched` has the values made from the batch."""
    segments = []
    # An effect that is recomputed happens twice, so such an op stands alone.
    for owner, group in itertools.groupby(ops, lambda op: op if op.effects else op.checkpoint):
        run = tuple(group)
        if isinstance(owner, Op):
            segments.append(Segment(run, None))
        elif owner is not None:
            segments.append(Segment(run, policy_for(owner.policy or "stage")))
        elif mode == "stage":
            segments += [Segment(part, policy_for(mode)) for part in _between_checkpoints(run)]
        elif mode in ("none", "elementwise"):
            segments += _layers(run, policy_for(mode, score_signatures(run, batched, mode)))
        else:
            segments.append(Segment(run, policy_for(mode)))
    if is_last_stage and segments and not _recomputing_saves_memory(segments[-1], mode):
        segments[-1] = replace(segments[-1], policy=None)
    return segments


def is_checkpoint(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    return primitive is primitives.name_p and params["name"] == CHECKPOINT_NAME


@functools.lru_cache(maxsize=64)
def policy_for(
    mode: Recompute, never: frozenset[Hashable] = frozenset()
) -> Callable[..., Any] | None:
    """Returns the policy of `mode`, except that no op with a `signature` in `never` is kept."""
    if mode == "none" and not never:
        return None

    def keeps(primitive: Primitive, *avals: Any, **params: Any) -> Any:
        if (is_barred := bool(never) and signature(primitive, avals) in never) or mode == "none":
            return not is_barred
        if is_checkpoint(primitive, params):
            answer = True
        elif callable(mode):
            answer = _ask(mode, primitive, *avals, **params)
        else:
            answer = mode == "elementwise" and is_contraction(primitive, params)
        # `jax.checkpoint` rounds what it keeps, and JAX 0.10 cannot round complex numbers.
        return False if answer and _makes_complex(primitive, avals, params) else answer

    return keeps


def signature(primitive: Primitive, avals: Iterable[ShapedArray]) -> Hashable:
    """Returns what a checkpoint policy can see of an op: its primitive and operand types.

    If an unrelated op has the same signature, it is recomputed too, which is harmless.
    """
    return primitive, *((aval.shape, aval.dtype) for aval in avals)


def score_signatures(
    ops: Iterable[Op], batched: Collection[Var], mode: Recompute
) -> frozenset[Hashable]:
    """Returns the matmuls that `mode` recomputes because they are like attention's scores.

    Such a product of two activations is larger than either: it grows with the square of the
    sequence, and is cheap to recompute.
    """

    def scores(eqn: JaxprEqn, is_batched: Sequence[bool]) -> Iterator[Hashable]:
        if eqn.primitive is primitives.dot_general_p and all(is_batched):
            avals = [atom.aval for atom in eqn.invars]
            if eqn.outvars[0].aval.size > max(_FEWEST_SCORES, *(aval.size for aval in avals)):
                yield signature(eqn.primitive, avals)
        for body in (closed.jaxpr for closed in inner_code(eqn)):  # it takes the last operands
            reached = set(itertools.compress(body.invars[::-1], is_batched[::-1]))
            for inner in body.eqns:
                if any(flags := [isinstance(x, Var) and x in reached for x in inner.invars]):
                    reached.update(inner.outvars)
                    yield from scores(inner, flags)

    flagged = ((op, [isinstance(x, Var) and x in batched for x in op.inputs]) for op in ops)
    found = (each for op, flags in flagged for each in scores(op.operation.eqn, flags))
    return frozenset(found if mode == "elementwise" else ())


def _makes_complex(primitive: Primitive, avals: Sequence[Any], params: Mapping[str, Any]) -> bool:
    if "call_jaxpr" in params:  # a custom derivative, which has no rule for its types
        results = [atom.aval for atom in compat.closed(params["call_jaxpr"]).jaxpr.outvars]
    else:
        # Inside `auto_axes`, the operands' types belong to another mesh than the current one.
        meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
        with tracing_on(next(meshes, jax.sharding.get_abstract_mesh())):
            results, _ = primitive.abstract_eval(*avals, **params)
        results = results if primitive.multiple_results else [results]
    return any(jnp.issubdtype(aval.dtype, jnp.complexfloating) for aval in results)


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


def _layers(ops: tuple[Op, ...], policy: Callable[..., Any] | None) -> list[Segment]:
    segments, done = [], 0
    for repeat in find_repeats(ops, _SMALLEST_LAYER):
        segments.append(Segment(ops[done : repeat.start], policy))
        for start in range(repeat.start, repeat.stop, repeat.period):
            segments.append(Segment(ops[start : start + repeat.period], policy, is_layer=True))
        done = repeat.stop
    return [segment for segment in (*segments, Segment(ops[done:], policy)) if segment.ops]


def _recomputing_saves_memory(final: Segment, mode: Recompute) -> bool:
    """Returns whether to recompute the model's last segment, whose backward pass comes at once."""
    if final.is_layer or final.ops[0].checkpoint is not None:
        return True
    return callable(mode) and any(
        isinstance(_ask(mode, op.primitive, *(x.aval for x in op.inputs), **op.params), Offloadable)
        for op in final.ops
    )
