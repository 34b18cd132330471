"""Reinforcement learning on SmolLM2 with GRPO and LoRA: it learns to give sums briefly.

Each step samples several answers to each question, scores them with the frozen model, and trains
the adapters. All three are pipelines over the same weights, which never move between them.
A run with --checkpoints resumes from the latest one there, under any --stages and --replicas.
Needs about 2 GiB of memory with one replica, and the `llama` extra: pip install -e '.[llama]'.
"""

import argparse
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from tokenizers import Tokenizer, models, pre_tokenizers

import jipu
from examples import chat, generate_llama, llama, llama_checkpoint, pretrained, training
from examples.resuming import Checkpoints

# For each adapted matrix of the attention, LoRA's two factors, with an entry for each layer.
Adapters = dict[str, tuple[Array, Array]]

PROMPT = "<|im_start|>user\nWhat is {} + {}?<|im_end|>\n<|im_start|>assistant\n"
RANK = 8
KL_WEIGHT = 0.02
TINY = llama.Config(
    12, 64, layers=4, width=8, mlp_width=8, heads=2, key_value_heads=1, head_width=4
)


# The model.


class Adapted(nnx.Module):
    """A frozen linear layer, plus a product of two thin matrices."""

    def __init__(self, frozen: nnx.Linear, down: Array, up: Array) -> None:
        self.frozen, self.down, self.up = frozen, nnx.Param(down), nnx.Param(up)

    def __call__(self, h: Array) -> Array:
        return self.frozen(h) + h @ self.down[...] @ self.up[...]


def new_adapters(model: llama.Llama) -> Adapters:
    """Returns adapters that change nothing yet."""
    adapters = {}
    for seed, name in enumerate(("query", "value", "out")):
        layers, inputs, outputs = getattr(model.layers.attention, name).kernel.shape
        down = jax.random.normal(jax.random.key(seed), (layers, inputs, RANK)) / inputs**0.5
        adapters[name] = down, jnp.zeros((layers, RANK, outputs))
    return adapters


def policy(model: llama.Llama, adapters: Adapters) -> llama.Llama:
    """Returns `model` with the adapters on. It shares the frozen arrays."""
    model = jax.tree.map(lambda weight: weight, model)
    attention = model.layers.attention
    for name, factors in adapters.items():
        setattr(attention, name, Adapted(getattr(attention, name), *factors))
    return model


def log_probabilities(model: llama.Llama, prompts: Array, answers: Array) -> Array:
    """Returns that of each token of `answers`, with every weight where `generate` has it."""
    config, tokens = model.config, jnp.concatenate([prompts, answers[:, :-1]], axis=1)
    with jipu.stage(0):
        h = model.embedding(jnp.maximum(tokens, 0))
    cache = generate_llama.empty_cache(config, *tokens.shape)
    is_real = jnp.pad(
        prompts != chat.PAD, ((0, 0), (0, answers.shape[1] - 1)), constant_values=True
    )
    h, _ = generate_llama.run_layers(model, h, cache, is_real, 0)
    with jipu.stage(config.stages, ipu=0):  # back to the tied embedding
        logits = model.embedding.attend(model.norm(h[:, -answers.shape[1] :]))
        return -optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(answers, 0))


def loss(
    adapters: Adapters,
    prompts: Array,
    answers: Array,
    reference: Array,
    advantages: Array,
    *,
    model: llama.Llama,
) -> Array:
    """GRPO's loss for fresh samples, per token. jipu divides by the whole batch's count."""
    own = log_probabilities(policy(model, adapters), prompts, answers)
    gap = jnp.where(is_real := answers != chat.PAD, reference - own, 0)
    per_token = KL_WEIGHT * (jnp.exp(gap) - gap - 1) - advantages[:, None] * own
    return (per_token * is_real).sum() / is_real.sum()


# The steps. The answers to one question are a micro-batch.


class Steps(NamedTuple):
    sample: Any
    score: Any
    train: Any


def make_steps(args: argparse.Namespace, end: int, jit: Callable[..., Any]) -> Steps:
    count = args.questions

    def sample(model: llama.Llama, adapters: Adapters, prompts: Array, key: Array) -> Array:
        each = partial(generate_llama.generate, count=args.tokens, end=end)
        return jipu.pipeline(each, micro_batches=count)(policy(model, adapters), prompts, key)

    def train(model: llama.Llama, adapters: Adapters, state: Any, *batch: Array) -> Any:
        grads = jipu.grad(loss, micro_batches=count)(adapters, *batch, model=model)
        updates, state = make_optimizer(args).update(grads, state)
        return optax.apply_updates(adapters, updates), state

    score = jipu.pipeline(log_probabilities, micro_batches=count)
    return Steps(jit(sample), jit(score), jit(train, donate_argnums=(1, 2)))


def make_optimizer(args: argparse.Namespace) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.rate))


# The task.


def reward(text: str, total: int, share_used: float) -> float:
    """Returns 1 if the last number in `text` is `total`, and up to 0.5 for being brief."""
    numbers = re.findall(r"[0-9]+", text)
    return (numbers[-1:] == [str(total)]) + (1 - share_used) / 2


def draw_questions(tokenizer: Any, step: int, args: argparse.Namespace) -> tuple[Any, Any]:
    """Returns a prompt for each sample of a step, and the right answers."""
    terms = np.random.default_rng(step).integers(1, 5, (args.questions, 2))
    terms = np.repeat(terms, args.samples, axis=0)
    # Each digit is a token, so all the prompts are equally long.
    prompts = [pretrained.tokenize(tokenizer, PROMPT.format(*pair)) for pair in terms]
    return np.stack(prompts), terms.sum(1)


def advantages_of(rewards: np.ndarray, samples: int) -> np.ndarray:
    """Returns how much better each answer is than the others to its question."""
    groups = rewards.reshape(-1, samples).astype(np.float32)
    centered = groups - groups.mean(1, keepdims=True)
    return (centered / (groups.std(1, keepdims=True) + 1e-4)).ravel()


def load(args: argparse.Namespace) -> tuple[llama.Llama, Any, int]:
    """Returns the model, its tokenizer, and the token that ends an answer."""
    if not args.tiny:
        folder = pretrained.locate(args.model)
        model, end = generate_llama.load_model(folder, args.stages, args.tokens)
        return model, pretrained.load_tokenizer(folder), end
    generate_llama.check_stages(args.stages, TINY)
    characters = Tokenizer(models.WordLevel({c: i for i, c in enumerate("0123456789+?")}, "+"))
    characters.pre_tokenizer = pre_tokenizers.Whitespace()
    return (
        llama.Llama(replace(TINY, stages=args.stages), nnx.Rngs(0)),
        pretrained.ready(characters),
        11,
    )


def placed(train: Any, trees: Sequence[Any], prompts: np.ndarray, tokens: int) -> Any:
    """Returns the shardings in which `train` takes the model, the adapters and their state."""
    answers = np.zeros((len(prompts), tokens), np.int32)
    batch = prompts, answers, answers.astype(np.float32), np.zeros(len(prompts), np.float32)
    compiled = train.compile(*trees, *batch)
    print(compiled.report, flush=True)
    return compiled.input_shardings[:3]


def run(args: argparse.Namespace, jit: Any = None) -> tuple[list[float], Adapters]:
    """Trains, and returns each step's mean reward and the adapters. `jit` replaces `jipu.jit`."""
    checkpoints = Checkpoints(args.checkpoints) if args.checkpoints else None
    done = checkpoints.latest_step() if checkpoints else 0
    model, tokenizer, end = load(args)
    steps = make_steps(
        args, end, jit or partial(jipu.jit, options=jipu.Options(replicas=args.replicas))
    )
    adapters = new_adapters(model)
    trees = model, adapters, make_optimizer(args).init(adapters)
    if jit is None:
        shardings = placed(steps.train, trees, draw_questions(tokenizer, 0, args)[0], args.tokens)
        trees = jax.device_put(trees, shardings)
        if checkpoints and done:
            trees = trees[0], *checkpoints.restore(done, trees[1:], shardings[1:])
            print(f"Resumed after step {done}.")
    model, adapters, state = trees

    means = []
    for step in range(done + 1, args.steps + 1):
        start = time.perf_counter()
        prompts, totals = draw_questions(tokenizer, step, args)
        answers = np.asarray(steps.sample(model, adapters, prompts, jax.random.key(step)))
        reference = steps.score(model, prompts, answers)  # it runs while the host grades
        texts = [chat.decode(tokenizer, row) for row in answers]
        rewards = np.array(list(map(reward, texts, totals, (answers != chat.PAD).mean(1))))
        batch = prompts, answers, reference, advantages_of(rewards, args.samples)
        adapters, state = jax.block_until_ready(steps.train(model, adapters, state, *batch))
        means.append(float(rewards.mean()))
        seconds = time.perf_counter() - start
        print(
            f"Step {step}: mean reward {means[-1]:.2f}, {seconds:.1f} s, {texts[0]!r}", flush=True
        )
        if checkpoints and (step % args.save_every == 0 or step == args.steps):
            checkpoints.save(step, (adapters, state))
    return means, adapters


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained.add_model_argument(parser, llama_checkpoint.DEFAULT_MODEL)
    for name, default, meaning in (
        ("--stages", 4, "one for the vocabulary, and the rest for the layers"),
        ("--replicas", 1, "copies of the pipeline"),
        ("--steps", 12, "in all, those before resuming included"),
        ("--questions", 4, "per step"),
        ("--samples", 6, "answers to each question"),
        ("--tokens", 10, "the most in an answer"),
        ("--save-every", 4, "steps between checkpoints"),
    ):
        described = f"{meaning}; default: {default}"
        parser.add_argument(name, type=training.positive, default=default, help=described)
    parser.add_argument("--rate", type=float, default=2e-3, help="Adam's; default: 0.002")
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to and resume from")
    parser.add_argument("--tiny", action="store_true", help="a small random model, as in the tests")
    args = parser.parse_args(argv)
    if args.questions % args.replicas:
        parser.error(
            f"--questions is {args.questions}. Give a multiple of {args.replicas} replicas."
        )
    if args.samples < 2:
        parser.error("--samples is 1. Give 2 or more, since answers are compared with one another.")
    if not 0 < args.rate < 1:
        parser.error(f"--rate is {args.rate}. Give a number between 0 and 1.")
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    jipu.configure(devices=arguments.stages * arguments.replicas)
    run(arguments)
