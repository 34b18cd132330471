"""What tests compare against: plain JAX, and loops that use no jipu."""

import contextlib

import jax
import jax.monitoring
import jax.numpy as jnp
import numpy as np
import optax

import jipu


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 2, dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """The same structure, shapes and dtypes, and the same values up to rounding."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        name = jax.tree_util.keystr(path)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        if jax.dtypes.issubdtype(got.dtype, jax.dtypes.prng_key):
            got, wanted = jax.random.key_data(got), jax.random.key_data(wanted)
        got, wanted = (np.asarray(value).astype(np.complex128) for value in (got, wanted))
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, err_msg=name)


def check(function, *args, tolerance=1e-5, **options):
    """Compares `jipu.jit(function)` with `jax.jit(function)`; returns its results and report."""
    step = jipu.jit(function, jipu.Options(**options))
    results = step(*args)
    assert_close(results, jax.jit(function)(*jax.device_get(args)), tolerance)
    return results, step.report(*args)


def python_loop(loss, micro_batches, params, *batch):
    """The mean loss and gradients over micro-batches, with no jipu."""
    differentiate = jax.jit(jax.value_and_grad(loss))
    parts = zip(*(np.split(np.asarray(leaf), micro_batches) for leaf in batch), strict=True)
    results = [differentiate(params, *part) for part in parts]
    return jax.tree.map(lambda *values: np.mean(values, axis=0), *results)


def training_step(loss, optimizer, micro_batches=4):
    def step(params, state, *batch):
        value, gradients = jipu.value_and_grad(loss, micro_batches=micro_batches)(params, *batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def chain(stages, width=4, batch=8):
    """The loss, parameters and batch of a model with one tanh layer in each stage."""

    def loss(params, x, y):
        for number, layer in enumerate(params):
            with jipu.stage(number):
                x = jnp.tanh(x @ layer["w"] + layer["b"])
        return jnp.mean((x - y) ** 2)

    params = [{"w": normal(i, width, width), "b": normal(i + 50, width)} for i in range(stages)]
    return loss, params, (normal(100, batch, width), normal(101, batch, width))


def device_ids(array):
    return sorted(device.id for device in array.devices())


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that XLA compiles in the block."""
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name", ""))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
