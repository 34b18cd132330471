"""Turns instructions into calls that know which buffers to donate and which to free.

Liveness is computed here, after the other passes, since only then is it known which transfers are
real. A buffer is donated at its last use, if the step owns it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from jipu.lower.calls import Block, Call, Handover, HostLoop
from jipu.lower.devices import DeviceMap
from jipu.lower.order import BlockName, Pacer, block_order, in_rounds, split_blocks
from jipu.lower.rounds import split_at_boundaries, with_private_buffers
from jipu.lower.sharing import with_shared_carries
from jipu.machines.machine import Machine
from jipu.plan.types import Exchange, Iterate, Plan, action_readers


def write_calls(
    plan: Plan, devices: DeviceMap, machine: Machine, donated: Collection[int]
) -> tuple[Plan, tuple[Call, ...]]:
    """Returns the calls, and `plan` with results that own their memory.

    A result that shared its memory would be deleted when the other holder was donated.
    """
    owned = range(len(plan.buffers), len(plan.buffers) + len(plan.results))
    leaving = Handover(plan.results, tuple(owned))
    buffers = (*plan.buffers, *(plan.buffers[slot] for slot in plan.results))
    plan = replace(plan, buffers=buffers, results=tuple(owned))
    pacer = Pacer(plan, devices, machine)
    borrowed = {*range(plan.argument_count), *plan.constants}.difference(donated)
    instructions = [*pacer.guarded(plan.instructions), *pacer.finish(), leaving]
    return plan, _Liveness(borrowed, shard_bases(plan), pacer, machine).calls(
        instructions, set(owned)
    )


def shard_bases(plan: Plan) -> dict[int, int]:
    """Maps each shard that is a view of an array with other uses to that array.

    An array that was computed only to be unstacked is left out, since its shards own its memory.
    """
    instructions = list(plan.walk())
    reads = Counter([*plan.results, *(slot for each in instructions for slot in each.inputs)])
    reads.update(
        c.after for each in instructions if isinstance(each, Iterate) for c in each.carries
    )
    made = {slot for each in instructions for slot in each.outputs}
    return {
        shard: base
        for each in instructions
        if isinstance(each, Exchange) and each.how == "unstack"
        for base, shard in itertools.product(each.inputs, each.outputs)
        if base not in made or reads[base] > 1
    }


class _Liveness:
    def __init__(
        self, borrowed: set[int], bases: dict[int, int], pacer: Pacer, machine: Machine
    ) -> None:
        """Takes `bases`, which maps each shard to the array that it views and keeps alive."""
        self._borrowed = borrowed.union(bases)
        self._bases = bases
        self._pacer = pacer
        self._machine = machine

    def calls(
        self, instructions: Sequence[Any], needed: set[int], in_flight: int = 0
    ) -> tuple[Call, ...]:
        """Returns the calls, and updates `needed` from the slots live after them to those before.

        The calls may belong to one of `in_flight` interleaved micro-batches.
        """
        written: list[Any] = []
        for each in instructions:
            if isinstance(each, Iterate):
                initial, before, _, final = (tuple(c[i] for c in each.carries) for i in range(4))
                loop = self._loop(each, in_flight)
                written += [Handover(initial, before), loop, Handover(before, final)]
            else:
                written.append(each)
        return tuple(reversed([self._call(each, needed) for each in reversed(written)]))

    def _call(self, instruction: Any, needed: set[int]) -> Call:
        inputs = self._with_bases(instruction.inputs)
        unused = tuple(slot for slot in instruction.outputs if slot not in needed)
        needed.difference_update(instruction.outputs)
        dying = Counter(slot for slot in inputs if slot not in needed)
        needed.update(inputs)
        first = {slot: position for position, slot in reversed(list(enumerate(inputs)))}
        donatable = frozenset(
            first[slot]
            for slot, reads in dying.items()
            if slot not in self._borrowed
            and slot not in inputs[len(instruction.inputs) :]
            and (reads == 1 or isinstance(instruction, Handover))
        )
        return Call(instruction, donatable, tuple(dying), unused)

    def _with_bases(self, slots: Sequence[int]) -> tuple[int, ...]:
        bases = dict.fromkeys(self._bases[slot] for slot in slots if slot in self._bases)
        return (*slots, *bases)

    def _loop(self, loop: Iterate, around: int) -> HostLoop:
        loop = with_shared_carries(loop) if loop.in_flight > 1 else loop
        befores = tuple(carry.before for carry in loop.carries)
        shared = {*self._with_bases(loop.invariants), *befores}
        in_flight = 0 if loop.pipeline else loop.in_flight or around
        if in_flight:
            parts: dict[BlockName, list[Any]] = {None: in_rounds(loop, self._pacer, in_flight)}
        else:
            parts = split_blocks(loop, self._pacer)
        if loop.pipeline and (leftovers := _leftovers(loop, shared)):
            parts[None] = [Handover(leftovers)]  # this only frees them

        needed = set(shared)
        blocks = []
        for instructions in reversed(parts.values()):
            later = needed - shared
            calls = self.calls(instructions, needed, in_flight)
            if overwritten := shared - needed:
                calls = (Call(Handover(), frees=tuple(overwritten)), *calls)
                needed |= overwritten
            read = _slots(call.instruction.inputs for call in calls)
            made = _slots(call.instruction.outputs for call in calls)
            restores = tuple(slot for slot in read if slot not in made and slot not in shared)
            blocks.append(
                Block(calls, restores, tuple(s for s in (*restores, *made) if s in later))
            )
        lowered = HostLoop(
            inputs=(*loop.invariants, *befores),
            count=loop.iterations,
            blocks=split_at_boundaries(blocks[0].calls) if in_flight else tuple(reversed(blocks)),
            order=block_order(loop, list(parts), self._machine.rates),
            condition=befores[0] if loop.is_while else None,
            in_flight=loop.in_flight,
            carried=befores,
        )
        return with_private_buffers(lowered) if loop.in_flight else lowered


def _leftovers(loop: Iterate, shared: Collection[int]) -> tuple[int, ...]:
    """Returns the buffers whose last reader depends on the schedule, which may delay a "W"."""
    rank = {lane: number for number, lane in enumerate(loop.actions)}
    return tuple(
        slot
        for slot, lanes in action_readers(loop.actions).items()
        if slot not in shared
        and any(kind == "W" for kind, _ in sorted(lanes, key=rank.__getitem__)[:-1])
    )


def _slots(groups: Iterable[Iterable[int]]) -> dict[int, None]:
    return dict.fromkeys(slot for group in groups for slot in group)
