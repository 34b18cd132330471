"""Stacks in a loop across stages: a stage gets its weights before the loop, and carries its cache.

Otherwise every trip would deal the stacks out and put them together again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Var

from jipu.ir.convert import is_identity
from jipu.ir.forwarding import (
    forward_slices,
    in_pieces,
    join_ops,
    joined_arrays,
    marked_pieces,
    written_cuts,
)
from jipu.ir.ops import (
    Atom,
    Loop,
    Node,
    Op,
    Region,
    Scan,
    free_variables,
    needed,
    rewire,
    substitute,
    variables,
    walk,
)
from jipu.ir.stacks import Cuts, collect
from jipu.passes.partition.in_place import with_updates_in_place
from jipu.passes.partition.prune import prune
from jipu.passes.partition.stacks import find_stacks, split_stacks


def split_all_stacks(region: Region) -> Region:
    """`split_stacks`, which also reaches into the loops that hold no schedule."""
    if not any(map(_is_rolled, walk(region.ops))):
        return with_updates_in_place(split_stacks(region))
    return with_updates_in_place(prune(_tidied(split_stacks(prune(_split_region(region))))))


def _is_rolled(node: Node) -> bool:
    return isinstance(node, Scan) and not any(isinstance(n, Loop) for n in walk(node.body.ops))


def _split_region(region: Region) -> Region:
    nodes: list[Node] = []
    for node in region.ops:
        if isinstance(node, Scan):
            node = replace(node, body=_split_region(node.body))
        nodes += _split_scan(node) if isinstance(node, Scan) and _is_rolled(node) else [node]
    return forward_slices(replace(region, ops=tuple(nodes)))


def _split_scan(scan: Scan) -> list[Node]:
    """The scan, between ops that slice its operands and join its results."""
    before: list[Op] = []
    after: list[Op] = []
    scan = replace(scan, body=_without_dead_ops(scan.body))
    for position in reversed(range(len(scan.outputs))):
        if cuts := written_cuts(scan.body.outputs[position], scan.body.ops):
            scan = _carry_pieces(scan, position, cuts, before, after)
    scan = _read_pieces(scan, before)
    return [*before, scan, *after]


def _carry_pieces(scan: Scan, position: int, cuts: Cuts, before: list[Op], after: list[Op]) -> Scan:
    """`scan`, carrying the pieces of one value in its place, unless something needs it whole."""
    body, origin = scan.body, scan.origin
    at = len(body.inputs) - len(body.outputs) + position
    whole, initial = body.inputs[at], scan.inputs[at]
    others = _spliced(body.outputs, position, ())
    split = in_pieces(body.ops, whole, body.outputs[position], others, cuts, origin=origin)
    if split is None or not isinstance(initial, Var):
        return scan
    ops, binders, nexts = split
    finals = [Var(binder.aval) for binder in binders]
    outputs = _spliced(body.outputs, position, nexts)
    body = Region(_spliced(body.inputs, at, binders), tuple(ops), outputs)
    inputs = _spliced(scan.inputs, at, marked_pieces(initial, cuts, before, origin=origin))
    after += join_ops(finals, cuts.axis, scan.outputs[position], origin=origin)
    return replace(scan, inputs=inputs, outputs=_spliced(scan.outputs, position, finals), body=body)


def _read_pieces(scan: Scan, before: list[Op]) -> Scan:
    """`scan`, with an operand for each piece of the stacks that no trip changes."""
    body, fixed = scan.body, len(scan.inputs) - len(scan.outputs)
    operands = dict(zip(body.inputs[:fixed], scan.inputs, strict=False))
    whole = [binder for binder, atom in operands.items() if isinstance(atom, Var)]
    stacks, rewritten = find_stacks([op for op in body.ops if isinstance(op, Op)], whole, ())
    for binder, stack in stacks.items():
        pieces = marked_pieces(operands[binder], stack.cuts, before, origin=scan.origin)
        operands.update(zip(stack.pieces.values(), pieces, strict=True))
    ops = tuple(new for node in body.ops for new in rewritten.get(node, [node]))
    body = _without_dead_ops(replace(body, ops=ops))
    read = set(free_variables(body.ops, body.outputs))
    operands = {binder: atom for binder, atom in operands.items() if binder in read}
    body = replace(body, inputs=(*operands, *body.inputs[fixed:]))
    return replace(scan, inputs=(*operands.values(), *scan.inputs[fixed:]), body=body)


def _tidied(region: Region) -> Region:
    """Loops read past the ops that only pass a value on, since a task would copy it. What they
    leave on several IPUs stays there, as one stack."""
    joined, passed = joined_arrays(region.ops), dict[Var, Atom]()
    nodes: list[Node] = []
    for node in region.ops:
        if isinstance(node, Scan):
            node = replace(rewire(node, passed), body=_tidied(_past_marks(node.body)))
        elif isinstance(node, Op) and is_identity(node):
            (passed[node.outputs[0]],) = substitute(node.inputs, passed)
        elif (
            isinstance(node, Op)
            and _is_joined_after_loop(node, nodes)
            and node.outputs[0] in joined
        ):
            cuts = joined[node.outputs[0]]
            pieces = dict(zip((start for start, *_ in cuts.pieces), node.inputs, strict=True))
            nodes += collect(pieces, cuts, node.outputs[0], node.origin)
            continue
        nodes.append(node)
    return replace(region, ops=tuple(nodes))


def _past_marks(body: Region) -> Region:
    """A result that is made on its stage needs no op to say so, which might cost a call."""
    makers = {var: op for op in body.ops if isinstance(op, Op) for var in op.outputs}

    def made(atom: Atom) -> Atom:
        op = makers.get(atom) if isinstance(atom, Var) else None
        if op and op.stage and is_identity(op) and isinstance(source := op.inputs[0], Var):
            is_alike = source in makers and source.aval == atom.aval
            return made(source) if is_alike and makers[source].stage == op.stage else atom
        return atom

    return replace(body, outputs=tuple(map(made, body.outputs)))


def _is_joined_after_loop(op: Op, earlier: Sequence[Node]) -> bool:
    if op.primitive.name != "concatenate" or op.stage is not None:
        return False
    finals = {var for node in earlier if isinstance(node, Scan) for var in node.outputs}
    return finals.issuperset(variables(op.inputs))


def _without_dead_ops(region: Region) -> Region:
    return replace(region, ops=tuple(needed(region.ops, region.outputs)))


def _spliced(items: Sequence[Any], position: int, new: Sequence[Any]) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position + 1 :])
