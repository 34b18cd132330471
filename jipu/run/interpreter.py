"""Runs a step's bound calls, keeping its arrays in numbered slots. This is the hot path."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jipu.lower.calls import Block, Call, Drain, Enqueue, HostLoop
from jipu.run.dispatch import Dispatcher

Function: TypeAlias = Callable[..., Sequence[Any]]
# A watcher wraps the function of a call, given its micro-batch. It is called in the host's order,
# but the wrapper that it returns may run on any thread.
Watcher: TypeAlias = Callable[[Call, int | None, Function], Function]

# The last slots hold the current iteration, results that nothing reads, and the latest program's
# completion token.
ITERATION, UNUSED, TOKEN = -3, -2, -1


class Bound(NamedTuple):
    """Pairs a call with its function.

    If `inputs` is None it is control flow, and gets the frame.
    """

    function: Callable[..., Any]
    inputs: tuple[int, ...] | None
    outputs: tuple[int, ...]
    frees: tuple[int, ...]
    streams: tuple[Hashable, ...]  # see `Dispatcher.submit`; none if it does not read its inputs
    call: Call


class Reader(NamedTuple):
    """Brings a loop's condition to this process."""

    function: Function
    streams: tuple[Hashable, ...] = ()


@dataclass(slots=True)
class Frame:
    """Holds all the state of one running step."""

    slots: list[Any]
    watcher: Watcher | None
    dispatcher: Dispatcher | None  # without one, this thread makes every call
    queues: dict[Hashable, deque[Any]] = field(default_factory=lambda: defaultdict(deque))

    def array(self, value: Any) -> Any:
        """Returns the array that the content of a slot stands for."""
        return value if self.dispatcher is None else self.dispatcher.value(value)


def run_calls(calls: Sequence[Bound], frame: Frame, micro_batch: int | None) -> None:
    """Makes `calls` in order. No local variable may keep a freed array alive."""
    slots, watcher, dispatcher = frame.slots, frame.watcher, frame.dispatcher
    for function, inputs, outputs, frees, streams, call in calls:
        if inputs is None:
            function(frame)
            for slot in frees:
                slots[slot] = None
            continue
        args = [slots[slot] for slot in inputs]
        for slot in frees:
            slots[slot] = None
        if watcher is not None:
            own = getattr(call.instruction, "micro_batch", None)
            function = watcher(call, micro_batch if own is None else own, function)
        if dispatcher is not None and streams:
            results = dispatcher.submit(streams, function, args, len(outputs))
        else:
            results = function(*args)
        for slot, value in zip(outputs, results, strict=True):
            slots[slot] = value
        args = results = value = None  # type: ignore[assignment]


def run_loop(
    loop: HostLoop,
    blocks: Mapping[Block, Sequence[Bound]],
    readers: Mapping[int, Reader],
    frame: Frame,
) -> None:
    """Runs a loop of any order: pipelined, interleaved, sequential or conditional."""
    slots, is_numbered = frame.slots, loop.is_over_micro_batches
    saved: dict[tuple[int, int], Any] = {}  # each iteration's buffers, between its blocks

    def goes_on(slot: int, owner: int | None) -> bool:
        function, streams = readers[slot]
        args = [slots[slot] if owner is None else saved[owner, slot]]
        if frame.dispatcher is not None and streams:
            return bool(frame.array(frame.dispatcher.submit(streams, function, args, 1)[0]))
        return bool(function(frame.array(args[0]))[0])

    def iterations(of: HostLoop, owner: int | None) -> Iterable[int]:
        if (slot := of.condition) is None:
            return range(of.count)
        return itertools.takewhile(lambda _: goes_on(slot, owner), itertools.count())

    for iteration, block in loop.walk(iterations):
        slots[ITERATION] = iteration
        for slot in block.restores:
            slots[slot] = saved.pop((iteration, slot), None)
        run_calls(blocks[block], frame, iteration if is_numbered else None)
        for slot in block.saves:
            saved[iteration, slot], slots[slot] = slots[slot], None


def enqueue(instruction: Enqueue, frame: Frame) -> None:
    if (token := frame.slots[TOKEN]) is not None:  # None for another process's program
        frame.queues[instruction.queue].append(token)


def drain(instruction: Drain, frame: Frame) -> None:
    queue = frame.queues[instruction.queue]
    while len(queue) > instruction.most:
        frame.array(queue.popleft()).block_until_ready()


def wait(slots: Sequence[int], frame: Frame) -> None:
    for slot in slots:
        frame.array(frame.slots[slot]).block_until_ready()
