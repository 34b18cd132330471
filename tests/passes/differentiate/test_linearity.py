"""A sum is moved only across ops that are linear."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jipu
from tests.mesh.models import mesh_of
from tests.oracle import assert_close, check


def with_gradient_in(dtype):
    quantised = jax.custom_vjp(lambda w: w)
    quantised.defvjp(lambda w: (w, None), lambda _, g: (g.astype(dtype).astype(g.dtype),))
    return quantised


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        ("int8", [0.75] * 4),
        ("bool", [1, -1, 2, -2]),
        ("float16", [1e5, -1e5, 1, 2]),
        ("float8_e4m3fn", [300, -299, 0, 0]),
        ("bfloat16", [1025, -1024, 0, 0]),
    ],
)
def test_a_narrowing_cast_applies_to_the_sum_over_a_data_axis(dtype, rows, scanned):
    quantised = with_gradient_in(dtype)

    def loss(w, x):
        if scanned:
            return jax.lax.scan(lambda h, w: (h + (x @ quantised(w)).sum(), None), 0.0, w)[0]
        return (x @ quantised(w)).sum()

    gradient = jipu.grad(loss, micro_batches=2)
    args = np.ones((2, 1, 1), "float32"), np.tile(np.float32(rows), 2)[:, None]
    options = jipu.Options(mesh=mesh_of(stage=1, data=4))
    got = jipu.jit(gradient, options, in_shardings=(P(), P("data")))(*args)

    expected = np.float32(jnp.float32(sum(rows)).astype(dtype))
    assert_close(got, np.full((2, 1, 1), expected))


def test_an_integer_result_wraps_before_it_is_summed():
    def loss(w, x):
        return w.sum(), x[0] + x[1]

    gradient = jipu.grad(loss, micro_batches=2, has_aux=True, collect="sum")
    (_, total), _ = check(gradient, jnp.ones(2), jnp.full((4, 20_000), 200, jnp.uint8))

    assert np.all(total == 2 * (400 - 256))
