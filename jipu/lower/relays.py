"""Gives an accumulator that several actions add to one buffer for all iterations.

In a plan, one task relays a tied weight's accumulator to the next within an iteration. Iterations
overlap, so here each of those tasks reads and replaces the loop's carry instead.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jipu.lower.calls import Handover
from jipu.plan.types import Iterate


def reading_carries(loop: Iterate) -> Iterate:
    """Returns `loop` with each task reading the carry instead of a relayed value."""
    if not (names := dict(loop.relays)):
        return loop

    def renamed(each: Any) -> Any:
        return each._replace(inputs=tuple(names.get(slot, slot) for slot in each.inputs))

    return replace(loop, actions={k: tuple(map(renamed, a)) for k, a in loop.actions.items()})


def handing_back(loop: Iterate) -> Iterate:
    """Returns `loop` with each task writing its relayed value back into the carry."""
    names, actions = dict(loop.relays), {}
    for lane, action in loop.actions.items():
        done: list[Any] = []
        for each in action:
            done.append(each)
            if own := tuple(slot for slot in each.outputs if slot in names):
                done.append(Handover(own, tuple(names[slot] for slot in own)))
        actions[lane] = tuple(done)
    return replace(loop, actions=actions, relays=())
