"""Divides a step's modelled time among the IPUs, stages, layers and kinds of work."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from jipu.cost.interleaving import with_counts
from jipu.cost.memory import When
from jipu.cost.names import layer_name
from jipu.cost.time import TimeModel
from jipu.ir.cost import flops_of, work
from jipu.ir.ops import Op, Operation, Origin
from jipu.lower.calls import is_program
from jipu.machines.flat import Flat, FlatOp, origin_of
from jipu.machines.rates import Rates
from jipu.machines.xla.timing import COLLECTIVES
from jipu.plan.types import Exchange, Iterate, Pipeline, Plan, Run
from jipu.report.times import TimeRecord
from jipu.schedule.actions import Action, Lane

_BETWEEN_IPUS = "between replicas or stages"


def time_records(time: TimeModel, rates: Rates) -> Iterator[TimeRecord]:
    """Yields records whose seconds add up, on each IPU, to those of the step."""
    plan, name = time.memory.lowered.plan, functools.cache(layer_name)
    slowdown, transfers, host = time.overheads()
    first_stages = {task.stage.ipu: task.stage.id for task in reversed(time.memory.tasks)}
    # For each record, the seconds of each of its lines.
    lines: dict[tuple[str, int, int, str], dict[str, float]] = defaultdict(Counter)  # type: ignore[arg-type]
    for each, count in with_counts(time.memory.lowered.calls):
        for kind, origin, seconds in _parts(each, time, rates) if is_program(each) else ():
            for ipu in plan.ipus_of(each):
                is_own = isinstance(each, Run) and not each.task.stage.group
                stage = each.task.stage.id if is_own else first_stages.get(ipu, 0)
                layer, line = (name(origin), origin.source) if origin else (_BETWEEN_IPUS, "")
                lines[kind, ipu, stage, layer][line] += count * seconds * slowdown
    left = dict.fromkeys(range(plan.ipus), time.seconds - transfers - host)
    for (kind, ipu, stage, layer), own in lines.items():
        left[ipu] -= (seconds := float(sum(own.values())))
        if seconds:
            yield TimeRecord(kind, seconds, ipu, stage, layer, max(own, key=own.__getitem__))
    for ipu, idle in left.items():
        for kind, seconds in ("transfers", transfers), ("host", host), ("idle", idle):
            if seconds > 1e-9 * time.seconds:  # more than a rounding error
                yield TimeRecord(kind, float(seconds), ipu)


def call_times(time: TimeModel, loops: Mapping[Pipeline, Pipeline]) -> When | None:
    """Returns a function that says when a program starts and ends, or None if that is not known.

    `loops` has each pipeline with the times that the report shows.
    """
    places: dict[Run | Exchange, tuple[Pipeline, Lane, float]] = {}
    for loop in time.memory.lowered.plan.walk():
        if not isinstance(loop, Iterate):
            continue
        if loop.pipeline is None:  # the memory model follows only one of its iterations
            return None
        for (kind, stage), action in loop.actions.items():
            # The last stage may make both of its passes in one task.
            is_both = kind == "B" and ("F", stage) not in loop.actions
            is_both &= ("F", stage) in loop.pipeline.costs.durations
            offset = 0.0
            for each in filter(is_program, action):
                places[each] = loop.pipeline, ("F" if is_both else kind, stage), offset
                offset += time.program_seconds(each)

    def when(each: Run | Exchange, micro_batch: int | None) -> tuple[float, float]:
        if each in places:
            loop, lane, offset = places[each]
            spans = loops[loop].timeline.spans
            start = time.starts[loop] + spans[Action(*lane, micro_batch or 0)][0] + offset
        else:
            start = time.starts[each]
        return start, start + time.program_seconds(each)

    return when


def batch_size(plan: Plan, loop: Pipeline) -> tuple[int, int]:
    """Counts the samples and the tokens of the arguments that `loop` splits. 0 means unknown.

    Samples are counted along the split axis. Tokens are the entries of a matrix of integers.
    """
    if not any(isinstance(each, Iterate) and each.pipeline is loop for each in plan.instructions):
        return 0, 0  # a loop of steps may take one batch or many
    count = loop.schedule.chain.micro_batches * plan.replicas
    batches = {buffer.aval for buffer in plan.arguments if buffer.role == "input"}
    sizes = [(0, 0)]
    for part, whole in itertools.product({var.aval for var in loop.sliced}, batches):
        is_text = part.ndim == 2 and part.dtype.name.endswith(("int16", "int32", "int64"))
        for axis, size in enumerate(part.shape):
            if whole.shape == (*part.shape[:axis], size * count, *part.shape[axis + 1 :]):
                sizes.append((size * count, whole.size * is_text))
                break
    return max(sizes)


def _parts(
    each: Run | Exchange, time: TimeModel, rates: Rates
) -> Iterator[tuple[str, Origin | None, float]]:
    """Yields the kind, origin and seconds of each part of one call."""
    yield "collectives", None, time.collective_seconds(each)
    if isinstance(each, Exchange):
        return
    duration, flat = time.task_time(each), time.memory.flats.get(each.task.program)
    parts = duration.parts or (list(_in_turn(flat, rates)) if flat else [])
    scale = duration.seconds / (sum(seconds for _, seconds in parts) or 1)
    for node, seconds in parts:
        kind = "matmul" if flops_of(node.eqn) else "other ops"
        origin = origin_of(node.site, each.task.region) or Origin()
        yield "collectives" if node.name in COLLECTIVES else kind, origin, seconds * scale


def _in_turn(flat: Flat, rates: Rates, times: int = 1) -> Iterator[tuple[FlatOp, float]]:
    """Yields the time of each op on an IPU, where ops are timed without fusion."""
    for node in flat.nodes:
        for body in node.bodies:
            yield from _in_turn(body, rates, times * node.eqn.params.get("length", 1))
        if not node.bodies:
            yield node, times * rates.seconds(work([Op(Operation(node.eqn), (), (), Origin())]))
