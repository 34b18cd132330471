"""Machines say what work costs in time and memory. Here is which one a step is held to."""

from __future__ import annotations

from dataclasses import replace

import jax

from jipu.machines.ipu.machine import Ipu, rates_of
from jipu.machines.machine import Machine, Rates
from jipu.machines.wiring import wiring_of
from jipu.machines.xla.machine import CPU, H100, kernel_rates
from jipu.options import Options
from jipu.targets import MK2, Target


def local() -> Machine:
    """What JAX runs on here. Any accelerator is taken to be as fast as an H100."""
    return CPU if jax.default_backend() == "cpu" else H100


def modelled(options: Options) -> Machine:
    """The machine whose memory a report predicts."""
    if (target := options.target) is None:
        return local()
    if target.kind != "ipu":
        return replace(CPU if target.kind == "cpu" else H100, bytes_per_tile=target.bytes_per_tile)
    return Ipu(
        rates=rates_of(target),
        tiles=target.tiles,
        bytes_per_tile=target.bytes_per_tile,
        target=target,
        proportion=options.available_memory_proportion,  # type: ignore[arg-type]
        in_place="in_place" in options.patterns,
        outlining=options.outlining,
    )


def timed_on(target: Target | None) -> Target:
    """The chip whose rates give modelled times, so that no report depends on where it is made."""
    return target or MK2


def modelled_rates(options: Options) -> Rates:
    target, wiring = timed_on(options.target), wiring_of(options)
    if target.kind == "ipu":
        return replace(rates_of(target), wiring=wiring)
    return kernel_rates(target, wiring)
