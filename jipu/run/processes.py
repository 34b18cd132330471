"""Runs a plan over several processes. Each walks all the calls, and runs those on its devices."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.export
import numpy as np
from jax.core import ShapedArray
from jax.profiler import TraceAnnotation
from jax.sharding import Sharding

from jipu import compat
from jipu.errors import refusal
from jipu.ir.convert import struct
from jipu.lower.calls import Call, is_program
from jipu.lower.devices import DeviceMap
from jipu.mesh.grid import tracing_on
from jipu.plan.types import Buffer, Exchange, Iterate, Placement, Plan, Run, Transfer
from jipu.run import cluster, collectives, transfers
from jipu.run.compile import CompilerOptions, Unit, compile_units
from jipu.run.devices import copy, processes_of, sharding_of, struct_of
from jipu.run.executor import Executor, annotated
from jipu.run.interpreter import Function, Reader, Watcher
from jipu.run.transfers import Devices, holds_any

_WHEREABOUTS = "where the arrays that it passes are"
# The stream of all calls that involve another process. If threads made them in different orders in
# two processes, they could deadlock.
_NETWORK = "network"


class SpreadExecutor(Executor):
    """Runs a plan on the devices of all processes. Each process must make the same calls."""

    def __init__(
        self,
        plan: Plan,
        donated: Collection[int],
        options: CompilerOptions | None = None,
        fuses_loops: bool = True,
    ) -> None:
        self._fingerprint = fingerprint(plan)
        cluster.agree(self._fingerprint)
        # Whether this process's part needs another process at all, and whether it needs its data.
        self._communicates = self._receives = False
        self._has_run = False
        super().__init__(plan, donated, options, fuses_loops)
        devices, plan = self.lowered.devices, self.lowered.plan
        used = {slot: sharding for slot, sharding, _ in self._arguments}
        for slot in plan.fed:  # any process may have to feed any row
            batch = plan.buffers[slot].placement
            used[slot] = sharding_of(devices.resolve(replace(batch, spec=())))
        self._wanted = [used.get(slot) for slot in range(plan.argument_count)]
        self._names = [x.name or f"argument leaf {i}" for i, x in enumerate(plan.arguments)]
        self._scalars = [i for i, s in enumerate(plan.results) if not plan.buffers[s].aval.shape]
        self._broadcast = self._broadcaster([plan.results[i] for i in self._scalars])
        cluster.together(lambda: _connect(plan, devices))

    def _run(self, leaves: Sequence[Any], watcher: Watcher | None) -> list[Any]:
        """Runs one step, and checks each time that the other processes are running the same one."""
        if not self._has_run or collectives.travellers(leaves, self._wanted):
            leaves, self._has_run = self._placed(leaves), True
        else:
            cluster.post(self._fingerprint | {_WHEREABOUTS: "in place"}, self._digests(leaves))
        run = super()._run
        programs = _Programs(watcher or (annotated if TraceAnnotation.is_enabled() else None))

        def work() -> list[Any]:
            results = run(collectives.place_all(leaves, self._wanted), programs.watch)
            if failure := programs.failure(wait=True):
                raise failure[1]
            scalars = self._broadcast([results[position] for position in self._scalars])
            shared = dict(zip(self._scalars, map(collectives.made_alike, scalars), strict=True))
            results = [shared[i] if i in shared else _as_result(x) for i, x in enumerate(results)]
            # Once the call has returned, nothing could wake a reader that waits for a failed peer.
            return jax.block_until_ready(results)

        results = cluster.together(work, programs.failure, self._communicates)
        if self._receives:  # the senders have begun this call, so comparing costs no wait
            cluster.compare(0)
        return results

    def _digests(self, leaves: Sequence[Any]) -> dict[str, int]:
        digests = collectives.own_digests(leaves, self._wanted, self._names)
        for slot, argument in enumerate(self.lowered.plan.arguments):
            # Computed weights may differ by rounding between replicas; a batch may not.
            if argument.role == "input" and self._wanted[slot] is not None:
                digests |= collectives.shard_digests(self._names[slot], leaves[slot])
        return digests

    def _compile(self, units: Iterable[Unit], options: CompilerOptions | None) -> dict[Unit, Any]:
        compiled, failure = {}, None
        try:
            compiled = compile_units((u for u in units if holds_any(u.devices)), options)
        except Exception as error:
            failure = error
        for process, text in enumerate(cluster.gather(failure and f"{failure!r:.600}")):
            if text is not None:
                problem = f"Process {process} failed to compile its stages, with {text}"
                raise refusal(problem, "See that process's output.") from failure
        return compiled

    def _placed(self, leaves: Sequence[Any]) -> list[Any]:
        cluster.agree(self._fingerprint | {_WHEREABOUTS: "not known"}, self._digests(leaves))
        return collectives.spread(leaves, self._wanted)

    def _constant(self, value: Any, sharding: Sharding, aval: ShapedArray) -> jax.Array:
        typed = value if isinstance(value, jax.Array) else np.array(value, aval.dtype)
        return collectives.place(typed, sharding)

    def _program(self, unit: Unit) -> Function:
        if holds_any(unit.devices):
            return super()._program(unit)
        results = [*(transfers.absent(unit.outputs[i]) for i in unit.output_order), None]
        return lambda *_: results

    def _transfer(self, source: int, target: int, is_last_use: bool) -> Callable[[Any], Any]:
        result = struct_of(self.lowered.plan.buffers[target], self.lowered.devices)
        send = transfers.sender(*(route := self._route(source, target)), result)
        if is_last_use or not transfers.is_direct(*route):
            return send
        # Send a copy. JAX may read the array only when the receiver is ready, and by then a later
        # call could have donated it.
        return lambda value: send(copy(value))

    def _reader(self, slot: int) -> Reader:
        broadcast = self._broadcaster([slot])
        return Reader(lambda value: jax.device_get(broadcast([value])), (_NETWORK,))

    def _streams(self, instruction: Run | Exchange | Transfer) -> tuple[Hashable, ...]:
        """Adds the network's stream to calls that cross processes.

        A call that only passes on stand-ins for other processes' arrays gets no stream, since it
        needs no thread.
        """
        groups, lowered = super()._streams(instruction), self.lowered
        if is_program(instruction):
            devices = lowered.devices.devices_of(*lowered.plan.ipus_of(instruction))
            if not holds_any(devices):
                return ()
            if len(processes_of(devices)) > 1:
                self._communicates = self._receives = True
                return (*groups, _NETWORK)
        elif isinstance(instruction, Transfer) and instruction.how == "transfer":
            sources, targets = self._route(instruction.inputs[0], instruction.outputs[0])
            is_involved = holds_any(sources + targets)
            if transfers.crosses(sources, targets):
                self._communicates |= is_involved
                self._receives |= holds_any(targets)
                return (_NETWORK,) if is_involved or transfers.is_direct(sources, targets) else ()
            if not is_involved:
                return ()
        # A program on a whole stack may donate it while one of its shards waits to be sent.
        return (*groups, _NETWORK) if len(groups) > 1 else groups

    def _broadcaster(self, slots: Sequence[int]) -> Callable[[Sequence[jax.Array]], list[Any]]:
        types = [struct_of(self.lowered.plan.buffers[s], self.lowered.devices) for s in slots]
        for devices in (each.sharding.device_set for each in types):
            self._communicates |= len(processes_of(devices)) < jax.process_count()
            self._receives |= not holds_any(devices)
        return cluster.together(lambda: transfers.broadcaster(types))

    def _route(self, source: int, target: int) -> tuple[Devices, Devices]:
        start, end = (self.lowered.plan.buffers[slot].placement.ipus for slot in (source, target))
        start, end = (start, end) if start == end else (start[:1], end[:1])
        return self.lowered.devices.devices_of(*start), self.lowered.devices.devices_of(*end)


class _Programs:
    """Follows this process's programs in one step, to tell which of them has failed.

    A program that fails after its dispatch raises nothing. It only keeps its results from being
    sent, so every process would wait for ever.
    """

    def __init__(self, watcher: Watcher | None) -> None:
        self._watcher = watcher
        self._numbers = itertools.count()
        self._unfinished: dict[int, tuple[str, Any]] = {}
        self._failures: dict[int, tuple[str, BaseException]] = {}

    def watch(self, call: Call, micro_batch: int | None, function: Function) -> Function:
        each, number = call.instruction, next(self._numbers)
        function = self._watcher(call, micro_batch, function) if self._watcher else function

        def place() -> str:
            return f"{each.task.stage} ({each.task.kind})" if isinstance(each, Run) else ""

        def followed(*args: Any) -> Sequence[Any]:
            try:
                results = function(*args)
            except Exception as error:
                self._failures[number] = place(), error
                raise
            if is_program(each) and results[-1] is not None:
                self._unfinished[number] = place(), results[-1]
            return results

        return followed

    def failure(self, wait: bool = False) -> tuple[str, BaseException] | None:
        """Returns the stage and the error of the first call that has failed."""
        for number, (place, token) in self._unfinished.copy().items():
            try:
                if not (wait or token.is_ready()):
                    continue
                token.block_until_ready()
            except Exception as error:
                self._failures[number] = place, error
            self._unfinished.pop(number, None)
        return self._failures[min(self._failures.copy())] if self._failures else None


def _connect(plan: Plan, devices: DeviceMap) -> None:
    """Sends a byte on each route to connect it, since connecting has a much shorter timeout."""
    routes = {(source.ipu, target.ipu) for source, target in plan.transfers()}
    byte = np.uint8(0)
    for route in sorted(routes):
        source, target = (
            struct_of(Buffer(jax.typeof(byte), Placement((ipu,)), "constant"), devices)
            for ipu in route
        )
        send = transfers.sender(*map(devices.devices_of, route), target)
        send(collectives.place(byte, source.sharding)).block_until_ready()


def fingerprint(plan: Plan) -> dict[str, Any]:
    """Returns digests of what the processes must agree on, free of addresses and paths."""
    programs: dict[Any, str] = {}
    order = []
    for instruction in plan.walk():
        detail: Any = None
        if isinstance(instruction, Run):
            if (program := instruction.task.program) not in programs:
                inputs = [plan.buffers[slot].aval for slot in instruction.inputs]
                with tracing_on(plan.mesh_of(instruction)):
                    programs[program] = _code_digest(program.function, inputs)
            detail = programs[program]
        elif isinstance(instruction, Exchange | Transfer):
            detail = instruction[2:] if isinstance(instruction, Transfer) else instruction.how
        elif isinstance(instruction, Iterate):
            schedule = instruction.pipeline and instruction.pipeline.schedule
            detail = (
                (instruction.iterations, instruction.is_while, instruction.in_flight),
                instruction.carries,
                list(instruction.actions),
                str(schedule),
            )
        order.append((type(instruction).__name__, detail, instruction.inputs))
    places = [(_type(buffer), buffer.placement) for buffer in plan.buffers]
    return {
        "the call that it makes": b"step",
        "the arguments' shapes or dtypes": _digest(map(_type, plan.arguments)),
        "the number of IPUs or replicas": _digest([plan.ipus, plan.replicas]),
        "the mesh": _digest([plan.grid]),
        "the function or its options": _digest([*order, *places, plan.results]),
        "the values that the function closes over": _digest(map(_content, plan.constants.values())),
    }


def _code_digest(function: Callable[..., Any], avals: Sequence[ShapedArray]) -> str:
    """Hashes a function's StableHLO. A jaxpr's text would hold addresses and omit constants."""
    traced = jax.jit(function).trace(*map(struct, avals))
    text = traced.lower(lowering_platforms=(jax.export.default_export_platform(),)).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


def _content(value: Any) -> str:
    if not collectives.is_readable(value):
        return f"not in process {jax.process_index()}"  # differs in each process, so all refuse
    if isinstance(value, jax.Array) and compat.is_key(value):
        value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()


def _type(buffer: Buffer) -> tuple[Any, ...]:
    return tuple(map(int, buffer.aval.shape)), str(buffer.aval.dtype)


def _digest(parts: Iterable[Any]) -> bytes:
    return hashlib.sha256(repr(list(parts)).encode()).digest()


def _as_result(array: jax.Array) -> jax.Array:
    """Returns `array` in a form that is safe to give to the caller.

    The caller may delete a result, so it must not be a cached stand-in. It must not be weakly typed
    either, because a stand-in cannot be, and all processes must see the same types.
    """
    is_plain = array.sharding.addressable_devices and not jax.typeof(array).weak_type
    return collectives.made_together(array if is_plain else collectives.rebuilt(array))
