"""`argnums`, `in_axes`, `out_axes` and `reduce_grads`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jipu
from tests.oracle import assert_close, normal

W, V, X = normal(0, 4, 4), normal(1, 4, 4), normal(2, 8, 4)


def loss(x, w, v):
    x = jipu.stage(0)(jnp.matmul)(x, w)
    with jipu.stage(1):
        return jnp.mean(jnp.tanh(x @ v @ w))


@pytest.mark.parametrize("argnums", [(2, 1), (-1, -2)])
def test_argnums_are_jaxs_and_are_passed_whole(argnums):
    gradient = jipu.grad(loss, argnums, micro_batches=4)

    assert_close(jipu.jit(gradient)(X, W, V), jax.grad(loss, (2, 1))(X, W, V))


def test_any_axis_is_cut_and_joined():
    def f(w, x):  # time first
        y = jnp.cumsum(x @ w, axis=0)
        return y.mean(), {"all": y, "means": y.mean(1), "top": y.max()}

    x = normal(3, 3, 8, 4)
    collect, out_axes = {"all": "concat", "means": "stack", "top": "concat"}, {"all": 1}
    out_axes |= {"means": -1, "top": 0}
    gradient = jipu.grad(
        f, (0, 1), True, micro_batches=4, in_axes=(None, -2), out_axes=out_axes, collect=collect
    )

    gradients, aux = jipu.jit(gradient)(W, x)

    expected, whole = jax.grad(f, (0, 1), has_aux=True)(W, x)
    parts = jnp.split(whole["all"], 4, axis=1)
    assert_close((gradients, aux["all"]), (expected, whole["all"]))
    assert_close(aux["means"], jnp.stack([part.mean(1) for part in parts], axis=-1))
    assert_close(aux["top"], jnp.stack([part.max() for part in parts]))


@pytest.mark.parametrize("options", [{"schedule": "zero_bubble"}, {"replicas": 2}])
def test_each_gradient_has_its_own_reduction_even_if_its_weight_is_tied(options):
    gradient = jipu.grad(loss, (1, 2), micro_batches=4, reduce="sum", reduce_grads=("max", None))
    ws, vs = zip(*(jax.grad(loss, (1, 2))(x, W, V) for x in jnp.split(X, 4)), strict=True)
    expected = np.max(ws, axis=0), np.sum(vs, axis=0)

    assert (expected[0] < 0).any()
    assert_close(jipu.jit(gradient, jipu.Options(**options))(X, W, V), expected)
    assert_close(jax.jit(gradient)(X, W, V), expected)


def test_flaxs_fp8_state_and_gradients_equal_the_whole_batchs():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, h):
            for number in range(2):
                with jipu.stage(number):
                    h = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)(h)
            return jnp.mean(h**2)

    x = X.at[2, 0].set(100.0)
    variables = jax.jit(Net().init)(jax.random.key(0), x)

    gradients = jipu.jit(jipu.grad(Net().apply, micro_batches=4))(variables, x)

    assert_close(gradients, jax.jit(jax.grad(Net().apply))(variables, x))
    (state,) = gradients["_overwrite_with_gradient"]["Dense_0"].values()
    assert state["input_amax_history"].max() == 100 and state["output_grad_amax_history"].any()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"argnums": 3}, "has 3 positional"),
        ({"argnums": (1, -2)}, "twice"),
        ({"argnums": "w"}, "Give a position"),
        ({"argnums": None}, "Give a position"),
        ({"in_axes": (2, None, None)}, "axis 2 of x"),
        ({"out_axes": None}, "out_axes holds None"),
        ({"reduce_grads": "min"}, "Unknown reduce_grads"),
        ({"argnums": (1, 2), "reduce_grads": ("max",) * 3}, "does not match"),
        ({"argnums": 0, "in_axes": (0, None, None), "reduce_grads": "max"}, "x is cut"),
        ({"allow_int": True}, "argnums does not name"),
        ({"holomorphic": True}, "real part"),
        ({"has_axu": True}, "no argument 'has_axu'"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises(jipu.Error, match=message):
        jipu.grad(loss, micro_batches=4, **{"argnums": 1} | keywords)(X, W, V)
