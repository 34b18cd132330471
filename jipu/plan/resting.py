"""Chooses how the IPUs of a stack split each array that lies on all of them."""

from __future__ import annotations

from jipu.ir.ops import Op, Region, walk
from jipu.ir.stacks import is_stacking
from jipu.mesh.grid import Sizes, Spec, padded, shard_shape, spec_of, trimmed
from jipu.options import REPLICA_AXIS, STAGE_AXIS


class Resting:
    """Optimizer state has its weight's shape, or shares its axis of layers, and so lies like it."""

    def __init__(self, region: Region, replicas: int, sizes: Sizes) -> None:
        self._sizes = sizes
        self._replicas = replicas
        self._axes: dict[tuple[tuple[int, ...], tuple[int, ...]], int | None] = {}
        for op in walk(region.ops):
            if isinstance(op, Op) and op.stage and is_stacking(op):
                for shape, axis in op.params["rests"]:
                    self._axes.setdefault((op.stage.group, shape), axis)

    def spec(
        self, shape: tuple[int, ...], ipus: tuple[int, ...], over_replicas: bool, inner: Spec
    ) -> Spec:
        """`inner` is how it is split within a stage. It may also name the axis that stages split.

        With `over_replicas`, these split it as well, on the first axis that still divides.
        """
        spec = list(padded(spec_of(inner, self._sizes), len(shape)))
        left = list(shard_shape(shape, tuple(spec), self._sizes))
        if len(ipus) > 1 and (axis := self._stage_axis(shape, ipus, inner)) is not None:
            if left[axis] % len(ipus):
                spec[axis], left[axis] = (), shape[axis]
            spec[axis], left[axis] = (STAGE_AXIS, *spec[axis]), left[axis] // len(ipus)
        dividing = (axis for axis, size in enumerate(left) if size % self._replicas == 0)
        if over_replicas and (axis := next(dividing, None)) is not None:
            spec[axis] += (REPLICA_AXIS,)
        return trimmed(spec)

    def _stage_axis(self, shape: tuple[int, ...], ipus: tuple[int, ...], given: Spec) -> int | None:
        for axis, names in enumerate(given):
            if STAGE_AXIS in names and shape[axis] % len(ipus) == 0:
                return axis
        if (ipus, shape) in self._axes:
            return self._axes[ipus, shape]
        like_a_stack = (
            axis
            for (group, other), axis in self._axes.items()
            if group == ipus and axis is not None and shape[axis : axis + 1] == (other[axis],)
        )
        dividing = (axis for axis, size in enumerate(shape) if size and size % len(ipus) == 0)
        return next(like_a_stack, next(dividing, None))
