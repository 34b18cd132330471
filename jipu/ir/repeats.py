"""Finds runs of ops that repeat back to back, such as a model's unrolled layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jipu.ir.cost import size_bytes
from jipu.ir.ops import Op, inner_code, nested_eqns, readers

_PERIODS_TRIED = 12


@dataclass(frozen=True)
class Repeat:
    """Describes `count` runs of `period` ops each, the first at `start`."""

    start: int
    period: int
    count: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.count


def find_repeats(ops: Sequence[Op], smallest: int) -> list[Repeat]:
    """Returns disjoint repeats, in order, whose runs each have at least `smallest` equations.

    The ops of two runs are alike one by one; their wiring and literals may still differ.
    """
    numbers: dict[object, int] = {}
    kinds = np.array([numbers.setdefault(op.operation.key, len(numbers)) for op in ops], int)
    sizes = np.cumsum([0, *map(equation_count, ops)])
    crossing = crossing_bytes(ops)
    found, pending = [], [(0, len(ops))]
    while pending:
        low, high = pending.pop()
        if stretch := _best_stretch(kinds[low:high], sizes[low : high + 1], smallest):
            start, stop, period = stretch
            found.append(repeat := _align(low + start, low + stop, period, crossing))
            pending += [(low, repeat.start), (repeat.stop, high)]
    return sorted(found, key=lambda repeat: repeat.start)


def equation_count(op: Op) -> int:
    """Returns the number of equations in `op`, nested ones included."""
    eqn = op.operation.eqn
    return sum(1 for _ in nested_eqns(eqn)) if inner_code(eqn) else 1


def crossing_bytes(ops: Sequence[Op]) -> np.ndarray:
    """Returns the bytes of op results that are live before each op, and after the last."""
    change = np.zeros(len(ops) + 2, np.int64)
    read_at = readers(ops)
    for position, op in enumerate(ops):
        for var in op.outputs:
            if var in read_at:
                change[position + 1] += size_bytes(var.aval)
                change[read_at[var][-1] + 1] -= size_bytes(var.aval)
    return np.cumsum(change)[:-1]


def _best_stretch(
    kinds: np.ndarray, sizes: np.ndarray, smallest: int
) -> tuple[int, int, int] | None:
    """Returns the start, stop and period of the periodic stretch that repeats the most code."""
    best, best_saving = None, 0
    for period in _likely_periods(kinds, sizes, smallest):
        same = np.concatenate([[False], kinds[period:] == kinds[:-period], [False]])
        starts, stops = np.flatnonzero(np.diff(same)).reshape(-1, 2).T
        for start, stop in zip(starts, stops, strict=True):
            size = sizes[start + period] - sizes[start]
            if size >= smallest and (saving := (stop - start) // period * size) > best_saving:
                best, best_saving = (int(start), int(stop) + period, period), saving
    return best


def _likely_periods(kinds: np.ndarray, sizes: np.ndarray, smallest: int) -> list[int]:
    """Returns the commonest distances between an op and the next few ops of the same kind."""
    order = np.argsort(kinds, kind="stable")
    votes: Counter[int] = Counter()
    for step in range(1, min(9, len(kinds))):
        first, second = order[:-step], order[step:]
        again = (kinds[first] == kinds[second]) & (sizes[second] - sizes[first] >= smallest)
        for distance in (second - first)[again].tolist():
            votes[distance] += 9 - step
    return sorted(period for period, _ in votes.most_common(_PERIODS_TRIED))


def _align(start: int, stop: int, period: int, crossing: np.ndarray) -> Repeat:
    """Chooses where the runs begin: as many as fit, with the fewest live bytes between them."""
    count = (stop - start) // period
    starts = range(start, stop - count * period + 1)
    narrowest = min(starts, key=lambda at: crossing[at : at + count * period + 1 : period].sum())
    return Repeat(narrowest, period, count)
