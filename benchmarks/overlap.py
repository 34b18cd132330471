"""Whether stages overlap as their schedule says: a deep pipeline whose passes only sleep.

Each pass sleeps in a callback, which blocks the thread that started it, as a `cond` does on a GPU.
So a few cores can show many stages. A step's time is compared with its schedule's closed form.
"""

import argparse
import multiprocessing
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jipu
from benchmarks.workers import machine

SCHEDULES = ("sequential", "gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v")
SCHEDULES += ("dualpipe_v",)


def closed_form(schedule: str, devices: int, count: int) -> float:
    """Returns a step's time, where F, B and W each take a device 1 for all of its stages."""
    if schedule == "sequential":
        return 3 * devices * count
    bubbles = {"interleaved": 1.5, "zero_bubble": 1, "zero_bubble_v": 0.5, "dualpipe_v": 0.5}
    return 3 * count + bubbles.get(schedule, 3) * (devices - 1)


def sleeping_layer(seconds: list[float]) -> Any:
    """Returns `x * w`, whose forward pass and two gradients each sleep for `seconds[0]`."""

    def sleep(x: jax.Array) -> jax.Array:
        return jax.pure_callback(
            lambda x: time.sleep(seconds[0]) or x, jax.ShapeDtypeStruct(x.shape, x.dtype), x
        )

    @jax.custom_vjp
    def layer(w: jax.Array, x: jax.Array) -> jax.Array:
        return sleep(x @ w)

    def backward(inputs: Any, gradient: jax.Array) -> Any:
        w, x = inputs
        return sleep(x.T @ gradient), sleep(gradient @ w.T)

    layer.defvjp(lambda w, x: (sleep(x @ w), (w, x)), backward)
    return layer


def time_step(schedule: str, args: argparse.Namespace) -> float:
    ipus = list(range(jax.device_count()))
    if schedule == "interleaved" or schedule.endswith("_v"):
        ipus += ipus if schedule == "interleaved" else ipus[::-1]
    layer = sleeping_layer(seconds := [0.0])  # the first step only compiles

    def loss(params: Any, x: jax.Array) -> jax.Array:
        weights, bias = params
        for number, ipu in enumerate(ipus):
            with jipu.stage(number, ipu=ipu):
                x = layer(weights[number], x if number else x + bias)
                if number == len(ipus) - 1:
                    return x.mean()

    name = "1f1b" if schedule == "interleaved" else schedule
    options = jipu.Options(schedule=name, recompute="none")
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=args.micro_batches), options)
    params = [np.eye(4, dtype="float32")] * len(ipus), np.zeros(4, "float32")
    x, times = np.ones((args.micro_batches, 4), "float32"), []
    for _ in range(1 + args.steps):
        jipu.device_get(())  # all processes start together
        start = time.perf_counter()
        jax.block_until_ready(step(params, x))
        times.append(time.perf_counter() - start)
        seconds[0] = args.seconds * jax.device_count() / len(ipus)
    return statistics.median(times[1:])


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def work(args: argparse.Namespace, devices: int, processes: int, index: int, at: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)  # there is nothing to optimize
    jipu.configure(devices=devices // processes)
    if processes > 1:
        if args.direct:
            jax.config.update("jax_cross_host_transfer_socket_address", free_address())
            jax.config.update("jax_cross_host_transport_addresses", "127.0.0.1:0")
        jax.distributed.initialize(
            at, processes, index, cluster_detection_method="deactivate", coordinator_bind_address=at
        )
    title = f"jipu, {processes} process(es)"
    for schedule in args.schedules:
        seconds = time_step(schedule, args)
        if index == 0:  # it has the first stage, which is the last to finish
            show(title, devices, schedule, seconds, args)
    jax.distributed.shutdown()


def show(title: str, devices: int, schedule: str, seconds: float, args: argparse.Namespace) -> None:
    ideal = args.seconds * closed_form(schedule, devices, args.micro_batches)
    ratio = f"{seconds / ideal:.2f} times the closed form's {ideal:.3f} s"
    print(f"{title}, {devices} devices, {schedule}: {seconds:.3f} s, {ratio}", flush=True)


def measure(args: argparse.Namespace, devices: int, processes: int) -> None:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        at = free_address()
        for run in [pool.submit(work, args, devices, processes, i, at) for i in range(processes)]:
            run.result()


def measure_torch(args: argparse.Namespace) -> None:
    script = Path(__file__).parent / "contenders" / "torch_sleeping.py"
    numbers = args.processes, args.micro_batches, args.seconds, args.steps
    command = [args.torch, script, *map(str, numbers), *args.schedules]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    for schedule, seconds in map(str.split, lines.splitlines()):
        show("PyTorch", args.processes, schedule, float(seconds), args)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES)
    parser.add_argument("--stages", type=int, default=8, help="in one process; 0 skips that")
    parser.add_argument("--processes", type=int, default=4, help="a device each; 0 skips that")
    parser.add_argument("--micro-batches", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=0.03, help="of a device's forward pass")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--direct", action="store_true", help="send with jax.device_put")
    parser.add_argument("--torch", nargs="?", const=sys.executable, help="a Python with PyTorch")
    args = parser.parse_args(argv)
    print(machine(), flush=True)
    if args.stages:
        measure(args, args.stages, 1)
    if args.processes:
        measure(args, args.processes, args.processes)
    if args.torch:
        measure_torch(args)


if __name__ == "__main__":
    main()
