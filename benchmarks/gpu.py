"""A GPT's training step on a GPU: jipu with 4 stages, against `jax.jit` with a scan.

The contenders run one after another, each in a fresh process without a compilation cache, and the
run fails if their first losses differ. jipu's stages share the GPUs that are visible, and `jax.jit`
uses the first: set CUDA_VISIBLE_DEVICES=0 to give both the same. `--sizes tiny` needs no GPU.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np

import jipu
from benchmarks.gpt import GPT
from benchmarks.workers import in_fresh_process, machine
from jipu.lower import passes
from jipu.lower.devices import DeviceMap

SIZES = {  # layers, width, tokens, micro-batch size, micro-batches, vocabulary
    "small": GPT(8, 256, 128, 8, 16, 2048),
    "gpt2": GPT(12, 768, 1024, 4, 16, 50304, attention="cudnn"),
    "0.9b": GPT(16, 2048, 2048, 2, 8, 32000, attention="cudnn"),
    "tiny": GPT(4, 64, 16, 2, 4, 128),
}
COMPARED_STEPS = 4
STEPS_PER_ROUND = 5
TOLERANCE = 2e-3  # relative; bfloat16 rounds differently wherever XLA fuses differently


def compile_jipu(model: GPT, *args: Any) -> jipu.Executable:
    return jipu.jit(model.pipelined_step, donate_argnums=(0, 1)).compile(*args)


def compile_jit(model: GPT, *args: Any) -> jax.stages.Compiled:
    return jax.jit(model.scanned_step, donate_argnums=(0, 1)).lower(*args).compile()


def compile_apart(model: GPT, *args: Any) -> jipu.Executable:
    """jipu, making the calls that it would make if each IPU had a device."""
    join = passes.fuse_tasks

    def join_apart(plan: Any, _: Any, *rest: Any) -> Any:
        return join(plan, DeviceMap.ample(plan), *rest)

    with mock.patch.object(passes, "fuse_tasks", join_apart):
        return compile_jipu(model, *args)


CONTENDERS: dict[str, Callable[..., Any]] = {
    "jit": compile_jit,
    "jipu": compile_jipu,
    "apart": compile_apart,
}


def count_calls(step: jipu.Executable | jax.stages.Compiled) -> int:
    """How many XLA programs one step launches."""
    if isinstance(step, jax.stages.Compiled):
        return 1
    return step._executor.lowered.count_programs()


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]  # per step, in each round
    first_call: float  # tracing, compiling and one step
    calls: int
    peak_bytes: int | None  # on the fullest device; a CPU device does not count them
    losses: np.ndarray


def measure(contender: str, model: GPT, rounds: int) -> Measurement:
    """Call it in a fresh process: a device's peak cannot be reset."""
    jax.config.update("jax_enable_compilation_cache", False)
    state, windows = model.init(), model.batch()
    jax.block_until_ready((state, windows))

    def run(steps: int) -> list[jax.Array]:
        """As a training loop does, this waits only at its end."""
        nonlocal state
        losses = []
        for _ in range(steps):
            *state, loss = step(*state, windows)
            losses.append(loss)
        return jax.block_until_ready((losses, state))[0]

    start = time.perf_counter()
    step = CONTENDERS[contender](model, *state, windows)
    losses = run(1)
    first_call = time.perf_counter() - start
    losses += run(COMPARED_STEPS - 1)
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        run(STEPS_PER_ROUND)
        seconds.append((time.perf_counter() - start) / STEPS_PER_ROUND)
    peaks = [stats["peak_bytes_in_use"] for d in jax.devices() if (stats := d.memory_stats())]
    peak = max(peaks, default=None)
    return Measurement(seconds, first_call, count_calls(step), peak, np.array(losses))


def devices() -> tuple[str, str]:
    """The platform, and its devices in words."""
    return jax.default_backend(), f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def describe(size: str, model: GPT) -> str:
    return (
        f"{size}: {model.layers} layers, width {model.width}, vocabulary {model.vocabulary}, "
        f"{model.micro_batches} micro-batches of {model.micro_batch_size} x {model.tokens} tokens, "
        f"{model.attention} attention"
    )


def difference(measurement: Measurement, reference: Measurement) -> float:
    """The largest relative error of a loss."""
    return float(np.max(np.abs(measurement.losses / reference.losses - 1)))


def table(measurements: dict[str, Measurement]) -> str:
    name, base = next(iter(measurements.items()))
    times = ("median ms", "min-max ms", f"/ {name}", "first call s")
    rows = [("", *times, "calls", "peak GB", "losses", "difference")]
    for name, m in measurements.items():
        ms = 1e3 * np.array(m.seconds)
        rows.append(
            (
                name,
                f"{np.median(ms):.1f}",
                f"{ms.min():.1f}-{ms.max():.1f}",
                f"{np.median(m.seconds) / np.median(base.seconds):.2f}",
                f"{m.first_call:.1f}",
                str(m.calls),
                "-" if m.peak_bytes is None else f"{m.peak_bytes / 1e9:.2f}",
                f"{m.losses[0]:.3f} to {m.losses[-1]:.3f}",
                "-" if m is base else f"{difference(m, base):.0e}",
            )
        )
    row = "{:8}{:>10}{:>15}{:>8}{:>14}{:>7}{:>9}{:>18}{:>12}".format
    return "\n".join(row(*cells) for cells in rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "gpt2", "0.9b"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5, help=f"of {STEPS_PER_ROUND} steps each")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    # A process that has started JAX keeps most of the GPU's memory, so this one never does.
    platform, in_words = in_fresh_process(devices)
    if platform != "gpu" and any(SIZES[size].attention == "cudnn" for size in args.sizes):
        parser.error(
            "JAX finds no GPU, which the sizes gpt2 and 0.9b need. "
            "Install JAX for it with pip install 'jax[cuda13]', or pass --sizes tiny."
        )

    print(f"{in_words}; {machine()}; {args.rounds} rounds")
    wrong = []
    for size in args.sizes:
        print(f"\n{describe(size, SIZES[size])}", flush=True)
        run = partial(in_fresh_process, measure, model=SIZES[size], rounds=args.rounds)
        measurements = {name: run(name) for name in dict.fromkeys(args.contenders)}
        print(table(measurements), flush=True)
        base = measurements[args.contenders[0]]
        wrong += [
            f"{name} in {size}"
            for name, measurement in measurements.items()
            if not difference(measurement, base) < TOLERANCE
        ]
    if wrong:
        raise SystemExit(f"Losses differ by more than {TOLERANCE:.0e}: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
