"""A `Plan` is numbered buffers, and instructions that each write theirs once.

It describes one replica and knows no devices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jipu.ir.ops import Op, Origin, Region, Stage
from jipu.schedule.actions import Schedule
from jipu.schedule.simulate import Costs, Timeline


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array on an IPU."""

    aval: Any
    ipu: int
    # "weight", "state" (the optimizer's), "input", "constant", "sum" (collected over
    # micro-batches), "stash" (waits for a backward pass) or "activation"
    role: str
    name: str = ""  # the argument that it is, or is the next value or the gradient of
    origin: Origin | None = None  # the op that makes it
    per_replica: bool = False  # each replica has its own value, rather than a copy of one
    split_axis: int | None = None  # each replica holds one part along this axis
    on_host: bool = False  # in the host's memory, from where only a transfer reads it


@dataclass(frozen=True, eq=False)
class Program:
    """What XLA compiles. Tasks that do the same work share one."""

    name: str
    function: Callable[..., Any]  # flat and traceable
    # (output, input): the output can take the input's memory, if the input is not needed again.
    reuse: tuple[tuple[int, int], ...]
    calls_back: bool = False  # whether it holds a `jax.pure_callback`


@dataclass(frozen=True, eq=False)
class Task:
    """A program in its place."""

    program: Program
    stage: Stage
    kind: str  # "forward", "backward", "forward_backward", "weight_gradient" or "outer"
    per_replica: bool  # run by each replica on its own data, rather than once for all
    region: Region | None = None  # its own ops, with their sources; a loaded plan has none


class Run(NamedTuple):
    task: Task
    inputs: tuple[int, ...]
    outputs: range
    micro_batch: int | None = None


class Transfer(NamedTuple):
    """Copies a buffer to another IPU of the same replica, or between an IPU and the host."""

    inputs: tuple[int, ...]  # just one
    outputs: range


class Exchange(NamedTuple):
    """Moves data between the replicas of one IPU."""

    # "sum" adds up their values; "gather" stacks them on a new axis 0; "scatter" undoes that.
    how: str
    inputs: tuple[int, ...]
    outputs: range


class Wait(NamedTuple):
    """The host dispatches nothing more until these buffers are ready."""

    inputs: tuple[int, ...]
    outputs: range = range(0)


class Iterate(NamedTuple):
    """Runs a plan `length` times. Each time, its results replace its last arguments."""

    plan: Plan
    length: int
    inputs: tuple[int, ...]
    outputs: range


Instruction: TypeAlias = Run | Transfer | Exchange | Wait | Iterate


@dataclass(frozen=True, eq=False)
class Stash:
    """A value of each micro-batch that waits for a backward pass."""

    stage: Stage
    aval: Any
    origin: Origin
    depth: int


@dataclass(frozen=True, eq=False)
class PlannedLoop:
    """How a micro-batch loop was laid out."""

    stages: tuple[Stage, ...]  # the chain, which the schedule numbers by position
    ops: tuple[Op, ...]  # the model's, in program order, with nothing that the plan adds
    sliced: frozenset[Any]  # the variables that `ops` read a micro-batch from
    schedule: Schedule
    costs: Costs  # in modelled seconds
    timeline: Timeline
    working: frozenset[tuple[str, int]]  # the kinds of action, by stage, that have any work
    stashes: tuple[Stash, ...]
    flows: Mapping[tuple[str, int, int], int]  # bytes a micro-batch: (kind, from, to)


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
    # For the report; a loaded plan has none.
    loops: tuple[PlannedLoop, ...] = ()
    ops: tuple[Op, ...] = field(default=(), repr=False)

    @property
    def arguments(self) -> tuple[Buffer, ...]:
        return self.buffers[: self.argument_count]

    def plans(self) -> Iterator[Plan]:
        """This plan and all that it iterates."""
        yield self
        for instruction in self.instructions:
            if isinstance(instruction, Iterate):
                yield from instruction.plan.plans()

    def all_loops(self) -> list[PlannedLoop]:
        """The micro-batch loops, those of iterated plans too."""
        return [loop for plan in self.plans() for loop in plan.loops]

    def main_loop(self) -> PlannedLoop | None:
        """The loop that takes longest in the model."""
        return max(self.all_loops(), key=lambda loop: loop.timeline.duration, default=None)

    def transfers(self) -> Iterator[tuple[Buffer, Buffer]]:
        """The source and target of each transfer, those of iterated plans too."""
        for plan in self.plans():
            for instruction in plan.instructions:
                if isinstance(instruction, Transfer):
                    yield plan.buffers[instruction.inputs[0]], plan.buffers[instruction.outputs[0]]

    def tasks(self) -> list[Task]:
        """The distinct tasks, those of iterated plans too, in order of first use."""
        runs = (i for plan in self.plans() for i in plan.instructions if isinstance(i, Run))
        return list(dict.fromkeys(run.task for run in runs))
