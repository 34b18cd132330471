"""Eliminates dead code, also inside loops, so that it costs no stage, transfer or backward pass."""

from __future__ import annotations

from collections.abc import Sequence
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
    Region,
    Result,
    Scan,
    free_variables,
    needed,
    variables,
)


def eliminate_dead_code(region: Region) -> Region:
    live = set(variables(region.outputs))
    kept: list[Node] = []
    for node in reversed(region.ops):
        if live.isdisjoint(node.outputs) and not node.effects:
            continue
        if isinstance(node, Loop):
            node, zeros = _live_loop(node, live)
            kept += reversed(zeros)
        elif isinstance(node, Scan):
            node = _live_scan(_without_idle_carries(node, live))
        live.update(variables(node.inputs))
        kept.append(node)
    return replace(region, ops=tuple(reversed(kept)))


def with_batches_in_place(region: Region) -> Region:
    """Hands each micro-batch loop the batch itself, since reshaping it in a task would copy it."""
    reshaped: dict[Var, Atom] = {}
    nodes: list[Node] = []
    for node in region.ops:
        if isinstance(node, Scan):
            node = replace(node, body=with_batches_in_place(node.body))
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
    has_rule = any(has_custom_rule(op.operation.eqn) for op in loop.ops)
    objective = loop.objective if has_rule or any(r.is_gradient for r in results) else None
    loop = replace(loop, results=tuple(results), objective=objective)
    ops = needed(loop.ops, loop.roots)
    read = {*free_variables(ops, loop.roots), *loop.carries}
    unread = [result for result in results if result.is_gradient and result.value not in read]
    bound = [
        (x, binder) for x, binder in zip(loop.inputs, loop.binders, strict=True) if binder in read
    ]
    live_part = replace(
        loop,
        inputs=tuple(x for x, _ in bound),
        binders=tuple(binder for _, binder in bound),
        ops=tuple(ops),
        results=tuple(result for result in results if result not in unread),
    )
    return live_part, [op for r in unread for op in zeros_ops(r.output, origin=loop.origin)]


def _wanted_results(loop: Loop, live: set[Var]) -> list[Result]:
    """Returns the `live` results, and the state that later micro-batches need for them."""
    wanted = {result for result in loop.results if result.output in live}
    while unwanted := {var: r for var, r in loop.carries.items() if r not in wanted}:
        roots = replace(loop, results=tuple(wanted)).roots
        read = unwanted.keys() & free_variables(needed(loop.ops, roots), roots)
        if not read:
            break
        wanted.update(unwanted[var] for var in read)
    return [result for result in loop.results if result in wanted]


def _without_idle_carries(scan: Scan, live: set[Var]) -> Scan:
    """Keeps the carried values that are `live` afterwards, or that a later iteration needs."""
    body, fixed = scan.body, len(scan.inputs) - len(scan.outputs)
    kept = {i for i, var in enumerate(scan.outputs) if var in live or (scan.is_while and not i)}
    while len(kept) < len(scan.outputs):
        roots = [body.outputs[i] for i in kept]
        read = set(free_variables(needed(body.ops, roots), roots))
        if not (more := {i for i, var in enumerate(body.inputs[fixed:]) if var in read} - kept):
            break
        kept |= more

    def chosen(atoms: Sequence[Atom], whole: int = 0) -> tuple[Atom, ...]:
        return (*atoms[:whole], *(atoms[whole + i] for i in sorted(kept)))

    body = Region(chosen(body.inputs, fixed), body.ops, chosen(body.outputs))
    return replace(scan, inputs=chosen(scan.inputs, fixed), outputs=chosen(scan.outputs), body=body)


def _live_scan(scan: Scan) -> Scan:
    body = eliminate_dead_code(scan.body)
    read = set(free_variables(body.ops, body.outputs))
    fixed = len(body.inputs) - len(body.outputs)
    kept = [i for i, var in enumerate(body.inputs) if i >= fixed or var in read]
    body = replace(body, inputs=tuple(body.inputs[i] for i in kept))
    return replace(scan, inputs=tuple(scan.inputs[i] for i in kept), body=body)
