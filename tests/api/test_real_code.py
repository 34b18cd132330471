"""Code that was written for `jax.jit` runs as it is, or is told what to change."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jipu
from tests.frameworks.available import needs_nnx, nnx
from tests.mesh.models import mesh_of
from tests.oracle import assert_close, check, device_ids, normal

STACK, X = normal(0, 4, 6, 6), normal(1, 16, 6)
KINDS = [AxisType.Auto, AxisType.Explicit]


def layer(h, w):
    return jnp.tanh(h @ w)


def scan(stack, x, layer=layer):
    return jax.lax.scan(lambda h, w: (layer(h, w), None), x, stack)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_small_results_are_on_the_whole_mesh(kind):
    optimizer = optax.adam(0.1)

    def step(stack, state, x):
        loss = jipu.stages(range(2))(lambda stack, x: (scan(stack, x).mean(),) * 2)
        (value, each), grads = jipu.value_and_grad(loss, has_aux=True, micro_batches=2)(stack, x)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(stack, updates), state, value, each

    args, step = (STACK, optimizer.init(STACK)), jipu.jit(step, donate_argnums=1)
    with jax.set_mesh(mesh := mesh_of(kind, stage=2, data=2)):
        for _ in range(2):
            *args, value, each = step(*args, X)
        assert_close(jnp.exp(value), jnp.exp(each.mean()))
        assert args[1][0].count + 1 == 3
    assert value.sharding == NamedSharding(mesh, P())
    assert args[0].addressable_shards[0].data.shape == (2, 6, 6)


@needs_nnx
@pytest.mark.parametrize("has_mesh", [False, True])
def test_nnx_metrics_compute_outside_the_step(has_mesh):
    @jipu.nnx.jit
    def step(metrics, x):
        metrics.update(values=jipu.stage(1)(jnp.sin)(x))

    with jax.set_mesh(mesh_of(stage=2, data=2) if has_mesh else None):
        metrics = nnx.metrics.Average()
        for _ in range(2):
            step(metrics, X)
        assert_close(metrics.compute(), jnp.sin(X).mean())


def mapped(mesh, spec, body=layer, **keywords):
    return jax.shard_map(body, mesh=mesh, in_specs=(spec, P()), out_specs=spec, **keywords)


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *((kind, how) for kind in KINDS for how in ("constraint", "shard_map")),
        (AxisType.Auto, "unchecked"),
    ],
)
def test_the_models_specs_may_name_the_stage_axis(kind, how):
    mesh, rows = mesh_of(kind, stage=2, data=2), P(("data", "stage"))
    constrain = jax.reshard if kind == AxisType.Explicit else jax.lax.with_sharding_constraint
    centered = lambda h, w: layer(h - h.mean(0), w)  # noqa: E731
    own = (
        layer if how == "constraint" else mapped(mesh, rows, centered, check_vma=how != "unchecked")
    )

    def loss(stack, x):
        stack = stack if kind == AxisType.Explicit else constrain(stack, P("stage"))
        with jipu.stages(range(2)):
            h = scan(stack, constrain(x, rows), lambda h, w: constrain(own(h, w), rows))
        return (h**2).mean()

    gradient = jipu.value_and_grad(loss, micro_batches=2)
    with jax.set_mesh(mesh):
        results = jipu.jit(gradient, in_shardings=(P("stage"), rows))(STACK, X)
        assert_close(results, jax.jit(gradient)(STACK, X))
    assert results[1].addressable_shards[0].data.shape == (2, 6, 6)


def test_a_collective_over_the_stage_axis_is_refused():
    mesh = mesh_of(stage=2, data=2)
    summed = mapped(mesh, P("stage"), lambda h, w: h + jax.lax.psum(h, "stage") @ w)
    with pytest.raises(jipu.Error, match=r"collective over the mesh axis 'stage'.*\n.*real_code"):
        jipu.jit(lambda w, x: summed(x, w), jipu.Options(mesh=mesh)).report(STACK[0], X)


def unmarked(params, x):
    h = x @ params["tied"]
    if isinstance(params["layers"], list):
        for w in params["layers"]:
            h = layer(h, w.astype(h.dtype).T)
    else:
        h = scan(params["layers"], h)
    return h @ params["tied"].T


@pytest.mark.parametrize("layers", [list(STACK), STACK], ids=["list", "stack"])
def test_a_step_with_no_marks_leaves_the_weights_where_they_are(layers):
    params = {"tied": normal(2, 6, 6), "layers": layers}
    gradient = jipu.grad(lambda params, x: unmarked(params, x).mean(), micro_batches=2)
    wanted = jipu.jit(gradient, jipu.Options(auto_partition=2)).compile(params, X).input_shardings
    params = jax.device_put(params, wanted[0])
    assert {i for w in jax.tree.leaves(params["layers"]) for i in device_ids(w)} == {0, 1}

    def halved(params, x):
        return jax.tree.map(lambda w: w / 2, params), optax.tree.norm(params)

    for f in unmarked, jipu.pipeline(unmarked, micro_batches=2), gradient, halved:
        step = jipu.jit(f)
        assert_close(step(params, X), jax.jit(f)(jax.device_get(params), X))
        taken = step.compile(params, X).input_shardings[0]
        assert jax.tree.map(
            lambda a, b: a.device_set == b.device_set, taken, wanted[0]
        ) == jax.tree.map(lambda _: True, taken)
        assert not any("no marks" in note for note in step.report(params, X).notes)


def test_the_report_tells_of_forgotten_marks():
    _, report = check(jipu.pipeline(scan, micro_batches=2), STACK, X)
    assert any("no marks" in note and "jipu.stages" in note for note in report.notes)


@needs_nnx
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: nnx.remat(f)], ids=["plain", "remat"])
def test_an_nnx_submodule_is_named_by_its_path(wrap):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.LayerNorm(6, rngs=rngs)
            self.linear = nnx.Linear(6, 6, dtype=jnp.float16, rngs=rngs)

        def __call__(self, h):
            return h + nnx.relu(self.linear(self.norm(h)))

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.blocks = nnx.List([Block(rngs) for _ in range(4)])

    def loss(net, h):
        for block in net.blocks:
            h = wrap(Block.__call__)(block, h)
        return (h**2).mean()

    net, gradient = Net(nnx.Rngs(0)), jipu.nnx.value_and_grad(loss, micro_batches=2)
    expected = nnx.jit(gradient)(net, X)
    step = jipu.nnx.jit(gradient, jipu.Options(place={"blocks/3": 1}))
    results = step(net, X)

    assert_close(results, expected, 1e-2)
    homes = [
        {i for w in jax.tree.leaves(results[1]["blocks"][n]) for i in device_ids(w)}
        for n in range(4)
    ]
    assert homes == [{0}, {0}, {0}, {1}]
    assert {flow.bytes for flow in step.report(net, X).flows} == {X.nbytes // 2}
    chosen = jipu.nnx.jit(gradient, jipu.Options(auto_partition=2)).report(net, X).chosen
    assert chosen.cuts[0].scope.startswith("blocks/")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    rows: jax.Array
    size: int = dataclasses.field(metadata={"static": True})

    def __post_init__(self):
        if getattr(self.rows, "shape", (self.size,))[0] != self.size:
            raise ValueError("wrong number of rows")


def test_a_batch_that_checks_its_shapes_gets_a_hint():
    step = jipu.jit(jipu.grad(lambda w, batch: (batch.rows @ w).sum(), micro_batches=2))
    with pytest.raises(jipu.Error, match=r"(?s)batch.rows is split.*wrong number.*build the Batch"):
        step(STACK[0], Batch(X, 16))
    with pytest.raises(TypeError, match="dot_general"):  # it fails on the whole batch too
        jipu.grad(lambda w, batch: (batch.rows @ w).sum(), micro_batches=1)(X, Batch(X, 16))


@pytest.mark.parametrize(
    ("make", "pointer"),
    [
        (lambda: jipu.jit(scan, schedule="gpipe"), r"jipu.Options\(schedule='gpipe'\)"),
        (lambda: jipu.jit(scan, micro_batches=4), r"value_and_grad\(f, micro_batches=4\)"),
        (lambda: jipu.Options(micro_batches=4), r"value_and_grad\(f, micro_batches=4\)"),
        (lambda: jipu.Options(replica=4), "Did you mean replicas"),
        (lambda: jipu.Options(target="H100"), "jipu.targets.H100"),
        (lambda: jipu.grad(scan, micro_batches=2, replicas=2), r"jipu.Options\(replicas=2\)"),
    ],
)
def test_a_keyword_in_the_wrong_place_gets_the_right_spelling(make, pointer):
    with pytest.raises(jipu.Error, match=pointer):
        make()
