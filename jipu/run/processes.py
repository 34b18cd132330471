"""Runs a plan over several processes. Each walks all the calls, and makes those on its devices."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jipu import compat
from jipu.plan.types import Buffer, Exchange, Iterate, Plan, Run, Transfer
from jipu.run import collectives
from jipu.run.compile import Unit, compile_units
from jipu.run.devices import Layout, copy
from jipu.run.executor import Executor
from jipu.run.link import Call, Linked, link
from jipu.run.lockstep import in_lockstep


class SpreadExecutor:
    """An `Executor` for all the processes together. Each must make the same calls."""

    def __init__(self, plan: Plan, donated: Collection[int]) -> None:
        self._fingerprint = fingerprint(plan)
        self.layout = Layout(plan.ipus, plan.replicas, tuple(jax.devices()))
        with collectives.watching_peers():
            collectives.agree(self._fingerprint)
            _connect(plan, self.layout)
        self.linked = link(in_lockstep(plan, self.layout), self.layout, donated)
        self.compiled = compile_units(u for u in self.linked.units() if _holds_any(u.devices))
        self._part = _Part(self.linked, self.layout, self.compiled)
        self.input_shardings = self._part.input_shardings
        used = {slot for i in plan.instructions for slot in i.inputs}.union(plan.results)
        self._wanted = [s if slot in used else None for slot, s in enumerate(self.input_shardings)]
        self._results = [plan.buffers[slot].aval for slot in plan.results]

    @collectives.watching_peers()
    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        # Again, since one process may have gone on to another step, or to other shapes.
        collectives.agree(self._fingerprint)
        results = self._part(collectives.spread(leaves, self._wanted))
        scalars = [i for i, aval in enumerate(self._results) if not aval.shape]
        for i, value in zip(scalars, collectives.share([results[i] for i in scalars]), strict=True):
            results[i] = jnp.asarray(value.item()) if self._results[i].weak_type else value
        return [_as_result(x) if x.shape else x for x in results]


class _Part(Executor):
    """This process's part of a plan, on arguments that are in place."""

    def __init__(self, linked: Linked, layout: Layout, compiled: Mapping[Unit, Any]) -> None:
        plan = linked.plan
        constants = {
            slot: collectives.place(
                _typed(value, plan.buffers[slot]), layout.sharding(plan.buffers[slot])
            )
            for slot, value in plan.constants.items()
        }
        super().__init__(replace(linked, plan=replace(plan, constants=constants)), layout, compiled)

    def _function(self, call: Call) -> Callable[..., Sequence[Any]]:
        instruction, buffers = call.instruction, self.linked.plan.buffers
        if isinstance(instruction, Transfer):
            send = _sender_between(self.layout, buffers[call.inputs[0]], buffers[call.outputs[0]])
            return lambda value: (send(value),)
        if isinstance(instruction, Iterate):
            return self._iteration(call, instruction)
        if isinstance(call.target, Unit) and not _holds_any(call.target.devices):
            results = [_absent(self.layout.struct(buffers[slot])) for slot in call.outputs]
            return lambda *_: results
        return super()._function(call)

    def _iteration(self, call: Call, instruction: Iterate) -> Callable[..., Sequence[Any]]:
        body, inner = _Part(call.target, self.layout, self.compiled), instruction.plan
        fixed = len(call.inputs) - len(call.outputs)
        carried = inner.arguments[fixed:]
        outputs = [self.linked.plan.buffers[slot] for slot in call.outputs]
        between = functools.partial(_sender_between, self.layout)
        back = list(map(between, (inner.buffers[slot] for slot in inner.results), carried))
        out = list(map(between, carried, outputs))

        def iterate(*values: Any) -> list[Any]:
            state = [x if i in call.spare else copy(x) for i, x in enumerate(values) if i >= fixed]
            for _ in range(instruction.length):
                state = _each(back, body([*values[:fixed], *state]))
            return _each(out, state)

        return iterate


def _connect(plan: Plan, layout: Layout) -> None:
    """Sends a byte on each route now, while the processes are level: a first contact times out
    long before a later one does."""
    routes = {(source.ipu, target.ipu) for source, target in plan.transfers()}
    byte = np.uint8(0)
    for route in sorted(routes):
        source, target = (Buffer(jax.typeof(byte), ipu, "constant") for ipu in route)
        send = _sender_between(layout, source, target)
        send(collectives.place(byte, layout.sharding(source))).block_until_ready()


def fingerprint(plan: Plan) -> dict[str, bytes]:
    """Digests of what the processes must agree on. No address or source path goes into them."""
    plans = list(plan.plans())
    programs: dict[Any, str] = {}
    order = []
    for each in plans:
        for instruction in each.instructions:
            detail: Any = None
            if isinstance(instruction, Run):
                if (detail := instruction.task.program) not in programs:
                    inputs = [each.buffers[slot].aval for slot in instruction.inputs]
                    programs[detail] = _lowered(detail.function, inputs)
                detail = programs[detail]
            elif isinstance(instruction, Exchange | Iterate):
                detail = (
                    instruction.how if isinstance(instruction, Exchange) else instruction.length
                )
            order.append((type(instruction).__name__, detail, instruction.inputs))
    places = [(_type(b), b.ipu, b.per_replica, b.split_axis) for p in plans for b in p.buffers]
    return {
        "the call that it makes": b"step",
        "the arguments' shapes or dtypes": _digest(map(_type, plan.arguments)),
        "the number of IPUs or replicas": _digest([plan.ipus, plan.replicas]),
        "the function or its options": _digest([*order, *places, *(p.results for p in plans)]),
        "the values that the function closes over": _digest(
            _content(value) for p in plans for value in p.constants.values()
        ),
    }


def _lowered(function: Callable[..., Any], avals: Sequence[Any]) -> str:
    """A jaxpr's text holds addresses and leaves out constants; StableHLO's does neither."""
    structs = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    return hashlib.sha256(jax.jit(function).lower(*structs).as_text().encode()).hexdigest()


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
    return array if is_plain else collectives.rebuilt(array)


def _typed(value: Any, buffer: Buffer) -> Any:
    return value if isinstance(value, jax.Array) else np.array(value, buffer.aval.dtype)


def _holds_any(devices: Iterable[Any]) -> bool:
    return any(device.process_index == jax.process_index() for device in devices)


def _sender_between(layout: Layout, source: Buffer, target: Buffer) -> Callable[[Any], Any]:
    sources, targets = layout.devices_of(source.ipu), layout.devices_of(target.ipu)
    return _sender(sources, targets, layout.struct(target))


@functools.lru_cache(maxsize=1024)
def _sender(
    sources: tuple[Any, ...], targets: tuple[Any, ...], result: jax.ShapeDtypeStruct
) -> Callable[[Any], Any]:
    if not _holds_any(sources + targets):
        return lambda _: _absent(result)
    if sources == targets or len({device.process_index for device in sources + targets}) == 1:
        return lambda value: jax.device_put(value, result.sharding)
    return collectives.sender(sources, targets, result)


_absent = functools.lru_cache(maxsize=4096)(collectives.absent)


def _each(functions: Sequence[Callable[[Any], Any]], values: Sequence[Any]) -> list[Any]:
    return [function(value) for function, value in zip(functions, values, strict=True)]
