"""Compiles a plan's programs for their devices: with replicas, donation, and in parallel."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import PartitionSpec
from tqdm import TqdmWarning

from jipu.ir.cost import size_bytes
from jipu.plan.types import Program
from jipu.run.devices import REPLICA_AXIS, mesh_of

# In a notebook without ipywidgets this warns, and then draws a text bar, which does as well.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm

_SECONDS_BEFORE_BAR = 5
_SMALL_BUFFER = 1 << 20


class Bar(tqdm):
    monitor_interval = 0  # or tqdm starts a thread that never ends


@dataclass(frozen=True)
class Unit:
    """One XLA compilation.

    JAX gives donated inputs to outputs first come, first served. So the compiled function takes
    its inputs in `input_order` and returns its outputs in `output_order`, the `reuse` pairs first.
    """

    program: Program
    devices: tuple[Any, ...]
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    reuse: tuple[tuple[int, int], ...] = ()
    # For a program that each replica runs: how many there are, and the inputs that differ by one.
    replicas: int = 1
    per_replica: tuple[int, ...] = ()

    @property
    def input_order(self) -> list[int]:
        return _first([position for _, position in self.reuse], len(self.inputs))

    @property
    def output_order(self) -> list[int]:
        return _first([position for position, _ in self.reuse], len(self.outputs))


def compile_units(units: Iterable[Unit]) -> dict[Unit, Any]:
    """Lowering holds the interpreter and XLA does not, so one unit compiles as the next lowers."""
    units = list(dict.fromkeys(units))
    bar = Bar(
        desc="compiling", total=len(units), delay=_SECONDS_BEFORE_BAR, leave=False, disable=None
    )
    devices = {device for unit in units for device in unit.devices if device.platform == "cpu"}
    are_cores_taken = len(devices) >= (os.cpu_count() or 1)
    with bar, ThreadPoolExecutor(os.cpu_count(), "jipu-compile") as pool:
        futures = {}
        for unit in units:
            options = _xla_options(unit, are_cores_taken)
            futures[unit] = pool.submit(_lower(unit).compile, options or None)
            futures[unit].add_done_callback(lambda _: bar.update())
        return {unit: future.result() for unit, future in futures.items()}


def _xla_options(unit: Unit, are_cores_taken: bool) -> dict[str, Any]:
    """With no core to spare, splitting small ops over threads costs a tenth of a step or more."""
    sizes = map(size_bytes, (*unit.inputs, *unit.outputs))
    if are_cores_taken and max(sizes, default=0) <= _SMALL_BUFFER:
        return {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return {}


def _lower(unit: Unit) -> Any:
    function = unit.program.function if unit.replicas == 1 else _for_each_replica(unit)
    input_order, output_order = unit.input_order, unit.output_order

    def reordered(*args: Any) -> list[Any]:
        given = dict(zip(input_order, args, strict=True))
        outputs = function(*(given[position] for position in range(len(args))))
        return [outputs[position] for position in output_order]

    reordered.__name__ = f"jipu_{unit.program.name}"
    shardings = [unit.outputs[position].sharding for position in output_order]
    # XLA rejects shardings on a `cond` around a callback. On one device, results follow the inputs.
    follows = unit.program.calls_back and len(unit.devices) == 1 and len(unit.inputs) > 0
    jitted = jax.jit(
        reordered,
        out_shardings=None if follows else shardings,
        donate_argnums=range(len(unit.reuse)),
        keep_unused=True,
    )
    with jax.default_device(unit.devices[0]):  # for a program with no inputs or outputs
        return jitted.lower(*(unit.inputs[position] for position in input_order))


def _for_each_replica(unit: Unit) -> Callable[..., Any]:
    """Not `vmap`, which changes some random numbers, and not a checked `shard_map`, which would
    add up the replicas' gradients in every task."""
    folded = unit.replicas // len(unit.devices)

    def on_one_device(*args: Any) -> Any:
        def one_replica(_: None, own: dict[int, Any]) -> tuple[None, Any]:
            return None, unit.program.function(*(own.get(i, arg) for i, arg in enumerate(args)))

        own = {position: args[position] for position in unit.per_replica}
        return jax.lax.scan(one_replica, None, own, length=folded)[1]

    if len(unit.devices) == 1:
        return on_one_device
    split, whole = PartitionSpec(REPLICA_AXIS), PartitionSpec()
    return jax.shard_map(
        on_one_device,
        mesh=mesh_of(unit.devices),
        in_specs=tuple(split if i in unit.per_replica else whole for i in range(len(unit.inputs))),
        out_specs=split,
        check_vma=False,
    )


def _first(positions: Sequence[int], count: int) -> list[int]:
    return list(dict.fromkeys([*positions, *range(count)]))
