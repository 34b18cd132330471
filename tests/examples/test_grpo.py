"""Reinforcement learning on the example's tiny random model."""

from functools import partial

import jax
import numpy as np
import pytest

pytest.importorskip("flax.nnx", exc_type=ImportError)

import jipu
from examples import grpo
from tests.oracle import assert_close


def arguments(*more):
    sizes = "--stages 3 --steps 2 --questions 4 --samples 4 --tokens 3"
    return grpo.parse_arguments(["--tiny", *sizes.split(), *more])


def test_a_resumed_run_with_replicas_equals_jax_jit(tmp_path):
    rewards, adapters = grpo.run(arguments(), jax.jit)
    first, _ = grpo.run(arguments("--steps", "1", "--checkpoints", str(tmp_path)))
    second, resumed = grpo.run(arguments("--replicas", "2", "--checkpoints", str(tmp_path)))

    assert first + second == rewards and all(rewards)
    assert all(np.any(up) for _, up in adapters.values())
    assert_close(resumed, adapters, 1e-4)


def test_the_three_steps_take_the_weights_in_the_same_places():
    args = arguments("--replicas", "2")
    model, tokenizer, end = grpo.load(args)
    steps = grpo.make_steps(args, end, partial(jipu.jit, options=jipu.Options(replicas=2)))
    adapters, (prompts, _) = grpo.new_adapters(model), grpo.draw_questions(tokenizer, 0, args)
    trees = model, adapters, grpo.make_optimizer(args).init(adapters)

    wanted = grpo.placed(steps.train, trees, prompts, args.tokens)
    sample = steps.sample.compile(model, adapters, prompts, jax.random.key(0))
    score = steps.score.compile(model, prompts, prompts[:, :3])

    assert jax.tree.leaves(sample.input_shardings[:2]) == jax.tree.leaves(wanted[:2])
    assert jax.tree.leaves(score.input_shardings[0]) == jax.tree.leaves(wanted[0])
    assert sample.report.pipelined and score.report.pipelined


@pytest.mark.parametrize(
    ("text", "expected"), [("3 + 4 = 7", 1.25), ("7 + 1", 0.25), ("17", 0.25), ("seven", 0.25)]
)
def test_the_reward_checks_the_last_number(text, expected):
    assert grpo.reward(text, 7, 0.5) == expected
