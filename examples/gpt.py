"""A GPT (GPT-2's architecture) in plain JAX, pipelined with jipu.

jipu appears in three places: `features` and `logits` mark the stages, `train_step` takes gradients
over micro-batches, and `evaluate` runs that loop without gradients. Compile the last two with
`jipu.jit` for a pipeline, or with `jax.jit` for the same numbers on one device.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jipu

Params = dict[str, Any]


@dataclass(frozen=True)
class Config:
    vocabulary: int = 256
    context: int = 64
    width: int = 96
    heads: int = 4
    layers: int = 4
    cuts: tuple[int, ...] = (2,)  # a new stage begins after this many layers
    dropout: float = 0.02
    norm_epsilon: float = 1e-5


# The stages. Everything else in the model is ordinary JAX.


def features(config: Config, params: Params, tokens: Array, key: Array | None = None) -> Array:
    """The last layer's output for `[batch, time]` tokens. A key switches dropout on."""
    with jipu.stage(0):
        h = params["embedding"][tokens] + params["positions"][: tokens.shape[1]]
    for index, layer in enumerate(params["layers"]):
        with jipu.stage(bisect_right(config.cuts, index)):
            h = block(config, layer, h, None if key is None else jax.random.fold_in(key, index))
    return h


def logits(config: Config, params: Params, h: Array) -> Array:
    # The first stage uses the embedding too: jipu sums both gradients and updates it once.
    with jipu.stage(len(config.cuts)):
        return layer_norm(config, params["final_norm"], h) @ params["embedding"].T


def loss(config: Config, params: Params, windows: Array, key: Array | None = None) -> Array:
    """Nats per token for predicting each token of `[batch, time + 1]` from those before it."""
    scores = logits(config, params, features(config, params, windows[:, :-1], key))
    return optax.softmax_cross_entropy_with_integer_labels(scores, windows[:, 1:]).mean()


# The steps.


def train_step(
    config: Config,
    optimizer: optax.GradientTransformation,
    micro_batches: int,
    state: tuple[Params, optax.OptState],
    batch: tuple[Array, Array],
) -> tuple[tuple[Params, optax.OptState], Array]:
    """One update from a batch `(windows, key)`. Each micro-batch gets its own split of the key."""
    params, opt_state = state
    gradient = jipu.value_and_grad(partial(loss, config), micro_batches=micro_batches)
    value, grads = gradient(params, *batch)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return (optax.apply_updates(params, updates), opt_state), value


def evaluate(config: Config, params: Params, windows: Array) -> Array:
    """The loss without dropout on `[micro_batches, batch, time + 1]` windows."""
    run = jipu.pipeline(partial(loss, config), micro_batches=len(windows), collect="mean")
    return run(params, windows.reshape(-1, windows.shape[-1]))


def generate(
    config: Config, params: Params, prompt: list[int], count: int, key: Array, temperature: float
) -> list[int]:
    """Sample `count` tokens. One token at a time leaves nothing to overlap, so this is jax.jit."""

    @jax.jit
    def sample(params: Params, window: Array, last: int, key: Array) -> Array:
        h = features(config, params, window[None])[0, last]
        return jax.random.categorical(key, logits(config, params, h) / temperature)

    params = jax.device_put(jax.device_get(params))  # from the stages' devices to one
    size = min(config.context, len(prompt) + count)
    tokens = list(prompt)
    for subkey in jax.random.split(key, count):
        recent = tokens[-size:]
        window = jnp.array(recent + [0] * (size - len(recent)))
        tokens.append(int(sample(params, window, len(recent) - 1, subkey)))
    return tokens[len(prompt) :]


# The layers.


def block(config: Config, layer: Params, h: Array, key: Array | None) -> Array:
    keys = (None, None) if key is None else jax.random.split(key)
    mixed = attention(config, layer, layer_norm(config, layer["attention_norm"], h))
    h += dropout(config.dropout, mixed, keys[0])
    hidden = jax.nn.gelu(dense(layer["up"], layer_norm(config, layer["mlp_norm"], h)))
    return h + dropout(config.dropout, dense(layer["down"], hidden), keys[1])


def attention(config: Config, layer: Params, h: Array) -> Array:
    batch, time, _ = h.shape
    qkv = dense(layer["qkv"], h).reshape(batch, time, 3, config.heads, -1)
    q, k, v = qkv.transpose(2, 0, 3, 1, 4)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(time, dtype=bool), scores, -jnp.inf))
    return dense(layer["out"], (weights @ v).swapaxes(1, 2).reshape(h.shape))


def dense(params: Params, x: Array) -> Array:
    return x @ params["weight"] + params["bias"]


def layer_norm(config: Config, params: Params, x: Array) -> Array:
    x -= x.mean(-1, keepdims=True)
    x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.norm_epsilon)
    return x * params["weight"] + params["bias"]


def dropout(rate: float, x: Array, key: Array | None) -> Array:
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def init(config: Config, key: Array) -> Params:
    """Random parameters."""
    width = config.width
    keys = iter(jax.random.split(key, 2 + 4 * config.layers))

    def normal(rows: int, columns: int, scale: float) -> Array:
        return scale * jax.random.normal(next(keys), (rows, columns))

    def new_dense(inputs: int, outputs: int, gain: float = 1.0) -> Params:
        return {"weight": normal(inputs, outputs, gain * inputs**-0.5), "bias": jnp.zeros(outputs)}

    def new_norm() -> Params:
        return {"weight": jnp.ones(width), "bias": jnp.zeros(width)}

    def new_layer() -> Params:
        # Branches start small, so that the embeddings reach the deep layers.
        gain = 0.25 / config.layers
        return {
            "attention_norm": new_norm(),
            "qkv": new_dense(width, 3 * width),
            "out": new_dense(width, width, gain),
            "mlp_norm": new_norm(),
            "up": new_dense(width, 4 * width),
            "down": new_dense(4 * width, width, gain),
        }

    return {
        "embedding": normal(config.vocabulary, width, width**-0.5),
        "positions": normal(config.context, width, width**-0.5),
        "layers": [new_layer() for _ in range(config.layers)],
        "final_norm": new_norm(),
    }
