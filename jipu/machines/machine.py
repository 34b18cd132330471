"""Defines the interface that gives the time and memory of work on one kind of device."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from jipu.machines.flat import Flat
from jipu.machines.memory import Footprint, Interface, TaskPeak
from jipu.machines.rates import Rates


@dataclass(frozen=True, kw_only=True)
class Machine(abc.ABC):
    """Models one kind of device."""

    rates: Rates
    # Whether its compiler keeps a recomputation apart from the forward pass, given a barrier.
    keeps_barriers: bool = True
    # How many programs that span several of its devices may be queued; None: any number.
    longest_queue: int | None = None
    tiles: int = 1
    bytes_per_tile: int | None = None  # None: there is no limit
    # Whether a donated argument is freed at its last use, even if no result takes its memory.
    frees_arguments: ClassVar[bool]
    counts_code: ClassVar[bool] = False  # whether code takes enough memory to be modelled

    @abc.abstractmethod
    def footprint(self, size: int) -> Footprint:
        """Returns the memory that a buffer of `size` bytes takes."""

    @abc.abstractmethod
    def task_peak(self, flat: Flat, interface: Interface, ipu: int, replicas: int) -> TaskPeak:
        """Returns what a task needs at its peak."""

    def code(self, flats: Iterable[Flat], streamed: int) -> Iterator[tuple[str, Footprint]]:
        """Yields the code footprints of a device that runs `flats` and streams `streamed` bytes."""
        return iter(())
