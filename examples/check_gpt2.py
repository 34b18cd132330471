"""Check the pipelined GPT-2 against Hugging Face's implementation and against `jax.jit`.

Not part of the tests: it downloads a model, takes minutes, and needs torch and transformers besides
the `gpt2` extra.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from transformers import GPT2LMHeadModel

import jipu
from examples import gpt, gpt2_checkpoint, training
from examples.finetune_gpt2 import (
    DEFAULT_MODEL,
    HELD_OUT_LIMIT,
    MICRO_BATCHES,
    make_optimizer,
    tokenize,
)

CONTEXT = 64
STEPS = 10
TOLERANCE = 1e-3


def logit_error(folder: Path, config: gpt.Config, params: gpt.Params, tokens: np.ndarray) -> float:
    def forward(params: gpt.Params, tokens: Array) -> Array:
        return gpt.logits(config, params, gpt.features(config, params, tokens))

    ours = jipu.jit(jipu.pipeline(forward, micro_batches=len(tokens)))(params, tokens)
    with torch.no_grad():
        model = GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
        theirs = model(torch.tensor(tokens, dtype=torch.long)).logits.numpy()
    return float(np.abs(np.asarray(ours) - theirs).max())


def fine_tune(
    jit: Callable[..., Any], config: gpt.Config, params: gpt.Params, tokens: np.ndarray
) -> tuple[gpt.Params, float]:
    """The weights after `STEPS` steps, and the last step's loss."""
    optimizer = make_optimizer(STEPS)
    step = jit(partial(gpt.train_step, config, optimizer, MICRO_BATCHES), donate_argnums=(0,))
    batches = training.random_batches(tokens, MICRO_BATCHES, CONTEXT)
    params = jax.tree.map(jax.numpy.array, params)  # a copy to donate
    state = params, optimizer.init(params)
    for _ in range(STEPS):
        state, loss = step(state, next(batches))
    return state[0], float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    folder = gpt2_checkpoint.locate(parser.parse_args().model)
    config, params = gpt2_checkpoint.load(folder)
    tokenizer = gpt2_checkpoint.load_tokenizer(folder)
    seen, held_out = training.split(tokenize(tokenizer, training.read_text(None)), CONTEXT)
    windows = training.held_out_windows(held_out, 1, CONTEXT, HELD_OUT_LIMIT)
    passed = []

    def check(condition: bool, message: str) -> None:
        passed.append(condition)
        print(f"{'ok' if condition else 'FAILED':7}{message}", flush=True)

    error = logit_error(folder, config, params, windows[:4, 0, :-1])
    check(error < TOLERANCE, f"logits differ from transformers' by at most {error:.1e}")

    expected = fine_tune(jax.jit, config, params, seen)[1]
    tuned, loss = fine_tune(jipu.jit, config, params, seen)
    check(
        abs(loss - expected) < TOLERANCE,
        f"loss at step {STEPS} is {loss:.6f} pipelined and {expected:.6f} under jax.jit",
    )

    evaluate = jipu.jit(partial(gpt.evaluate, config))
    before, after = (math.exp(evaluate(weights, windows)) for weights in (params, tuned))
    check(after < before, f"held-out perplexity goes from {before:.1f} to {after:.1f}")
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    jipu.configure(devices=4)
    main()
