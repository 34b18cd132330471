"""Fine-tune a pretrained Llama as a pipeline, with its embedding tied.

A run with --checkpoints resumes from the latest one there, under any --stages and --replicas.
With --data or --tensor, each stage runs on a mesh of that many devices.
Needs about 4.5 GiB of memory with the defaults, and the `llama` extra: pip install -e '.[llama]'.
"""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh
from tqdm import tqdm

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


def make_mesh(args: argparse.Namespace) -> Mesh | None:
    if args.data == args.tensor == 1:
        return None
    sizes = args.stages, args.data, args.tensor
    return jax.make_mesh(sizes, ("stage", "data", "model"), (AxisType.Auto,) * 3)


def make_step(mesh: Mesh | None, replicas: int = 1) -> Any:
    if mesh is None:
        return jipu.nnx.jit(
            llama.train_step, jipu.Options(replicas=replicas), donate_argnums=(0, 1)
        )
    return jipu.nnx.jit(
        partial(llama.train_step, rows=mesh.shape["data"]),
        jipu.Options(mesh=mesh),
        donate_argnums=(0, 1),
        # The optimizer's state takes the specs of its weights.
        in_shardings=(llama.tensor_parallel(), None, jax.P("data")),
    )


def train(
    step: Callable[..., Any],
    trained: tuple[llama.Llama, nnx.Optimizer],
    done: int,
    tokens: np.ndarray,
    checkpoints: Checkpoints | None,
    args: argparse.Namespace,
) -> None:
    """Takes the steps after the first `done`, on the batches that an unbroken run would see."""
    batches = islice(training.random_batches(tokens, args.batch, args.context), done, None)
    while done < args.steps:
        count = min(args.steps - done, args.save_every if checkpoints else args.steps)
        start = time.perf_counter()
        shown = tqdm(islice(batches, count), "Training", count, leave=False, disable=None)
        losses = [float(step(*trained, windows)) for windows, _ in shown]
        speed = count * args.batch * args.context / (time.perf_counter() - start)
        done += count
        print(f"Training loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
        print(f"Step {done} of {args.steps}: {speed:,.0f} tokens per second", flush=True)
        if checkpoints:
            checkpoints.save(done, tuple(map(nnx.state, trained)))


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

    updates = make_optimizer(args.steps)
    optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, updates, wrt=nnx.Param), model)
    batch, _ = next(training.random_batches(seen, args.batch, args.context))
    step = make_step(mesh := make_mesh(args), args.replicas).compile(model, optimizer, batch)
    print(step.report, flush=True)

    shardings = step.input_shardings[:2]
    if checkpoints and done:
        state = checkpoints.restore(done, (nnx.state(model), nnx.state(optimizer)), shardings)
        print(f"Resumed after step {done}.")
    else:
        optimizer = nnx.Optimizer(model, updates, wrt=nnx.Param)
        state = jax.device_put((nnx.state(model), nnx.state(optimizer)), shardings)
    nnx.update(model, state[0])
    nnx.update(optimizer, state[1])

    # It changes nothing, so plain jipu.jit will do.
    evaluate = jipu.jit(llama.evaluate, jipu.Options(mesh=mesh))
    before = math.exp(evaluate(model, windows))
    train(step, (model, optimizer), done, seen, checkpoints, args)
    after = math.exp(evaluate(model, windows))
    print(f"Held-out perplexity: {before:.1f} before, {after:.1f} after")
    return before, after


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    training.add_text_arguments(parser)
    pretrained.add_model_argument(parser, llama_checkpoint.DEFAULT_MODEL)
    for name, default, meaning in (
        ("--stages", 4, "parts that the layers are cut into"),
        ("--replicas", 1, "copies of the pipeline"),
        ("--data", 1, "devices of a stage that share a micro-batch, a window each"),
        ("--tensor", 1, "devices of a stage that share each matrix"),
        ("--steps", 20, "in all, those before resuming included"),
        ("--batch", 4, "windows per step"),
        ("--context", 128, "tokens per window"),
        ("--save-every", 10, "steps between checkpoints"),
    ):
        described = f"{meaning}; default: {default}"
        parser.add_argument(name, type=training.positive, default=default, help=described)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to and resume from")
    args = parser.parse_args(argv)
    for name, count in ("--replicas", args.replicas), ("--data", args.data):
        if args.batch % count:
            parser.error(f"--batch is {args.batch}. Give a multiple of {name}, {count}.")
    if args.replicas > 1 and args.data * args.tensor > 1:
        parser.error("With --data or --tensor, give --data in place of --replicas.")
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    jipu.configure(
        devices=arguments.stages * arguments.replicas * arguments.data * arguments.tensor
    )
    run(arguments)
