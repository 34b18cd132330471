"""State that goes from one micro-batch to the next, against a Python loop with no jipu."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from tests.oracle import assert_close, device_ids, normal

PARAMS = [normal(i, 4, 4) for i in range(3)]
X = normal(9, 8, 4)


def start():
    return {"means": [jnp.zeros(4)] * 3, "count": jnp.int32(0), "key": jax.random.key(0)}


def loss(params, state, x):
    """Each backward pass needs the mean that its forward pass saw. All stages read the counter."""
    key, means = state["key"], []
    for number, (w, mean) in enumerate(zip(params, state["means"], strict=True)):
        with jipu.stage(number):
            key, part = jax.random.split(key)
            x = x @ w + 0.1 * state["count"] * jax.random.uniform(part, x.shape)
            means.append(0.5 * mean + 0.5 * x.mean(0))
            x = jnp.tanh(x * (1 + mean) + means[-1] + state["means"][0])
    return {"means": means, "count": state["count"] + 1, "key": key}, jnp.mean(x**2)


def plain_loop(f, params, state, x, count=4):
    one = jax.jit(jax.value_and_grad(lambda *args: f(*args)[::-1], has_aux=True))
    results = []
    for part in jnp.split(x, count):
        (value, state), gradients = one(params, state, part)
        results.append((value, gradients))
    return state, jax.tree.map(lambda *values: sum(values) / count, *results)


@pytest.fixture(scope="module")
def expected():
    return plain_loop(loss, PARAMS, start(), X)


@pytest.mark.parametrize(
    ("schedule", "recompute"),
    [
        ("1f1b", "stage"),
        ("gpipe", "elementwise"),
        ("zero_bubble", "stage"),
        ("sequential", "none"),
        ("auto", jax.checkpoint_policies.dots_saveable),
    ],
)
def test_each_micro_batch_sees_the_state_of_the_one_before(schedule, recompute, expected):
    gradient = jipu.value_and_grad(loss, micro_batches=4, carry=1)
    state = start()

    results = jipu.jit(gradient, jipu.Options(schedule=schedule, recompute=recompute))(
        PARAMS, state, X
    )

    assert_close(results, expected)
    assert [device_ids(mean) for mean in results[0]["means"]] == [[0], [1], [2]]
    assert_close(state, start())


def test_plain_jax_and_vmap_carry_too(expected):
    gradient = jipu.value_and_grad(loss, micro_batches=4, carry=-2)
    lanes = jipu.jit(jax.vmap(gradient, (None, None, 0)))(PARAMS, start(), jnp.stack([-X, X]))

    assert_close(jax.jit(gradient)(PARAMS, start(), X), expected)
    assert_close(jax.tree.map(lambda leaf: leaf[1], lanes), expected)


def test_a_running_mean_of_ones_ends_where_poptorchs_does():
    def f(w, mean, x):
        x = jipu.stage(0)(jnp.multiply)(w, x)
        with jipu.stage(1):
            return 0.9 * mean + 0.1 * x.mean(), x.sum()

    for loop in jipu.pipeline, jipu.grad, jipu.value_and_grad:
        mean, _ = jipu.jit(loop(f, micro_batches=3, carry=1))(1.0, 0, jnp.ones(6))
        assert mean == pytest.approx(0.271) and device_ids(mean) == [1]


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zero_bubble"])
def test_carrying_leaves_the_schedule_and_its_bubble_as_they_are(schedule):
    def report(f, **carry):
        gradient = jipu.grad(f, micro_batches=8, in_axes=(None, None, 0), **carry)
        shapes = (
            jax.ShapeDtypeStruct((256, 256), "float32"),
            jax.ShapeDtypeStruct((256,), "float32"),
        )
        step = jipu.jit(gradient, jipu.Options(schedule=schedule))
        return step.report([shapes[0]] * 4, [shapes[1]] * 4, np.zeros((2048, 256))).schedule

    def f(params, means, x):
        for number, w in enumerate(params):
            with jipu.stage(number):
                x = jnp.tanh(x @ w - means[number])
                means[number] = 0.9 * means[number] + 0.1 * x.mean(0)
        return means, x.sum()

    carried, plain = report(f, carry=1), report(lambda *args: f(*args)[::-1], has_aux=True)

    # The two steps differ only in the work of keeping the means, which the time model counts.
    for own, other in zip(*(sum(each.actions, ()) for each in (carried, plain)), strict=True):
        own, other = map(dataclasses.astuple, (own, other))
        assert own[:4] == other[:4] and own[4:] == pytest.approx(other[4:], rel=0.005)
    assert carried.bubble == pytest.approx(plain.bubble, abs=0.005)


def test_state_that_needs_no_batch_works_with_replicas():
    def f(params, state, x):
        count, vector, counts = state
        with jipu.stage(0):
            vector = jnp.tanh(params[0] @ vector)  # it has a gradient, as in spectral norm
            layer = lambda x, n: (jnp.sin(x + n), n + 1)  # noqa: E731
            x, counts = jax.lax.scan(layer, x @ params[0] * vector + count, counts)
        with jipu.stage(1):
            return (count + 1, vector, counts), jnp.mean(x @ params[1] * count)

    args = PARAMS[:2], (jnp.int32(3), jnp.ones(4), jnp.arange(2)), X
    step = jipu.jit(jipu.value_and_grad(f, micro_batches=4, carry=1), jipu.Options(replicas=2))

    assert_close(step(*args), plain_loop(f, *args))


def test_dropped_delayed_and_overwritten_state_in_a_scan_of_donating_steps():
    def f(params, state, x):
        newest, older, _, frozen = state
        x = jipu.stage(0)(jnp.matmul)(x, params[0])
        with jipu.stage(1):
            x = jnp.tanh(x @ params[1] * frozen + older)
        return (x.mean(0), newest, x.max(), frozen), x.sum()

    def steps(loop, params, state):
        return jax.lax.scan(lambda s, x: loop(params, s, x), state, jnp.stack([X, -X]))

    def first():
        return jnp.ones(4), jnp.zeros(4), jnp.float32(0), jnp.arange(4.0)

    gradient = jipu.value_and_grad(f, micro_batches=4, carry=1)
    expected = steps(lambda *args: plain_loop(f, *args), PARAMS, first())

    step = jipu.jit(lambda *args: steps(gradient, *args), donate_argnums=1)
    assert_close(step(PARAMS, first()), expected)
    dropping = jipu.jit(lambda: gradient(PARAMS, first(), X)[1])
    assert_close(dropping(), jax.tree.map(lambda leaf: leaf[0], expected[1]))


def test_many_tiny_micro_batches_keep_their_order_and_a_file_keeps_the_carry(tmp_path):
    def f(w, last, x):
        x = jipu.stage(0)(jnp.multiply)(w, x)
        with jipu.stage(1):
            return x, x - last

    args = 1.0, jnp.zeros(1), jnp.arange(64.0) ** 2
    compiled = jipu.jit(jipu.pipeline(f, micro_batches=64, carry=1)).compile(*args)
    compiled.save(tmp_path / "step.jipu")

    for step in compiled, jipu.load(tmp_path / "step.jipu"):
        assert_close(step(*args), (args[2][-1:], jnp.diff(args[2], prepend=0)))


def backwards(w, state, x):
    with jipu.stage(0):
        x = x * w + state["mean"]
    with jipu.stage(1):
        return {"mean": x.mean()}, x.sum()


@pytest.mark.parametrize(
    ("f", "keywords", "message"),
    [
        (backwards, {}, r"state\['mean'\] is carried state that stage 0 reads and stage 1 writes"),
        (lambda w, s, x: ({"mean": x.mean()}, x.sum()), {}, "depends on the batch.*replicas=2"),
        (lambda w, s, x: x.sum(), {}, "must return a pair"),
        (lambda w, s, x: (x.sum(), s), {}, "comes in as.*goes out as"),
        (lambda w, s, x: ({"mean": x}, x.sum()), {}, r"goes out as float32 of shape \(2,\)"),
        (lambda w, s, x: ({"mean": 1}, x.sum()), {}, "goes out as int32"),
        (backwards, {"carry": 0}, "both differentiated and carried"),
        (backwards, {"carry": 3}, "has 3 positional"),
        (backwards, {"carry": {"mean": 0}}, "Give the position"),
        (backwards, {"in_axes": (None, 0, 0)}, "cuts argument 1"),
    ],
)
def test_what_cannot_be_carried_is_refused(f, keywords, message):
    with pytest.raises(jipu.Error, match=message) as caught:
        gradient = jipu.grad(f, micro_batches=2, **{"carry": 1} | keywords)
        jipu.jit(gradient, jipu.Options(replicas=2))(1.0, {"mean": jnp.float32(0)}, jnp.ones(4))
    assert "test_carry.py" in str(caught.value)
