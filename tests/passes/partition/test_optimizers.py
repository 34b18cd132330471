"""Any Optax chain gives `jax.jit`'s numbers, and no weight leaves its IPU for the update."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from tests.oracle import assert_close, chain, check, device_ids, training_step

CLIPPED = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(0.5, momentum=0.9))
OPTIMIZERS = {
    "clip_by_global_norm": CLIPPED,
    "MultiSteps": optax.MultiSteps(CLIPPED, every_k_schedule=2),
    "apply_if_finite": optax.apply_if_finite(CLIPPED, 5),
    "multi_transform": optax.multi_transform(
        {"w": optax.sgd(0.5, momentum=0.5), "b": optax.set_to_zero()}, [{"w": "w", "b": "b"}] * 3
    ),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 9)),
    "lamb": optax.lamb(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
}


def sent_outside_the_loop(compiled):
    """The shapes of the arrays that go from IPU to IPU, other than a micro-batch's [2, 16]."""
    return {sent.aval.shape for sent, _ in compiled._plan.transfers()} - {(2, 16)}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_is_exact_and_stays_on_each_weights_ipu(name):
    optimizer = OPTIMIZERS[name]
    loss, params, (x, y) = chain(stages=3, width=16)
    step = training_step(loss, optimizer)
    ours, oracle = jipu.jit(step), jax.jit(step)
    got = wanted = params, optimizer.init(params)
    batches = [x, x * jnp.nan, x] if name == "apply_if_finite" else [x, -x, x]

    for batch in batches:
        got, wanted = ours(*got, batch, y)[:2], oracle(*wanted, batch, y)[:2]
        assert_close(got, wanted, 1e-4)

    assert [{k: device_ids(v) for k, v in layer.items()} for layer in got[0]] == [
        {"w": [stage], "b": [stage]} for stage in range(3)
    ]
    compiled = ours.compile(*got, x, y)
    # Scalars travel, some packed into short vectors; the smallest weight has 16 entries.
    assert all(len(shape) <= 1 and sum(shape) < 16 for shape in sent_outside_the_loop(compiled))
    for leaf, sharding in zip(
        *map(jax.tree.leaves, (got, compiled.input_shardings[:2])), strict=True
    ):
        assert leaf.size == 1 or leaf.sharding == sharding


def test_scalar_weights_stay_on_their_stages():
    def loss(scales, x):
        for number, scale in enumerate(scales):
            with jipu.stage(number):
                x = jnp.tanh(x * scale)
        return x.sum()

    scales = [jnp.float32(value) for value in (0.5, 1.5, 2.5)]
    step = training_step(loss, CLIPPED)
    results = jipu.jit(step)(scales, CLIPPED.init(scales), jnp.arange(4.0))

    assert_close(results, jax.jit(step)(scales, CLIPPED.init(scales), jnp.arange(4.0)))
    assert [device_ids(scale) for scale in results[0]] == [[0], [1], [2]]


def test_master_weights_that_are_cast_before_the_loop_stay_put():
    loss, params, batch = chain(stages=2, width=16)

    def step(params, x, y):
        half = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
        _, gradients = jipu.value_and_grad(loss, micro_batches=4)(half, x, y)
        return jax.tree.map(jnp.subtract, params, gradients), optax.tree.norm(params)

    compiled = jipu.jit(step).compile(params, *batch)
    results = compiled(params, *batch)

    assert_close(results, jax.jit(step)(params, *batch), 1e-2)
    assert [device_ids(layer["w"]) for layer in results[0]] == [[0], [1]]
    assert all(sum(shape) < 16 for shape in sent_outside_the_loop(compiled))


def test_a_check_on_all_gradients_does_not_call_back_when_it_passes():
    loss, params, batch = chain(2)

    def step(params, *batch):
        value, gradients = jipu.value_and_grad(loss, micro_batches=2)(params, *batch)
        return eqx.error_if(gradients, ~jnp.isfinite(value), "The loss is not finite")

    check(step, params, *batch)
