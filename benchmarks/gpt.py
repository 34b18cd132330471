"""The GPT of the GPU race: bfloat16 compute, float32 weights, a tied embedding, clipped AdamW."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jipu

Params = dict[str, Any]

STAGES = 4
HEAD_WIDTH = 64
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))


@dataclass(frozen=True)
class GPT:
    layers: int
    width: int
    tokens: int
    micro_batch_size: int
    micro_batches: int
    vocabulary: int
    attention: Literal["xla", "cudnn"] = "xla"

    def init(self) -> tuple[Params, optax.OptState]:
        """Seeded parameters and their optimizer state, made on the default device."""
        w = self.width
        keys = iter(jax.random.split(jax.random.key(0), 2 + 4 * self.layers))

        def matrix(rows: int, columns: int) -> Array:
            return 0.02 * jax.random.normal(next(keys), (rows, columns))

        def dense(inputs: int, outputs: int) -> Params:
            return {"weight": matrix(inputs, outputs), "bias": jnp.zeros(outputs)}

        def norm() -> Params:
            return {"weight": jnp.ones(w), "bias": jnp.zeros(w)}

        def layer() -> Params:
            attention = {"norm1": norm(), "qkv": dense(w, 3 * w), "out": dense(w, w)}
            return attention | {"norm2": norm(), "up": dense(w, 4 * w), "down": dense(4 * w, w)}

        params = {
            "embedding": matrix(self.vocabulary, w),
            "positions": matrix(self.tokens, w),
            "layers": [layer() for _ in range(self.layers)],
            "norm": norm(),
        }
        return params, OPTIMIZER.init(params)

    def batch(self) -> Array:
        """Seeded windows of `tokens + 1` tokens, for one step."""
        shape = self.micro_batches * self.micro_batch_size, self.tokens + 1
        return jax.random.randint(jax.random.key(1), shape, 0, self.vocabulary)

    def layer(self, params: Params, h: Array) -> Array:
        qkv = _dense(params["qkv"], _norm(params["norm1"], h))
        q, k, v = jnp.unstack(qkv.reshape(*h.shape[:2], 3, -1, HEAD_WIDTH), axis=2)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=self.attention)
        h += _dense(params["out"], mixed.reshape(h.shape))
        hidden = jax.nn.gelu(_dense(params["up"], _norm(params["norm2"], h)))
        return h + _dense(params["down"], hidden)

    def loss(self, params: Params, windows: Array) -> Array:
        """Of one micro-batch. The marks cost nothing under `jax.jit`, so both run this code."""
        with jipu.stage(0):
            h = (params["embedding"][windows[:, :-1]] + params["positions"]).astype(jnp.bfloat16)
        for index, layer in enumerate(params["layers"]):
            with jipu.stage(index * STAGES // self.layers):
                h = self.layer(layer, h)
        with jipu.stage(STAGES - 1):
            logits = _norm(params["norm"], h) @ params["embedding"].astype(h.dtype).T
            logits, targets = logits.astype(jnp.float32), windows[:, 1:]
            return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    def pipelined_step(
        self, params: Params, opt_state: optax.OptState, windows: Array
    ) -> tuple[Params, optax.OptState, Array]:
        gradient = jipu.value_and_grad(self.loss, micro_batches=self.micro_batches)
        loss, grads = gradient(params, windows)
        return *_update(params, opt_state, grads), loss

    def scanned_step(
        self, params: Params, opt_state: optax.OptState, windows: Array
    ) -> tuple[Params, optax.OptState, Array]:
        gradient = jax.value_and_grad(self.loss)
        sums, _ = jax.lax.scan(
            lambda sums, part: (jax.tree.map(jnp.add, sums, gradient(params, part)), None),
            (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)),
            windows.reshape(self.micro_batches, self.micro_batch_size, -1),
        )
        loss, grads = jax.tree.map(lambda total: total / self.micro_batches, sums)
        return *_update(params, opt_state, grads), loss


def _dense(params: Params, x: Array) -> Array:
    return x @ params["weight"].astype(x.dtype) + params["bias"].astype(x.dtype)


def _norm(params: Params, x: Array) -> Array:
    standard = jax.nn.standardize(x.astype(jnp.float32))
    return (standard * params["weight"] + params["bias"]).astype(x.dtype)


def _update(
    params: Params, opt_state: optax.OptState, grads: Params
) -> tuple[Params, optax.OptState]:
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state
