"""What lowering makes: calls on numbered slots, each with what it may use up and must let go of."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeGuard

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
    takes: tuple[int, ...] = ()  # the trip's buffers from its earlier blocks
    leaves: tuple[int, ...] = ()  # those for its later ones
    # The rest is for micro-batches that hold loops, each of which has slots of its own.
    pauses: bool = False  # whether the next micro-batch has its turn after this block
    is_locked: bool = False  # whether they must take it in order
    loop: Turns | None = None  # its one call, if that loop's trips take turns with the others'


@dataclass(frozen=True, eq=False)
class Turns:
    """A lowered `Iterate`: its blocks, and the order in which the trips take them."""

    inputs: tuple[int, ...]
    trips: int
    blocks: tuple[Block, ...]
    # (block, its first micro-batch); None for a loop of steps, which take all the blocks in turn
    order: Sequence[tuple[int, int]] | None
    outputs: tuple[int, ...] = ()
    condition: int | None = None  # a buffer that says, before each trip, whether to make it
    in_flight: int = 0  # see `Iterate`
    carried: tuple[int, ...] = ()  # the buffers that each trip hands to the next

    def steps(self, most: int | None = None) -> Iterable[int]:
        """The trips, for a model. It takes a guess for a loop with a condition."""
        return range(self.trips)[:most]

    def in_order(self, steps: Iterable[int]) -> Iterable[tuple[int, int]]:
        if self.order is not None:
            return self.order
        return ((block, trip) for trip in steps for block in range(len(self.blocks)))

    def in_laps(self, steps: Steps) -> Iterator[tuple[int, Block | None]]:
        """Each micro-batch's blocks as they take turns, and None at its end. One that ends makes
        room for the next."""
        passed: Counter[int] = Counter()

        def blocks(trip: int, of: Turns) -> Iterator[Block]:
            for block in of.blocks:
                while block.is_locked and passed[id(block)] < trip:
                    yield _WAITING
                passed[id(block)] += block.is_locked
                if block.loop is None:
                    yield block
                    continue
                for _ in steps(trip, block.loop):
                    yield from blocks(trip, block.loop)

        ahead = ((trip, blocks(trip, self)) for trip in range(self.trips))
        flying = deque(itertools.islice(ahead, self.in_flight))
        while flying:
            trip, rest = flying[0]
            for block in rest:
                yield trip, block
                if block.pauses:
                    flying.rotate(-1)
                    break
            else:
                yield trip, None
                flying.popleft()
                flying.extendleft(itertools.islice(ahead, 1))


# The trips of a loop inside a micro-batch. Each is asked for only when the one before it is made.
Steps: TypeAlias = Callable[[int, Turns], Iterable[int]]
_WAITING = Block((), pauses=True)


@dataclass(frozen=True, eq=False)
class Lowered:
    plan: Plan  # with its tasks joined
    devices: DeviceMap
    donated: frozenset[int]  # the arguments that the calls may use up
    calls: tuple[Call, ...]
    interfaces: Mapping[Task, Interface]

    def dispatched(self, most_steps: int | None = None) -> Iterator[tuple[Call, int | None]]:
        """The calls in the host's order, each with its micro-batch. A loop follows its contents."""
        return dispatched(self.calls, None, most_steps)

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


def dispatched(
    calls: Iterable[Call], micro_batch: int | None, most_steps: int | None
) -> Iterator[tuple[Call, int | None]]:
    """See `Lowered.dispatched`."""
    for call in calls:
        if isinstance(loop := call.instruction, Turns) and loop.in_flight:
            for trip, lap in loop.in_laps(lambda _, inner: inner.steps(most_steps)):
                yield from dispatched(lap.calls if lap else (), trip, most_steps)
        elif isinstance(loop, Turns):
            for block, trip in loop.in_order(loop.steps(most_steps)):
                inner = micro_batch if loop.order is None else trip
                yield from dispatched(loop.blocks[block].calls, inner, most_steps)
        yield call, micro_batch
