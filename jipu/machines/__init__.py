"""Machines say what work costs in time and memory. Each is built from a `Target`."""

from __future__ import annotations

import jax

from jipu import targets
from jipu.machines.ipu.machine import Ipu
from jipu.machines.machine import Machine
from jipu.machines.rates import Rates
from jipu.machines.wiring import wiring_of
from jipu.machines.xla.machine import xla_machine
from jipu.options import Options
from jipu.targets import Target


def timed_on(target: Target | None) -> Target:
    """Returns the chip whose rates give modelled times: by default, one like JAX's own devices."""
    return target or targets.like(jax.local_devices()[0])


def local() -> Machine:
    """Returns the machine that JAX runs on here, with no memory limit."""
    return xla_machine(timed_on(None), limit=None)


def modelled(options: Options) -> Machine:
    """Returns the machine whose memory and calls a report predicts."""
    if (target := options.target) is None:
        return local()
    if target.kind != "ipu":
        return xla_machine(target, target.usable_bytes_per_tile)
    return Ipu(
        rates=Rates(target),
        tiles=target.tiles,
        bytes_per_tile=target.usable_bytes_per_tile,
        target=target,
        proportion=options.available_memory_proportion,  # type: ignore[arg-type]
        in_place="in_place" in options.patterns,
        outlining=options.outlining,
    )


def modelled_rates(options: Options) -> Rates:
    """Returns the rates that a report's times come from."""
    return Rates(timed_on(options.target), wiring_of(options))
