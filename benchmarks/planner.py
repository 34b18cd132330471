"""The planner's cuts against cuts by hand.

modelled: the report's step time and fullest tile on MK2, against equal layer counts on each IPU.
planning: the seconds that it takes to trace and plan 48 layers for 8 IPUs.
scaling: the same for ten times the stages and layers.
measured: step time on 2 CPU devices, against each cut by hand near the best. A round times every
cut in turn, and ratios are medians of the ratios within rounds, which cancels slow drift.
"""

import argparse
import time
from typing import Any

import jax
import numpy as np

import jipu
from benchmarks.planner_models import Model, language_model, mlp, resnet
from benchmarks.workers import machine
from examples.gpt import Config

SECONDS_PER_TURN = 0.2


def modelled() -> None:
    gpt2 = Config(vocabulary=50257, context=128, width=768, heads=12, layers=12)
    # With default options, no cuts leave room for GPT-2's embedding in float32.
    lean = {"offload_optimizer_state": True, "available_memory_proportion": 0.15}
    cases = [
        (language_model("GPT-2 small", gpt2, rows=1, micro_batches=32), lean),
        (resnet("ResNet-50", (3, 4, 6, 3), 64, images=(4, 224), micro_batches=32), {}),
        (mlp("lopsided MLP", (4096,) * 5 + (512,) * 8 + (10,), rows=256, micro_batches=32), {}),
    ]
    row = "{:14}{:>6}{:>12}{:>14}{:>10}{:>12}{:>14}  {}".format
    print(row("", "IPUs", "equal ms", "planner ms", "ratio", "equal tile", "planner tile", "chose"))
    ipus = 4
    for model, options in cases:
        common = {"target": jipu.targets.MK2, **options}
        equal, planned = reports = [
            model.step(**common, **settings).report(*model.shapes())
            for settings in ({"cuts": model.equal_cuts(ipus)}, {"auto_partition": ipus})
        ]
        ms = [1e3 * report.seconds for report in reports]
        tiles = [max(m.max_tile / m.bytes_per_tile for m in report.memory) for report in reports]
        figures = *(f"{x:.1f}" for x in ms), f"{ms[1] / ms[0]:.2f}", *(f"{x:.0%}" for x in tiles)
        print(row(model.name, equal.ipus, *figures, where(planned)), flush=True)


def planning() -> None:
    config = Config(vocabulary=8192, context=128, width=512, heads=8, layers=48)
    model = language_model("48 layers", config, rows=1, micro_batches=32)
    shapes = model.shapes()
    for label, settings in (
        ("equal cuts by hand", {"cuts": model.equal_cuts(8)}),
        ("auto_partition=8", {"auto_partition": 8}),
    ):
        jax.clear_caches()
        start, used = time.perf_counter(), time.process_time()
        report = model.step(target=jipu.targets.MK2, **settings).report(*shapes)
        wall, used = time.perf_counter() - start, time.process_time() - used
        print(f"{label:20}{wall:6.1f} s, {used:.1f} s of CPU; fits: {report.fits}  {where(report)}")


def scaling() -> None:
    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for weight in weights:
            x += jax.numpy.tanh(x @ weight)
        return x.sum()

    weight, x = (jax.ShapeDtypeStruct((rows, 1024), "float32") for rows in (1024, 32 * 2048))
    for stages in 2, 8, 80:  # the first warms up
        used = time.process_time()
        options = jipu.Options(auto_partition=stages, target=jipu.targets.H100)
        jipu.jit(jipu.grad(loss, micro_batches=32), options).report([weight] * 8 * stages, x)
        print(f"{stages} stages of 8 layers: {time.process_time() - used:.1f} s of CPU")


def measured(rounds: int, every_cut: bool) -> None:
    config = Config(vocabulary=3072, context=64, width=128, heads=4, layers=4)
    cases = [  # with the cuts that are timed unless all are asked for
        (language_model("GPT", config, rows=2, micro_batches=8), (2, 3, 4)),
        (resnet("ResNet", (2, 2), 16, images=(2, 32), micro_batches=8), (1, 2, 3)),
        (mlp("lopsided MLP", (768,) * 5 + (192,) * 6 + (10,), 128, 8), (1, 2, 3, 5)),
    ]
    for model, cuts in cases:
        steps = {"planner": model.step(auto_partition=2)}
        for cut in range(1, len(model.layers) + 1) if every_cut else cuts:
            steps[f"{cut} layer(s) first"] = model.step(cuts=(cut,))
        seconds = take_turns(model, steps, rounds)
        ratios = {name: np.median(times / seconds["planner"]) for name, times in seconds.items()}
        print(
            f"{model.name}: the planner cuts at {where(steps['planner'].report(*model.shapes()))}"
        )
        for name, times in seconds.items():
            print(f"  {name:18}{1e3 * np.median(times):8.1f} ms{ratios[name]:8.2f}")
        best = min(ratio for name, ratio in ratios.items() if name != "planner")
        print(f"  planner / best by hand: {1 / best:.2f}", flush=True)


def take_turns(model: Model, steps: dict[str, Any], rounds: int) -> dict[str, np.ndarray]:
    """Seconds per step in each round."""
    params, state, *batch = model.arrays()
    states, batch = dict.fromkeys(steps, (params, state)), jax.device_put(batch)
    losses = {}

    def run(name: str, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            *states[name], losses[name] = steps[name](*states[name], *batch)
        jax.block_until_ready(states[name])
        return (time.perf_counter() - start) / count

    for name in steps:
        run(name, 1)
    np.testing.assert_allclose(jax.device_get([*losses.values()]), losses["planner"], rtol=1e-4)
    count = max(2, round(SECONDS_PER_TURN / run("planner", 1)))
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for index in range(rounds):
        for name in reversed(steps) if index % 2 else steps:
            seconds[name].append(run(name, count))
    return {name: np.array(times) for name, times in seconds.items()}


def where(report: jipu.Report) -> str:
    if report.chosen is None:
        return ""
    cuts = (cut.scope + (" (inside)" if cut.splits_layer else "") for cut in report.chosen.cuts)
    return ", ".join([*cuts, *(f"stage {s} recomputes" for s in report.chosen.recomputed)])


def main(argv: list[str] | None = None) -> None:
    parts = ("modelled", "planning", "scaling", "measured")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--every-cut", action="store_true", help="time every cut between layers")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    jipu.configure(devices=2)
    print(machine())
    runs = modelled, planning, scaling, lambda: measured(args.rounds, args.every_cut)
    for part, run in zip(parts, runs, strict=True):
        if part in args.parts:
            print(f"\n{part}", flush=True)
            run()


if __name__ == "__main__":
    main()
