"""Prepares a loop for offloading, so that the device holds few weights and stashes at once.

It splits drafts into tasks that need one weight matrix each, and finds the task after which each
stash can go to host memory.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import jax
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.convert import identity_op
from jipu.ir.ops import Op, Region, free_variables, variables
from jipu.passes.differentiate.passes import Passes
from jipu.passes.differentiate.recompute import Waiting
from jipu.plan.drafts import Draft


def take_over_offloads(passes: Passes) -> tuple[Passes, set[Var]]:
    """Returns `passes` without JAX's own offloading, and the stashes that it would offload.

    A `jax.checkpoint` policy's copies would go to the host and back within each program.
    """
    made = (var for stage in passes.stages for op in stage.forward for var in op.outputs)
    if not (hosted := {var for var in made if var.aval.memory_space == jax.memory.Space.Host}):
        return passes, set()
    hosted &= {*free_variables(op for s in passes.stages for ops in s.backward for op in ops)}

    def plain(ops: Sequence[Op]) -> tuple[Op, ...]:
        return tuple(
            identity_op(*op.inputs, *op.outputs, origin=op.origin, stage=op.stage, phase=op.phase)
            if op.primitive is primitives.device_put_p
            and len(op.inputs) == 1
            and not hosted.isdisjoint(variables((*op.inputs, *op.outputs)))
            else op
            for op in ops
        )

    stages = (
        replace(stage, forward=plain(stage.forward), backward=tuple(map(plain, stage.backward)))
        for stage in passes.stages
    )
    return replace(passes, stages=tuple(stages)), hosted


def in_phases(
    drafts: Sequence[Draft], weights: Collection[Var], gradients: Collection[Var]
) -> list[Draft]:
    """Separates the forward and backward passes of `drafts`, and splits each with `by_weights`."""
    done = []
    for draft in drafts:
        kinds = {draft.kind: draft.ops}
        if draft.kind == "forward_backward":
            is_back = (op.phase in ("recompute", "backward") for op in draft.ops)
            turn = next(itertools.compress(itertools.count(), is_back), len(draft.ops))
            kinds = {"forward": draft.ops[:turn], "backward": draft.ops[turn:]}
        for kind, ops in kinds.items():
            parts = by_weights(ops, weights, gradients)
            done += [replace(draft, kind=kind, ops=tuple(part)) for part in parts]
    return done


def by_weights(
    ops: Sequence[Op], weights: Collection[Var], gradients: Collection[Var] = ()
) -> list[list[Op]]:
    """Splits `ops` into parts that each read one weight matrix and compute one gradient matrix.

    Vectors, such as biases, do not start a new part.
    """
    parts: list[list[Op]] = [[]]
    held: set[Var] = set()
    for op in _weights_late(ops, weights):
        read = {var for var in variables(op.inputs) if var in weights and _is_matrix(var)}
        if held and not read <= held:
            parts.append([])
            held = set()
        parts[-1].append(op)
        held |= read
        if any(var in gradients and _is_matrix(var) for var in op.outputs):
            parts.append([])
            held = set()
    return [part for part in parts if part]


def _is_matrix(var: Var) -> bool:
    return sum(size > 1 for size in var.aval.shape) > 1


def _weights_late(ops: Sequence[Op], weights: Collection[Var]) -> list[Op]:
    """Delays each op that depends only on weights, such as a cast, until its result is needed."""
    fixed, lazy = set(weights), dict[Op, None]()
    for op in ops:
        if op.outputs and not op.effects and fixed.issuperset(variables(op.inputs)):
            fixed.update(op.outputs)
            lazy[op] = None
    waiting = Waiting(lazy)
    ordered = [new for op in ops if op not in lazy for new in (*waiting.take(op.inputs), op)]
    return ordered + waiting.take([var for op in lazy for var in op.outputs])


def can_wait_on_host(var: Var) -> bool:
    return var.aval.size > 1 and not compat.is_key(var.aval) and var.aval.dtype != jax.dtypes.float0


def offloaded_after(
    regions: Mapping[Draft, Region], offloaded: Collection[Var]
) -> dict[Draft, list[Var]]:
    """Returns the values to offload after each draft: those that only a later pass reads next."""
    latest: dict[tuple[Var, int], tuple[int, Draft]] = {}
    after = defaultdict(list)
    for number, (draft, region) in enumerate(regions.items() if offloaded else ()):
        for var in (var for var in (*region.inputs, *region.outputs) if var in offloaded):
            since, earlier = latest.get((var, draft.stage.id), (number, draft))
            is_next = earlier.lane == draft.lane and since == number - 1
            if earlier.kind != draft.kind and not is_next:
                after[earlier].append(var)
            latest[var, draft.stage.id] = number, draft
    return after
