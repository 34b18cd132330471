"""Moves recomputation inside a scan over layers, where it can work one layer at a time.

A policy around a scan would override the user's own `jax.checkpoint` in it, and recompute all the
layers before any backward pass. And what is made from weights alone, such as a cast, would be held
for all of them at once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.frontend.marks import read_scopes
from jipu.ir.convert import as_function, entry_struct, from_jaxpr, identity_op, struct
from jipu.ir.ops import (
    Atom,
    Checkpoint,
    Loop,
    Op,
    Operation,
    Region,
    copy_op,
    dependents,
    free_variables,
    holds,
    needed,
    nested_eqns,
    producers,
    substitute,
)
from jipu.ir.primitives import VIEWS
from jipu.ir.slicing import one_part
from jipu.options import Options, Recompute, recompute_for
from jipu.passes.differentiate.segments import (
    AS_WRITTEN,
    is_checkpoint,
    policy_for,
    score_signatures,
    signature,
)

_REMAT = primitives.remat_p.name


def prepare_scans(loop: Loop, options: Options) -> Loop:
    """Returns the partitioned `loop` with the recomputation moved into the bodies of its scans."""
    scans = [op for op in loop.ops if op.primitive is primitives.scan_p and not op.effects]
    scans = [op for op in scans if op.params["length"]]
    if not scans:
        return loop
    fixed = {*loop.binders, *(v for op in loop.ops for v in op.outputs)}
    effectful = (var for op in loop.ops if op.effects for var in op.outputs)
    fixed -= dependents(loop.ops, [*loop.sliced, *effectful])
    made_by = producers(op for op in loop.ops if fixed.issuperset(op.outputs))
    rewritten = {}
    with loop.context():
        for op in scans:
            mode = recompute_for(options, op.stage.id if op.stage else 0)
            trains = loop.objective is not None and op.checkpoint is None
            rewritten[op] = _prepared(op, mode if trains else None, fixed, made_by)
    ops = [new for op in loop.ops for new in rewritten.get(op, [op])]
    return replace(loop, ops=tuple(needed(ops, loop.roots)))


@dataclass(frozen=True)
class _Layered:
    """Holds a scan and the code that computes its `xs`. Stages with equal ones are traced once.

    Its operands are the scan's constants and carry, then stacks, then what else that code reads.
    """

    scan: Operation
    feeding: Region = field(compare=False)
    key: Hashable  # of `feeding`
    types: tuple[ShapedArray, ...]
    # Whether each operand is the same in every micro-batch and iteration.
    is_fixed: tuple[bool, ...]
    stacks: range  # their positions


def _prepared(
    scan: Op, mode: Recompute | None, fixed: set[Var], made_by: dict[Var, Op]
) -> list[Op]:
    constants, carried = compat.scan_layout(scan.params)
    first = constants + carried
    feeding, stacks = _one_layer(scan.inputs[first:], made_by)
    operands = (*scan.inputs[:first], *stacks, *feeding.inputs[len(stacks) :])
    is_fixed = [not isinstance(x, Var) or x in fixed for x in operands]
    is_fixed[constants:first] = [False] * carried
    types, positions = tuple(x.aval for x in operands), range(first, first + len(stacks))
    layered = _Layered(scan.operation, feeding, feeding.key, types, tuple(is_fixed), positions)
    if (made := _rewritten(layered, mode)) is None:
        return [scan]
    region, stands_alone = made
    names: dict[Var, Atom] = dict(zip(region.inputs, operands, strict=True))
    fields: dict[str, Any] = {"origin": scan.origin, "stage": scan.stage, "phase": scan.phase}
    fields["checkpoint"] = Checkpoint(AS_WRITTEN) if stands_alone else scan.checkpoint
    ops = [copy_op(op, names, **fields) for op in region.ops]
    results = zip(substitute(region.outputs, names), scan.outputs, strict=True)
    return [*ops, *(identity_op(value, output, **fields) for value, output in results)]


def _one_layer(xs: Sequence[Atom], made_by: dict[Var, Op]) -> tuple[Region, list[Var]]:
    """Returns code that makes any one entry of each of `xs`, and the stacks that it reads."""
    length = xs[0].aval.shape[0] if xs else 1

    def has_layers_first(stack: Var, axis: int) -> bool:
        return axis == 0 and stack.aval.shape[0] == length

    region, stacks = one_part([(x, 0) for x in xs], length, made_by, has_layers_first)
    return region, [stack for stack, _ in stacks]


@functools.lru_cache(maxsize=64)
def _rewritten(layered: _Layered, mode: Recompute | None) -> tuple[Region, bool] | None:
    """Returns the new scan and whether it does all its own recomputation, or None for no change."""
    body, stacks = _body(layered), layered.stacks
    pairs = zip(body.inputs, layered.is_fixed, strict=True)
    varying = dependents(body.ops, (var for var, is_fixed in pairs if not is_fixed))
    of_weights = [op for op in body.ops if op.outputs and varying.isdisjoint(op.outputs)]
    own = dependents(of_weights, body.inputs[stacks.start : stacks.stop])
    makes_weights = any(
        op.primitive.name not in VIEWS and op.outputs[0] in own for op in of_weights
    )
    # "stage" does not even keep a layer's input, so it needs a checkpoint around the whole scan.
    stands_alone = mode is not None and (mode != "stage" or any(map(_has_checkpoint, body.ops)))
    inner = mode if mode and stands_alone else "none"
    is_guarded = mode is not None and (inner != "none" or makes_weights)
    if not is_guarded and all(op.primitive.name in VIEWS for op in layered.feeding.ops):
        return None
    run = _in_segments(body, of_weights, varying, inner) if is_guarded else _function(body)
    params = layered.scan.eqn.params
    constants, _ = compat.scan_layout(params)

    def scanned(*args: Any) -> list[Any]:
        def iteration(carry: Any, xs: Any) -> Any:
            results = run(*args[:constants], *carry, *xs, *args[stacks.stop :])
            return results[: len(carry)], results[len(carry) :]

        settings = {name: params[name] for name in ("length", "reverse", "unroll")}
        first, xs = list(args[constants : stacks.start]), args[stacks.start : stacks.stop]
        carry, ys = jax.lax.scan(iteration, first, xs, **settings)
        return [*carry, *ys]

    return from_jaxpr(jax.make_jaxpr(scanned)(*map(struct, layered.types))), stands_alone


def _body(layered: _Layered) -> Region:
    """Returns one iteration, which reads an entry of each stack."""
    start, stop = layered.stacks.start, layered.stacks.stop

    def iteration(*args: Any) -> Any:
        xs = as_function(layered.feeding)(*(x[None] for x in args[start:stop]), *args[stop:])
        body = core.jaxpr_as_fun(layered.scan.eqn.params["jaxpr"])
        return body(*args[:start], *(x.squeeze(0) for x in xs))

    types = list(map(struct, layered.types))
    types[start:stop] = map(entry_struct, layered.types[start:stop])
    return from_jaxpr(jax.make_jaxpr(iteration)(*types))


def _has_checkpoint(op: Op) -> bool:
    eqns = nested_eqns(op.operation.eqn)
    return holds(op, _REMAT) or any(is_checkpoint(eqn.primitive, eqn.params) for eqn in eqns)


def _in_segments(
    body: Region, of_weights: Sequence[Op], varying: set[Var], mode: Recompute
) -> Callable[..., Any]:
    """Returns `body` as a function that is checkpointed under `mode`, segment by segment.

    The user's own checkpoints separate the segments. Each segment casts its own weights.
    """
    eqns = (eqn for op in of_weights for eqn in nested_eqns(op.operation.eqn))
    never = frozenset(signature(eqn.primitive, (a.aval for a in eqn.invars)) for eqn in eqns)
    rest = [op for op in body.ops if op not in set(of_weights)]
    groups = [tuple(g) for _, g in itertools.groupby(rest, lambda op: holds(op, _REMAT) and op)]
    segments = []
    for number, group in enumerate(groups):
        later = {*free_variables([op for g in groups[number + 1 :] for op in g], body.outputs)}
        ops = (*needed(of_weights, free_variables(group)), *group)
        outputs = tuple(var for op in group for var in op.outputs if var in later)
        region = Region(tuple(free_variables(ops)), ops, outputs)
        function = _function(region)
        if group[0].primitive is primitives.remat_p or not holds(group[0], _REMAT):
            own = group[0].primitive is primitives.remat_p and (
                group[0].params["policy"] or "stage"
            )
            policy = policy_for(own or mode, never | score_signatures(group, varying, own or mode))
            policy = policy or jax.checkpoint_policies.everything_saveable
            function = jax.checkpoint(function, policy=policy, prevent_cse=False)
        segments.append((region, function))
    last = tuple(needed(of_weights, body.outputs))
    ending = Region(tuple(free_variables(last, body.outputs)), last, body.outputs)

    def run(*args: Any) -> list[Any]:
        values = dict(zip(body.inputs, args, strict=True))
        for region, function in segments:
            values.update(
                zip(region.outputs, function(*map(values.get, region.inputs)), strict=True)
            )
        return _function(ending)(*map(values.get, ending.inputs))

    return run


def _function(region: Region) -> Callable[..., Any]:
    paths = (read_scopes(compat.name_stack(op.operation.eqn)[0]).path for op in region.ops)
    return as_function(region, ["/".join(path) for path in paths])
