"""Finds further calls of a model in one loss, such as a teacher's, so that all share its cuts.

Otherwise the calls would look like one deeper model, and each would get different stages.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence

from jax.extend.core import Var

from jipu.ir.ops import Op, dependents, variables


def split_calls(
    ops: Sequence[Op], heavy: Collection[Op], weights: Callable[[Op], Sequence[Var]]
) -> tuple[list[Op], list[list[Op]]]:
    """Returns `ops` without the later calls, and those calls.

    A later call needs no heavy op of the first. It starts on the same line of the user's code, or,
    if the calls differ, as with adapters on and off, with some of the same weights.
    """
    rest, calls = list(ops), []
    depths = _depths(ops, heavy)
    roots = [op for op in ops if op in heavy and depths[op] == 1]
    first_readers = {var: op for op in reversed(roots) for var in weights(op)}
    restarts = [
        op
        for op in roots[1:]
        if _site(op) == _site(roots[0]) or any(first_readers[v] is not op for v in weights(op))
    ]
    for root in restarts:
        if root not in rest:
            continue
        # The later call begins after the last op that continues the first call.
        start, continued = rest.index(root), dependents(rest, roots[0].outputs)
        while continued.isdisjoint(rest[start - 1].outputs):
            start -= 1
        earlier = [op for op in rest[:start] if op in heavy]
        joined = dependents(rest, (var for op in earlier for var in op.outputs))
        first_depth = max(depths[op] for op in earlier)
        apart = [op for op in rest[start:] if joined.isdisjoint(op.outputs)]
        call = _one_call(apart, root, restarts, depths)
        if first_depth > 1 and 4 * max(depths[op] for op in call) > max(4, first_depth):
            calls.append(call)
            taken = set(call)
            rest = [op for op in rest if op not in taken]
    return rest, calls


def twins(
    first: Sequence[Op], later: Sequence[Op], weights: Callable[[Op], Sequence[Var]]
) -> dict[Op, Op]:
    """Maps the heavy ops of a `later` call to the corresponding ops of the `first` call.

    Ops correspond if they read the same weights. If too few do, ops from the same source line are
    paired by their relative position.
    """
    found = _paired(first, later, weights)
    return found if 4 * len(found) > len(later) else _paired(first, later, lambda op: [_site(op)])


def _paired(
    first: Sequence[Op], later: Sequence[Op], keys: Callable[[Op], Collection[Hashable]]
) -> dict[Op, Op]:
    """Pairs each later op with the op at the same relative position among those with its key."""
    alike: dict[Hashable, tuple[list[Op], list[Op]]] = defaultdict(lambda: ([], []))
    for side, ops in enumerate((first, later)):
        for op in ops:
            for key in keys(op):
                alike[key][side].append(op)
    return {
        op: theirs[i * len(theirs) // len(own)]
        # A key that few ops share is the most specific, so it comes last and wins.
        for theirs, own in sorted(alike.values(), key=lambda pair: -len(pair[0]))
        for i, op in enumerate(own if theirs else ())
    }


def _one_call(
    ops: Sequence[Op], root: Op, restarts: Collection[Op], depths: dict[Op, int]
) -> list[Op]:
    """Returns `ops`, up to where yet another call starts after the one that `root` is in."""
    deepest = 0
    for position in range(ops.index(root), len(ops)):
        # An adapter's two matmuls may come between the first matmuls of one call.
        if deepest > 2 and ops[position] in restarts:
            return list(ops[:position])
        deepest = max(deepest, depths[ops[position]])
    return list(ops)


def _site(op: Op) -> Hashable:
    """Returns where an op is written. Two instances of a model may share only the last scope."""
    return op.primitive, op.origin.source, op.origin.scope.rpartition("/")[2]


def _depths(ops: Sequence[Op], heavy: Collection[Op]) -> dict[Op, int]:
    """Returns, for each op, the largest number of heavy ops on any path that ends with it."""
    reached: dict[Var, int] = {}
    depths = {}
    for op in ops:
        before = max((reached.get(var, 0) for var in variables(op.inputs)), default=0)
        depths[op] = before + (op in heavy)
        reached.update(dict.fromkeys(op.outputs, depths[op]))
    return depths
