"""Let SmolLM2 answer questions through a pipeline. Each question is a micro-batch.

With --save it also writes a folder that `examples.serve_llama` serves without this code.
Needs about 1.5 GiB of memory, and the `llama` extra: pip install -e '.[llama]'.
"""

import argparse
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jipu
from examples import chat, llama, llama_checkpoint, pretrained, training

Cache = tuple[Array, Array]  # keys and values: [layers, rows, slots, heads, width]
SAVED_ROWS = 1, 4


def generate(
    model: llama.Llama, prompts: Array, key: Array | None = None, *, count: int, end: int
) -> Array:
    """Returns up to `count` tokens for each row of `prompts`, the last of which is `end`.

    They are sampled with `key`, or without one are the likeliest.
    Stage 0 turns the last stage's output into the next token, so the tied embedding is held once.
    """
    config, (rows, width) = model.config, prompts.shape
    with jipu.stage(0):
        is_real = jnp.pad(prompts != chat.PAD, ((0, 0), (0, count)), constant_values=True)
        h = model.embedding(jnp.maximum(prompts, 0))
    h, cache = run_layers(model, h, empty_cache(config, rows, width + count), is_real, 0)

    def next_token(state: Any) -> Any:
        done, h, cache, tokens, has_ended = state
        with jipu.stage(0):
            logits = model.embedding.attend(model.norm(h[:, 0]))
            if key is not None:
                logits += jax.random.gumbel(jax.random.fold_in(key, done), logits.shape)
            token = logits.argmax(-1)
            tokens = tokens.at[:, done].set(jnp.where(has_ended, chat.PAD, token))
            h, has_ended = model.embedding(token[:, None]), has_ended | (token == end)
        return done + 1, *run_layers(model, h, cache, is_real, width + done), tokens, has_ended

    first = 0, h[:, -1:], cache, jnp.full((rows, count), chat.PAD), jnp.zeros(rows, bool)
    return lax.while_loop(lambda s: (s[0] < count) & ~s[4].all(), next_token, first)[3]


def empty_cache(config: llama.Config, rows: int, slots: int) -> Cache:
    empty = jnp.zeros((config.layers, rows, slots, config.key_value_heads, config.head_width))
    return empty, empty


def run_layers(
    model: llama.Llama, h: Array, cache: Cache, is_real: Array, start: Any
) -> tuple[Array, Cache]:
    """Takes `h` as the tokens from slot `start` on, and writes their keys and values there."""

    def one(h: Array, own: tuple[llama.Layer, Cache]) -> tuple[Array, Cache]:
        layer, cache = own
        mixed, cache = attend(layer.attention, layer.attention_norm(h), cache, is_real, start)
        h += mixed
        return h + layer.mlp(layer.mlp_norm(h)), cache

    with jipu.stages(range(1, model.config.stages)):
        return lax.scan(one, h, (model.layers, cache))


def attend(
    attention: llama.Attention, h: Array, cache: Cache, is_real: Array, start: Any
) -> tuple[Array, Cache]:
    config, slots = attention.config, start + jnp.arange(h.shape[1])
    positions = slots - (~is_real).sum(1, keepdims=True)
    by_head = *h.shape[:2], -1, config.head_width
    q = llama.rotate(attention.query(h).reshape(by_head), positions, config.rope_base)
    k = llama.rotate(attention.key(h).reshape(by_head), positions, config.rope_base)
    keys = lax.dynamic_update_slice_in_dim(cache[0], k, start, 1)
    values = lax.dynamic_update_slice_in_dim(
        cache[1], attention.value(h).reshape(by_head), start, 1
    )
    sees = is_real[:, None, None] & (jnp.arange(is_real.shape[1]) <= slots[:, None])
    mixed = jax.nn.dot_product_attention(q, keys, values, mask=sees)
    return attention.out(lax.collapse(mixed, 2)), (keys, values)


def answer(model: llama.Llama, prompts: Array, *, count: int, end: int) -> Array:
    """`generate`, with each row as a micro-batch that stops on its own."""
    each = partial(generate, count=count, end=end)
    return jipu.pipeline(each, micro_batches=len(prompts))(model, prompts)


def check_stages(stages: int, config: llama.Config) -> None:
    if not 2 <= stages <= config.layers + 1:
        raise SystemExit(f"--stages is {stages}. Give a number from 2 to {config.layers + 1}.")


def load_model(folder: Path, stages: int, count: int) -> tuple[llama.Llama, int]:
    """Returns the model, and the token that ends an answer."""
    check_stages(stages, config := llama_checkpoint.read_config(folder))
    if count > (room := config.context - chat.WIDTHS[-1]):
        raise SystemExit(f"--tokens is {count}, but the model has room for {room} after a prompt.")
    if not isinstance(end := pretrained.Settings(folder)["eos_token_id"], int):
        raise SystemExit(f"{folder} has eos_token_id={end!r}; only one number works here.")
    return llama_checkpoint.load(folder, replace(config, stages=stages)), end


def load(folder: Path, stages: int, count: int) -> tuple[llama.Llama, Any]:
    """Returns the model, and `answer` under `jipu.jit`."""
    model, end = load_model(folder, stages, count)
    return model, jipu.jit(partial(answer, count=count, end=end))


def save(target: Path, folder: Path, model: llama.Llama, step: Any) -> None:
    """One file holds the weights once, and a program for each shape of batch."""
    shapes = [(rows, width) for rows in SAVED_ROWS for width in chat.WIDTHS]
    programs = [step.compile(model, jax.ShapeDtypeStruct(shape, jnp.int32)) for shape in shapes]
    target.mkdir(parents=True, exist_ok=True)
    jipu.save(target / "model.jipu", programs, frozen=(model,))
    shutil.copyfile(folder / "tokenizer.json", target / "tokenizer.json")


def run(args: argparse.Namespace) -> list[str]:
    folder = pretrained.locate(args.model)
    tokenizer = pretrained.load_tokenizer(folder)
    prompts = chat.encode(tokenizer, args.questions)
    model, step = load(folder, args.stages, args.tokens)
    compiled = step.compile(model, prompts)
    print(compiled.report, flush=True)
    if len(prompts) == 1:
        print(
            "One question is not pipelined: each token needs the one before, so only one stage "
            "works at a time. Ask several, and the stages work on different ones."
        )
    model = jax.device_put(model, compiled.input_shardings[0])

    start = time.perf_counter()
    tokens = np.asarray(compiled(model, prompts))
    seconds, count = time.perf_counter() - start, (tokens != chat.PAD).sum()
    answers = [chat.decode(tokenizer, row) for row in tokens]
    for question, text in zip(args.questions, answers, strict=True):
        print(f"\n> {question}\n{text}")
    print(f"\n{count} tokens in {seconds:.1f} s, with reading the prompts.")
    if args.save:
        save(args.save, folder, model, step)
        print(f"Serve it with: python -m examples.serve_llama {args.save}")
    return answers


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=chat.QUESTIONS)
    pretrained.add_model_argument(parser, llama_checkpoint.DEFAULT_MODEL)
    for name, default, meaning in (
        ("--stages", 4, "one for the vocabulary, and the rest for the layers"),
        ("--tokens", 64, "the most in an answer"),
    ):
        described = f"{meaning}; default: {default}"
        parser.add_argument(name, type=training.positive, default=default, help=described)
    parser.add_argument("--save", type=Path, help="a folder for the program and its tokenizer")
    return parser.parse_args(argv)


if __name__ == "__main__":
    arguments = parse_arguments()
    jipu.configure(devices=arguments.stages)
    run(arguments)
