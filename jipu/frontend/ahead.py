"""Computes carried state ahead of its loop where its update needs no batch, as with a counter.

A scan before the loop stacks the state's values. Each micro-batch then takes its own entry, as it
does of the batch, so any stage or replica may read the state at any time.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import Var, primitives

from jipu.frontend.recording import forward_pass
from jipu.frontend.rules import has_custom_rule
from jipu.ir.convert import identity_op, only_results, struct, to_jaxpr, with_type
from jipu.ir.ops import (
    Atom,
    Loop,
    Node,
    Op,
    Operation,
    Region,
    dependents,
    free_variables,
    is_outer_loop,
    needed,
    variables,
)


def with_state_ahead(region: Region) -> Region:
    """Returns `region` with its loops carrying only the state that depends on the batch."""
    nodes: list[Node] = []
    for node in region.ops:
        if is_outer_loop(node):
            nodes.append(node.map_body(with_state_ahead))
        elif isinstance(node, Loop) and node.carries:
            with node.context():
                ahead, loop = _hoist(_split_counters(node))
                nodes += [*ahead, loop]
        else:
            nodes.append(node)
    return replace(region, ops=tuple(nodes))


def _hoist(loop: Loop) -> tuple[list[Op], Loop]:
    """Returns the ops that precompute batch-independent state, and the loop without that state."""
    carries, before = loop.carries, []
    for group in _groups(loop):
        updates = [carries[binder] for binder in group]
        update = needed(loop.ops, [result.value for result in updates], effects=False)
        # Intermediate counters and keys are precomputed too: several stages may read one stream.
        served = {op for op in update if not any(map(_is_float, op.outputs))}
        loop = replace(
            loop,
            ops=tuple(op for op in loop.ops if op not in served),
            results=tuple(result for result in loop.results if result not in updates),
        )
        read = set(free_variables(needed(loop.ops, loop.roots), loop.roots))
        offered = [*group, *(var for op in update if op in served for var in op.outputs)]
        stacked = [var for var in offered if var in read]
        nexts = tuple(result.value for result in updates)
        whole = [var for var in free_variables(update, nexts) if var not in group]
        body = Region((*whole, *group), tuple(update), (*nexts, *stacked))
        scan = _scan_op(body, len(group), [loop.operands[var] for var in body.inputs], loop)
        before.append(scan)
        for value, result in zip(scan.outputs, updates, strict=False):
            before.append(identity_op(value, result.output, origin=loop.origin))
        operands = {var: atom for var, atom in loop.operands.items() if var not in group}
        operands |= zip(stacked, scan.outputs[len(group) :], strict=True)
        ops = tuple(_without_readers(loop.ops, set(offered).difference(stacked)))
        loop = loop.bound_to(operands, ops=ops, sliced=loop.sliced.union(stacked))
    return before, loop


def _without_readers(ops: Sequence[Op], gone: Collection[Var]) -> list[Op]:
    """Drops the dead ops that depend on the removed variables `gone`."""
    dead = dependents(ops, gone)
    return [op for op in ops if dead.isdisjoint(variables(op.inputs))]


def _groups(loop: Loop) -> list[list[Var]]:
    """Groups the batch-independent state, so that no two groups share an op or an array.

    Scalars that depend on no array go together, since each group costs a scan.
    """
    carries = loop.carries
    stay = (op for op in loop.ops if op.effects or not isinstance(op, Op))
    seeds = {*loop.sliced, *(var for op in stay for var in op.outputs)}
    while True:
        varying = dependents(loop.ops, seeds)
        late = {var for var, r in carries.items() if not varying.isdisjoint(variables([r.value]))}
        if late <= seeds:
            break
        seeds |= late
    groups: list[set[Any]] = []
    for binder in (binder for binder in carries if binder not in seeds):
        value = carries[binder].value
        update = needed(loop.ops, [value], effects=False)
        read = [binder, *free_variables(update, [value])]
        members: set[Any] = {*update, *(v for v in read if v in carries or v.aval.size > 1)}
        if all(var.aval.size <= 1 for var in read):
            members.add("scalars")
        joined = [group for group in groups if not members.isdisjoint(group)]
        groups = [*(g for g in groups if members.isdisjoint(g)), members.union(*joined)]
    return [[binder for binder in carries if binder in group] for group in groups]


def _scan_op(body: Region, carried: int, operands: Sequence[Atom], loop: Loop) -> Op:
    """Returns a scan of `body` over micro-batches. Its first results replace its last inputs."""
    code, fixed = to_jaxpr(body), len(body.inputs) - carried
    if any(has_custom_rule(op.operation.eqn) for op in body.ops):
        code = forward_pass(code, [var in loop.parameters for var in body.inputs])
    function = core.jaxpr_as_fun(code)

    def ahead(*args: jax.Array) -> list[jax.Array]:
        def iteration(state: list[jax.Array], _: None) -> tuple[list[Any], list[Any]]:
            results = function(*args[:fixed], *state)
            return results[:carried], results[carried:]

        state, stacks = jax.lax.scan(iteration, list(args[fixed:]), length=loop.length)
        return [
            with_type(x, atom.aval) for x, atom in zip(state + stacks, body.outputs, strict=True)
        ]

    return _as_op(ahead, operands, loop)


def _as_op(function: Any, operands: Sequence[Atom], like: Loop | Op) -> Op:
    (eqn,) = jax.make_jaxpr(jax.jit(function))(*(struct(atom.aval) for atom in operands)).eqns
    outputs = tuple(Var(var.aval) for var in eqn.outvars)
    return Op(Operation(eqn), tuple(operands), outputs, like.origin)


def _split_counters(loop: Loop) -> Loop:
    """Splits each batch-independent counter out of the scan over layers that advances it."""
    roots = [result.value for result in loop.carries.values() if not _is_float(result.value)]
    update = set(needed(loop.ops, roots, effects=False))
    read = {*variables(roots), *(var for op in update for var in variables(op.inputs))}
    batch = dependents(loop.ops, loop.sliced)
    ops: list[Op] = []
    for op in loop.ops:
        is_scan = isinstance(op, Op) and op.primitive is primitives.scan_p
        if is_scan and op in update and not op.effects:
            outputs = list(op.outputs)
            for position, var in enumerate(op.outputs):
                if var in read and var in batch and not _is_float(var):
                    alone = only_results(op, [var])
                    if batch.isdisjoint(free_variables(alone)):
                        ops += alone
                        outputs[position] = Var(var.aval)
                        batch.remove(var)
            op = replace(op, outputs=tuple(outputs))
        ops.append(op)
    return replace(loop, ops=tuple(ops))


def _is_float(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)
