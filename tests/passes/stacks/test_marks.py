"""The ways to write a scan over layers, and to mark it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jipu
from tests.frameworks.available import needs_nnx, nnx
from tests.oracle import check, normal
from tests.passes.stacks.models import layer, model, scan, scanned, shares

HALVES = {0: 0.5, 1: 0.5}


def gradients_of(loss, *args, **options):
    (_, gradients), report = check(jipu.value_and_grad(loss, micro_batches=2), *args, **options)
    return gradients, report


def test_it_does_nothing_under_plain_jax():
    (marked, params, x), (plain, *_) = model(scanned(range(4))), model(scan)

    assert marked(params, x) == plain(params, x) == pytest.approx(jax.jit(marked)(params, x))


@pytest.mark.parametrize("reverse", [False, True])
def test_stacked_ys_dropout_keys_and_a_cast(reverse):
    def loss(stack, x, key):
        def drop(h, entry):
            h = layer(h, entry[0]) * jax.random.bernoulli(entry[1], 0.8, h.shape)
            return h, h.sum(1)

        narrow = jax.tree.map(lambda w: w.astype(jnp.float16).astype(w.dtype), stack)
        with jipu.stages([0, 1, 1, 1]):
            h, sums = jax.lax.scan(drop, x, (narrow, jax.random.split(key, 4)), reverse=reverse)
        return jnp.mean(h**2) + jnp.sum(sums * jnp.arange(4.0)[:, None]) / 9

    stack = model(scan, layers=4)[1]["layers"]
    gradients, report = gradients_of(
        loss, stack, normal(9, 4, 8), jax.random.key(0), tolerance=1e-3
    )

    assert shares(gradients["up"]) == HALVES
    assert not any("Copied" in note for note in report.notes)


@pytest.mark.parametrize("axis", [0, 1])
def test_linen(axis):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            return h + nn.Dropout(0.2, deterministic=False)(nn.Dense(6)(jnp.tanh(h))), None

    layers = nn.scan(
        nn.remat(Block),
        variable_axes={"params": axis},
        split_rngs={"params": True, "dropout": True},
        length=4,
    )()
    x = normal(0, 4, 6)
    params = layers.init(jax.random.key(0), x, None)

    def loss(params, x, key):
        with jipu.stages(range(2)):
            return jnp.mean(layers.apply(params, x, None, rngs={"dropout": key})[0] ** 2)

    gradients, _ = gradients_of(loss, params, x, jax.random.key(1))

    kernel = gradients["params"]["Dense_0"]["kernel"]
    assert shares(kernel) == HALVES and kernel.sharding.shard_shape(kernel.shape)[axis] == 2


@needs_nnx
@pytest.mark.parametrize("axis", [0, 1])
def test_nnx(axis):
    make = nnx.vmap(lambda key: nnx.Linear(6, 6, rngs=nnx.Rngs(key)), out_axes=axis)
    graph, params = nnx.split(make(jax.random.split(jax.random.key(0), 4)))

    @jipu.stages(range(2))
    @nnx.scan(in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)
    def layers(h, linear):
        return jnp.tanh(linear(h))

    def loss(params, x):
        return jnp.mean(layers(x, nnx.merge(graph, params)) ** 2)

    gradients, _ = gradients_of(loss, params, normal(0, 4, 6))

    assert [shares(leaf) for leaf in jax.tree.leaves(gradients)] == [HALVES] * 2


@pytest.mark.parametrize(
    ("ipus", "options", "stages"),
    [
        ([0, 1], {"strict_stages": True}, [(0, 0), (1, 1)]),
        ([0, 1, 0, 1], {"auto_stage": "increment"}, [(0, 0), (1, 0), (2, 1), (3, 0), (4, 1)]),
    ],
)
def test_a_place_may_be_a_list(ipus, options, stages):
    loss, params, x = model(jax.named_scope("layers")(scan))

    gradients, report = gradients_of(loss, params, x, place={"layers": ipus}, **options)

    assert [(stage.id, stage.ipu) for stage in report.stages] == stages
    assert shares(gradients["layers"]["up"]) == HALVES and shares(gradients["out"]) == {1: 1}


def test_a_teacher_shares_the_cuts_and_a_scan_with_no_operands_is_no_layer():
    @jipu.stages(range(2))
    def forward(stack, h):
        return scan(stack, jax.lax.fori_loop(0, 2, lambda _, h: h / 2, h))

    def loss(student, teacher, x):
        return jnp.mean((forward(student, x) - forward(teacher, x)) ** 2)

    stack = model(scan)[1]["layers"]
    function = jipu.value_and_grad(loss, micro_batches=2, in_axes=(None, None, 0))
    args = stack, jax.tree.map(jnp.sin, stack), normal(0, 4, 8)
    check(function, *args)

    shardings = jax.tree.leaves(jipu.jit(function).compile(*args).input_shardings[:2])
    assert {sharding.shard_shape((8, 8, 8))[0] for sharding in shardings} == {4}


def test_removed_stages_cut_nothing():
    loss, params, x = model(jipu.remove_stages(scanned(range(4))))

    assert gradients_of(loss, params, x)[1].ipus == 1


def marked_inside(stack, h):
    return jax.lax.scan(lambda h, w: (jipu.stage(1)(layer)(h, w), None), h, stack)[0]


@pytest.mark.parametrize(
    ("layers_of", "message"),
    [
        (jipu.stages(range(2))(lambda stack, h: h), "holds no scan"),
        (scanned(range(9)), r"8 layer\(s\) into 9 parts"),
        (jipu.stages(range(2))(marked_inside), "is marked for stage 1"),
        (scanned([0, 0], ipus=[0, 1]), "marked for IPU 0 and for IPU 1"),
    ],
)
def test_a_block_that_cannot_be_cut_is_refused(layers_of, message):
    loss, params, x = model(layers_of)

    with pytest.raises(jipu.Error, match=rf"(?s){message}.*stacks.\w+\.py:\d+"):
        jipu.jit(jipu.value_and_grad(loss, micro_batches=2)).report(params, x)


@pytest.mark.parametrize(
    ("ids", "ipus", "message"),
    [
        (4, None, r"range\(4\)"),
        ([], None, "Give a list"),
        (range(10**9), None, "Give a list"),
        ([0, -1], None, "whole number"),
        ([0, 1, 0, 1], None, "must not fall"),
        ([0, 1], [0], "2 ids and 1 ipus"),
    ],
)
def test_bad_numbers_are_refused(ids, ipus, message):
    with pytest.raises(jipu.Error, match=message):
        jipu.stages(ids, ipus=ipus)
