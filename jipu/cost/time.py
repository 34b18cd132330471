"""The time model: it follows a lowered plan with a clock for each IPU, and one for the host."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from jipu import machines
from jipu.cost.flights import model_flight
from jipu.cost.memory import MemoryModel
from jipu.ir.cost import useful_flops
from jipu.lower.calls import Call, Lowered, Turns, distinct_calls, is_program
from jipu.lower.passes import lower
from jipu.machines.xla.timing import KernelRates
from jipu.options import REPLICA_AXIS, STAGE_AXIS, Options
from jipu.plan.actions import awaiting
from jipu.plan.types import Exchange, Instruction, Iterate, Pipeline, Plan, Run, Transfer, nested
from jipu.schedule.actions import Lane
from jipu.schedule.simulate import Costs, run_rows

# What it costs the host to start a transfer, as a share of starting a program.
_TRANSFER_CALL = 0.5
# Where the host needs less than this share of the devices' time, lowering joins no micro-batches.
_HOST_MATTERS = 0.05


class TimeModel:
    """`seconds` is the whole step. It shares the lowering and the flat tasks of a `MemoryModel`."""

    def __init__(
        self, plan: Plan, options: Options, donated: Collection[int], memory: MemoryModel
    ) -> None:
        self._target, self._rates = (
            machines.timed_on(options.target),
            machines.modelled_rates(options),
        )
        self.memory, self._lowered, self._plan = memory, memory.lowered, memory.lowered.plan
        self._each = plan.device_count // plan.ipus
        self._flat_seconds = functools.cache(KernelRates.flat_seconds)
        self._costs: dict[Pipeline, Costs] = {}
        self._bundles: dict[tuple[object, ...], int] = {}
        turns = (call.instruction for call in distinct_calls(self._lowered.calls))
        self.flights = {
            loop.carried: model_flight(loop, self._plan, functools.cache(self._instruction))
            for loop in turns
            if isinstance(loop, Turns) and loop.in_flight
        }
        self.seconds = self._step(self._lowered)
        if self._host_seconds(self._lowered) > _HOST_MATTERS * self.seconds:
            real = lower(plan, self._lowered.devices, machines.modelled(options), donated)
            loops = (each for each in real.plan.walk() if isinstance(each, Iterate))
            self._bundles = {loop.pipeline.ops: loop.bundle for loop in loops if loop.pipeline}
            self.seconds = self._step(real)

    def retimed(self, loop: Pipeline) -> Pipeline:
        """`loop`, with the times of its finished tasks, which also add up the gradients."""
        costs = self._costs.get(loop, loop.costs)
        return loop if costs is loop.costs else replace(loop, costs=costs)

    def _step(self, calls: Lowered) -> float:
        target, clocks = self._target, dict.fromkeys(range(self._plan.ipus), 0.0)
        busy = self._follow(self._plan.instructions, clocks, defaultdict(float))
        devices, host = max(clocks.values()), self._host_seconds(calls)
        if target.kind != "cpu":
            hosts = min(
                self._plan.ipus, -(-self._plan.ipus * self._each // target.devices_per_host)
            )
            return max(devices, host / hosts)
        # The host and all the devices share the cores, and any that are spare speed kernels up.
        work = busy * self._each + host
        spare = max(0.0, target.cores * devices / work - 1) if work else 0.0
        gain = 1 + (target.thread_gain - 1) * min(1.0, spare / max(1.0, target.cores - 1))
        return max(devices / gain, host, work / target.cores)

    def _host_seconds(self, lowered: Lowered) -> float:
        return self._rates.call_seconds * _call_count(lowered.calls)

    def _follow(
        self, instructions: Iterable[Instruction], clocks: dict[int, float], ready: dict[int, float]
    ) -> float:
        """Moves the `clocks` on, notes when buffers are `ready`, and gives the time worked."""
        busy = 0.0
        for each in instructions:
            start = max((ready[slot] for slot in each.inputs), default=0.0)
            if isinstance(each, Iterate):
                busy += self._loop(each, clocks, ready)
            elif isinstance(each, Transfer):
                # Transfers from one place go one after another, while the devices work.
                route = -1 - self._plan.buffers[each.inputs[0]].ipu
                ready[route] = max(start, ready[route]) + self._transfer(each)
                ready.update(dict.fromkeys(each.outputs, ready[route]))
                if self._plan.buffers[each.outputs[0]].placement.memory != "device":
                    clocks[route] = ready[route]  # the step ends only once it has arrived
            elif is_program(each):
                ipus, seconds = self._plan.ipus_of(each), self._program(each)
                end = max(start, *(clocks[ipu] for ipu in ipus)) + seconds
                clocks.update(dict.fromkeys(ipus, end))
                ready.update(dict.fromkeys(each.outputs, end))
                busy += seconds * len(ipus)
            else:
                ready.update(dict.fromkeys(each.outputs, start))
        return busy

    def _loop(self, loop: Iterate, clocks: dict[int, float], ready: dict[int, float]) -> float:
        buffers = self._plan.buffers
        for slot in loop.inputs:
            ipu = buffers[slot].ipu
            clocks[ipu] = max(clocks[ipu], ready[slot])
        if loop.in_flight:
            flight = self.flights[tuple(carry.before for carry in loop.carries)]
            busy, end = flight.busy, max(clocks.values()) + flight.schedule.modelled_seconds
            clocks.update(dict.fromkeys(clocks, end))
        elif loop.pipeline is None:
            start, own = max(clocks.values()), dict.fromkeys(clocks, 0.0)
            body = [each for action in loop.actions.values() for each in action]
            busy = loop.trips * self._follow(body, own, defaultdict(float))
            clocks.update(dict.fromkeys(clocks, start + loop.trips * max(own.values())))
        else:
            schedule, costs = loop.pipeline.schedule, self._loop_costs(loop, loop.pipeline)
            busy = loop.trips * sum(costs.durations.values())
            if (size := self._bundles.get(loop.pipeline.ops, 1)) > 1:
                schedule = schedule.first(loop.trips // size)
                costs = Costs({lane: size * x for lane, x in costs.durations.items()}, costs.delays)
            start = max(clocks[ipu] for ipu in schedule.rows)
            ends, _ = run_rows(schedule, costs, schedule.rows)
            clocks.update((ipu, start + end) for ipu, end in ends.items())
        ready.update((slot, clocks[buffers[slot].ipu]) for slot in loop.outputs)
        return busy

    def _loop_costs(self, loop: Iterate, pipeline: Pipeline) -> Costs:
        is_kept = not isinstance(self._rates, KernelRates) and not any(
            isinstance(each, Transfer) and each.how != "feed" and self._is_with_host(each)
            for each in nested([loop])
        )
        if pipeline in self._costs or is_kept:
            return self._costs.get(pipeline, pipeline.costs)
        durations: dict[Lane, float] = dict.fromkeys(pipeline.costs.durations, 0.0)
        arrivals: dict[int, float] = {}
        delays: dict[Lane, float] = defaultdict(float)
        for lane, action in loop.actions.items():
            transfers = [each for each in action if isinstance(each, Transfer)]
            working = sum(self._program(each) for each in action if is_program(each))
            fetching = sum(self._transfer(each) for each in transfers if self._is_with_host(each))
            # XLA's devices copy while they compute. An IPU's tiles do one or the other.
            overlaps = isinstance(self._rates, KernelRates)
            durations[lane] = max(working, fetching) if overlaps else working + fetching
            read = dict.fromkeys(slot for each in action for slot in each.inputs)
            delays[awaiting(lane)] += sum(arrivals.pop(slot, 0.0) for slot in read)
            sent = (each for each in transfers if not self._is_with_host(each))
            arrivals.update((each.outputs[0], self._transfer(each)) for each in sent)
        forward, backward = (
            ("F", pipeline.schedule.chain.last),
            ("B", pipeline.schedule.chain.last),
        )
        if forward in durations and forward not in loop.actions:  # they are one task
            first, second = (pipeline.costs.durations[lane] for lane in (forward, backward))
            durations[forward] = durations[backward] * first / ((first + second) or 1)
            durations[backward] -= durations[forward]
            delays[forward] = delays.pop(backward, 0)
        self._costs[pipeline] = Costs(durations, dict(delays))
        return self._costs[pipeline]

    def _instruction(self, each: Run | Exchange | Transfer) -> float:
        return self._transfer(each) if isinstance(each, Transfer) else self._program(each)

    def _program(self, each: Run | Exchange) -> float:
        if isinstance(each, Exchange):
            return self._exchange(each)
        task, rates = each.task, self._rates
        interface, parts = self._lowered.interfaces[task], self.memory.parts_of(task)
        if isinstance(rates, KernelRates):
            split = interface._replace(spare=frozenset(), reuse=())
            seconds = self._flat_seconds(rates, self.memory.flats[task.program], split, parts)
        else:
            seconds = rates.seconds(task.program.work) if task.program.work else 0.0
            seconds /= parts if interface.split_inputs and task.stage.group else 1
        if not interface.split_inputs:
            return seconds
        # What it makes whole from values that are split, it has to gather.
        whole = [slot for i, slot in enumerate(each.outputs) if i not in interface.split_outputs]
        stride = rates.wiring.stride(STAGE_AXIS if task.stage.group else REPLICA_AXIS)
        return seconds + rates.collective_seconds(self._bytes(whole), parts, stride)

    def _exchange(self, each: Exchange) -> float:
        size = max(self._bytes(each.inputs), self._bytes(each.outputs))
        ipus, wiring = self._plan.ipus_of(each), self._rates.wiring
        if each.how == "reshard" and len(ipus) > 1:
            return self._rates.collective_seconds(size, len(ipus), wiring.stride(STAGE_AXIS))
        if each.how == "reshard":
            return self._rates.collective_seconds(size, self._each)
        # A sum is scattered, and then gathered. Each replica already has what is scattered.
        rounds = {"sum": 2, "gather": 1, "scatter": 0}[each.how]
        return self._rates.collective_seconds(
            rounds * size, self._plan.replicas, wiring.stride(REPLICA_AXIS)
        )

    def _transfer(self, each: Transfer) -> float:
        source, target = (self._plan.buffers[s[0]] for s in (each.inputs, each.outputs))
        size = float(self._bytes(each.outputs))
        if self._is_with_host(each):
            return self._rates.link_seconds + size / self._rates.host_bandwidth
        return self._rates.transfer_seconds(size, source.ipu, target.ipu)

    def _is_with_host(self, each: Transfer) -> bool:
        slots = (*each.inputs, *each.outputs)
        return any(self._plan.buffers[slot].placement.memory != "device" for slot in slots)

    def _bytes(self, slots: Sequence[int]) -> int:
        return sum(self.memory.size(self._plan.buffers[slot]) for slot in slots)


def step_flops(plan: Plan) -> int:
    """The useful FLOPs of a step, in all its replicas."""

    def count(instructions: Iterable[Instruction]) -> int:
        total = 0
        for each in instructions:
            if isinstance(each, Iterate) and each.pipeline:
                total += each.trips * plan.replicas * useful_flops(each.pipeline.ops)
            elif isinstance(each, Iterate):
                total += each.trips * sum(map(count, each.actions.values()))
            elif isinstance(each, Run) and each.task.region:
                total += useful_flops(each.task.region.ops)
        return total

    return count(plan.instructions)


def _call_count(calls: Iterable[Call]) -> float:
    count = 0.0
    for each in (call.instruction for call in calls):
        if isinstance(each, Turns):
            count += each.trips * sum(_call_count(block.calls) for block in each.blocks)
        else:
            count += is_program(each) + _TRANSFER_CALL * isinstance(each, Transfer)
    return count
