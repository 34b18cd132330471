"""What every machine answers: how long work takes, and how much memory it needs."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import numpy as np
from jax.extend.core import Var

from jipu.ir.cost import Work, work
from jipu.ir.ops import Op
from jipu.machines.flat import Flat
from jipu.machines.memory import Footprint, Interface, TaskPeak
from jipu.machines.wiring import Wiring
from jipu.options import STAGE_AXIS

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
    link_seconds: float = 0.0  # for each message between devices
    host_bandwidth: float = math.inf  # between a device and host memory
    devices_per_host: int | None = None  # None: there is one host
    network_bandwidth: float = math.inf  # of each device, to those of other hosts
    wiring: Wiring = field(default_factory=Wiring)

    def seconds(self, amount: Work) -> float:
        """A device computes and moves data in turn."""
        computing = amount.half_flops / self.half_flops + amount.full_flops / self.full_flops
        return computing + amount.bytes / self.bandwidth + amount.ops * self.op_seconds

    def ops_seconds(self, ops: Iterable[Op], kept: Collection[Var] = ()) -> float:
        """`kept` has those of their results that other ops read."""
        return self.seconds(work(ops).shared_by(self.wiring.shards))

    def transfer_seconds(self, size: _Bytes, source: int = 0, target: int = 0) -> _Bytes:
        """From one device of an IPU to its like in another."""
        each, stride = self.devices_per_host, self.wiring.stride(STAGE_AXIS)
        is_far = each is not None and source * stride // each != target * stride // each
        return self.link_seconds + size / (
            self.network_bandwidth if is_far else self.link_bandwidth
        )

    def collective_seconds(self, size: float, devices: int, stride: int = 1) -> float:
        """For `size` bytes to go round `devices` that lie `stride` apart, as in an all-gather.

        They go round each host first, and then each device takes its share round the hosts.
        """
        near = min(devices, max(1, (self.devices_per_host or devices * stride) // stride))
        hosts = -(-devices // near)
        inside = size * (near - 1) / near / self.link_bandwidth
        between = size / near * (hosts - 1) / hosts / self.network_bandwidth
        return inside + between + self.link_seconds * math.log2(devices)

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
