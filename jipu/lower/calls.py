"""What lowering makes: calls on numbered slots, each with what it may use up and must let go of."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

from jipu.lower.devices import DeviceMap
from jipu.machines.memory import Interface
from jipu.plan.types import Exchange, Plan, Run, Task, Transfer, Wait


class Handover(NamedTuple):
    """Puts each input in an output that owns its memory. An input that is not spare is copied."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class Enqueue(NamedTuple):
    """Notes the latest program as unfinished work."""

    queue: Hashable
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class Drain(NamedTuple):
    """The host waits until at most `most` of a queue's programs are unfinished."""

    queue: Hashable
    most: int
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class Call(NamedTuple):
    instruction: Run | Transfer | Exchange | Wait | Handover | Enqueue | Drain | Turns
    spare: frozenset[int] = frozenset()  # positions of the inputs that it may use up
    frees: tuple[int, ...] = ()  # the buffers that nothing reads after it
    unused: tuple[int, ...] = ()  # its outputs that nothing reads at all


class Block(NamedTuple):
    """Calls of one trip that the host makes with no other trip's between them."""

    calls: tuple[Call, ...]
    takes: tuple[int, ...]  # the trip's buffers from its earlier blocks
    leaves: tuple[int, ...]  # those for its later ones


@dataclass(frozen=True, eq=False)
class Turns:
    """A lowered `Iterate`: its blocks, and the order in which the trips take them."""

    inputs: tuple[int, ...]
    trips: int
    blocks: tuple[Block, ...]
    # (block, its first micro-batch); None for a loop of steps, which take all the blocks in turn
    order: Sequence[tuple[int, int]] | None
    outputs: tuple[int, ...] = ()

    def in_order(self, most_steps: int | None = None) -> Iterable[tuple[int, int]]:
        if self.order is not None:
            return self.order
        steps = range(self.trips)[:most_steps]
        return ((block, trip) for trip in steps for block in range(len(self.blocks)))


@dataclass(frozen=True, eq=False)
class Lowered:
    plan: Plan  # with its tasks joined
    devices: DeviceMap
    donated: frozenset[int]  # the arguments that the calls may use up
    calls: tuple[Call, ...]
    interfaces: Mapping[Task, Interface]

    def dispatched(self, most_steps: int | None = None) -> Iterator[tuple[Call, int | None]]:
        """The calls in the host's order, each with its micro-batch. A loop follows its contents."""
        return _dispatched(self.calls, None, most_steps)

    def count_programs(self) -> int:
        """How many times a step starts a program."""
        return sum(is_program(call.instruction) for call, _ in self.dispatched())


def is_program(instruction: object) -> TypeGuard[Run | Exchange]:
    """Whether XLA runs it."""
    return isinstance(instruction, Run) or (
        isinstance(instruction, Exchange) and not instruction.is_view
    )


def distinct_calls(calls: Iterable[Call]) -> Iterator[Call]:
    """Every call, those of a loop once."""
    for call in calls:
        yield call
        if isinstance(call.instruction, Turns):
            for block in call.instruction.blocks:
                yield from distinct_calls(block.calls)


def _dispatched(
    calls: Iterable[Call], micro_batch: int | None, most_steps: int | None
) -> Iterator[tuple[Call, int | None]]:
    for call in calls:
        if isinstance(loop := call.instruction, Turns):
            for block, trip in loop.in_order(most_steps):
                inner = None if loop.order is None else trip
                yield from _dispatched(loop.blocks[block].calls, inner, most_steps)
        yield call, micro_batch
