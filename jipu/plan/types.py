"""A `Plan` is numbered buffers, and instructions that each write theirs once.

It knows no devices, and a loop's body stands in it once, however often it runs.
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
    """Where an array lies."""

    ipus: tuple[int, ...]  # the devices of these, in all replicas
    spec: Spec = ()
    # The mesh axes along which each member has a value of its own, stacked on a new axis 0.
    varies: tuple[str, ...] = ()
    memory: str = "device"  # or "host", from where only a transfer reads

    @property
    def stage_axis(self) -> int | None:
        """The array's axis that its IPUs split."""
        return next((axis for axis, names in enumerate(self.spec) if STAGE_AXIS in names), None)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array in its place."""

    aval: ShapedArray
    placement: Placement
    # "weight", "state" (the optimizer's), "input", "constant", "sum" (collected over
    # micro-batches), "stash" (waits for a backward pass) or "activation"
    role: str
    name: str = ""  # the argument that it is, or is the next value or the gradient of
    origin: Origin | None = None  # the op that makes it

    @property
    def ipu(self) -> int:
        return self.placement.ipus[0]


@dataclass(frozen=True, eq=False)
class Program:
    """Code for XLA. Tasks that do the same work share one."""

    name: str
    function: Callable[..., Any]  # flat and traceable
    # (output, input): the output can take the input's memory, if the input is not needed again.
    reuse: tuple[tuple[int, int], ...] = ()
    work: Work | None = None  # if it is not known, the program is always a call of its own
    calls_back: bool = False  # whether it holds a `jax.pure_callback`

    @functools.cached_property
    def as_part(self) -> Callable[..., Any]:
        """The function, for a larger one to call. JAX then traces and lowers it only once."""

        def part(*args: Any) -> Any:
            return self.function(*args)

        return jax.jit(part)


@dataclass(frozen=True, eq=False)
class Task:
    """A program in its place."""

    program: Program
    stage: Stage
    kind: str  # "forward", "backward", "forward_backward", "weight_gradient" or "outer"
    per_replica: bool  # run by each replica on its own data, rather than once for all
    # What it computes again to save much memory: "", "elementwise" or "contractions".
    recomputes: str = ""
    region: Region | None = None  # its own ops, with their sources; a loaded plan has none
    parts: tuple[Task, ...] = ()  # the tasks that lowering has joined into this one


class Run(NamedTuple):
    task: Task
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    micro_batch: int | None = None  # only where a loop is written out, as in a file of format 1


class Transfer(NamedTuple):
    """Copies a buffer to another placement: all of it, unless `how` says otherwise.

    From a batch in host memory, "feed" takes each replica's micro-batch of the current trip. Within
    host memory, "cut" takes a piece, and "join" lays several side by side.
    """

    inputs: tuple[int, ...]  # just one, but for "join"
    outputs: tuple[int, ...]
    how: str = "transfer"
    axis: int = 0
    start: int = 0  # of a cut
    rows: int = 0  # of a micro-batch that is fed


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
        """Whether its outputs are the very memory of its inputs."""
        return self.how in ("stack", "unstack")


class Wait(NamedTuple):
    """The host dispatches nothing more until these buffers are ready. It paces format 1's loops."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...] = ()


class Carry(NamedTuple):
    """Four buffers of one type and placement, by which a value goes from trip to trip."""

    initial: int  # made before the loop
    before: int  # what a trip reads
    after: int  # what it makes for the next
    final: int  # the last trip's


@dataclass(frozen=True, eq=False)
class Iterate:
    """A loop: over micro-batches, or over the steps of a `lax.scan`.

    Each trip has its own copy of the buffers that `actions` make.
    """

    iterations: int
    actions: Mapping[Lane, tuple[Instruction, ...]]  # in an order in which one trip can run
    carries: tuple[Carry, ...]
    pipeline: Pipeline | None = None  # how trips overlap; without one, they run in turn
    bundle: int = 1  # how many micro-batches lowering has put into each trip
    # Whether it goes on for as long as its first carry is true. `trips` is then only a guess.
    is_while: bool = False
    # For micro-batches that each hold loops of their own: how many of them take turns at once.
    in_flight: int = 0
    # Sums that one task hands to a later one to add to, each with its carry's `before`. Any
    # trip's task may add next, so the trips need only one such buffer among them.
    relays: tuple[tuple[int, int], ...] = ()
    # The carries that lowering lets interleaved micro-batches update in any order.
    shared: tuple[Carry, ...] = ()

    @functools.cached_property
    def invariants(self) -> tuple[int, ...]:
        """The buffers from outside that every trip reads."""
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
    """A value of each micro-batch that waits for a backward pass."""

    stage: Stage
    aval: ShapedArray
    origin: Origin
    depth: int


@dataclass(frozen=True, eq=False)
class Pipeline:
    """How a micro-batch loop is laid out."""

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
    """One step. Its first buffers are its arguments."""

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
        """The mesh axes that shard one micro-batch, with their sizes."""
        return dict(self.grid.inner) if self.grid else {}

    @property
    def device_count(self) -> int:
        """How many devices it takes for none to be shared."""
        return self.ipus * self.replicas * (self.grid.inner_size if self.grid else 1)

    @property
    def arguments(self) -> tuple[Buffer, ...]:
        return self.buffers[: self.argument_count]

    def ipus_of(self, instruction: Run | Exchange) -> tuple[int, ...]:
        """Whose devices run it."""
        if isinstance(instruction, Run):
            return instruction.task.stage.ipus
        return self.buffers[instruction.outputs[0]].placement.ipus

    def mesh_of(self, run: Run) -> AbstractMesh | None:
        """The mesh that its program needs around it, if it may name that mesh's axes."""
        if not self.inner_axes:
            return None
        own = {STAGE_AXIS: len(run.task.stage.ipus), REPLICA_AXIS: self.replicas}
        return auto_mesh({name: size for name, size in own.items() if size > 1} | self.inner_axes)

    def walk(self) -> Iterator[Instruction]:
        return nested(self.instructions)

    def all_loops(self) -> list[Pipeline]:
        """The micro-batch loops."""
        return [i.pipeline for i in self.walk() if isinstance(i, Iterate) and i.pipeline]

    @property
    def copying_stages(self) -> list[Stage]:
        """The stages that keep working copies of their weights, in order."""
        return sorted({stage for loop in self.all_loops() for stage in loop.working_copies})

    def main_loop(self) -> Pipeline | None:
        """The loop that takes longest in the model."""
        return max(self.all_loops(), key=lambda loop: loop.timeline.duration, default=None)

    def transfers(self) -> Iterator[tuple[Buffer, Buffer]]:
        """The source and target of each transfer of a whole buffer between IPUs."""
        for each in self.walk():
            if isinstance(each, Transfer) and each.how == "transfer":
                source, target = self.buffers[each.inputs[0]], self.buffers[each.outputs[0]]
                if source.placement.ipus != target.placement.ipus:
                    yield source, target

    @functools.cached_property
    def fed(self) -> frozenset[int]:
        """The arguments that loops are fed from. Nothing else reads them."""
        feeds = (each for each in self.walk() if isinstance(each, Transfer) and each.how == "feed")
        return frozenset(each.inputs[0] for each in feeds)

    def tasks(self) -> list[Task]:
        """The distinct tasks, in order of first use."""
        return list(dict.fromkeys(each.task for each in self.walk() if isinstance(each, Run)))


def nested(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Every instruction, and after each loop its contents."""
    for instruction in instructions:
        yield instruction
        if isinstance(instruction, Iterate):
            for action in instruction.actions.values():
                yield from nested(action)


def action_readers(actions: Mapping[Lane, Sequence[Instruction]]) -> dict[int, set[Lane]]:
    """For each buffer, the actions that read it."""
    readers: dict[int, set[Lane]] = {}
    for lane, action in actions.items():
        for slot in (slot for instruction in action for slot in instruction.inputs):
            readers.setdefault(slot, set()).add(lane)
    return readers
