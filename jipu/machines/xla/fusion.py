"""Predicts which of a task's values XLA's CPU compiler stores, and in what order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jipu.ir.primitives import CHEAP, COPIES, ELEMENTWISE, REDUCTIONS, REORDERING, UPDATES
from jipu.machines.flat import Flat, FlatOp
from jipu.machines.xla.expansion import expanded

_REPEATABLE = CHEAP | REORDERING | (COPIES - {"gather", "concatenate"})
FUSIBLE = ELEMENTWISE | REORDERING | COPIES


class Fused(NamedTuple):
    """Describes a fusion by its root op and the stored values that it reads."""

    node: FlatOp
    reads: set[int]


def fuse(flat: Flat, sizes: list[int]) -> tuple[list[Fused], list[int]]:
    """Returns the fusions in program order, and the task's outputs.

    The buffers that XLA adds are new values, whose sizes are appended to `sizes`.
    """
    nodes, outputs = expanded(flat, sizes)
    broadcast = {node.outputs[0] for node in nodes if node.name == "broadcast_in_dim"}
    stored = set(outputs)  # values that something reads from memory
    loops: dict[int, set[int]] = defaultdict(set)  # the fused ops that could compute a value inline
    spread_out: set[int] = set()  # values whose elements such a loop reads many times
    summed: dict[int, list[int]] = defaultdict(list)
    fused: dict[int, Fused] = {}
    for position, node in reversed(list(enumerate(nodes))):
        hosts = set().union(*(loops[value] for value in node.outputs))
        sums = [reader for value in node.outputs for reader in summed[value]]
        is_stored = not stored.isdisjoint(node.outputs)
        if node.name == "mul" and len(sums) == 1 and not (hosts or is_stored):
            fused[sums[0]].reads.update(node.inputs)  # a sum of products is one library call
            stored.update(node.inputs)
            continue
        is_stored |= bool(sums) or node.name not in FUSIBLE
        if node.name not in _REPEATABLE:
            is_stored |= len(hosts) > 1 or not spread_out.isdisjoint(node.outputs)
        if is_stored:
            fused[position] = Fused(node, set())
            # A stored value is computed again only where that reads no more than loading it.
            read = sum(sizes[value] for value in set(node.inputs) - broadcast)
            repeats = node.name in _REPEATABLE and read <= 1.01 * sizes[node.outputs[0]]
            hosts = {position, *hosts} if repeats else {position}
        for host in hosts:
            if host != position:
                fused[host].reads.difference_update(node.outputs)
            fused[host].reads.update(node.inputs)
        if node.name in FUSIBLE or node.name in UPDATES:
            for value in node.inputs:
                loops[value] |= hosts
            if node.name == "broadcast_in_dim" or not spread_out.isdisjoint(node.outputs):
                spread_out.update(node.inputs)
            stored.update(node.inputs[:1] if node.name in UPDATES else ())
        elif node.name in REDUCTIONS:
            for value in node.inputs:
                summed[value].append(position)
        else:
            stored.update(node.inputs)
    return list(reversed(fused.values())), outputs


def by_depth(fused: Sequence[Fused]) -> list[Fused]:
    """Orders fusions as a breadth-first scheduler does: each runs once its operands exist."""
    depths: dict[int, int] = {}
    order = []
    for each in fused:
        order.append(depth := 1 + max((depths.get(value, 0) for value in each.reads), default=0))
        depths.update(dict.fromkeys(each.node.outputs, depth))
    return [fused[i] for i in sorted(range(len(fused)), key=order.__getitem__)]
