"""Predicts the kernels that XLA makes of a task on a GPU or TPU, which fuse more than a CPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from jipu.ir.primitives import REDUCTIONS, UPDATES, VIEWS
from jipu.machines.flat import Flat, FlatOp
from jipu.machines.xla.fusion import FUSIBLE, Fused

# XLA can fuse producers into these ops.
LOOPS = FUSIBLE | REDUCTIONS | UPDATES
# A value is computed again in at most this many kernels.
_MOST_COPIES = 4


def fuse_on_accelerator(flat: Flat, sizes: Sequence[int]) -> tuple[list[Fused], list[int]]:
    """Returns the kernels in program order, and the task's outputs.

    A value is stored if a library call or the caller needs it, or if computing it again in each of
    its readers would move more bytes.
    """
    nodes, outputs = _without_views(flat)
    copies = _copies(nodes, outputs)
    leaves: dict[int, set[int]] = {}  # for each value that is not stored, what it is made from
    fused = []
    for node, count in zip(nodes, copies, strict=True):
        reads = set().union(*(leaves.get(value, (value,)) for value in node.inputs))
        if count > 1:
            written = sum(sizes[value] for value in node.outputs)
            read = bytes_read(Fused(node, reads), flat, sizes)
            count *= (count - 1) * read <= (count + 1) * written
        if count:
            leaves.update(dict.fromkeys(node.outputs, reads))
        else:
            fused.append(Fused(node, reads))
    return fused, outputs


def extent(node: FlatOp, flat: Flat, sizes: Sequence[int]) -> int:
    """Returns how many elements a kernel's loop iterates over."""
    if node.name in UPDATES:
        value = node.inputs[1 if node.name == "dynamic_update_slice" else -1]
    else:
        value = node.inputs[0] if node.name in REDUCTIONS else node.outputs[0]
    return sizes[value] // _width(value, flat)


def bytes_read(fused: Fused, flat: Flat, sizes: Sequence[int]) -> int:
    """Returns the bytes that a kernel reads.

    A loop reads at most one element of each array in an iteration, so a slice does not read its
    whole operand.
    """
    if fused.node.name not in LOOPS:
        return sum(sizes[value] for value in fused.reads)
    iterations = extent(fused.node, flat, sizes) * len(fused.node.outputs)
    return sum(min(sizes[value], iterations * _width(value, flat)) for value in fused.reads)


def with_siblings(fused: Sequence[Fused], flat: Flat, sizes: Sequence[int]) -> list[list[Fused]]:
    """Groups loops of equal length over the same data into multi-output kernels, as in Adam."""
    groups: list[list[Fused]] = []
    usable_from: dict[int, int] = {}
    seen_in: dict[tuple[int, int], int] = {}
    for each in fused:
        node, number = each.node, len(groups)
        if is_loop := node.name in LOOPS and node.name not in UPDATES:
            iterations = extent(node, flat, sizes)
            earliest = max((usable_from.get(value, 0) for value in each.reads), default=0)
            large = [v for v in each.reads if sizes[v] >= iterations]
            shared = (seen_in.get((value, iterations), -1) for value in large)
            number = max((n for n in shared if n >= earliest), default=number)
            seen_in.update(((value, iterations), number) for value in (*large, *node.outputs))
        if number == len(groups):
            groups.append([])
        groups[number].append(each)
        is_whole_only_at_end = not is_loop or node.name in REDUCTIONS
        usable_from.update(dict.fromkeys(node.outputs, number + is_whole_only_at_end))
    return groups


def _width(value: int, flat: Flat) -> int:
    """Returns the bytes of one element, or 4 for a buffer that XLA adds, which has no dtype."""
    dtype = flat.avals[value].dtype if value < len(flat.avals) else None
    return getattr(dtype, "itemsize", 4) or 1


def _without_views(flat: Flat) -> tuple[list[FlatOp], list[int]]:
    """Returns the nodes and outputs with views removed.

    A matrix transpose counts as a view, because XLA chooses layouts that make it free.
    """
    same: dict[int, int] = {}
    nodes = []
    for node in flat.nodes:
        inputs = tuple([same.get(value, value) for value in node.inputs])
        if node.name == "optimization_barrier" or _is_view(node, flat):
            same.update(zip(node.outputs, inputs, strict=False))
        else:
            nodes.append(FlatOp(node.name, node.eqn, inputs, *node[3:]))
    return nodes, [same.get(value, value) for value in flat.outputs]


def _is_view(node: FlatOp, flat: Flat) -> bool:
    if node.name == "broadcast_in_dim":
        return flat.avals[node.inputs[0]].size == flat.avals[node.outputs[0]].size
    if node.name == "transpose":
        return flat.avals[node.outputs[0]].ndim == 2
    return (node.name in VIEWS and node.name != "rev") or node.name == "reduce_precision"


def _copies(nodes: Sequence[FlatOp], outputs: Sequence[int]) -> list[int]:
    """Returns how many kernels would compute each node inline, or 0 if it needs its own."""
    stored = set(outputs)
    hosts: dict[int, set[int]] = defaultdict(set)
    counts = []
    for position in reversed(range(len(nodes))):
        node = nodes[position]
        own = set().union(*(hosts.pop(value, ()) for value in node.outputs))
        is_free = node.name == "broadcast_in_dim" or not node.inputs
        is_inline = node.name in FUSIBLE and stored.isdisjoint(node.outputs)
        counts.append(len(own) if is_inline and (is_free or len(own) <= _MOST_COPIES) else 0)
        if node.name not in LOOPS:
            stored.update(node.inputs)
            continue
        stored.update(node.inputs[:1] if node.name in UPDATES else ())
        for value in node.inputs:
            hosts[value].update(own if counts[-1] else (position,))
    return counts[::-1]
