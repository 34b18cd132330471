"""Implements the `Machine` interface for CPUs, GPUs and TPUs under XLA."""

from __future__ import annotations

from dataclasses import dataclass

from jipu import targets
from jipu.machines.flat import Flat
from jipu.machines.machine import Machine
from jipu.machines.memory import Footprint, Interface, TaskPeak
from jipu.machines.rates import Rates
from jipu.machines.xla.peak import peak_on_device
from jipu.targets import Target


@dataclass(frozen=True, kw_only=True)
class Xla(Machine):
    # A CPU runs each op as early as it can, and fuses less than an accelerator does.
    breadth_first: bool = False
    frees_arguments = False

    def footprint(self, size: int) -> Footprint:
        return Footprint(size, 1)

    def task_peak(self, flat: Flat, interface: Interface, ipu: int, replicas: int) -> TaskPeak:
        return peak_on_device(flat, interface, replicas, self.breadth_first)


def xla_machine(target: Target, limit: int | None = None) -> Xla:
    """Returns the machine for a CPU, GPU or TPU, on which a step may take `limit` bytes."""
    if target.kind != "cpu":
        return Xla(rates=Rates(target), bytes_per_tile=limit)
    return Xla(
        rates=Rates(target),
        bytes_per_tile=limit,
        keeps_barriers=False,  # under JAX 0.10
        # XLA lets 32 programs wait on a CPU device, and blocks a thread of its pool to launch one
        # more. If a collective holds the pool's other threads, none is left for its peer.
        longest_queue=12,
        breadth_first=True,
    )


CPU, H100 = xla_machine(targets.CPU), xla_machine(targets.H100)
