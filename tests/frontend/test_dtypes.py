"""Sums and means do not overflow, and weak types stay weak."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from tests.oracle import assert_close


@pytest.mark.parametrize("jit", [jax.jit, jipu.jit])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "uint32", "float16"])
def test_a_mean_of_the_largest_value_is_that_value(jit, dtype):
    largest = {"bool": True, "float16": 65504}.get(dtype) or np.iinfo(dtype).max
    x = np.full(4, largest, dtype)
    mean = jit(jipu.pipeline(jnp.max, micro_batches=4, in_axes=0, collect="mean"))(x)

    assert_close(mean, np.asarray(largest, "float16" if dtype == "float16" else "float32"))


def test_a_sum_of_small_integers_is_as_wide_as_jaxs():
    x = jnp.full(4, 127, "int8")
    total = jipu.jit(jipu.pipeline(jnp.max, micro_batches=4, in_axes=0, collect="sum"))(x)

    assert_close(total, jnp.int32(508))


def test_a_weak_batch_and_weak_results_stay_weak():
    def f(x):
        return x * jnp.bfloat16(2), x, 0.5

    scaled, *weak = jipu.jit(jipu.pipeline(f, micro_batches=2, in_axes=0))(jnp.full(4, 3.0))

    assert_close(scaled, jnp.full(4, 6, jnp.bfloat16))
    assert [(x * jnp.bfloat16(1)).dtype for x in weak] == [jnp.bfloat16] * 2


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: jipu.pipeline(f, micro_batches=1, in_axes=0)]
)
def test_a_scan_across_stages_keeps_weak_types(wrap):
    def trip(h, _):
        return jipu.stage(1)(jnp.cos)(jipu.stage(0)(jnp.sin)(h)), 0.5

    ys = jipu.jit(wrap(lambda x: jax.lax.scan(trip, x, length=1)[1]))(jnp.ones(2))

    assert_close(ys * jnp.bfloat16(1), jnp.bfloat16([0.5]))


def test_a_sum_of_integers_narrower_than_a_byte():
    step = jipu.pipeline(lambda x: x.astype("int4"), micro_batches=4, in_axes=0, collect="sum")

    assert_close(jipu.jit(step)(jnp.full(4, 7)), jnp.int32([28]))
