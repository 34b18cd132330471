"""Finds the array that a value is an updated version of, as a cache's next value is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.convert import from_jaxpr, is_identity
from jipu.ir.ops import Atom, Node, Op, Scan, producers, variables
from jipu.ir.primitives import UPDATES
from jipu.ir.slicing import slices_taken


def updated_value(value: Atom, makers: Mapping[Var, Node]) -> Var | None:
    """The variable of its type, from outside `makers`, that `value` is but for some entries."""
    pending = [var for var in variables([value]) if var in makers]
    seen = set(pending)
    while pending:
        var = pending.pop()
        if var not in makers:
            return var
        for source in variables(_sources(var, makers)):
            if source not in seen and _is_alike(source, var):
                seen.add(source)
                pending.append(source)
    return None


def updated_operands(scan: Op) -> dict[int, int]:
    """For each of the `ys` of a `lax.scan` that is one of its `xs` updated, both positions."""
    constants, carried = compat.scan_layout(scan.params)
    body = from_jaxpr(scan.params["jaxpr"])
    makers = producers(body.ops)
    entries = {var: i for i, var in enumerate(body.inputs) if i >= constants + carried}
    pairs = {}
    for position, value in list(enumerate(body.outputs))[carried:]:
        if (source := updated_value(value, makers)) in entries:
            pairs[position] = entries.pop(source)
    return pairs


def passes_on(op: Op) -> bool:
    """Returns whether the one result of `op` is its operand."""
    return is_identity(op) or (op.primitive.name == "optimization_barrier" and not op.inputs[1:])


def _sources(var: Var, makers: Mapping[Var, Node]) -> Iterator[Atom]:
    node = makers[var]
    position = node.outputs.index(var)
    if isinstance(node, Scan):
        yield node.inputs[position - len(node.outputs)]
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
        yield from _whole_behind(node.inputs[0], makers)


def _whole_behind(piece: Atom, makers: Mapping[Var, Node]) -> Iterator[Var]:
    """The array that `piece` is an updated slice of."""
    is_made = isinstance(piece, Var) and piece in makers
    for source in variables(_sources(piece, makers) if is_made else ()):
        if isinstance(op := makers.get(source), Op):
            yield from (part.whole for var, part in slices_taken(op) if var is source)


def _is_alike(one: Var, other: Var) -> bool:
    return (one.aval.shape, one.aval.dtype) == (other.aval.shape, other.aval.dtype)
