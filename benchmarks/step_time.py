"""Step time of jipu and its peers, taken in turn in one run.

Every contender has its own process and the whole machine while the others sleep. A round times
each for a moment; ratios are medians of the ratios within rounds, which cancels slow drift. All
start from the same weights, and the run fails if their results differ after two steps.
"""

import argparse
import importlib
import math
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.contenders import Job
from benchmarks.transformer import NARROW, UNEVEN, WIDE, Scanned
from benchmarks.workers import MODULES, Samples, in_fresh_process, machine, started

CASES = {  # the model, and whether it trains
    "192": (replace(WIDE, width=192), True),
    "288": (replace(WIDE, width=288), True),
    "384": (replace(WIDE, width=384), True),
    "40": (replace(NARROW, width=40), True),
    "uneven": (UNEVEN, True),
    "inference": (WIDE, False),
}
CASES |= {f"{w}-scanned": (Scanned(**vars(CASES[w][0])), True) for w in ("192", "288", "384", "40")}
SCANNERS = ("jipu", "jit")  # the contenders that take stacked layers
LABELS = {
    "jipu": "jipu",
    "jit": "jax.jit with a scan",
    "spmd": "shard_map GPipe",
    "torch": "PyTorch pipeline",
    "spectrax": "SpectraX",
    "matmuls": "weight matmuls alone",
}
OPTIONAL = ("torch", "spectrax")  # contenders named after a package that may be missing
SECONDS_PER_TURN = 0.25
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Measurement:
    seconds: np.ndarray  # per step, in each round
    first_call: float
    peak_bytes: int
    samples: Samples


def measure(job: Job, names: list[str], rounds: int) -> dict[str, Measurement]:
    with started(names, job) as workers:
        first_calls = {name: worker.time() for name, worker in workers.items()}
        steps = {name: math.ceil(SECONDS_PER_TURN / w.time()) for name, w in workers.items()}
        samples = {name: worker.samples() for name, worker in workers.items()}
        seconds: dict[str, list[float]] = {name: [] for name in names}
        for index in range(rounds):
            for name in reversed(names) if index % 2 else names:
                seconds[name].append(workers[name].time(steps[name]))
        return {
            name: Measurement(
                np.array(seconds[name]), first_calls[name], worker.peak_bytes(), samples[name]
            )
            for name, worker in workers.items()
        }


def difference(samples: Samples, reference: Samples) -> float:
    """The largest relative error, in the 2-norm, of any result."""
    errors = []
    for name, leaves in reference.items():
        expected = np.concatenate(list(leaves.values()))
        actual = np.concatenate([samples[name][path] for path in leaves])
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return float(np.max(errors))


def differences(measurements: dict[str, Measurement]) -> dict[str, float]:
    """How far each contender's results are from `jax.jit`'s, or from the first one's without it."""
    samples = {name: m.samples for name, m in measurements.items() if m.samples}
    if not samples:
        return {}
    reference = samples.pop("jit" if "jit" in samples else next(iter(samples)))
    return {name: difference(other, reference) for name, other in samples.items()}


def describe(case: str, job: Job) -> str:
    model = job.model
    return (
        f"{case}: {'training' if job.training else 'forward only'}, "
        f"{'+'.join(str(len(stage)) for stage in model.stages)} layers, width {model.width}, "
        + (f"vocabulary {model.vocabulary}, " if model.vocabulary else "")
        + f"{model.micro_batches} micro-batches of {model.micro_batch_size} x {model.tokens} tokens"
    )


def table(measurements: dict[str, Measurement], errors: dict[str, float]) -> str:
    base = "jipu" if "jipu" in measurements else next(iter(measurements))
    rows = [("", "median ms", "min-max ms", f"/ {base}", "first call s", "peak MB", "difference")]
    for name, m in measurements.items():
        ms = 1e3 * m.seconds
        rows.append(
            (
                LABELS[name],
                f"{np.median(ms):.1f}",
                f"{ms.min():.1f}-{ms.max():.1f}",
                f"{np.median(m.seconds / measurements[base].seconds):.2f}",
                f"{m.first_call:.1f}",
                f"{m.peak_bytes / 1e6:.0f}",
                f"{errors[name]:.0e}" if name in errors else "-",
            )
        )
    return "\n".join("{:22}{:>10}{:>15}{:>10}{:>14}{:>9}{:>12}".format(*row) for row in rows)


def import_problem(package: str) -> str | None:
    try:
        importlib.import_module(package)
    except ImportError as error:
        return str(error).partition(" (")[0]
    return None


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=MODULES, default=list(MODULES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--devices", type=int, default=2, help="for jipu and the matmuls")
    args = parser.parse_args(argv)
    if min(args.rounds, args.devices) < 1:
        parser.error("--rounds and --devices must be at least 1")

    names = list(dict.fromkeys(args.contenders))
    for name in OPTIONAL:
        if name in names and (problem := in_fresh_process(import_problem, name)):
            print(f"Skipping {name}: {problem}. It needs the `bench` extra, and SpectraX JAX 0.10.")
            names.remove(name)
    if not names:
        return

    print(f"{machine()}; {args.rounds} rounds; jipu on {args.devices} CPU devices")
    wrong = []
    for case in args.cases:
        job = Job(*CASES[case], devices=args.devices)
        able = [name for name in names if name in SCANNERS or not isinstance(job.model, Scanned)]
        if not able:
            continue
        print(f"\n{describe(case, job)}", flush=True)
        measurements = measure(job, able, args.rounds)
        errors = differences(measurements)
        print(table(measurements, errors), flush=True)
        wrong += [f"{name} in {case}" for name, error in errors.items() if not error < TOLERANCE]
    if wrong:
        raise SystemExit(f"Results differ by more than {TOLERANCE:.0e}: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
