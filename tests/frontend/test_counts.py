"""By default, a sum that is divided by a count is divided by the whole batch's count."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jipu
from tests.frameworks.available import needs_nnx, nnx
from tests.oracle import assert_close, device_ids, normal, python_loop

WEIGHTS, X = [normal(0, 3, 3), normal(1, 3, 3)], normal(2, 8, 4, 3)
# Token 0 is padding, and the second of four micro-batches has nothing else.
TOKENS = np.array([[1, 2, 1, 2], [2, 1, 1, 0], [0] * 4, [0] * 4, *[[1, 0, 0, 0], [2, 2, 0, 0]] * 2])


def losses(ws, x):
    return jipu.stage(1)(jnp.dot)(jnp.tanh(jipu.stage(0)(jnp.dot)(x, ws[0])), ws[1]).sum(-1) ** 2


def ratio(ce, mask):
    return (ce * mask).sum() / mask.sum()


def chunked(ce, mask):
    def add(sums, chunk):
        return (sums[0] + (chunk[0] * chunk[1]).sum(), sums[1] + chunk[1].sum()), None

    return jnp.divide(*jax.lax.scan(add, (0.0, 0), (ce, mask))[0])


def divided_in_chunks(ce, mask):
    count = mask.sum()
    add = lambda total, c: (total + (c[0] * c[1]).sum() / jnp.maximum(count, 1), None)  # noqa: E731
    return jax.lax.scan(add, 0.0, (ce.T, mask.T))[0]


def in_pieces(ce, mask):
    sums = jipu.serialized(lambda c, m: ((c * m).sum(), m.sum()), 2, in_axes=1, collect="sum")
    return jnp.divide(*sums(ce, mask))


def by_class(ce, t):
    sums = (jax.ops.segment_sum(x.ravel(), t.ravel(), 3) for x in (ce, jnp.ones_like(ce)))
    return jnp.divide(*sums).mean()


def weighted_ratios(ce, t):
    ones, twos = (t == 1).sum(), (t == 2).sum()
    return (ratio(ce, t == 1) * ones + 2 * ratio(ce, t == 2) * twos) / (ones + twos)


EXACT = {
    "plain": lambda ce, t: ratio(ce, t > 0),
    "where": lambda ce, t: ce.mean(where=t > 0),
    "average": lambda ce, t: jnp.average(ce, weights=jnp.array([0, 0.5, 2.0])[t]),
    "maximum": lambda ce, t: (ce * (t == 1))[:, 2].sum() / jnp.maximum((t == 1)[:, 2].sum(), 1),
    "epsilon": lambda ce, t: jnp.vdot(ce, t) / (t.sum() + 0.5),
    "reciprocal": lambda ce, t: (ce * t).sum() / 2 * jnp.reciprocal(1.0 * jnp.count_nonzero(t)),
    "root": lambda ce, t: (ce * t).sum() / jnp.sqrt(t.sum()),
    "means": lambda ce, t: (ce * t).mean() / (t.mean() + 0.1),
    "means by hand": lambda ce, t: (ce * t).sum() / len(t) / (t.sum() / len(t)),
    "weights first": lambda ce, t: (ce * (t / t.sum())).sum(),
    "weights of mean one": lambda ce, t: (ce * (t / t.mean())).mean(),
    "selected weights": lambda ce, t: (ce * jnp.where(t > 0, 1 / (t > 0).sum(), 0)).sum(),
    "several": lambda ce, t: ratio(ce, t == 1) - 0.3 * ratio(ce**2, t == 2) + ce.mean() + 1,
    "weighted ratios": weighted_ratios,
    "a constant term": lambda ce, t: ((ce * t).sum() + 5) / t.sum(),
    "guarded": lambda ce, t: jnp.where(t.sum() > 9, (ce * t).sum() / jnp.clip(t.sum(), 1), 0),
    "cond": lambda ce, t: jax.lax.cond((n := t.sum()) > 0, lambda: (ce * t).sum() / n, lambda: 0.0),
    "jit": lambda ce, t: jax.jit(ratio)(ce.ravel(), t.ravel()),
    "checkpoint": lambda ce, t: jax.checkpoint(ratio)(ce, t),
    "by position": lambda ce, t: ((ce * t).sum(0) / t.sum(0)).mean(),
    "by class": by_class,
    "by example": lambda ce, t: ((ce * t).sum(-1) / jnp.maximum(t.sum(-1), 1)).mean(),
    "by example, mapped": lambda ce, t: jax.lax.map(lambda x: ratio(*x), (ce, t + 1)).mean(),
    "by group": lambda ce, t: jax.vmap(ratio)(
        ce.reshape(-1, 4), t.ravel().reshape(-1, 4) + 1
    ).mean(),
    "by example, time first": lambda ce, t: (
        (ce * t).sum(1) / (t.T.ravel() + 1).reshape(4, -1).sum(0)
    ).mean(),
    "valid examples": lambda ce, t: ratio(jax.vmap(ratio)(ce, t + 1), t.any(-1)),
    "chunks of positions": lambda ce, t: chunked(ce.T, t.T),
    "chunks of tokens": lambda ce, t: chunked(ce.reshape(-1, 2), t.reshape(-1, 2)),
    "divided in chunks": divided_in_chunks,
    "serialized": in_pieces,
}


def loss_of(reduction):
    return lambda ws, x, tokens: reduction(losses(ws, x), tokens)


def whole_batch(loss, *args, **keywords):
    return jax.jit(jax.value_and_grad(loss, **keywords))(*args)


@pytest.mark.parametrize("name", EXACT)
def test_the_loss_is_the_whole_batchs(name):
    loss = loss_of(EXACT[name])
    gradients = [jipu.value_and_grad(loss, micro_batches=count) for count in (4, 8)]
    every = jax.jit(lambda *args: [f(*args) for f in (jax.value_and_grad(loss), *gradients)])
    expected, *results = every(WEIGHTS, X, TOKENS)
    step = jipu.jit(gradients[0])

    assert_close(results, [expected] * 2)
    if name != "by example, mapped":
        assert not any("divides" in note for note in step.report(WEIGHTS, X, TOKENS).notes)
    if name in ("several", "cond", "checkpoint", "by class", "divided in chunks", "serialized"):
        assert_close(pipelined := step(WEIGHTS, X, TOKENS), expected)
        assert list(map(device_ids, pipelined[1])) == [[0], [1]]


@pytest.mark.parametrize("layout", ["replicas", "target", "auto_partition", "Auto", "Explicit"])
def test_a_metric_is_the_whole_batchs_in_any_layout(layout):
    def loss(ws, x, tokens):
        ce = (jipu.remove_stages(losses) if layout == "auto_partition" else losses)(
            ws, x.swapaxes(0, 1)
        )
        return ratio(ce, tokens > 0), {
            "accuracy": ratio(ce < 0.1, tokens > 0),
            "twos": ratio(tokens == 2, tokens > 0),
        }

    args, shardings = (WEIGHTS, X.swapaxes(0, 1), TOKENS), None
    options = {layout: jipu.targets.H100 if layout == "target" else 2}
    if layout in ("Auto", "Explicit"):
        types = (getattr(jax.sharding.AxisType, layout),) * 2
        options = {"mesh": jax.make_mesh((2, 2), ("stage", "data"), types)}
        shardings = P(), P(None, "data"), P("data")
    gradient = jipu.value_and_grad(
        loss, 0, True, micro_batches=4, in_axes=(None, 1, 0), collect="mean"
    )
    step = jipu.jit(gradient, jipu.Options(**options), in_shardings=shardings)

    assert_close(step(*args), whole_batch(loss, *args, has_aux=True))


@pytest.mark.parametrize(
    "reduction",
    [
        lambda ce, t: (ce * t).sum() / (ce + t).sum(),
        lambda ce, t: jnp.sqrt(ratio(ce, t + 1)),
        lambda ce, t: (ce[:, 0] / (t[:, :1] == t[:, 0]).sum(0)).mean(),
        lambda ce, t: (ce * (t - t.mean()) / (t.std() + 1)).mean(),
        lambda ce, t: (ce[0] * t[0]).sum() / (t[0].sum() + 1),
        lambda ce, t: jax.lax.map(lambda x: ratio(*x), (ce.T, t.T + 1)).mean(),
    ],
)
def test_what_cannot_be_the_whole_batchs_is_the_mean_and_is_noted(reduction):
    loss = loss_of(reduction)
    step, mean = (
        jipu.jit(jipu.value_and_grad(loss, micro_batches=4, reduce=r)) for r in (None, "mean")
    )

    assert_close(step(WEIGHTS, X, TOKENS), python_loop(loss, 4, WEIGHTS, X, TOKENS))
    assert any(
        "test_counts.py" in note and "divides" in note
        for note in step.report(WEIGHTS, X, TOKENS).notes
    )
    assert not any("divides" in note for note in mean.report(WEIGHTS, X, TOKENS).notes)


def test_mean_keeps_each_micro_batchs_count():
    loss, args = loss_of(ratio), (WEIGHTS, X, TOKENS + 1)
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=4, reduce="mean"))
    assert_close(step(*args), python_loop(loss, 4, *args))


def test_state_and_nonlinear_metrics_keep_each_micro_batchs_ratio():
    def loss(ws, state, x, tokens):
        value = ratio(losses(ws, x), tokens)
        return value, (value, [value, jnp.exp(value)])

    gradient = jipu.value_and_grad(loss, has_aux=True, micro_batches=2, carry=1)
    state, ((value, (shares, perplexities)), _) = jipu.jit(gradient)(WEIGHTS, 0.0, X, TOKENS)
    own = jnp.array([loss_of(ratio)(WEIGHTS, X[at], TOKENS[at]) for at in np.s_[:4, 4:]])

    assert_close([state, perplexities, shares.mean()], [own[1], jnp.exp(own), value])


@pytest.mark.parametrize("is_carried", [False, True])
def test_a_random_mask_is_counted_as_it_is_drawn(is_carried):
    def loss(ws, key, x):
        mask = jax.random.bernoulli(key, 0.5, x.shape[:2])
        result = ratio(losses(ws, x), mask), mask
        return (jax.random.fold_in(key, 1), result) if is_carried else result

    keywords = {"carry": 1} if is_carried else {}
    gradient = jipu.grad(loss, has_aux=True, micro_batches=4, collect="concat", **keywords)
    results = jipu.jit(gradient, jipu.Options(replicas=2))(WEIGHTS, jax.random.key(0), X)
    gradients, mask = results[1] if is_carried else results

    assert_close(gradients, whole_batch(loss_of(ratio), WEIGHTS, X, np.asarray(mask))[1])


def test_a_teacher_that_makes_the_mask_stays_on_its_stages():
    def model(ws, x):
        with jipu.stages(range(2)):
            return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, ws)[0].sum(-1)

    def loss(ws, teacher, x):
        return ratio(model(ws, x), model(teacher, x) > 0)

    args = normal(0, 2, 3, 3), normal(1, 2, 3, 3), X
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=4, in_axes=(None, None, 0)))

    assert_close(step(*args), whole_batch(loss, *args))
    assert step.compile(*args).input_shardings[1].shard_shape((2, 3, 3)) == (1, 3, 3)


def test_a_ratio_in_a_placed_layer_stays_in_its_stage():
    def loss(ws, x, tokens):
        total = 0
        for number, w in enumerate(ws):
            with jax.named_scope(f"layer{number}"):
                total += ratio((x := x @ w).sum(-1), tokens)
        return total + (x**2).mean()

    options = jipu.Options(place={"layer0": 0, "layer1": 1}, strict_stages=True)
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=4), options)
    assert_close(step(WEIGHTS, X, TOKENS), whole_batch(loss, WEIGHTS, X, TOKENS))


def test_equinox():
    def loss(*args):
        return (value := loss_of(ratio)(*args)), {"twice": 2 * value}

    gradient = jipu.equinox.filter_value_and_grad(loss, micro_batches=4, has_aux=True)
    results = jipu.equinox.filter_jit(gradient)(WEIGHTS, X, TOKENS)
    assert_close(results, whole_batch(loss, WEIGHTS, X, TOKENS, has_aux=True))


@needs_nnx
def test_nnx():
    def loss(model, x, tokens):
        logits = model(x)
        ce = optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
        return ratio(ce, tokens > 0), ratio(logits.argmax(-1) == tokens, tokens > 0)

    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    expected = nnx.value_and_grad(loss, has_aux=True)(model, X, TOKENS)
    gradient = jipu.nnx.value_and_grad(loss, micro_batches=4, has_aux=True)
    assert_close(jipu.nnx.jit(gradient)(model, X, TOKENS), expected)
