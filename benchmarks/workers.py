"""Contenders in processes of their own, so that none shares a cache, a heap or a device count."""

import importlib
import multiprocessing
import os
import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from benchmarks.contenders import Contender, Job

MODULES = {
    "jipu": "jipu_pipeline",
    "jit": "jax_scan",
    "spmd": "spmd_gpipe",
    "torch": "torch_1f1b",
    "spectrax": "spectrax_mpmd",
    "matmuls": "matmuls",
}

Samples = dict[str, dict[str, np.ndarray]]  # result name -> leaf path -> some of its elements


class Worker:
    """One contender's processes, which sleep between the calls of these methods."""

    def __init__(self, name: str, job: Job, stack: ExitStack) -> None:
        ranks = len(job.model.stages) if name == "torch" else 1
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        job = replace(job, rendezvous=os.path.join(folder, "rendezvous"))
        spawn = multiprocessing.get_context("spawn")
        self._pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(ranks)]
        self._builds = [
            pool.submit(_build, name, replace(job, rank=rank))
            for rank, pool in enumerate(self._pools)
        ]

    def wait_until_built(self) -> None:
        self._bytes_after_imports = sum(build.result() for build in self._builds)

    def time(self, steps: int = 1) -> float:
        """Seconds per step, over this many steps in a row."""
        return max(self._everywhere(_time, steps))

    def samples(self) -> Samples:
        merged: Samples = {}
        for part in self._everywhere(_samples):
            for name, leaves in part.items():
                merged.setdefault(name, {}).update(leaves)
        return merged

    def peak_bytes(self) -> int:
        """Peak resident memory beyond the imports, compilation included, over all processes."""
        return sum(self._everywhere(_peak_bytes)) - self._bytes_after_imports

    def _everywhere(self, function: Callable[..., Any], *args: object) -> list[Any]:
        futures = [pool.submit(function, *args) for pool in self._pools]
        return [future.result() for future in futures]


@contextmanager
def started(names: list[str], job: Job) -> Iterator[dict[str, Worker]]:
    """These contenders, built and not yet called."""
    with ExitStack() as stack:
        workers = {name: Worker(name, job, stack) for name in names}
        for worker in workers.values():
            worker.wait_until_built()
        yield workers


def in_fresh_process(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def machine() -> str:
    return (
        f"{os.cpu_count()} cores, {platform.machine()}, "
        f"Python {platform.python_version()}, JAX {jax.__version__}"
    )


# The rest runs in the worker processes.

_contender: Contender


def _build(name: str, job: Job) -> int:
    global _contender
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    module = importlib.import_module(f"benchmarks.contenders.{MODULES[name]}")
    bytes_after_imports = _peak_bytes()
    _contender = module.build(job)
    return bytes_after_imports


def _time(steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        _contender.step()
    return (time.perf_counter() - start) / steps


def _samples() -> Samples:
    return {
        name: {
            jax.tree_util.keystr(path): np.asarray(leaf).ravel()[::31].copy()
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for name, tree in _contender.results().items()
    }


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
