"""Moves recomputation inside a scan over layers, where it can work one layer at a time.

A policy around a scan would override the user's own `jax.checkpoint` in it. And what is made from
weights alone, such as a cast, would be kept for every layer of every micro-batch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive, Var, primitives

from jipu import compat
from jipu.differentiate.pieces import AS_WRITTEN, policy_for
from jipu.ir.convert import as_function, from_jaxpr, struct
from jipu.ir.ops import (
    Atom,
    Checkpoint,
    Loop,
    Op,
    Region,
    copy_op,
    dependents,
    free_variables,
    holds,
    needed,
    nested_eqns,
    rename,
    substitute,
)
from jipu.ir.primitives import VIEWS
from jipu.ir.slicing import Slice, Slicer
from jipu.options import Options, Recompute, recompute_for
from jipu.trace.marks import read_scopes

_REMAT = primitives.remat_p.name


def prepare_scans(loop: Loop, options: Options) -> Loop:
    """The partitioned `loop`, with the bodies of its scans as they are to be differentiated."""
    scans = [op for op in loop.ops if op.primitive is primitives.scan_p and not op.effects]
    if not scans:
        return loop
    fixed = {*loop.binders, *(v for op in loop.ops for v in op.outputs)}
    effectful = (var for op in loop.ops if op.effects for var in op.outputs)
    fixed -= dependents(loop.ops, [*loop.sliced, *effectful])
    makers = {var: op for op in loop.ops for var in op.outputs if var in fixed}
    rewritten = {}
    with loop.context():
        for op in scans:
            mode = recompute_for(options, op.stage.id if op.stage else 0)
            trains = loop.objective is not None and op.checkpoint is None
            rewritten[op] = _prepared(op, mode if trains else None, fixed, makers)
    ops = [new for op in loop.ops for new in rewritten.get(op, [op])]
    return replace(loop, ops=tuple(needed(ops, loop.roots)))


def _prepared(scan: Op, mode: Recompute | None, fixed: set[Var], makers: dict[Var, Op]) -> list[Op]:
    constants, carried = compat.scan_layout(scan.params)
    feeding, stacks = _one_layer(scan.inputs[constants + carried :], makers)
    extras = feeding.inputs[len(stacks) :]
    operands = (*scan.inputs[: constants + carried], *stacks, *extras)
    is_fixed = [not isinstance(x, Var) or x in fixed for x in operands]
    is_fixed[constants : constants + carried] = [False] * carried
    types = tuple(atom.aval for atom in operands)
    made = _rewritten(scan.operation, _Keyed(feeding), len(stacks), tuple(is_fixed), types, mode)
    if made is None:
        return [scan]
    region, stands_alone = made
    names: dict[Var, Atom] = dict(zip(region.inputs, operands, strict=True))
    fields: dict[str, Any] = {"origin": scan.origin, "stage": scan.stage, "phase": scan.phase}
    checkpoint = Checkpoint(AS_WRITTEN) if stands_alone else scan.checkpoint
    ops = [copy_op(op, names, checkpoint=checkpoint, **fields) for op in region.ops]
    results = dict(zip(substitute(region.outputs, names), scan.outputs, strict=True))
    return (
        [rename(op, results) for op in ops]
        if len(results) == len(scan.outputs) == len(ops[-1].outputs)
        else [scan]
    )


def _one_layer(xs: Sequence[Atom], makers: dict[Var, Op]) -> tuple[Region, list[Var]]:
    """Code that makes one entry of each of `xs`, from entries of the stacks and other values."""

    def keeps_layers(part: Slice, source: Slice) -> bool:
        return source[1:] == part[1:] and source.whole.aval.shape[0] == part.whole.aval.shape[0]

    entries: dict[Var, Var] = {}
    slicer, ops = Slicer(makers, keeps_layers), []  # type: ignore[var-annotated]
    outputs = [
        slicer.make(Slice(x, 0, 0, 1), lambda p: entries.setdefault(p.whole, p.fresh()), ops)
        for x in xs
    ]
    extras = [var for var in free_variables(ops, outputs) if var not in entries.values()]
    return Region((*entries.values(), *extras), tuple(ops), tuple(outputs)), list(entries)


class _Keyed:
    """A region that is equal to any that computes the same."""

    def __init__(self, region: Region) -> None:
        self.region = region

    def __hash__(self) -> int:
        return hash(self.region.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self.region.key == other.region.key


@functools.lru_cache(maxsize=64)
def _rewritten(
    scan: Any,
    feeding: _Keyed,
    stacks: int,
    is_fixed: tuple[bool, ...],
    types: tuple[Any, ...],
    mode: Recompute | None,
) -> tuple[Region, bool] | None:
    """The new scan, and whether it does all its own recomputation; None if it needs no change."""
    params = scan.eqn.params
    first = sum(compat.scan_layout(params))
    constants = compat.scan_layout(params)[0]

    def layer(*args: Any) -> Any:
        entries = [x[None] for x in args[first : first + stacks]]
        xs = as_function(feeding.region)(*entries, *args[first + stacks :])
        return jax.extend.core.jaxpr_as_fun(params["jaxpr"])(*args[:first], *(x[0] for x in xs))

    structs = [struct(aval) for aval in types]
    entries = [
        x.update(shape=x.shape[1:]) if first <= i < first + stacks else x
        for i, x in enumerate(structs)
    ]
    body = from_jaxpr(jax.make_jaxpr(layer)(*entries))
    varying = dependents(body.ops, (v for v, f in zip(body.inputs, is_fixed, strict=True) if not f))
    of_weights = [op for op in body.ops if varying.isdisjoint(op.outputs)]
    layered = dependents(of_weights, body.inputs[first : first + stacks])
    makes_weights = any(
        op.primitive.name not in VIEWS and not layered.isdisjoint(op.outputs) for op in of_weights
    )
    has_own = any(holds(op, _REMAT) for op in body.ops)
    is_guarded = mode is not None and (makes_weights or has_own)
    if not is_guarded and all(op.primitive.name in VIEWS for op in feeding.region.ops):
        return None
    # "stage" keeps no layer's input either, which takes a checkpoint around the scan.
    stands_alone = is_guarded and (has_own or mode != "stage")
    inner = mode if stands_alone else "none"
    run = _in_segments(body, of_weights, inner) if is_guarded and inner else _function(body)

    def scanned(*args: Any) -> list[Any]:
        def trip(carry: Any, xs: Any) -> Any:
            results = run(*args[:constants], *carry, *xs, *args[first + stacks :])
            return results[: len(carry)], results[len(carry) :]

        settings = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = jax.lax.scan(
            trip, list(args[constants:first]), args[first : first + stacks], **settings
        )
        return [*carry, *ys]

    return from_jaxpr(jax.make_jaxpr(scanned)(*structs)), stands_alone


def _in_segments(body: Region, of_weights: Sequence[Op], mode: Recompute) -> Callable[..., Any]:
    """`body` under `mode`, but for the user's checkpoints. Each part makes the weights it reads."""
    never = {
        _signature(eqn.primitive, (a.aval for a in eqn.invars))
        for op in of_weights
        for eqn in nested_eqns(op.operation.eqn)
    }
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
            policy = functools.partial(_keeps, policy_for(own or mode), never)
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


def _keeps(
    policy: Callable[..., Any] | None,
    never: Collection[Any],
    primitive: Primitive,
    *avals: Any,
    **params: Any,
) -> Any:
    if _signature(primitive, avals) in never:
        return False
    return policy(primitive, *avals, **params) if policy else True


def _signature(primitive: Primitive, avals: Any) -> Any:
    """A policy sees only types. Where another op has the same, it is merely recomputed too."""
    return primitive, *((aval.shape, aval.dtype) for aval in avals)


def _function(region: Region) -> Callable[..., Any]:
    paths = (read_scopes(compat.name_stack(op.operation.eqn)[0]).path for op in region.ops)
    return as_function(region, ["/".join(path) for path in paths])
