"""Real peak memory of a training step, and whether many steps leak.

Every case runs in a fresh process, on 2 CPU devices. A thread samples the resident set while the
steps run; the figure is the peak above a baseline that holds the compiled programs, the weights,
the optimizer state and the host's batch. glibc is told to return every freed buffer at once, so
elsewhere the figures are upper bounds.
"""

import argparse
import ctypes
import gc
import os
import platform
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import psutil
from jax import Array

import jipu
from benchmarks.transformer import OPTIMIZER, Params, Transformer
from benchmarks.workers import in_fresh_process, machine

MB = 1e6
MALLOC = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "16384"}
SECONDS_BETWEEN_SAMPLES = 0.0005
FEW, MANY = 8, 80  # micro-batches


@dataclass(frozen=True)
class Model(Transformer):
    checkpoints: bool = False  # a recomputation checkpoint after each layer

    def layer(self, params: Params, h: Array) -> Array:
        h = super().layer(params, h)
        return jipu.recomputation_checkpoint(h) if self.checkpoints else h


MODEL = Model(layers=8, cuts=(4,), width=64, tokens=128, micro_batch_size=4, micro_batches=FEW)
SMALL = Model(layers=2, cuts=(1,), width=32, tokens=16, micro_batches=4)


def peak(model: Model, **options: Any) -> float:
    """Megabytes above the baseline, at the worst moment of two steps."""
    step = _prepare(model, options)
    baseline = settled_bytes()
    return (highest_bytes(lambda: (step(), step())) - baseline) / MB


def highest_bytes(work: Callable[[], object]) -> int:
    """The largest resident set while `work` runs."""
    highest = psutil.Process().memory_info().rss
    done, process = threading.Event(), psutil.Process()

    def sample() -> None:
        nonlocal highest
        while not done.wait(SECONDS_BETWEEN_SAMPLES):
            highest = max(highest, process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return highest


def leak(model: Model, steps: int) -> tuple[float, int]:
    """The megabytes and the live arrays that `steps` steps add, after 100 to warm up."""
    step = _prepare(model, {})
    readings = []
    for count in (100, steps):
        for _ in range(count):
            step()
        readings.append((settled_bytes(), len(jax.live_arrays())))
    (before, arrays_before), (after, arrays_after) = readings
    return (after - before) / MB, arrays_after - arrays_before


def _prepare(model: Model, options: dict[str, Any]) -> Callable[[], None]:
    jax.config.update("jax_platforms", "cpu")
    jipu.configure(devices=len(model.stages))
    params, batch = model.init(), model.batch()
    carry = params, OPTIMIZER.init(params)
    jitted = jipu.jit(model.train_step, jipu.Options(**options), donate_argnums=(0, 1))
    compiled = jitted.compile(*carry, *batch)
    carry = jax.block_until_ready(jax.device_put(carry, compiled.input_shardings[:2]))

    def step() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(*carry, *batch))[:2]

    return step


def settled_bytes() -> int:
    """Without the trim, buffers would fill the holes that compiling left, and not be seen."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def show_micro_batches() -> None:
    larger = replace(MODEL, micro_batches=MANY)
    batch = sum(part.nbytes for part in larger.batch()) / MB
    row = "{:34}{:>9}{:>9}{:>9}{:>16}".format
    print(row(f"\nMicro-batches (batch: {batch:.1f} MB)", FEW, MANY, "added", "added / batch"))
    for schedule in ("1f1b", "gpipe"):
        few, many = (in_fresh_process(peak, m, schedule=schedule) for m in (MODEL, larger))
        figures = (f"{figure:.1f}" for figure in (few, many, many - few))
        print(row(f"  {schedule}", *figures, f"{(many - few) / batch:.2f}"), flush=True)


def show_recomputation() -> None:
    print(f"\nRecomputation (1f1b, {FEW} micro-batches)")
    for label, model, recompute in (
        ("none", MODEL, "none"),
        ("elementwise", MODEL, "elementwise"),
        ("stage", MODEL, "stage"),
        ("stage, a checkpoint per layer", replace(MODEL, checkpoints=True), "stage"),
    ):
        print(f"  {label:32}{in_fresh_process(peak, model, recompute=recompute):9.1f}", flush=True)


def show_leak(steps: int = 1000) -> None:
    megabytes, arrays = in_fresh_process(leak, SMALL, steps)
    print(f"\n{steps} steps of a small model add {megabytes:.2f} MB and {arrays} live arrays")


PARTS = {"micro-batches": show_micro_batches, "recompute": show_recomputation, "leak": show_leak}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args(argv)
    os.environ.update(MALLOC)  # read by each new process as it starts
    print(f"{machine()}; peak resident MB above the baseline\n{MODEL}")
    for part in args.parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
