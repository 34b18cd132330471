"""Decides when the host makes each of a loop's calls, and where it waits.

A value is sent at the modelled time at which it is computed. A transfer between processes may block
both ends, so sending it earlier or later would delay one end's other transfers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from jipu.ir.cost import size_bytes
from jipu.lower.calls import Drain, Enqueue, Handover, is_program
from jipu.lower.devices import DeviceMap
from jipu.lower.fetching import direction, in_phases
from jipu.lower.rounds import PAUSE, with_locks, with_pauses
from jipu.machines.machine import Machine
from jipu.machines.rates import Rates
from jipu.plan.types import Iterate, Plan, Run, Transfer
from jipu.schedule.actions import Lane
from jipu.schedule.simulate import Costs, simulate

# A block is named by its lane and the fraction of the action's time at which it starts. The
# fraction 1 names the transfers to other IPUs after the tasks. None names an iteration's end.
BlockName: TypeAlias = tuple[Lane, float] | None

# The host keeps this many actions queued on a device. That is enough to keep the device busy, and
# bounds the memory that queued work holds.
_ACTIONS_AHEAD = 3
# The host is at most this many iterations ahead of each micro-batch that holds a loop.
_ITERATIONS_AHEAD = 2
# If a micro-batch passes fewer bytes than this between tasks, the host may run ahead freely.
_WORTH_PACING = 1 << 20


class Pacer:
    """Adds the waits that bound the memory of queued work."""

    def __init__(self, plan: Plan, devices: DeviceMap, machine: Machine) -> None:
        self._plan = plan
        self._devices = devices
        widest = max(
            (len(devices.resolve(p).devices) for p in {b.placement for b in plan.buffers}),
            default=1,
        )
        self._longest = machine.longest_queue if widest > 1 else None

    def guarded(self, instructions: Sequence[Any]) -> list[Any]:
        """Returns `instructions` with the waits among them."""
        return [each for phase in self.phases(instructions) for each in phase]

    def phases(self, instructions: Sequence[Any]) -> list[list[Any]]:
        return list(map(self._limited, in_phases(instructions, self._plan, self._devices)))

    def is_send(self, instruction: Any) -> bool:
        return isinstance(instruction, Transfer) and not direction(instruction, self._plan)

    def _limited(self, instructions: Iterable[Any]) -> list[Any]:
        """Adds waits so that no more programs are queued than the machine allows."""
        done: list[Any] = []
        for each in instructions:
            done.append(each)
            if self._longest and is_program(each):
                for group in self._devices.groups_of(self._plan.ipus_of(each)):
                    done += [
                        Enqueue(("programs", group)),
                        Drain(("programs", group), self._longest),
                    ]
        return done

    def place(self, run: Run) -> tuple[int, ...]:
        return self._devices.groups_of(run.task.stage.ipus)

    def finish(self) -> list[Drain]:
        """Returns waits that empty the program queues, so that the next step starts afresh."""
        groups = range(self._devices.groups) if self._longest else ()
        return [Drain(("programs", group), 0) for group in groups]

    def paced(self, loop: Iterate) -> dict[Lane, tuple[list[Any], list[Any]]]:
        """Returns what goes before and after the tasks of each action."""
        if loop.pipeline is None:
            return {}
        schedule, afters = loop.pipeline.schedule, {carry.after for carry in loop.carries}
        runs = (i for action in loop.actions.values() for i in action if isinstance(i, Run))
        made = (self._plan.buffers[slot] for run in runs for slot in set(run.outputs) - afters)
        if schedule.overlaps and sum(size_bytes(buffer.aval) for buffer in made) < _WORTH_PACING:
            return {}
        queues = {
            lane: ("actions", self._devices.groups_of([schedule.chain.ipus[lane[1]]]))
            for lane in loop.actions
        }
        waits = {
            lane: ([Drain(queue, _ACTIONS_AHEAD - 1)], [Enqueue(queue)])
            for lane, queue in queues.items()
        }
        for lane in () if schedule.overlaps else list(waits)[:1]:
            waits[lane][0].extend(Drain(queue, 0) for queue in dict.fromkeys(queues.values()))
        return waits


def split_blocks(loop: Iterate, pacer: Pacer) -> dict[BlockName, list[Any]]:
    """Returns each block's instructions, with waits and the handover of carries added."""
    waits = pacer.paced(loop)
    producers = {
        s: lane for lane, action in loop.actions.items() for i in action for s in i.outputs
    }
    blocks: dict[BlockName, list[Any]] = {}
    for lane, action in loop.actions.items():
        end = len(action)
        while loop.pipeline and end and pacer.is_send(action[end - 1]):
            end -= 1
        before, after = waits.get(lane, ([], []))
        # The host waits between an action's phases, so each phase is a block of its own. Other
        # IPUs' work can then be dispatched between them.
        phases = pacer.phases(action[:end]) if loop.pipeline else [pacer.guarded(action)]
        phases[0][:0] = before
        phases[-1] += after
        own = [c for c in loop.carries if not loop.pipeline or producers[c.after] == lane]
        last_use = {s: n for n, p in enumerate(phases) for i in p for s in (*i.inputs, *i.outputs)}
        for number, phase in enumerate(phases):
            ending = [c for c in own if number == max(last_use.get(s, 0) for s in c[1:3])]
            if ending:
                _, befores, afters, _ = zip(*ending, strict=True)
                phase.append(Handover(afters, befores))
            blocks[lane, number / len(phases)] = phase
        if action[end:]:
            blocks[lane, 1] = list(action[end:])
    return blocks


def in_rounds(loop: Iterate, pacer: Pacer, in_flight: int) -> list[Any]:
    """Returns one iteration of interleaved micro-batches, or of a loop inside one of those."""
    body: list[Any] = [each for action in loop.actions.values() for each in action]
    body = pacer.guarded(with_pauses(body, pacer.place, is_repeated=not loop.in_flight))
    body = with_locks(body, [c for c in loop.shared if c.after != c.before], is_ordered=False)
    if loop.in_flight:
        shared = {carry.before for carry in loop.shared}
        return with_locks(body, [carry for carry in loop.carries if carry.before not in shared])
    body += [] if any(each is PAUSE for each in body) else [PAUSE]
    end = len(body) - (body[-1] is PAUSE)
    handover = Handover(*(tuple(c[i] for c in loop.carries) for i in (2, 1)))
    body[end:end] = (
        handover,
        Enqueue("iterations"),
        Drain("iterations", _ITERATIONS_AHEAD * in_flight),
    )
    return body


def block_order(
    loop: Iterate, names: Sequence[BlockName], rates: Rates
) -> list[tuple[int, int]] | None:
    """Orders the blocks of all micro-batches by their modelled times on this machine."""
    if loop.pipeline is None:
        return None
    numbers = {name: number for number, name in enumerate(names)}
    events, shares = [], defaultdict(list)
    for lane, share in filter(None, names):
        shares[lane].append((share, numbers[lane, share]))
    spans = simulate(loop.pipeline.schedule, _costs(loop, rates)).spans
    for (kind, stage, iteration), span in spans.items():
        for share, block in shares[kind, stage]:
            time = span[1] if share == 1 else min(span[1], span[0] + share * (span[1] - span[0]))
            events.append((time, block, iteration * loop.bundle))
    events.sort(key=lambda event: event[0])  # the sort is stable, so ties stay in dependency order
    order = [(block, iteration) for _, block, iteration in events]
    if None not in numbers:
        return order
    ends = {iteration: position for position, (_, iteration) in enumerate(order)}
    return [
        entry
        for position, (block, iteration) in enumerate(order)
        for entry in [(block, iteration), (numbers[None], iteration)][
            : 1 + (ends[iteration] == position)
        ]
    ]


def _costs(loop: Iterate, rates: Rates) -> Costs:
    """Models each action's time. A callback's is unknown, so then every pass counts the same."""
    tasks = {
        lane: [each.task for each in action if isinstance(each, Run)]
        for lane, action in loop.actions.items()
    }
    if any(task.program.calls_back for own in tasks.values() for task in own):
        backward = 1.0 if any(kind == "W" for kind, _ in tasks) else 2.0
        passes = {"backward": backward, "forward_backward": 1 + backward}
        kinds = {lane: {task.kind for task in own} for lane, own in tasks.items()}
        return Costs({lane: sum(passes.get(k, 1.0) for k in own) for lane, own in kinds.items()})
    works = {lane: [task.program.work for task in own] for lane, own in tasks.items()}
    return Costs({lane: sum(map(rates.seconds, filter(None, own))) for lane, own in works.items()})
