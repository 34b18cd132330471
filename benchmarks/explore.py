"""`explore`: how long it takes for Llama 3, and whether its first choice is fastest here."""

import argparse
import functools
import time
from dataclasses import replace
from itertools import pairwise

import jax
import numpy as np

import jipu
from benchmarks.llama3 import LLAMA_8B, LLAMA_70B, LLAMA_405B
from benchmarks.time_model import Training
from benchmarks.transformer import Transformer
from benchmarks.workers import machine
from jipu.report.layouts import Unranked, settings
from jipu.schedule.actions import Chain
from jipu.schedule.presets import one_f_one_b
from jipu.schedule.simulate import Costs, simulate
from jipu.schedule.v_shapes import V_PRESETS, v_shape

LLAMAS = {
    "8b": (LLAMA_8B, 8),
    "70b": (LLAMA_70B, 64),
    "8b-unrolled": (replace(LLAMA_8B, is_scanned=False), 8),
    "70b-unrolled": (replace(LLAMA_70B, is_scanned=False), 64),
}
# For a search of the mesh: the devices, and the numbers of micro-batches to try.
ON_MESHES = {
    "70b-mesh": (LLAMA_70B, 64, (16, 32, 64)),
    "405b-mesh": (LLAMA_405B, 1024, (32, 64, 128)),
}
SMALL = Transformer(layers=4, width=128, tokens=64, cuts=(), vocabulary=512)


def show_llama(name: str) -> None:
    (model, devices), start = LLAMAS[name], time.perf_counter()
    step = jipu.jit(model.step, jipu.Options(target=jipu.targets.H100), donate_argnums=(0, 1))
    found = step.explore(*model.arguments(), ipus=devices)
    print(f"{name}: {time.perf_counter() - start:.1f} s\n{found}", flush=True)


def show_meshes(name: str, compiles: bool) -> None:
    (model, devices, counts), start = ON_MESHES[name], time.perf_counter()
    jit = functools.partial(
        jipu.jit,
        model.step,
        donate_argnums=(0, 1),
        static_argnames="micro_batches",
        in_shardings=model.specs(),
    )
    search = {"mesh_axes": ("data", "model"), "vary": {"micro_batches": counts}}
    step = jit(jipu.Options(target=jipu.targets.H100))
    found = step.explore(*model.arguments(), ipus=devices, **search)
    print(f"{name}: {time.perf_counter() - start:.1f} s\n{found}", flush=True)
    if compiles:
        best, start = found[0], time.perf_counter()
        compiled = jit(best.options).cross_compile(*model.arguments(), **best.arguments)
        modelled, peak = (max(each.total for each in x.memory) / 2**30 for x in (best, compiled))
        print(
            f"The first choice {'fits' if compiled.fits else 'does not fit'}: {peak:.1f} GiB "
            f"compiled, {modelled:.1f} modelled. That took {time.perf_counter() - start:.0f} s."
        )


def show_auto() -> None:
    """A whole report for 40 uneven stages and 80 micro-batches."""

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for number, weight in enumerate(weights):
            with jipu.stage(number):
                x = jax.numpy.tanh(x @ weight)
        return x.sum()

    widths = 64 * np.random.default_rng(0).integers(12, 20, size=41)
    x, *weights = (jax.ShapeDtypeStruct(s, "float32") for s in pairwise([80 * 256, *widths]))
    for schedule in "1f1b", "auto":
        start, gradients = time.perf_counter(), jipu.value_and_grad(loss, micro_batches=80)
        jipu.jit(gradients, jipu.Options(schedule=schedule)).report(weights, x)
        print(f"{schedule}, 40 stages and 80 micro-batches: {time.perf_counter() - start:.1f} s")


def show_schedules() -> None:
    """On 8 IPUs. A V has two stages on each, of half the size."""
    for name, preset in {"1f1b": one_f_one_b, **V_PRESETS}.items():
        ipus = v_shape(8) if name in V_PRESETS else tuple(range(8))
        schedule = preset(Chain(ipus, 32, training=True))
        bubble = simulate(schedule, Costs.uniform(len(ipus), F=1, B=1, W=1)).bubble
        held = max(map(schedule.most_held, range(8))) * 8 / len(ipus)
        print(f"{name}: idle {bubble:.1%}, at most {held:g} micro-batches' activations")


def show_measured(rounds: int, most: int) -> None:
    """Runs the first few layouts and the best of each other kind, in turn."""
    step = jipu.jit(jipu.remove_stages(SMALL.train_step), donate_argnums=(0, 1))
    found = step.explore(*Training.arguments(SMALL), ipus=2)
    kinds = {(r.replicas, r.schedule.name): r for r in reversed(found)}
    reports = [r for i, r in enumerate(found) if i < most or any(r is k for k in kinds.values())]
    runs = [Training(SMALL, report.options) for report in reports]
    seconds = np.median([[run.seconds() for run in runs] for _ in range(rounds)], axis=0)
    for report, measured in zip(reports, seconds, strict=True):
        layout = " ".join(settings(Unranked.of(report), report).values())
        print(
            f"{layout:44} modelled {1e3 * report.seconds:5.1f} ms, "
            f"measured {1e3 * measured:5.1f} ms"
        )
    print(f"The first choice takes {seconds[0] / seconds.min():.2f} times as long as the fastest.")


PARTS = (*LLAMAS, *ON_MESHES, "schedules", "auto", "measured")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--layouts", type=int, default=10, help="run this many of the best")
    parser.add_argument("--cross-compile", action="store_true", help="a mesh's first choice")
    args = parser.parse_args(argv)
    jipu.configure(devices=2)
    print(machine())
    for part in args.parts:
        if part in LLAMAS:
            show_llama(part)
        elif part in ON_MESHES:
            show_meshes(part, args.cross_compile)
        elif part == "schedules":
            show_schedules()
        elif part == "auto":
            show_auto()
        else:
            show_measured(args.rounds, args.layouts)


if __name__ == "__main__":
    main()
