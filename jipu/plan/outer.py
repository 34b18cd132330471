"""Groups placed outer ops into few tasks, in an order that lets the IPUs work at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend.core import Var

from jipu.ir.ops import Op, Region, free_variables, readers, variables
from jipu.ir.stacks import is_stacking
from jipu.plan.drafts import Draft


def outer_drafts(ops: Sequence[Op], outlining: bool) -> list[Draft]:
    drafts = []
    for group in _rounds(ops, lambda op: (op.stage and op.stage.ipus, is_stacking(op))):
        stage = min(op.stage for op in group if op.stage)
        ordered = _leaf_by_leaf(group) if outlining and not stage.group else group
        drafts.append(
            Draft(stage, "stacking" if is_stacking(group[0]) else "outer", tuple(ordered))
        )
    return drafts


def _rounds(ops: Sequence[Op], side: Callable[[Op], Any]) -> list[list[Op]]:
    """Groups of ops from one side. A group needs other sides' results only from earlier rounds."""
    sides = [side(op) for op in ops]
    rounds: list[int] = []
    maker: dict[Var, int] = {}
    for position, op in enumerate(ops):
        sources = [maker[var] for var in variables(op.inputs) if var in maker]
        rounds.append(max((rounds[i] + (sides[i] != sides[position]) for i in sources), default=0))
        maker.update(dict.fromkeys(op.outputs, position))

    # What no other side waits for is done as late as can be, where XLA fuses it with its readers.
    last_round: dict[Any, int] = defaultdict(int)
    for own, number in zip(sides, rounds, strict=True):
        last_round[own] = max(last_round[own], number)
    read_at = readers(ops)
    for position in reversed(range(len(ops))):
        later = [i for var in ops[position].outputs for i in read_at.get(var, ())]
        if all(sides[i] == sides[position] for i in later):
            rounds[position] = min((rounds[i] for i in later), default=last_round[sides[position]])

    groups = defaultdict(list)
    for op, number, own in zip(ops, rounds, sides, strict=True):
        groups[number, own].append(op)
    return [groups[key] for key in sorted(groups)]


def _leaf_by_leaf(ops: list[Op]) -> list[Op]:
    """Reorders an optimizer's update so that it repeats.

    Optax does one thing to every leaf, then the next thing. Here each leaf's ops come together,
    and the leaves of each layer.
    """
    if any(op.effects for op in ops):
        return ops
    reordered, repeats = [], False
    for group in _rounds(ops, _is_scalar):
        bundled = None if _is_scalar(group[0]) else _bundle(_components(group))
        reordered += bundled or group
        repeats |= bundled is not None
    return reordered if repeats else ops


def _is_scalar(op: Op) -> bool:
    return all(atom.aval.size <= 1 for atom in (*op.inputs, *op.outputs))


def _components(ops: Sequence[Op]) -> list[list[Op]]:
    """The groups of `ops` that pass no results to one another."""
    parent = list(range(len(ops)))

    def root(position: int) -> int:
        while parent[position] != position:
            parent[position] = parent[parent[position]]
            position = parent[position]
        return position

    read_at = readers(ops)
    for position, op in enumerate(ops):
        for reader in (i for var in op.outputs for i in read_at.get(var, ())):
            parent[root(reader)] = root(position)
    components = defaultdict(list)
    for position, op in enumerate(ops):
        components[root(position)].append(op)
    return list(components.values())


def _bundle(components: list[list[Op]]) -> list[Op] | None:
    """Deals equal components out into equal bundles; None if too little repeats."""
    alike: dict[Hashable, list[list[Op]]] = defaultdict(list)
    for ops in components:
        alike[Region(tuple(free_variables(ops)), tuple(ops), ()).key].append(ops)

    def saved(bundles: int) -> int:
        return (bundles - 1) * sum(len(g) // bundles * len(g[0]) for g in alike.values())

    bundles = max(sorted({len(group) for group in alike.values()}), key=saved)
    if 3 * saved(bundles) < sum(map(len, components)):
        return None
    ordered = []
    for number in range(bundles):
        for group in alike.values():
            share = len(group) // bundles
            ordered += group[number * share : (number + 1) * share]
    ordered += [ops for group in alike.values() for ops in group[len(group) // bundles * bundles :]]
    return [op for ops in ordered for op in ops]
