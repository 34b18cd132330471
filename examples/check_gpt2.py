"""Check the pipelined GPT-2 against Hugging Face's implementation and against `jax.jit`.

Not part of the tests: it downloads a model, takes minutes, and needs torch and transformers besides
the `gpt2` extra.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from transformers import GPT2LMHeadModel

import jipu
from examples import checks, gpt, gpt2_checkpoint, pretrained, training
from examples.finetune_gpt2 import DEFAULT_MODEL, HELD_OUT_LIMIT, MICRO_BATCHES, make_optimizer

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


def outcomes(folder: Path) -> Iterator[tuple[bool, str]]:
    config, params = gpt2_checkpoint.load(folder)
    tokens = pretrained.tokenize(pretrained.load_tokenizer(folder), training.read_text(None))
    seen, held_out = training.split(tokens, CONTEXT)
    windows = training.held_out_windows(held_out, 1, CONTEXT, HELD_OUT_LIMIT)

    error = logit_error(folder, config, params, windows[:4, 0, :-1])
    yield error < TOLERANCE, f"logits differ from transformers' by at most {error:.1e}"

    expected = fine_tune(jax.jit, config, params, seen)[1]
    tuned, loss = fine_tune(jipu.jit, config, params, seen)
    yield (
        abs(loss - expected) < TOLERANCE,
        f"loss at step {STEPS} is {loss:.6f} pipelined and {expected:.6f} under jax.jit",
    )

    evaluate = jipu.jit(partial(gpt.evaluate, config))
    before, after = (math.exp(evaluate(weights, windows)) for weights in (params, tuned))
    yield after < before, f"held-out perplexity goes from {before:.1f} to {after:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained.add_model_argument(parser, DEFAULT_MODEL)
    checks.report(outcomes(pretrained.locate(parser.parse_args().model)))


if __name__ == "__main__":
    jipu.configure(devices=4)
    main()
