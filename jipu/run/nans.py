"""`jax_debug_nans` and `jax_debug_infs`. As under `jax.jit`, only a step's results raise an alarm.

The step is then run again, to find the first op that went wrong.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jipu.ir.convert import as_function
from jipu.ir.ops import Op, Region, free_variables
from jipu.lower.calls import Call
from jipu.plan.types import Plan, Run
from jipu.run.devices import copy


def wanted_alarms() -> list[str]:
    config: Any = jax.config
    return ["nan"] * config.jax_debug_nans + ["inf"] * config.jax_debug_infs


@contextlib.contextmanager
def alarms_off() -> Iterator[None]:
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def invalid(alarms: Sequence[str], values: Sequence[Any]) -> str | None:
    """The first of `alarms` that one of `values` sets off."""
    floats = [np.asarray(x) for x in values if jnp.issubdtype(x.dtype, jnp.inexact)]
    tests = {"nan": np.isnan, "inf": np.isinf}
    return next((word for word in alarms for x in floats if tests[word](x).any()), None)


def accuse(
    alarms: Sequence[str],
    plan: Plan,
    call: Call,
    micro_batch: int | None,
    function: Callable[..., Any],
    args: Sequence[Any],
    order: Callable[[Run], Sequence[int]],
) -> Any:
    """Makes a call, and raises if its results are invalid. `order` gives its arguments' order."""
    if not isinstance(run := call.instruction, Run):
        return function(*args)
    results = function(*map(copy, args))
    if (word := invalid(alarms, results)) is None:
        return results
    given = dict(zip(order(run), args, strict=True))
    culprit, replica = None, 0
    for replica in range(plan.replicas if run.task.per_replica else 1):
        own = [
            given[i][replica] if plan.buffers[slot].placement.varies else given[i]
            for i, slot in enumerate(run.inputs)
        ]
        if run.task.region and (culprit := _first_invalid([word], run.task.region, own)):
            break
    where = f"{run.task.stage} ({run.task.kind})"
    if micro_batch is not None:
        where += f", micro-batch {micro_batch * plan.replicas + replica}"
    what = f"{culprit.primitive.name}, " if culprit else ""
    line = f"\n  at {culprit.origin.source}" if culprit else ""
    raise FloatingPointError(f"invalid value ({word}) encountered in {what}{where}{line}")


def _first_invalid(alarms: Sequence[str], region: Region, args: Sequence[Any]) -> Op | None:
    values = dict(zip(region.inputs, args, strict=True))
    for op in region.ops:
        inputs = free_variables([op])
        results = as_function(Region(tuple(inputs), (op,), op.outputs))(*map(values.get, inputs))
        if invalid(alarms, results):
            return op
        values.update(zip(op.outputs, results, strict=True))
    return None
