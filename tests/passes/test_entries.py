"""Code that is moved into a loop must treat each entry as its own, and not as entry 0."""

import jax
import jax.numpy as jnp
import pytest

import jipu
from tests.oracle import assert_close, check, normal

JOINS = {
    "a list": lambda ws: jnp.stack(list(ws)),
    "scalars": lambda ws: jnp.stack([w[0] for w in ws]),
    "a first layer apart": lambda ws: jnp.concatenate([ws[:1], ws[1:] + 1]) * ws,
    "a roll": lambda ws: jnp.roll(ws, 1, 0) * ws,
    "an iota": lambda ws: ws * jnp.arange(4.0)[:, None],
}


@pytest.mark.parametrize("join", JOINS)
def test_each_iteration_of_a_scan_gets_its_own_layer(join):
    def loss(ws, x):
        with jipu.stage(0):
            h = jax.lax.scan(lambda h, w: (h * w + 1, None), x, JOINS[join](ws))[0]
        return jipu.stage(1)(jnp.mean)(h)

    args = normal(0, 4, 2), normal(1, 4, 2)

    results = jipu.jit(jipu.value_and_grad(loss, micro_batches=2))(*args)

    assert_close(results, jax.value_and_grad(loss)(*args))


def test_each_micro_batch_is_fed_its_own_rows():
    def step(w, a, b, c):
        x = jnp.concatenate([a, b]) + c
        return jipu.value_and_grad(lambda w, x: (x @ w).mean(), micro_batches=2)(w, x)

    args = normal(0, 3, 3), normal(1, 2, 3), normal(2, 2, 3), normal(3, 4, 3)

    check(step, *args, target=jipu.targets.H100)
