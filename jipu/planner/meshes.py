"""Lists the meshes that `explore` may make of some devices."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from jipu.errors import check_count, refusal
from jipu.options import MOST_IPUS, REPLICA_AXIS, STAGE_AXIS, Options, is_given

# For each axis, the sizes to try. None leaves them to the search.
Axes: TypeAlias = dict[str, tuple[int, ...] | None]


def checked_axes(mesh_axes: object, options: Options) -> Axes:
    """Returns the axes of `explore`'s meshes, with the sizes that the user has set for any."""
    names = list(mesh_axes) if isinstance(mesh_axes, list | tuple | Mapping) else [None]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise refusal(
            f"mesh_axes is {mesh_axes!r:.80}.",
            'Name each axis once, as in ("data", "model"); or give sizes to try, as in '
            '{"data": None, "model": (8, 16)}.',
        )
    if not names:
        return {}
    axes: Axes = {STAGE_AXIS: None}
    if options.mesh is not None:  # its other axes keep their sizes
        axes |= {name: (size,) for name, size in options.mesh.shape.items() if name != STAGE_AXIS}
    for name in names:
        sizes = mesh_axes[name] if isinstance(mesh_axes, Mapping) else None
        sizes = sizes if isinstance(sizes, list | tuple | range | None) else [sizes]
        for size in sizes or ():
            check_count(f"A size of the axis {name!r}", size, minimum=1)
        axes[name] = None if sizes is None else tuple(map(int, sizes))  # type: ignore[index]
    if options.auto_partition:
        axes[STAGE_AXIS] = (options.auto_partition,)
    if is_given(options.replicas):
        axes[REPLICA_AXIS] = (options.replicas,)
    return axes


def mesh_shapes(
    axes: Axes, devices: int, data_axes: Collection[str], options: Options
) -> Iterator[dict[str, int]]:
    """Yields the sizes of each mesh. Tensor axes come last, so that their devices are neighbours.

    They stay within a host if its links are faster than the network, unless their sizes are given.
    """
    outer = [name for name in (STAGE_AXIS, REPLICA_AXIS, *axes) if name in axes]
    outer = [name for name in outer if name in (STAGE_AXIS, REPLICA_AXIS, *data_axes)]
    names, chip = list(dict.fromkeys([*outer, *axes])), options.target
    tensor = [name for name in names if name not in outer]
    is_bound = chip and chip.kind != "ipu" and chip.network_bandwidth < chip.link_bandwidth
    for sizes in _factorings(devices, [axes[name] for name in names]):
        shape = dict(zip(names, sizes, strict=True))
        given = math.prod(shape[name] for name in tensor if axes[name])
        width = math.prod(shape[name] for name in tensor)
        is_near = not (chip and is_bound) or width == given or chip.devices_per_host % width == 0
        if is_near and shape[STAGE_AXIS] <= MOST_IPUS:
            yield shape


def mesh_of(shape: Mapping[str, int], like: Mesh | AbstractMesh | None) -> Mesh | AbstractMesh:
    """Returns a mesh with `like`'s axis types. It is abstract if JAX has too few devices."""
    known = dict(zip(like.axis_names, like.axis_types, strict=True)) if like else {}
    types = tuple(known.get(name, AxisType.Auto) for name in shape)
    sizes, names = tuple(shape.values()), tuple(shape)
    if isinstance(like, AbstractMesh) or math.prod(sizes) > jax.device_count():
        return AbstractMesh(sizes, names, types)
    return Mesh(np.reshape(jax.devices()[: math.prod(sizes)], sizes), names, types)


def _factorings(count: int, choices: Sequence[Sequence[int] | None]) -> Iterator[tuple[int, ...]]:
    """Yields each way to write `count` as a product, with one factor from each of `choices`."""
    if not choices:
        yield from [()] * (count == 1)
        return
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    for size in sorted({*small, *(count // n for n in small)}):
        if choices[0] is None or size in choices[0]:
            yield from ((size, *rest) for rest in _factorings(count // size, choices[1:]))
