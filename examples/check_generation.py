"""Check the pipeline's greedy tokens against those of Hugging Face's implementation.

Not part of the tests: it downloads a model, and needs torch and transformers besides the `llama`
extra.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import torch
from transformers import AutoTokenizer, LlamaForCausalLM

import jipu
from examples import chat, checks, generate_llama, llama_checkpoint, pretrained

STAGES, TOKENS = 4, 64


def outcomes(folder: Path, name: str) -> Iterator[tuple[bool, str]]:
    model, step = generate_llama.load(folder, STAGES, TOKENS)
    rows = np.asarray(step(model, chat.encode(pretrained.load_tokenizer(folder), chat.QUESTIONS)))
    tokenizer = AutoTokenizer.from_pretrained(name)
    reference = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for question, row in zip(chat.QUESTIONS, rows, strict=True):
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        length = prompt["input_ids"].shape[1]
        theirs = reference.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0, length:]
        ours = row[row != chat.PAD].tolist()
        ending = "the end token" if ours[-1] == reference.config.eos_token_id else "the limit"
        message = f"after a prompt of {length}, transformers' {len(theirs)} tokens, up to {ending}"
        yield ours == theirs.tolist(), message


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained.add_model_argument(parser, llama_checkpoint.DEFAULT_MODEL)
    name = parser.parse_args().model
    checks.report(outcomes(pretrained.locate(name), name))


if __name__ == "__main__":
    jipu.configure(devices=STAGES)
    jax.config.update("jax_default_matmul_precision", "float32")  # a GPU would round the operands
    main()
