"""Small dense chains that can be cut by hand or left to the planner."""

import dataclasses

import jax
import jax.numpy as jnp

import jipu
from tests.oracle import normal


def chip(bytes_per_tile):
    return dataclasses.replace(jipu.targets.MK2, tiles=16, bytes_per_tile=int(bytes_per_tile))


def forward(cuts, weights, x):
    for index, weight in enumerate(weights):
        if index in cuts:
            jipu.stage(1 + cuts.index(index)).begin()
        with jax.named_scope(f"net/dense_{index}"):
            x = jnp.tanh(x @ weight)
    return x


def step_of(cuts=(), micro_batches=8, training=True):
    def loss(weights, x):
        return jnp.mean(forward(cuts, weights, x) ** 2)

    def train(weights, x):
        value, gradients = jipu.value_and_grad(loss, micro_batches=micro_batches)(weights, x)
        return [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)], value

    def infer(weights, x):
        return jipu.pipeline(lambda *a: forward(cuts, *a), micro_batches=micro_batches)(weights, x)

    return train if training else infer


def shapes(widths, rows):
    """The arguments of a step: `rows` is for all micro-batches together."""
    sizes = zip((rows, *widths), widths, strict=False)
    x, *weights = (jax.ShapeDtypeStruct(size, jnp.float32) for size in sizes)
    return weights, x


def arrays(widths, rows):
    weights, x = shapes(widths, rows)
    return [normal(i, *weight.shape) for i, weight in enumerate(weights)], normal(99, *x.shape)


def report(function, *args, **options):
    return jipu.jit(function, jipu.Options(**options)).report(*args)


def fullest(report):
    return max(memory.max_tile for memory in report.memory)


def matmul_stages(report):
    return [op.stage for op in report.ops if (op.primitive, op.phase) == ("dot_general", "forward")]
