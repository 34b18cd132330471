"""Finding the state that a function hands on unchanged."""

import jax
import jax.numpy as jnp

import jipu
from tests.oracle import assert_close


def test_a_rule_that_calls_its_own_function_is_traced_a_few_times():
    traces = []

    @jax.custom_vjp
    def squash(x):
        return jnp.tanh(x)

    def forward(x):
        traces.append(x)
        return squash(x), 1 - squash(x) ** 2

    squash.defvjp(forward, lambda slope, gradient: (slope * gradient,))

    def loss(w, state, x):
        return state, squash(w * x).mean()

    w, x = jnp.float32(0.5), jnp.arange(4.0)
    state, gradient = jipu.jit(jipu.grad(loss, micro_batches=2, carry=1))(w, w, x)

    assert len(traces) < 10
    assert_close((state, gradient), (w, jax.grad(lambda w: jnp.tanh(w * x).mean())(w)))
