"""Tells weights from optimizer state and batches, by what the step does with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from jipu.frontend.step import Step
from jipu.ir.cost import has_contraction
from jipu.ir.ops import (
    Loop,
    Node,
    Op,
    Region,
    dependents,
    is_outer_loop,
    is_pipeline,
    pipelines,
    readers,
    variables,
    walk,
)


def argument_roles(step: Step) -> tuple[dict[Var, str], dict[int, int]]:
    """Returns each argument's role, and the pairs of positions that `successors` finds.

    A "weight" is read by the model and is not cut into micro-batches. "state" comes back
    updated, though the model never reads it. The rest is "input".
    """
    pairs = successors(step)
    has_loop = bool(pipelines(step.region.ops))
    whole, cut = _read_by_model(step.region, has_loop)
    updated = {step.arguments[position] for position in pairs.values()}
    # With neither a loop nor an update to tell, the batch is the last of several arguments.
    args = step.in_tree.unflatten(step.arguments)[0]
    batch = set(jax.tree.leaves(args[-1:] if len(args) > 1 else ()))

    generates = any(isinstance(node, Loop) and node.in_flight for node in walk(step.region.ops))
    is_training = any(isinstance(op, Op) and op.transposed for op in walk(step.region.ops))
    if not has_loop and not is_training and updated <= batch & whole:
        updated = set()  # a model's result is merely shaped like its input

    def role(var: Var) -> str:
        if generates and not has_loop:  # what comes back is a cache, and no weight
            return "weight" if var in whole and var not in updated | batch else "input"
        if var in whole and var not in cut:
            is_weight = var in updated or (not updated and var not in batch)
            return "weight" if has_loop or is_weight else "input"
        return "state" if var in updated and var not in cut else "input"

    return {var: role(var) for var in step.arguments}, pairs


def _read_by_model(region: Region, has_loop: bool) -> tuple[set[Var], set[Var]]:
    """Returns the values that reach the model unsplit, and those split into micro-batches.

    Optimizer state reaches a later loop too, but only through an update with an earlier loop's
    gradients, which does not count.
    """
    updates = dependents(region.ops, (var for node in region.ops for var in _gradients(node)))
    whole: set[Var] = set()
    cut: set[Var] = set()
    for node in reversed(region.ops):
        if isinstance(node, Op):
            if not whole.isdisjoint(node.outputs) and updates.isdisjoint(node.outputs):
                whole.update(variables(node.inputs))
            if not cut.isdisjoint(node.outputs):
                cut.update(variables(node.inputs))
            # With no loop to say so, the model is what leads up to a matmul or convolution.
            if not has_loop and has_contraction(node):
                whole.update(variables(node.inputs))
            continue
        inner = set(node.binders) - node.sliced, set(node.sliced)
        inner = inner if is_pipeline(node) else _read_by_model(node.body, has_loop)
        for reached, inside in zip((whole, cut), inner, strict=True):
            reached.update(variables(x for binder, x in node.operands.items() if binder in inside))
    return whole, cut


def _gradients(node: Node) -> list[Var]:
    if is_outer_loop(node):
        return list(node.outputs) if any(map(_gradients, node.ops)) else []
    return [r.output for r in node.results if r.is_gradient] if isinstance(node, Loop) else []


def successors(step: Step) -> dict[int, int]:
    """Maps the position of each result that is an argument's next value to that argument's.

    It pairs the largest subtrees of the arguments and results that have the same structure and
    types. Weights and their moving average match in both, so the dataflow decides too.
    """
    results: dict[Any, list[range]] = {}
    for tree, span in _subtrees(step.out_tree, 0):
        results.setdefault(_shape_of(tree, span, step.region.outputs), []).append(span)
    found: dict[int, int] = {}
    paired: set[int] = set()
    read_at = readers(step.region.ops)
    for tree, span in _subtrees(step.in_tree, 0):
        if span and span.start not in paired:
            alike = results.get(_shape_of(tree, span, step.arguments), [])
            free = [other for other in alike if found.keys().isdisjoint(other)]
            nearest = _nearest(step.arguments[span.start], step.region, read_at) if free else []
            nearest = [position for position in nearest if position not in found]
            if chosen := next((x for x in free if not nearest or x.start in nearest), None):
                found.update(zip(chosen, span, strict=True))
                paired.update(span)
    return found


def _nearest(argument: Var, region: Region, read_at: dict[Var, list[int]]) -> list[int]:
    """Returns the positions of the results that could be the next value of `argument`.

    Those are the argument itself, and the nearest results of its type that outer code computes from
    it.
    """
    kind = argument.aval.shape, argument.aval.dtype
    alike = [
        (position, atom)
        for position, atom in enumerate(region.outputs)
        if isinstance(atom, Var) and (atom.aval.shape, atom.aval.dtype) == kind
    ]
    frontier, seen = {argument}, {argument}
    while frontier and not any(var in frontier and var is not argument for _, var in alike):
        reached: set[Var] = set()
        for node in (region.ops[at] for var in frontier for at in read_at.get(var, ())):
            if isinstance(node, Op):
                reached.update(node.outputs)
            elif is_outer_loop(node):
                carried = ((node.operands[var], r.output) for var, r in node.carries.items())
                reached.update(
                    new for old, new in carried if frontier.intersection(variables([old]))
                )
        frontier = reached - seen
        seen |= frontier
    return [position for position, var in alike if var in seen]


def _subtrees(tree: Any, start: int) -> Iterator[tuple[Any, range]]:
    yield tree, range(start, start + tree.num_leaves)
    for child in tree.children():
        yield from _subtrees(child, start)
        start += child.num_leaves


def _shape_of(tree: Any, span: range, atoms: Sequence[Any]) -> Any:
    return tree.num_nodes, tuple((atoms[i].aval.shape, atoms[i].aval.dtype) for i in span)
