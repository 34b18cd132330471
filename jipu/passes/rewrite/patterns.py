"""Lists the peephole rewrites, and applies them to pairs of a producer and its only consumer.

The pattern "in_place" changes no op, so it is not here: it lets a task's results take over the
memory of its inputs (`Program.reuse`).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

from jax.extend.core import Var

from jipu.ir.ops import Atom, Loop, Node, Op, Region, is_pipeline, variables
from jipu.passes.rewrite.casts import expand_cast, slice_cast
from jipu.passes.rewrite.extended import check_plain, with_plain_arrays

Rewrite: TypeAlias = Callable[[Op, Op], list[Op] | None]

REWRITES: dict[str, Rewrite] = {"expand_cast": expand_cast, "slice_cast": slice_cast}


def rewrite(region: Region, patterns: Collection[str]) -> Region:
    """Returns the partitioned `region` with the rewrites named in `patterns` applied."""
    chosen = [function for name, function in REWRITES.items() if name in patterns]
    region = _without_extended_dtypes(region, "jipu.jit")
    return replace(region, ops=_rewritten(region.ops, region.outputs, chosen)) if chosen else region


def _without_extended_dtypes(region: Region, name: str) -> Region:
    """Removes extended dtypes from outer code. A loop keeps its own until it is differentiated."""
    check_plain((*region.inputs, *region.outputs), name)
    plain: dict[Var, Var] = {}
    nodes = []
    for node in region.ops:
        if is_pipeline(node):
            check_plain((*node.inputs, *node.outputs), "a micro-batch loop", node.origin.source)
        elif isinstance(node, Loop):
            node = node.map_body(
                lambda body: _without_extended_dtypes(body, "a scan across stages")
            )
        else:
            node = with_plain_arrays(node, plain)
        nodes.append(node)
    return replace(region, ops=tuple(nodes))


def _rewritten(
    nodes: Sequence[Node], results: Sequence[Atom], rewrites: Sequence[Rewrite]
) -> tuple[Node, ...]:
    reads = Counter(variables([*results, *(atom for node in nodes for atom in node.inputs)]))
    made_by: dict[Var, Op] = {}  # of the values that are read just once
    done: dict[Node, None] = {}
    for node in nodes:
        new: Sequence[Node] = [node]
        if isinstance(node, Loop):
            new = [replace(node, ops=_rewritten(node.ops, node.roots, rewrites))]
        elif node.inputs and isinstance(node.inputs[0], Var) and node.inputs[0] in made_by:
            first = made_by[node.inputs[0]]
            if _place(first) == _place(node):
                swapped = next(filter(None, (each(first, node) for each in rewrites)), None)
                if swapped:
                    del done[first]
                    new = swapped
        done.update(dict.fromkeys(new))
        if isinstance(last := new[-1], Op):
            made_by.update((var, last) for var in last.outputs if reads[var] == 1)
    return tuple(done)


def _place(op: Op) -> tuple[object, ...]:
    return op.stage, op.checkpoint, op.transposed
