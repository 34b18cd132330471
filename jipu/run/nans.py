"""Implements `jax_debug_nans` and `jax_debug_infs`, and finds the op at fault.

As under `jax.jit`, only a step's results are checked. If one is invalid, the step is run again to
find the first call that went wrong, and that call is run op by op.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jipu.lower.calls import Call, Lowered
from jipu.plan.types import Run
from jipu.run import cluster
from jipu.run.compile import unit_of
from jipu.run.culprit import first_invalid
from jipu.run.devices import copy, key_data, like_keys
from jipu.run.interpreter import Function

_TESTS: dict[str, Callable[[Any], Any]] = {"nan": np.isnan, "inf": np.isinf}


def wanted_alarms() -> list[str]:
    config: Any = jax.config
    return ["nan"] * config.jax_debug_nans + ["inf"] * config.jax_debug_infs


@contextlib.contextmanager
def alarms_off() -> Iterator[None]:
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def invalid_anywhere(alarms: Sequence[str], results: Sequence[jax.Array]) -> str | None:
    """Returns the first of `alarms` that one of `results` sets off, in any process."""
    raised = cluster.gather([word for word in alarms if _is_invalid(word, results)])
    return next((word for word in alarms if any(word in words for words in raised)), None)


def _is_invalid(word: str, values: Sequence[Any]) -> bool:
    floats = (jnp.asarray(x) for x in values if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact))
    return any(_TESTS[word](np.asarray(s.data)).any() for x in floats for s in x.addressable_shards)


class NanSearch:
    """Watches a step for the first program, in the host's order, whose results are invalid."""

    def __init__(self, word: str, lowered: Lowered) -> None:
        self._word = word
        self._lowered = lowered
        self._numbers = itertools.count()
        self._found: list[tuple[int, Run, int | None, Sequence[Any]]] = []

    def watch(self, call: Call, micro_batch: int | None, function: Function) -> Function:
        if not isinstance(run := call.instruction, Run):
            return function
        number = next(self._numbers)

        def checked(*args: Any) -> Sequence[Any]:
            if any(found[0] < number for found in self._found):
                return function(*args)
            # Another process's program has no completion token, and is given no real arguments.
            results = function(*(copy(x) if isinstance(x, jax.Array) else x for x in args))
            if results[-1] is not None and _is_invalid(self._word, results):
                kept = list(map(copy, args))  # a later call may donate them
                self._found.append((number, run, micro_batch, kept))
            return results

        return checked

    def message(self) -> str:
        """Says where the first invalid value was produced, the same in every process."""
        first = min(self._found, key=lambda found: found[0], default=None)
        found = filter(None, cluster.gather(first and (first[0], *self._describe(*first[1:]))))
        where = min(found, default=["a result of the step"])[-1]
        return f"invalid value ({self._word}) encountered in {where}"

    def _describe(self, run: Run, micro_batch: int | None, args: Sequence[Any]) -> tuple[bool, str]:
        """Returns whether the op is unknown, and the place in words."""
        plan, task = self._lowered.plan, run.task
        given = dict(zip(unit_of(run, self._lowered).input_order, args, strict=True))
        culprit, replica = None, 0
        for replica in range(plan.replicas if task.per_replica else 1):
            own = [
                _on_this_host(given[i], replica if plan.buffers[slot].placement.varies else None)
                for i, slot in enumerate(run.inputs)
            ]
            if all(x is not None for x in own):
                culprit = first_invalid(lambda x: _is_invalid(self._word, x), plan, task, own)
            if culprit:
                break
        where = f"{task.stage} ({culprit.phase if culprit else task.kind})"
        if culprit and culprit.iterations:
            where += f", {culprit.iterations}"
        if micro_batch is not None and (culprit or plan.replicas == 1):
            where += f", micro-batch {micro_batch * plan.replicas + replica}"
        return not culprit, f"{culprit.name}, {where}\n  at {culprit.source}" if culprit else where


def _on_this_host(array: jax.Array, replica: int | None) -> Any:
    """Returns `array`, or one replica's entry of it, or None if this process lacks a part."""
    data, index = key_data(array), () if replica is None else replica
    if array.is_fully_addressable:
        return array if replica is None else array[replica]
    whole, is_held = np.zeros(data.shape, data.dtype), np.zeros(data.shape, bool)
    for shard in data.addressable_shards:
        whole[shard.index], is_held[shard.index] = shard.data, True
    return like_keys(array, jnp.asarray(whole[index])) if is_held[index].all() else None
