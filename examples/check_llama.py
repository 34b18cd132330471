"""Check the Llama against Hugging Face's implementation.

Not part of the tests: it downloads a model, and needs torch and transformers besides the `llama`
extra.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import torch
from transformers import LlamaForCausalLM

import jipu
from examples import checks, llama, llama_checkpoint, pretrained, training

CONTEXT = 64
MICRO_BATCHES = 4  # of one window each
TOLERANCE = 1e-3


def logit_error(folder: Path, model: llama.Llama, tokens: np.ndarray) -> float:
    ours = jipu.jit(jipu.pipeline(llama.Llama.__call__, micro_batches=len(tokens)))(model, tokens)
    with torch.no_grad():
        reference = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        theirs = reference(torch.tensor(tokens, dtype=torch.long)).logits.numpy()
    return float(np.abs(np.asarray(ours) - theirs).max())


def outcomes(folder: Path) -> Iterator[tuple[bool, str]]:
    model = llama_checkpoint.load(folder, llama_checkpoint.read_config(folder))
    tokens = pretrained.tokenize(pretrained.load_tokenizer(folder), training.read_text(None))
    _, held_out = training.split(tokens, CONTEXT)
    windows = training.held_out_windows(held_out, 1, CONTEXT, MICRO_BATCHES)

    error = logit_error(folder, model, windows[:, 0, :-1])
    yield error < TOLERANCE, f"logits differ from transformers' by at most {error:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained.add_model_argument(parser, llama_checkpoint.DEFAULT_MODEL)
    checks.report(outcomes(pretrained.locate(parser.parse_args().model)))


if __name__ == "__main__":
    jipu.configure(devices=4)
    jax.config.update("jax_default_matmul_precision", "float32")  # a GPU would round the operands
    main()
