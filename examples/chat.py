"""Questions as SmolLM2's prompts, and its tokens as answers. It needs none of the model's code."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from examples import pretrained

PAD = -1  # before a short prompt, and after the end of an answer
WIDTHS = 64, 256  # prompts are padded to one of these, so that few shapes are compiled
TEMPLATE = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
QUESTIONS = (
    "What is the capital of France?",
    "Who wrote Hamlet? Answer in one sentence.",
    "My sister has three cats and my brother has two dogs. Which of them owns the cats?",
    "Say hello.",
)


def encode(tokenizer: Any, questions: Sequence[str]) -> np.ndarray:
    """A row for each question, padded on the left."""
    rows = [pretrained.tokenize(tokenizer, TEMPLATE.format(question)) for question in questions]
    if (longest := max(map(len, rows))) > WIDTHS[-1]:
        raise SystemExit(f"A prompt has {longest} tokens. Shorten it to {WIDTHS[-1]} or fewer.")
    width = min(width for width in WIDTHS if width >= longest)
    return np.stack([np.pad(row, (width - len(row), 0), constant_values=PAD) for row in rows])


def decode(tokenizer: Any, row: np.ndarray) -> str:
    return tokenizer.decode(row[row != PAD].tolist(), skip_special_tokens=True)
