"""Splits a task at its repeats, so that a repeated layer is traced and compiled only once.

A bad split cannot give a wrong result. Tasks share a program only if their ops and wiring are
equal, and by then custom derivative rules have been traced into ordinary ops. Lowering fuses the
parts again where they are not worth a call each.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Literal, Var

from jipu.ir.cost import work
from jipu.ir.ops import Op, Stage, free_variables
from jipu.ir.primitives import ELEMENTWISE, VIEWS
from jipu.ir.repeats import Repeat, equation_count, find_repeats
from jipu.ir.signature import literal_key
from jipu.plan.drafts import Draft

# Layers with fewer equations than this are grouped, since each part adds buffers to a call.
_SMALLEST_PART = 48
# A layer that touches this many bytes is not grouped, so XLA holds one layer's values at a time.
_LARGE_LAYER = 16 << 20
# Sharing fewer equations than this saves less than one more program costs to compile.
_WORTH_SHARING = 32


def outline(drafts: Sequence[Draft], constants: dict[Var, Any]) -> list[Draft]:
    """Splits `drafts` at their repeats. Literals that differ among them go into `constants`."""
    # Stacked layers are already traced once.
    repeats = [[] if draft.stage.group else find_repeats(draft.ops, smallest=2) for draft in drafts]
    # A stage's passes over the same layers are split in the same way. Otherwise their stashes would
    # be packed in several ways, each needing its own program. The first layer may have no backward
    # pass, so counts may differ by one.
    longest: dict[tuple[Stage, int], int] = defaultdict(int)
    for draft, found in zip(drafts, repeats, strict=True):
        for repeat in found:
            size = sum(map(equation_count, _layer(draft, repeat)))
            for key in ((draft.stage, repeat.count), (draft.stage, repeat.count + 1)):
                longest[key] = max(longest[key], size)

    outlined = []
    for draft, found in zip(drafts, repeats, strict=True):
        parts: list[Sequence[Op]] = []
        done = 0
        for repeat in found:
            if runs := _runs(draft, repeat, longest[draft.stage, repeat.count]):
                parts += [draft.ops[done : repeat.start], *_lift_literals(runs, constants)]
                done = repeat.start + sum(map(len, runs))
        outlined += [replace(draft, ops=tuple(ops)) for ops in (*parts, draft.ops[done:]) if ops]
    return with_shared_literals(outlined, constants)


def with_shared_literals(drafts: Sequence[Draft], constants: dict[Var, Any]) -> list[Draft]:
    """Moves the literals that differ between an action's equal drafts into `constants`.

    Drafts that already hold one layer each can then share a program.
    """
    alike = defaultdict(list)
    for draft in drafts:
        if draft.lane is not None and sum(map(equation_count, draft.ops)) >= _WORTH_SHARING:
            alike[draft.lane, *(op.operation.key for op in draft.ops)].append(draft)
    lifted = {
        draft: replace(draft, ops=tuple(ops))
        for twins in alike.values()
        if len(twins) > 1
        for draft, ops in zip(twins, _lift_literals([d.ops for d in twins], constants), strict=True)
    }
    return [lifted.get(draft, draft) for draft in drafts]


def _layer(draft: Draft, repeat: Repeat) -> Sequence[Op]:
    return draft.ops[repeat.start : repeat.start + repeat.period]


def _runs(draft: Draft, repeat: Repeat, longest_pass: int) -> list[Sequence[Op]]:
    """Returns the repeat as equal runs of ops, or [] if it is better left unsplit."""
    layer = _layer(draft, repeat)
    is_large = work(layer).bytes >= _LARGE_LAYER
    layers = 1 if is_large else 1 << (math.ceil(_SMALLEST_PART / longest_pass) - 1).bit_length()
    if is_large and _is_in_a_chain(layer, draft.ops):
        return []
    count, length = repeat.count // layers, layers * repeat.period
    if not is_large and (count - 1) * layers * sum(map(equation_count, layer)) < _WORTH_SHARING:
        return []
    starts = range(repeat.start, repeat.start + count * length, length)
    return [draft.ops[start : start + length] for start in starts]


def _is_in_a_chain(layer: Sequence[Op], ops: Sequence[Op]) -> bool:
    """Returns whether `layer` is part of an elementwise chain, which XLA fuses if left unsplit."""
    if not all(op.primitive.name in ELEMENTWISE | VIEWS for op in layer):
        return False
    own = set(layer)
    rest = [op for op in ops if op not in own and op.primitive.name in ELEMENTWISE]
    for made_by, users in (layer, rest), (rest, layer):
        made = {var for op in made_by for var in op.outputs if var.aval.size > 1}
        if not made.isdisjoint(free_variables(users)):
            return True
    return False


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
