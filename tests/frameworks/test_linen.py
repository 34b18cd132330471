"""A Linen `TrainState` step with batch statistics, against a loop with no jipu."""

import jax
import jax.numpy as jnp
import optax
from flax import linen
from flax.training import train_state

import jipu
from tests.oracle import assert_close, device_ids, normal


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        for number in range(2):
            with jipu.stage(number):
                x = linen.BatchNorm(use_running_average=False, momentum=0.9)(linen.Dense(4)(x))
                x = linen.Dropout(0.25, deterministic=False)(jnp.tanh(x))
        return x


class TrainState(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


def plain_loop(f, micro_batches, carry):
    one = jax.value_and_grad(lambda *args: f(*args)[::-1], has_aux=True)

    def looped(params, stats, key, x):
        results = []
        for part in zip(jax.random.split(key, 4), jnp.split(x, 4), strict=True):
            (loss, stats), grads = one(params, stats, *part)
            results.append((loss, grads))
        return stats, jax.tree.map(lambda *values: sum(values) / 4, *results)

    return looped


def test_five_steps_equal_a_plain_loop():
    x, key = normal(0, 16, 4), jax.random.key(0)
    variables = jax.jit(Net().init)(key, x)
    start = TrainState.create(apply_fn=Net().apply, tx=optax.sgd(0.1, 0.9), key=key, **variables)

    def train(jit, value_and_grad):
        @jit
        def step(state, x):
            def loss_fn(params, stats, key, x):
                variables = {"params": params, "batch_stats": stats}
                y, new = state.apply_fn(variables, x, rngs=key, mutable="batch_stats")
                return new["batch_stats"], jnp.mean((y - x) ** 2)

            key, part = jax.random.split(state.key)
            gradient = value_and_grad(loss_fn, micro_batches=4, carry=1)
            stats, (_, grads) = gradient(state.params, state.batch_stats, part, x)
            return state.apply_gradients(grads=grads, batch_stats=stats, key=key)

        state = start
        for number in range(5):
            state = step(state, x + number)
        return state

    trained = train(jipu.jit, jipu.value_and_grad)

    assert_close(trained, train(jax.jit, plain_loop))
    assert [device_ids(each["mean"]) for each in trained.batch_stats.values()] == [[0], [1]]
