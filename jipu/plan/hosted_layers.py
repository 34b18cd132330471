"""Splits a stack of weights in host memory into its layers, so that each is fetched alone.

    h = scan(layer, h, ws)   ->   w0, w1 = ws[0], ws[1]       # on the host, before the loop
                                  h = layer(layer(h, w0), w1)

Otherwise the scan would need the full stack on the device.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.frontend.unsupported import check_unrollable
from jipu.ir.convert import call_or_checkpoint, called_jaxpr, emit, from_jaxpr, identity_op
from jipu.ir.ops import (
    Atom,
    Loop,
    Op,
    Region,
    Stage,
    copy_op,
    needed,
    producers,
    substitute,
    variables,
)
from jipu.ir.slicing import Slice, one_part, slice_ops, slices_taken


def split_hosted_layers(
    loop: Loop, hosted: Collection[Var], homes: dict[Var, Stage]
) -> tuple[list[Op], Loop, list[Op]]:
    """Gives the loop a binder for each layer of the `hosted` stacks.

    Returns the outer ops that slice the stacks, the new loop, and the outer ops that concatenate
    the layers' gradients.
    """
    made_by = producers(loop.ops)
    with loop.context():
        ops = [new for op in loop.ops for new in _unrolled(op, made_by, hosted) or [op]]
        ops = needed(ops, loop.roots)
        tilings = _tilings(ops, set(hosted).difference(variables(loop.roots), loop.carries))
        if not tilings:
            return [], loop, []
        stages = {var: op.stage for op in reversed(ops) for var in variables(op.inputs)}
        ops = [new for op in ops for new in _reading_parts(op, tilings)]
    operands = dict(loop.operands)
    results, before, after = list(loop.results), [], []
    for binder, parts in tilings.items():
        stack = operands.pop(binder)
        fields: dict[str, Any] = {"origin": loop.origin, "stage": homes.get(stack, stages[binder])}
        for part, own in parts.items():
            cutting, operands[own] = slice_ops(part._replace(whole=stack), **fields)
            before += cutting
        for result in (r for r in loop.results if r.is_gradient and r.value is binder):
            sums = [part._replace(whole=result.output).fresh() for part in parts]
            results.remove(result)
            pairs = zip(parts.values(), sums, strict=True)
            results += [replace(result, value=value, output=output) for value, output in pairs]
            homes.update(dict.fromkeys(sums, homes[result.output]))
            fields["stage"] = homes[result.output]
            (joining,), _ = emit(_joined, sums, (next(iter(parts)).axis,), **fields)
            after.append(replace(joining, outputs=(result.output,)))
    moving = (
        var for b in loop.parameters for var in (tilings[b].values() if b in tilings else [b])
    )
    split = replace(loop, ops=tuple(ops), results=tuple(results), parameters=frozenset(moving))
    return before, split.bound_to(operands), after


def _unrolled(scan: Op, made_by: Mapping[Var, Op], hosted: Collection[Var]) -> list[Op]:
    """Returns the unrolled ops of a scan over `hosted` layers, or [] for any other op."""
    if scan.primitive is not primitives.scan_p or scan.effects or scan.params["length"] < 2:
        return []
    constants, carried = compat.scan_layout(scan.params)
    length, xs = scan.params["length"], scan.inputs[constants + carried :]
    layer, stacks = one_part([(x, 0) for x in xs], length, made_by)
    if not any(stack in hosted for stack, _ in stacks):
        return []
    fields: dict[str, Any] = {
        "stage": scan.stage,
        "phase": "forward",
        "checkpoint": scan.checkpoint,
    }
    ops: list[Op] = []

    def add(function: Any, args: Sequence[Atom], *static: Any) -> Atom:
        made, (value,) = emit(function, args, static, origin=scan.origin, **fields)
        ops.extend(made)
        return value

    def source(stack: Var, axis: int, iteration: int) -> Atom:
        size = stack.aval.shape[axis] // length
        part = Slice(stack, axis, iteration * size, (iteration + 1) * size)
        cutting, value = slice_ops(part, origin=scan.origin, **fields)
        ops.extend(cutting)
        return value

    inner = called_jaxpr if scan.checkpoint else call_or_checkpoint
    body = from_jaxpr(scan.params["jaxpr"], inner, records_checkpoints=True)
    iterations = range(length)
    fix = "Leave offload_weights off, or use fewer and larger layers."
    check_unrollable(len(iterations), len(body.ops), "its layers are offloaded", fix, scan.origin)
    carry, ys = scan.inputs[constants:][:carried], {}
    for iteration in reversed(iterations) if scan.params["reverse"] else iterations:
        sliced = [source(*each, iteration) for each in stacks]
        parts = _copied(layer, [*sliced, *layer.inputs[len(stacks) :]], ops, fields)
        args = *scan.inputs[:constants], *carry, *(add(_entry, [part]) for part in parts)
        results = _copied(body, args, ops, fields)
        carry, ys[iteration] = results[:carried], results[carried:]
    joined = [add(_stacked, entries) for entries in zip(*map(ys.get, iterations), strict=True)]  # type: ignore[call-overload]
    pairs = zip((*carry, *joined), scan.outputs, strict=True)
    return [*ops, *(identity_op(value, var, origin=scan.origin, **fields) for value, var in pairs)]


def _copied(body: Region, args: Sequence[Atom], ops: list[Op], fields: Any) -> tuple[Atom, ...]:
    """Appends a copy of the ops of `body` to `ops`, with checkpoints of their own."""
    names = dict(zip(body.inputs, args, strict=True))
    fresh = {op.checkpoint: replace(op.checkpoint) for op in body.ops if op.checkpoint}
    for op in body.ops:
        checkpoint = fields["checkpoint"] or fresh.get(op.checkpoint)
        ops.append(copy_op(op, names, **fields | {"checkpoint": checkpoint}))
    return substitute(body.outputs, names)


def _tilings(ops: Sequence[Op], stacks: set[Var]) -> dict[Var, dict[Slice, Var]]:
    """Finds the `stacks` that are read only in slices that tile an axis, and names each slice."""
    found: dict[Var, set[Slice]] = defaultdict(set)
    whole = set()
    for op in ops:
        if read := stacks.intersection(variables(op.inputs)):
            if len(taken := dict(slices_taken(op))) == len(op.outputs) > 0:
                found[op.inputs[0]].update(taken.values())
            else:
                whole |= read
    tilings = {}
    for stack in (stack for stack in found if stack not in whole):
        parts = sorted(found[stack], key=lambda part: part[1:])
        ends = [0, *(end for part in parts for end in part[2:]), stack.aval.shape[parts[0].axis]]
        if len({part.axis for part in parts}) == 1 and ends[::2] == ends[1::2]:
            tilings[stack] = {part: part.fresh() for part in parts}
    return tilings


def _reading_parts(op: Op, tilings: Mapping[Var, Mapping[Slice, Var]]) -> list[Op]:
    if tilings.keys().isdisjoint(variables(op.inputs)):
        return [op]
    fields = {name: getattr(op, name) for name in ("origin", "stage", "phase", "checkpoint")}
    ops = []
    for output, part in slices_taken(op):
        shaping, (value,) = emit(
            _reshaped, (tilings[part.whole][part],), (output.aval.shape,), **fields
        )
        ops.append([*shaping, identity_op(value, output, **fields)])
    return list(itertools.chain(*ops))


def _entry(part: Any) -> Any:
    return part.squeeze(0)


def _stacked(*entries: Any) -> Any:
    return jax.numpy.stack(entries)


def _reshaped(shape: tuple[int, ...], part: Any) -> Any:
    return part.reshape(shape)


def _joined(axis: int, *parts: Any) -> Any:
    return jax.lax.concatenate(parts, axis)
