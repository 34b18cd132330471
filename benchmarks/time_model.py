"""The time model against measured steps: published runs on A100s, an H200's, and this machine's.

The H200's figures were measured under `jax.jit`, and the cost of a kernel's launch was fitted to
them. This machine's steps run here, just after the probes of `jipu.targets.local()`.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jipu
from benchmarks import megatron
from benchmarks.gpu import SIZES
from benchmarks.transformer import NARROW, OPTIMIZER, UNEVEN, WIDE, Transformer
from benchmarks.workers import machine

ON_AN_H200 = {"small": (19.0e-3, 0.25e9), "gpt2": (151e-3, 5.0e9), "0.9b": (394e-3, 22.0e9)}
LOCAL_CASES: dict[str, tuple[Transformer, dict[str, Any]]] = {
    "width 256, 2 stages": (replace(WIDE, layers=4, cuts=(2,)), {}),
    "width 256, 1 stage": (replace(WIDE, layers=4, cuts=()), {"recompute": "none"}),
    "width 384, 2 replicas": (replace(WIDE, width=384, layers=2, cuts=()), {"replicas": 2}),
    "width 128, 4 stages": (UNEVEN, {}),
    "width 32, 2 stages": (replace(NARROW, layers=4, cuts=(2,)), {}),
}


def predict_on_an_h200(size: str) -> jipu.Report:
    model = SIZES[size]
    options = jipu.Options(target=jipu.targets.H200, recompute="none", working_copies=False)
    step = jipu.jit(jipu.remove_stages(model.pipelined_step), options, donate_argnums=(0, 1))
    return step.report(*jax.eval_shape(model.init), jax.eval_shape(model.batch))


def show_h200() -> None:
    for size, (seconds, peak) in ON_AN_H200.items():
        report = predict_on_an_h200(size)
        total = report.memory[0].total
        print(
            f"{size}: modelled {1e3 * report.seconds:.1f} ms, {report.seconds / seconds - 1:+.0%}; "
            f"{total / 1e9:.2f} GB, {total / peak - 1:+.0%}; {report.utilization:.0%} of the peak"
        )


def show_published(path: Path) -> None:
    for run in megatron.runs(path).values():
        report = run.report()
        peak = max(memory.total for memory in report.memory) / 2**30
        against = f", {peak / run.peak_gb - 1:+.0%} of {run.peak_gb}" if run.peak_gb else ""
        print(
            f"{run.name:30} {report.ipus:5} GPUs: published {run.seconds:5.2f} s, modelled "
            f"{report.seconds:5.2f} s, {report.seconds / run.seconds - 1:+4.0%}; "
            f"{'fits' if report.fits else 'does not fit'} at {peak:.1f} GiB{against}",
            flush=True,
        )


class Training:
    """A step, with its state where the step leaves it."""

    def __init__(self, model: Transformer, options: jipu.Options) -> None:
        arguments = self.arguments(model)
        self.state, self.batch = arguments[:2], arguments[2:]
        function = (
            jipu.remove_stages(model.train_step) if options.auto_partition else model.train_step
        )
        self.step = jipu.jit(function, options, donate_argnums=(0, 1)).compile(*arguments)
        self.seconds()

    @staticmethod
    def arguments(model: Transformer) -> tuple[Any, ...]:
        params = jax.device_put(model.init())
        return params, OPTIMIZER.init(params), *jax.device_put(model.batch())

    def seconds(self) -> float:
        """For one step, over a fifth of a second or more."""
        start, steps = time.perf_counter(), 0
        while (taken := time.perf_counter() - start) < 0.2:
            self.state = jax.block_until_ready(self.step(*self.state, *self.batch))[:2]
            steps += 1
        return taken / steps


def show_local(rounds: int) -> None:
    cases = LOCAL_CASES.items()
    runs = {name: Training(model, jipu.Options(**settings)) for name, (model, settings) in cases}
    target = jipu.targets.local()
    seconds = np.median([[run.seconds() for run in runs.values()] for _ in range(rounds)], axis=0)
    for (name, (model, settings)), measured in zip(cases, seconds, strict=True):
        options = jipu.Options(target=target, **settings)
        step = jipu.jit(model.train_step, options, donate_argnums=(0, 1))
        modelled = step.report(*Training.arguments(model)).seconds
        print(
            f"{name}: measured {1e3 * measured:.1f} ms, modelled {1e3 * modelled:.1f} ms, "
            f"{modelled / measured - 1:+.0%}"
        )


PARTS = ("published", "h200", "local")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runs", type=Path, default=megatron.PUBLISHED, help="a JSON file")
    args = parser.parse_args(argv)
    jipu.configure(devices=2)
    print(machine())
    if "published" in args.parts:
        show_published(args.runs)
    if "h200" in args.parts:
        show_h200()
    if "local" in args.parts:
        show_local(args.rounds)


if __name__ == "__main__":
    main()
