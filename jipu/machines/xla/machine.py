"""CPUs and accelerators under XLA."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jipu.machines.flat import Flat
from jipu.machines.machine import Machine, Rates
from jipu.machines.memory import Footprint, Interface, TaskPeak
from jipu.machines.wiring import Wiring
from jipu.machines.xla.peak import peak_on_device
from jipu.machines.xla.timing import KernelRates
from jipu.targets import Target

# XLA fuses about this many ops into a kernel, and only a kernel is launched or touches memory.
_OPS_IN_A_KERNEL = 4


@dataclass(frozen=True, kw_only=True)
class Xla(Machine):
    # A CPU runs each op as early as it can, and fuses less than an accelerator does.
    breadth_first: bool = False
    frees_arguments = False

    def footprint(self, size: int) -> Footprint:
        return Footprint(size, 1)

    def task_peak(self, flat: Flat, interface: Interface, ipu: int, replicas: int) -> TaskPeak:
        return peak_on_device(flat, interface, replicas, self.breadth_first)

    def code(self, flats: Iterable[Flat], streamed: int) -> Iterator[tuple[str, Footprint]]:
        return iter(())


def kernel_rates(target: Target, wiring: Wiring) -> KernelRates:
    """For a target that is no IPU."""
    return KernelRates(
        target=target,
        wiring=wiring,
        half_flops=target.float16_flops,
        full_flops=target.float32_flops,
        bandwidth=target.exchange_bandwidth * _OPS_IN_A_KERNEL,
        link_bandwidth=target.link_bandwidth * target.link_efficiency,
        op_seconds=target.kernel_seconds / _OPS_IN_A_KERNEL,
        call_seconds=target.call_seconds,
        link_seconds=target.link_seconds,
        host_bandwidth=target.host_bandwidth * target.link_efficiency,
        devices_per_host=target.devices_per_host,
        network_bandwidth=target.network_bandwidth * target.link_efficiency,
    )


# The rates of these two only decide what is worth a call, on the devices that really run a step.
# One core. XLA's CPU compiler widens half precision, and under JAX 0.10 it drops barriers.
CPU = Xla(
    rates=Rates(
        half_flops=80e9,
        full_flops=80e9,
        bandwidth=10e9 * _OPS_IN_A_KERNEL,
        link_bandwidth=10e9,
        op_seconds=2e-6 / _OPS_IN_A_KERNEL,
        call_seconds=150e-6,
    ),
    keeps_barriers=False,
    # XLA lets 32 programs wait on a CPU device, and blocks a thread of its pool to launch one more.
    # If a collective holds the pool's other threads, none is left for its peer, and all hang.
    longest_queue=12,
    breadth_first=True,
)
# The maker's figures, and a call's cost to a Python host.
H100 = Xla(
    rates=Rates(
        half_flops=989e12,
        full_flops=495e12,
        bandwidth=3.35e12 * _OPS_IN_A_KERNEL,
        link_bandwidth=450e9,
        op_seconds=3e-6 / _OPS_IN_A_KERNEL,
        call_seconds=150e-6,
    )
)
