"""Random loops across stages, against `jax.jit`."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jipu
from tests.oracle import assert_close, normal

ROWS, WIDTH, SLOTS, LAYERS = 12, 2, 3, 4


def random_body(draw, depth):
    """A function of `(weights, state, trip)`. The state is three values, a cache and a stack."""
    kinds = ["mix", "mix", "swap", "cache", "stack", *["loop"] * (depth < 2)]
    steps = [(draw.choice(kinds), draw.choice([None, 0, 1, 2])) for _ in range(draw.randint(1, 4))]
    steps += [("mix", 0), ("mix", 2)]
    draw.shuffle(steps)
    picks = [[draw.randrange(3) for _ in range(3)] for _ in steps]
    loops = [random_loop(draw, depth + 1) if kind == "loop" else None for kind, _ in steps]

    def write(h, cache, trip):
        cache = cache.at[:, trip % SLOTS].set(h)
        return jnp.sin(h + cache.mean(1)), cache

    def one(kind, ids, pick, weights, state, trip):
        (values, cache, stack), (a, b, c) = state, pick
        values = list(values)
        if kind == "mix":
            values[a] = jnp.sin(values[b] @ weights[a] + values[c])
        elif kind == "swap":
            values[a], values[b] = values[b], values[c]
        elif kind == "cache":
            values[a], cache = write(values[b], cache, trip)
        else:
            with jipu.stages(ids):
                layer = lambda h, own: write(h @ own[0], own[1], trip)  # noqa: E731
                values[a], stack = lax.scan(layer, values[b], (weights, stack))
        return values, cache, stack

    def body(weights, state, trip):
        for (kind, stage), pick, loop in zip(steps, picks, loops, strict=True):
            step = one if stage is None or kind == "stack" else jipu.stage(stage)(one)
            ids = [(0, 1), (0, 1), (1, 2, 2, 2)][pick[2]]
            state = loop(weights, state) if loop else step(kind, ids, pick, weights, state, trip)
        return state

    return body


def random_loop(draw, depth=0):
    body, is_scan = random_body(draw, depth), draw.random() < 0.5

    def loop(weights, state):
        count = 2 if is_scan else (40 * jnp.abs(state[0][0][0, 0])).astype(int) % 4
        return lax.fori_loop(0, count, lambda trip, state: body(weights, state, trip), state)

    return loop


@pytest.mark.parametrize("seed", range(3))
def test_a_random_loop(seed):
    draw = random.Random(seed)
    function, count = random_loop(draw), draw.choice([0, 1, 2, 3, 12])
    if count:
        axes = 0, 0, 1
        function = jipu.pipeline(function, micro_batches=count, in_axes=(None, axes), out_axes=axes)
    values = [normal(i, ROWS, WIDTH) for i in range(3)]
    state = values, normal(3, ROWS, SLOTS, WIDTH), normal(4, LAYERS, ROWS, SLOTS, WIDTH)
    weights, state = normal(5, LAYERS, WIDTH, WIDTH), jax.tree.map(np.array, state)
    options = jipu.Options(schedule=draw.choice(["1f1b", "1f1b", "sequential"]))
    step = jipu.jit(function, options, donate_argnums=draw.choice([(), 1]))
    assert_close(step(weights, state), jax.jit(function)(weights, state), 1e-4)
    assert step.report(weights, state).seconds > 0
