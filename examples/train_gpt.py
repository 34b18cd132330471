"""Train a byte-level GPT as a two-stage pipeline, on a file or on Python's language reference.

Needs about 0.6 GiB of memory.
"""

import argparse
import time
from functools import partial

import jax
import numpy as np
import optax

import jipu
from examples import gpt, training

CONFIG = gpt.Config(vocabulary=256, context=64, width=96, heads=4, layers=4, cuts=(2,))
MICRO_BATCHES = 4
MICRO_BATCH_SIZE = 4
HELD_OUT_LIMIT = 512  # micro-batches: the whole last tenth of a text of up to 1.3 MB


def run(text: bytes, steps: int, config: gpt.Config = CONFIG, sample_length: int = 300) -> float:
    """Train on the text and print what happens. Returns the held-out loss."""
    seen, held_out = training.split(np.frombuffer(text, np.uint8), config.context)
    batches = training.random_batches(seen, MICRO_BATCHES * MICRO_BATCH_SIZE, config.context)
    windows = training.held_out_windows(held_out, MICRO_BATCH_SIZE, config.context, HELD_OUT_LIMIT)

    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(training.schedule(6e-3, steps), b1=0.8, b2=0.95, weight_decay=0.05),
    )
    params = gpt.init(config, jax.random.key(0))
    state = params, optimizer.init(params)
    print(f"Training {optax.tree.size(params):,} parameters on {len(seen):,} bytes.\n")

    step = jipu.jit(partial(gpt.train_step, config, optimizer, MICRO_BATCHES), donate_argnums=(0,))
    example = next(batches)
    print(step.report(state, example))

    start = time.perf_counter()
    compiled = step.compile(state, example)
    print(f"\nCompiled in {time.perf_counter() - start:.1f} s.", flush=True)
    (params, _), speed = training.train(compiled, state, batches, steps)

    loss = float(jipu.jit(partial(gpt.evaluate, config))(params, windows))
    print(f"Speed: {speed:,.0f} tokens per second")
    print(f"Held-out loss: {loss:.3f} nats per byte, on the last tenth of the text", flush=True)

    prompt = held_out[: config.context // 2].tolist()
    sample = gpt.generate(config, params, prompt, sample_length, jax.random.key(1), temperature=0.7)
    print(f"\nSample, after {len(prompt)} bytes of held-out text:\n")
    print(bytes(prompt + sample).decode(errors="replace"))
    return loss


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    training.add_text_arguments(parser)
    parser.add_argument("--steps", type=training.positive, default=400)
    args = parser.parse_args(argv)
    run(training.read_text(args.file, args.encoding).encode(), args.steps)


if __name__ == "__main__":
    jipu.configure(devices=2)
    main()
