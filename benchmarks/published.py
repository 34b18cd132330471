"""Programs for which Graphcore has published its own compiler's memory use, from shapes alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import jipu
from benchmarks.transformer import Params, Transformer

ON_MK2 = jipu.Options(target=jipu.targets.MK2)


def half(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float16)


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -(labels * jax.nn.log_softmax(logits)).sum(-1).mean()


def sgd(loss: Callable[..., Array]) -> Callable[..., Any]:
    def step(params: Any, *batch: Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients), value

    return step


def mlp(batch: int, training: bool) -> jipu.Report:
    def loss(params: Any, x: Array, labels: Array) -> Array:
        for w, b in params[:-1]:
            x = jax.nn.relu(x @ w + b)
        return cross_entropy(x @ params[-1][0] + params[-1][1], labels)

    params = [(half(m, n), half(n)) for m, n in ((50176, 32), (32, 64), (64, 64))]
    step = jipu.jit(sgd(loss), ON_MK2, donate_argnums=0) if training else jipu.jit(loss, ON_MK2)
    return step.report(params, half(batch, 50176), half(batch, 64))


def cnn(training: bool = False) -> jipu.Report:
    def conv(x: Array, w: Array, stride: int = 1) -> Array:
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=layout)

    def loss(params: Params, x: Array, labels: Array) -> Array:
        x = jax.nn.relu(conv(x, params["stem"], 2))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for first, second in params["blocks"]:
            x = jax.nn.relu(x + conv(jax.nn.relu(conv(x, first)), second))
        return cross_entropy(x.max((1, 2)) @ params["dense"] + params["bias"], labels)

    blocks = [(half(3, 3, 64, 64), half(3, 3, 64, 64))] * 2
    params = {"stem": half(7, 7, 4, 64), "blocks": blocks}
    params |= {"dense": half(64, 1000), "bias": half(1000)}
    step = jipu.jit(sgd(loss), ON_MK2, donate_argnums=0) if training else jipu.jit(loss, ON_MK2)
    return step.report(params, half(1, 224, 224, 4), half(1, 1000))


def two_matmuls() -> jipu.Report:
    shapes = (9000, 7500), (7500, 300), (300, 200)
    operands = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return jipu.jit(lambda a, b, c: (a @ b) @ c, ON_MK2).report(*operands)


@dataclass(frozen=True)
class LanguageModel(Transformer):
    """A float16 transformer with a tied embedding, a checkpoint per layer and float32 Adam."""

    predicted: int = 0  # tokens of each sequence that the head reads; 0 for all
    head_ipu: int | None = None  # by default that of the last layers

    def shapes(self) -> tuple[Any, ...]:
        """The arguments of `train_step`."""
        layer = {}
        for name, shape in self.weight_shapes.items():
            layer |= {name: half(*shape), f"{name}_bias": half(shape[1])}
        for name in ("norm1", "norm2"):
            layer |= {name: half(self.width), f"{name}_bias": half(self.width)}
        params = {"layers": [layer] * self.layers, "embedding": half(self.vocabulary, self.width)}
        wide = jax.tree.map(lambda leaf: leaf.update(dtype=jnp.float32), params)
        rows = self.micro_batches * self.micro_batch_size
        x = jax.ShapeDtypeStruct((rows, self.tokens), jnp.int32)
        y = x.update(shape=(rows, self.predicted or self.tokens))
        return params, jax.eval_shape(_ADAM.init, wide), x, y

    def loss(self, params: Params, x: Array, y: Array) -> Array:
        with jipu.stage(0):
            h = self.embed(params, x)
        for stage, layers in enumerate(self.stages):
            with jipu.stage(stage):
                for index in layers:
                    h = jipu.recomputation_checkpoint(self.layer(params["layers"][index], h))
        last = len(self.cuts)
        with jipu.stage(last) if self.head_ipu is None else jipu.stage(last + 1, ipu=self.head_ipu):
            logits = h[:, : y.shape[1]] @ params["embedding"].T
            return self.criterion(logits.astype(jnp.float32), y)

    def train_step(self, params: Params, opt_state: Any, x: Array, y: Array) -> Any:
        loss, grads = jipu.value_and_grad(self.loss, micro_batches=self.micro_batches)(params, x, y)
        grads = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), grads)
        updates, opt_state = _ADAM.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss


_ADAM = optax.adam(1e-4)
# Stage 0 has only the embedding. BERT predicts 15% of the tokens, 20 at most.
BERT_BASE = LanguageModel(
    layers=12,
    width=768,
    heads=12,
    cuts=(0, 4, 8),
    vocabulary=30522,
    tokens=128,
    predicted=20,
    head_ipu=0,
    micro_batches=16,
    micro_batch_size=32,
)
BERT_OPTIONS = replace(
    ON_MK2, recompute="stage", offload_optimizer_state=True, available_memory_proportion=0.25
)


def bert_base(model: LanguageModel = BERT_BASE) -> jipu.Report:
    return jipu.jit(model.train_step, BERT_OPTIONS, donate_argnums=(0, 1)).report(*model.shapes())


# In bytes. From matmul_size_test.py and resnet_size_test.py in graphcore/tensorflow.
TOTALS = {
    "MLP, inference, batch 2": (lambda: mlp(2, training=False), 12_181_182),
    "MLP, SGD step, batch 1": (lambda: mlp(1, training=True), 7_738_391),
    "CNN, inference, batch 1": (cnn, 25_260_426),
}
# Whether it fits. From tut4_profiling and configs_pretraining.yml in graphcore/examples.
VERDICTS = {"Two float32 matmuls": (two_matmuls, False), "BERT-base": (bert_base, True)}
