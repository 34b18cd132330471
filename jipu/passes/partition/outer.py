"""Places the code outside micro-batch loops by dataflow, so that no weight moves to be updated."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax.extend.core import Var

from jipu.ir.ops import (
    FIRST_STAGE,
    Atom,
    Loop,
    Node,
    Op,
    Region,
    Stage,
    free_variables,
    is_pipeline,
    variables,
)
from jipu.ir.primitives import UPDATES
from jipu.passes.partition.branches import can_inline, inlined_branches
from jipu.passes.partition.floating import copy_to_places, follow_consumers
from jipu.passes.partition.loop import partition_loop


class _Pull(enum.IntEnum):
    """Ranks how strongly a value draws an op to its stage, among values of the same size."""

    ACTIVATION = 0
    STATISTIC = 1  # reduced from weights or gradients, as a norm is
    GRADIENT = 2  # or anything else that is made from one, element by element
    WEIGHT = 3


class _Anchor(NamedTuple):
    pull: _Pull
    stage: Stage


def partition_outer(
    region: Region, wanted: Sequence[tuple[Var, Stage]] = ()
) -> tuple[Region, dict[Var, Stage]]:
    """Returns `region` with every op placed, and the stage of each input and loop result.

    `wanted` names stages where results should be made, if nothing else decides.
    """
    homes: dict[Var, Stage] = {}
    anchors: dict[Var, _Anchor] = {}
    nodes, reads = [], []
    inputs = set(region.inputs)
    for node in region.ops:
        if not isinstance(node, Op):
            node, operands = _partition_nested(node, homes, anchors)
            reads += [(var, anchor.stage) for var, anchor in operands]
            for var, anchor in operands:
                if var in inputs and anchor.pull is _Pull.WEIGHT:
                    anchors.setdefault(var, anchor)
        elif node.stage is not None and node.stage.group:  # it scatters a stack of layers
            for var in inputs.intersection(variables(node.inputs)):
                anchors.setdefault(var, _Anchor(_Pull.WEIGHT, node.stage))
        nodes.append(node)

    pinned = {var: anchors[var].stage for var in region.inputs if var in anchors}
    nodes, fixed = _follow_operands(nodes, anchors)
    ops = [node for node in nodes if isinstance(node, Op)]
    reads += wanted
    fixed |= _place_leftovers(ops, fixed, reads, anchors)
    places, demand = follow_consumers(
        ops, fixed, reads, lambda op, at: _few(op, at or [FIRST_STAGE])
    )
    copies = copy_to_places(ops, places)
    placed: list[Node] = []
    for node in nodes:
        if isinstance(node, Op):
            placed += [replace(op, stage=stage) for stage, op in copies[node]]
        else:
            placed.append(node)
    homes |= {var: min(demand[var], default=FIRST_STAGE) for var in region.inputs} | pinned
    return replace(region, ops=tuple(placed)), homes


def _partition_nested(
    loop: Loop, homes: dict[Var, Stage], anchors: dict[Var, _Anchor]
) -> tuple[Node, list[tuple[Var, _Anchor]]]:
    """Partitions a loop, records where its results are, and says where it wants its operands."""
    if is_pipeline(loop):
        loop, inner = partition_loop(loop), {}
        for op in reversed(loop.ops):
            inner.update(dict.fromkeys([*op.outputs, *variables(op.inputs)], op.stage))
        weights = set(loop.binders) - loop.sliced
        results = [
            _Anchor(_Pull.GRADIENT if result.is_gradient else _Pull.ACTIVATION, inner[result.value])
            for result in loop.results
        ]
    else:
        body, inner = partition_outer(loop.body)
        loop, weights = replace(loop, ops=body.ops), set()
        inner |= _unread_carries(loop)
        homes |= inner
        results = [_Anchor(_Pull.GRADIENT, inner[binder]) for binder in loop.carries]
    for output, anchor in zip(loop.outputs, results, strict=True):
        homes[output], anchors[output] = anchor.stage, anchor
    operands = [
        (atom, _Anchor(_Pull.WEIGHT if binder in weights else _Pull.ACTIVATION, inner[binder]))
        for binder, atom in loop.operands.items()
        if isinstance(atom, Var)
    ]
    return loop, operands


def _unread_carries(loop: Loop) -> dict[Var, Stage]:
    """Places each carry that no iteration reads, such as a loop's condition, with its producer."""
    read = set(free_variables(loop.ops, loop.roots))
    made = {v: op.stage for op in loop.ops if isinstance(op, Op) and op.stage for v in op.outputs}
    nexts = ((var, result.value) for var, result in loop.carries.items() if var not in read)
    return {var: made[x] for var, x in nexts if isinstance(x, Var) and x in made}


def _follow_operands(
    nodes: Sequence[Node], anchors: dict[Var, _Anchor]
) -> tuple[list[Node], dict[Op, Stage]]:
    """Places each op that a mark or an operand decides, and anchors its results."""
    done: list[Node] = []
    fixed = {}
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        if isinstance(node, Op):
            if _is_tree_wide_cond(node, anchors):
                pending += reversed(inlined_branches(node))
                continue
            if (anchor := _choose(node, anchors)) is not None:
                fixed[node] = anchor.stage
                anchors.update(dict.fromkeys(node.outputs, anchor))
        done.append(node)
    return done, fixed


def _choose(op: Op, anchors: Mapping[Var, _Anchor], may_float: bool = True) -> _Anchor | None:
    """Returns the anchor of the results of `op`, or None if it should go with its consumers."""
    held = [(var.aval.size, anchors[var]) for var in _deciding(op, anchors)]
    size, (pull, stage) = max(held, default=(0, _Anchor(_Pull.ACTIVATION, FIRST_STAGE)))
    if op.stage is not None:
        return _Anchor(
            _Pull.GRADIENT if op.transposed or op.stage.group else _Pull.ACTIVATION, op.stage
        )
    if not held:
        return None
    if may_float and size <= 1 and any(a.aval.size > 1 for a in (*op.inputs, *op.outputs)):
        return None  # a scalar, such as a norm, must not draw arrays to its IPU
    if all(anchor.pull is _Pull.ACTIVATION for _, anchor in held):
        return max(anchor for _, anchor in held)
    if op.primitive.name.startswith("reduce_"):
        return _Anchor(_Pull.STATISTIC, stage)
    return _Anchor(max(_Pull.STATISTIC, min(pull, _Pull.GRADIENT)), stage)


def _deciding(op: Op, anchors: Mapping[Var, _Anchor]) -> list[Var]:
    """Returns the anchored operands that place `op`.

    An update follows its data, not its indices.
    """
    data: Sequence[Atom] = ()
    if op.primitive.name in UPDATES:
        data = op.inputs[:2] if op.primitive.name == "dynamic_update_slice" else op.inputs[::2]
    held = [var for var in variables(data) if var in anchors]
    return held or [var for var in variables(op.inputs) if var in anchors]


def _place_leftovers(
    ops: Sequence[Op],
    fixed: Mapping[Op, Stage],
    reads: Iterable[tuple[Var, Stage]],
    anchors: Mapping[Var, _Anchor],
) -> dict[Op, Stage]:
    """Places floating ops that no placed op reads, now that their operands have homes."""
    places, demand = follow_consumers(ops, fixed, reads, _few)
    known = {var: _Anchor(_Pull.GRADIENT, min(at)) for var, at in demand.items() if at}
    known |= anchors
    leftovers = {}
    for op in ops:
        if not places[op] and (anchor := _choose(op, known, may_float=False)) is not None:
            leftovers[op] = anchor.stage
            known.update(dict.fromkeys(op.outputs, anchor))
    return leftovers


def _few(op: Op, stages: list[Stage]) -> list[Stage]:
    """Returns the stages that get a copy of a floating op.

    An op that shrinks its input or has effects runs only once, and its result is sent.
    """
    shrinks = sum(var.aval.size for var in op.outputs) < max(
        (atom.aval.size for atom in op.inputs), default=0
    )
    return stages[:1] if shrinks or op.effects else stages


def _is_tree_wide_cond(op: Op, anchors: Mapping[Var, _Anchor]) -> bool:
    """Returns whether `op` is a `cond` over the arrays of several IPUs."""
    ipus = {anchors[var].stage.ipus for var in variables(op.inputs[1:]) if var in anchors}
    return len(ipus) > 1 and can_inline(op)
