"""Remarks on what the cuts of stacked layers cost."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.core import primitives

from jipu.ir.cost import size_bytes
from jipu.plan.types import Plan

_WORTH_A_NOTE = 1 << 20


def stack_notes(plan: Plan, unit: str) -> Iterator[str]:
    together = (op for op in plan.ops if op.stage and op.stage.group)
    if any(op.primitive is primitives.concatenate_p for op in together):
        yield (
            "Stacked layers are not cut into equal, consecutive parts. So they and their gradients "
            f"are exchanged between their {unit}s once a step, and each holds a copy of its own."
        )
    whole = [
        buffer
        for buffer in plan.arguments
        if len(buffer.placement.ipus) > 1 and buffer.placement.stage_axis is None
    ]
    for buffer in whole:
        if buffer.role == "weight" and size_bytes(buffer.aval) >= _WORTH_A_NOTE:
            yield (
                f"Each of {len(buffer.placement.ipus)} {unit}s holds all of {buffer.name} and its "
                "state, since none of its axes divides by that. Cut the layers into equal parts."
            )
            break
