"""How long a report takes for a large model, from shapes alone: tracing, planning and memory.

Each case runs in a fresh process, whose peak resident memory includes Python and JAX.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax

import jipu
from benchmarks.published import BERT_OPTIONS, LanguageModel

BERT_LARGE = LanguageModel(
    layers=24,
    width=1024,
    heads=16,
    cuts=(3, 10, 17),
    vocabulary=30522,
    tokens=128,
    predicted=20,
    head_ipu=0,
    micro_batches=64,
    micro_batch_size=8,
)
GPT_175B = LanguageModel(
    layers=96,
    width=12288,
    heads=96,
    cuts=tuple(96 * stage // 64 for stage in range(1, 64)),
    vocabulary=50257,
    tokens=2048,
    micro_batches=256,
    micro_batch_size=1,
)
CASES = {"bert-large": BERT_LARGE, "gpt-175b": GPT_175B}


def measure(model: LanguageModel) -> str:
    shapes = model.shapes()
    step = jipu.jit(model.train_step, BERT_OPTIONS, donate_argnums=(0, 1))
    wall, cpu = time.perf_counter(), time.process_time()
    report = step.report(*shapes)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    unit = 1 if sys.platform == "darwin" else 1024
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes[0]))
    return (
        f"{parameters / 1e9:.2f} billion parameters, {report.ipus} IPUs, "
        f"{model.micro_batches} micro-batches, {'fits' if report.fits else 'does not fit'}: "
        f"{wall:.1f} s ({cpu:.1f} s of CPU), {resident / 1e9:.2f} GB"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    for case in parser.parse_args(argv).cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{case}: {pool.submit(measure, CASES[case]).result()}", flush=True)


if __name__ == "__main__":
    main()
