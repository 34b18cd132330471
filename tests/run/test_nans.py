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
