import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu

KEY = jax.random.key(0)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_rounding_picks_a_neighbour_and_has_no_bias(dtype):
    exact = np.float32([1 + 2**-12, -3.14159, 2 - 2**-13, 60001.0, 3e-6, -2e-8, 6.1e-5])
    draws = 20_000

    rounded = jax.jit(jipu.stochastic_round, static_argnums=2)(
        KEY, np.tile(exact, (draws, 1)), dtype
    )

    assert rounded.dtype == dtype
    for value, column in zip(exact, np.asarray(rounded).T, strict=True):
        low, high = np.unique(column.astype(np.float64))
        assert low < value < high == np.nextafter(column.min(), column.max())
        assert abs(column.astype(np.float64).mean() - value) < 2 * (high - low) / draws**0.5


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_what_needs_no_rounding_is_kept(dtype):
    info = jnp.finfo(dtype)
    exact = np.float32([0, -1.5, info.max, info.tiny, np.inf, -np.inf, np.nan, 3.4e38]).repeat(64)
    cast = jnp.asarray(exact).astype(dtype)
    tree = {"w": exact, "count": jnp.int32(3), "name": "layer"}

    rounded = jax.tree.map(np.asarray, jipu.stochastic_round(KEY, tree, dtype))

    np.testing.assert_array_equal(np.float32(rounded["w"]), np.float32(cast))
    assert (rounded["count"].dtype, rounded["name"]) == (np.int32, "layer")


def test_leaves_draw_apart_and_the_derivative_is_a_casts():
    x = jnp.full(256, 1 + 2**-11)
    first, second = jipu.stochastic_round(jax.random.PRNGKey(0), [x, x], "float16")
    assert (first != second).any()
    slope = jax.grad(lambda x: jipu.stochastic_round(KEY, 3 * x, "float16").astype("float32"))
    assert slope(1.0) == 3


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((KEY, 1.0, jnp.float32), "Use one of jnp.float16, jnp.bfloat16"),
        ((KEY, 1.0, "half-ish"), "The dtype of stochastic_round"),
        ((np.ones(2), KEY, jnp.float16), "The key of stochastic_round"),
        ((KEY, [1j], jnp.float16), r"tree\[0\] is a complex"),
    ],
)
def test_bad_arguments_are_refused(args, message):
    with pytest.raises(jipu.Error, match=message):
        jipu.stochastic_round(*args)
