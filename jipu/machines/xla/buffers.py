"""Predicts which of a task's values get a buffer from XLA's GPU compiler.

`kernels` finds the loops that XLA fuses. For memory, three more of its rewrites matter, because
each removes an array as large as a weight or as the logits:

    scatter_add(zeros, i, u) + x   becomes   scatter_add(x, i, u)
    accumulator + a @ b            is one matmul, which adds in place
    a @ w[i].astype(bfloat16)      is one matmul, which reads w
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jipu.ir.primitives import CHEAP, CONTRACTIONS, ELEMENTWISE, UPDATES
from jipu.machines.flat import Flat, FlatOp
from jipu.machines.xla.fusion import Fused
from jipu.machines.xla.kernels import LOOPS, fuse_on_accelerator

_ADDITIONS = ("add", "add_any")
_READ_IN_PLACE = ("convert_element_type", "dynamic_slice", "slice")


def simplified(flat: Flat) -> Flat:
    """Inlines each `shard_map`, and scatters into an addend where `flat` scatters into zeros."""
    flat = _inlined(flat)
    readers = Counter(value for node in flat.nodes for value in node.inputs) + Counter(flat.outputs)
    zeros = {node.outputs[0] for node in flat.nodes if node.name == "broadcast_in_dim"}
    scatters = {
        node.outputs[0]: node
        for node in flat.nodes
        if node.name in ("scatter-add", "scatter_add")
        and node.inputs[0] in zeros
        and readers[node.outputs[0]] == 1
    }
    nodes, moved = [], set()
    for node in flat.nodes:
        if node.name in _ADDITIONS and (found := [x for x in node.inputs if x in scatters]):
            (addend,), scatter = set(node.inputs) - {found[0]}, scatters[found[0]]
            node = scatter._replace(inputs=(addend, *scatter.inputs[1:]), outputs=node.outputs)
            moved.add(found[0])
            readers[scatter.inputs[0]] -= 1
        nodes.append(node)
    moved.update(value for value in zeros if not readers[value])
    return replace(flat, nodes=[node for node in nodes if moved.isdisjoint(node.outputs)])


def stored_kernels(flat: Flat, sizes: list[int]) -> tuple[list[Fused], list[int]]:
    """Returns the kernels whose results have a buffer, in program order, and the task's outputs."""
    kept = (*flat.outputs, *_costly_to_repeat(flat))
    kernels, outputs = fuse_on_accelerator(replace(flat, outputs=kept), sizes)
    outputs = outputs[: len(flat.outputs)]
    readers: dict[int, list[Fused]] = defaultdict(list)
    for kernel in kernels:
        for value in kernel.reads:
            readers[value].append(kernel)
    results = set(outputs)
    lasting = results.union(range(flat.input_count))  # live for the whole task anyway
    sources: dict[int, set[int]] = {}  # maps a value with no buffer to the buffers behind it
    stored = []
    for node, given in kernels:
        kernel = Fused(node, set().union(*(sources.get(value, (value,)) for value in given)))
        if len(node.outputs) != 1 or (value := node.outputs[0]) in results:
            stored.append(kernel)
        elif _has_epilogue(node, readers[value]) or (
            _is_read_in_place(kernel, sizes, lasting)
            and all(_fuses(reader.node, value) for reader in readers[value])
        ):
            sources[value] = kernel.reads
        else:
            stored.append(kernel)
    return stored, outputs


def _costly_to_repeat(flat: Flat) -> list[int]:
    """Returns each result of an op such as `tanh` that is needed on both sides of a matmul.

    No one kernel can serve both uses, and XLA stores it rather than compute it twice.
    """
    # For each value, `masks` has the costly values that it depends on: directly, and through a
    # matmul. Each set is a bit mask over `costly`.
    costly: list[int] = []
    masks: dict[int, tuple[int, int]] = {}
    found = 0
    for node in flat.nodes:
        direct = beyond = 0
        for near, far in (masks.get(value, (0, 0)) for value in node.inputs):
            direct, beyond = direct | near, beyond | far
        if node.name in CONTRACTIONS:
            direct, beyond = 0, direct | beyond
        found |= direct & beyond
        if node.name in ELEMENTWISE and node.name not in CHEAP:
            direct = 1 << len(costly)
            costly.append(node.outputs[0])
        masks.update(dict.fromkeys(node.outputs, (direct, beyond)))
    return [value for bit, value in enumerate(costly) if found >> bit & 1]


def _has_epilogue(node: FlatOp, readers: Sequence[Fused]) -> bool:
    """Returns whether `node` is a matmul whose result is only cast, or added to one array."""
    if node.name != "dot_general" or len(readers) != 1:
        return False
    ((reader, reads),) = readers
    return (
        len(reads) == 2
        if reader.name in _ADDITIONS
        else reader.name == "convert_element_type" and len(reads) == 1
    )


def _is_read_in_place(kernel: Fused, sizes: Sequence[int], lasting: set[int]) -> bool:
    """Returns whether `kernel` only slices or casts a `lasting` value, or widens any."""
    node, reads = kernel
    if node.name not in _READ_IN_PLACE:
        return False
    large = {value for value in reads if 4 * sizes[value] >= sizes[node.outputs[0]]}
    is_wider = sum(sizes[value] for value in reads) < sizes[node.outputs[0]]
    return len(large) == 1 and (is_wider or large <= lasting)


def _fuses(reader: FlatOp, value: int) -> bool:
    is_overwritten = reader.name in UPDATES and reader.inputs[0] == value
    return reader.name == "dot_general" or (reader.name in LOOPS and not is_overwritten)


def _inlined(flat: Flat) -> Flat:
    avals, nodes = list(flat.avals), []
    same: dict[int, int] = {}
    for node in flat.nodes:
        node = node._replace(inputs=tuple(same.get(value, value) for value in node.inputs))
        if node.name != "shard_map":
            nodes.append(node)
            continue
        body = _inlined(node.bodies[0])
        first = len(avals) - body.input_count
        names = [*node.inputs, *range(len(avals), first + len(body.avals))]
        avals += body.avals[body.input_count :]
        for inner in body.nodes:
            inputs, outputs = (
                tuple(names[v] for v in own) for own in (inner.inputs, inner.outputs)
            )
            nodes.append(inner._replace(inputs=inputs, outputs=outputs))
        same.update(zip(node.outputs, (names[value] for value in body.outputs), strict=True))
    outputs = tuple(same.get(value, value) for value in flat.outputs)
    return replace(flat, avals=avals, nodes=nodes, outputs=outputs)
