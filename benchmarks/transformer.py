"""The transformer that the benchmarks run: unrolled pre-norm layers, one parameter dict each.

model = Transformer(layers=12, width=128, cuts=(4, 8))
step = jipu.jit(model.train_step, donate_argnums=(0, 1))
params = model.init()
params, opt_state, loss = step(params, OPTIMIZER.init(params), *model.batch())
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jipu

Params = dict[str, Any]

LEARNING_RATE = 1e-4
OPTIMIZER = optax.adam(LEARNING_RATE)


@dataclass(frozen=True)
class Transformer:
    """With a vocabulary, a language model; without, a regression from vectors to vectors."""

    layers: int = 8
    width: int = 256
    tokens: int = 128
    micro_batches: int = 8
    cuts: tuple[int, ...] = (4,)  # a new stage begins after this many layers
    micro_batch_size: int = 2
    heads: int = 4
    vocabulary: int = 0

    @property
    def stages(self) -> list[range]:
        """The layers of each stage."""
        return [range(*ends) for ends in pairwise((0, *self.cuts, self.layers))]

    @property
    def weight_shapes(self) -> dict[str, tuple[int, int]]:
        """The matrices of one layer."""
        w = self.width
        return {"qkv": (w, 3 * w), "out": (w, w), "up": (w, 4 * w), "down": (4 * w, w)}

    def init(self) -> Params:
        """Seeded NumPy parameters, so that every process and framework starts from the same."""
        random = np.random.default_rng(0)

        def matrix(rows: int, columns: int) -> np.ndarray:
            return random.standard_normal((rows, columns), np.float32) * 0.02

        def new_layer() -> Params:
            layer = {}
            for name, shape in self.weight_shapes.items():
                layer[name] = matrix(*shape)
                layer[f"{name}_bias"] = np.zeros(shape[1], np.float32)
            for name in ("norm1", "norm2"):
                layer[name] = np.ones(self.width, np.float32)
                layer[f"{name}_bias"] = np.zeros(self.width, np.float32)
            return layer

        params: Params = {"layers": [new_layer() for _ in range(self.layers)]}
        if self.vocabulary:
            params["embedding"] = matrix(self.vocabulary, self.width)
            params["head"] = matrix(self.width, self.vocabulary)
        return params

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Seeded inputs and targets for one step."""
        random = np.random.default_rng(1)
        shape = (2, self.micro_batches * self.micro_batch_size, self.tokens)
        if self.vocabulary:
            x, y = random.integers(self.vocabulary, size=shape, dtype=np.int32)
        else:
            x, y = random.standard_normal((*shape, self.width), np.float32)
        return x, y

    def embed(self, params: Params, x: Array) -> Array:
        return params["embedding"][x] if self.vocabulary else x

    def layer(self, params: Params, h: Array) -> Array:
        def dense(name: str, x: Array) -> Array:
            return x @ params[name] + params[f"{name}_bias"]

        def norm(name: str, x: Array) -> Array:
            x -= x.mean(-1, keepdims=True)
            x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
            return x * params[name] + params[f"{name}_bias"]

        qkv = dense("qkv", norm("norm1", h)).reshape(len(h), self.tokens, 3, self.heads, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        scores = q @ k.mT * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(self.tokens, dtype=bool), scores, -jnp.inf))
        h += dense("out", (weights @ v).swapaxes(1, 2).reshape(h.shape))
        return h + dense("down", jax.nn.gelu(dense("up", norm("norm2", h))))

    def head(self, params: Params, h: Array) -> Array:
        return h @ params["head"] if self.vocabulary else h

    def criterion(self, outputs: Array, y: Array) -> Array:
        if self.vocabulary:
            return optax.softmax_cross_entropy_with_integer_labels(outputs, y).mean()
        return jnp.mean((outputs - y) ** 2)

    def forward(self, params: Params, x: Array) -> Array:
        """One micro-batch through the marked stages."""
        with jipu.stage(0):
            h = self.embed(params, x)
        for stage, layers in enumerate(self.stages):
            with jipu.stage(stage):
                for index in layers:
                    h = self.layer(params["layers"][index], h)
        with jipu.stage(len(self.cuts)):
            return self.head(params, h)

    def loss(self, params: Params, x: Array, y: Array) -> Array:
        return self.criterion(self.forward(params, x), y)

    def train_step(
        self, params: Params, opt_state: optax.OptState, x: Array, y: Array
    ) -> tuple[Params, optax.OptState, Array]:
        loss, grads = jipu.value_and_grad(self.loss, micro_batches=self.micro_batches)(params, x, y)
        return *update(params, opt_state, grads), loss

    def infer(self, params: Params, x: Array) -> Array:
        return jipu.pipeline(self.forward, micro_batches=self.micro_batches)(params, x)


@dataclass(frozen=True)
class Scanned(Transformer):
    """The same regression, as a scan over stacked layers in equal stages."""

    def init(self) -> Params:
        return {"layers": jax.tree.map(lambda *each: np.stack(each), *super().init()["layers"])}

    def forward(self, params: Params, x: Array) -> Array:
        with jipu.stages(range(len(self.stages))):
            return self.scan(params, x)

    def scan(self, params: Params, x: Array) -> Array:
        return jax.lax.scan(lambda h, w: (self.layer(w, h), None), x, params["layers"])[0]


def update(
    params: Params, opt_state: optax.OptState, grads: Params
) -> tuple[Params, optax.OptState]:
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


WIDE = Transformer(width=256, tokens=128, micro_batches=8)
NARROW = Transformer(width=32, tokens=16, micro_batches=16)
UNEVEN = Transformer(width=128, tokens=64, micro_batches=8, cuts=(1, 4, 6), vocabulary=2048)
