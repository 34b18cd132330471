"""Turns the ranges of an array that stages read into the cuts of that array."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax.core import ShapedArray

from jipu.ir.ops import Stage
from jipu.ir.stacks import Cuts, Piece, can_split

_KINDS = "layers", "slice", "run"
_MOST_LAYERS = 1024


class Demand(NamedTuple):
    """Says that a stage needs the entries from `start` to `stop` along an axis."""

    axis: int
    stage: Stage
    start: int
    stop: int
    # "layers" for a single entry or a scan's operand, "run" for a part of an update or of a strided
    # slice, or else "slice".
    kind: str = "layers"


def demands_for(axis: int, stage: Stage, entries: range, kind: str = "layers") -> list[Demand]:
    """Returns the demands for `entries`. A strided range may become one for each entry."""
    if abs(entries.step) > 1 and kind != "slice" and len(entries) <= _MOST_LAYERS:
        return [Demand(axis, stage, entry, entry + 1, "run") for entry in entries]
    return [Demand(axis, stage, *bounds(entries), kind)]


def merged(demands: Iterable[Demand]) -> list[Demand]:
    """Merges each stage's overlapping demands.

    Demands of the kind "run" also merge with adjacent ones, so that a stage updates its part of a
    cache in place.
    """
    done: list[Demand] = []
    for each in sorted(demands):
        last = done[-1] if done else None
        kind = max(last.kind, each.kind, key=_KINDS.index) if last else each.kind
        if last and last[:2] == each[:2] and each.start < last.stop + (kind == "run"):
            done[-1] = last._replace(stop=max(last.stop, each.stop), kind=kind)
        else:
            done.append(each)
    return done


def resolve(aval: ShapedArray, demands: Iterable[Demand]) -> Cuts | None:
    """Returns the cuts that `demands` ask for, on the axis that they spread over the most IPUs.

    Returns None if one IPU would hold everything.
    """
    by_axis = itertools.groupby(merged(demands), lambda each: each.axis)
    found = (tiled(aval, axis, longest_first(aval, own)) for axis, own in by_axis)
    return max(filter(None, found), key=lambda cuts: len(cuts.holders), default=None)


def longest_first(aval: ShapedArray, demands: Iterable[Demand]) -> list[Piece]:
    """Returns the demands for a proper part of `aval`, in the order in which they are granted."""
    proper = (each for each in demands if each.stop - each.start < aval.shape[each.axis])
    pieces = (Piece(each.start, each.stop, each.stage) for each in proper)
    return sorted(pieces, key=lambda piece: (piece.start - piece.stop, piece.stage))


def tiled(aval: ShapedArray, axis: int, claims: Iterable[Piece]) -> Cuts | None:
    """Grants each claim in turn the entries that are still free, if those are at least half of it.

    So `tokens[:-1]` and `tokens[1:]` cut nothing. Entries that nobody claims go to a neighbour's
    stage. Returns None if one IPU would hold everything.
    """
    granted: list[Piece] = []
    for claim in claims:
        free = list(_gaps(granted, claim.start, claim.stop))
        if 2 * sum(map(len, free)) >= claim.stop - claim.start:
            for gap in free:
                bisect.insort(granted, Piece(gap.start, gap.stop, claim.stage))
    if len({piece.stage.ipu for piece in granted}) < 2 or not can_split(aval, axis):
        return None
    for gap in list(_gaps(granted, 0, aval.shape[axis])):
        at = bisect.bisect(granted, gap.start, key=lambda piece: piece.start)
        granted.insert(at, Piece(gap.start, gap.stop, granted[max(at - 1, 0)].stage))
    return Cuts(axis, tuple(granted))


def _gaps(pieces: list[Piece], start: int, stop: int) -> Iterator[range]:
    """Yields the ranges between `start` and `stop` that the sorted `pieces` leave free."""
    for at in range(bisect.bisect(pieces, start, key=lambda piece: piece.stop), len(pieces)):
        if pieces[at].start >= stop:
            break
        if start < pieces[at].start:
            yield range(start, pieces[at].start)
        start = pieces[at].stop
    if start < stop:
        yield range(start, stop)


def sources(entries: range, span: range, start: int, stop: int) -> range:
    """Returns which of an operand's `entries` make the result's entries from `start` to `stop`.

    All the `entries` together make the result's `span`, which a reshape may give another length.
    """
    first, last = (min(max(end - span.start, 0), len(span)) for end in (start, stop))
    if first >= last:
        return range(0)
    return entries[first * len(entries) // len(span) : -(-last * len(entries) // len(span))]


def targets(entries: range, span: range, start: int, stop: int) -> range:
    """Returns the part of `span` that holds those of `entries` that are from `start` to `stop`."""
    rising = entries if entries.step > 0 else entries[::-1]
    first, last = (bisect.bisect_left(rising, end) for end in (start, stop))
    return span[first:last] if entries.step > 0 else span[len(span) - last : len(span) - first]


def bounds(entries: range) -> tuple[int, int]:
    """Returns the start and stop of the shortest slice that holds `entries`."""
    return min(entries[0], entries[-1]), max(entries[0], entries[-1]) + 1
