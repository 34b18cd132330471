"""Fine-tune a pretrained GPT-2 as a pipeline over 4 IPUs, with its embedding tied.

Its weights, gradient sums and optimizer state take 1.9 GiB; allow 5 GiB of memory in all.
Needs the `gpt2` extra: pip install -e '.[gpt2]'.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import jax
import optax

import jipu
from examples import gpt, gpt2_checkpoint, pretrained, training

DEFAULT_MODEL = "distilbert/distilgpt2"
MICRO_BATCHES = 4  # of one window each
HELD_OUT_LIMIT = 16  # windows


def make_optimizer(steps: int) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(training.schedule(2e-4, steps)))


def run(
    folder: Path, text: str, *, steps: int, context: int, prompt: str, sample_length: int = 40
) -> tuple[float, float]:
    """Fine-tune and print what happens. Returns the held-out perplexity before and after."""
    config, params = gpt2_checkpoint.load(folder)
    if context > config.context:
        raise SystemExit(f"--context is {context}, but the model has {config.context} positions.")
    tokenizer = pretrained.load_tokenizer(folder)
    prompt_tokens = tokenizer.encode(prompt).ids
    if not prompt_tokens:
        raise SystemExit("--prompt is empty. Give the sample a few words to start from.")
    seen, held_out = training.split(pretrained.tokenize(tokenizer, text), context)
    batches = training.random_batches(seen, MICRO_BATCHES, context)
    windows = training.held_out_windows(held_out, 1, context, HELD_OUT_LIMIT)
    print(f"Fine-tuning {optax.tree.size(params):,} parameters on {len(seen):,} tokens.\n")

    optimizer = make_optimizer(steps)
    step = jipu.jit(partial(gpt.train_step, config, optimizer, MICRO_BATCHES), donate_argnums=(0,))
    evaluate = jipu.jit(partial(gpt.evaluate, config))
    state, example = (params, optimizer.init(params)), next(batches)
    print(step.report(state, example), flush=True)

    before = math.exp(evaluate(params, windows))
    (params, _), speed = training.train(step.compile(state, example), state, batches, steps)
    after = math.exp(evaluate(params, windows))
    print(f"Speed: {speed:,.0f} tokens per second")
    print(f"Held-out perplexity: {before:.1f} before, {after:.1f} after", flush=True)

    key = jax.random.key(1)
    sample = gpt.generate(config, params, prompt_tokens, sample_length, key, temperature=0.7)
    print(f"\nSample:\n\n{tokenizer.decode(prompt_tokens + sample)}")
    return before, after


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    training.add_text_arguments(parser)
    pretrained.add_model_argument(parser, DEFAULT_MODEL)
    parser.add_argument("--steps", type=training.positive, default=20)
    parser.add_argument("--context", type=training.positive, default=128, help="tokens per window")
    parser.add_argument("--prompt", default="A function definition")
    args = parser.parse_args(argv)
    text = training.read_text(args.file, args.encoding)
    folder = pretrained.locate(args.model)
    run(folder, text, steps=args.steps, context=args.context, prompt=args.prompt)


if __name__ == "__main__":
    jipu.configure(devices=4)
    main()
