"""Refuses a step that cannot fit the real devices, before it runs and anything is donated.

The memory model may be too high, so it only explains. The verdict comes from the plan's own
buffers, and from the temporaries that XLA says that each compiled program needs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax

from jipu import machines, probes, targets
from jipu.api.executable import Executable
from jipu.cost.advice import out_of_memory_message
from jipu.cost.compiled import memory_analysis
from jipu.cost.describe import describe
from jipu.errors import OutOfMemoryError
from jipu.lower.calls import Lowered
from jipu.lower.passes import lower
from jipu.planner.planner import Decision
from jipu.report.text import counted, format_bytes, fullest
from jipu.run.devices import local_devices

_EXHAUSTED = ("RESOURCE_EXHAUSTED", "out of memory", "Out of memory")


def compile_if_it_fits(
    compile: Callable[[], Executable], decision: Decision, donated: Collection[int], name: str
) -> Executable:
    if (limit := probes.memory_limit(jax.local_devices()[0])) is None:  # as on a CPU
        return compile()
    lowered = lower(decision.plan, local_devices(decision.plan), machines.local(), donated)
    if (need := memory_analysis(lowered, {}).peak_memory_in_bytes) > limit:
        raise _refusal(f"needs at least {format_bytes(need)}", need, limit, lowered, decision, name)
    try:
        executable = compile()
    except jax.errors.JaxRuntimeError as error:  # the autotuner tries kernels on real buffers
        if not any(words in str(error) for words in _EXHAUSTED):
            raise
        problem = "ran out of memory while XLA compiled it"
        raise _refusal(problem, 1.1 * limit, limit, lowered, decision, name) from error
    if jax.process_count() > 1:  # each knows only its own programs, and all must decide alike
        return executable
    if (need := executable.memory_analysis().peak_memory_in_bytes) > limit:
        raise _refusal(f"needs {format_bytes(need)}", need, limit, lowered, decision, name)
    return executable


def _refusal(
    problem: str, need: float, limit: int, lowered: Lowered, decision: Decision, name: str
) -> OutOfMemoryError:
    """Builds the error. Its report models a chip with one IPU's part of a device's memory."""
    device, plan, donated = jax.local_devices()[0], decision.plan, lowered.donated
    sharing = -(-plan.ipus // lowered.devices.groups)
    like: Any = targets.like(device)

    def on(capacity: int) -> Any:
        target = replace(like, bytes_per_tile=max(1, capacity), memory_fraction=1.0)
        options = replace(decision.options, target=target)
        return options, describe(plan, options, donated, name, jax.device_count())

    options, report = on(limit // sharing)
    if report.fits:  # the model underestimates, so lower the limit to match
        options, report = on(
            min(int(fullest(report).total * limit / need), fullest(report).total - 1)
        )
    kind, room = device.device_kind, format_bytes(limit)
    lines = [f"Out of memory on {kind}: the step {problem}, and a device has {room}."]
    if sharing > 1:
        lines.append(f"  {counted(sharing, 'IPU')} share each device, and below each has its part.")
    why = out_of_memory_message(report, plan, options, donated, decision.plan_with)
    lines.append(why.replace("Out of memory on", "  In the model, on", 1))
    return OutOfMemoryError("\n".join(lines), replace(report, chosen=decision.chosen))
