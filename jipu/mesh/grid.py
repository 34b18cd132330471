"""Represents the user's mesh and `PartitionSpec`s as plain data that a plan can store."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from jipu.errors import refusal
from jipu.ir.ops import Origin
from jipu.options import REPLICA_AXIS, STAGE_AXIS

# The mesh axes that shard each leading axis of an array. It is replicated over all other mesh axes.
Spec: TypeAlias = tuple[tuple[str, ...], ...]

Sizes: TypeAlias = Mapping[str, int]  # of a mesh's axes

_NO_MESH = AbstractMesh((), ())


@dataclass(frozen=True)
class Grid:
    """Describes a mesh with a "stage" axis."""

    stages: int
    inner: tuple[tuple[str, int], ...]  # the axes that shard one micro-batch, with their sizes
    # Positions in `jax.devices()`, by stage, replica and then those axes; None if it is abstract.
    devices: tuple[int, ...] | None = None

    @property
    def inner_size(self) -> int:
        return math.prod(size for _, size in self.inner)


def grid_of(mesh: Mesh | AbstractMesh | None) -> Grid | None:
    if mesh is None:
        return None
    own = [name for name in (STAGE_AXIS, REPLICA_AXIS) if name in mesh.axis_names]
    inner = tuple(inner_axes(mesh).items())
    if not isinstance(mesh, Mesh):
        return Grid(mesh.shape[STAGE_AXIS], inner)
    numbers = {device: number for number, device in enumerate(jax.devices())}
    order = [mesh.axis_names.index(name) for name in (*own, *dict(inner))]
    devices = tuple(numbers[device] for device in np.transpose(mesh.devices, order).flat)
    return Grid(mesh.shape[STAGE_AXIS], inner, devices)


@contextlib.contextmanager
def tracing_on(mesh: Mesh | AbstractMesh | None) -> Iterator[None]:
    """Traces the block under `mesh`, or under none, whatever mesh is set."""
    wanted = _NO_MESH if mesh is None else mesh.abstract_mesh
    if wanted == jax.sharding.get_abstract_mesh():
        yield
        return
    # JAX can replace the current mesh only with one of the same size, or with none.
    with jax.sharding.use_abstract_mesh(_NO_MESH), jax.sharding.use_abstract_mesh(wanted):
        yield


def auto_mesh(sizes: Sizes) -> AbstractMesh:
    """Returns an abstract mesh with these axes, all of them Auto."""
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def no_mesh_set() -> contextlib.AbstractContextManager[Any]:
    """Unsets the mesh for work on a stage's devices.

    While a mesh is set, JAX allows only that mesh's devices.
    """
    return contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else _unset_mesh()


@contextlib.contextmanager
def _unset_mesh() -> Iterator[None]:
    with jax.set_mesh(None):
        yield


def inner_axes(mesh: Mesh | AbstractMesh | None) -> dict[str, int]:
    """Returns the axes that shard one micro-batch, with their sizes."""
    shape = {} if mesh is None else mesh.shape
    return {name: size for name, size in shape.items() if name not in (STAGE_AXIS, REPLICA_AXIS)}


def names_in(entry: Any) -> tuple[str, ...]:
    """Returns the mesh axes in one entry of a `PartitionSpec`."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def check_reduced(partition: Any, origin: Origin | None = None) -> Any:
    """Returns `partition`, but refuses unreduced or reduced axes, which a `Spec` lacks."""
    if isinstance(partition, PartitionSpec) and (partition.unreduced or partition.reduced):
        raise refusal(
            f"jipu does not support unreduced or reduced mesh axes, as in {partition}.",
            "Leave them out. jipu itself puts off a gradient's sum over a data axis until the end "
            "of the step.",
            origin.source if origin else None,
        )
    return partition


def spec_of(partition: Any, axes: Collection[str]) -> Spec:
    """Returns a `PartitionSpec` or a `Spec` with only these `axes`."""
    check_reduced(partition)
    return trimmed([tuple(name for name in names_in(entry) if name in axes) for entry in partition])


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


def trimmed(spec: Sequence[tuple[str, ...]]) -> Spec:
    return tuple(spec[: max((axis + 1 for axis, names in enumerate(spec) if names), default=0)])


def within_stage(spec: Spec) -> Spec:
    """Returns `spec` without the stage and replica axes."""
    return trimmed(
        [tuple(n for n in names if n not in (STAGE_AXIS, REPLICA_AXIS)) for names in spec]
    )


def padded(spec: Spec, rank: int) -> Spec:
    return (*spec, *[()] * (rank - len(spec)))


def parts_in(names: Sequence[str], sizes: Sizes) -> int:
    return math.prod(sizes[name] for name in names)


def can_regroup(micro_batches: int, shards: int) -> bool:
    """Returns whether XLA can turn shards of a batch into shards of each micro-batch directly.

    It can if one count divides the other. Otherwise the batch's rows have to be gathered first.
    """
    return micro_batches % shards == 0 or shards % micro_batches == 0


def shard_shape(shape: Sequence[int], spec: Spec, sizes: Sizes) -> tuple[int, ...]:
    pairs = zip(shape, padded(spec, len(shape)), strict=True)
    return tuple(-(-size // parts_in(names, sizes)) for size, names in pairs)


def merged(shape: Sequence[int], sizes: Sizes, *specs: Sequence[Any]) -> Spec:
    """Merges `specs` into one that is valid for `shape`. Earlier specs take priority."""
    result: list[tuple[str, ...]] = [()] * len(shape)
    for spec in specs:
        for axis, names in enumerate(spec):
            if names and not result[axis]:
                free = tuple(name for name in names if not any(name in used for used in result))
                result[axis] = free if shape[axis] % parts_in(free, sizes) == 0 else ()
    return trimmed(result)
