"""Lets interleaved micro-batches each update their own rows of one cache in their token loops.

A plan hands such a cache from one micro-batch to the next, which would make them run in turn. Here
the token loops read and replace the outer loop's buffer directly.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jipu.plan.types import Carry, Instruction, Iterate


def with_shared_carries(loop: Iterate) -> Iterate:
    """Returns the interleaved `loop`, sharing each carry that a token loop updates last."""
    ((lane, action),) = loop.actions.items()
    body, carries, shared = list(action), list(loop.carries), []
    for number, carry in enumerate(loop.carries):
        at = next((i for i, each in enumerate(body) if carry.after in each.outputs), None)
        if at is None or not isinstance(inner := body[at], Iterate):
            continue
        own = next(each for each in inner.carries if each.final == carry.after)
        if _is_update(body[:at], carry.before, own.initial):
            rest = tuple(each for each in inner.carries if each is not own)
            updated = own._replace(before=carry.before)
            body[at] = replace(inner, carries=rest, shared=(*inner.shared, updated))
            names = dict.fromkeys((own.before, own.final), carry.before)
            body[at:] = (_reading(each, names) for each in body[at:])
            carries[number] = carry._replace(after=carry.before)
            shared.append(carry._replace(after=own.initial))
    return replace(loop, actions={lane: tuple(body)}, carries=(*carries,), shared=(*shared,))


def _is_update(earlier: Sequence[Instruction], before: int, initial: int) -> bool:
    """Returns whether the token loop starts from the carry, or from a value computed from it.

    Otherwise the carry only keeps the last micro-batch's result.
    """
    users = [each for each in earlier if {before, initial} & {*each.inputs, *each.outputs}]
    is_read = initial == before or any(before in each.inputs for each in users)
    return is_read and not any(isinstance(each, Iterate) for each in users)


def _reading(each: Instruction, names: Mapping[int, int]) -> Instruction:
    if not isinstance(each, Iterate):
        return each._replace(inputs=tuple(names.get(slot, slot) for slot in each.inputs))
    actions = {lane: tuple(_reading(x, names) for x in own) for lane, own in each.actions.items()}
    carries = (Carry(names.get(c.initial, c.initial), *c[1:]) for c in each.carries)
    return replace(each, actions=actions, carries=tuple(carries))
