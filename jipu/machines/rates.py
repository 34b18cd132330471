"""Converts amounts of computation and communication to seconds on a `Target`.

Every modelled time comes from here: those of a report, of the planner's estimates and of lowering.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jax.extend.core import Var

from jipu.ir.cost import Work, work
from jipu.ir.ops import Op, Region, free_variables, variables
from jipu.machines.flat import flat_form
from jipu.machines.memory import Interface
from jipu.machines.wiring import Wiring
from jipu.machines.xla.timing import program_time
from jipu.options import STAGE_AXIS
from jipu.targets import Target

# The planner times many layouts at once, so a size or a time may be an array.
_Amount = TypeVar("_Amount", float, np.ndarray)
_Pass = TypeVar("_Pass", bound=Hashable)

# A call counts as free if dispatching it takes the host at most this fraction of the devices' time.
_HOST_SHARE = 1 / 8
# XLA fuses about this many ops into a kernel, and only a kernel is launched or touches memory.
_OPS_IN_A_KERNEL = 4


class Message(NamedTuple, Generic[_Pass]):
    """Describes the bytes that one pass sends to another from each of its devices."""

    size: float | np.ndarray
    sender: _Pass
    receiver: _Pass
    source: int  # the IPUs of the two passes
    target: int


@dataclass(frozen=True)
class Rates:
    """Gives the time of work on a chip, and of messages between chips with a given wiring."""

    target: Target
    wiring: Wiring = field(default_factory=Wiring)

    @property
    def call_seconds(self) -> float:
        return self.target.call_seconds

    @property
    def unit(self) -> str:
        """Returns the word for one stage's devices in one replica, such as "IPU" or "GPU group"."""
        return self.target.unit(self.wiring.shards)

    def seconds(self, amount: Work) -> float:
        """Returns the time of work that is known only by its FLOP, byte and op counts.

        This is exact for an IPU, which computes and exchanges in turn, op by op. For XLA it assumes
        average fusion, which is enough for lowering: a loaded plan has no ops to look at.
        """
        chip = self.target
        computing = amount.half_flops / chip.float16_flops + amount.full_flops / chip.float32_flops
        moving = amount.bytes / chip.exchange_bandwidth + amount.ops * chip.kernel_seconds
        return computing + moving / (1 if chip.kind == "ipu" else _OPS_IN_A_KERNEL)

    def ops_seconds(self, ops: Iterable[Op], kept: Collection[Var] = ()) -> float:
        """Returns the time of `ops` as one program, if its devices share the work evenly.

        `kept` has those of their results that other ops read.
        """
        if self.target.kind == "ipu":
            return self.seconds(work(ops).shared_by(self.wiring.shards))
        flat = flat_form(program_of(tuple(ops), kept))
        return program_time(flat, Interface(), 1, self).seconds / self.wiring.shards

    def free_calls(self, seconds: float, devices: int) -> float:
        """Returns how many free calls `seconds` of work allows, if one host drives `devices`."""
        cost = devices * self.call_seconds
        return _HOST_SHARE * seconds / cost if cost else math.inf

    def host_transfer_seconds(self, size: float) -> float:
        """Returns the time to copy `size` bytes between a device and its host's memory."""
        chip = self.target
        return chip.link_seconds + size / (chip.host_bandwidth * chip.link_efficiency)

    def crosses_hosts(self, source: int, target: int) -> bool:
        """Returns whether a transfer between two IPUs goes over the network."""
        return self.host_of_ipu(source) != self.host_of_ipu(target)

    def host_of_ipu(self, ipu: int) -> int:
        """Returns the host that has the first of an IPU's devices."""
        return self._host_of(ipu * self.wiring.stride(STAGE_AXIS))

    def transfer_seconds(self, size: _Amount, source: int = 0, target: int = 0) -> _Amount:
        """Returns the time to send `size` bytes from each device of one IPU to its counterpart."""
        return self.target.link_seconds + size / self._bandwidth(self.crosses_hosts(source, target))

    def with_messages(
        self, durations: Mapping[_Pass, _Amount], messages: Iterable[Message[_Pass]]
    ) -> tuple[dict[_Pass, _Amount], dict[_Pass, _Amount]]:
        """Returns how long each pass holds its devices, and how late its inputs arrive.

        Within a host a transfer is a copy, which overlaps computing. Between hosts it is a program
        that holds both the sender and the receiver.
        """
        held = dict(durations)
        delays: dict[_Pass, _Amount] = defaultdict(float)  # type: ignore[arg-type]
        for size, sender, receiver, source, target in messages:
            seconds: _Amount = self.transfer_seconds(size, source, target)  # type: ignore[arg-type, assignment, type-var]
            if self.crosses_hosts(source, target):
                held |= {end: held.get(end, 0.0) + seconds for end in (sender, receiver)}
            elif source != target:
                delays[receiver] = delays[receiver] + seconds
        return held, dict(delays)

    def collective_seconds(self, kind: str, size: float, devices: Sequence[int]) -> float:
        """Returns the time of a collective, given the larger of a device's operand and result.

        `kind` is XLA's name. `devices` are numbered as in `Wiring`; for a "collective-permute" they
        are the two ends of its longest hop.
        """
        count, hosts = len(devices), len(set(map(self._host_of, devices)))
        if count == 1 or not size:
            return 0.0
        latency = self.target.link_seconds * math.log2(count)
        if kind == "collective-permute":
            return latency + size / self._bandwidth(hosts > 1)
        near = count / hosts
        link, network = (self._bandwidth(far) * self.target.ring_links for far in (False, True))
        if kind == "all-to-all":  # each device sends each part straight to its receiver
            return latency + size / count * max((near - 1) / link, (count - near) / network)
        # One ring runs within each host, and then each device's part goes round a ring of hosts.
        once = latency + size / near * ((near - 1) / link + (hosts - 1) / hosts / network)
        return 2 * once if kind == "all-reduce" else once

    def _host_of(self, device: int) -> int:
        return 0 if self.target.kind == "ipu" else device // self.target.devices_per_host

    def _bandwidth(self, between_hosts: bool) -> float:
        chip = self.target
        peak = chip.network_bandwidth if between_hosts else chip.link_bandwidth
        return peak * chip.link_efficiency


def program_of(ops: Sequence[Op], kept: Collection[Var] = ()) -> Region:
    """Returns `ops` as a program, whose results are those that are `kept` or that end it."""
    read = {var for op in ops for var in variables(op.inputs)}
    ends = {var for op in ops if read.isdisjoint(op.outputs) for var in op.outputs}
    made = (var for op in ops for var in op.outputs if var in kept or var in ends)
    return Region(tuple(free_variables(ops)), tuple(ops), tuple(made))
