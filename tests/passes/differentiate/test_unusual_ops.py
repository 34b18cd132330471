"""Kernels, other contractions, complex numbers and a library's own dtypes, inside stages."""

import jax
import jax.numpy as jnp
import pytest
from flax.linen.fp8_ops import fp32_max_grad
from jax import lax
from jax.experimental import pallas

import jipu
from tests.oracle import assert_close, check, device_ids, normal, python_loop

WEIGHTS, X = [normal(0, 8, 8), normal(1, 8, 8)], normal(2, 8, 8)


def two_stages(layer):
    def loss(weights, h):
        for number, w in enumerate(weights):
            with jipu.stage(number):
                h = jnp.tanh(layer(h, w))
        return jnp.mean(h**2)

    return loss


def kernel_matmul(h, w):
    def kernel(h, w, out):
        out[...] = h[...] @ w[...]

    shape = jax.ShapeDtypeStruct((len(h), w.shape[1]), h.dtype)
    return pallas.pallas_call(kernel, shape, interpret=True)(h, w)


@jax.custom_vjp
def by_kernel(h, w):
    return kernel_matmul(h, w)


by_kernel.defvjp(
    lambda h, w: (kernel_matmul(h, w), (h, w)),
    lambda kept, g: (kernel_matmul(g, kept[1].T), kernel_matmul(kept[0].T, g)),
)


def ragged(h, w):
    return lax.ragged_dot(h, jnp.stack([w, w]), jnp.int32([1, len(h) - 1]))


@pytest.mark.parametrize("options", [{"replicas": 2}, {"auto_partition": 2}])
@pytest.mark.parametrize("matmul", [by_kernel, ragged])
def test_other_matmuls_are_cut_between_and_not_recomputed(matmul, options):
    loss = two_stages(matmul)
    loss = jipu.remove_stages(loss) if "auto_partition" in options else loss
    results, report = check(jipu.value_and_grad(loss, micro_batches=4), WEIGHTS, X, **options)

    assert_close(results, python_loop(two_stages(jnp.dot), 4, WEIGHTS, X))
    assert device_ids(results[1][0]) != device_ids(results[1][1])
    again = {op.primitive for op in report.ops if op.phase == "recompute"}
    assert again.isdisjoint({"pallas_call", "ragged_dot_general"})


def test_a_policy_may_keep_what_is_complex():
    loss = two_stages(lambda h, w: jnp.abs(jnp.fft.fft(h @ w) + lax.complex(h, h)))
    step = jipu.value_and_grad(loss, micro_batches=2)
    results, _ = check(step, WEIGHTS, X, recompute=jax.checkpoint_policies.everything_saveable)

    assert_close(results, python_loop(loss, 2, WEIGHTS, X))


@jax.custom_vjp
def observed(state, x):
    """As in Flax's fp8 layers, the state's "gradient" is a statistic of `x`."""
    return x


observed.defvjp(
    lambda state, x: (x, x.max(0)),
    lambda largest, g: (lax.convert_element_type(largest, fp32_max_grad), g),
)


def shared_scale(state, x):
    state = lax.convert_element_type(state, fp32_max_grad)
    for number, factor in enumerate([1, 3, 0.5]):
        with jipu.stage(number):
            x = observed(state, x * factor)
    return x.sum()


@pytest.mark.parametrize("in_a_loop", [True, False])
def test_gradients_of_an_extended_dtype_add_up_its_own_way(in_a_loop):
    gradient = jipu.value_and_grad if in_a_loop else lambda f, **_: jax.value_and_grad(f)
    (_, largest), report = check(gradient(shared_scale, micro_batches=1), X[0], abs(X))

    assert_close(largest, 3 * abs(X).max(0))
    assert report.ipus == 3


@pytest.mark.parametrize("position", [0, 1])
def test_an_extended_dtype_that_enters_a_loop_is_refused(position):
    def loss(*args):
        return sum(lax.convert_element_type(a, "float32").sum() for a in args)

    def step(*args):
        args = [*args[:position], lax.convert_element_type(X, fp32_max_grad), *args[position + 1 :]]
        return jipu.value_and_grad(loss, micro_batches=2, in_axes=(None, None, 0))(*args)

    with pytest.raises(jipu.Error, match=r"as float32.* convert it inside"):
        jipu.jit(step)(X, X, X)
