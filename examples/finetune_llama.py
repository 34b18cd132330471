"""Fine-tune a pretrained Llama as a pipeline, with its embedding tied.

A run with --checkpoints resumes from the latest one there, under any --stages and --replicas.
Needs the `llama` extra: pip install -e '.[llama]'.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jipu
from examples import llama, llama_checkpoint, pretrained, training
from examples.resuming import Checkpoints

HELD_OUT_LIMIT = 16  # windows


def make_optimizer(steps: int) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(training.schedule(2e-4, steps)))


def load_model(folder: Path, stages: int, context: int) -> llama.Llama:
    config = llama_checkpoint.read_config(folder)
    if context > config.context:
        raise SystemExit(f"--context is {context}, but the model has {config.context} positions.")
    if stages > config.layers:
        raise SystemExit(f"--stages is {stages}, but the model has only {config.layers} layers.")
    return llama_checkpoint.load(folder, replace(config, stages=stages))


def train(
    step: Callable[..., Any],
    state: llama.State,
    done: int,
    tokens: np.ndarray,
    checkpoints: Checkpoints | None,
    args: argparse.Namespace,
) -> llama.State:
    """Takes the steps after the first `done`, on the batches that an unbroken run would see."""
    while done < args.steps:
        count = min(args.steps - done, args.save_every if checkpoints else args.steps)
        batches = islice(training.random_batches(tokens, args.batch, args.context), done, None)
        state, speed = training.train(step, state, batches, count)
        done += count
        print(f"Step {done} of {args.steps}: {speed:,.0f} tokens per second", flush=True)
        if checkpoints:
            checkpoints.save(done, state)
    return state


def run(args: argparse.Namespace) -> tuple[float, float]:
    """Fine-tune and print what happens. Returns the held-out perplexity before and after."""
    text = training.read_text(args.file, args.encoding)
    checkpoints = Checkpoints(args.checkpoints) if args.checkpoints else None
    done = checkpoints.latest_step() if checkpoints else 0
    if done >= args.steps:
        raise SystemExit(
            f"{args.checkpoints} already holds step {done}. "
            "Give a larger --steps to go on, or another folder to start again."
        )
    folder = pretrained.locate(args.model)
    model = load_model(folder, args.stages, args.context)
    tokens = pretrained.tokenize(pretrained.load_tokenizer(folder), text)
    seen, held_out = training.split(tokens, args.context)
    windows = training.held_out_windows(held_out, 1, args.context, HELD_OUT_LIMIT)[:, 0]
    print(f"Fine-tuning {optax.tree.size(model):,} parameters on {len(seen):,} tokens.\n")

    optimizer = make_optimizer(args.steps)
    shapes = jax.eval_shape(lambda model: (model, optimizer.init(model)), model)
    step = jipu.jit(
        partial(llama.train_step, optimizer, args.batch),
        jipu.Options(replicas=args.replicas),
        donate_argnums=(0,),
    ).compile(shapes, next(training.random_batches(seen, args.batch, args.context)))
    print(step.report, flush=True)

    if checkpoints and done:
        state = checkpoints.restore(done, shapes, step.input_shardings[0])
        print(f"Resumed after step {done}.")
    else:
        state = jax.device_put((model, optimizer.init(model)), step.input_shardings[0])
    del model

    evaluate = jipu.jit(llama.evaluate)
    before = math.exp(evaluate(state[0], windows))
    state = train(step, state, done, seen, checkpoints, args)
    after = math.exp(evaluate(state[0], windows))
    print(f"Held-out perplexity: {before:.1f} before, {after:.1f} after")
    return before, after


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    training.add_text_arguments(parser)
    pretrained.add_model_argument(parser, llama_checkpoint.DEFAULT_MODEL)
    for name, default, meaning in (
        ("--stages", 4, "parts that the layers are cut into"),
        ("--replicas", 1, "copies of the pipeline"),
        ("--steps", 20, "in all, those before resuming included"),
        ("--batch", 4, "windows per step, each a micro-batch"),
        ("--context", 128, "tokens per window"),
        ("--save-every", 10, "steps between checkpoints"),
    ):
        described = f"{meaning}; default: {default}"
        parser.add_argument(name, type=training.positive, default=default, help=described)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to and resume from")
    args = parser.parse_args(argv)
    if args.batch % args.replicas:
        parser.error(f"--batch is {args.batch}. Give a multiple of --replicas, {args.replicas}.")
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    jipu.configure(devices=arguments.stages * arguments.replicas)
    run(arguments)
