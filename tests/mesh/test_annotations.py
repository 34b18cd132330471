"""A model keeps the annotations that it has for `jax.jit`, and wrong ones are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jipu
from tests.frameworks.available import needs_nnx, nnx
from tests.mesh import models
from tests.mesh.models import mesh_of
from tests.oracle import assert_close, normal

CUBE = mesh_of(stage=2, data=2, model=2)


def shard_sizes(array):
    return {shard.data.size for shard in array.addressable_shards}


class Block(nn.Module):
    @nn.compact
    def __call__(self, h, _):
        def dense(width, *axes):
            initial = nn.with_logical_partitioning(nn.initializers.lecun_normal(), axes)
            return nn.Dense(width, kernel_init=initial)

        hidden = nn.with_logical_constraint(dense(16, "embed", "mlp")(h), ("batch", "mlp"))
        return h + dense(8, "mlp", "embed")(nn.relu(hidden)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, h):
        axes = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
        with jipu.stages(range(2)):
            return nn.scan(Block, split_rngs={"params": True}, length=4, **axes)()(h, None)[0]


def test_linen_logical_axes():
    rules, x = (("batch", "data"), ("mlp", "model")), normal(0, 8, 8)
    params = jax.jit(Linen().init)(jax.random.key(0), x)
    shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(params), CUBE, rules)
    gradient = jipu.grad(lambda p, x: jnp.mean(Linen().apply(p, x) ** 2), micro_batches=2)

    with jax.set_mesh(CUBE), nn.logical_axis_rules(rules):
        actual, expected = (
            jit(gradient, in_shardings=(shardings, P("data")))(params, np.asarray(x))
            for jit in (jipu.jit, jax.jit)
        )

    assert_close(*jax.device_get((actual, expected)))
    kernel = nn.unbox(actual)["params"]["ScanBlock_0"]["Dense_0"]["kernel"]
    assert shard_sizes(kernel) == {kernel.size // 4}


@needs_nnx
@pytest.mark.parametrize("is_abstract", [False, True])
def test_nnx_partitioning(is_abstract):
    def build():
        initial = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        rngs = nnx.Rngs(0)
        return nnx.List([nnx.Linear(8, 8, kernel_init=initial, rngs=rngs) for _ in range(2)])

    def loss(model, x):
        for number, layer in enumerate(model):
            with jipu.stage(number):
                x = jnp.tanh(layer(x))
        return jnp.mean(x**2)

    gradient, x = jipu.nnx.value_and_grad(loss, micro_batches=2), np.asarray(normal(0, 8, 8))
    with jax.set_mesh(CUBE):
        expected = nnx.jit(gradient)(model := build(), x)
        if is_abstract:
            shapes = nnx.eval_shape(build)
            step = jipu.nnx.jit(gradient).compile(shapes, x)
            initialise = jipu.jit(lambda: nnx.state(build()), out_shardings=step.input_shardings[0])
            actual = step(nnx.merge(nnx.graphdef(shapes), initialise()), x)
        else:
            specs = nnx.get_partition_spec(nnx.state(model))
            actual = jipu.nnx.jit(gradient, in_shardings=(specs, P("data")))(model, x)

    assert_close(*jax.device_get((actual, expected)))
    kernel = actual[1][1]["kernel"].get_raw_value()
    assert shard_sizes(kernel) == {32} and kernel.sharding.device_set == set(CUBE.devices[1].flat)


def test_a_custom_rule_inside_a_shard_map():
    @jax.custom_vjp
    def halved_gradient(x):
        return x

    halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

    def loss(w, x):
        layer = jax.shard_map(halved_gradient, in_specs=P("data"), out_specs=P("data"))
        h = jipu.stage(0)(lambda: layer(x @ w))()
        return jipu.stage(1)(lambda: jnp.sum(layer(h) ** 2))()

    w, x = np.asarray(normal(0, 4, 4)), np.asarray(normal(1, 8, 4))
    with jax.set_mesh(CUBE):
        actual = jipu.jit(jipu.grad(loss, micro_batches=2))(w, x)
    np.testing.assert_allclose(actual, x.T @ (x @ w) / 4, rtol=1e-5, atol=1e-6)


REFUSED = {
    "no stage axis": (mesh_of(data=2, model=2), models.mlp, {}, {}, '"stage"'),
    "names replica": (
        mesh_of(stage=2, replica=2),
        models.constrained("replica"),
        {},
        {},
        "replica",
    ),
    "replicas": (mesh_of(stage=2, replica=2), models.mlp, {"replicas": 4}, {}, "replicas"),
    "too few stages": (mesh_of(stage=1, data=2), models.mlp, {}, {}, "IPU 1"),
    "abstract": (AbstractMesh((2, 2), ("stage", "data")), models.mlp, {}, {}, "AbstractMesh"),
    "does not divide": (
        mesh_of(stage=2, model=3),
        models.mlp,
        {},
        {"in_shardings": (models.TENSOR, None, None)},
        r"params\['bias'\], of shape \(4, 32\), cannot be split",
    ),
    "unknown axis": (CUBE, models.mlp, {}, {"in_shardings": (None, None, P("rows"))}, "x cannot"),
    "no mesh": (None, models.mlp, {}, {"in_shardings": P()}, "there is no mesh"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_input_is_refused_before_anything_is_donated(case):
    mesh, layer, options, keywords, message = REFUSED[case]
    params = jax.device_put(models.parameters(), NamedSharding(CUBE, P()))
    with pytest.raises(jipu.Error, match=message) as caught:
        step = models.step_with(models.loss_with(layer))
        step = jipu.jit(step, jipu.Options(mesh=mesh, **options), donate_argnums=0, **keywords)
        step(params, models.OPTIMIZER.init(params), models.tokens())
    assert "tests/mesh/" in str(caught.value).replace("\\", "/")
    assert not any(w.is_deleted() for w in params.values())


@pytest.mark.parametrize("recompute", ["elementwise", "stage", "none"])
@pytest.mark.parametrize("outer", ["Explicit", "Auto"])
def test_a_layer_may_change_the_types_of_the_axes(outer, recompute):
    mesh = jax.make_mesh((2, 2), ("stage", "data"), (getattr(jax.sharding.AxisType, outer),) * 2)

    def layer(h, w):
        plain = lambda h, w: jnp.tanh(h @ w.T) * jax.nn.silu(h @ w)  # noqa: E731
        if outer == "Auto":
            return jax.sharding.explicit_axes(plain, in_sharding=(P("data"), P()))(h, w), None
        return jax.sharding.auto_axes(plain, out_sharding=P("data"))(h, w), None

    def loss(params, x):
        x, _ = jipu.stage(0)(layer)(x, params["tied"])
        with jipu.stages(range(2)):
            x, _ = jax.lax.scan(layer, x, params["layers"])
        return jnp.mean(layer(x, params["tied"])[0])

    with jax.set_mesh(mesh):
        params = {"tied": normal(0, 4, 4), "layers": normal(1, 4, 4, 4)}
        x, gradient = jax.device_put(normal(2, 8, 4), P("data")), jipu.grad(loss, micro_batches=2)
        step = jipu.jit(gradient, jipu.Options(recompute=recompute))
        assert_close(step(params, x), jax.jit(jax.grad(loss))(params, x))


@pytest.mark.parametrize("where", ["model", "before the loop", "in_shardings", "out_shardings"])
def test_reduced_axes_are_refused(where):
    reduced = P(reduced={"data"})

    def step(w, x):
        inside = lambda w: jax.reshard(w, reduced) if where == "model" else w  # noqa: E731
        w = jax.reshard(w, reduced) if where == "before the loop" else w
        return jipu.grad(lambda w, x: (x @ inside(w)).sum(), micro_batches=2)(w, x)

    given = {where: reduced} if "shardings" in where else {}
    mesh = jax.make_mesh((2, 2), ("stage", "data"), (jax.sharding.AxisType.Explicit,) * 2)
    with pytest.raises(jipu.Error, match=r"reduced mesh axes.*\n.*test_annotations"):
        jipu.jit(step, jipu.Options(mesh=mesh), **given).report(normal(0, 4, 4), normal(1, 4, 4))
