"""Programs that XLA accepts from `jax.jit`, in forms that jipu's separate programs could break."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jipu
from tests.mesh.models import mesh_of
from tests.oracle import assert_close, normal

CUBE = mesh_of(stage=2, replica=2, model=2)


def by_columns(x):
    return with_layout_constraint(x, Layout((1, 0)))


@pytest.mark.parametrize(
    "options", [{}, {"replicas": 2}, {"recompute": "none"}, {"mesh": CUBE}], ids=str
)
def test_a_layout_constraint_ends_with_its_program(options):
    def loss(w, x):
        h = jipu.stage(0)(lambda: by_columns(jnp.tanh(x @ w[0])))()
        return jipu.stage(1)(lambda: jnp.sum(by_columns(h @ w[1]) ** 2))()

    def step(w, x):
        grads = jipu.grad(loss, micro_batches=2)(w, x)
        return [by_columns(a - 0.01 * b) for a, b in zip(w, grads, strict=True)]

    w, x = [normal(0, 4, 6), normal(1, 6, 5)], normal(2, 8, 4)
    compiled = jipu.jit(step, jipu.Options(**options)).compile(w, x)
    expected = jax.jit(lambda w: step(step(w, x), x))(w)

    assert_close(compiled(compiled(w, x), x), expected)


def test_a_format_in_a_sharding_constraint_ends_with_its_program():
    def f(x):
        place = Format(Layout((1, 0)), NamedSharding(CUBE, P(None, "model")))
        h = jipu.stage(0)(lambda: jax.lax.with_sharding_constraint(2 * x, place))()
        return jipu.stage(1)(lambda: h + 1)()

    x = normal(0, 4, 6)
    assert_close(jipu.jit(f, jipu.Options(mesh=CUBE))(x), 2 * x + 1)


@pytest.fixture
def fake_cudnn(monkeypatch):
    """JAX's own rules for cuDNN's attention, around a kernel that mixes each row and head."""

    def kernel(context, *args, **params):
        def mix(q, k, v, *rest):
            mixed = q * k.sum(1, keepdims=True) + v * (rest[-1] if rest[-1].ndim == 4 else 1)
            return [
                mixed if out.shape == q.shape else jnp.zeros(out.shape, out.dtype)
                for out in context.avals_out
            ]

        return mlir.lower_fun(mix, multiple_results=True)(context, *args)

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    for primitive in cudnn._dot_product_attention_fwd_p, cudnn._dot_product_attention_bwd_p:
        mlir.register_lowering(primitive, kernel, platform="cpu")


def attend(q, **more):
    return jax.nn.dot_product_attention(q, q, q, is_causal=True, implementation="cudnn", **more)


def gradients(layer, mesh=CUBE, batch=P()):  # noqa: B008
    """Returns jipu's gradient and JAX's, with the heads split over the axis "model"."""

    def loss(w, x):
        h = jipu.stage(0)(lambda: layer(jnp.einsum("btd,dnh->btnh", x, w)))()
        return jipu.stage(1)(lambda: jnp.mean(h.astype("float32") ** 2))()

    gradient = jipu.grad(loss, micro_batches=2)
    args = [(x / 4).astype("bfloat16") for x in (normal(0, 8, 4, 8), normal(1, 8, 4, 8))]
    step = jipu.jit(gradient, jipu.Options(mesh=mesh), in_shardings=(P(None, "model"), batch))
    return [np.asarray(each(*args), "float32") for each in (step, jax.jit(gradient))]


def masked(q):
    return attend(q, mask=jnp.ones((1, 1, 4, 4), bool))


def by_hand(q):
    if jax.sharding.get_abstract_mesh().empty:
        return masked(q)
    spec = P(None, None, "model")
    return jax.shard_map(
        masked, in_specs=spec, out_specs=spec, axis_names={"model"}, check_vma=False
    )(q)


@pytest.mark.parametrize(
    ("layer", "layout"),
    [
        (attend, ()),
        (lambda q: jax.lax.scan(lambda q, _: (attend(q), None), q, length=2)[0], ()),
        (by_hand, ()),
        (masked, (mesh_of(stage=2, data=2, model=2), P("data"))),
    ],
)
def test_cudnns_attention_runs_with_replicas_and_a_tensor_axis(fake_cudnn, layer, layout):
    got, expected = gradients(layer, *layout)

    np.testing.assert_allclose(got, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("layer", "obstacle"),
    [
        (masked, "a bias or a mask"),
        (lambda q: attend(jax.lax.cond(q[0, 0, 0, 0] > 0, jnp.sin, jnp.cos, q)), "cond in"),
        (lambda q: attend(q) * jax.random.bernoulli(jax.random.key(0, impl="rbg")), "random keys"),
    ],
)
def test_cudnns_attention_is_refused_where_vmap_would_change_the_stage(fake_cudnn, layer, obstacle):
    with pytest.raises(jipu.Error, match=f"(?s)cannot have {obstacle}.*test_compile.py.*shard_map"):
        gradients(layer)


def doubling(reads_specs):
    def partition(mesh, args, result):
        place = NamedSharding(mesh, result.sharding.spec) if reads_specs else result.sharding
        return mesh, lambda x: 2 * x, place, (place,)

    double = custom_partitioning(lambda x: 2 * x)
    double.def_partition(partition=partition, sharding_rule="... -> ...")
    layer = jax.custom_vjp(lambda x: double(x))
    layer.defvjp(lambda x: (double(x), None), lambda _, g: (double(g),))
    return layer


def test_a_custom_partitioning_within_a_replica_is_right_or_refused():
    got, expected = gradients(doubling(reads_specs=False))

    np.testing.assert_allclose(got, expected, atol=0.02 * np.abs(expected).max())
    with pytest.raises(jipu.Error, match=r"(?s)custom_partitioning within a replica.*shard_map"):
        gradients(doubling(reads_specs=True))


def test_an_embedding_with_replicas_takes_tokens_that_are_split_two_ways():
    def loss(table, tokens):
        return jnp.sum(jnp.tanh(table[tokens]) ** 2)

    gradient, mesh = jipu.grad(loss, micro_batches=4), mesh_of(stage=1, replica=2, data=2, model=2)
    args = normal(0, 8, 8), np.arange(128).reshape(16, 8) % 7
    step = jipu.jit(gradient, jipu.Options(mesh=mesh), in_shardings=(P(), P("data", "model")))

    assert_close(step(*args), jax.jit(gradient)(*args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_batch_is_split_into_micro_batches_that_do_not_divide_its_shards(kind):
    mesh = mesh_of(kind, stage=1, replica=2, data=4)
    rows = jipu.pipeline(lambda w, x: jnp.tanh(x @ w), micro_batches=6)
    w, x = normal(0, 8, 8), normal(1, 48, 8)
    step = jipu.jit(rows, jipu.Options(mesh=mesh), in_shardings=(P(), P("data")))

    assert_close(step(w, x), jnp.tanh(x @ w))


@pytest.mark.parametrize("sizes", [(1, 10**9, 1), (1, 2048, 2048), (4096, 64, 2)])
def test_a_mesh_of_absurd_size_is_refused(sizes):
    with pytest.raises(jipu.Error, match="262,144 or less"):
        jipu.Options(mesh=AbstractMesh(sizes, ("stage", "data", "model")))


def test_a_report_does_not_list_the_devices_of_all_replicas():
    options = jipu.Options(replicas=1 << 16)
    step = jipu.jit(
        jipu.pipeline(jipu.stage(0, ipu=255)(jnp.sin), micro_batches=1 << 16, in_axes=0), options
    )
    tracemalloc.start()
    report = step.report(jax.ShapeDtypeStruct((1 << 16,), "float32"))
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert report.ipus == 1 << 24 and peak < 30 << 20
