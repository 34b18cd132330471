"""The memory model against XLA's GPU compiler: each stage's peak in `report` and `cross_compile`.

It needs `jipu[cuda]` and no GPU, and also shows how long each step takes to cross-compile.

    JAX_PLATFORMS=cpu python -m benchmarks.gpu_memory [--steps scanned Llama-3-8B]
"""

import argparse
import resource
import time

from benchmarks.gpu_steps import LARGER_STEPS, STEPS

ALL = STEPS | LARGER_STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=ALL, default=list(ALL))
    print(
        "| Step | Devices | Programs | Compiled peak | Error of the model | Seconds | CPU seconds |"
    )
    print("|---" * 7 + "|")
    for name in parser.parse_args().steps:
        step, start, cpu_start = ALL[name](), time.perf_counter(), time.process_time()
        jitted = step.jit()
        modelled, compiled = jitted.report(*step.args), jitted.cross_compile(*step.args)
        pairs = zip(modelled.memory, compiled.memory, strict=True)
        errors = ", ".join(f"{ours.total / xlas.total - 1:+.1%}" for ours, xlas in pairs)
        peak = max(memory.total for memory in compiled.memory) / 2**30
        print(
            f"| {name} | {compiled.ipus} | {len(compiled.programs)} | {peak:.2f} GiB | {errors} "
            f"| {time.perf_counter() - start:.0f} | {time.process_time() - cpu_start:.0f} |",
            flush=True,
        )
    held = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"This process took at most {held:.1f} GiB.")


if __name__ == "__main__":
    main()
