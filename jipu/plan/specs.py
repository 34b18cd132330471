"""Chooses the spec of an array over the IPUs and replicas that hold it."""

from __future__ import annotations

from jax.extend.core import Var

from jipu.ir.ops import Atom, Op, Region, walk
from jipu.ir.stacks import is_stacking, unstack_p
from jipu.mesh.grid import Sizes, Spec, padded, shard_shape, spec_of, trimmed
from jipu.options import REPLICA_AXIS, STAGE_AXIS


class SpecChooser:
    """Chooses specs, given the axis along which each stack is sharded over its IPUs."""

    def __init__(self, region: Region, replicas: int, sizes: Sizes) -> None:
        self._sizes = {**sizes, REPLICA_AXIS: replicas} if replicas > 1 else sizes
        self._replicas = replicas
        self._axes: dict[Var, int] = {}
        for op in walk(region.ops):
            if isinstance(op, Op) and op.stage and is_stacking(op):
                stack = (op.inputs if op.primitive is unstack_p else op.outputs)[0]
                self._axes[stack] = op.params["axis"]

    def spec(self, atom: Atom, ipus: tuple[int, ...], over_replicas: bool, inner: Spec) -> Spec:
        """Returns the spec of `atom` over `ipus`.

        `inner` is its sharding within a stage, and may also name the axis that stages shard. With
        `over_replicas`, the replicas shard it as well, on the first axis that still divides.
        """
        shape = atom.aval.shape
        spec = list(padded(spec_of(inner, self._sizes), len(shape)))
        left = list(shard_shape(shape, tuple(spec), self._sizes))
        if len(ipus) > 1 and (axis := self._stage_axis(atom, len(ipus), inner)) is not None:
            if left[axis] % len(ipus):
                spec[axis], left[axis] = (), shape[axis]
            spec[axis], left[axis] = (STAGE_AXIS, *spec[axis]), left[axis] // len(ipus)
        dividing = (axis for axis, size in enumerate(left) if size % self._replicas == 0)
        if over_replicas and (axis := next(dividing, None)) is not None:
            spec[axis] += (REPLICA_AXIS,)
        return trimmed(spec)

    def _stage_axis(self, atom: Atom, ipus: int, given: Spec) -> int | None:
        dividing = [axis for axis, size in enumerate(atom.aval.shape) if size and size % ipus == 0]
        named = [axis for axis, names in enumerate(given) if STAGE_AXIS in names]
        own = [self._axes[atom]] if isinstance(atom, Var) and atom in self._axes else []
        return next((axis for axis in (*named, *own, *dividing) if axis in dividing), None)
