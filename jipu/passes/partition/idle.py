"""Finds the weights and state that a step returns, though none of its stages uses them."""

from __future__ import annotations

from dataclasses import replace

from jax.extend.core import Var

from jipu.frontend.step import Step
from jipu.ir.ops import Op, variables
from jipu.passes.partition.dead_code import eliminate_dead_code
from jipu.passes.partition.roles import successors


def idle_arguments(step: Step) -> dict[int, int]:
    """Maps the position of each result that is an idle argument's next value to that argument's.

    Nothing in the step says where they belong, so they should stay where they are.
    """
    region = eliminate_dead_code(step.region)
    tied: set[Var] = set()
    for node in region.ops:
        if not isinstance(node, Op) or node.stage is not None:
            tied.update(variables(node.inputs), node.outputs)
    if not tied:
        return {}
    ops = [node for node in region.ops if isinstance(node, Op)]
    for op in reversed(ops):  # what a stage reads may be a cast of the argument
        if any(var in tied for var in op.outputs):
            tied.update(variables(op.inputs))
    for op in ops:  # as in the partitioner, a scalar draws no array to its IPU
        if any(var in tied and var.aval.size > 1 for var in variables(op.inputs)):
            tied.update(op.outputs)
    loose = {
        position
        for position, atom in enumerate(region.outputs)
        if isinstance(atom, Var) and atom not in tied and atom.aval.size > 1
    }
    pairs = successors(replace(step, region=region)) if loose else {}
    return {result: argument for result, argument in pairs.items() if result in loose}
