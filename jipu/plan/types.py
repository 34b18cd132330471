"""Defines the `Plan`: numbered buffers, and instructions that write each buffer once.

A plan names no physical devices, and holds a loop's body once, however often the loop runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.core import ShapedArray
from jax.extend.core import Var
from jax.sharding import AbstractMesh

from jipu.ir.cost import Work
from jipu.ir.ops import Op, Origin, Region, Stage
from jipu.mesh.grid import Grid, Spec, auto_mesh
from jipu.options import REPLICA_AXIS, STAGE_AXIS
from jipu.schedule.actions import Lane, Schedule
from jipu.schedule.simulate import Costs, Timeline, simulate


@dataclass(frozen=True)
class Placement:
    """Says where an array is stored and how it is sharded."""

    ipus: tuple[int, ...]  # the array is on these IPUs' devices, in all replicas
    spec: Spec = ()
    # The mesh axes along which each device holds a different value. These are stacked on axis 0.
    varies: tuple[str, ...] = ()
    memory: str = "device"  # or "host", which only a transfer can read

    @property
    def stage_axis(self) -> int | None:
        """Returns the axis of the array that is sharded over its IPUs, if there is one."""
        return next((axis for axis, names in enumerate(self.spec) if STAGE_AXIS in names), None)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Describes an array by its type, placement and role."""

    aval: ShapedArray
    placement: Placement
    # "weight", "state" (the optimizer's), "input", "constant", "sum" (collected over
    # micro-batches), "stash" (waits for a backward pass) or "activation"
    role: str
    name: str = ""  # the argument that it holds, or whose next value or gradient it holds
    origin: Origin | None = None  # the op that makes it

    @property
    def ipu(self) -> int:
        return self.placement.ipus[0]


@dataclass(frozen=True, eq=False)
class Program:
    """Holds code for XLA to compile. Tasks that do the same work share one program."""

    name: str
    function: Callable[..., Any]  # flat and traceable
    # (output, input): the output can take the input's memory, if the input is not needed again.
    reuse: tuple[tuple[int, int], ...] = ()
    work: Work | None = None  # if it is not known, the program is always a call of its own
    calls_back: bool = False  # whether it holds a `jax.pure_callback`

    @functools.cached_property
    def as_part(self) -> Callable[..., Any]:
        """Returns the function under `jax.jit`, so that callers trace and lower it only once."""

        def part(*args: Any) -> Any:
            return self.function(*args)

        return jax.jit(part)


@dataclass(frozen=True, eq=False)
class Task:
    """Binds a program to the stage that runs it."""

    program: Program
    stage: Stage
    kind: str  # "forward", "backward", "forward_backward", "weight_gradient" or "outer"
    per_replica: bool  # run by each replica on its own data, rather than once for all
    # What it recomputes, if that saves much memory: "", "elementwise" or "contractions".
    recomputes: str = ""
    region: Region | None = None  # its own ops, with their sources; a loaded plan has none
    parts: tuple[Task, ...] = ()  # the tasks that lowering has fused into this one


class Run(NamedTuple):
    task: Task
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    micro_batch: int | None = None  # only where a loop is written out, as in a file of format 1


class Transfer(NamedTuple):
    """Copies a buffer to another placement: all of it, unless `how` says otherwise.

    From a batch in host memory, "feed" takes each replica's micro-batch for the current iteration.
    Within host memory, "cut" takes a slice, and "join" concatenates several buffers.
    """

    inputs: tuple[int, ...]  # just one, except for "join"
    outputs: tuple[int, ...]
    how: str = "transfer"
    axis: int = 0
    start: int = 0  # where a "cut" begins
    rows: int = 0  # the size of a micro-batch, for "feed"


class Exchange(NamedTuple):
    """Moves data among the devices of a placement.

    Between replicas, "sum" adds up their values, "gather" stacks them on a new axis 0, and
    "scatter" undoes that. "reshard" changes a spec. "unstack" gives each IPU's shard of an array,
    and "stack" makes an array of such shards.
    """

    how: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def is_view(self) -> bool:
        """Returns whether its outputs alias the memory of its inputs."""
        return self.how in ("stack", "unstack")


class Wait(NamedTuple):
    """Blocks the host until these buffers are ready. Files of format 1 pace their loops with it."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...] = ()


class Carry(NamedTuple):
    """Names the four buffers, of one type and placement, that carry a value through a loop."""

    initial: int  # made before the loop
    before: int  # what an iteration reads
    after: int  # what it writes for the next iteration
    final: int  # the value after the last iteration


@dataclass(frozen=True, eq=False)
class Iterate:
    """Loops over micro-batches, or over the steps of a `lax.scan`.

    Each iteration has its own copy of the buffers that `actions` write.
    """

    iterations: int
    actions: Mapping[Lane, tuple[Instruction, ...]]  # in a valid order for one iteration
    carries: tuple[Carry, ...]
    pipeline: Pipeline | None = None  # how iterations overlap; without one, they run in turn
    bundle: int = 1  # how many micro-batches lowering has put into each iteration
    # Whether it runs for as long as its first carry is true. `iterations` is then only a guess.
    is_while: bool = False
    # If each micro-batch holds loops of its own, this many micro-batches are interleaved.
    in_flight: int = 0
    # Accumulators that one task passes to a later one, each with its carry's `before`. A task of
    # any iteration may add next, so all iterations share one such buffer.
    relays: tuple[tuple[int, int], ...] = ()
    # The carries that lowering lets interleaved micro-batches update in any order.
    shared: tuple[Carry, ...] = ()

    @functools.cached_property
    def invariants(self) -> tuple[int, ...]:
        """Returns the buffers from outside the loop that every iteration reads."""
        body = [each for action in self.actions.values() for each in action]
        own = {*(c.before for c in self.carries), *(slot for i in body for slot in i.outputs)}
        read = (*(slot for each in body for slot in each.inputs), *(c.after for c in self.carries))
        return tuple(slot for slot in dict.fromkeys(read) if slot not in own)

    @property
    def inputs(self) -> tuple[int, ...]:
        return (*self.invariants, *(carry.initial for carry in self.carries))

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(carry.final for carry in self.carries)


Instruction: TypeAlias = Run | Transfer | Exchange | Wait | Iterate


@dataclass(frozen=True, eq=False)
class Stash:
    """Describes a value that each micro-batch keeps for a backward pass."""

    stage: Stage
    aval: ShapedArray
    origin: Origin
    depth: int


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Holds the stages, schedule and costs of a micro-batch loop."""

    stages: tuple[Stage, ...]  # the chain, which the schedule numbers by position
    schedule: Schedule
    costs: Costs  # in modelled seconds, for the lanes that have any work
    # The rest is for the report; a loaded plan has none of it.
    ops: tuple[Op, ...] = ()  # the model's, in program order, with nothing that the plan adds
    sliced: frozenset[Var] = frozenset()  # the variables that `ops` read a micro-batch from
    stashes: tuple[Stash, ...] = ()
    working_copies: frozenset[Stage] = frozenset()  # the stages that read such copies
    unrolls_scans: bool = False  # whether any scan was unrolled for them
    # The bytes that are sent for a micro-batch, by (kind, from, to).
    flows: Mapping[tuple[str, int, int], int] = field(default_factory=dict)

    @functools.cached_property
    def timeline(self) -> Timeline:
        return simulate(self.schedule, self.costs)


@dataclass(frozen=True, eq=False)
class Plan:
    """Describes one step. Its first buffers are its arguments."""

    ipus: int  # in one replica
    replicas: int
    buffers: tuple[Buffer, ...]
    argument_count: int
    constants: Mapping[int, Any]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    ops: tuple[Op, ...] = field(default=(), repr=False)  # for the report; a loaded plan has none
    grid: Grid | None = None  # if it is planned for a mesh
    notes: tuple[str, ...] = ()  # what the passes tell the report

    @property
    def inner_axes(self) -> dict[str, int]:
        """Returns the mesh axes that shard one micro-batch, with their sizes."""
        return dict(self.grid.inner) if self.grid else {}

    @property
    def device_count(self) -> int:
        """Returns how many devices it needs if no device is to be shared."""
        return self.ipus * self.replicas * (self.grid.inner_size if self.grid else 1)

    @property
    def arguments(self) -> tuple[Buffer, ...]:
        return self.buffers[: self.argument_count]

    def ipus_of(self, instruction: Run | Exchange) -> tuple[int, ...]:
        """Returns the IPUs that run `instruction`."""
        if isinstance(instruction, Run):
            return instruction.task.stage.ipus
        return self.buffers[instruction.outputs[0]].placement.ipus

    def mesh_of(self, run: Run) -> AbstractMesh | None:
        """Returns the mesh to run the program under, or None if stages are not sharded inside."""
        if not self.inner_axes:
            return None
        own = {STAGE_AXIS: len(run.task.stage.ipus), REPLICA_AXIS: self.replicas}
        return auto_mesh({name: size for name, size in own.items() if size > 1} | self.inner_axes)

    def walk(self) -> Iterator[Instruction]:
        return nested(self.instructions)

    def all_loops(self) -> list[Pipeline]:
        """Returns the micro-batch loops."""
        return [i.pipeline for i in self.walk() if isinstance(i, Iterate) and i.pipeline]

    @property
    def copying_stages(self) -> list[Stage]:
        """Returns the stages that keep working copies of their weights, in order."""
        return sorted({stage for loop in self.all_loops() for stage in loop.working_copies})

    def main_loop(self) -> Pipeline | None:
        """Returns the loop with the longest modelled time."""
        return max(self.all_loops(), key=lambda loop: loop.timeline.duration, default=None)

    def transfers(self) -> Iterator[tuple[Buffer, Buffer]]:
        """Yields the source and target of each transfer of a whole buffer between IPUs."""
        for each in self.walk():
            if isinstance(each, Transfer) and each.how == "transfer":
                source, target = self.buffers[each.inputs[0]], self.buffers[each.outputs[0]]
                if source.placement.ipus != target.placement.ipus:
                    yield source, target

    @functools.cached_property
    def fed(self) -> frozenset[int]:
        """Returns the arguments that feed loops from host memory. Nothing else reads them."""
        feeds = (each for each in self.walk() if isinstance(each, Transfer) and each.how == "feed")
        return frozenset(each.inputs[0] for each in feeds)

    def tasks(self) -> list[Task]:
        """Returns the distinct tasks, in order of first use."""
        return list(dict.fromkeys(each.task for each in self.walk() if isinstance(each, Run)))


def nested(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Yields every instruction, with each loop followed by its contents."""
    for instruction in instructions:
        yield instruction
        if isinstance(instruction, Iterate):
            for action in instruction.actions.values():
                yield from nested(action)


def action_readers(actions: Mapping[Lane, Sequence[Instruction]]) -> dict[int, set[Lane]]:
    """Returns the actions that read each buffer."""
    readers: dict[int, set[Lane]] = {}
    for lane, action in actions.items():
        for slot in (slot for instruction in action for slot in instruction.inputs):
            readers.setdefault(slot, set()).add(lane)
    return readers
