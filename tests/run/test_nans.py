import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu


def model(x):
    with jipu.stage(0):
        x = x - 1
    with jipu.stage(1, name="logarithm"):
        return jnp.log(x)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("alarm", "word", "value"), [(jax.debug_nans, "nan", 0.0), (jax.debug_infs, "inf", 1.0)]
)
def test_the_alarm_names_the_stage_the_micro_batch_and_the_line(alarm, word, value, replicas):
    function = jipu.pipeline(model, micro_batches=16, in_axes=0)
    step = jipu.jit(function, jipu.Options(replicas=replicas), donate_argnums=0)
    x = jnp.full(16, 3.0).at[11].set(value)
    message = rf"(?s)\({word}\) .* log, stage 1 \(logarithm\).*micro-batch 11.*test_nans.py:13"

    with alarm(True), pytest.raises(FloatingPointError, match=message):
        step(x)

    assert not x.is_deleted()


def test_a_nan_that_reaches_no_result_raises_no_alarm():
    def masked(x):
        y = jipu.stage(0)(jnp.log)(x)
        return jipu.stage(1)(jnp.where)(x > 0, y, 0)

    x = np.float32([-1, 1])
    with jax.debug_nans(True):
        assert jipu.jit(masked)(x).tolist() == jax.jit(masked)(x).tolist() == [0, 0]


def layer(h, w):
    """With a weight of 0 its value is right, but its slope is zero times infinity."""
    return h + 0 * jnp.sqrt(h * w), None


@pytest.mark.parametrize(
    ("weight", "expected"),
    [(-1.0, r"sqrt, stage {} \(forward\)"), (0.0, r"\w+, stage {} \(backward\)")],
    ids=["forward", "backward"],
)
@pytest.mark.parametrize(
    ("reverse", "wrap", "options"),
    [
        (False, lambda f: f, {"working_copies": False}),
        (False, jax.jit, {"working_copies": True}),
        (True, jax.checkpoint, {"recompute": "stage"}),
    ],
    ids=["rolled", "unrolled", "reversed"],
)
def test_the_alarm_in_a_scan_names_the_layer_the_op_and_the_pass(
    weight, expected, reverse, wrap, options
):
    def loss(weights, x):
        with jipu.stages([0, 1]):
            return jax.lax.scan(wrap(layer), x, weights, reverse=reverse)[0].sum()

    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=2), jipu.Options(**options))
    weights = jnp.ones((6, 2)).at[4].set(weight)
    stage, line = int(not reverse), layer.__code__.co_firstlineno + 2
    message = rf"in {expected.format(stage)}, layer 4, micro-batch 0\n  at .*test_nans.py:{line}"

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=message):
        step(weights, jnp.full((2, 2), 2.0))


def test_the_alarm_looks_into_loops_and_branches():
    def function(x):
        def body(i, x):
            return jax.lax.cond(i == 2, jnp.log, jnp.negative, x)

        return jax.lax.fori_loop(0, jnp.int32(x[0] + 5), body, x)

    message = r"in log, stage 0 \(outer\), iteration 2\n"
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=message):
        jipu.jit(function)(-np.ones(1, np.float32))
