"""What the examples share: reading a text, cutting it into batches, and the loop."""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from itertools import chain, count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import jipu

Batch = tuple[np.ndarray, Array]

UTF_8 = "utf-8-sig"  # with or without a byte-order mark


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--encoding", default=UTF_8, help="the file's; default: UTF-8")


def read_text(path: Path | None, encoding: str = UTF_8) -> str:
    """The file's text or, without one, the language reference that ships with Python."""
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    flag = os.environ.get("ENCODING_FLAG", "--encoding ")  # `make demo` spells it differently
    fix = f"Save it as UTF-8, or name its encoding, such as {flag}utf-16 or {flag}cp1252."
    try:
        text = path.read_text(encoding)
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
    except UnicodeError as error:
        raise SystemExit(f"Cannot decode {path}: {error}. {fix}") from None
    except LookupError:
        raise SystemExit(f"Python knows no text encoding {encoding!r}. Try utf-8.") from None
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL characters, so it is binary or wrongly decoded. {fix}")
    if not text:
        raise SystemExit(f"{path} is empty. Name a file with some text in it.")
    return text


def split(tokens: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Nine tenths to train on, and the last tenth to hold out."""
    needed = 10 * (context + 1)
    if len(tokens) < needed:
        raise SystemExit(
            f"The text is too short: it has {len(tokens):,} tokens, and {needed:,} are needed "
            f"for its last tenth to fill a context of {context}. Name a longer file."
        )
    held_out = len(tokens) // 10
    return tokens[:-held_out], tokens[-held_out:]


def random_batches(tokens: np.ndarray, size: int, context: int, seed: int = 0) -> Iterator[Batch]:
    """Endless `[size, context + 1]` windows from random places, each batch with a dropout key."""
    random, key = np.random.default_rng(seed), jax.random.key(seed)
    for index in count():
        starts = random.integers(len(tokens) - context, size=(size, 1))
        windows = tokens[starts + np.arange(context + 1)].astype(np.int32)
        yield windows, jax.random.fold_in(key, index)


def held_out_windows(tokens: np.ndarray, size: int, context: int, limit: int) -> np.ndarray:
    """The text as micro-batches of `size` consecutive windows; at most `limit`, evenly spaced."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
    size = min(size, len(windows))
    available = len(windows) // size
    chosen = np.linspace(0, available - 1, min(available, limit), dtype=int)
    return windows[: available * size].reshape(available, size, -1)[chosen].astype(np.int32)


def schedule(peak: float, steps: int) -> optax.Schedule:
    """A learning rate that rises for a tenth of the steps, then falls towards zero."""
    warmup = steps // 10
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    return optax.join_schedules([rise, optax.linear_schedule(peak, 0, steps - warmup)], [warmup])


def train(
    step: Callable[[Any, Batch], tuple[Any, Array]],
    state: Any,
    batches: Iterator[Batch],
    steps: int,
) -> tuple[Any, float]:
    """Run `step` on `steps` batches. Returns the last state and the tokens per second."""
    first = next(batches)
    infeed, outfeed = jipu.Infeed(chain([first], batches)), jipu.Outfeed()
    start = time.perf_counter()
    state = jipu.repeat(steps, step, state, infeed, outfeed, progress="Training loss")
    jax.block_until_ready(state)
    seconds = time.perf_counter() - start
    losses = outfeed.dequeue()
    print(f"Training loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
    return state, steps * first[0][:, 1:].size / seconds


def positive(text: str) -> int:
    """An argparse type for counts."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
