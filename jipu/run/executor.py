"""The hot path. Dispatch is asynchronous, so the devices overlap as the host walks the calls."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray
from jax.profiler import TraceAnnotation
from jax.sharding import Sharding

from jipu import compat, machines
from jipu.lower.calls import (
    Block,
    Call,
    Drain,
    Enqueue,
    Handover,
    HostLoop,
    Lowered,
    distinct_calls,
)
from jipu.lower.fetching import direction
from jipu.lower.passes import lower
from jipu.plan.types import Exchange, Plan, Run, Transfer
from jipu.run import host, nans
from jipu.run.compile import CompilerOptions, Unit, compile_units, unit_of, units_of
from jipu.run.devices import copy, local_devices, put, sharding_of, struct_of, views

Function: TypeAlias = Callable[..., Sequence[Any]]
# Makes a call in the executor's place, given its micro-batch, its function and its arguments.
Watcher: TypeAlias = Callable[[Call, int | None, Function, Sequence[Any]], Sequence[Any]]

# Slots after the buffers': the current trip, results that nothing reads, and the latest receipt.
_TRIP, _UNUSED, _RECEIPT = -3, -2, -1


def load_plan(
    plan: Plan, donated: Collection[int], options: CompilerOptions | None = None
) -> Executor:
    """Compiles `plan` for the devices that there are. It may use up the `donated` arguments."""
    lowered = lower(plan, local_devices(plan), machines.local(), donated)
    return _Checked(plan, lowered, options)


@dataclass(slots=True)
class _Progress:
    """All the state of one step."""

    slots: list[Any]
    watcher: Watcher | None
    queues: dict[Hashable, deque[Any]] = field(default_factory=lambda: defaultdict(deque))


class _Bound(NamedTuple):
    """A call with its function. One with no `inputs` is given the step's `_Progress`."""

    function: Callable[..., Any]
    inputs: tuple[int, ...] | None
    outputs: tuple[int, ...]
    call: Call


class Executor:
    """Runs one plan on flat arguments. A call keeps no state here, so threads may share one."""

    def __init__(self, lowered: Lowered, compiled: Mapping[Unit, Any]) -> None:
        plan = lowered.plan
        self.lowered = lowered
        self.compiled = compiled
        self.input_shardings = tuple(map(self.sharding, range(plan.argument_count)))
        used = {slot for call in distinct_calls(lowered.calls) for slot in call.instruction.inputs}
        self._arguments = [
            (slot, self.input_shardings[slot], buffer.aval)
            for slot, buffer in enumerate(plan.arguments)
            if slot in used
        ]
        self._layouts = {
            slot: compat.default_layout(at, aval) for slot, at, aval in self._arguments
        }
        self._slots: list[Any] = [None] * (len(plan.buffers) + 3)
        for slot, value in plan.constants.items():
            self._slots[slot] = self._constant(value, self.sharding(slot), plan.buffers[slot].aval)
        self._calls = self._bind_all(lowered.calls)

    def __call__(self, leaves: Sequence[Any], watcher: Watcher | None = None) -> list[Any]:
        slots = self._slots.copy()
        fed = self.lowered.plan.fed
        for slot, sharding, aval in self._arguments:
            leaf = leaves[slot]
            if slot in fed:  # it is read where it is
                slots[slot] = host.readable(leaf)
                continue
            is_there = isinstance(leaf, jax.Array) and leaf.sharding == sharding
            slots[slot] = leaf = leaf if is_there else _place(leaf, sharding, aval)
            if compat.layout_of(leaf) != self._layouts[slot]:
                slots[slot] = copy(leaf)  # its programs were compiled for the default
        if self.lowered.donated and len(set(map(id, leaves))) < len(leaves):
            uses = Counter(map(id, leaves))
            for slot in self.lowered.donated - fed:
                if uses[id(leaves[slot])] > 1 and slots[slot] is not None:
                    slots[slot] = copy(slots[slot])
        watcher = watcher or (_annotated if TraceAnnotation.is_enabled() else None)
        _make(self._calls, _Progress(slots, watcher), None)
        return [slots[slot] for slot in self.lowered.plan.results]

    def placed(self, leaves: Sequence[Any]) -> list[Any]:
        """`leaves` on the devices that a call would move them to."""
        moved = {slot: _place(leaves[slot], at, aval) for slot, at, aval in self._arguments}
        return [moved.get(slot, leaf) for slot, leaf in enumerate(leaves)]

    def spared(self, leaves: Sequence[Any]) -> list[Any]:
        """`leaves`, with a copy of each that a call would use up."""
        donated = self.lowered.donated
        pairs = enumerate(leaves)
        return [copy(x) if i in donated and isinstance(x, jax.Array) else x for i, x in pairs]

    def sharding(self, slot: int) -> Sharding:
        return sharding_of(self.lowered.devices.resolve(self.lowered.plan.buffers[slot].placement))

    def _constant(self, value: Any, sharding: Sharding, aval: ShapedArray) -> jax.Array:
        if not isinstance(value, jax.Array):
            return _place(value, sharding, aval)
        # An executor's plan keeps `value` alive, and so its id, for as long as it keeps the copy.
        if (placed := _copies.get((id(value), sharding))) is None:
            placed = value if value.sharding == sharding else put(value, sharding)
            _copies[id(value), sharding] = placed
        return placed

    def _program(self, unit: Unit) -> Function:
        return self.compiled[unit]

    def _transfer(self, source: int, target: int) -> Callable[[Any], Any]:
        sharding = self.sharding(target)
        if compat.is_key(self.lowered.plan.buffers[target].aval):
            return lambda value: jax.device_put(value, sharding)
        return compat.array_mover(sharding)

    def _reader(self, slot: int) -> Callable[[Any], bool]:
        """What brings a loop's condition to the host."""
        return lambda value: bool(jax.device_get(value))

    def _bind_loop(self, loop: HostLoop) -> Callable[[_Progress], None]:
        blocks: dict[Block, list[_Bound]] = {}
        readers, loops = {}, [loop]
        for each in loops:  # and the loops that are interleaved within it
            if each.condition is not None:
                readers[each.condition] = self._reader(each.condition)
            loops += [block.loop for block in each.blocks if block.loop]
            blocks |= {b: self._bind_all(b.calls) for b in each.blocks if not b.loop}
        return functools.partial(_run_loop, loop, blocks, readers)

    def _bind_transfer(self, transfer: Transfer, outputs: tuple[int, ...], call: Call) -> _Bound:
        plan, inputs = self.lowered.plan, transfer.inputs
        like = struct_of(plan.buffers[transfer.outputs[0]], self.lowered.devices)
        send: Callable[..., Any]
        if transfer.how == "feed":
            send = functools.partial(host.feed, transfer, plan.replicas, like)
            inputs = (*inputs, _TRIP)
        elif transfer.how != "transfer":
            send = functools.partial(
                host.cut if transfer.how == "cut" else host.join, transfer, like
            )
        else:
            send = self._transfer(inputs[0], transfer.outputs[0])
        if direction(transfer, plan) == "store":  # until it has arrived, the device holds it
            return _Bound(lambda *values: (send(*values),) * 2, inputs, (*outputs, _RECEIPT), call)
        return _Bound(lambda *values: (send(*values),), inputs, outputs, call)

    def _bind_all(self, calls: Sequence[Call]) -> list[_Bound]:
        return list(map(self._bind, calls))

    def _bind(self, call: Call) -> _Bound:
        instruction = call.instruction
        inputs, unused = instruction.inputs, set(call.unused)
        outputs = tuple(_UNUSED if slot in unused else slot for slot in instruction.outputs)
        match instruction:
            case Exchange() if instruction.is_view:
                plan, devices = self.lowered.plan, self.lowered.devices
                types = [struct_of(plan.buffers[slot], devices) for slot in instruction.outputs]
                shared = (
                    set(range(len(inputs))) - call.donatable if instruction.how == "stack" else ()
                )
                return _Bound(functools.partial(_regroup, types, shared), inputs, outputs, call)
            case Run() | Exchange():
                unit = unit_of(instruction, self.lowered)
                inputs = tuple(inputs[position] for position in unit.input_order)
                outputs = (*(outputs[position] for position in unit.output_order), _RECEIPT)
                return _Bound(self._program(unit), inputs, outputs, call)
            case Transfer():
                return self._bind_transfer(instruction, outputs, call)
            case Handover():
                copied = [i for i in range(len(outputs)) if i not in call.donatable]
                return _Bound(
                    functools.partial(_hand_over, copied, len(outputs)), inputs, outputs, call
                )
            case HostLoop():
                return _Bound(self._bind_loop(instruction), None, (), call)
            case Enqueue():
                return _Bound(functools.partial(_enqueue, instruction), None, (), call)
            case Drain():
                return _Bound(functools.partial(_drain, instruction), None, (), call)
        return _Bound(_wait, inputs, (), call)


class _Checked(Executor):
    """An executor that heeds `jax_debug_nans`. It then donates nothing, so as to run again."""

    def __init__(self, plan: Plan, lowered: Lowered, options: CompilerOptions | None) -> None:
        super().__init__(lowered, compile_units(units_of(lowered), options))
        self._plan, self._options = plan, options

    def __call__(self, leaves: Sequence[Any], watcher: Watcher | None = None) -> list[Any]:
        if not (alarms := nans.wanted_alarms()):
            return super().__call__(leaves, watcher)
        with nans.alarms_off():
            results = super().__call__(self.spared(leaves), watcher)
            if (word := nans.invalid(alarms, results)) is None:
                return results
            apart = lower(self._plan, self.lowered.devices, machines.local(), (), joins_loops=False)
            accuse = functools.partial(
                nans.accuse, [word], apart.plan, order=lambda run: unit_of(run, apart).input_order
            )
            Executor(apart, compile_units(units_of(apart), self._options))(leaves, accuse)
        raise FloatingPointError(f"invalid value ({word}) encountered in a result of the step")


def _make(calls: Sequence[_Bound], progress: _Progress, micro_batch: int | None) -> None:
    slots, watcher = progress.slots, progress.watcher
    for function, inputs, outputs, call in calls:
        if inputs is None:
            function(progress)
            for slot in call.frees:
                slots[slot] = None
            continue
        args = [slots[slot] for slot in inputs]
        for slot in call.frees:
            slots[slot] = None
        if watcher is None:
            results = function(*args)
        else:
            part = getattr(call.instruction, "micro_batch", None)
            results = watcher(call, micro_batch if part is None else part, function, args)
        for slot, value in zip(outputs, results, strict=True):
            slots[slot] = value
        args = results = value = None  # type: ignore[assignment]


def _run_loop(
    loop: HostLoop,
    blocks: Mapping[Block, Sequence[_Bound]],
    readers: Mapping[int, Callable[[Any], bool]],
    progress: _Progress,
) -> None:
    slots, is_numbered = progress.slots, loop.is_over_micro_batches
    saved: dict[tuple[int, int], Any] = {}  # each iteration's buffers, between its blocks

    def iterations(of: HostLoop, owner: int | None) -> Iterable[int]:
        if (slot := of.condition) is None:
            return range(of.count)
        return itertools.takewhile(
            lambda _: readers[slot](slots[slot] if owner is None else saved[owner, slot]),
            itertools.count(),
        )

    for iteration, block in loop.walk(iterations):
        slots[_TRIP] = iteration
        for slot in block.restores:
            slots[slot] = saved.pop((iteration, slot), None)
        _make(blocks[block], progress, iteration if is_numbered else None)
        for slot in block.saves:
            saved[iteration, slot], slots[slot] = slots[slot], None


def _hand_over(copied: Sequence[int], count: int, *values: Any) -> Sequence[Any]:
    owned = list(values[:count])
    for position in copied:
        owned[position] = copy(owned[position])
    return owned


def _regroup(types: Sequence[Any], copied: Collection[int], *arrays: Any) -> list[Any]:
    """A stack owns its memory, so a shard that something else holds too is copied into it."""
    return views([copy(x) if i in copied else x for i, x in enumerate(arrays)], types)


def _enqueue(instruction: Enqueue, progress: _Progress) -> None:
    if (receipt := progress.slots[_RECEIPT]) is not None:  # or it is another process's program
        progress.queues[instruction.queue].append(receipt)


def _drain(instruction: Drain, progress: _Progress) -> None:
    queue = progress.queues[instruction.queue]
    while len(queue) > instruction.most:
        queue.popleft().block_until_ready()


def _wait(*values: jax.Array) -> tuple[()]:
    for value in values:
        value.block_until_ready()
    return ()


def _place(value: Any, sharding: Sharding, aval: ShapedArray) -> jax.Array:
    if not isinstance(value, jax.Array):
        # A copy, since a device may adopt host memory, which its owner could go on to change.
        value = np.array(value, aval.dtype)
        value = value.item() if aval.weak_type and value.ndim == 0 else value
    return put(value, sharding)


# All the shapes that a function is compiled for share them.
_copies: weakref.WeakValueDictionary[Any, jax.Array] = weakref.WeakValueDictionary()


def _annotated(call: Call, micro_batch: int | None, function: Function, args: Sequence[Any]) -> Any:
    """Names a call while a profile is taken. Stages share programs, so XLA's names cannot do."""
    if not isinstance(run := call.instruction, Run):
        return function(*args)
    task = run.task
    # In the profiler's names, "#" begins the metadata.
    name = "".join(c if c.isprintable() and c != "#" else "_" for c in f"{task.stage} {task.kind}")
    details = {"ipu": task.stage.ipu} | (
        {} if micro_batch is None else {"micro_batch": micro_batch}
    )
    with TraceAnnotation(name, **details):
        return function(*args)
