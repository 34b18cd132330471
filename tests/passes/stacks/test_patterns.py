"""Whatever keeps the layers apart keeps the cut, in the forms that real models take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jipu
from tests.oracle import check, device_ids, normal
from tests.passes.stacks.models import shares

STACK, X = normal(0, 8, 4, 4), normal(1, 8, 4)
QUARTERS = dict.fromkeys(range(4), 0.25)
in_stages = jipu.stages(range(4))


def layer(h, w):
    return h + jnp.tanh(h @ w), None


def through(stack, x):
    return jnp.mean(in_stages(lax.scan)(layer, x, stack)[0] ** 2)


def by_index(stack, x, wrap=lambda f: f):
    body = wrap(lambda h, i: layer(h, stack[i]))
    return jnp.mean(in_stages(lax.scan)(body, x, jnp.arange(8))[0] ** 2)


def by_counter(stack, x):
    def body(carry, scale):
        return (scale * layer(carry[0], stack[carry[1]])[0], carry[1] + 1), None

    return jnp.mean(in_stages(lax.scan)(body, (x, 0), jnp.ones(8))[0][0] ** 2)


def in_pairs(stack, x):
    def pair(h, two):
        return layer(jnp.sin(h @ two[0]), two[1])

    return jnp.mean(in_stages(lax.scan)(pair, x, stack.reshape(4, 2, 4, 4))[0] ** 2)


def in_checkpointed_blocks(stack, x, prepare=lambda ws: ws):
    def block(h, ws):
        return lax.scan(jax.checkpoint(layer), h, prepare(ws))

    return jnp.mean(in_stages(lax.scan)(block, x, stack.reshape(4, 2, 4, 4))[0] ** 2)


LOSSES = {
    "indexed": by_index,
    "indexed in a checkpoint": lambda stack, x: by_index(stack, x, jax.checkpoint),
    "indexed by a counter": by_counter,
    "regrouped": in_pairs,
    "blocks": in_checkpointed_blocks,
    "cast blocks": lambda stack, x: in_checkpointed_blocks(stack, x, jnp.sin),
    "merged adapters": lambda stack, x: through(stack + stack[:, :, :1] @ stack[:, :1], x),
    "a penalty": lambda stack, x: through(stack, x) + jnp.vdot(stack, stack),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_stage_holds_only_its_own_layers_and_stashes_none(loss):
    gradient, report = check(jipu.grad(LOSSES[loss], micro_batches=4), STACK, X)

    assert shares(gradient) == QUARTERS and not report.notes
    assert all(stash.shape[-2:] != (4, 4) for stash in report.stashes)


def test_weights_that_are_stacked_in_the_loss_live_with_their_layers():
    step = jipu.grad(lambda layers, x: through(jnp.stack(layers), x), micro_batches=2)

    gradients, _ = check(step, list(STACK), X)

    assert [device_ids(each) for each in gradients] == [[i // 2] for i in range(8)]


def test_layers_on_another_axis_are_not_copied():
    def peak(loss, *shape):
        step = jipu.jit(jipu.grad(loss, micro_batches=4), jipu.Options(working_copies=False))
        report = step.report(*(jax.ShapeDtypeStruct(s, "float32") for s in (shape, (8, 128))))
        return max(memory.total for memory in report.memory)

    def moved(stack, x):
        return through(jnp.moveaxis(stack, 1, 0), x)

    assert shares(check(jipu.grad(moved, micro_batches=2), STACK.swapaxes(0, 1), X)[0]) == QUARTERS
    assert peak(moved, 128, 32, 128) < 1.15 * peak(through, 32, 128, 128)


def test_an_op_that_mixes_the_layers_is_noted():
    step = jipu.grad(lambda stack, x: through(stack.cumsum(0) / 4, x), micro_batches=2)

    (note,) = (note for note in check(step, STACK, X)[1].notes if "all the layers" in note)

    assert "cumsum at" in note and "test_patterns.py" in note


def test_only_the_layers_outputs_that_are_read_are_sent():
    def loss(stack, x):
        h, each = in_stages(lax.scan)(lambda h, w: (layer(h, w)[0],) * 2, x, stack)
        return jnp.mean(each[1] * h)

    _, report = check(jipu.grad(loss, micro_batches=4), STACK, X)

    assert sum(flow.bytes for flow in report.flows) == 2 * (3 + 1) * X.nbytes / 4


def test_a_stage_is_sent_only_its_own_layers_inputs():
    def loss(params, x):
        extra = jnp.moveaxis((x @ params[1]).reshape(-1, 8, 4), 1, 0)
        body = lambda h, own: layer(h + own[1], own[0])  # noqa: E731
        return jnp.mean(in_stages(lax.scan)(body, x, (params[0], extra))[0] ** 2)

    _, report = check(jipu.grad(loss, micro_batches=4), (STACK, normal(2, 4, 32)), X)

    assert sum(flow.bytes for flow in report.flows) == 2 * (3 + 6) * X.nbytes / 4


def marked_layers(stack, cache, h):
    for i in range(8):
        with jipu.stage(i // 2):
            cache = cache.at[i, :, 1].set(h @ stack[i])
            h = jnp.tanh(h + cache[i].mean(1))
    return h, cache


def carried_by_a_scan(stack, cache, h):
    def body(carry, own):
        (h, cache), (i, w) = carry, own
        cache = cache.at[i, :, 1].set(h @ w)
        return (jnp.tanh(h + cache[i].mean(1)), cache), None

    return in_stages(lax.scan)(body, (h, cache), (jnp.arange(8), stack))[0]


@pytest.mark.parametrize("decode", [marked_layers, carried_by_a_scan])
def test_one_cache_array_that_each_layer_writes_at_its_index(decode):
    function = jipu.pipeline(decode, micro_batches=2, in_axes=(None, 1, 0), out_axes=(0, 1))

    (_, cache), report = check(function, STACK, normal(2, 8, 8, 3, 4), X)

    assert shares(cache) == QUARTERS
    assert max(flow.bytes for flow in report.flows) == X.nbytes / 2


def test_features_and_labels_in_one_array_are_no_stack():
    def loss(w, rows):
        h = jipu.stage(0)(lambda: rows[:, :2] @ w[:2, :2])()
        return jipu.stage(1)(lambda: jnp.mean((h - rows[:, 2:]) ** 2))()

    step = jipu.jit(jipu.grad(loss, micro_batches=2)).compile(STACK[0], X)

    assert all(len(each.device_set) == 1 for each in jax.tree.leaves(step.input_shardings))


UPDATES = {
    "muon": lambda g: jax.vmap(lambda g: 1.5 * g - 0.5 * g @ g.T @ g)(g),
    "mapped": lambda g: lax.map(lambda each: each / jnp.linalg.norm(each), g),
    "running sum": lambda g: lax.scan(lambda c, each: (c + each,) * 2, g[0], g)[1],
    "sorted": lambda g: jnp.sort(g, 0),
}


@pytest.mark.parametrize("update", UPDATES)
def test_no_ipu_holds_a_whole_stack_in_the_update(update):
    def step(stack, x):
        return stack - UPDATES[update](jipu.grad(through, micro_batches=2)(stack, x))

    assert shares(check(step, STACK, X)[0]) == QUARTERS

    buffers = jipu.jit(step)._cache.look_up((STACK, X), {})[0].decision.plan.buffers
    assert all(len(b.placement.ipus) == 4 for b in buffers if b.aval.shape == STACK.shape)


@pytest.mark.parametrize("number", [0, 7])
def test_the_maximum_of_a_stack_keeps_a_nan(number):
    def step(stack, x):
        return jipu.grad(through, micro_batches=2)(stack, x).at[number, 0, 0].set(jnp.nan).max()

    assert np.isnan(jipu.jit(step)(STACK, X))


def test_a_cond_around_the_update_keeps_its_guard_on_an_svd():
    def step(stack, x):
        g = jipu.grad(through, micro_batches=2)(stack, x).at[:, 0, 0].mul(jnp.exp(x.max()))
        polar = lambda: stack - jnp.linalg.svd(g)[1][:, None]  # noqa: E731
        return lax.cond(jnp.isfinite(g).all(), polar, lambda: stack)

    for x in X, X + 100:
        assert shares(check(step, STACK, x, tolerance=1e-4)[0]) == QUARTERS


def test_planning_grows_with_the_ops_between_a_stack_and_its_scan():
    def size(rounds):
        def loss(stack, x):
            for _ in range(rounds):
                stack = stack + jnp.tanh(stack)
            return through(stack, x)

        return len(jipu.jit(jipu.grad(loss, micro_batches=2)).report(STACK, X).ops)

    assert size(30) <= 2 * size(15)
