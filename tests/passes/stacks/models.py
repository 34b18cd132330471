"""A model with stacked layers between an embedding and a head, and what tests ask of its shards."""

import jax
import jax.numpy as jnp

import jipu
from tests.oracle import normal


def layer(h, weights):
    return h + jnp.tanh(h @ weights["up"] + weights["bias"]) @ weights["down"]


def scan(stack, h, **settings):
    return jax.lax.scan(lambda h, w: (layer(h, w), None), h, stack, **settings)[0]


def scanned(ids, ipus=None, **settings):
    return jipu.stages(ids, ipus=ipus)(lambda stack, h: scan(stack, h, **settings))


def model(layers_of, layers=8, width=8):
    """The loss, parameters and batch. `layers_of(stack, h)` runs the layers."""

    def loss(params, x):
        return jnp.mean((layers_of(params["layers"], x @ params["in"]) @ params["out"]) ** 2)

    stack = {
        "up": normal(0, layers, width, 2 * width) / 4,
        "bias": normal(1, layers, 2 * width),
        "down": normal(2, layers, 2 * width, width) / 4,
    }
    return (
        loss,
        {"in": normal(3, 4, width), "layers": stack, "out": normal(4, width, 4)},
        normal(5, 8, 4),
    )


def shares(array):
    """By device, the share of `array` that it holds."""
    return {shard.device.id: shard.data.size / array.size for shard in array.addressable_shards}
