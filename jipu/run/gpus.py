"""Provides compile-only GPU devices, so that XLA can compile on a machine with no GPU."""

from __future__ import annotations

import functools
import importlib.util
from typing import NamedTuple

from jax.experimental import topologies

from jipu.errors import refusal
from jipu.probes import Device
from jipu.targets import Target


class _Architecture(NamedTuple):
    """Holds what XLA needs to know of a GPU, beyond its `Target`. The figures are NVIDIA's."""

    compute_capability: int
    fpus_per_core: int
    shared_memory_kib: int  # of one core
    l2_cache_mib: int


_HOPPER = _Architecture(9, 128, 228, 50)
_ARCHITECTURES = {"A100": _Architecture(8, 64, 164, 40), "H100": _HOPPER, "H200": _HOPPER}
# XLA's `GpuTargetConfigProto`, as text.
_CONFIG = """
gpu_device_info {{
  cuda_compute_capability {{ major: {chip.compute_capability} }}
  core_count: {target.matrix_units}
  fpus_per_core: {chip.fpus_per_core}
  clock_rate_ghz: {gigahertz}
  device_memory_size: {target.bytes_per_tile}
  memory_bandwidth: {target.exchange_bandwidth:.0f}
  l2_cache_size: {l2_cache}
  shared_memory_per_core: {shared}
  shared_memory_per_block_optin: {shared_per_block}
  shared_memory_per_block: 49152
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  threads_per_warp: 32
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
platform_name: "CUDA"
device_description_str: "NVIDIA {model}"
dnn_version_info {{ major: 9 minor: 20 }}
runtime_version {{ major: 12 minor: 9 }}
"""


def check_compilable(target: Target | None) -> Target:
    """Returns `target`, if `compile_only_devices` knows its architecture."""
    if target is None or target.kind != "gpu" or _model_of(target) is None:
        given = "no target" if target is None else f"the target {target.name!r}"
        raise refusal(
            f"cross_compile compiles for an NVIDIA GPU that it knows, and the step has {given}.",
            "Give Options(target=jipu.targets.H100), or A100 or H200. A variant of one must keep "
            'the model in its name, as "A100 40GB" does.',
        )
    return target


@functools.cache
def compile_only_devices(target: Target, count: int) -> tuple[Device, ...]:
    """Returns `count` devices of the kind `target`, to put in the shardings of a program."""
    model = _model_of(check_compilable(target)) or ""
    chip = _ARCHITECTURES[model]
    config = _CONFIG.format(
        target=target,
        chip=chip,
        model=model,
        gigahertz=target.clock_hz / 1e9,
        l2_cache=chip.l2_cache_mib << 20,
        shared=chip.shared_memory_kib << 10,
        shared_per_block=(chip.shared_memory_kib - 1) << 10,
    )
    per_host = min(count, target.devices_per_host)
    shape = f"1x{-(-count // per_host)}x{per_host}"  # slices, hosts and devices
    try:
        found = topologies.get_topology_desc(platform="cuda", target_config=config, topology=shape)
    except (NotImplementedError, RuntimeError) as error:
        install = 'Install it with pip install "jipu[cuda]", which takes 6 GB and needs no GPU. '
        raise refusal(
            "cross_compile needs XLA's GPU compiler, which JAX has not loaded.",
            install * (importlib.util.find_spec("jax_plugins") is None)
            + "On a machine with no GPU, set JAX_PLATFORMS=cpu before Python starts.",
        ) from error
    return tuple(found.devices[:count])


def _model_of(target: Target) -> str | None:
    return next((model for model in _ARCHITECTURES if model in target.name), None)
