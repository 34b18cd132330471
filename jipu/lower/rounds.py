"""Splits interleaved decoding into rounds, after each of which the host switches micro-batch.

A round is a run of calls that returns to no device that it has left. A device runs calls in the
order in which they are dispatched, so a micro-batch that returned to it at once would keep the
others out of the pipeline.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jipu.lower.calls import Block, Call, Handover, HostLoop, distinct_calls
from jipu.plan.types import Carry, Iterate, Run


class Boundary(NamedTuple):
    """Marks a place in a list of instructions at which it will be split into blocks."""

    # "pause"; or "lock" and "unlock", around calls that the micro-batches must make in order
    kind: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


PAUSE = Boundary("pause")


def with_pauses(
    instructions: Sequence[Any], place: Callable[[Run], Hashable], is_repeated: bool
) -> list[Any]:
    """Adds a pause after each round. A round may go on into the loop's next iteration."""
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
    # Reading a `while_loop`'s condition blocks the host, so the other micro-batches go first.
    first = next((i for i, each in enumerate(done) if isinstance(each, Run | Boundary)), None)
    if first is not None and done[first] is PAUSE:
        return [*done[:first], *done[first + 1 :], PAUSE]
    return done if any(each is PAUSE for each in done) else [*done, PAUSE]


def with_locks(
    instructions: Sequence[Any], carries: Sequence[Carry], is_ordered: bool = True
) -> list[Any]:
    """Hands each carry over as soon as it is computed, in micro-batch order if `is_ordered`.

    A task that reads a carry ahead of the one that updates it sees an earlier micro-batch's value.
    Plans rely on that only to read rows of the carry that no other micro-batch writes.
    """
    span = _span if is_ordered else _whole_span
    sections: list[tuple[int, int, list[Carry]]] = []
    for (start, stop), carry in sorted((span(instructions, carry), carry) for carry in carries):
        if sections and start < sections[-1][1]:
            start, end, earlier = sections.pop()
            sections.append((start, max(stop, end), [*earlier, carry]))
        else:
            sections.append((start, stop, [carry]))
    done = list(instructions)
    for start, stop, own in reversed(sections):
        _, befores, afters, _ = zip(*own, strict=True)
        inside = (each for each in done[start:stop] if each is not PAUSE)
        section = *inside, Handover(afters, befores)
        done[start:stop] = (
            (Boundary("lock"), *section, Boundary("unlock")) if is_ordered else section
        )
    return done


def _whole_span(instructions: Sequence[Any], carry: Carry) -> tuple[int, int]:
    """Returns the range of a shared carry's uses, up to the token loop that updates it."""
    own, uses = {carry.before, carry.after}, []
    for at, each in enumerate(instructions):
        if own.intersection((*each.inputs, *each.outputs)):
            if isinstance(each, Iterate):
                break
            uses.append(at)
    return uses[0], uses[-1] + 1


def _span(instructions: Sequence[Any], carry: Carry) -> tuple[int, int]:
    """Returns the range of the instructions that update `carry`."""
    producers = (i for i, each in enumerate(instructions) if carry.after in each.outputs)
    made = next(producers, len(instructions) - 1)
    reads = [i for i, each in enumerate(instructions) if carry.before in each.inputs]
    copies = [i for i in reads if not isinstance(instructions[i], Run)]
    last = max((i for i in reads if i <= made), default=made)
    return min([last, *copies]), 1 + max([made, *reads])


def split_at_boundaries(calls: Sequence[Call]) -> tuple[Block, ...]:
    """Splits `calls` into blocks. A sequential loop outside a lock is a block of its own."""
    blocks: list[Block] = []
    waiting: list[Call] = []
    is_locked = False
    for call in calls:
        each = call.instruction
        if isinstance(each, Boundary):
            blocks.append(Block(tuple(waiting), ends_round=each is PAUSE, is_ordered=is_locked))
            waiting, is_locked = [], each.kind == "lock"
        elif isinstance(each, HostLoop) and not (is_locked or each.is_over_micro_batches):
            blocks += [Block(tuple(waiting)), Block((Call(each),), loop=each)]
            waiting = [Call(Handover(), frees=call.frees)]
        else:
            waiting.append(call)
    blocks.append(Block(tuple(waiting)))
    return tuple(block for block in blocks if block.calls or block.ends_round)


def with_private_buffers(loop: HostLoop) -> HostLoop:
    """Makes each block of interleaved micro-batches restore and save its micro-batch's buffers."""
    made = (call.instruction.outputs for call in distinct_calls([Call(loop)]))
    private = {slot for outputs in made for slot in outputs}.difference(loop.carried)

    def rewritten(block: Block) -> Block:
        if (inner := block.loop) is not None:
            inner = replace(inner, blocks=tuple(map(rewritten, inner.blocks)))
            return replace(block, calls=(Call(inner),), loop=inner)
        restores: set[int] = set()
        written: set[int] = set()
        live: set[int] = set()
        for each, _, frees, unused in block.calls:
            restores |= {*each.inputs, *frees} - written
            written.update(each.outputs)
            live = live.union(each.inputs).difference(frees) | set(each.outputs).difference(unused)
        return replace(block, restores=tuple(restores & private), saves=tuple(live & private))

    return replace(loop, blocks=tuple(map(rewritten, loop.blocks)))
