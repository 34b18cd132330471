"""Unmarked models for the planner, which can also be cut by hand between their layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jipu
from examples import gpt

OPTIMIZER = optax.adam(1e-4)


@dataclass(frozen=True)
class Model:
    """`stem`, then `layers`, then `head`. Each takes the parameters and the last one's result."""

    name: str
    params: Any  # shapes
    x: jax.ShapeDtypeStruct  # of one micro-batch
    labels: tuple[int, ...]  # their shape
    classes: int
    micro_batches: int
    stem: Callable[..., Array]
    layers: Sequence[Callable[..., Array]]
    head: Callable[..., Array]

    def equal_cuts(self, ipus: int) -> tuple[int, ...]:
        """As many layers on each IPU as on the next. The head goes with the last of them."""
        return tuple(math.ceil(len(self.layers) * ipu / ipus) for ipu in range(1, ipus))

    def loss(self, cuts: Sequence[int], params: Any, x: Array, labels: Array) -> Array:
        """A new stage begins after as many layers as each of `cuts` says."""
        h = self.stem(params, x)
        for index, layer in enumerate([*self.layers, self.head]):
            if index in cuts:
                jipu.stage(1 + cuts.index(index)).begin()
            with jax.named_scope(f"layer_{index}" if index < len(self.layers) else "head"):
                h = layer(params, h)
        return optax.softmax_cross_entropy_with_integer_labels(h, labels).mean()

    def step(self, cuts: Sequence[int] = (), **options: Any) -> Any:
        gradient = jipu.value_and_grad(partial(self.loss, cuts), micro_batches=self.micro_batches)

        def train_step(params: Any, state: Any, x: Array, labels: Array) -> Any:
            loss, gradients = gradient(params, x, labels)
            updates, state = OPTIMIZER.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        return jipu.jit(train_step, jipu.Options(**options), donate_argnums=(0, 1))

    def shapes(self) -> tuple[Any, ...]:
        """The arguments of a step."""
        rows = self.micro_batches * self.x.shape[0]
        x = jax.ShapeDtypeStruct((rows, *self.x.shape[1:]), self.x.dtype)
        labels = jax.ShapeDtypeStruct((rows, *self.labels[1:]), jnp.int32)
        return self.params, jax.eval_shape(OPTIMIZER.init, self.params), x, labels

    def arrays(self) -> tuple[Any, ...]:
        """Seeded arguments of a step."""
        random = np.random.default_rng(0)

        def fill(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            if leaf.dtype == jnp.int32:
                return random.integers(self.classes, size=leaf.shape, dtype=np.int32)
            scale = math.prod(leaf.shape[:-1]) ** -0.5
            return (scale * random.standard_normal(leaf.shape)).astype(leaf.dtype)

        params, state, *batch = self.shapes()
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)
        return jax.tree.map(fill, params), zeros, *map(fill, batch)


def language_model(name: str, config: gpt.Config, rows: int, micro_batches: int) -> Model:
    """GPT-2's architecture: the head is the embedding again."""

    def embed(params: Any, tokens: Array) -> Array:
        return params["embedding"][tokens] + params["positions"]

    def block(index: int, params: Any, h: Array) -> Array:
        return gpt.block(config, params["layers"][index], h, None)

    def head(params: Any, h: Array) -> Array:
        return gpt.layer_norm(config, params["final_norm"], h) @ params["embedding"].T

    params = jax.eval_shape(lambda: gpt.init(config, jax.random.key(0)))
    x = jax.ShapeDtypeStruct((rows, config.context), jnp.int32)
    layers = [partial(block, index) for index in range(config.layers)]
    return Model(name, params, x, x.shape, config.vocabulary, micro_batches, embed, layers, head)


def resnet(
    name: str, blocks: Sequence[int], width: int, images: tuple[int, int], micro_batches: int
) -> Model:
    """Bottleneck blocks, normalized over each micro-batch. `images` is their count and side."""

    def unit(size: int, inputs: int, outputs: int) -> Any:
        return _floats(size, size, inputs, outputs), _floats(outputs), _floats(outputs)

    def convolve(params: Any, x: Array, stride: int = 1) -> Array:
        kernel, scale, shift = params
        layout = "NHWC", "HWIO", "NHWC"
        x = lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout)
        x -= x.mean((0, 1, 2))
        return x * (scale * lax.rsqrt((x * x).mean((0, 1, 2)) + 1e-5)) + shift

    def stem(params: Any, x: Array) -> Array:
        x = jax.nn.relu(convolve(params["stem"], x, 2))
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    def block(index: int, stride: int, params: Any, x: Array) -> Array:
        narrow, spatial, widen, *projection = params["blocks"][index]
        h = jax.nn.relu(convolve(narrow, x))
        h = convolve(widen, jax.nn.relu(convolve(spatial, h, stride)))
        return jax.nn.relu(h + (convolve(projection[0], x, stride) if projection else x))

    def head(params: Any, x: Array) -> Array:
        return x.mean((1, 2)) @ params["head"]

    shapes, layers, channels = [], [], width
    for group, count in enumerate(blocks):
        inner = width << group
        for index in range(count):
            units = [unit(1, channels, inner), unit(3, inner, inner), unit(1, inner, 4 * inner)]
            shapes.append(units if index else [*units, unit(1, channels, 4 * inner)])
            layers.append(partial(block, len(layers), 2 if group and not index else 1))
            channels = 4 * inner
    params = {"stem": unit(7, 3, width), "blocks": shapes, "head": _floats(channels, 1000)}
    rows, side = images
    x = _floats(rows, side, side, 3)
    return Model(name, params, x, (rows,), 1000, micro_batches, stem, layers, head)


def mlp(name: str, widths: Sequence[int], rows: int, micro_batches: int) -> Model:
    def dense(index: int, params: Any, x: Array) -> Array:
        weight, bias = params[index]
        return x @ weight + bias

    def layer(index: int, params: Any, x: Array) -> Array:
        return jax.nn.relu(dense(index, params, x))

    params = [(_floats(m, n), _floats(n)) for m, n in pairwise(widths)]
    layers = [partial(layer, index) for index in range(len(params) - 1)]
    x, head = _floats(rows, widths[0]), partial(dense, -1)
    return Model(name, params, x, (rows,), widths[-1], micro_batches, lambda _, x: x, layers, head)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
