"""Inlines `cond`s and splits scans that hide how arrays are read, so the arrays can be split."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Var, primitives

from jipu import compat
from jipu.frontend.layers import cut_scan
from jipu.ir.ops import Node, Op, Region, is_outer_loop, is_pipeline, variables
from jipu.passes.partition.branches import can_inline, inlined_branches
from jipu.passes.split.propagate import Propagation


def propagated(
    region: Region, constants: Mapping[Var, Any], successors: Sequence[tuple[Var, Var]]
) -> tuple[Region, Propagation]:
    """Returns `region` with such control flow opened, and the decisions for that."""
    while True:
        decided = Propagation(region, constants, successors)
        if (opened := _opened(region, decided)) is region:
            return region, decided
        region = opened


def _opened(region: Region, decided: Propagation) -> Region:
    """Returns `region` itself if there is nothing to open."""
    nodes, narrowed = list[Node](), decided.survey.narrowed
    for node in region.ops:
        if is_outer_loop(node) and (ops := _opened(node.body, decided).ops) != node.ops:
            node = replace(node, ops=ops)
        elif is_pipeline(node) and not narrowed.keys().isdisjoint(node.ops):
            ops = tuple(new for op in node.ops for new in narrowed.get(op, [op]))
            node = replace(node, ops=ops)
        nodes += (_open(node, decided) if isinstance(node, Op) else None) or [node]
    return region if tuple(nodes) == region.ops else replace(region, ops=tuple(nodes))


def _open(op: Op, decided: Propagation) -> list[Op] | None:
    if decided.survey.narrowed or op.stage or op.effects:  # narrowing may change the cuts
        return decided.survey.narrowed.get(op)
    cut = [var for var in variables(op.inputs) if var in decided.cuts]
    if cut and can_inline(op):
        return inlined_branches(op)
    if op.primitive is primitives.scan_p and op not in decided.plans:
        # A scan over the layers of a stack visits their IPUs in turn.
        stacks = variables(op.inputs[sum(compat.scan_layout(op.params)) :])
        for cuts in (decided.cuts[var] for var in stacks if var in decided.cuts):
            if cuts.axis == 0:
                parts = [(stop - start, stage) for start, stop, stage in cuts.by_ipu().pieces]
                return cut_scan(op, parts[:: -1 if op.params["reverse"] else 1])
    return None
