"""A tiny decoder with a cache for each layer, and loops over tokens around it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jipu
from tests.oracle import normal

WORDS, WIDTH, LAYERS, LENGTH, END = 11, 8, 4, 12, 3
PROMPTS = np.arange(4, dtype=np.int32) * 3 % WORDS


def parameters():
    layers = 2 * normal(1, LAYERS, WIDTH, WIDTH)
    return {"embedding": normal(0, WORDS, WIDTH), "layers": layers}


def layer(w, h, cache, position):
    cache = lax.dynamic_update_slice(cache, (h @ w)[:, None], (0, position, 0))
    return jnp.sin(h + cache.sum(1)), cache


def stacked(ids=(0, 0, 1, 1), head=None):
    """A step from a token to the next one's logits, whose cache is `[layers, rows, ...]`."""

    def step(params, token, cache, position):
        with jipu.stage(0):
            h = params["embedding"][token]
        with jipu.stages(ids):
            h, cache = lax.scan(
                lambda h, own: layer(own[0], h, own[1], position), h, (params["layers"], cache)
            )
        with head or jipu.stage(ids[-1]):
            return h @ params["embedding"].T, cache

    return step


def listed(params, token, caches, position):
    """The same step, with a list of layers and a list of caches, on two stages."""
    with jipu.stage(0):
        h = params["embedding"][token]
    new = []
    for number, (w, cache) in enumerate(zip(params["layers"], caches, strict=True)):
        with jipu.stage(number // 2):
            h, cache = layer(w, h, cache, position)
        new.append(cache)
    return h @ params["embedding"].T, new


def empty_cache(rows, length=LENGTH):
    return jnp.zeros((LAYERS, rows, length, WIDTH))


def greedy(step, count=6):
    """`count` tokens for each row, and the cache."""

    def generate(params, token, cache):
        def one(state, position):
            logits, cache = step(params, *state, position)
            return (token := logits.argmax(-1), cache), token

        (_, cache), tokens = lax.scan(one, (token, cache), jnp.arange(count))
        return tokens.T, cache

    return generate


def until_end(step, on_trip=lambda position: None):
    """Samples until every row has said `END`. It gives the tokens, and each row's trips."""

    def generate(params, token, key):
        def one(state):
            position, token, cache, key, tokens, ended = state
            on_trip(position)
            key, own = jax.random.split(key)
            logits, cache = step(params, token, cache, position)
            token = jnp.where(ended, END, jax.random.categorical(own, logits))
            return position + 1, token, cache, key, tokens.at[:, position].set(token), token == END

        rows = len(token)
        _, cache = step(params, token, empty_cache(rows), LENGTH - 1)  # as for a prompt
        first = 0, token, cache, key, jnp.full((rows, LENGTH), -1), token == END
        trips, *_, tokens, _ = lax.while_loop(lambda s: (s[0] < LENGTH) & ~s[5].all(), one, first)
        return tokens, jnp.full(rows, trips)

    return generate
