"""Compiles a plan's programs for their devices: with replicas, donation, and in parallel."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.stages import Compiled
from tqdm import TqdmWarning

from jipu import compat
from jipu.errors import refusal
from jipu.lower.calls import Lowered, distinct_calls, is_program
from jipu.lower.devices import Location
from jipu.lower.donation import chunks_of, in_place
from jipu.mesh.grid import tracing_on
from jipu.options import REPLICA_AXIS, STAGE_AXIS
from jipu.plan.types import Exchange, Placement, Program, Run, Task
from jipu.probes import core_count
from jipu.run.devices import sharding_of, struct_of
from jipu.run.hlo import reads_what_it_overwrites
from jipu.run.replicas import USE_A_DATA_AXIS, for_each_replica

# In a notebook without ipywidgets this warns, and then draws a text bar, which does as well.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm

CompilerOptions: TypeAlias = Mapping[str, str | bool | int | float]

_SECONDS_BEFORE_BAR = 5
# XLA merges matmuls that share an operand. That copies their weights side by side for every
# micro-batch, and keeps a gradient's matmul from adding to its accumulator.
_ON_GPUS = {"xla_gpu_dot_merger_threshold_mb": 0}
_SAME = Program("exchange", lambda *values: values)
_SUM = Program("sum_replicas", lambda *values: [x.sum(0, x.dtype) for x in values])
_EXCHANGES = {
    "sum": _SUM,
    # The array is the same, and XLA moves its parts to where the result's sharding says.
    "gather": _SAME,
    "scatter": _SAME,
    "reshard": _SAME,
}


class Bar(tqdm):
    monitor_interval = 0  # or tqdm starts a thread that never ends


@dataclass(frozen=True)
class Unit:
    """Describes one XLA compilation.

    JAX gives donated inputs to outputs first come, first served. So the compiled function takes
    its inputs in `input_order` and returns its outputs in `output_order`, the `reuse` pairs first.
    Last it returns a completion token, which is never donated, so the host can wait for it.
    """

    program: Program
    location: Location  # where a value that is replicated on its devices would be
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    reuse: tuple[tuple[int, int], ...] = ()
    # For a program that each replica runs: the number of replicas, and the inputs that vary by
    # replica.
    replicas: int = 1
    per_replica: tuple[int, ...] = ()
    task: Task | None = field(default=None, compare=False)  # one of those that run it
    name: str = field(default="", compare=False)  # given by `units_of`

    @property
    def devices(self) -> tuple[Any, ...]:
        return self.location.devices

    @property
    def is_sharded(self) -> bool:
        """Tells whether its mesh has axes that the model may name."""
        return any(name not in (STAGE_AXIS, REPLICA_AXIS) for name, _ in self.location.mesh)

    @property
    def input_order(self) -> list[int]:
        return _first([position for _, position in self.reuse], len(self.inputs))

    @property
    def output_order(self) -> list[int]:
        return _first([position for position, _ in self.reuse], len(self.outputs))


def unit_of(instruction: Run | Exchange, lowered: Lowered) -> Unit:
    buffers, devices = lowered.plan.buffers, lowered.devices
    inputs, outputs = (
        tuple(struct_of(buffers[slot], devices) for slot in slots)
        for slots in (instruction.inputs, instruction.outputs)
    )
    own = devices.resolve(Placement(lowered.plan.ipus_of(instruction)))
    if isinstance(instruction, Exchange):
        reuse = tuple((i, i) for i in in_place(instruction, lowered))
        return Unit(_EXCHANGES[instruction.how], own, inputs, outputs, reuse)
    task = instruction.task
    return Unit(
        task.program,
        own,
        inputs,
        outputs,
        lowered.interfaces[task].reuse,
        devices.replicas if task.per_replica else 1,
        tuple(i for i, slot in enumerate(instruction.inputs) if buffers[slot].placement.varies),
        task,
    )


def units_of(lowered: Lowered) -> Iterator[Unit]:
    """Yields each distinct unit, named after its stages and pass: "stage0_4_backward".

    The second unit that would have a name gets "_2" after it, and so on.
    """
    users: dict[Unit, list[Run | Exchange]] = defaultdict(list)
    for call in distinct_calls(lowered.calls):
        if is_program(call.instruction):
            users[unit_of(call.instruction, lowered)].append(call.instruction)
    taken: Counter[str] = Counter()
    for unit, instructions in users.items():
        taken[name := _name(instructions, lowered)] += 1
        yield replace(unit, name=f"{name}_{taken[name]}" if taken[name] > 1 else name)


def _name(users: Sequence[Run | Exchange], lowered: Lowered) -> str:
    """Names the stages that run a program; or the IPUs, if it is shared by them as a group."""
    first, tasks = users[0], [each.task for each in users if isinstance(each, Run)]
    if isinstance(first, Run) and not first.task.stage.group:
        noun = "stage"
        numbers = sorted({part.stage.id for task in tasks for part in task.parts or (task,)})
    else:
        noun, numbers = "ipu", sorted(lowered.plan.ipus_of(first))
    listed = "_".join(map(str, numbers)) if len(numbers) < 4 else f"{numbers[0]}_to_{numbers[-1]}"
    return f"{noun}{listed}_{first.task.kind if isinstance(first, Run) else first.how}"


def compile_units(
    units: Iterable[Unit], options: CompilerOptions | None = None
) -> dict[Unit, Compiled]:
    """Compiles `units` with XLA's `options`, and shows a progress bar if that takes long.

    JAX's lowering holds the interpreter and XLA does not, so one unit compiles as the next lowers.
    """
    units = list(dict.fromkeys(units))
    bar = Bar(
        desc="compiling", total=len(units), delay=_SECONDS_BEFORE_BAR, leave=False, disable=None
    )
    with bar, ThreadPoolExecutor(core_count(), "jipu-compile") as pool:
        futures = {}
        for unit in units:
            platform = unit.devices[0].platform
            futures[unit] = pool.submit(_compile, _to_stablehlo(unit), platform, options or {})
            futures[unit].add_done_callback(lambda _: bar.update())
    return {unit: _result(future, unit, options or {}) for unit, future in futures.items()}


def _compile(program: jax.stages.Lowered, platform: str, options: CompilerOptions) -> Compiled:
    """Compiles `program`, and does so again without fusion if XLA has fused it wrongly."""
    own = {**(_ON_GPUS if platform == "gpu" else {}), **options}
    compiled = program.compile(own or None)
    is_suspect = compat.MISFUSES_UPDATES and platform == "cpu"
    if is_suspect and reads_what_it_overwrites(compiled.as_text() or ""):
        return program.compile({**own, "xla_disable_hlo_passes": "fusion"})
    return compiled


def _result(future: Future[Compiled], unit: Unit, options: CompilerOptions) -> Compiled:
    """Returns the compiled program, or explains a failure that the user can correct."""
    try:
        return future.result()
    except jax.errors.JaxRuntimeError as error:
        if "custom_partitioner" in str(error) and unit.replicas > 1:
            problem = (
                f"XLA cannot partition a custom_partitioning within a replica, in {unit.name}."
            )
            raise refusal(problem, USE_A_DATA_AXIS) from error
        if any(name in str(error) for name in options):
            raise refusal(
                f"XLA rejects compiler_options: {error}",
                'Give XLA\'s flags without the dashes, as in {"xla_gpu_autotune_level": 0}.',
            ) from error
        raise


def _to_stablehlo(unit: Unit) -> jax.stages.Lowered:
    # JAX passes a layout constraint on to the program's result unless there is a call between them.
    # The next program expects the default layout.
    function, own = unit.program.as_part, sharding_of(unit.location)
    if unit.task and unit.replicas > 1:
        mesh = getattr(own, "mesh", None)
        function = for_each_replica(function, unit.task, unit.replicas, unit.per_replica, mesh)
    if unit.program is _SUM and len(unit.devices) > 1 and not unit.is_sharded:
        function = _summing(unit)
    input_order, output_order = unit.input_order, unit.output_order
    shardings = [unit.outputs[position].sharding for position in output_order]
    shardings.append(own)
    # JAX offers XLA a donated buffer of another shape only if it is given no `out_shardings`.
    is_left_open = unit.program is _SUM and bool(unit.reuse)

    def reordered(*args: Any) -> list[Any]:
        given = dict(zip(input_order, args, strict=True))
        outputs = function(*(given[position] for position in range(len(args))))
        results = [*(outputs[position] for position in output_order), jnp.zeros((), bool)]
        return jax.lax.with_sharding_constraint(results, shardings) if is_left_open else results

    reordered.__name__ = f"jipu_{unit.name or unit.program.name}"
    # XLA rejects shardings on a `cond` around a callback. On one device, results follow the inputs.
    follows = unit.program.calls_back and len(unit.devices) == 1 and len(unit.inputs) > 0
    jitted = jax.jit(
        reordered,
        out_shardings=None if follows or is_left_open else shardings,
        donate_argnums=range(len(unit.reuse)),
        keep_unused=True,
    )
    with tracing_on(shardings[-1].mesh if unit.is_sharded else None):
        traced = jitted.trace(*(unit.inputs[position] for position in input_order))
        with jax.default_device(unit.devices[0]):  # Pallas asks it for the kind of GPU
            return traced.lower()


def _summing(unit: Unit) -> Callable[..., Any]:
    """Returns a function that sums over replicas with explicit collectives.

    Left to itself, XLA would copy the operands, and compute the whole sum even where only one shard
    is kept.
    """
    specs = [each.sharding.spec for each in unit.outputs]
    is_chunked = bool(unit.reuse) and all(each.size < 2**31 for each in unit.outputs)

    def total(own: Any, spec: PartitionSpec) -> Any:
        own = own[0] if len(own) == 1 else own.sum(0, own.dtype)
        axis = next((axis for axis, names in enumerate(spec) if names), None)
        if axis is None:
            return _sum_in_chunks(own, chunks_of(own.nbytes, len(specs)) if is_chunked else 1)
        return jax.lax.psum_scatter(own, REPLICA_AXIS, scatter_dimension=axis, tiled=True)

    return jax.shard_map(
        lambda *values: list(map(total, values, specs)),
        mesh=sharding_of(unit.location).mesh,  # type: ignore[attr-defined]
        in_specs=PartitionSpec(REPLICA_AXIS),
        out_specs=specs,
        check_vma=False,
    )


def _sum_in_chunks(own: Any, chunks: int) -> Any:
    if chunks == 1:
        return jax.lax.psum(own, REPLICA_AXIS)
    length, rest = divmod(own.size, chunks)

    def add(start: Any, size: int, flat: Any) -> Any:
        part = jax.lax.psum(jax.lax.dynamic_slice_in_dim(flat, start, size), REPLICA_AXIS)
        return jax.lax.dynamic_update_slice_in_dim(flat, part, start, 0)

    flat = jax.lax.fori_loop(0, chunks, lambda i, x: add(i * length, length, x), own.reshape(-1))
    return (add(own.size - rest, rest, flat) if rest else flat).reshape(own.shape)


def _first(positions: Sequence[int], count: int) -> list[int]:
    return list(dict.fromkeys([*positions, *range(count)]))
