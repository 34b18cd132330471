"""A scan over stacked layers against the same model unrolled: step time, first call, and planning.

Steps are timed in turn in one process, and first calls each in a fresh one.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

import jipu
from benchmarks.transformer import NARROW, OPTIMIZER, WIDE, Scanned, Transformer
from benchmarks.workers import in_fresh_process, machine
from examples import llama

LLAMA_3_8B = llama.Config(128_256, 8192, 32, 4096, 14_336, 32, 8, 128)


class Training:
    def __init__(self, model: Transformer) -> None:
        self.step = jipu.jit(model.train_step, donate_argnums=(0, 1))
        params = jax.device_put(model.init())
        self.state, self.batch = (params, OPTIMIZER.init(params)), jax.device_put(model.batch())

    def seconds(self, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            self.state = jax.block_until_ready(self.step(*self.state, *self.batch))[:2]
        return (time.perf_counter() - start) / steps


def show_steps(rounds: int) -> None:
    for model, steps in (replace(WIDE, width=192), 1), (replace(NARROW, width=40), 20):
        runs = Training(model), Training(Scanned(**vars(model)))
        times = np.array([[run.seconds(steps) for run in runs] for _ in range(1 + rounds)])[1:]
        unrolled, scanned = 1e3 * np.median(times, axis=0)
        speed = np.median(times[:, 0] / times[:, 1])
        print(
            f"width {model.width}: unrolled {unrolled:.0f} ms, scanned {scanned:.0f} ms, "
            f"{speed:.2f} times as fast"
        )


def first_call(layers: int) -> float:
    jipu.configure(devices=2)
    return Training(Scanned(**vars(replace(NARROW, layers=layers, cuts=(layers // 2,))))).seconds(1)


def show_first_calls(rounds: int) -> None:
    times = [[in_fresh_process(first_call, n) for n in (8, 80)] for _ in range(rounds)]
    few, many = np.median(times, axis=0)
    print(f"first call: {few:.1f} s for 8 layers, {many:.1f} s for 80, {many / few:.2f} times")


def llama_step(is_unrolled: bool, params: Any, state: Any, windows: Array) -> Any:
    def loss(params: Any, windows: Array) -> Array:
        embedding, layers, norm = params
        h, positions = embedding(windows[:, :-1]), np.arange(windows.shape[1] - 1)[None]
        if is_unrolled:
            for layer in layers:
                h = layer(h, positions)
        else:
            h, _ = jax.lax.scan(lambda h, layer: (layer(h, positions), None), h, layers)
        logits = embedding.attend(norm(h))
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    value, gradients = jipu.value_and_grad(loss, micro_batches=len(windows))(params, windows)
    updates, state = OPTIMIZER.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, value


def show_planning() -> None:
    model = jax.eval_shape(lambda: llama.Llama(LLAMA_3_8B, nnx.Rngs(0)))
    layer = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape[1:], w.dtype), model.layers)
    for name, layers in ("scanned", model.layers), ("unrolled", [layer] * LLAMA_3_8B.layers):
        params = model.embedding, layers, model.norm
        args = (
            params,
            jax.eval_shape(OPTIMIZER.init, params),
            jax.ShapeDtypeStruct((16, 2049), "int32"),
        )
        function = partial(llama_step, name == "unrolled")
        start = time.perf_counter()
        report = jipu.jit(function, jipu.Options(auto_partition=8), donate_argnums=(0, 1)).report(
            *args
        )
        peaks = " ".join(f"{memory.total / 2**30:.1f}" for memory in report.memory)
        print(
            f"Llama-3-8B, {name}: planned in {time.perf_counter() - start:.1f} s; "
            f"modelled GiB: {peaks}"
        )
        print(*(scan.mark for scan in report.chosen.scans))


PARTS = ("steps", "first", "planning")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    jipu.configure(devices=2)
    print(machine())
    if "steps" in args.parts:
        show_steps(args.rounds)
    if "first" in args.parts:
        show_first_calls(args.rounds)
    if "planning" in args.parts:
        show_planning()


if __name__ == "__main__":
    main()
