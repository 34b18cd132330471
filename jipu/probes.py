"""Measures the rates of JAX's devices. Each probe is a small program that one rate limits."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Device: TypeAlias = Any

_ROUNDS = 11
_LARGE_BLOCK = 31 << 20
_SMALL_ITERATIONS, _CALLS, _BUFFERS = 200, 20, 16


def measure(devices: Sequence[Device]) -> dict[str, Any]:
    """Measures `devices`, which are all of one kind, and returns fields for a `Target`."""
    # In a thread of its own, no trace, mesh or `with` block of the caller's applies.
    with ThreadPoolExecutor(1) as thread:
        how = _on_cpus if devices[0].platform == "cpu" else _on_an_accelerator
        return thread.submit(how, devices).result()


def core_count() -> int:
    """Returns how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def memory_limit(device: Device) -> int | None:
    """Returns the bytes that JAX may take on `device`, or None if it has no limit, like a CPU."""
    return (device.memory_stats() or {}).get("bytes_limit") or None


def _on_cpus(devices: Sequence[Device]) -> dict[str, Any]:
    """Measures one CPU device's rates while other devices keep the cores busy, up to eight."""
    busy = devices[: min(core_count(), 8)]
    # Until a large block has been freed, glibc maps each new array afresh, which takes three times
    # as long as filling it. Any process that has run a step is past that.
    np.empty(_LARGE_BLOCK, np.uint8)
    rows, width, iterations = 256, 256, 8
    weights = [(width, 4 * width), (4 * width, width)]
    probes = {
        "matmul": _Probe(_matmuls, iterations, busy, "float32", (rows, width), *weights),
        # As in a step, its arrays exceed a core's own cache.
        "memory": _Probe(_sweeps, 2, busy, "float32", *[(4 * rows, 4 * width)] * 3),
        "vector": _Probe(_curves, 4 * iterations, busy, "float32", (rows, width)),
        "kernel": _Probe(
            _matmuls, _SMALL_ITERATIONS, busy, "float32", (32, 32), (32, 128), (128, 32)
        ),
    }
    runs: dict[str, Callable[[], Any]] = {**probes, "call": _calls(devices[0])}
    runs |= {f"{name} alone": probes[name].alone for name in ("matmul", "memory")}
    seconds = _timed(runs)
    flops = iterations * _matmul_flops(rows, width) / seconds["matmul"]
    bandwidth = 2 * _sweep_bytes(4 * rows * 4 * width) / seconds["memory"]
    small = seconds["kernel"] / _SMALL_ITERATIONS
    launching = max(small - _matmul_flops(32, 32) / flops, small / 4)
    together, alone = (seconds["matmul" + end] + seconds["memory" + end] for end in ("", " alone"))
    return {
        "bytes_per_tile": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "float16_flops": flops,  # XLA widens them
        "float32_flops": flops,
        "vector_flops": 4 * iterations * rows * width * _CURVE_OPERATIONS / seconds["vector"],
        "exchange_bandwidth": bandwidth,
        **dict.fromkeys(("link_bandwidth", "host_bandwidth"), bandwidth / 2),
        "kernel_seconds": launching / _KERNELS,
        **dict.fromkeys(("call_seconds", "link_seconds"), seconds["call"] / _CALLS),
        "cores": float(len(busy)),
        "thread_gain": max(1.0, together / alone),
    }


def _on_an_accelerator(devices: Sequence[Device]) -> dict[str, Any]:
    """Measures an accelerator. The measured rates replace the peaks, with an efficiency of 1."""
    first, rows, width, iterations = devices[:1], 4096, 2048, 4
    shapes = (rows, width), (width, 4 * width), (4 * width, width)
    seconds = _timed(
        {
            "float16_flops": _Probe(_matmuls, iterations, first, "bfloat16", *shapes),
            "float32_flops": _Probe(_matmuls, iterations, first, "float32", *shapes),
            "memory": _Probe(_sweeps, 4 * iterations, first, "float32", *[(rows, 4 * width)] * 3),
            "call": _calls(devices[0]),
        }
    )
    flops = iterations * _matmul_flops(rows, width)
    limit = memory_limit(devices[0])
    return {
        **({"bytes_per_tile": limit, "memory_fraction": 1.0} if limit else {}),
        **{name: flops / seconds[name] for name in ("float16_flops", "float32_flops")},
        "exchange_bandwidth": 4 * iterations * _sweep_bytes(rows * 4 * width) / seconds["memory"],
        **dict.fromkeys(("matmul_efficiency", "memory_efficiency"), 1.0),
        "call_seconds": seconds["call"] / _CALLS,
    }


class _Probe:
    """Runs `iterations` of `body` in one program, on each of `devices` at once."""

    def __init__(
        self,
        body: Any,
        iterations: int,
        devices: Sequence[Device],
        dtype: str,
        *shapes: tuple[int, ...],
    ) -> None:
        random = np.random.default_rng(0)
        arrays = [(random.random(s, np.float32) - 0.5).astype(jnp.dtype(dtype)) for s in shapes]
        self._operands = [jax.device_put(arrays, device) for device in devices]
        self._run = jax.jit(
            lambda *state: jax.lax.fori_loop(0, iterations, lambda _, old: body(*old), state)
        )

    def __call__(self) -> Any:
        return [self._run(*operands) for operands in self._operands]

    def alone(self) -> Any:
        return self._run(*self._operands[0])


_MATMULS, _KERNELS, _CURVE_OPERATIONS = 6, 9, 44


def _matmuls(x: Any, up: Any, down: Any) -> Any:
    """Runs two layers and their gradients, which covers each way to read a matrix."""
    y, back = jax.vjp(lambda x, up, down: x @ up @ down, x, up, down)
    return tuple(jnp.clip(each, -0.5, 0.5) for each in back(y))


def _matmul_flops(rows: int, width: int) -> int:
    return _MATMULS * 2 * rows * width * 4 * width


def _sweeps(a: Any, b: Any, c: Any) -> Any:
    """Runs a sum along rows and two elementwise loops, as a norm does."""
    a = b - a.mean(-1, keepdims=True)
    return a, c - b, c


def _sweep_bytes(elements: int) -> int:
    return 4 * elements * 6


def _curves(x: Any) -> Any:
    """Applies four transcendental functions and four simple ones."""
    return (jnp.tanh(jnp.exp(jnp.tanh(jnp.exp(x * 0.5) - 1) * 0.5) + x),)


def _calls(device: Device) -> Callable[[], Any]:
    """Returns a function that calls a trivial program, on as many arrays as a small task has."""
    arrays = [jax.device_put(np.ones(4, np.float32), device) for _ in range(_BUFFERS)]
    step = jax.jit(lambda arrays: [array + 1 for array in arrays])
    return lambda: [step(arrays) for _ in range(_CALLS)]


def _timed(runs: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Returns each run's lower-quartile time, since other load on the machine only adds time.

    The runs alternate, so that such load affects them alike.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + _ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return {name: float(np.quantile(own[1:], 0.25)) for name, own in times.items()}
