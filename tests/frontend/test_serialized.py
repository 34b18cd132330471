import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from tests.oracle import assert_close, normal


def test_pieces_give_the_whole_and_its_gradients():
    w, x = normal(0, 4, 6), normal(1, 8, 4)
    calls = []

    def both(w, x, scale):
        calls.append(w.shape)
        y = jnp.tanh(x @ w) * scale
        return {"y": y, "sum": y.sum(), "mean": y.mean(), "label": "text"}

    collect = {"y": "concat", "sum": "sum", "mean": "mean", "label": "last"}
    pieces = jipu.serialized(both, 3, in_axes=(-1, None), out_axes=1, collect=collect)

    def objective(f, w, x):
        out = f(w, x, scale=2)
        assert out.pop("label") == "text"
        return (out["y"] ** 2).sum() + out["sum"] * out["mean"], out

    gradient = jax.jit(jax.grad(objective, (1, 2), has_aux=True), static_argnums=0)
    assert_close(gradient(pieces, w, x), gradient(both, w, x))
    assert calls == [(4, 2), (4, 6)]


def test_each_piece_has_its_own_key():
    key = jax.random.key(0)
    draws = jipu.serialized(jax.random.normal, 3, collect="stack")(key)
    assert_close(draws, jax.vmap(jax.random.normal)(jax.random.split(key, 3)))


def test_a_language_models_loss_takes_a_quarter_of_the_temporaries():
    def loss(table, h, y):
        return optax.softmax_cross_entropy_with_integer_labels(h @ table.T, y).mean()

    shapes = [((4096, 64), "float32"), ((1024, 64), "float32"), ((1024,), "int32")]
    plain, pieces = (
        jax.jit(jax.value_and_grad(f, (0, 1)))
        .lower(*(jax.ShapeDtypeStruct(*each) for each in shapes))
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
        for f in (loss, jipu.serialized(loss, 8, in_axes=(None, 0, 0), collect="mean"))
    )
    assert pieces <= plain / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jipu.serialized(3, jnp.sum), "3 is not callable"),
        (lambda: jipu.serialized(jnp.sum, 0), "factor is 0"),
        (lambda: jipu.serialized(jnp.sum, 2, collect="max"), "Unknown collect 'max'"),
        (lambda: jipu.serialized(lambda w: w, 2)(jnp.ones(3)), "w is .* does not divide into 2"),
        (lambda: jipu.serialized(lambda w: w, 2, in_axes=1)(jnp.ones(2)), "names axis 1 of w"),
        (lambda: jipu.serialized(lambda w: w, 2)(1.0), "nothing to cut among w"),
        (lambda: jipu.serialized(lambda k: k, 2)(jax.random.PRNGKey(0)), "untyped PRNGKey"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(jipu.Error, match=f"{message}.*\n  at {__file__}"):
        call()
