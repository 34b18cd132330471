"""How compiling, a saved file and a call grow with the number of micro-batches.

The step returns a stacked result too, and has `patterns=()`. Each count has a fresh process.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jipu
from benchmarks.transformer import NARROW, OPTIMIZER, update
from benchmarks.workers import in_fresh_process, machine


def measure(count: int) -> tuple[float, int, float]:
    """Seconds to compile, the bytes of the file, and seconds for each micro-batch of a call."""
    jipu.configure(devices=2)
    model = replace(NARROW, layers=4, cuts=(2,), micro_batches=count)

    def loss(params: Any, x: jax.Array, y: jax.Array) -> Any:
        outputs = model.forward(params, x)
        return model.criterion(outputs, y), outputs

    def step(params: Any, state: Any, *batch: jax.Array) -> Any:
        result, grads = jipu.value_and_grad(loss, has_aux=True, micro_batches=count)(params, *batch)
        return *update(params, state, grads), result

    args = jax.device_put((params := model.init(), OPTIMIZER.init(params), *model.batch()))
    start = time.perf_counter()
    compiled = jipu.jit(step, jipu.Options(patterns=())).compile(*args)
    compiling, calls = time.perf_counter() - start, []
    args = jax.device_put(args, compiled.input_shardings)
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*args))
        calls.append(time.perf_counter() - start)
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(path := Path(folder, "step.jipu"))
        return compiling, path.stat().st_size, min(calls) / count


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[16, 128, 1024])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    print(machine())
    rounds = [[in_fresh_process(measure, n) for n in args.counts] for _ in range(args.rounds)]
    for count, (compiling, size, each) in zip(args.counts, np.median(rounds, axis=0), strict=True):
        print(
            f"{count:>6} micro-batches: compiled in {compiling:.2f} s, {size / 1e3:.0f} kB saved, "
            f"{1e3 * each:.2f} ms for each in a call"
        )


if __name__ == "__main__":
    main()
