"""Says what the planner chose, in the user's own scopes and source lines."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jipu import compat
from jipu.errors import is_users_file
from jipu.ir.ops import Op
from jipu.machines import modelled_rates
from jipu.planner.cuts import Partition, segment_stages
from jipu.planner.layers import scan_record
from jipu.planner.marks import op_stages
from jipu.planner.segments import Segments, shared_length
from jipu.planner.trials import Trial
from jipu.report.choices import ChoiceRecord, CutRecord, ScanRecord
from jipu.schedule.auto import depths

_TRACING = tuple(
    str(path) + os.sep for path in (Path(jax.__file__).parent, Path(__file__).parents[1])
)


def schedule_choice(trial: Trial, is_auto: bool) -> ChoiceRecord:
    main = trial.plan.main_loop()
    if main is None or not is_auto:
        return ChoiceRecord(modelled_seconds=trial.seconds)
    return ChoiceRecord(
        schedule="list" if main.schedule.name == "auto" else main.schedule.name,
        depths=depths(main.schedule),
        splits_backward=main.schedule.splits_backward,
        modelled_seconds=trial.seconds,
    )


def cut_records(segments: Segments, partition: Partition) -> tuple[CutRecord, ...]:
    records = []
    for stage, cut in zip(partition.stages[1:], partition.layout.cuts[1:], strict=False):
        position = segments.starts[cut]
        op = segments.ops[position]
        if any(op in layers[1:] for layers in segments.layers.values()):
            continue  # `scan_records` has it
        source, visit = _line(segments.ops, position)
        words = op.origin.scope, source, visit, op.primitive.name
        unit = modelled_rates(partition.trial.options).unit
        records.append(CutRecord(stage.id, stage.ipu, *words, segments.splits_layer[cut], unit))
    return tuple(records)


def scan_records(segments: Segments, partition: Partition) -> tuple[ScanRecord, ...]:
    """Returns a record for each scan that is cut between stages."""
    stages = op_stages(segments, segment_stages(partition.stages, partition.layout))
    return tuple(
        scan_record(scan, layers, stages)
        for scan, layers in segments.layers.items()
        if stages[layers[0]] != stages[layers[-1]]
    )


def place_for(segments: Segments, partition: Partition) -> dict[str, int]:
    """Returns the `Options.place` for the same cuts, or {} unless each begins a scope."""
    if any(op.stage for op in segments.ops):  # a place is sticky, and would override the marks
        return {}
    if any(stage.id != stage.ipu for stage in partition.stages):  # a place names only IPUs
        return {}
    scopes = [f"/{op.origin.scope}/" for op in segments.ops]
    place = {}
    for stage, cut in zip(partition.stages[1:], partition.layout.cuts[1:], strict=False):
        position = segments.starts[cut]
        names = segments.ops[position].origin.scope.split("/")
        paths = ("/".join(names[:length]) for length in range(1, len(names) + 1))
        segment = range(position, segments.starts[cut + 1])
        if not (path := next((p for p in paths if _begins(_entries(scopes, p), segment)), "")):
            return {}
        place[path] = stage.ipu
    return place


def _begins(entries: Sequence[int], segment: range) -> bool:
    """Returns whether a scope is entered at the start of `segment`, and nowhere outside it.

    Each call of the model enters the scope again within that segment.
    """
    return bool(entries) and entries[0] == segment.start and entries[-1] in segment


def _entries(scopes: Sequence[str], path: str) -> list[int]:
    inside = [False, *(f"/{path}/" in scope for scope in scopes)]
    return [at for at, (was, now) in enumerate(itertools.pairwise(inside)) if now and not was]


def _line(ops: Sequence[Op], position: int) -> tuple[str, int]:
    """Returns the line of the outermost user call that begins at an op, and its visit number."""

    def stack_at(at: int) -> list[Any]:
        sites = compat.call_sites(ops[at].origin.traceback) if at >= 0 else []
        # One line may reach a primitive by different ways through JAX and jipu.
        return [site for site in sites if not site[0].co_filename.startswith(_TRACING)]

    op, stack = ops[position], stack_at(position)
    if not (own := [i for i, (code, _) in enumerate(stack) if is_users_file(code.co_filename)]):
        return op.origin.source, 1
    # Inside a `jit` or `checkpoint`, a traceback starts there, and cannot be compared.
    earlier_stacks = map(stack_at, reversed(range(position)))
    shared = shared_length(next((s for s in earlier_stacks if s[:1] == stack[:1]), []), stack)
    call = stack[next((i for i in own if i >= shared), own[-1]) :]

    def is_in_call(at: int) -> bool:
        return stack_at(at)[-len(call) :] == call

    # One call may make many ops, unless the op before this one shows that each makes just one.
    is_single = is_in_call(position - 1)
    twins = (at for at in range(position) if ops[at].primitive is op.primitive and is_in_call(at))
    earlier = sum(is_single or not is_in_call(at - 1) for at in twins)
    return compat.line_of(op.origin.traceback, *call[0]), 1 + earlier
