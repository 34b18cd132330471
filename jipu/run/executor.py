"""The hot path. Dispatch is asynchronous, so the devices overlap as the host walks the calls."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation

from jipu import compat
from jipu.plan.types import Iterate, Plan, Run, Transfer, Wait
from jipu.run.compile import Unit, compile_units
from jipu.run.devices import Layout, copy, put
from jipu.run.link import Call, Linked, link
from jipu.run.queues import awaited_calls


def load_plan(plan: Plan, donated: Collection[int]) -> Executor:
    """Compiles `plan` for the devices that there are. It may use up the `donated` arguments."""
    layout = Layout(plan.ipus, plan.replicas, tuple(jax.devices()))
    linked = link(plan, layout, donated)
    _let_malloc_keep_memory()
    return Executor(linked, layout, compile_units(linked.units()))


class Executor:
    """Runs one plan on flat arguments. A call keeps no state here, so threads may share one."""

    def __init__(self, linked: Linked, layout: Layout, compiled: Mapping[Unit, Any]) -> None:
        plan = linked.plan
        self.linked = linked
        self.layout = layout
        self.compiled = compiled
        self.input_shardings = tuple(map(layout.sharding, plan.arguments))
        used = {slot for call in linked.calls for slot in call.inputs}.union(linked.results)
        self._arguments = [
            (slot, self.input_shardings[slot], buffer.aval)
            for slot, buffer in enumerate(plan.arguments)
            if slot in used
        ]
        self._slots: list[Any] = [None] * len(plan.buffers)
        for slot, value in plan.constants.items():
            buffer = plan.buffers[slot]
            self._slots[slot] = _constant(value, layout.sharding(buffer), buffer.aval)
        functions = list(map(self._function, linked.calls))
        for position in awaited_calls(linked.calls):
            functions[position] = functools.partial(_finished, functions[position])
        self._calls = [
            (function, call.inputs, call.outputs, call.frees)
            for function, call in zip(functions, linked.calls, strict=True)
        ]

    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        slots = self._slots.copy()
        for slot, sharding, aval in self._arguments:
            leaf = leaves[slot]
            is_there = isinstance(leaf, jax.Array) and leaf.sharding == sharding
            slots[slot] = leaf if is_there else _place(leaf, sharding, aval)
        if self.linked.donated and len(set(map(id, leaves))) < len(leaves):
            uses = Counter(map(id, leaves))
            for slot in self.linked.donated:
                if uses[id(leaves[slot])] > 1 and slots[slot] is not None:
                    slots[slot] = copy(slots[slot])

        calls = self._named_calls if TraceAnnotation.is_enabled() else self._calls
        for function, inputs, outputs, frees in calls:
            for slot, value in zip(outputs, function(*[slots[i] for i in inputs]), strict=True):
                slots[slot] = value
            for slot in frees:
                slots[slot] = None

        results = [slots[slot] for slot in self.linked.results]
        for position in self.linked.borrowed:  # or donating it later would delete the other's
            results[position] = copy(results[position])
        return results

    def placed(self, leaves: Sequence[Any]) -> list[Any]:
        """`leaves` on the devices that a call would move them to."""
        moved = {slot: _place(leaves[slot], *where) for slot, *where in self._arguments}
        return [moved.get(slot, leaf) for slot, leaf in enumerate(leaves)]

    @functools.cached_property
    def _named_calls(self) -> list[Any]:
        """The calls while a profile is taken. Stages share programs, so XLA's names cannot do."""
        return [
            (_named(call.instruction, function), *rest)
            for call, (function, *rest) in zip(self.linked.calls, self._calls, strict=True)
        ]

    def _body(self, linked: Linked) -> Executor:
        return Executor(linked, self.layout, self.compiled)

    def _function(self, call: Call) -> Callable[..., Sequence[Any]]:
        instruction, buffers = call.instruction, self.linked.plan.buffers
        if isinstance(instruction, Transfer):
            target = buffers[call.outputs[0]]
            sharding = self.layout.sharding(target)
            if compat.is_key(target.aval):
                return lambda value: (jax.device_put(value, sharding),)
            move = compat.array_mover(sharding)
            return lambda value: (move(value),)
        if isinstance(instruction, Wait):
            return _wait
        if isinstance(instruction, Iterate):
            body = self._body(call.target)
            shardings = [self.layout.sharding(buffers[slot]) for slot in call.outputs]
            return functools.partial(_iterate, body, instruction.length, call.spare, shardings)
        return self.compiled[call.target]


def _let_malloc_keep_memory() -> None:
    """Spares CPU tasks the page faults on their scratch memory, some 5% of a step.

    glibc hands each freed block of a few megabytes back to the kernel, until it has seen a larger
    one freed, of up to 32 MiB. This one is never touched, so it takes no memory.
    """
    np.empty(31 << 20, np.uint8)


def _place(value: Any, sharding: Any, aval: Any) -> jax.Array:
    if not isinstance(value, jax.Array):
        # A copy, since a device may adopt host memory, which its owner could go on to change.
        value = np.array(value, aval.dtype)
        value = value.item() if aval.weak_type and value.ndim == 0 else value
    return put(value, sharding)


def _constant(value: Any, sharding: Any, aval: Any) -> jax.Array:
    """A copy of an array that the function closes over, since its owner may go on to donate it."""
    if not (isinstance(value, jax.Array) and sharding.is_fully_addressable):
        return _place(value, sharding, aval)
    # An executor's plan keeps `value` alive, and so its id, for as long as it keeps the copy.
    if (copied := _copies.get((id(value), sharding))) is None:
        copied = _copies[id(value), sharding] = copy(_place(value, sharding, aval))
    return copied


# All the shapes that a function is compiled for share them.
_copies: weakref.WeakValueDictionary[Any, jax.Array] = weakref.WeakValueDictionary()


def _named(instruction: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(instruction, Run):
        return function
    task, part = instruction.task, instruction.micro_batch
    # In the profiler's names, "#" begins the metadata.
    name = "".join(c if c.isprintable() and c != "#" else "_" for c in f"{task.stage} {task.kind}")
    details = {"ipu": task.stage.ipu} | ({} if part is None else {"micro_batch": part})
    return jax.profiler.annotate_function(function, name, **details)


def _finished(function: Callable[..., Sequence[Any]], *inputs: Any) -> Sequence[Any]:
    outputs = function(*inputs)
    _wait(outputs[0])
    return outputs


def _wait(*values: jax.Array) -> tuple[()]:
    for value in values:
        value.block_until_ready()
    return ()


def _iterate(
    body: Executor, length: int, spare: Collection[int], shardings: list[Any], *values: Any
) -> list[Any]:
    fixed = len(values) - len(shardings)
    state = [x if i in spare else copy(x) for i, x in enumerate(values) if i >= fixed]
    for _ in range(length):
        state = body([*values[:fixed], *state])
    return list(map(put, state, shardings))
