"""Cuts a task at its repeats, so that a repeated layer is compiled once and called many times.

The cuts only propose. Tasks share a program when their ops and wiring are equal, and by then
custom derivative rules have been traced into ordinary ops, so nothing unlike can be merged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Literal, Var

from jipu.ir.cost import work
from jipu.ir.ops import Op
from jipu.ir.repeats import Repeat, equation_count, find_repeats
from jipu.ir.signature import literal_key
from jipu.plan.drafts import Draft

# A call should do this much, in FLOPs, to dwarf its dispatch; a byte counts as a few FLOPs.
WORTH_A_CALL = 100_000_000
_FLOPS_PER_BYTE = 4
# Tiny layers are put together, but only up to this many equations: XLA is slow on long programs.
LONG_PROGRAM = 900
# Sharing fewer equations than this saves less than one more program costs to compile.
_WORTH_SHARING = 32


def outline(draft: Draft, constants: dict[Var, Any]) -> list[Draft]:
    """`draft` in parts. Literals that differ between like parts go into `constants`."""
    parts: list[Sequence[Op]] = []
    done = 0
    for repeat in find_repeats(draft.ops, smallest=2):
        if runs := _runs(draft.ops, repeat):
            parts += [draft.ops[done : repeat.start], *_lift_literals(runs, constants)]
            done = repeat.start + sum(map(len, runs))
    return [replace(draft, ops=tuple(ops)) for ops in (*parts, draft.ops[done:]) if ops]


def _runs(ops: Sequence[Op], repeat: Repeat) -> list[Sequence[Op]]:
    """The repeat in equal runs of a size worth calling; none if it is best left whole."""
    layer = ops[repeat.start : repeat.start + repeat.period]
    size = sum(map(equation_count, layer))
    half_flops, full_flops, touched = work(layer)
    effort = half_flops + full_flops + _FLOPS_PER_BYTE * touched
    most = max(1, min(math.ceil(WORTH_A_CALL / max(1, effort)), LONG_PROGRAM // size))
    if repeat.count < 2 * most:
        return []
    # What is left over is compiled as well, so a size that leaves little is better.
    layers = min(range(most, most // 2, -1), key=lambda n: repeat.count % n)
    count, length = repeat.count // layers, layers * repeat.period
    if (count - 1) * layers * size < _WORTH_SHARING:
        return []
    return [ops[at : at + length] for at in range(repeat.start, repeat.stop, length)][:count]


def _lift_literals(runs: list[Sequence[Op]], constants: dict[Var, Any]) -> list[list[Op]]:
    lifted = [list(run) for run in runs]
    for position, twins in enumerate(zip(*runs, strict=True)):
        for operand, atoms in enumerate(zip(*(op.inputs for op in twins), strict=True)):
            are_literals = all(isinstance(atom, Literal) for atom in atoms)
            if are_literals and len(set(map(literal_key, atoms))) > 1:
                for run, literal in zip(lifted, atoms, strict=True):
                    constants[var := Var(literal.aval)] = literal.val
                    inputs = list(run[position].inputs)
                    inputs[operand] = var
                    run[position] = replace(run[position], inputs=tuple(inputs))
    return lifted
