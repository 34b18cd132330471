"""What may cross from stage to stage, and how its cotangents come back."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jipu
from tests.oracle import (
    assert_close,
    check,
    device_ids,
    normal,
    python_loop,
    training_step,
)

X = normal(9, 8, 4)


def weights(*names):
    return {name: normal(seed, 4, 4) for seed, name in enumerate(names)}


def test_a_tied_embedding_has_one_gradient_one_state_and_counts_once_in_the_norm():
    def loss(params, tokens):
        with jipu.stage(0):
            h = params["embedding"][tokens]
        with jipu.stage(1):
            h = jnp.tanh(h @ params["w"])
        with jipu.stage(2):
            logits = h @ params["embedding"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    params, tokens = {"embedding": normal(0, 6, 4), "w": normal(1, 4, 4)}, np.arange(8) % 6
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.9))
    step = training_step(loss, optimizer)
    (trained, state, _), report = check(step, params, optimizer.init(params), tokens)

    _, gradients = python_loop(loss, 4, params, tokens)
    scale = 0.01 / np.sqrt(sum(np.sum(g**2) for g in gradients.values()))
    assert_close(trained, {name: params[name] - scale * gradients[name] for name in params})
    assert device_ids(trained["embedding"]) == device_ids(state[1][0].trace["embedding"]) == [0]
    assert any("params['embedding']" in note for note in report.notes)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "sequential", "zero_bubble"])
def test_a_skip_is_sent_directly_and_its_cotangents_are_summed(schedule):
    def loss(params, x):
        with jipu.stage(0):
            skip = jnp.tanh(x @ params["a"])
        with jipu.stage(1):
            h = jnp.tanh(skip @ params["b"])
        with jipu.stage(2):
            h = jnp.tanh(h @ params["c"])
        with jipu.stage(3):
            return jnp.mean(h * skip)

    params = weights("a", "b", "c")
    results, report = check(
        jipu.value_and_grad(loss, micro_batches=8), params, X, schedule=schedule
    )

    assert_close(results, python_loop(loss, 8, params, X))
    forward = {(f.source, f.target): f.bytes for f in report.flows if f.phase == "forward"}
    assert forward == {(0, 1): 16, (1, 2): 16, (2, 3): 16, (0, 3): 16}
    assert {(f.source, f.target) for f in report.flows if f.phase == "backward"} == {
        (target, source) for source, target in forward
    }


def test_values_with_no_cotangent_cross_stages():
    @jipu.stage(0)
    def first(params, x, key):
        h = x @ params["a"]
        return {
            "h": h,
            "mask": h > 0,
            "best": jnp.argmax(h, axis=-1),
            "key": jax.random.fold_in(key, 1),
            "nothing": None,
            "word": "tanh",
            "frozen": jax.lax.stop_gradient(h * 2),
            "unused": jnp.sqrt(h),
        }

    @jipu.stage(1)
    def second(params, carried):
        h = getattr(jnp, carried["word"])(carried["h"] @ params["b"]) * carried["frozen"]
        h = jnp.where(carried["mask"], h, 0) + jax.random.normal(carried["key"], h.shape)
        return jnp.mean(h * carried["best"][:, None] * h)

    step = jipu.value_and_grad(lambda p, *batch: second(p, first(p, *batch)), micro_batches=4)
    (_, gradients), _ = check(step, weights("a", "b", "unused"), X, jax.random.key(0))

    assert np.all(gradients["unused"] == 0)
    assert np.any(gradients["a"] != 0)


def test_no_zero_cotangent_is_multiplied_into_an_infinite_slope():
    def loss(params, x):
        with jipu.stage(0):
            h = x @ params["a"]
            metric = jnp.sqrt(h * 0)
        with jipu.stage(1):
            h, metric = jax.lax.scan(lambda c, m: (c * 2, m + 1), h, metric)
            return jnp.mean(h), metric

    step = jipu.value_and_grad(loss, micro_batches=2, has_aux=True)
    (_, gradients), _ = check(step, weights("a"), X)

    assert np.all(np.isfinite(gradients["a"]))


def test_early_losses_train_their_stages_and_early_metrics_come_back():
    def loss(params, x):
        with jipu.stage(0):
            h = x @ params["a"]
            side = jnp.mean((h @ params["side"]) ** 2)
        with jipu.stage(1):
            main = jnp.mean(jnp.tanh(h @ params["b"]))
        return main + side, {"side": side, "peak": h.max()}

    params = weights("a", "side", "b")
    step = jipu.value_and_grad(loss, micro_batches=4, has_aux=True, collect="mean")
    ((value, metrics), gradients), _ = check(step, params, X)

    assert_close((value, gradients), python_loop(lambda *a: loss(*a)[0], 4, params, X))
    assert np.any(gradients["side"] != 0)
    assert device_ids(metrics["side"]) == device_ids(metrics["peak"]) == [0]


def test_a_masked_loss_summed_over_the_token_count_is_the_full_batch_gradient():
    mask = np.zeros((3, 8), np.float32)
    mask[0, :1] = mask[1, :7] = 1

    def total(params, x, mask, count):
        with jipu.stage(0):
            h = jnp.tanh(x @ params["a"])
        with jipu.stage(1):
            return jnp.sum(jnp.sum((h @ params["b"]) ** 2, axis=-1) * mask) / count

    def step(params, x, mask):
        return jipu.value_and_grad(total, micro_batches=3, reduce="sum")(
            params, x, mask, mask.sum()
        )

    params, x = weights("a", "b"), normal(3, 3, 8, 4)
    results, _ = check(step, params, x, mask)

    assert_close(results, jax.value_and_grad(total)(params, x, mask, 8.0))


def test_bfloat16_gradients_are_summed_in_float32():
    def loss(w, x):
        with jipu.stage(0):
            h = w * x
        with jipu.stage(1):
            return h.sum()

    step = jipu.value_and_grad(loss, micro_batches=512, reduce="sum")
    (value, gradient), _ = check(step, jnp.ones((), jnp.bfloat16), jnp.ones(512, jnp.bfloat16))

    assert gradient.dtype == jnp.bfloat16
    assert float(value) == float(gradient) == 512


def test_a_weight_used_twice_in_a_stage_counts_once_for_each_use_under_zero_bubble():
    def loss(params, x):
        with jipu.stage(0):
            h = jnp.tanh(x @ params["a"])
        with jipu.stage(1):
            h = jnp.tanh(h @ params["b"]) @ params["b"]
        with jipu.stage(2):
            return jnp.mean((h @ params["c"] @ params["c"]) ** 2)

    params = weights("a", "b", "c")
    step = jipu.value_and_grad(loss, micro_batches=4)
    results, report = check(step, params, X, schedule="zero_bubble")

    assert_close(results, python_loop(loss, 4, params, X))
    assert {action.kind for action in report.schedule.actions[1]} == {"F", "B", "W"}


def test_a_weight_penalty_is_computed_where_each_weight_lives():
    def loss(params, x):
        with jipu.stage(0):
            h = jnp.tanh(x @ params["a"])
        with jipu.stage(1):
            error = jnp.mean((h @ params["b"]) ** 2)
        return error + sum(jnp.sum(w**2) for w in params.values())

    _, report = check(jipu.value_and_grad(loss, micro_batches=2), weights("a", "b"), X)

    assert not report.notes


def with_rules(forward, backward):
    """The identity, with these as its rules."""
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (forward(x), None), lambda _, g: (backward(g),))
    return function


@pytest.mark.parametrize("recompute", ["none", "stage"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (with_rules(jnp.positive, lambda g: g + 1), with_rules(jnp.positive, jnp.zeros_like)),
        (with_rules(jnp.round, jnp.positive), jax.lax.stop_gradient),
    ],
    ids=["a backward rule is given zeros", "a forward rule has no cotangent"],
)
def test_custom_rules_run_though_the_next_stage_blocks_the_gradient(first, second, recompute):
    def loss(params, x):
        with jipu.stage(0):
            h = first(x @ params["a"])
        with jipu.stage(1):
            return jnp.mean((second(h) @ params["b"]) ** 2)

    params = weights("a", "b")
    results, _ = check(jipu.value_and_grad(loss, micro_batches=2), params, X, recompute=recompute)

    assert_close(results, python_loop(loss, 2, params, X))
