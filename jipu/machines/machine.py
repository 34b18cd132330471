"""What every machine answers: how long work takes, and how much memory it needs."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np

from jipu.ir.cost import Work, work
from jipu.ir.ops import Op
from jipu.machines.flat import Flat
from jipu.machines.memory import Footprint, Interface, TaskPeak

_Bytes = TypeVar("_Bytes", float, np.ndarray)

# A call is free if the host spends at most this share of the devices' time on making it.
_HOST_SHARE = 1 / 8


@dataclass(frozen=True, kw_only=True)
class Rates:
    """FLOPs and bytes a second for one device, and the fixed costs in seconds."""

    half_flops: float
    full_flops: float
    bandwidth: float  # of the bytes that ops touch
    link_bandwidth: float  # between devices
    op_seconds: float = 0.0  # on the device, however small the op is
    call_seconds: float = 0.0  # on the host

    def seconds(self, amount: Work) -> float:
        """A device computes and moves data in turn."""
        computing = amount.half_flops / self.half_flops + amount.full_flops / self.full_flops
        return computing + amount.bytes / self.bandwidth + amount.ops * self.op_seconds

    def ops_seconds(self, ops: Iterable[Op]) -> float:
        return self.seconds(work(ops))

    def transfer_seconds(self, size: _Bytes) -> _Bytes:
        return size / self.link_bandwidth

    def free_calls(self, seconds: float, devices: int) -> float:
        """Into how many calls `seconds` of work may be cut, if one host feeds `devices` alike."""
        return (
            _HOST_SHARE * seconds / (devices * self.call_seconds) if self.call_seconds else np.inf
        )


@dataclass(frozen=True, kw_only=True)
class Machine(abc.ABC):
    """One kind of device."""

    rates: Rates
    # Whether its compiler keeps a recomputation apart from the forward pass, given a barrier.
    keeps_barriers: bool = True
    # How many programs that span several of its devices may be queued; None: any number.
    longest_queue: int | None = None
    tiles: int = 1
    bytes_per_tile: int | None = None  # None: there is no limit
    # Whether a donated argument is freed at its last use, even if no result takes its memory.
    frees_arguments: ClassVar[bool]

    @abc.abstractmethod
    def footprint(self, size: int) -> Footprint:
        """Where a buffer of `size` bytes lies."""

    @abc.abstractmethod
    def task_peak(self, flat: Flat, interface: Interface, ipu: int, replicas: int) -> TaskPeak:
        """What a task needs at its height."""

    @abc.abstractmethod
    def code(self, flats: Iterable[Flat], streamed: int) -> Iterator[tuple[str, Footprint]]:
        """The code of a device that runs `flats`, and trades `streamed` bytes with the host."""
