"""Check the pipelined Llama against Hugging Face's implementation and against `nnx.jit`.

Not part of the tests: it downloads a model, takes minutes, and needs torch and transformers besides
the `llama` extra.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from transformers import LlamaForCausalLM

import jipu
from examples import checks, llama, llama_checkpoint, pretrained, training
from examples.finetune_llama import load_model, make_optimizer

STAGES = 4
STEPS = 4
CONTEXT = 64
MICRO_BATCHES = 4  # of one window each
TOLERANCE = 1e-3


def logit_error(folder: Path, model: llama.Llama, tokens: np.ndarray) -> float:
    ours = jipu.jit(jipu.pipeline(llama.Llama.__call__, micro_batches=len(tokens)))(model, tokens)
    with torch.no_grad():
        reference = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        theirs = reference(torch.tensor(tokens, dtype=torch.long)).logits.numpy()
    return float(np.abs(np.asarray(ours) - theirs).max())


def fine_tune(
    jit: Callable[..., Any], model: llama.Llama, tokens: np.ndarray
) -> tuple[llama.Llama, np.ndarray]:
    """The model after `STEPS` steps, and each step's loss."""
    model = jax.tree.map(jax.numpy.array, model)  # a copy to update
    optimizer = nnx.Optimizer(model, make_optimizer(STEPS), wrt=nnx.Param)
    step = jit(llama.train_step, donate_argnums=(0, 1))
    batches = training.random_batches(tokens, MICRO_BATCHES, CONTEXT)
    losses = [float(step(model, optimizer, next(batches)[0])) for _ in range(STEPS)]
    return model, np.array(losses)


def outcomes(folder: Path) -> Iterator[tuple[bool, str]]:
    model = load_model(folder, STAGES, CONTEXT)
    tokens = pretrained.tokenize(pretrained.load_tokenizer(folder), training.read_text(None))
    seen, held_out = training.split(tokens, CONTEXT)
    windows = training.held_out_windows(held_out, 1, CONTEXT, MICRO_BATCHES)[:, 0]

    error = logit_error(folder, model, windows[:, :-1])
    yield error < TOLERANCE, f"logits differ from transformers' by at most {error:.1e}"

    expected = fine_tune(nnx.jit, model, seen)[1]
    tuned, losses = fine_tune(jipu.nnx.jit, model, seen)
    error = np.abs(losses - expected).max()
    yield error < TOLERANCE, f"{STEPS} steps' losses differ from nnx.jit's by at most {error:.1e}"

    evaluate = jipu.jit(llama.evaluate)
    before, after = (math.exp(evaluate(each, windows)) for each in (model, tuned))
    yield after < before, f"held-out perplexity goes from {before:.1f} to {after:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained.add_model_argument(parser, llama_checkpoint.DEFAULT_MODEL)
    checks.report(outcomes(pretrained.locate(parser.parse_args().model)))


if __name__ == "__main__":
    jipu.configure(devices=STAGES)
    jax.config.update("jax_default_matmul_precision", "float32")  # a GPU would round the operands
    main()
