"""The peak within one task on a chip: ops run in order, and a buffer dies when last read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from jipu.ir.cost import size_bytes
from jipu.ir.primitives import CONTRACTIONS, ELEMENTWISE, NEIGHBOURHOODS, UPDATES, VIEWS
from jipu.machines.flat import Flat, FlatOp
from jipu.machines.ipu.kernels import normal_form
from jipu.machines.ipu.tiles import kernel_blocks, spread
from jipu.machines.memory import (
    Interface,
    Scratch,
    TaskPeak,
    carried,
    scratch_bytes,
    value_sizes,
)
from jipu.targets import Target


@dataclass(frozen=True)
class Rules:
    """What the options say about one IPU's memory."""

    target: Target
    proportion: float
    in_place: bool
    replicas: int


def peak_on_chip(flat: Flat, interface: Interface, rules: Rules) -> TaskPeak:
    footprints = [spread(n, rules.target) for n in value_sizes(flat, interface, rules.replicas)]
    sizes = [footprint.bytes for footprint in footprints]
    results, end = set(flat.outputs), len(flat.nodes)
    base = list(range(len(sizes)))
    born = dict.fromkeys(interface.spare, -1)  # only what the task may free
    last_read = {}
    working = []
    for time, node in enumerate(flat.nodes):
        if node.name in VIEWS and node.outputs[0] not in results:
            base[node.outputs[0]] = base[node.inputs[0]]
            continue
        working.append((time, node))
        for value in (*node.inputs, *node.outputs):
            last_read[base[value]] = time
        born.update(dict.fromkeys(node.outputs, time))
    last_read.update(dict.fromkeys(results, end))
    dying: dict[int, list[int]] = {}
    for value in born:
        dying.setdefault(last_read.setdefault(value, -1), []).append(value)

    level = -sum(sizes[value] for value in dying.get(-1, ()))
    peak: tuple[int, int, tuple[Scratch, ...]] = (0, -1, ())
    for time, node in working:
        dead = dying.get(time, [])
        for output, operands in _overwritable(node) if rules.in_place else ():
            for value in (base[operand] for operand in operands):
                if value in dead and sizes[value] == sizes[output]:
                    dead.remove(value)
                    last_read[value] = time - 1
                    level -= sizes[value]
                    break
        level += sum(sizes[value] for value in node.outputs)
        foreign = sum(sizes[v] for v in node.inputs if base[v] < flat.input_count)
        scratch = _scratch(node, rules, foreign)
        if (needed := level + sum(block.footprint.bytes for block in scratch)) > peak[0]:
            peak = needed, time, scratch
        level -= sum(sizes[value] for value in dead)

    extra, time, scratch = peak
    if time < 0:
        return TaskPeak(0)
    live = {value for value, since in born.items() if since <= time <= last_read[value]}
    blocks = [
        Scratch(footprints[value], "activations", node.name, node.site, flat.avals[value])
        for value in sorted(live - results)
        if born[value] >= 0 and (node := flat.nodes[born[value]])
    ]
    made = [i for i, value in enumerate(flat.outputs) if value in live and born[value] >= 0]
    return TaskPeak(extra, (*blocks, *scratch), made, interface.spare - live, flat.nodes[time].site)


def _overwritable(node: FlatOp) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Results, each with the operands that it could be written over."""
    if node.name in ELEMENTWISE or node.name in VIEWS:
        yield node.outputs[0], node.inputs
    elif node.name in UPDATES:
        yield node.outputs[0], node.inputs[:1]
    elif node.bodies:
        yield from ((result, (operand,)) for result, operand in carried(node))


def _scratch(node: FlatOp, rules: Rules, foreign: int) -> tuple[Scratch, ...]:
    """What `node` needs while it runs. `foreign` bytes of its operands were made by other tasks."""
    if node.bodies:
        return max((_body_blocks(body, rules) for body in node.bodies), key=scratch_bytes)
    parts = {}
    if node.name in CONTRACTIONS and not (kernel := normal_form(node.eqn)).has_vector:
        parts["blocks"] = kernel_blocks(kernel, rules.target, rules.proportion)
        # Operands laid out for another use are copied first. The result then takes their place.
        result = size_bytes(node.eqn.outvars[0].aval)
        parts["rearranged operands"] = spread(max(0, foreign - result), rules.target)
    elif node.name in NEIGHBOURHOODS:
        parts["exchange buffer"] = spread(size_bytes(node.eqn.invars[0].aval), rules.target)
    return tuple(
        Scratch(footprint, "temporaries", f"{node.name} {what}", node.site)
        for what, footprint in parts.items()
    )


def _body_blocks(body: Flat, rules: Rules) -> tuple[Scratch, ...]:
    """A body writes its results into those of its loop or branch, which are already counted."""
    return peak_on_chip(body, Interface(), rules).blocks
