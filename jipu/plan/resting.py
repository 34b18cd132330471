"""Chooses how the IPUs of a stack split each array that lies on all of them."""

from __future__ import annotations

from collections.abc import Sequence

from jipu.ir.ops import Op, Region, walk
from jipu.ir.stacks import is_stacking
from jipu.plan.types import REPLICA_AXIS, STAGE_AXIS, Spec


class Resting:
    """Optimizer state has its weight's shape, or shares its axis of layers, and so lies like it."""

    def __init__(self, region: Region, replicas: int) -> None:
        self._replicas = replicas
        self._axes: dict[tuple[tuple[int, ...], tuple[int, ...]], int | None] = {}
        for op in walk(region.ops):
            if isinstance(op, Op) and op.stage and is_stacking(op):
                for shape, axis in op.params["rests"]:
                    self._axes.setdefault((op.stage.group, shape), axis)

    def spec(self, shape: tuple[int, ...], ipus: tuple[int, ...], over_replicas: bool) -> Spec:
        """With `over_replicas`, these split it too, on the first axis that still divides."""
        spec: list[tuple[str, ...]] = [()] * len(shape)
        left = list(shape)
        if len(ipus) > 1 and (axis := self._stage_axis(shape, ipus)) is not None:
            spec[axis], left[axis] = (STAGE_AXIS,), shape[axis] // len(ipus)
        dividing = (axis for axis, size in enumerate(left) if size % self._replicas == 0)
        if over_replicas and (axis := next(dividing, None)) is not None:
            spec[axis] += (REPLICA_AXIS,)
        return trimmed(spec)

    def _stage_axis(self, shape: tuple[int, ...], ipus: tuple[int, ...]) -> int | None:
        if (ipus, shape) in self._axes:
            return self._axes[ipus, shape]
        like_a_stack = (
            axis
            for (group, other), axis in self._axes.items()
            if group == ipus and axis is not None and shape[axis : axis + 1] == (other[axis],)
        )
        dividing = (axis for axis, size in enumerate(shape) if size and size % len(ipus) == 0)
        return next(like_a_stack, next(dividing, None))


def trimmed(spec: Sequence[tuple[str, ...]]) -> Spec:
    return tuple(spec[: max((axis + 1 for axis, names in enumerate(spec) if names), default=0)])
