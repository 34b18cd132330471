"""Defines the records of where a step's time goes, and helpers that group and sum them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

KINDS = "matmul", "other ops", "collectives", "transfers", "host", "idle"

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class TimeRecord:
    """Gives the modelled time that one IPU spends on one kind of work in a step.

    An IPU's records add up to the step's time. "transfers" and "host" are the time that the step
    would save if transfers, or the host's dispatch, took none. Like "idle", they have no stage.
    """

    kind: str  # one of `KINDS`; "matmul" includes convolutions and attention
    seconds: float
    ipu: int
    stage: int | None = None
    layer: str = ""  # the user's named scopes or, with none, the user's functions
    source: str = ""  # the line that takes the most of this time


def grouped(
    records: Iterable[TimeRecord], key: Callable[[TimeRecord], _Key]
) -> dict[_Key, list[TimeRecord]]:
    """Returns the records that have each value of `key`."""
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def by_kind(records: Iterable[TimeRecord]) -> dict[str, float]:
    """Adds up the seconds of each of `KINDS`."""
    totals = dict.fromkeys(KINDS, 0.0)
    for record in records:
        totals[record.kind] += record.seconds
    return totals
