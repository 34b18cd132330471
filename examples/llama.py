"""A Llama in Flax NNX, whose layers are stacked and run by a scan.

jipu appears in three places: `Llama.__call__` marks the stages, `train_step` takes gradients over
micro-batches, and `evaluate` runs that loop without gradients.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import jipu


@dataclass(frozen=True)
class Config:
    vocabulary: int
    context: int  # the most tokens that the model was trained on at once
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_value_heads: int  # each is shared by a group of the query heads
    head_width: int
    rope_base: float = 10_000.0
    norm_epsilon: float = 1e-5
    stages: int = 1


class Llama(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = nnx.Embed(config.vocabulary, config.width, rngs=rngs)
        # One `Layer`, each of whose weights has a leading axis of `config.layers`.
        keys = jax.random.split(rngs.params(), config.layers)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.norm = rms_norm(config, rngs)

    def __call__(self, tokens: Array) -> Array:
        """The logits of the token after each of `[batch, time]` tokens."""
        with jipu.stage(0):
            positions = jnp.arange(tokens.shape[1])[None]
            h = self.embedding(tokens)
        with jipu.stages(range(self.config.stages)):
            h, _ = jax.lax.scan(lambda h, layer: (layer(h, positions), None), h, self.layers)
        # The first stage uses the embedding too: jipu sums both gradients and updates it once.
        with jipu.stage(self.config.stages - 1):
            return self.embedding.attend(self.norm(h))


def loss(model: Llama, windows: Array) -> Array:
    """Nats per token for predicting each token of `[batch, time + 1]` from those before it."""
    logits = model(windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


# The steps.


def train_step(model: Llama, optimizer: nnx.Optimizer, windows: Array, rows: int = 1) -> Array:
    """Updates the model in place. A micro-batch has `rows` windows."""
    gradient = jipu.nnx.value_and_grad(loss, micro_batches=len(windows) // rows)
    value, grads = gradient(model, windows)
    optimizer.update(model, grads)
    return value


def evaluate(model: Llama, windows: Array) -> Array:
    """The loss on `[micro_batches, time + 1]` windows."""
    return jipu.pipeline(loss, micro_batches=len(windows), collect="mean")(model, windows)


def tensor_parallel(axis: str = "model") -> nnx.StateSharding:
    """Megatron's layout: each block's first matrices are split by column, and its last by row."""
    named = lambda *names: nnx.Any(*map(nnx.PathContains, names))  # noqa: E731
    return nnx.StateSharding(
        {
            named("query", "key", "value", "gate", "up"): jax.P(None, None, axis),
            named("out", "down"): jax.P(None, axis),
            named("embedding"): jax.P(axis),
            ...: jax.P(),
        }
    )


# The layers.


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.attention_norm = rms_norm(config, rngs)
        self.attention = Attention(config, rngs)
        self.mlp_norm = rms_norm(config, rngs)
        self.mlp = SwiGLU(config, rngs)

    def __call__(self, h: Array, positions: Array) -> Array:
        h += self.attention(self.attention_norm(h), positions)
        return h + self.mlp(self.mlp_norm(h))


class Attention(nnx.Module):
    """Causal grouped-query attention with rotary positions."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.query = linear(config.width, config.heads * config.head_width, rngs)
        self.key = linear(config.width, config.key_value_heads * config.head_width, rngs)
        self.value = linear(config.width, config.key_value_heads * config.head_width, rngs)
        self.out = linear(config.heads * config.head_width, config.width, rngs)

    def __call__(self, h: Array, positions: Array) -> Array:
        by_head = *h.shape[:2], -1, self.config.head_width
        q = rotate(self.query(h).reshape(by_head), positions, self.config.rope_base)
        k = rotate(self.key(h).reshape(by_head), positions, self.config.rope_base)
        v = self.value(h).reshape(by_head)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return self.out(jax.lax.collapse(mixed, 2))


class SwiGLU(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.gate = linear(config.width, config.mlp_width, rngs)
        self.up = linear(config.width, config.mlp_width, rngs)
        self.down = linear(config.mlp_width, config.width, rngs)

    def __call__(self, h: Array) -> Array:
        return self.down(jax.nn.silu(self.gate(h)) * self.up(h))


def rotate(x: Array, positions: Array, base: float) -> Array:
    """RoPE on `[batch, time, heads, width]`, for `[batch or 1, time]` positions.

    Element `i` turns with element `i + width / 2`, as in Hugging Face's checkpoints.
    """
    first, second = jnp.split(x, 2, axis=-1)
    pairs = first.shape[-1]
    angles = positions[:, :, None, None] * base ** (-jnp.arange(pairs) / pairs)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def rms_norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, rngs=rngs)
