"""Places the floating ops, which no mark or operand has placed, with their consumers.

An op with consumers in several places, such as a broadcast of a constant, may be copied to each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from jax.extend.core import Var

from jipu.ir.ops import Atom, Op, copy_op, rewire, variables

Place = TypeVar("Place", bound=Hashable)


def follow_consumers(
    ops: Sequence[Op],
    fixed: Mapping[Op, Place],
    wanted: Iterable[tuple[Var, Place]] = (),
    choose: Callable[[Op, list[Place]], list[Place]] = lambda op, places: places,
) -> tuple[dict[Op, list[Place]], dict[Var, set[Place]]]:
    """Returns the sorted places of each op, and the places that read each variable.

    An op that is not `fixed` goes to the places that `choose` picks among those of its readers.
    `wanted` names reads from outside `ops`.
    """
    demand: dict[Var, set[Any]] = defaultdict(set)
    for var, place in wanted:
        demand[var].add(place)
    places = {}
    for op in reversed(ops):
        if op in fixed:
            places[op] = [fixed[op]]
        else:
            readers = set().union(*(demand[var] for var in op.outputs))
            places[op] = choose(op, sorted(readers))
        for var in variables(op.inputs):
            demand[var].update(places[op])
    return places, demand


def copy_to_places(
    ops: Sequence[Op], places: Mapping[Op, list[Place]]
) -> dict[Op, list[tuple[Place, Op]]]:
    """Copies each op to each of its places, where it reads the local copies of its operands.

    The copy in the first place keeps the op's original result variables.
    """
    names: dict[Place, dict[Var, Atom]] = defaultdict(dict)
    copies = {}
    for op in ops:
        first, *others = places[op]
        copies[op] = [(first, rewire(op, names[first]))]
        copies[op] += [(place, copy_op(op, names[place])) for place in others]
    return copies
