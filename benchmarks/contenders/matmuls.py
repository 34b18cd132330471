"""The limit: a step's weight matmuls and nothing else, shared evenly among the devices.

Each weight has one product per micro-batch in inference and three in training, at the step's own
shapes. No operand needs transposing, nothing is accumulated, and no device waits for another.
"""

import jax
import numpy as np
from jax import Array

from benchmarks.contenders import Contender, Job


@jax.jit
def multiply(lefts: list[Array], rights: list[Array], count: int) -> list[Array]:
    """Compute every `left @ right` `count` times."""

    def again(_: int, carry: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        # Feeding one element back makes each product needed, so XLA can neither skip nor hoist it.
        lefts = [a.at[0, 0].set(1e-3 * c[0, 0]) for a, c in zip(*carry, strict=True)]
        return lefts, [a @ b for a, b in zip(lefts, rights, strict=True)]

    zeros = [jax.numpy.zeros((len(a), b.shape[1])) for a, b in zip(lefts, rights, strict=True)]
    return jax.lax.fori_loop(0, count, again, (lefts, zeros))[1]


def products(job: Job, weights: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """The `(m, k, n)` of one micro-batch's products with these weights."""
    rows = job.model.micro_batch_size * job.model.tokens
    forward = [(rows, inputs, outputs) for inputs, outputs in weights]
    backward = [shape for m, k, n in forward for shape in ((m, n, k), (k, m, n))]
    return forward + backward if job.training else forward


def build(job: Job) -> Contender:
    jax.config.update("jax_num_cpu_devices", job.devices)
    model, random = job.model, np.random.default_rng(0)
    groups = [(list(model.weight_shapes.values()), model.layers * model.micro_batches)]
    if model.vocabulary:
        groups.append(([(model.width, model.vocabulary)], model.micro_batches))

    calls = []
    for weights, count in groups:
        shapes = products(job, weights)
        lefts = [random.standard_normal((m, k), np.float32) for m, k, _ in shapes]
        rights = [random.standard_normal((k, n), np.float32) for _, k, n in shapes]
        for index, device in enumerate(jax.devices("cpu")):
            share = len(range(index, count, job.devices))
            calls.append(jax.device_put((lefts, rights, share), device))

    return Contender(lambda: jax.block_until_ready([multiply(*call) for call in calls]), dict)
