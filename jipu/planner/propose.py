"""Proposes layouts, ranked by their estimates.

Dynamic programming finds a balanced layout, and a local search then moves its cuts.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jipu.planner.estimate import Doubt, Estimator, Layout

# About how many layouts one round of local search times, and the most rounds.
_PER_ROUND, _ROUNDS = 400, 24
# The cuts that a stage chooses among at one time.
_WINDOW = 96
# More than any time in seconds, so that what does not fit ranks by its memory alone.
_TOO_BIG = 1e9


class Proposal(NamedTuple):
    overflow: float  # the fraction of the memory limit that the fullest IPU needs, or 1 if it fits
    seconds: float
    layout: Layout
    share: float  # the same fraction, but not raised to 1


def propose(estimator: Estimator, starts: Sequence[Sequence[int]], doubt: Doubt) -> list[Proposal]:
    """Returns layouts in which stage `s` begins at one of `starts[s]`, the best first."""
    if (seed := _seed(estimator, starts, doubt)) is None:
        return []
    timed: dict[tuple[int, ...], Proposal] = {}
    expanded = set()
    new = [seed]
    for _ in range(_ROUNDS):
        timed.update(zip(new, _evaluate(estimator, np.array(new), doubt), strict=True))
        found: dict[tuple[int, ...], None] = {}
        for proposal in sorted(timed.values())[: max(1, _PER_ROUND // len(starts) ** 2)]:
            if (cuts := proposal.layout.cuts) not in expanded:
                expanded.add(cuts)
                found.update((n, None) for n in _neighbours(cuts, starts) if n not in timed)
        if not (new := list(found)):
            break
    return sorted(timed.values())


def balanced(estimator: Estimator, starts: Sequence[Sequence[int]], doubt: Doubt) -> list[Proposal]:
    """Returns only the balanced layout that `propose` begins with, or [] if there is none."""
    seed = _seed(estimator, starts, doubt)
    return [] if seed is None else list(_evaluate(estimator, np.array([seed]), doubt))


def _seed(
    estimator: Estimator, starts: Sequence[Sequence[int]], doubt: Doubt
) -> tuple[int, ...] | None:
    def cost(s: int, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        share, recomputes = estimator.memory(s, start, stop, doubt)
        return np.where(
            share > 1, _TOO_BIG * share, estimator.least_seconds(s, start, stop, recomputes)
        )

    # Trying every cut for every stage would take cubic time, so each stage tries the cuts near its
    # previous choice. The first choices divide the work evenly.
    work = estimator.profile.forward[0] + estimator.profile.backward[0]
    cuts = np.searchsorted(work, np.linspace(0, work[-1], len(starts))).tolist()
    for _ in range(_ROUNDS):
        near = [_around(cut, own) for cut, own in zip(cuts, starts, strict=True)]
        if (found := balance(near, cost)) is None:  # as where one segment is most of the work
            return balance(starts, cost)
        ends = ({a[0], a[-1]} - {b[0], b[-1]} for a, b in zip(near, starts, strict=True))
        if not any(cut in own for cut, own in zip(found, ends, strict=True)):
            break
        cuts = list(found)
    return found


def _around(cut: int, starts: Sequence[int]) -> Sequence[int]:
    first = min(bisect.bisect_left(starts, cut) - _WINDOW // 2, len(starts) - _WINDOW)
    return starts[max(0, first) :][:_WINDOW]


def balance(
    starts: Sequence[Sequence[int]], cost: Callable[[int, np.ndarray, np.ndarray], np.ndarray]
) -> tuple[int, ...] | None:
    """Returns increasing cuts, one from each of `starts`, that minimize the costliest stage.

    Ties go to the most even cuts, whose costs have the least sum of squares.
    """
    if not all(map(len, starts)):
        return None
    tables = []
    worst = np.zeros(len(starts[0]))
    for s, pair in enumerate(itertools.pairwise(starts)):
        start, stop = np.ix_(*pair)
        tables.append(np.where(start < stop, cost(s, start, stop), np.inf))
        worst = np.maximum(worst[:, None], tables[-1]).min(0)
    if np.isinf(limit := worst.min()):
        return None
    total, choices = np.zeros(len(starts[0])), []
    for table in tables:
        totals = total[:, None] + np.where(table <= limit, table**2, np.inf)
        total = totals.min(0)
        choices.append(totals.argmin(0))
    path = [int(total.argmin())]
    for choice in reversed(choices):
        path.insert(0, int(choice[path[0]]))
    return tuple(options[index] for options, index in zip(starts, path, strict=True))


def _evaluate(estimator: Estimator, cuts: np.ndarray, doubt: Doubt) -> Iterator[Proposal]:
    stages = range(cuts.shape[1] - 1)
    memory = [estimator.memory(s, cuts[:, s], cuts[:, s + 1], doubt) for s in stages]
    shares = np.max([share for share, _ in memory], axis=0)
    recomputes = np.transpose([more for _, more in memory])
    seconds = estimator.seconds(cuts, recomputes)
    layouts = map(Layout, map(tuple, cuts.tolist()), map(tuple, recomputes.tolist()))
    return map(Proposal, shares.clip(1).tolist(), seconds.tolist(), layouts, shares.tolist())


def _neighbours(
    cuts: tuple[int, ...], starts: Sequence[Sequence[int]]
) -> Iterator[tuple[int, ...]]:
    """Yields `cuts` with a run of them moved by one place, which shifts work between stages."""
    indices = [options.index(cut) for options, cut in zip(starts, cuts, strict=True)]
    for first, step in itertools.product(range(1, len(cuts) - 1), (-1, 1)):
        moved = list(cuts)
        for s in range(first, min(len(cuts) - 1, first + max(2, _PER_ROUND // len(cuts)))):
            if not 0 <= indices[s] + step < len(starts[s]):
                break
            moved[s] = starts[s][indices[s] + step]
            if all(a < b for a, b in itertools.pairwise(moved)):
                yield tuple(moved)
