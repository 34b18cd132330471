"""Lets the planner cut a model that runs inside a loop over tokens.

Such a loop becomes outer code, as it does when its body is marked. Each stretch of ops between loop
boundaries is then shown to the planner as a micro-batch loop, and put back once it has its stages.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Var, primitives

from jipu.frontend import scans, whiles
from jipu.frontend.token_loops import with_token_loops
from jipu.ir.convert import emit, from_jaxpr, identity_op, traced
from jipu.ir.cost import has_contraction, work
from jipu.ir.ops import (
    Loop,
    Node,
    Op,
    Order,
    Region,
    Result,
    carrying_loop,
    dependents,
    free_variables,
    is_outer_loop,
    is_pipeline,
)
from jipu.passes.partition.dead_code import eliminate_dead_code
from jipu.planner.layers import is_over_layers


@dataclass(frozen=True, eq=False)
class Stretch(Loop):
    """Stands for ops of a token loop. Its binders and results are the outer values themselves."""

    repeats: int = 1  # how often a micro-batch runs them


def with_stretches(region: Region) -> Region:
    """Returns `region` with its token loops opened, and a `Stretch` for each run of their ops."""
    return _stretched(eliminate_dead_code(with_token_loops(_opened(region))), frozenset(), 0, 1)


def _opened(region: Region) -> Region:
    nodes = []
    for node in region.ops:
        if is_outer_loop(node):
            node = node.map_body(_opened)
        elif isinstance(node, Loop) and node.objective is None:
            batch, total = dependents(node.ops, node.sliced), sum(map(_flops, node.ops))
            # A loop that is only one of many layers, as in a deep RNN, stays one op.
            loops = {op for op in node.ops if _is_loop(op, batch) and 2 * _flops(op) > total}
            with node.context():
                ops = [new for op in node.ops for new in (_as_loop(op) if op in loops else [op])]
            node = replace(node, ops=tuple(ops))
        nodes.append(node)
    return replace(region, ops=tuple(nodes))


def _is_loop(op: Op, batch: set[Var]) -> bool:
    is_scan = op.primitive is primitives.scan_p and not is_over_layers(op, batch)
    return op.stage is None and (is_scan or op.primitive is primitives.while_p)


def _flops(op: Op) -> int:
    return sum(work([op])[:2]) * (
        whiles.ASSUMED_ITERATIONS if op.primitive is primitives.while_p else 1
    )


def _as_loop(op: Op) -> list[Any]:
    eqn, is_while = op.operation.eqn, op.primitive is primitives.while_p
    form = whiles if is_while else scans
    fields: dict[str, Any] = {"origin": op.origin, "phase": op.phase}
    before, state = emit(lambda *args: form.initial_state(eqn, *args), op.inputs, **fields)
    body = from_jaxpr(traced(form.one_iteration, eqn, (*op.inputs, *state)))
    body = replace(body, ops=tuple(replace(each, phase=op.phase) for each in body.ops))
    outputs = tuple(Var(atom.aval) for atom in body.outputs)
    length = op.params.get("length", whiles.ASSUMED_ITERATIONS)
    order = Order.CONDITIONAL if is_while else Order.SEQUENTIAL
    loop = carrying_loop((*op.inputs, *state), body, outputs, length, op.origin, order)
    results = zip(outputs[len(outputs) - len(op.outputs) :], op.outputs, strict=True)
    return [*before, loop, *(identity_op(value, var, **fields) for value, var in results)]


def _stretched(
    region: Region, varying: Collection[Var], micro_batches: int, repeats: int
) -> Region:
    """Wraps each run of ops that holds a contraction in a `Stretch`.

    `varying` holds the inputs that are not weights. Outside generation, `micro_batches` is 0 and
    nothing is wrapped.
    """
    varying, nodes = dependents(region.ops, varying), list[Node]()
    for kind, group in itertools.groupby(region.ops, type):
        run: list[Any] = list(group)
        if kind is Loop:
            nodes += (_inside(loop, varying, micro_batches, repeats) for loop in run)
        elif micro_batches and any(map(has_contraction, run)):
            read = free_variables(region.ops[region.ops.index(run[-1]) + 1 :], region.outputs)
            nodes.append(_stretch(run, varying, set(read), micro_batches, repeats))
        else:
            nodes += run
    return replace(region, ops=tuple(nodes))


def _inside(loop: Loop, varying: Collection[Var], micro_batches: int, repeats: int) -> Loop:
    if is_pipeline(loop):
        return loop
    own = {
        *loop.carries,
        *(b for b, x in loop.operands.items() if isinstance(x, Var) and x in varying),
    }
    counts = (loop.length, repeats) if loop.in_flight else (micro_batches, repeats * loop.length)
    return loop.map_body(lambda body: _stretched(body, own, *counts))


def _stretch(
    ops: Sequence[Op], varying: Collection[Var], read: set[Var], micro_batches: int, repeats: int
) -> Stretch:
    inputs = tuple(free_variables(ops))
    results = tuple(Result(var, "last", var) for op in ops for var in op.outputs if var in read)
    sliced = frozenset(var for var in inputs if var in varying)
    origin = ops[0].origin
    return Stretch(
        inputs, inputs, tuple(ops), results, micro_batches, origin, sliced=sliced, repeats=repeats
    )
