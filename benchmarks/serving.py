"""What the Runtime and the feeds cost or gain, against the same work without them.

Each round times every variant in turn, and the figures are medians over rounds of the ratio or the
difference within a round, which cancels slow drift. It takes under a minute on a quiet machine.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jipu
from benchmarks.workers import machine

# Narrow and deep, so that a stage keeps one core busy: XLA would spread wide layers over them all.
WIDTH, LAYERS, BATCH = 32, 400, 32
WIDE, WIDE_LAYERS = 1024, 4  # where reading the weights takes most of a single row's time
REQUESTS, CALLS, STEPS = 50, 200, 30
THREADS, ROWS_A_THREAD, BATCH_TIMEOUT = 16, 20, 0.002


def model(params: list[jax.Array], x: jax.Array) -> jax.Array:
    for number, weights in enumerate(params):
        with jipu.stage(number):
            x, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)
    return x


def train_step(params: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    def loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
        return jnp.mean(model(params, x) ** 2)

    value, gradients = jipu.value_and_grad(loss, micro_batches=4)(params, x)
    return jax.tree.map(lambda p, g: p - 1e-3 * g, params, gradients), value


def arguments(layers: int, batch: int = BATCH) -> tuple[list[np.ndarray], np.ndarray]:
    random = np.random.default_rng(0)
    weights = random.normal(0, 1.5 * WIDTH**-0.5, (2, layers, WIDTH, WIDTH)).astype(np.float32)
    return list(weights), random.normal(size=(batch, WIDTH)).astype(np.float32)


def in_turn(variants: list[Callable[[], object]], rounds: int) -> np.ndarray:
    """Seconds, as `[variant, round]`, after one round of warming up."""
    seconds = np.zeros((len(variants), rounds + 1))
    for number in range(rounds + 1):
        for position, variant in list(enumerate(variants))[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            variant()
            seconds[position, number] = time.perf_counter() - start
    return seconds[:, 1:]


def spread(values: np.ndarray, form: str) -> str:
    return f"{np.median(values):{form}} (rounds: {values.min():{form}} to {values.max():{form}})"


def saved_model(folder: Path, layers: int) -> tuple[Path, np.ndarray]:
    params, x = arguments(layers)
    jipu.jit(model).compile(params, x).save(path := folder / f"{layers}.jipu", frozen=(params,))
    return path, x


def overlap(folder: Path, rounds: int) -> str:
    path, x = saved_model(folder, LAYERS)
    with jipu.Runtime(path) as runtime:

        def one_at_a_time() -> list[jax.Array]:
            return [runtime(x) for _ in range(REQUESTS)]

        def together() -> list[jax.Array]:
            return [future.result() for future in [runtime.submit(x) for _ in range(REQUESTS)]]

        np.testing.assert_array_equal(together(), one_at_a_time())
        alone, overlapped = in_turn([one_at_a_time, together], rounds) * 1e3 / REQUESTS
    return (
        f"A request to two stages: {np.median(alone):.2f} ms one at a time, "
        f"{np.median(overlapped):.2f} ms overlapped\n"
        f"  speed-up {spread(alone / overlapped, '.2f')}"
    )


def wide_model(params: list[list[jax.Array]], x: jax.Array) -> jax.Array:
    for number, layers in enumerate(params):
        with jipu.stage(number):
            for weights in layers:
                x = jnp.tanh(x @ weights)
    return x


def batching(folder: Path, rounds: int, is_wide: bool) -> str:
    params: Any
    params, rows = arguments(LAYERS, THREADS * ROWS_A_THREAD)
    if is_wide:
        normal = np.random.default_rng(0).standard_normal
        params = list(map(list, normal((2, WIDE_LAYERS, WIDE, WIDE), np.float32) * WIDE**-0.5))
        rows = normal((len(rows), WIDE), np.float32)
    step = jipu.jit(wide_model if is_wide else model)
    sizes = [step.compile(params, rows[:size]) for size in (1, 4, 8, 16)]
    jipu.save(path := folder / "sizes.jipu", sizes, frozen=(params,))
    sizes[0].save(single := folder / "single.jipu", frozen=(params,))
    with (
        jipu.Runtime(single) as plain,
        jipu.Runtime(path, batch_timeout=BATCH_TIMEOUT) as joining,
        ThreadPoolExecutor(THREADS) as pool,
    ):

        def send(runtime: jipu.Runtime) -> np.ndarray:
            def client(own: np.ndarray) -> list[np.ndarray]:
                return [np.asarray(runtime(row[None])) for row in own]

            return np.array(list(pool.map(client, np.split(rows, THREADS))))

        error = np.abs(send(plain) - send(joining)).max()
        alone, joined = len(rows) / in_turn([lambda: send(plain), lambda: send(joining)], rounds)
    return (
        f"Single rows of width {rows.shape[1]} from {THREADS} threads: {np.median(alone):.0f} a "
        f"second each in its own call, {np.median(joined):.0f} in batches\n"
        f"  speed-up {spread(joined / alone, '.2f')}; answers differ by at most {error:.1e}"
    )


def overhead(folder: Path, rounds: int) -> str:
    path, x = saved_model(folder, layers=1)
    loaded = jipu.load(path)
    with jipu.Runtime(path) as runtime:
        variants = [
            lambda: [loaded(x).block_until_ready() for _ in range(CALLS)],
            lambda: [runtime(x) for _ in range(CALLS)],
            lambda: [runtime.submit(x).result() for _ in range(CALLS)],
        ]
        own, served, queued = in_turn(variants, rounds) * 1e3 / CALLS
    return (
        f"A call to a tiny model: {np.median(own):.3f} ms loaded, "
        f"{np.median(served):.3f} ms through a Runtime\n"
        f"  added ms {spread(served - own, '.3f')}\n"
        f"  added ms through the queue, as with submit or carry {spread(queued - own, '.3f')}"
    )


def slow_loader(rounds: int) -> str:
    params, x = arguments(LAYERS // 2, 4 * BATCH)
    step = jipu.jit(train_step).compile(params, x)
    params = jax.device_put(params, step.input_shardings[0])

    def batches(wait: float) -> Iterator[np.ndarray]:
        for batch in itertools.repeat(x):
            if wait:
                time.sleep(wait)
            yield batch

    def train(wait: float) -> None:
        infeed = jipu.Infeed(batches(wait))
        jax.block_until_ready(jipu.repeat(STEPS, step, params, infeed, jipu.Outfeed()))

    wait = np.median(in_turn([lambda: train(0)], 3)) / STEPS / 2
    ready, slow = in_turn([lambda: train(0), lambda: train(wait)], rounds) * 1e3 / STEPS
    return (
        f"A step of repeat: {np.median(ready):.1f} ms with batches ready, {np.median(slow):.1f} ms "
        f"with a loader that waits {1e3 * wait:.1f} ms for each\n"
        f"  slowdown {spread(slow / ready - 1, '+.1%')}"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"{machine()}; {args.rounds} rounds; {jax.device_count()} devices", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        print(overlap(Path(folder), args.rounds), flush=True)
        for is_wide in False, True:
            print(batching(Path(folder), args.rounds, is_wide), flush=True)
        print(overhead(Path(folder), args.rounds), flush=True)
    print(slow_loader(args.rounds))


if __name__ == "__main__":
    jipu.configure(devices=2)
    main()
