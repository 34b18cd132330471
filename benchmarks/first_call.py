"""How the first call of a training step, tracing and compilation included, grows with depth.

Every call is made in a fresh process, without a compilation cache. It includes one step's run.
"""

import argparse
from dataclasses import replace

import numpy as np

from benchmarks.contenders import Job
from benchmarks.transformer import NARROW, WIDE, Scanned, Transformer
from benchmarks.workers import machine, started

CASES = {"wide": WIDE, "narrow": NARROW}
CASES |= {f"{name}-scanned": Scanned(**vars(model)) for name, model in CASES.items()}


def measure(contender: str, model: Transformer, layers: int) -> tuple[float, float]:
    """Seconds for the first and for the second call."""
    job = Job(replace(model, layers=layers, cuts=(layers // 2,)), training=True, devices=2)
    with started([contender], job) as workers:
        return workers[contender].time(), workers[contender].time()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=["jipu", "jit"], default=["jipu"])
    parser.add_argument("--layers", nargs=2, type=int, default=[6, 48], metavar=("FEW", "MANY"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    if args.rounds < 1 or min(args.layers) < 2:
        parser.error("--rounds must be at least 1, and --layers at least 2")

    print(f"{machine()}; 2 stages; seconds, medians of {args.rounds} rounds")
    row = "{:34}{:>11}{:>11}{:>8}".format
    for case in args.cases:
        model = CASES[case]
        for contender in args.contenders:
            heading = row(
                f"{contender}, {case}, width {model.width}",
                *(f"{n} layers" for n in args.layers),
                "ratio",
            )
            print(f"\n{heading}", flush=True)
            rounds = [
                [measure(contender, model, layers) for layers in args.layers]
                for _ in range(args.rounds)
            ]
            first, second = np.median(rounds, axis=0).T
            for label, (few, many) in {
                "first call": first,
                "second call": second,
                "their difference": first - second,
            }.items():
                print(row(f"  {label}", f"{few:.2f}", f"{many:.2f}", f"{many / few:.2f}"))


if __name__ == "__main__":
    main()
