"""The shardings and collectives that a report predicts."""

import functools
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P
from jax.lax import with_sharding_constraint as pin

import jipu
from benchmarks import collectives
from jipu.mesh.grid import auto_mesh

ON_FOUR = jipu.Options(mesh=auto_mesh({"stage": 1, "x": 4}), target=jipu.targets.H100)
SQUARE = jax.ShapeDtypeStruct((1024, 1024), "bfloat16")
SIZE = 2 * SQUARE.size


def report(function, specs, *args):
    return jipu.jit(function, ON_FOUR, in_shardings=specs).report(*args)


@pytest.mark.parametrize(
    ("function", "specs", "expected"),
    [
        (lambda a, b: a @ b, (P(), P(None, "x")), {}),
        (lambda a, b: a @ b, (P(None, "x"), P("x")), {"all-reduce": SIZE}),
        (lambda a, b: pin(a @ b, P("x")), (P(None, "x"), P("x")), {"reduce-scatter": SIZE}),
        (lambda a, b: a @ b + b.T @ a.T, (P(None, "x"), P("x")), {"all-reduce": SIZE}),
        (lambda a, b: a @ b, (P("x"), P("x")), {"all-gather": SIZE}),
        (lambda a, b: pin(a + b, P(None, "x")), (P("x"), P("x")), {"all-to-all": SIZE // 4}),
        (lambda a, b: a[b[0].astype(int)], (P("x"), P()), {"all-reduce": SIZE}),
    ],
    ids=["columns", "rows", "scattered", "two sums", "FSDP", "resharded", "look-up"],
)
def test_a_report_has_the_collectives_that_xla_adds(function, specs, expected):
    # A result of an argument's shape would be taken for its next value, and split like it.
    found = report(lambda a, b: function(a, b)[None], specs, SQUARE, SQUARE)

    assert found.collectives == expected


def test_a_mask_is_split_like_the_scores_that_it_is_broadcast_to():
    def loss(mask, scores):
        return jnp.sum(jnp.exp(mask(jnp.tri(1024, dtype=bool), scores)) @ scores)

    masks = lambda keep, x: jnp.where(keep, x, -1e4), lambda keep, x: x + jnp.where(keep, 0, -1e4)
    scores = jax.ShapeDtypeStruct((16, 1024, 1024), "float32")
    where, bias = (
        report(jax.grad(functools.partial(loss, mask)), (P("x"),), scores).memory[0].total
        for mask in masks
    )

    assert where <= 1.1 * bias


def test_integer_labels_leave_the_logits_split():
    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    labels = jax.ShapeDtypeStruct((1024,), "int32")
    found = report(jax.grad(loss), (P(None, "x"), P()), SQUARE, labels)

    assert sum(found.collectives.values()) < SIZE / 16
    assert max(buffer.bytes // buffer.copies for buffer in found.memory[0].buffers) < SIZE


def test_fused_attention_skips_what_a_window_hides_and_refuses_what_cudnn_does():
    def attend(spec=(), head=128, window=None, is_causal=True):
        settings = {"is_causal": is_causal, "local_window_size": window, "implementation": "cudnn"}
        query = jax.ShapeDtypeStruct((1, 32768, 8, head), "bfloat16")
        function = lambda q: jax.nn.dot_product_attention(q, q, q, **settings)  # noqa: E731
        return report(function, (P(*spec),), query)

    assert attend(window=(2047, 0)).flops == pytest.approx(attend().flops / 8, rel=0.04)
    assert attend((None, None, "x")).seconds < attend().seconds / 3
    for wrong in {"spec": (None, "x")}, {"head": 512}, {"window": 4, "is_causal": False}:
        with pytest.raises(jipu.Error, match=r"cuDNN's attention(.|\n)*test_prediction\.py"):
            attend(**wrong)


@pytest.mark.skipif(not find_spec("jax_plugins"), reason="it needs XLA's GPU compiler")
@pytest.mark.parametrize("name", ["FSDP and tensor", "sequence, attention", "experts"])
def test_the_modelled_collectives_are_those_that_xla_compiles(name):
    step, args = collectives.CASES[name].jitted()
    compiled = collectives.compiled_bytes(step.cross_compile(*args))
    errors = collectives.errors(step.report(*args).collectives, compiled)

    assert errors and max(map(abs, errors.values())) < 0.1
