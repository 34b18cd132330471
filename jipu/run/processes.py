"""Runs a plan over several processes. Each walks all the calls, and makes those on its devices."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.export
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding

from jipu import compat, machines
from jipu.errors import refusal
from jipu.ir.convert import struct
from jipu.lower.devices import DeviceMap
from jipu.lower.passes import lower
from jipu.mesh.grid import tracing_on
from jipu.plan.types import Buffer, Exchange, Iterate, Placement, Plan, Run, Transfer
from jipu.run import collectives, nans
from jipu.run.agreement import Agreement, agree
from jipu.run.compile import CompilerOptions, Unit, compile_units, units_of
from jipu.run.devices import local_devices, sharding_of, struct_of
from jipu.run.executor import Executor, Function, Watcher
from jipu.run.relocation import from_own_shards

_WHEREABOUTS = "where the arrays that it passes are"


class SpreadExecutor(Executor):
    """An `Executor` for all the processes together. Each must make the same calls."""

    def __init__(
        self, plan: Plan, donated: Collection[int], options: CompilerOptions | None = None
    ) -> None:
        self._fingerprint = fingerprint(plan)
        devices = local_devices(plan)
        with collectives.watching_peers():
            agree(self._fingerprint)
            _connect(plan, devices)
        lowered = lower(plan, devices, machines.local(), donated)
        units = (unit for unit in units_of(lowered) if _holds_any(unit.devices))
        super().__init__(lowered, compile_units(units, options))
        used = {slot: sharding for slot, sharding, _ in self._arguments}
        for slot in plan.fed:  # any process may have to feed any row
            batch = plan.buffers[slot].placement
            used[slot] = sharding_of(devices.resolve(replace(batch, spec=())))
        self._wanted = [used.get(slot) for slot in range(plan.argument_count)]
        results = [struct_of(plan.buffers[slot], devices) for slot in plan.results]
        self._scalars = [position for position, result in enumerate(results) if not result.shape]
        self._broadcast = collectives.broadcaster([results[i] for i in self._scalars])
        self._routine_call: Agreement | None = None

    @collectives.watching_peers()
    def __call__(self, leaves: Sequence[Any], watcher: Watcher | None = None) -> list[Any]:
        if nans.wanted_alarms():
            raise refusal(
                "jax_debug_nans and jax_debug_infs cannot look into other processes.",
                "Run the step in one process, where IPUs share the devices that there are.",
            )
        # One process may have gone on to another step, so they compare notes at every call.
        travelling = collectives.travellers(leaves, self._wanted)
        if self._routine_call is None:
            agree(self._fingerprint | {_WHEREABOUTS: "not known"})
            placed = collectives.spread(leaves, self._wanted)
            self._routine_call = Agreement(self._fingerprint | {_WHEREABOUTS: []})
        elif travelling:
            agree(self._fingerprint | {_WHEREABOUTS: travelling})
            placed = collectives.spread(leaves, self._wanted)
        else:
            self._routine_call.post()
            placed = collectives.place_all(leaves, self._wanted)
        results = super().__call__(placed, watcher)
        scalars = self._broadcast([results[position] for position in self._scalars])
        shared = dict(zip(self._scalars, scalars, strict=True))
        return [shared[i] if i in shared else _as_result(x) for i, x in enumerate(results)]

    def _constant(self, value: Any, sharding: Sharding, aval: ShapedArray) -> jax.Array:
        typed = value if isinstance(value, jax.Array) else np.array(value, aval.dtype)
        return collectives.place(typed, sharding)

    def _program(self, unit: Unit) -> Function:
        if _holds_any(unit.devices):
            return super()._program(unit)
        results = [*(_absent(unit.outputs[position]) for position in unit.output_order), None]
        return lambda *_: results

    def _reader(self, slot: int) -> Callable[[Any], bool]:
        lowered, read = self.lowered, super()._reader(slot)
        broadcast = collectives.broadcaster(
            [struct_of(lowered.plan.buffers[slot], lowered.devices)]
        )
        return lambda value: read(broadcast([value])[0])

    def _transfer(self, source: int, target: int) -> Callable[[Any], Any]:
        buffers = self.lowered.plan.buffers
        return _sender_between(self.lowered.devices, buffers[source], buffers[target])


def _connect(plan: Plan, devices: DeviceMap) -> None:
    """Sends a byte on each route now, while the processes are level: a first contact times out
    long before a later one does."""
    routes = {(source.ipu, target.ipu) for source, target in plan.transfers()}
    byte = np.uint8(0)
    for route in sorted(routes):
        source, target = (Buffer(jax.typeof(byte), Placement((ipu,)), "constant") for ipu in route)
        send = _sender_between(devices, source, target)
        send(collectives.place(byte, struct_of(source, devices).sharding)).block_until_ready()


def fingerprint(plan: Plan) -> dict[str, Any]:
    """Digests of what the processes must agree on. No address or source path goes into them."""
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
                (instruction.trips, instruction.is_while, instruction.in_flight),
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
    """A jaxpr's text holds addresses and leaves out constants; StableHLO's does neither."""
    traced = jax.jit(function).trace(*map(struct, avals))
    text = traced.lower(lowering_platforms=(jax.export.default_export_platform(),)).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


def _content(value: Any) -> str:
    if not collectives.is_readable(value):
        return f"not in process {jax.process_index()}"  # unlike any other's, so all refuse
    if isinstance(value, jax.Array) and compat.is_key(value):
        value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()


def _type(buffer: Buffer) -> tuple[Any, ...]:
    return tuple(map(int, buffer.aval.shape)), str(buffer.aval.dtype)


def _digest(parts: Iterable[Any]) -> bytes:
    return hashlib.sha256(repr(list(parts)).encode()).digest()


def _as_result(array: jax.Array) -> jax.Array:
    """The caller may delete a result, so it gets no shared stand-in. Nor a weak type, which a
    stand-in cannot have: all processes must see the same types."""
    is_plain = array.sharding.addressable_devices and not jax.typeof(array).weak_type
    return collectives.made_together(array if is_plain else collectives.rebuilt(array))


def _holds_any(devices: Iterable[Any]) -> bool:
    return any(device.process_index == jax.process_index() for device in devices)


def _sender_between(devices: DeviceMap, source: Buffer, target: Buffer) -> Callable[[Any], Any]:
    sources, targets = devices.devices_of(source.ipu), devices.devices_of(target.ipu)
    return _sender(sources, targets, struct_of(target, devices))


@functools.lru_cache(maxsize=1024)
def _sender(
    sources: tuple[Any, ...], targets: tuple[Any, ...], result: jax.ShapeDtypeStruct
) -> Callable[[Any], Any]:
    if not _holds_any(sources + targets):
        return lambda _: _absent(result)
    if sources == targets or len({device.process_index for device in sources + targets}) == 1:
        return lambda value: jax.device_put(value, result.sharding)
    if all(a.process_index == b.process_index for a, b in zip(sources, targets, strict=True)):
        return functools.partial(from_own_shards, sharding=result.sharding)
    return collectives.sender(sources, targets, result)


_absent = functools.lru_cache(maxsize=4096)(collectives.absent)
