"""Decides which IPUs have room for working copies.

Cuts, schedules and recomputation are chosen without them, so they only use memory that is left.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterator

import jax
from jax.sharding import AbstractMesh

from jipu import machines, probes
from jipu.cost.memory import MemoryModel
from jipu.options import Options
from jipu.plan.types import Plan

# The memory model may be 5% too low. A real device also holds arrays that are not the step's.
_OF_A_TARGET, _OF_A_DEVICE, _OF_THE_HOST = 0.95, 0.9, 0.5


def may_copy(options: Options) -> bool:
    """Returns whether the planner may add working copies.

    It never does on an IPU target, whose memory is too scarce for them and too fast to need them.
    """
    is_ipu = options.target is not None and options.target.kind == "ipu"
    return options.working_copies is None and not is_ipu and not options.offload_weights


def with_copies_that_fit(
    build: Callable[[Callable[[int], bool]], Plan], options: Options, donated: Collection[int]
) -> tuple[Plan, MemoryModel | None]:
    """Returns the plan with the most working copies that fit, and its memory model if needed.

    `build` makes a plan, given a function that says whether an IPU has room.
    """
    full: set[int] = set()
    while True:
        plan = build(lambda ipu: may_copy(options) and ipu not in full)
        copying = {stage.ipu for stage in plan.copying_stages}
        if not copying or options.working_copies:
            return plan, None
        memory = MemoryModel(plan, options, donated)
        peaks = [memory.peak(ipu).total for ipu in range(plan.ipus)]
        limits = list(_limits(plan, options, memory))
        over = {ipu for ipu in copying for size, share in limits if peaks[ipu] > share * size}
        # Copies can change the schedule, and so the stashes of an IPU that has none.
        if not over and all(max(peaks) <= size for size, _ in limits):
            return plan, memory
        full.update(over or copying)


def _limits(plan: Plan, options: Options, memory: MemoryModel) -> Iterator[tuple[float, float]]:
    """Yields an IPU's bytes on the target and on this machine, each with the usable fraction."""
    if target := machines.modelled(options).bytes_per_tile:
        yield target, _OF_A_TARGET
    if (size := probes.memory_limit(jax.local_devices()[0])) is not None:
        here = size / math.ceil(plan.device_count / jax.device_count()), _OF_A_DEVICE
    elif options.target is None and hasattr(os, "sysconf"):
        # Round, so that processes on hosts with slightly different memory reach the same plan.
        size = 1 << round(math.log2(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")))
        here = size * jax.process_count() / plan.device_count, _OF_THE_HOST
    else:
        return
    # A step whose arguments alone are too large is being planned for some other machine.
    resident = (b for b in plan.arguments if b.placement.memory == "device")
    least = sum(memory.size(b) * len(b.placement.ipus) for b in resident) / plan.ipus
    if least <= here[0] and not isinstance(options.mesh, AbstractMesh):
        yield here
