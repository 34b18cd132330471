"""No weight moves for an op over the whole tree, a second call of the model, or being unused."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from tests.oracle import assert_close, chain, check, device_ids, normal, training_step


def clipped_backwards(tree):
    f = jax.custom_vjp(lambda tree: tree)
    f.defvjp(lambda tree: (tree, None), lambda _, g: (jax.tree.map(jnp.tanh, g),))
    return f(tree)


def on_this_platform(tree):
    def elsewhere(tree):
        qdwh = jax.lax.linalg.EighImplementation.QDWH  # which a CPU cannot compile
        values = jax.lax.linalg.eigh(tree[0]["w"], implementation=qdwh)[1]
        return jax.tree.map(lambda a: a * values, tree)

    return jax.lax.platform_dependent(tree, tpu=elsewhere, default=lambda tree: tree)


TREE_WIDE = [jax.device_put, jax.lax.optimization_barrier, clipped_backwards, on_this_platform]


@pytest.mark.parametrize("op", TREE_WIDE)
def test_an_op_over_the_tree_of_gradients_leaves_each_where_it_is(op):
    loss, params, batch = chain(3)

    def step(params, *batch):
        return op(jipu.value_and_grad(loss, micro_batches=2)(params, *batch)[1])

    gradients, _ = check(step, params, *batch)

    assert [device_ids(layer["w"]) for layer in gradients] == [[0], [1], [2]]


@pytest.mark.parametrize("op", TREE_WIDE[:2])
def test_an_op_over_the_tree_of_weights_in_the_model_copies_none(op):
    loss, params, batch = chain(3)
    step = jipu.value_and_grad(lambda p, *batch: loss(op(p), *batch), micro_batches=2)

    (_, gradients), report = check(step, params, *batch)

    assert [device_ids(layer["w"]) for layer in gradients] == [[0], [1], [2]]
    assert report.notes == ()


def network(weights, h, adapters=None):
    weights = [w * 2 for w in weights]  # as a cast of the whole tree would be
    for i, w in enumerate(weights):
        with jax.named_scope(f"layer{i}"):
            h = jnp.tanh(h @ w + (h @ adapters[i] if adapters else 0))
    return h


def layers(seed):
    return [normal(seed + i, 16, 16) / 4 for i in range(6)]


CALLED_TWICE = {
    "teacher first": lambda p, q, x: jnp.mean((network(q, x) - network(p, x)) ** 2),
    "student first": lambda p, q, x: jnp.mean((network(p, x) - network(q, 2 * x)) ** 2),
    "adapters second": lambda p, q, x: jnp.mean((network(q, x) - network(q, x, p)) ** 2),
    "adapters first": lambda p, q, x: jnp.mean((network(q, x, p) - network(q, x)) ** 2),
}


@pytest.mark.parametrize(
    "options",
    [
        {"place": {"layer2": 1, "layer4": 2}},
        {"auto_partition": 3, "target": jipu.targets.MK2, "auto_round_ipus": True},
    ],
)
@pytest.mark.parametrize("name", CALLED_TWICE)
def test_two_calls_of_a_model_share_its_cuts(name, options):
    loss, args = CALLED_TWICE[name], (layers(0), layers(10), normal(20, 64, 16))
    step = jipu.value_and_grad(loss, micro_batches=8, in_axes=(None, None, 0))
    compiled = jipu.jit(step, jipu.Options(**options)).compile(*args)
    result = compiled(*args)

    assert_close(result, jax.jit(jax.value_and_grad(loss))(*args))
    homes = [device_ids(gradient)[0] for gradient in result[1]]
    assert homes == [0, 0, 1, 1, 2, 2] if "place" in options else set(homes) == {0, 1, 2}
    assert [min(d.id for d in s.device_set) for s in compiled.input_shardings[1]] == homes
    assert compiled.report.notes == ()


@pytest.mark.parametrize("replicas", [1, 2])
def test_weights_that_a_call_skips_stay_where_they_are_with_their_state(replicas):
    def loss(params, x, skips):
        for number, w in enumerate(params):
            if not (skips and number in (1, 3)):
                x = jipu.stage(number)(jnp.dot)(x, w)
        return jnp.mean(x**2)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
    train = training_step(loss, optimizer)
    step = jipu.jit(train, jipu.Options(replicas=replicas), static_argnums=3)
    params, x = layers(0)[:4], normal(9, 8, 16)
    state = expected = params, optimizer.init(params)
    places = []
    for skips in (True, False, True):
        *state, _ = step(*state, x, skips)
        *expected, _ = jax.jit(train, static_argnums=3)(*expected, x, skips)
        places.append([device_ids(a)[0] // replicas for a in jax.tree.leaves(state) if a.ndim])

    assert_close(state, expected)
    assert places == [[0, 0, 2, 0] * 3, [0, 1, 2, 3] * 3, [0, 1, 2, 3] * 3]
