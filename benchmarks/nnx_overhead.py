"""Host time that `jipu.nnx.jit` adds to `jipu.jit`, beside what `nnx.jit` adds to `jax.jit`.

python -m benchmarks.nnx_overhead
"""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jipu


def objects(layers):
    rngs = nnx.Rngs(0)
    linears = [jipu.stage(2 * i // layers)(nnx.Linear(4, 4, rngs=rngs)) for i in range(layers)]
    model = nnx.Sequential(*linears)
    return model, nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)


def contenders(layers, jit, nnx_jit, value_and_grad):
    """One step on a list of bare arrays, and the same on NNX objects."""

    def step(model, optimizer, x):
        loss, grads = value_and_grad(lambda model, x: jnp.mean(model(x) ** 2))(model, x)
        optimizer.update(model, grads)
        return loss

    graph, state = nnx.split(objects(layers))
    arrays, structure = jax.tree.flatten(state)

    @jit
    def on_arrays(arrays, x):
        merged = nnx.merge(graph, structure.unflatten(arrays))
        loss = step(*merged, x)
        return jax.tree.leaves(nnx.state(merged)), loss

    def call_on_arrays():
        arrays[:], loss = on_arrays(arrays, x)
        return loss

    x = jnp.ones((4, 4))
    return call_on_arrays, functools.partial(nnx_jit(step), *objects(layers), x)


def main():
    jipu.configure(devices=2)
    pipelined = functools.partial(jipu.nnx.value_and_grad, micro_batches=2)
    for layers in (2, 32):
        calls = [
            *contenders(layers, jax.jit, nnx.jit, nnx.value_and_grad),
            *contenders(layers, jipu.jit, jipu.nnx.jit, pipelined),
        ]
        times = [[] for _ in calls]
        for _ in range(200):
            for call, seconds in zip(calls, times, strict=True):
                start = time.perf_counter()
                call().block_until_ready()
                seconds.append(time.perf_counter() - start)
        plain, flax, base, ours = (1e3 * statistics.median(seconds) for seconds in times)
        print(
            f"{layers} layers: nnx.jit adds {flax - plain:.2f} ms to {plain:.2f}; "
            f"jipu.nnx.jit adds {ours - base:.2f} ms to {base:.2f}"
        )


if __name__ == "__main__":
    main()
