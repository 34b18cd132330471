"""Eliminates dead code, also inside loops, so that it costs no stage, transfer or backward pass."""

from __future__ import annotations

from dataclasses import replace

from jax.extend.core import Var
from jax.lax import reshape_p

from jipu.frontend.rules import has_custom_rule
from jipu.ir.convert import zeros_ops
from jipu.ir.ops import (
    Atom,
    Loop,
    Node,
    Op,
    Order,
    Region,
    Result,
    free_variables,
    is_outer_loop,
    needed,
    variables,
)


def eliminate_dead_code(region: Region) -> Region:
    """Returns `region` without what no output or effect needs."""
    live = set(variables(region.outputs))
    kept: list[Node] = []
    for node in reversed(region.ops):
        if live.isdisjoint(node.outputs) and not node.effects:
            continue
        if isinstance(node, Loop):
            node, zeros = _live_loop(node, live)
            kept += reversed(zeros)
        live.update(variables(node.inputs))
        kept.append(node)
    return replace(region, ops=tuple(reversed(kept)))


def with_batches_in_place(region: Region) -> Region:
    """Hands each micro-batch loop the batch itself, since reshaping it in a task would copy it."""
    reshaped: dict[Var, Atom] = {}
    nodes: list[Node] = []
    for node in region.ops:
        if is_outer_loop(node):
            node = node.map_body(with_batches_in_place)
        elif isinstance(node, Loop):
            pairs = zip(node.inputs, node.binders, strict=True)
            inputs = (reshaped.get(x, x) if b in node.sliced else x for x, b in pairs)
            node = replace(node, inputs=tuple(inputs))
        elif node.primitive is reshape_p and node.params["dimensions"] is None:
            reshaped.update(zip(node.outputs, variables(node.inputs), strict=False))
        nodes.append(node)
    return eliminate_dead_code(replace(region, ops=tuple(nodes)))


def _live_loop(loop: Loop, live: set[Var]) -> tuple[Loop, list[Op]]:
    """Returns `loop` without dead code, and ops that zero the gradients of unread parameters."""
    results = _wanted_results(loop, live)
    # Under differentiation a custom rule replaces its function, and may have effects of its own.
    has_rule = loop.objective is not None and any(
        has_custom_rule(op.operation.eqn) for op in loop.ops
    )
    objective = loop.objective if has_rule or any(r.is_gradient for r in results) else None
    loop = replace(loop, results=tuple(results), objective=objective).map_body(eliminate_dead_code)
    read = {*free_variables(loop.ops, loop.roots), *loop.carries}
    unread = [result for result in results if result.is_gradient and result.value not in read]
    live_part = loop.bound_to(
        {binder: x for binder, x in loop.operands.items() if binder in read},
        results=tuple(result for result in results if result not in unread),
    )
    return live_part, [op for r in unread for op in zeros_ops(r.output, origin=loop.origin)]


def _wanted_results(loop: Loop, live: set[Var]) -> list[Result]:
    """Returns the `live` results, and the state that later iterations need for them."""
    wanted = {result for result in loop.results if result.output in live}
    wanted.update(loop.results[:1] if loop.order is Order.CONDITIONAL else ())
    while unwanted := {var: r for var, r in loop.carries.items() if r not in wanted}:
        roots = replace(loop, results=tuple(wanted)).roots
        read = unwanted.keys() & free_variables(needed(loop.ops, roots), roots)
        if not read:
            break
        wanted.update(unwanted[var] for var in read)
    return [result for result in loop.results if result in wanted]
