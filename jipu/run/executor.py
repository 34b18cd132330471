"""Compiles a plan for this process's devices, and binds each of its calls to a function.

Dispatch is asynchronous, so the devices overlap as the host walks the calls.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.profiler import TraceAnnotation
from jax.sharding import Sharding

from jipu import compat, machines
from jipu.ir.ops import nested_eqns
from jipu.lower.calls import Block, Call, Drain, Enqueue, Handover, HostLoop, distinct_calls
from jipu.lower.fetching import direction
from jipu.lower.passes import lower
from jipu.plan.types import Exchange, Plan, Run, Task, Transfer
from jipu.run import host, interpreter, nans
from jipu.run.compile import CompilerOptions, Unit, compile_units, unit_of, units_of
from jipu.run.devices import copy, local_devices, put, sharding_of, struct_of, views
from jipu.run.dispatch import Dispatcher, Pending
from jipu.run.interpreter import ITERATION, TOKEN, UNUSED, Bound, Frame, Function, Reader, Watcher


class Executor:
    """Runs one plan on flat arguments. A call keeps no state here, so threads may share one.

    Args:
        plan: What to run.
        donated: The arguments whose memory a call may reuse.
        options: XLA's, for every program.
        fuses_loops: Whether several micro-batches may be fused into one call.
    """

    def __init__(
        self,
        plan: Plan,
        donated: Collection[int],
        options: CompilerOptions | None = None,
        fuses_loops: bool = True,
    ) -> None:
        self._unfused = functools.partial(type(self), plan, (), options, fuses_loops=False)
        devices = local_devices(plan)
        self.lowered = lower(plan, devices, machines.local(), donated, fuses_loops=fuses_loops)
        self.compiled = self._compile(units_of(self.lowered), options)
        plan = self.lowered.plan
        instructions = [call.instruction for call in distinct_calls(self.lowered.calls)]
        tasks = {each.task for each in instructions if isinstance(each, Run)}
        self.uses_threads = devices.groups > 1 and any(map(_may_block, tasks))
        self.input_shardings = tuple(map(self.sharding, range(plan.argument_count)))
        used = {slot for each in instructions for slot in each.inputs}
        self._arguments = [
            (slot, self.input_shardings[slot], buffer.aval)
            for slot, buffer in enumerate(plan.arguments)
            if slot in used
        ]
        self._layouts = {
            slot: compat.default_layout(at, aval)
            for slot, at, aval in self._arguments
            if aval.ndim > 1
        }
        # The buffers' slots are followed by those for a `Handover`'s copies, and by the
        # interpreter's three.
        copies = max(len(each.outputs) for each in instructions if isinstance(each, Handover))
        self._slots: list[Any] = [None] * (len(plan.buffers) + copies + 3)
        for slot, value in plan.constants.items():
            self._slots[slot] = self._constant(value, self.sharding(slot), plan.buffers[slot].aval)
        self._calls = self._bind_all(self.lowered.calls)

    def __call__(self, leaves: Sequence[Any], watcher: Watcher | None = None) -> list[Any]:
        """Runs one step. Under `jax_debug_nans` it donates nothing, so that it can run again."""
        if not (alarms := nans.wanted_alarms()):
            return self._run(leaves, watcher)
        with nans.alarms_off():
            results = self._run(self.undonated(leaves), watcher)
            if (word := nans.invalid_anywhere(alarms, results)) is None:
                return results
            search = nans.NanSearch(word, (unfused := self._unfused()).lowered)
            unfused._run(leaves, search.watch)
            raise FloatingPointError(search.message())

    def undonated(self, leaves: Sequence[Any]) -> list[Any]:
        """Returns `leaves` on their devices, with a copy of each that a call would donate."""
        placed, donated = self._placed(leaves), self.lowered.donated
        pairs = enumerate(placed)
        return [copy(x) if i in donated and isinstance(x, jax.Array) else x for i, x in pairs]

    def sharding(self, slot: int) -> Sharding:
        return sharding_of(self.lowered.devices.resolve(self.lowered.plan.buffers[slot].placement))

    def _run(self, leaves: Sequence[Any], watcher: Watcher | None) -> list[Any]:
        slots = self._first_slots(leaves)
        watcher = watcher or (annotated if TraceAnnotation.is_enabled() else None)
        with Dispatcher() if self.uses_threads else contextlib.nullcontext() as dispatcher:
            if dispatcher is not None:
                slots = [None if value is None else Pending(value) for value in slots]
            frame = Frame(slots, watcher, dispatcher)
            interpreter.run_calls(self._calls, frame, None)
            return [frame.array(slots[slot]) for slot in self.lowered.plan.results]

    def _first_slots(self, leaves: Sequence[Any]) -> list[Any]:
        slots = self._slots.copy()
        fed = self.lowered.plan.fed
        for slot, sharding, aval in self._arguments:
            leaf = leaves[slot]
            if slot in fed:  # a fed batch stays in host memory
                slots[slot] = host.readable(leaf)
                continue
            own = getattr(leaf, "sharding", None)
            is_there = own is sharding or own == sharding
            slots[slot] = leaf = leaf if is_there else _place(leaf, sharding, aval)
            if slot in self._layouts and compat.layout_of(leaf) != self._layouts[slot]:
                slots[slot] = copy(leaf)  # the programs expect the default layout
        if self.lowered.donated and len(set(map(id, leaves))) < len(leaves):
            uses = Counter(map(id, leaves))
            for slot in self.lowered.donated - fed:
                if uses[id(leaves[slot])] > 1 and slots[slot] is not None:
                    slots[slot] = copy(slots[slot])
        return slots

    # An executor for several processes overrides the methods from here to `_streams`.

    def _compile(self, units: Iterable[Unit], options: CompilerOptions | None) -> dict[Unit, Any]:
        return compile_units(units, options)

    def _placed(self, leaves: Sequence[Any]) -> list[Any]:
        moved = {slot: _place(leaves[slot], at, aval) for slot, at, aval in self._arguments}
        return [moved.get(slot, leaf) for slot, leaf in enumerate(leaves)]

    def _constant(self, value: Any, sharding: Sharding, aval: ShapedArray) -> jax.Array:
        if not isinstance(value, jax.Array):
            return _place(value, sharding, aval)
        # The id is a safe key: an executor's plan keeps `value` alive as long as the copy is in
        # use.
        if (placed := _copies.get((id(value), sharding))) is None:
            placed = value if value.sharding == sharding else put(value, sharding)
            _copies[id(value), sharding] = placed
        return placed

    def _program(self, unit: Unit) -> Function:
        return self.compiled[unit]

    def _transfer(self, source: int, target: int, is_last_use: bool) -> Callable[[Any], Any]:
        sharding = self.sharding(target)
        if compat.is_key(self.lowered.plan.buffers[target].aval):
            return lambda value: jax.device_put(value, sharding)
        return compat.array_mover(sharding)

    def _reader(self, slot: int) -> Reader:
        return Reader(lambda value: [jax.device_get(value)])

    def _streams(self, instruction: Run | Exchange | Transfer) -> tuple[Hashable, ...]:
        """Returns the groups of devices that a call runs on. A transfer runs on its sender's."""
        if isinstance(instruction, Transfer):
            return self._groups(instruction.outputs if instruction.rows else instruction.inputs)
        if isinstance(instruction, Exchange):
            return self._groups(instruction.inputs + instruction.outputs)
        return self.lowered.devices.groups_of(self.lowered.plan.ipus_of(instruction))

    def _groups(self, slots: Iterable[int]) -> tuple[int, ...]:
        placements = (self.lowered.plan.buffers[slot].placement for slot in slots)
        groups = (self.lowered.devices.groups_of(placement.ipus) for placement in placements)
        return tuple(dict.fromkeys(group for each in groups for group in each))

    def _bind_all(self, calls: Sequence[Call]) -> list[Bound]:
        return [bound for call in calls for bound in self._bind(call)]

    def _bind(self, call: Call) -> Iterator[Bound]:
        each, plan = call.instruction, self.lowered.plan
        inputs, unused = each.inputs, set(call.unused)
        outputs = tuple(UNUSED if slot in unused else slot for slot in each.outputs)
        function: Callable[..., Any]
        match each:
            case Exchange() if each.is_view:
                types = [struct_of(plan.buffers[s], self.lowered.devices) for s in each.outputs]
                shared = set(range(len(inputs))) - call.donatable if each.how == "stack" else ()
                function = functools.partial(_regroup, types, shared)
            case Run() | Exchange():
                function = self._program(unit := unit_of(each, self.lowered))
                inputs = tuple(inputs[position] for position in unit.input_order)
                outputs = (*(outputs[position] for position in unit.output_order), TOKEN)
            case Transfer():
                inputs += (ITERATION,) if each.how == "feed" else ()
                # The device holds a value until its copy to the host has arrived, so the copy also
                # serves as a completion token.
                outputs += (TOKEN,) if direction(each, plan) == "store" else ()
                function = _repeating(self._sender(each, bool(call.donatable)), len(outputs))
            case Handover():
                yield from self._bind_handover(call, outputs)
                return
            case _:
                yield Bound(self._control(each), None, (), call.frees, (), call)
                return
        yield Bound(function, inputs, outputs, call.frees, self._streams(each), call)

    def _sender(self, transfer: Transfer, is_last_use: bool) -> Callable[..., Any]:
        if transfer.how == "transfer":
            return self._transfer(transfer.inputs[0], transfer.outputs[0], is_last_use)
        plan = self.lowered.plan
        like = struct_of(plan.buffers[transfer.outputs[0]], self.lowered.devices)
        if transfer.how == "feed":
            return functools.partial(host.feed, transfer, plan.replicas, like)
        return functools.partial(host.cut if transfer.how == "cut" else host.join, transfer, like)

    def _bind_handover(self, call: Call, outputs: tuple[int, ...]) -> Iterator[Bound]:
        """Copies what is not donatable, each on its own devices, and then only renames slots."""
        inputs, frees = list(call.instruction.inputs[: len(outputs)]), call.frees
        for position, slot in enumerate(inputs):
            if position not in call.donatable:
                inputs[position] = scratch = len(self.lowered.plan.buffers) + position
                frees += (scratch,)
                yield Bound(
                    _repeating(copy, 1), (slot,), (scratch,), (), self._groups([slot]), call
                )
        yield Bound(lambda *values: values, tuple(inputs), outputs, frees, (), call)

    def _control(self, instruction: Any) -> Callable[[Frame], None]:
        match instruction:
            case HostLoop():
                blocks: dict[Block, list[Bound]] = {}
                readers, loops = {}, [instruction]
                for loop in loops:  # and the loops that are interleaved within it
                    if loop.condition is not None:
                        readers[loop.condition] = self._reader(loop.condition)
                    loops += [block.loop for block in loop.blocks if block.loop]
                    blocks |= {b: self._bind_all(b.calls) for b in loop.blocks if not b.loop}
                return functools.partial(interpreter.run_loop, instruction, blocks, readers)
            case Enqueue():
                return functools.partial(interpreter.enqueue, instruction)
            case Drain():
                return functools.partial(interpreter.drain, instruction)
        return functools.partial(interpreter.wait, instruction.inputs)


def _may_block(task: Task) -> bool:
    """Tells whether starting `task` keeps the calling thread busy; see `dispatch`."""
    ops = task.region.ops if task.region else ()
    names = (eqn.primitive.name for op in ops for eqn in nested_eqns(op.operation.eqn))
    return (
        jax.default_backend() == "gpu"
        or any(name.endswith("callback") or name == "debug_print" for name in names)
        or any(map(_may_block, task.parts))
    )


def _repeating(function: Callable[..., Any], count: int) -> Function:
    return lambda *values: (function(*values),) * count


def _regroup(types: Sequence[Any], copied: Collection[int], *arrays: Any) -> list[Any]:
    """Returns views that stack or unstack `arrays`.

    A stacked array owns its memory, so the `copied` shards, which something else also holds, are
    copied first.
    """
    return views([copy(x) if i in copied else x for i, x in enumerate(arrays)], types)


def _place(value: Any, sharding: Sharding, aval: ShapedArray) -> jax.Array:
    if not isinstance(value, jax.Array):
        # A copy, since a device may adopt host memory, which its owner could go on to change.
        value = np.array(value, aval.dtype)
        value = value.item() if aval.weak_type and value.ndim == 0 else value
    return put(value, sharding)


# Caches the placed constants, so that a function's executables for different shapes share them.
_copies: weakref.WeakValueDictionary[Any, jax.Array] = weakref.WeakValueDictionary()


def annotated(call: Call, micro_batch: int | None, function: Function) -> Function:
    """Names a call for the profiler. XLA's names are not enough, since stages share programs."""
    if not isinstance(run := call.instruction, Run):
        return function
    task = run.task
    # In the profiler's names, "#" begins the metadata.
    name = "".join(c if c.isprintable() and c != "#" else "_" for c in f"{task.stage} {task.kind}")
    details = {} if micro_batch is None else {"micro_batch": micro_batch}
    return jax.profiler.annotate_function(function, name, ipu=task.stage.ipu, **details)
