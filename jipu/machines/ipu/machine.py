"""Implements the `Machine` interface for an IPU target."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jipu.machines.flat import Flat
from jipu.machines.ipu.code import code_footprints
from jipu.machines.ipu.peak import Rules, peak_on_chip
from jipu.machines.ipu.tiles import spread
from jipu.machines.machine import Machine
from jipu.machines.memory import Footprint, Interface, TaskPeak
from jipu.targets import Target


@dataclass(frozen=True, kw_only=True)
class Ipu(Machine):
    """Models an IPU chip, with the options that affect its memory."""

    target: Target
    proportion: float | tuple[float, ...]  # for all IPUs, or for each
    in_place: bool
    outlining: bool
    frees_arguments = counts_code = True

    def footprint(self, size: int) -> Footprint:
        return spread(size, self.target)

    def task_peak(self, flat: Flat, interface: Interface, ipu: int, replicas: int) -> TaskPeak:
        share = self.proportion[ipu] if isinstance(self.proportion, tuple) else self.proportion
        return peak_on_chip(flat, interface, Rules(self.target, share, self.in_place, replicas))

    def code(self, flats: Iterable[Flat], streamed: int) -> Iterator[tuple[str, Footprint]]:
        return code_footprints(flats, streamed, self.target, self.outlining)
