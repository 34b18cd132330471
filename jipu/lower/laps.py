"""Where a micro-batch that holds loops lets the next one have its turn.

A lap is a stretch of calls that comes back to no device. A device works in the order in which it is
called, so a micro-batch that came back at once would keep the others out of the pipeline.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jipu.lower.calls import Block, Call, Handover, Turns
from jipu.plan.types import Carry, Iterate, Run


class Marker(NamedTuple):
    """Stands among instructions until they are cut into blocks."""

    # "pause"; or "lock" and "unlock", around calls that the micro-batches must make in order
    kind: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


PAUSE = Marker("pause")


def with_pauses(
    instructions: Sequence[Any], place: Callable[[Run], Hashable], is_repeated: bool
) -> list[Any]:
    """`instructions`, with a pause after each lap. A lap may go on into the next repetition."""
    visited: list[Hashable] = []
    for _ in range(1 + is_repeated):
        done: list[Any] = []
        for each in instructions:
            if isinstance(each, Iterate):
                visited.clear()
                done.append(PAUSE)
            elif isinstance(each, Run) and place(each) not in visited[-1:]:
                if place(each) in visited:
                    visited.clear()
                    done.append(PAUSE)
                visited.append(place(each))
            done.append(each)
    if not is_repeated:
        return done
    # The test of a `while_loop` makes the host wait, so the others are given their work first.
    first = next((i for i, each in enumerate(done) if isinstance(each, Run | Marker)), None)
    if first is not None and done[first] is PAUSE:
        return [*done[:first], *done[first + 1 :], PAUSE]
    return done if any(each is PAUSE for each in done) else [*done, PAUSE]


def with_locks(instructions: Sequence[Any], carries: Sequence[Carry]) -> list[Any]:
    """`instructions`, handing on each carry as soon as it is made, and in the trips' order.

    A task that reads a carry ahead of the one that updates it sees the value of some earlier trip.
    Plans rely on that only to read a window of the carry that no other trip writes.
    """
    sections: list[tuple[int, int, list[Carry]]] = []
    for (start, stop), carry in sorted((_span(instructions, carry), carry) for carry in carries):
        if sections and start < sections[-1][1]:
            start, end, earlier = sections.pop()
            sections.append((start, max(stop, end), [*earlier, carry]))
        else:
            sections.append((start, stop, [carry]))
    done = list(instructions)
    for start, stop, own in reversed(sections):
        _, befores, afters, _ = zip(*own, strict=True)
        inside = (each for each in done[start:stop] if each is not PAUSE)
        done[start:stop] = Marker("lock"), *inside, Handover(afters, befores), Marker("unlock")
    return done


def _span(instructions: Sequence[Any], carry: Carry) -> tuple[int, int]:
    """The instructions that update `carry`."""
    makers = (i for i, each in enumerate(instructions) if carry.after in each.outputs)
    made = next(makers, len(instructions) - 1)
    reads = [i for i, each in enumerate(instructions) if carry.before in each.inputs]
    copies = [i for i in reads if not isinstance(instructions[i], Run)]
    last = max((i for i in reads if i <= made), default=made)
    return min([last, *copies]), 1 + max([made, *reads])


def cut_at_markers(calls: Sequence[Call]) -> tuple[Block, ...]:
    """A loop of steps that is not under a lock is a block of its own."""
    blocks: list[Block] = []
    waiting: list[Call] = []
    is_locked = False
    for call in calls:
        each = call.instruction
        if isinstance(each, Marker):
            blocks.append(Block(tuple(waiting), pauses=each is PAUSE, is_locked=is_locked))
            waiting, is_locked = [], each.kind == "lock"
        elif isinstance(each, Turns) and not (is_locked or each.in_flight or each.order):
            blocks += [Block(tuple(waiting)), Block((Call(each),), loop=each)]
            waiting = [Call(Handover(), frees=call.frees)]
        else:
            waiting.append(call)
    blocks.append(Block(tuple(waiting)))
    return tuple(block for block in blocks if block.calls or block.pauses)
