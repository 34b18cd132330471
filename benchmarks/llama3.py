"""Llama 3's training step as shapes: bfloat16 compute, float32 weights, clipped AdamW."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, P

import jipu

Params = dict[str, Any]

HEAD_WIDTH, KEY_VALUE_HEADS, VOCABULARY = 128, 8, 128_256
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))


@dataclass(frozen=True)
class Llama3:
    layers: int
    width: int
    mlp_width: int
    micro_batches: int  # by default; this is also the number of sequences
    tokens: int = 4096
    is_scanned: bool = True

    def specs(self) -> tuple[Params, None, P]:
        """Returns `in_shardings` for FSDP over "data" and tensor parallelism over "model"."""
        layer = dict.fromkeys(("q", "k", "v", "gate", "up"), ("data", "model"))
        layer |= dict.fromkeys(("out", "down"), ("model", "data")) | {"norm1": (), "norm2": ()}
        own = {name: P(*[None] * self.is_scanned, *spec) for name, spec in layer.items()}
        layers = own if self.is_scanned else [own] * self.layers
        ends = {"embedding": P("model", "data"), "norm": P(), "head": P("data", "model")}
        return {"layers": layers, **ends}, None, P("data")

    def arguments(self) -> tuple[Params, optax.OptState, jax.ShapeDtypeStruct]:
        w, m, kv = self.width, self.mlp_width, KEY_VALUE_HEADS * HEAD_WIDTH
        shapes = {"q": (w, w), "k": (w, kv), "v": (w, kv), "out": (w, w), "norm1": (w,)}
        shapes |= {"gate": (w, m), "up": (w, m), "down": (m, w), "norm2": (w,)}

        def array(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.float32)

        stacked = {name: array(self.layers, *shape) for name, shape in shapes.items()}
        listed = [{name: array(*shape) for name, shape in shapes.items()}] * self.layers
        params = {
            "embedding": array(VOCABULARY, w),
            "layers": stacked if self.is_scanned else listed,
            "norm": array(w),
            "head": array(w, VOCABULARY),
        }
        windows = jax.ShapeDtypeStruct((self.micro_batches, self.tokens + 1), jnp.int32)
        return params, jax.eval_shape(OPTIMIZER.init, params), windows

    def loss(self, params: Params, windows: Array) -> Array:
        h = _pin(params["embedding"][windows[:, :-1]].astype(jnp.bfloat16), "model")
        if self.is_scanned:
            h, _ = jax.lax.scan(lambda h, w: (_layer(w, h), None), h, params["layers"])
        else:
            for weights in params["layers"]:
                h = _layer(weights, h)
        logits = _columns(params["head"], _norm(params["norm"], h)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    def step(
        self, params: Params, state: optax.OptState, windows: Array, micro_batches: int = 0
    ) -> Any:
        gradient = jipu.value_and_grad(self.loss, micro_batches=micro_batches or self.micro_batches)
        loss, grads = gradient(params, windows)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss


def _layer(w: Params, h: Array) -> Array:
    x = _norm(w["norm1"], h)
    q, k, v = (_columns(w[name], x).reshape(*h.shape[:2], -1, HEAD_WIDTH) for name in "qkv")
    mixed = jax.nn.dot_product_attention(
        _rotate(q), _rotate(k), v, is_causal=True, implementation="cudnn"
    )
    h += _rows(w["out"], mixed.reshape(h.shape))
    x = _norm(w["norm2"], h)
    return h + _rows(w["down"], jax.nn.silu(_columns(w["gate"], x)) * _columns(w["up"], x))


def _rotate(x: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    pairs = HEAD_WIDTH // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 500_000.0 ** (-jnp.arange(pairs) / pairs)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _columns(weight: Array, x: Array) -> Array:
    return _pin(x @ weight.astype(x.dtype), None, "model")


def _rows(weight: Array, x: Array) -> Array:
    return _pin(x @ weight.astype(x.dtype), "model")


def _pin(x: Array, *spec: str | None) -> Array:
    """On a mesh, splits the batch over "data", and the tokens and features as `spec` says."""
    is_sharded = "model" in jax.sharding.get_abstract_mesh().axis_names
    return jax.lax.with_sharding_constraint(x, P("data", *spec)) if is_sharded else x


def _norm(scale: Array, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    normed = scale * wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5)
    return _pin(normed.astype(x.dtype))


LLAMA_8B = Llama3(layers=32, width=4096, mlp_width=14_336, micro_batches=32)
LLAMA_70B = Llama3(layers=80, width=8192, mlp_width=28_672, micro_batches=128)
LLAMA_405B = Llama3(layers=126, width=16_384, mlp_width=53_248, micro_batches=1024)
