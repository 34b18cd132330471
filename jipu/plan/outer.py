"""Groups placed outer ops into few tasks, in an order that lets the IPUs work at once."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend.core import Var

from jipu import compat
from jipu.ir.cost import total_bytes
from jipu.ir.ops import Op, Region, free_variables, readers, variables
from jipu.ir.stacks import is_stacking, unstack_p
from jipu.plan.drafts import Draft
from jipu.plan.unroll import REARRANGING

# A smaller exchange saves too little memory to be worth separate calls.
_WORTH_A_TURN = 1 << 20
_MOVING = REARRANGING | {"concatenate", "stack"}


def outer_drafts(ops: Sequence[Op], outlining: bool, on_host: Callable[[Op], bool]) -> list[Draft]:
    """Groups `ops` into drafts. Ops that run `on_host`, and views of stacks, are kept apart."""

    def kind(op: Op) -> str:
        return "stacking" if is_stacking(op) else "parting" if on_host(op) else "outer"

    drafts = []
    parts = (
        rounds(part, lambda op: (op.stage and op.stage.ipus, kind(op)))
        for part in _exchanges_apart(ops)
    )
    for group in itertools.chain(*parts):
        stage = min(op.stage for op in group if op.stage)
        ordered = _leaf_by_leaf(group) if outlining and not stage.group else group
        drafts.append(Draft(stage, kind(group[0]), tuple(ordered)))
    return drafts


def _exchanges_apart(ops: Sequence[Op]) -> list[Sequence[Op]]:
    """Splits `ops` into a part for each large stack whose layers change IPU, and then the rest.

    A stack exists twice while it is being sent, so the stacks are sent one at a time.
    """
    if not any(map(is_stacking, ops)):
        return [ops]
    later: set[Var] = set()
    leading = []
    for op in ops:
        is_own = op.stage and not op.stage.group and op.primitive.name in _MOVING
        if (is_own or op.primitive is unstack_p) and later.isdisjoint(variables(op.inputs)):
            leading.append(op)
        else:
            later.update(op.outputs)

    def sent_bytes(part: Sequence[Op]) -> int:
        own = [(op, op.stage.ipu) for op in part if op.stage and not op.stage.group]
        ipus = {var: ipu for op, ipu in own for var in op.outputs}
        return total_bytes(
            {v for op, ipu in own for v in variables(op.inputs) if ipus.get(v, ipu) != ipu}
        )

    # The receivers take turns too, or one would get all its layers before it had sent any.
    by_receiver = defaultdict(list)
    for part in components(leading):
        if sent_bytes(part) >= _WORTH_A_TURN:
            by_receiver[part[-1].stage].append(part)
    parts = [part for turn in itertools.zip_longest(*by_receiver.values()) for part in turn if part]
    taken = {op for part in parts for op in part}
    return [*parts, [op for op in ops if op not in taken]]


def leaves_of(ops: Sequence[Op]) -> list[list[Op]]:
    """Splits an update into ordered parts, each for one leaf or for scalars that leaves share."""
    if any(compat.is_ordered(effect) for op in ops for effect in op.effects):
        return [list(ops)]
    shared = _shared_scalars(ops)
    groups = rounds(ops, shared.__contains__)
    return [leaf for g in groups for leaf in ([g] if g[0] in shared else components(g))]


def rounds(ops: Sequence[Op], side: Callable[[Op], Any]) -> list[list[Op]]:
    """Groups ops by `side` and into rounds, and returns the groups in order.

    A group needs the results of other sides only from earlier rounds.
    """
    sides = [side(op) for op in ops]
    numbers: list[int] = []
    producer: dict[Var, int] = {}
    for position, op in enumerate(ops):
        sources = [producer[var] for var in variables(op.inputs) if var in producer]
        numbers.append(
            max((numbers[i] + (sides[i] != sides[position]) for i in sources), default=0)
        )
        producer.update(dict.fromkeys(op.outputs, position))

    # An op that no other side waits for runs as late as possible, so XLA can fuse it with its
    # users.
    last_round: dict[Any, int] = defaultdict(int)
    for own, number in zip(sides, numbers, strict=True):
        last_round[own] = max(last_round[own], number)
    read_at = readers(ops)
    for position in reversed(range(len(ops))):
        later = [i for var in ops[position].outputs for i in read_at.get(var, ())]
        if all(sides[i] == sides[position] for i in later):
            numbers[position] = min(
                (numbers[i] for i in later), default=last_round[sides[position]]
            )

    groups = defaultdict(list)
    for op, number, own in zip(ops, numbers, sides, strict=True):
        groups[number, own].append(op)
    return [groups[key] for key in sorted(groups)]


def _leaf_by_leaf(ops: list[Op]) -> list[Op]:
    """Reorders an optimizer's update so that it repeats, and holds one leaf's values at a time.

    Optax applies each transformation to every leaf before the next. This brings together the ops of
    each leaf, and then the leaves of each layer.
    """
    if any(op.effects for op in ops):
        return ops
    reordered, shared = [], _shared_scalars(ops)
    for group in rounds(ops, shared.__contains__):
        leaves = [group] if group[0] in shared else components(group)
        reordered += _bundle(leaves) or [op for leaf in leaves for op in leaf]
    return reordered


def _shared_scalars(ops: Sequence[Op]) -> set[Op]:
    """Returns the scalar ops, except those that serve only one leaf, like LAMB's trust ratio."""
    arrays = [op for op in ops if not _is_scalar(op)]
    leaves: dict[Var, set[int]] = {}
    for number, leaf in enumerate(components(arrays, by_operands=True)):
        leaves.update((var, {number}) for op in leaf for var in op.outputs)
    shared = set()
    for op in filter(_is_scalar, ops):
        sources = set().union(*(leaves.get(var, ()) for var in variables(op.inputs)))
        leaves.update(dict.fromkeys(op.outputs, sources if len(sources) < 2 else {-1, -2}))
        if len(sources) != 1:
            shared.add(op)
    return shared


def _is_scalar(op: Op) -> bool:
    return all(atom.aval.size <= 1 for atom in (*op.inputs, *op.outputs))


def components(ops: Sequence[Op], by_operands: bool = False) -> list[list[Op]]:
    """Returns the connected components of `ops`. With `by_operands`, shared arrays connect too."""
    parent = list(range(len(ops)))

    def root(position: int) -> int:
        while parent[position] != position:
            parent[position] = parent[parent[position]]
            position = parent[position]
        return position

    read_at = readers(ops)
    for position, op in enumerate(ops):
        arrays = [var for var in variables(op.inputs) if by_operands and var.aval.size > 1]
        later = (i for var in op.outputs for i in read_at.get(var, ()))
        for other in (*later, *(read_at[var][0] for var in arrays)):
            parent[root(other)] = root(position)
    groups = defaultdict(list)
    for position, op in enumerate(ops):
        groups[root(position)].append(op)
    return list(groups.values())


def _bundle(leaves: list[list[Op]]) -> list[Op] | None:
    """Orders the leaves' ops as a series of equal bundles, or returns None if too few repeat."""
    alike: dict[Hashable, list[list[Op]]] = defaultdict(list)
    for ops in leaves:
        alike[Region(tuple(free_variables(ops)), tuple(ops), ()).key].append(ops)

    def saved(bundles: int) -> int:
        return (bundles - 1) * sum(len(g) // bundles * len(g[0]) for g in alike.values())

    bundles = max(sorted({len(group) for group in alike.values()}), key=saved)
    if 3 * saved(bundles) < sum(map(len, leaves)):
        return None
    ordered = []
    for number in range(bundles):
        for group in alike.values():
            share = len(group) // bundles
            ordered += group[number * share : (number + 1) * share]
    ordered += [ops for group in alike.values() for ops in group[len(group) // bundles * bundles :]]
    return [op for ops in ordered for op in ops]
