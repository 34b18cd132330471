"""Defines the result of lowering: calls on numbered slots, with what each donates and frees.

The executor makes these calls, and the memory and time models replay them.
"""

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
    """Moves each input to an output that owns its memory. One that is not donatable is copied."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class Enqueue(NamedTuple):
    """Adds the latest program to a queue of unfinished work."""

    queue: Hashable
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class Drain(NamedTuple):
    """Makes the host wait until at most `most` of a queue's programs are unfinished."""

    queue: Hashable
    most: int
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class Call(NamedTuple):
    """Holds an instruction, and says what happens to its buffers."""

    instruction: Run | Transfer | Exchange | Wait | Handover | Enqueue | Drain | HostLoop
    donatable: frozenset[int] = frozenset()  # positions of the inputs whose memory it may reuse
    frees: tuple[int, ...] = ()  # the buffers that nothing reads after it
    unused: tuple[int, ...] = ()  # its outputs that nothing reads at all


@dataclass(frozen=True, eq=False)
class Block:
    """Holds calls of one iteration that the host makes without switching to another iteration.

    All iterations use the same slots, so an iteration's buffers are set aside between its blocks.
    """

    calls: tuple[Call, ...]
    restores: tuple[int, ...] = ()  # the buffers that it needs from its iteration's earlier blocks
    saves: tuple[int, ...] = ()  # those that it sets aside for the later ones
    # The rest is for interleaved decoding, in which each micro-batch holds a loop of its own.
    ends_round: bool = False  # whether the host switches micro-batch after this block
    is_ordered: bool = False  # whether the micro-batches must run it in their order
    loop: HostLoop | None = None  # its one call, if that loop is interleaved with the others'


# Yields a loop's iterations lazily, so that it can read the loop's condition before each. Its
# second argument is the micro-batch that holds the loop, if micro-batches are interleaved.
Iterations: TypeAlias = Callable[["HostLoop", int | None], Iterable[int]]


@dataclass(frozen=True, eq=False)
class HostLoop:
    """Holds a lowered `Iterate`: its blocks, and the order in which the iterations run them."""

    inputs: tuple[int, ...]
    count: int  # of iterations; only a guess if there is a `condition`
    blocks: tuple[Block, ...]
    order: Sequence[tuple[int, int]] | None  # of a pipeline: (block, its first micro-batch)
    outputs: tuple[int, ...] = ()
    condition: int | None = None  # a buffer that says, before each iteration, whether to run it
    in_flight: int = 0  # how many micro-batches are interleaved, if each holds a loop
    carried: tuple[int, ...] = ()  # the buffers that each iteration passes to the next

    @property
    def is_over_micro_batches(self) -> bool:
        return self.order is not None or self.in_flight > 0

    def walk(self, iterations: Iterations) -> Iterator[tuple[int, Block]]:
        """Yields the blocks in the host's order, each with its iteration."""
        if self.order is not None:
            return ((iteration, self.blocks[block]) for block, iteration in self.order)
        if self.in_flight:
            return self._interleaved(iterations)
        return ((iteration, block) for iteration in iterations(self, None) for block in self.blocks)

    def _interleaved(self, iterations: Iterations) -> Iterator[tuple[int, Block]]:
        """Runs one round of each micro-batch in flight, in turn. When one ends, another starts."""
        runs: Counter[Block] = Counter()

        def blocks(micro_batch: int, loop: HostLoop) -> Iterator[Block | None]:
            for block in loop.blocks:
                while block.is_ordered and runs[block] < micro_batch:
                    yield None  # an earlier micro-batch has to run it first
                runs[block] += block.is_ordered
                if block.loop is None:
                    yield block
                    continue
                for _ in iterations(block.loop, micro_batch):
                    yield from blocks(micro_batch, block.loop)

        waiting = ((micro_batch, blocks(micro_batch, self)) for micro_batch in range(self.count))
        active = deque(itertools.islice(waiting, self.in_flight))
        while active:
            micro_batch, rest = active[0]
            for block in rest:
                if block is not None:
                    yield micro_batch, block
                if block is None or block.ends_round:
                    active.rotate(-1)
                    break
            else:
                active.popleft()
                active.extendleft(itertools.islice(waiting, 1))


@dataclass(frozen=True, eq=False)
class Lowered:
    """Holds a plan as calls for a given set of devices."""

    plan: Plan  # with its tasks fused
    devices: DeviceMap
    donated: frozenset[int]  # the arguments whose memory the calls may reuse
    calls: tuple[Call, ...]
    interfaces: Mapping[Task, Interface]

    def dispatched(self, most_steps: int | None = None) -> Iterator[tuple[Call, int | None]]:
        """Yields the calls in the host's order, each with its micro-batch.

        A loop comes after its contents. One that is not over micro-batches runs `most_steps` times
        at most.
        """
        return dispatched(self.calls, None, most_steps)

    def count_programs(self) -> int:
        """Counts how many times a step starts a program."""
        return sum(is_program(call.instruction) for call, _ in self.dispatched())


def is_program(instruction: object) -> TypeGuard[Run | Exchange]:
    """Tells whether XLA runs the instruction."""
    return isinstance(instruction, Run) or (
        isinstance(instruction, Exchange) and not instruction.is_view
    )


def distinct_calls(calls: Iterable[Call]) -> Iterator[Call]:
    """Yields every call, and those of a loop once."""
    for call in calls:
        yield call
        if isinstance(call.instruction, HostLoop):
            for block in call.instruction.blocks:
                yield from distinct_calls(block.calls)


def dispatched(
    calls: Iterable[Call], micro_batch: int | None, most_steps: int | None
) -> Iterator[tuple[Call, int | None]]:
    """Yields `calls` in the host's order, as `Lowered.dispatched` describes."""
    for call in calls:
        if isinstance(loop := call.instruction, HostLoop):
            for iteration, block in loop.walk(lambda each, _: range(each.count)[:most_steps]):
                inner = iteration if loop.is_over_micro_batches else micro_batch
                yield from dispatched(block.calls, inner, most_steps)
        yield call, micro_batch
