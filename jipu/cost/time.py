"""Times a whole step, by following its plan with a clock for each IPU and one for the host.

`machines.rates` says how long each program and transfer takes. This is the only place that adds
them up: a report shows `TimeModel.seconds`, and the planner minimises it.
"""

from __future__ import annotations

import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from jipu import machines
from jipu.cost.interleaving import model_interleaving, with_counts
from jipu.cost.memory import MemoryModel
from jipu.ir.cost import useful_flops
from jipu.lower.calls import HostLoop, Lowered, distinct_calls, is_program
from jipu.lower.passes import lower
from jipu.machines.rates import Message, Rates
from jipu.machines.xla.timing import Duration, collective_bytes, program_time
from jipu.options import REPLICA_AXIS, STAGE_AXIS, Options
from jipu.plan.actions import awaiting
from jipu.plan.types import Exchange, Instruction, Iterate, Pipeline, Plan, Run, Transfer
from jipu.schedule.actions import Lane
from jipu.schedule.simulate import Costs, run_rows

# The host's cost of starting a transfer, as a fraction of the cost of starting a program.
_TRANSFER_CALL = 0.5
# If the host needs less than this fraction of the step's time, lowering fuses no micro-batches.
_HOST_MATTERS = 0.05


class _FreeTransfers(Rates):
    """Makes transfers take no time, in order to find what they cost a step."""

    def transfer_seconds(self, size: float, source: int = 0, target: int = 0) -> float:  # type: ignore[override]
        return 0.0

    def host_transfer_seconds(self, size: float) -> float:
        return 0.0


class TimeModel:
    """Models a step's time, `seconds`. It reuses the lowering and flat tasks of a `MemoryModel`."""

    def __init__(
        self, plan: Plan, options: Options, donated: Collection[int], memory: MemoryModel
    ) -> None:
        self._rates = machines.modelled_rates(options)
        self._target = self._rates.target
        self.memory, self._lowered, self._plan = memory, memory.lowered, memory.lowered.plan
        self._each = plan.device_count // plan.ipus
        self._program_time = functools.cache(program_time)
        self.task_time = functools.cache(self._task)
        self._costs: dict[Pipeline, Costs] = {}
        # When each pipeline, and each program outside one, first starts, before any bundling.
        self.starts: dict[Pipeline | Run | Exchange, float] = {}
        self._bundles: dict[tuple[object, ...], int] = {}
        turns = (call.instruction for call in distinct_calls(self._lowered.calls))
        self.interleavings = {
            loop.carried: model_interleaving(loop, self._plan, functools.cache(self._instruction))
            for loop in turns
            if isinstance(loop, HostLoop) and loop.in_flight
        }
        self.seconds = self._step(self._lowered)
        if self._host_seconds(self._lowered) > _HOST_MATTERS * self.seconds:
            real = lower(plan, self._lowered.devices, machines.modelled(options), donated)
            loops = (each for each in real.plan.walk() if isinstance(each, Iterate))
            self._bundles = {loop.pipeline.ops: loop.bundle for loop in loops if loop.pipeline}
            self.seconds = self._step(real)

    def retimed(self, loop: Pipeline) -> Pipeline:
        """Returns `loop` with the times of its final tasks, which include gradient accumulation."""
        costs = self._costs.get(loop, loop.costs)
        return loop if costs is loop.costs else replace(loop, costs=costs)

    def overheads(self) -> tuple[float, float, float]:
        """Returns the slowdown from sharing a CPU, and the seconds that transfers and host add."""
        free = copy.copy(self)
        free._rates, free._costs = _FreeTransfers(self._target, self._rates.wiring), {}
        (devices, busy), (sooner, _) = self._devices(), free._devices()
        alone = min(self.seconds, self._with_host(devices, busy, 0.0))
        slowdown = alone / devices if devices else 1.0
        return slowdown, slowdown * (devices - sooner), self.seconds - alone

    def collectives(self) -> dict[str, int]:
        """Counts a step's bytes by kind of collective, over one device of each IPU."""
        totals: Counter[str] = Counter()
        inside = functools.cache(collective_bytes)
        for each, count in with_counts(self._lowered.calls):
            if is_program(each):
                kind, size, devices = self._between_ipus(each)
                own = Counter({kind: size * (len(devices) > 1)})
                if isinstance(each, Run) and self._plan.inner_axes:
                    own += inside(self.memory.flats[each.task.program])
                totals.update(
                    {k: n * count * len(self._plan.ipus_of(each)) for k, n in own.items()}
                )
        return dict(sorted((+totals).items()))

    def _step(self, calls: Lowered) -> float:
        return self._with_host(*self._devices(), self._host_seconds(calls))

    def _devices(self) -> tuple[float, float]:
        """Returns when the last IPU finishes if none waits for the host, and the busy time."""
        clocks = dict.fromkeys(range(self._plan.ipus), 0.0)
        busy = self._follow(self._plan.instructions, clocks, defaultdict(float), 0.0)
        return max(clocks.values()), busy

    def _with_host(self, devices: float, busy: float, host: float) -> float:
        if (target := self._target).kind != "cpu":
            return max(devices, host)
        # The host and all the devices share the cores, and idle cores speed kernels up.
        work = busy * self._each + host
        idle_cores = max(0.0, target.cores * devices / work - 1) if work else 0.0
        gain = 1 + (target.thread_gain - 1) * min(1.0, idle_cores / max(1.0, target.cores - 1))
        return max(devices / gain, host, work / target.cores)

    def _host_seconds(self, lowered: Lowered) -> float:
        """Returns how long the busiest host needs to start the step's programs and transfers.

        The threads of a process take turns in Python, but each launches its own IPU's kernels.
        """
        target, plan = self._target, lowered.plan
        threads: dict[int, float] = defaultdict(float)
        hosts: dict[int, float] = defaultdict(float)
        for each, count in with_counts(lowered.calls):
            if is_program(each):
                ipus, share = plan.ipus_of(each), 1.0
            elif isinstance(each, Transfer):
                ipus, share = (plan.buffers[each.outputs[0]].ipu,), _TRANSFER_CALL
            else:
                continue
            for ipu in ipus:
                threads[ipu] += count * share * target.call_seconds
            for host in set(map(self._rates.host_of_ipu, ipus)):
                hosts[host] += count * share * target.call_seconds
        launches = (threads[ipu] + n * target.kernel_seconds for ipu, n in self._launches.items())
        return max([0.0, *hosts.values(), *launches])

    @functools.cached_property
    def _launches(self) -> Counter[int]:
        """Counts the kernels that the host launches for each IPU in a step. Only GPUs need that."""
        kernels: Counter[int] = Counter()
        for each, count in with_counts(self._lowered.calls) if self._target.kind == "gpu" else ():
            if isinstance(each, Run):
                kernels.update(
                    dict.fromkeys(each.task.stage.ipus, count * self.task_time(each).kernels)
                )
        return kernels

    def _follow(
        self,
        instructions: Iterable[Instruction],
        clocks: dict[int, float],
        ready: dict[int, float],
        zero: float,
    ) -> float:
        """Advances the `clocks`, records when buffers are `ready`, and returns the busy time.

        The clocks count from `zero` seconds into the step.
        """
        busy = 0.0
        for each in instructions:
            start = max((ready[slot] for slot in each.inputs), default=0.0)
            if isinstance(each, Iterate):
                busy += self._loop(each, clocks, ready, zero)
            elif isinstance(each, Transfer):
                # Transfers from one source run one after another. They block the devices only if
                # they cross hosts.
                ends = self._ends(each)
                held, route = ends if self._rates.crosses_hosts(*ends) else (), -1 - ends[0]
                start = max(start, ready[route], *(clocks[ipu] for ipu in held))
                ready[route] = start + self._transfer(each)
                clocks.update(dict.fromkeys(held, ready[route]))
                ready.update(dict.fromkeys(each.outputs, ready[route]))
                if self._plan.buffers[each.outputs[0]].placement.memory != "device":
                    clocks[route] = ready[route]  # the step ends only once it has arrived
            elif is_program(each):
                ipus, seconds = self._plan.ipus_of(each), self.program_seconds(each)
                end = max(start, *(clocks[ipu] for ipu in ipus)) + seconds
                self.starts.setdefault(each, zero + end - seconds)
                clocks.update(dict.fromkeys(ipus, end))
                ready.update(dict.fromkeys(each.outputs, end))
                busy += seconds * len(ipus)
            else:
                ready.update(dict.fromkeys(each.outputs, start))
        return busy

    def _loop(
        self, loop: Iterate, clocks: dict[int, float], ready: dict[int, float], zero: float
    ) -> float:
        buffers = self._plan.buffers
        for slot in loop.inputs:
            ipu = buffers[slot].ipu
            clocks[ipu] = max(clocks[ipu], ready[slot])
        if loop.in_flight:
            flight = self.interleavings[tuple(carry.before for carry in loop.carries)]
            busy, end = flight.busy, max(clocks.values()) + flight.schedule.modelled_seconds
            clocks.update(dict.fromkeys(clocks, end))
        elif loop.pipeline is None:
            start, own = max(clocks.values()), dict.fromkeys(clocks, 0.0)
            body = [each for action in loop.actions.values() for each in action]
            busy = loop.iterations * self._follow(body, own, defaultdict(float), zero + start)
            clocks.update(dict.fromkeys(clocks, start + loop.iterations * max(own.values())))
        else:
            schedule, costs = loop.pipeline.schedule, self._loop_costs(loop, loop.pipeline)
            busy = loop.iterations * sum(costs.durations.values())
            if (size := self._bundles.get(loop.pipeline.ops, 1)) > 1:
                schedule = schedule.first(loop.iterations // size)
                costs = Costs({lane: size * x for lane, x in costs.durations.items()}, costs.delays)
            start = max(clocks[ipu] for ipu in schedule.rows)
            self.starts.setdefault(loop.pipeline, zero + start)
            ends, _ = run_rows(schedule, costs, schedule.rows)
            clocks.update((ipu, start + end) for ipu, end in ends.items())
        ready.update((slot, clocks[buffers[slot].ipu]) for slot in loop.outputs)
        return busy

    def _loop_costs(self, loop: Iterate, pipeline: Pipeline) -> Costs:
        """Returns the times of the loop's passes, from the tasks and transfers in each."""
        if pipeline in self._costs:
            return self._costs[pipeline]
        durations: dict[Lane, float] = dict.fromkeys(pipeline.costs.durations, 0.0)
        forward, backward = (("F", last := pipeline.schedule.chain.last), ("B", last))
        is_one_task = forward in durations and forward not in loop.actions
        under_way: dict[int, tuple[Lane, Transfer]] = {}
        messages = []
        for lane, action in loop.actions.items():
            transfers = [each for each in action if isinstance(each, Transfer)]
            working = sum(self.program_seconds(each) for each in action if is_program(each))
            fetching = sum(self._transfer(each) for each in transfers if self._is_offload(each))
            # XLA's devices copy while they compute. An IPU's tiles do one or the other.
            overlaps = self._target.kind != "ipu"
            durations[lane] = max(working, fetching) if overlaps else working + fetching
            receiver = forward if is_one_task and lane == backward else awaiting(lane)
            for slot in (slot for each in action for slot in each.inputs if slot in under_way):
                sender, sent = under_way.pop(slot)
                messages.append(Message(self._bytes([slot]), sender, receiver, *self._ends(sent)))
            under_way |= {x.outputs[0]: (lane, x) for x in transfers if not self._is_with_host(x)}
        if is_one_task:
            first, second = (pipeline.costs.durations[lane] for lane in (forward, backward))
            durations[forward] = durations[backward] * first / ((first + second) or 1)
            durations[backward] -= durations[forward]
        self._costs[pipeline] = Costs(*self._rates.with_messages(durations, messages))
        return self._costs[pipeline]

    def _instruction(self, each: Run | Exchange | Transfer) -> float:
        return self._transfer(each) if isinstance(each, Transfer) else self.program_seconds(each)

    def _task(self, run: Run) -> Duration:
        """Returns the time of a task's own ops on one of its devices."""
        task, rates = run.task, self._rates
        interface, parts = self._lowered.interfaces[task], self.memory.parts_of(task)
        if self._target.kind == "ipu":
            seconds = rates.seconds(task.program.work) if task.program.work else 0.0
            return Duration(seconds / (parts if interface.split_inputs and task.stage.group else 1))
        split = interface._replace(donatable=frozenset(), reuse=())
        return self._program_time(self.memory.flats[task.program], split, parts, rates)

    def program_seconds(self, each: Run | Exchange) -> float:
        """Returns the time of one call."""
        own = self.task_time(each).seconds if isinstance(each, Run) else 0.0
        return own + self.collective_seconds(each)

    def collective_seconds(self, each: Run | Exchange) -> float:
        """Returns the time that one call spends in a collective over replicas or IPUs."""
        return self._rates.collective_seconds(*self._between_ipus(each))

    def _between_ipus(self, each: Run | Exchange) -> tuple[str, int, Sequence[int]]:
        """Returns the kind, bytes and devices of a call's collective over replicas or IPUs."""
        wiring = self._rates.wiring
        if isinstance(each, Run):  # if it reads split values, it gathers its replicated results
            split = self._lowered.interfaces[each.task]
            whole = [slot for i, slot in enumerate(each.outputs) if i not in split.split_outputs]
            axis = STAGE_AXIS if each.task.stage.group else REPLICA_AXIS
            devices = wiring.first(self.memory.parts_of(each.task), axis)
            return "all-gather", self._bytes(whole) if split.split_inputs else 0, devices
        ipus, devices = self._plan.ipus_of(each), wiring.first(self._plan.replicas, REPLICA_AXIS)
        if each.how == "reshard":
            devices = wiring.first(len(ipus), STAGE_AXIS) if len(ipus) > 1 else range(self._each)
        size = max(self._bytes(each.inputs), self._bytes(each.outputs))
        # Each replica already has its part of what is scattered.
        return (
            "all-reduce" if each.how == "sum" else "all-gather",
            size * (each.how != "scatter"),
            devices,
        )

    def _transfer(self, each: Transfer) -> float:
        size = float(self._bytes(each.outputs))
        if self._is_with_host(each):
            return self._rates.host_transfer_seconds(size)
        return self._rates.transfer_seconds(size, *self._ends(each))

    def _ends(self, each: Transfer) -> tuple[int, int]:
        return self._plan.buffers[each.inputs[0]].ipu, self._plan.buffers[each.outputs[0]].ipu

    def _is_offload(self, each: Transfer) -> bool:
        """Returns whether a pass waits for this copy. A micro-batch is fed ahead of its use."""
        return each.how != "feed" and self._is_with_host(each)

    def _is_with_host(self, each: Transfer) -> bool:
        slots = (*each.inputs, *each.outputs)
        return any(self._plan.buffers[slot].placement.memory != "device" for slot in slots)

    def _bytes(self, slots: Sequence[int]) -> int:
        return sum(self.memory.size(self._plan.buffers[slot]) for slot in slots)


def step_flops(plan: Plan) -> int:
    """Counts the useful FLOPs of a step, in all its replicas."""

    def count(instructions: Iterable[Instruction]) -> int:
        total = 0
        for each in instructions:
            if isinstance(each, Iterate) and each.pipeline:
                total += each.iterations * plan.replicas * useful_flops(each.pipeline.ops)
            elif isinstance(each, Iterate):
                total += each.iterations * sum(map(count, each.actions.values()))
            elif isinstance(each, Run) and each.task.region:
                total += useful_flops(each.task.region.ops)
        return total

    return count(plan.instructions)
