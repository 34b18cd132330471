"""NNX steps, moved to jipu by swapping two names, against a loop of Flax's own transforms."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jipu
from tests.oracle import assert_close, compilations, device_ids, normal

X, LABELS = normal(0, 16, 4), jnp.arange(16) % 4
PIPELINED = functools.partial(jipu.nnx.value_and_grad, micro_batches=4)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.LoRALinear(4, 4, lora_rank=2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = Block(rngs), jipu.stage(1)(Block(rngs))

    def __call__(self, x):
        return self.last(self.first(x))


def loss_fn(model, batch):
    logits = model(batch["x"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), logits


def plain_loop(f, **keywords):
    """`nnx.value_and_grad` on one micro-batch after another."""
    one = nnx.jit(nnx.value_and_grad(f, **keywords))

    def looped(model, batch):
        parts = [jax.tree.map(lambda a, i=i: a[4 * i : 4 * i + 4], batch) for i in range(4)]
        results, grads = zip(*(one(model, part) for part in parts), strict=True)
        losses, aux = zip(*results, strict=True)
        return (sum(losses) / 4, jnp.concat(aux)), jax.tree.map(lambda *g: sum(g) / 4, *grads)

    return looped


def train(jit, value_and_grad, wrt=nnx.Param, loss=loss_fn, make=Net, steps=5):
    model = make(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=wrt)
    metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))

    @jit
    def step(model, optimizer, metrics, batch):
        gradient = value_and_grad(loss, has_aux=True, argnums=nnx.DiffState(0, wrt))
        (value, logits), grads = gradient(model, batch)
        metrics.update(loss=value, logits=logits, labels=batch["label"])
        optimizer.update(model, grads)

    for number in range(steps):
        step(model, optimizer, metrics, {"x": X + number, "label": LABELS})
    return model, (jax.tree.leaves(nnx.state((model, optimizer))), metrics.compute())


@pytest.mark.parametrize("wrt", [nnx.Param, nnx.LoRAParam])
def test_five_steps_equal_a_plain_loop(wrt):
    model, results = train(functools.partial(jipu.nnx.jit, donate_argnums=(0, 1)), PIPELINED, wrt)

    assert_close(results, train(nnx.jit, plain_loop, wrt)[1])
    assert model.last.dropout.rngs.count[...] == 20
    for number, block in enumerate((model.first, model.last)):
        arrays = jax.tree.leaves(nnx.state(block, (nnx.Param, nnx.BatchStat)))
        assert {tuple(device_ids(array)) for array in arrays} == {(number,)}


class Scanned(nnx.Module):
    """Flax's inner transforms hand all state back, whether or not it has changed."""

    def __init__(self, rngs):
        def layer(rngs):
            return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.25, rngs=rngs))

        self.layers = nnx.vmap(lambda key: layer(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.head = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
        self.rngs = rngs

    def __call__(self, x):
        x = x + self.rngs.normal(x.shape)
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)
        with jipu.stage(1):
            return nnx.remat(lambda head, x: head(x))(self.head, x + self.rngs.normal(x.shape))


@pytest.mark.parametrize("wrt", [nnx.Param, nnx.LoRAParam])
def test_scanned_layers_and_a_stream_that_stages_share_work_with_replicas(wrt):
    jit = jipu.nnx.jit(jipu.Options(replicas=2))

    _, results = train(jit, PIPELINED, wrt, make=Scanned, steps=2)

    assert_close(results, train(nnx.jit, plain_loop, wrt, make=Scanned, steps=2)[1])


@pytest.mark.parametrize("ids", [[0, 1], [0, 1, 1, 1]])
def test_stacked_layers_carry_their_statistics_and_streams(ids):
    class Stacked(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 4))

        def __call__(self, x):
            with jipu.stages(ids):
                return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)

    model, results = train(jipu.nnx.jit, PIPELINED, make=Stacked, steps=2)

    assert_close(results, train(nnx.jit, plain_loop, make=Stacked, steps=2)[1], 1e-4)
    shards = model.layers.norm.mean[...].addressable_shards
    assert {shard.device.id: shard.data.size for shard in shards} == {0: 8, 1: 8}


def test_other_objects_are_passed_whole_and_updated():
    def loss(x, model, teacher, calls, *, rngs):
        calls[...] += 1
        return jnp.mean((model(x + rngs.normal(x.shape)) - teacher(x)) ** 2)

    def objects():
        models = [nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2)]
        return (*models, nnx.Variable(0)), nnx.Rngs(2)

    (args, rngs), (plain, plain_rngs) = objects(), objects()
    results = jipu.nnx.jit(PIPELINED(loss, argnums=1))(X, *args, rngs=rngs)

    one = nnx.value_and_grad(lambda *args: loss(*args[:-1], rngs=args[-1]), argnums=1)
    expected = [nnx.jit(one)(x, *plain, plain_rngs) for x in jnp.split(X, 4)]
    assert_close(results, jax.tree.map(lambda *values: sum(values) / 4, *expected))
    assert args[2][...] == 4 and rngs.default.count[...] == 4


def test_jit_has_nnxs_reference_semantics_and_compiles_once():
    @jipu.nnx.jit(static_argnames="name")
    def step(model, same, name):
        assert model is same
        model.bias[...] += 1
        setattr(model, name, nnx.Variable(model.bias[...] * 2))
        return model

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    assert step(model, model, "extra") is model
    step(model, model, "extra")
    with compilations() as compiled:
        step(model, model, "extra")

    assert compiled == [] and model.extra[...].tolist() == [6, 6]


def test_the_methods_take_abstract_models_and_update_nothing():
    step = jipu.nnx.jit(PIPELINED(loss_fn, has_aux=True))
    model, batch = Net(nnx.Rngs(0)), {"x": X, "label": LABELS}

    compiled = step.lower(nnx.eval_shape(lambda: Net(nnx.Rngs(0))), batch).compile()
    assert step.eval_shape(model, batch)[0][1].shape == (16, 4)
    assert step.measure(model, batch).measured and step.report(model, batch).pipelined
    assert not model.last.norm.mean[...].any()

    nnx.update(model, jax.device_put(nnx.state(model), compiled.input_shardings[0]))
    assert device_ids(model.last.linear.kernel[...]) == [1]
    compiled(model, batch)
    assert model.last.norm.mean[...].all()
    model.last.linear.kernel[...].delete()
    with pytest.raises(jipu.Error, match=r"model\.last\.linear\.kernel has been deleted"):
        step(model, batch)


def sowing(model, batch):
    model.seen = nnx.Intermediate(batch["x"])
    return loss_fn(model, batch)


def clipping(model, batch):
    model.first.linear.kernel[...] = model.first.linear.kernel[...].clip(0)
    return loss_fn(model, batch)


@pytest.mark.parametrize(
    ("jit", "gradient", "loss", "message"),
    [
        (jipu.jit, nnx.value_and_grad, loss_fn, r"(?s)updates model\..* jipu.nnx.jit"),
        (jipu.jit, PIPELINED, loss_fn, r"(?s)updates model\..* jipu.nnx.jit"),
        (jipu.nnx.jit, PIPELINED, sowing, "nnx.pop"),
        (jipu.nnx.jit, PIPELINED, clipping, "updates model.*kernel"),
    ],
)
def test_an_update_that_would_be_lost_is_refused(jit, gradient, loss, message):
    with pytest.raises(jipu.Error, match=message):
        train(jit, gradient, loss=loss)


def test_a_plain_loop_refuses_to_lose_statistics_and_plain_jit_takes_what_comes_back():
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(jipu.Error, match=r"(?s)updates norm\.mean.*jipu.nnx.value_and_grad"):
        jipu.grad(lambda norm, x: norm(x).sum(), micro_batches=2)(norm, X)

    def selecting(norm, x):
        norm(x)
        return jax.tree.map(lambda leaf: jnp.where(x.any(), leaf, 0), norm)

    assert_close(jipu.jit(selecting)(norm, X).mean[...], 0.01 * np.mean(X, axis=0))
    unchanged = nnx.remat(lambda norm, x: norm(x, use_running_average=True))
    assert_close(jipu.jit(unchanged)(norm, X), unchanged(norm, X))


def test_importing_jipu_imports_neither_framework():
    code = "import jipu, sys; print([m for m in ('flax', 'equinox') if m in sys.modules])"

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_an_initialiser_makes_each_array_where_the_step_wants_it():
    def create():
        model = Net(nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def step(model, optimizer, batch):
        optimizer.update(model, PIPELINED(loss_fn, has_aux=True)(model, batch)[1])

    compiled = jipu.nnx.jit(step).compile(*nnx.eval_shape(create), {"x": X, "label": LABELS})
    wanted = compiled.input_shardings[:2]
    made = tuple(map(nnx.state, jipu.nnx.jit(create, out_shardings=wanted)()))

    assert [x.sharding for x in jax.tree.leaves(made)] == jax.tree.leaves(wanted)
    assert made[0]["last"]["linear"]["kernel"][...].device.id == 1
    assert_close(made, tuple(map(nnx.state, create())))
    with pytest.raises(jipu.Error, match="out_shardings is not a prefix of the results"):
        jipu.nnx.jit(create, out_shardings=wanted[:1])()
