"""Orders a stage's backward pass so that each value is computed again just before it is read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jax.extend.core import Var

from jipu.ir.cost import has_contraction
from jipu.ir.ops import Atom, Op, copy_op, rewire, variables
from jipu.passes.differentiate.segments import is_checkpoint


def just_in_time(ops: Sequence[Op]) -> list[Op]:
    """Returns `ops` with each recomputation moved down to its first reader."""
    waiting = Waiting(op for op in ops if op.phase == "recompute" and not op.effects)
    ordered = []
    for op in ops:
        if op.phase != "recompute" or op.effects:
            ordered += [*waiting.take(op.inputs), op]
    return ordered + waiting.take([var for op in ops for var in op.outputs])


def recompute_instead(
    forward: Sequence[Op],
    blocks: Sequence[Sequence[Op]],
    varying: set[Var],
    not_kept: set[Var],
) -> list[list[Op]]:
    """Makes the backward `blocks` recompute two kinds of value that `jax.checkpoint` would keep.

    The first does not vary between micro-batches, like a cast of a weight, yet would be stashed for
    each of them. The second, `not_kept`, passes between two segments without being a checkpoint.
    """
    pure = [op for op in forward if not op.effects]
    wanted = set(not_kept)
    repeatable = []
    for op in reversed(pure):
        is_boundary = op.checkpoint is not None or is_checkpoint(op.primitive, op.params)
        if varying.isdisjoint(op.outputs) or not (is_boundary or wanted.isdisjoint(op.outputs)):
            repeatable.append(op)
            wanted.update(variables(op.inputs))
    waiting = Waiting(reversed(repeatable))
    names: dict[Var, Atom] = {}
    rewritten = []
    for block in blocks:
        ops = []
        for op in block:
            entries = [v for v in variables(op.inputs) if v in not_kept or v not in varying]
            ops += [copy_op(source, names, phase="recompute") for source in waiting.take(entries)]
            ops.append(rewire(op, names))
        rewritten.append(_weights_twice(ops, varying))
    return rewritten


def _weights_twice(block: list[Op], varying: set[Var]) -> list[Op]:
    """Computes weight-only values twice in `block`: for recomputation, and again for gradients.

    Otherwise every layer's dequantised weight would stay live between those two uses.
    """
    again = [op for op in block if op.phase == "recompute" and not op.effects]
    made = {var for op in block for var in op.outputs}
    fixed: set[Var] = set()
    for op in again:
        if all(v in fixed or not (v in made or v in varying) for v in variables(op.inputs)):
            fixed.update(op.outputs)
    if not any(has_contraction(op) for op in again if fixed.isdisjoint(op.outputs)):
        return block
    waiting = Waiting(op for op in again if not fixed.isdisjoint(op.outputs))
    names: dict[Var, Atom] = {}
    ops = []
    for op in block:
        if op.phase == "backward":
            ops += [copy_op(source, names) for source in waiting.take(op.inputs)]
        ops.append(rewire(op, names) if op.phase == "backward" else op)
    return ops


class Waiting:
    """Defers ops, and releases each one when its result is first needed."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self._producers = {var: (i, op) for i, op in enumerate(ops) for var in op.outputs}

    def take(self, atoms: Iterable[Atom]) -> list[Op]:
        taken = {}
        pending = variables(atoms)
        while pending:
            if (producer := self._producers.get(pending.pop())) is not None:
                position, op = producer
                taken[position] = op
                pending += variables(op.inputs)
                for var in op.outputs:
                    del self._producers[var]
        return [taken[position] for position in sorted(taken)]
