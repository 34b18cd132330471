"""Finds the peak memory of one task on an IPU.

Ops run in program order, and each buffer is freed after its last use.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from jipu.ir.cost import size_bytes
from jipu.ir.primitives import CONTRACTIONS, ELEMENTWISE, NEIGHBOURHOODS, UPDATES, VIEWS
from jipu.machines.flat import Flat, FlatOp
from jipu.machines.ipu.kernels import normal_form
from jipu.machines.ipu.supersteps import Superstep, bases_of, steps_of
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
    """Holds the options that affect one IPU's memory."""

    target: Target
    proportion: float
    in_place: bool
    replicas: int


def peak_on_chip(flat: Flat, interface: Interface, rules: Rules) -> TaskPeak:
    return _peak(flat, value_sizes(flat, interface, rules.replicas), interface, rules)


def _peak(flat: Flat, exact: Sequence[int], interface: Interface, rules: Rules) -> TaskPeak:
    donatable = interface.donatable
    footprints = [spread(size, rules.target) for size in exact]
    sizes = [footprint.bytes for footprint in footprints]
    bases = bases_of(flat, donatable)
    steps, results = steps_of(flat, bases), set(flat.outputs)
    born = dict.fromkeys(donatable, -1)  # other inputs are never freed by the task
    last_read = {}
    for time, step in enumerate(steps):
        last_read.update(dict.fromkeys((*step.reads, *step.writes), time))
        born.update(dict.fromkeys(step.writes, time))
    last_read.update(dict.fromkeys(results, len(steps)))
    dying: dict[int, list[int]] = {}
    for value in born:
        dying.setdefault(last_read.setdefault(value, -1), []).append(value)

    foreign = _laid_out_elsewhere(flat)
    donors: dict[int, int] = {}  # maps each result to the value that it overwrites
    level = -sum(sizes[value] for value in dying.get(-1, ()))
    peak: tuple[int, int, tuple[Scratch, ...]] = (0, -1, ())
    for time, step in enumerate(steps):
        dead, node = dying.get(time, []), step.nodes[-1]
        for value, heir in _overwritten(step, dead, bases, sizes) if rules.in_place else ():
            donors[heir] = value
            dead.remove(value)
            last_read[value] = time - 1
            level -= sizes[value]
        level += sum(sizes[value] for value in step.writes)
        scratch = _scratch(node, rules, sum(sizes[v] for v in node.inputs if v in foreign))
        if (needed := level + scratch_bytes(scratch)) > peak[0]:
            peak = needed, time, scratch
        level -= sum(sizes[value] for value in dead)

    extra, time, scratch = peak
    if time < 0:
        return TaskPeak(0)
    live = {value for value, since in born.items() if since <= time <= last_read[value]}
    for output, position in interface.reuse:
        # An accumulator that is updated in place still counts as the caller's buffer.
        earlier = list(_lineage(flat.outputs[output], donors))
        if earlier[-1] == position and not live.isdisjoint(earlier[1:]):
            live = live.difference(earlier[1:]) | {position}
    blocks = [
        Scratch(footprints[v], "activations", producer.name, producer.site, flat.avals[v])
        for v in sorted(live - results)
        if born[v] >= 0 and (producer := flat.producer(v))
    ]
    made = [i for i, value in enumerate(flat.outputs) if value in live and born[value] >= 0]
    return TaskPeak(extra, (*blocks, *scratch), made, donatable - live, steps[time].nodes[-1].site)


def _lineage(value: int, donors: dict[int, int]) -> Iterator[int]:
    yield value
    while value in donors:
        yield (value := donors[value])


def _laid_out_elsewhere(flat: Flat) -> set[int]:
    """Returns the task's inputs and their views, whose layouts other tasks chose.

    A static slice is left out, because it is laid out for its consumer.
    """
    foreign = set(range(flat.input_count))
    for node in flat.nodes:
        if node.name in VIEWS and node.inputs[0] in foreign and node.outputs[0] not in flat.outputs:
            foreign.update(node.outputs)
    return foreign


def _overwritten(
    step: Superstep, dead: Collection[int], bases: Sequence[int], sizes: Sequence[int]
) -> list[tuple[int, int]]:
    """Returns (operand, result) pairs in which a result reuses a `dead` operand's memory."""
    free = [value for value in step.reads if value in dead]
    if step.nodes[0].name == "concatenate":  # its result aliases its operands
        return [(value, -1) for value in free if value in step.nodes[0].inputs]
    taken = []
    for node in step.nodes:
        for output, operands in _overwritable(node, step):
            alike = (bases[v] for v in operands if sizes[bases[v]] == sizes[output])
            if output in step.writes and (same := [value for value in alike if value in free]):
                free.remove(same[0])
                taken.append((same[0], output))
    return taken


def _overwritable(node: FlatOp, step: Superstep) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yields each result with the operands that it could overwrite."""
    if node.name in ELEMENTWISE or node.name in VIEWS:
        yield node.outputs[0], step.reads
    elif node.name in UPDATES:
        yield node.outputs[0], node.inputs[:1] if len(step.nodes) == 1 else step.reads
    elif node.bodies:
        yield from ((result, (operand,)) for result, operand in carried(node))


def _scratch(node: FlatOp, rules: Rules, foreign: int) -> tuple[Scratch, ...]:
    """Returns the temporaries of `node`, given the `foreign` operand bytes from other tasks."""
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
    """Returns the temporaries of a loop's or branch's body.

    Its results are left out, because it writes them into those of the loop or branch, which are
    already counted.
    """
    sizes = value_sizes(body, Interface(), 1)
    for value in body.outputs:
        sizes[value] *= value < body.input_count
    return _peak(body, sizes, Interface(), rules).blocks
