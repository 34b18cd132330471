"""What a report points out about a step that runs."""

import jax
import jax.numpy as jnp
import pytest

import jipu
from tests.oracle import chain

X = jnp.ones((4, 2))


def notes(step, *args):
    return " ".join(jipu.jit(step).report(*args).notes)


def dropout(key, x):
    return x * jax.random.bernoulli(key, 0.5, x.shape)


@pytest.mark.parametrize(
    ("axis", "count", "noted"), [(None, 2, True), (0, 2, False), (None, 1, False)]
)
def test_a_key_that_all_micro_batches_share(axis, count, noted):
    step = jipu.pipeline(dropout, micro_batches=count, in_axes=(axis, 0))
    line = f"same key at test_notes.py:{dropout.__code__.co_firstlineno + 1}"
    assert (line in notes(step, jax.random.key(0), X)) == noted


def test_stages_that_are_numbered_from_one():
    step = jipu.pipeline(jipu.stage(1)(jnp.sin), micro_batches=2, in_axes=0)
    assert "is on IPU 0." in notes(step, X)


def test_jaxs_own_grad_does_not_overlap():
    loss, params, batch = chain(2)
    assert "jipu.value_and_grad" in notes(jax.grad(loss), params, *batch)
    assert notes(jipu.value_and_grad(loss, micro_batches=2), params, *batch) == ""


def test_a_stage_is_listed_with_the_line_of_its_mark():
    def layer(x):
        return x * 2

    def model(x):
        with jipu.stage(0):
            x = layer(x)
        return jipu.stage(1)(layer)(x)

    report = jipu.jit(jipu.pipeline(model, micro_batches=2, in_axes=0)).report(X)
    first = model.__code__.co_firstlineno
    assert [stage.source for stage in report.stages] == [f"{__file__}:{first + n}" for n in (1, 3)]


@pytest.mark.parametrize(("count", "noted"), [(4, True), (1, False)])
def test_a_batch_that_is_closed_over(count, noted):
    step = jipu.pipeline(lambda key: dropout(key, X), micro_batches=count, in_axes=0)
    assert ("No array is cut" in notes(step, jax.random.key(0))) == noted
    assert notes(jipu.pipeline(dropout, micro_batches=count, in_axes=0), jax.random.key(0), X) == ""
