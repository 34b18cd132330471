"""Finds further calls of a model in one loss, such as a teacher's, so that all share its cuts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence

from jax.extend.core import Var

from jipu.ir.ops import Op, dependents, variables


def split_calls(ops: Sequence[Op], heavy: Collection[Op]) -> tuple[list[Op], list[list[Op]]]:
    """`ops` without the later calls, and those calls.

    A later call starts where the first did in the user's code, and needs none of its heavy ops.
    """
    rest, calls = list(ops), []
    depths = _depths(ops, heavy)
    roots = [op for op in ops if op in heavy and depths[op] == 1]
    for root in (op for op in roots[1:] if _site(op) == _site(roots[0])):
        if root not in rest:
            continue
        start = rest.index(root)
        earlier = [op for op in rest[:start] if op in heavy]
        joined = dependents(rest, (var for op in earlier for var in op.outputs))
        first_depth = max(depths[op] for op in earlier)
        # It begins after the last op that continues the calls before it.
        while joined.isdisjoint(rest[start - 1].outputs):
            start -= 1
        apart = [op for op in rest[start:] if joined.isdisjoint(op.outputs)]
        call = _one_call(apart, roots, depths)
        if first_depth > 1 and 4 * max(depths[op] for op in call) > max(4, first_depth):
            calls.append(call)
            taken = set(call)
            rest = [op for op in rest if op not in taken]
    return rest, calls


def twins(
    first: Sequence[Op], later: Sequence[Op], weights: Callable[[Op], set[Var]]
) -> dict[Op, Op]:
    """For the heavy ops of a `later` call, those of the `first` call that correspond to them.

    That is the one that reads the same weights, or else the one as far along from the same line.
    """
    reader = {var: op for op in reversed(first) for var in weights(op)}
    reads = Counter(var for op in first for var in weights(op))
    found = {op: reader[var] for op in later for var in weights(op) if reads[var] == 1}
    if 4 * len(found) > len(later):
        return found
    alike: dict[Hashable, tuple[list[Op], list[Op]]] = defaultdict(lambda: ([], []))
    for side, ops in enumerate((first, later)):
        for op in ops:
            alike[_site(op)][side].append(op)
    return {
        op: theirs[i * len(theirs) // len(own)]
        for theirs, own in alike.values()
        for i, op in enumerate(own if theirs else ())
    }


def _one_call(ops: Sequence[Op], roots: Sequence[Op], depths: dict[Op, int]) -> list[Op]:
    """`ops`, up to where yet another call starts."""
    deepest = 0
    for position, op in enumerate(ops):
        if deepest > 1 and op in roots and _site(op) == _site(roots[0]):
            return list(ops[:position])
        deepest = max(deepest, depths[op])
    return list(ops)


def _site(op: Op) -> Hashable:
    """Two instances of a model may differ in all but their innermost scope."""
    return op.primitive, op.origin.source, op.origin.scope.rpartition("/")[2]


def _depths(ops: Sequence[Op], heavy: Collection[Op]) -> dict[Op, int]:
    """For each op, the most heavy ops on a path that ends with it."""
    reached: dict[Var, int] = {}
    depths = {}
    for op in ops:
        before = max((reached.get(var, 0) for var in variables(op.inputs)), default=0)
        depths[op] = before + (op in heavy)
        reached.update(dict.fromkeys(op.outputs, depths[op]))
    return depths
