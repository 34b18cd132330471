"""Gives each call several micro-batches, where one is too little work to be worth a call.

Such a group is a bundle. Each task becomes a scan over its bundle, and the loop gets fewer
iterations.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from jipu.ir.cost import size_bytes
from jipu.lower.compose import Composer
from jipu.lower.devices import DeviceMap
from jipu.machines.rates import Rates
from jipu.plan.types import Buffer, Carry, Iterate, Pipeline, Run, Transfer

# Bundles keep more micro-batches in flight than a report says, so they may add only these bytes.
_NEGLIGIBLE_BYTES = 8 << 20
# Fewer bundles than this for each stage would hardly overlap.
_BUNDLES_A_STAGE = 2


def bundled(loop: Iterate, composer: Composer, devices: DeviceMap, rates: Rates) -> Iterate:
    """Returns `loop` with several micro-batches in each iteration, if that is faster.

    Each iteration's own buffers in `composer` then gain a leading axis.
    """
    carries = [*loop.carries, *(Carry(old, old, new, old) for new, old in loop.relays)]
    buffers, carried = composer.buffers, {slot for carry in carries for slot in carry}
    body = [each for action in loop.actions.values() for each in action]
    own = [slot for each in body for slot in each.outputs if slot not in carried]
    if loop.pipeline is None or not _can_bundle(loop, loop.pipeline):
        return loop
    if any(buffers[slot].placement.memory == "host" for slot in (*own, *carried)):
        return loop
    copies = (each for each in body if isinstance(each, Transfer) and each.how != "feed")
    if any(each.inputs[0] in loop.invariants for each in copies):  # a weight that is fetched
        return loop
    in_flight = sum(size_bytes(buffers[slot].aval) for slot in own) * _depth(loop.pipeline)
    size = _best_size(loop, 1 + _NEGLIGIBLE_BYTES // max(1, in_flight), devices, rates)
    if size == 1:
        return loop
    actions = {
        lane: tuple(
            composer.bundle(each, size, set(own), carries) if isinstance(each, Run) else each
            for each in action
        )
        for lane, action in loop.actions.items()
    }
    for slot in own:
        buffers[slot] = _stacked(buffers[slot], size)
    iterations = loop.iterations // size
    pipeline = replace(loop.pipeline, schedule=loop.pipeline.schedule.first(iterations))
    return replace(loop, iterations=iterations, actions=actions, pipeline=pipeline, bundle=size)


def _can_bundle(loop: Iterate, pipeline: Pipeline) -> bool:
    """Returns whether micro-batches overlap and each action is one call without a callback.

    A callback may take any time, so its cost is unknown.
    """
    actions = ([each for each in a if isinstance(each, Run)] for a in loop.actions.values())
    return pipeline.schedule.overlaps and all(
        len(runs) == 1 and not runs[0].task.program.calls_back for runs in actions
    )


def _depth(pipeline: Pipeline) -> int:
    """Estimates how many micro-batches are in flight."""
    schedule = pipeline.schedule
    if not schedule.chain.training:
        return schedule.chain.micro_batches
    return schedule.depth(0, "F", schedule.kinds[-1])


def _best_size(loop: Iterate, most: int, devices: DeviceMap, rates: Rates) -> int:
    """Returns the fastest bundle size. Larger ones save calls but fill the pipeline later."""
    busy: Counter[Hashable] = Counter()
    for run in (i for action in loop.actions.values() for i in action if isinstance(i, Run)):
        if amount := run.task.program.work:
            busy[devices.groups_of(run.task.stage.ipus)] += rates.seconds(amount)  # type: ignore[assignment]
    calls, stages = len(loop.actions), 1 + max((stage for _, stage in loop.actions), default=0)
    slowest = max(busy.values(), default=0.0)
    if rates.free_calls(slowest, devices=1) >= calls:
        return 1
    most = min(most, loop.iterations // (_BUNDLES_A_STAGE * stages))

    def seconds(size: int) -> float:
        return (loop.iterations / size + stages - 1) * (size * slowest + calls * rates.call_seconds)

    return min((n for n in range(1, most + 1) if loop.iterations % n == 0), key=seconds, default=1)


def _stacked(buffer: Buffer, size: int) -> Buffer:
    spec = buffer.placement.spec
    placement = replace(buffer.placement, spec=((), *spec) if spec else ())
    return replace(
        buffer, aval=buffer.aval.update(shape=(size, *buffer.aval.shape)), placement=placement
    )
