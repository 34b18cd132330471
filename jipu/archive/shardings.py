"""Encodes and decodes `out_shardings`, with devices as positions in `jax.devices()`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jipu import compat
from jipu.archive.arrays import whole_number
from jipu.errors import refusal


def encode_sharding(sharding: Any) -> dict[str, Any] | None:
    if sharding is None:
        return None
    numbers = {device: number for number, device in enumerate(jax.devices())}
    is_named = isinstance(sharding, NamedSharding)
    if not sharding.device_set <= numbers.keys() or not (is_named or sharding.num_devices == 1):
        raise refusal(
            f"out_shardings holds {sharding}, which a file cannot describe.",
            "Use a NamedSharding or a single device, from jax.devices().",
        )
    devices = list(sharding.mesh.devices.flat if is_named else sharding.device_set)
    is_default = sharding.memory_kind == devices[0].default_memory().kind
    entry = {
        "devices": [numbers[device] for device in devices],
        "memory": None if is_default else sharding.memory_kind,
    }
    if is_named:
        mesh = sharding.mesh
        entry["axes"] = [
            {"name": name, "size": size, "explicit": kind == AxisType.Explicit}
            for name, size, kind in zip(
                mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True
            )
        ]
        entry["spec"] = [list(x) if isinstance(x, tuple) else x for x in sharding.spec]
    return entry


def decode_sharding(entry: Mapping[str, Any] | None) -> Any:
    """Returns the saved sharding, or None if there is none or this process has too few devices.

    None leaves a result where it is computed.
    """
    if entry is None or max(map(whole_number, entry["devices"])) >= jax.device_count():
        return None
    devices = [jax.devices()[number] for number in entry["devices"]]
    if (axes := entry.get("axes")) is None:
        sharding = compat.single_device_sharding(devices[0])
    else:
        mesh = Mesh(
            np.array(devices).reshape([axis["size"] for axis in axes]),
            tuple(axis["name"] for axis in axes),
            tuple(AxisType.Explicit if axis["explicit"] else AxisType.Auto for axis in axes),
        )
        spec = (tuple(x) if isinstance(x, list) else x for x in entry["spec"])
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return sharding if entry["memory"] is None else sharding.with_memory_kind(entry["memory"])
