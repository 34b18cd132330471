"""Traces an updated array, such as a KV cache after a write, back to the original array."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.convert import from_jaxpr, is_identity
from jipu.ir.ops import Atom, Node, Op, is_outer_loop, producers, variables
from jipu.ir.primitives import UPDATES
from jipu.ir.slicing import slices_taken


def updated_value(value: Atom, made_by: Mapping[Var, Node]) -> Var | None:
    """Returns the variable that `value` is a partial update of, or None.

    That variable has the same shape and dtype, and no node in `made_by` produces it.
    """
    pending = [var for var in variables([value]) if var in made_by]
    seen = set(pending)
    while pending:
        var = pending.pop()
        if var not in made_by:
            return var
        for source in variables(_sources(var, made_by)):
            if source not in seen and _is_alike(source, var):
                seen.add(source)
                pending.append(source)
    return None


def updated_operands(scan: Op) -> dict[int, int]:
    """Maps the position of each of a scan's `ys` that updates one of its `xs` to that operand's."""
    constants, carried = compat.scan_layout(scan.params)
    body = from_jaxpr(scan.params["jaxpr"])
    made_by = producers(body.ops)
    entries = {var: i for i, var in enumerate(body.inputs) if i >= constants + carried}
    pairs = {}
    for position, value in list(enumerate(body.outputs))[carried:]:
        if (source := updated_value(value, made_by)) in entries:
            pairs[position] = entries.pop(source)
    return pairs


def passes_on(op: Op) -> bool:
    """Returns whether the one result of `op` is its operand."""
    return is_identity(op) or (op.primitive.name == "optimization_barrier" and not op.inputs[1:])


def _sources(var: Var, made_by: Mapping[Var, Node]) -> Iterator[Atom]:
    node = made_by[var]
    position = node.outputs.index(var)
    if is_outer_loop(node):
        yield node.operands[node.results[position].replaces]
    elif not isinstance(node, Op):
        return
    elif node.primitive.name in UPDATES or passes_on(node):
        yield node.inputs[0]
    elif node.primitive.name == "select_n":
        yield from node.inputs[1:]
    elif node.primitive is primitives.scan_p:
        if (operand := updated_operands(node).get(position)) is not None:
            yield node.inputs[operand]
    elif node.primitive is primitives.concatenate_p:
        yield from _whole_behind(node.inputs[0], made_by)


def _whole_behind(piece: Atom, made_by: Mapping[Var, Node]) -> Iterator[Var]:
    """Yields the array that `piece` is an updated slice of."""
    is_made = isinstance(piece, Var) and piece in made_by
    for source in variables(_sources(piece, made_by) if is_made else ()):
        if isinstance(op := made_by.get(source), Op):
            yield from (part.whole for var, part in slices_taken(op) if var is source)


def _is_alike(one: Var, other: Var) -> bool:
    return (one.aval.shape, one.aval.dtype) == (other.aval.shape, other.aval.dtype)
