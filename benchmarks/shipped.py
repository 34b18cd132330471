"""Training runs that Graphcore configured for MK2, in float16, from shapes alone.

The sizes, cuts and settings are Graphcore's. The models are written here, with dropout, and with a
checkpoint after each layer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jipu

Params = dict[str, Any]

_DROPOUT = 0.1
_MK2 = functools.partial(jipu.Options, target=jipu.targets.MK2, recompute="stage")
_OFF_CHIP: dict[str, Any] = {"offload_optimizer_state": True, "shard_optimizer_state": True}


def half(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float16)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def linear(inputs: int, outputs: int) -> Params:
    return {"w": half(inputs, outputs), "b": half(outputs)}


def scales(width: int) -> Params:
    return {"w": half(width), "b": half(width)}


def block(width: int, hidden: int, attended: int = 0) -> Params:
    attended = attended or width
    layer = {"qkv": linear(width, 3 * attended), "out": linear(attended, width)}
    layer |= {"up": linear(width, hidden), "down": linear(hidden, width)}
    return layer | {"norm1": scales(width), "norm2": scales(width)}


def dense(params: Params, x: Array) -> Array:
    return x @ params["w"] + params["b"]


def norm(params: Params, x: Array) -> Array:
    x -= x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * params["w"] + params["b"]


def dropout(key: Array, x: Array) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - _DROPOUT, x.shape), x / (1 - _DROPOUT), 0)


def attend(key: Array, q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    """With heads of 64 channels."""
    q, k, v = (x.reshape(*x.shape[:2], -1, 64).swapaxes(1, 2) for x in (q, k, v))
    scores = q @ k.mT / 8
    if causal:
        scores = jnp.where(jnp.tri(q.shape[2], dtype=bool), scores, -1e4)
    return jax.lax.collapse((dropout(key, jax.nn.softmax(scores)) @ v).swapaxes(1, 2), 2)


def layer(params: Params, key: Array, h: Array, causal: bool, memory: Array | None) -> Array:
    keys = jax.random.split(key, 4)
    q, k, v = jnp.split(dense(params["qkv"], norm(params["norm1"], h)), 3, -1)
    h += dropout(keys[0], dense(params["out"], attend(keys[1], q, k, v, causal)))
    if memory is not None:
        q = dense(params["query"], norm(params["norm3"], h))
        h += dense(
            params["back"], attend(keys[2], q, *jnp.split(dense(params["kv"], memory), 2, -1))
        )
    hidden = jax.nn.gelu(dense(params["up"], norm(params["norm2"], h)))
    if "gate" in params:
        hidden *= dense(params["gate"], norm(params["norm2"], h))
    return h + dropout(keys[3], dense(params["down"], hidden))


def layers(
    params: Sequence[Params],
    counts: Sequence[int],
    key: Array,
    h: Array,
    causal: bool = False,
    memory: Array | None = None,
) -> Array:
    """`counts` has the number of layers on each IPU."""
    ipus = [ipu for ipu, count in enumerate(counts) for _ in range(count)]
    for number, (own, ipu) in enumerate(zip(params, ipus, strict=True)):
        with jipu.stage(ipu):
            h = layer(own, jax.random.fold_in(key, number), h, causal, memory)
            h = jipu.recomputation_checkpoint(h)
    return h


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.losses.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), labels
    ).mean()


def tied_head(table: Array, h: Array, pieces: int) -> Array:
    return jipu.serialized(lambda rows: h @ rows.T, pieces, out_axes=-1)(table)


def report(
    loss: Callable[..., Array],
    params: Params,
    batch: Sequence[jax.ShapeDtypeStruct],
    rows: int,
    optimizer: optax.GradientTransformation,
    options: jipu.Options,
    state_dtype: Any = jnp.float32,
) -> jipu.Report:
    """Of a step with float16 sums, on micro-batches of so many `rows`."""

    def cast(tree: Any) -> Any:
        return optax.tree.cast(tree, state_dtype)

    def step(params: Params, state: Any, key: Array, *batch: Array) -> Any:
        count = len(batch[0]) // rows
        gradient = jipu.value_and_grad(loss, micro_batches=count, accumulate_dtype=jnp.float16)
        value, gradients = gradient(params, key, *batch)
        updates, state = optimizer.update(cast(gradients), state, cast(params))
        return optax.apply_updates(params, updates), state, value

    state = jax.eval_shape(lambda params: optimizer.init(cast(params)), params)
    key = jax.eval_shape(jax.random.key, 0)
    return jipu.jit(step, options, donate_argnums=(0, 1)).report(params, state, key, *batch)


def bert_large(rows: int = 8) -> jipu.Report:
    def loss(params: Params, key: Array, tokens: Array, masked: Array, labels: Array) -> Array:
        with jipu.stage(0):
            h = norm(params["norm"], params["table"][tokens] + params["positions"][:128])
        h = layers(params["layers"], (3, 7, 7, 7), key, h)
        with jipu.stage(4, ipu=0):
            h = jnp.take_along_axis(h, masked[..., None], axis=1)
            h = norm(params["last"], jax.nn.gelu(dense(params["transform"], h)))
            return cross_entropy(tied_head(params["table"], h, 2), labels)

    params: Params = {"table": half(30522, 1024), "positions": half(512, 1024)}
    params |= {"layers": [block(1024, 4096)] * 24, "transform": linear(1024, 1024)}
    params |= {"norm": scales(1024), "last": scales(1024)}
    size = rows * 2048 * 4
    batch = integers(size, 128), integers(size, 20), integers(size, 20)
    options = _MK2(replicas=4, available_memory_proportion=(0.15, 0.25, 0.25, 0.25), **_OFF_CHIP)
    return report(loss, params, batch, rows, optax.lamb(1e-3, weight_decay=0.01), options)


def gpt2_medium(rows: int = 1) -> jipu.Report:
    def loss(params: Params, key: Array, tokens: Array, labels: Array) -> Array:
        with jipu.stage(0):
            h = params["table"][tokens] + params["positions"]
        h = layers(params["layers"], (0, 3, 3, 3, 3, 4, 4, 4), key, h, causal=True)
        with jipu.stage(8, ipu=0):
            logits = tied_head(params["table"], norm(params["norm"], h), 4)
            return jipu.serialized(cross_entropy, 8, in_axes=1, collect="mean")(logits, labels)

    params: Params = {"table": half(50272, 1024), "positions": half(1024, 1024)}
    params |= {"layers": [block(1024, 4096)] * 24, "norm": scales(1024)}
    batch = [integers(rows * 4096 * 2, 1024)] * 2
    options = _MK2(replicas=2, available_memory_proportion=(0.3, *[0.15] * 7), **_OFF_CHIP)
    return report(loss, params, batch, rows, optax.adamw(1e-4), options)


def vit_base(rows: int = 17) -> jipu.Report:
    def loss(params: Params, key: Array, images: Array, labels: Array) -> Array:
        with jipu.stage(0):
            layout = "NHWC", "HWIO", "NHWC"
            h = jax.lax.conv_general_dilated(
                images, params["patches"], (16, 16), "VALID", dimension_numbers=layout
            )
            first = jnp.broadcast_to(params["class"], (rows, 1, 768))
            h = jnp.concatenate([first, h.reshape(rows, -1, 768)], 1) + params["positions"]
        h = layers(params["layers"], (3, 3, 3, 3), key, h)
        with jipu.stage(3):
            return cross_entropy(dense(params["head"], norm(params["norm"], h[:, 0])), labels)

    params: Params = {"patches": half(16, 16, 3, 768), "class": half(768)}
    params |= {"positions": half(197, 768), "layers": [block(768, 3072)] * 12}
    params |= {"norm": scales(768), "head": linear(768, 1000)}
    batch = half(rows * 30 * 4, 224, 224, 3), integers(rows * 30 * 4)
    options = _MK2(replicas=4, available_memory_proportion=0.3, shard_optimizer_state=True)
    return report(loss, params, batch, rows, optax.sgd(0.01, 0.9), options, jnp.float16)


def mt5_small() -> jipu.Report:
    """Its proportion is not known, so this takes a low one, which favours fitting."""

    def loss(params: Params, key: Array, source: Array, target: Array, labels: Array) -> Array:
        with jipu.stage(0):
            memory, h = params["table"][source], params["table"][target]
        memory = layers(params["encoder"], (0, 8), key, memory)
        h = layers(params["decoder"], (0, 0, 8), key, h, causal=True, memory=memory)
        with jipu.stage(3):
            return cross_entropy(h @ params["head"].T, labels)

    encoder = block(512, 1024, 384) | {"gate": linear(512, 1024)}
    cross = {"query": linear(512, 384), "kv": linear(512, 768), "back": linear(384, 512)}
    params: Params = {"table": half(250112, 512), "head": half(250112, 512)}
    params |= {"encoder": [encoder] * 8, "decoder": [encoder | cross | {"norm3": scales(512)}] * 8}
    options = _MK2(available_memory_proportion=0.1)
    return report(loss, params, [integers(128, 128)] * 3, 1, optax.adamw(1e-4), options)


# Each with the IPUs that overflow under Graphcore's compiler.
OVERFLOWS: dict[str, tuple[Callable[[], jipu.Report], list[int]]] = {
    "BERT-large": (bert_large, []),
    "GPT-2 medium": (gpt2_medium, []),
    "ViT-B/16": (vit_base, []),
    "mT5-small": (mt5_small, [0, 3]),
}
