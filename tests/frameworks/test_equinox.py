"""Equinox steps, moved to jipu by swapping two names, against a loop of Equinox's own."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from tests.oracle import assert_close, compilations, device_ids, normal

X, Y = normal(0, 16, 4), normal(1, 16, 4)
PIPELINED = functools.partial(jipu.equinox.filter_value_and_grad, micro_batches=4)


class Net(eqx.Module):
    layers: list
    norms: list
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.layers = [eqx.nn.MLP(4, 4, 4, 1, jnp.tanh, key=k) for k in jax.random.split(key)]
        self.norms = [eqx.nn.BatchNorm(4, "batch", 0.1, mode=mode) for mode in ("batch", "ema")]
        self.dropout = eqx.nn.Dropout(0.25)

    def __call__(self, x, state, key):
        for number, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            with jipu.stage(number):
                x, state = norm(layer(x), state)
                x = self.dropout(x, key=jax.random.fold_in(key, number))
        return x, state


def loss_fn(model, state, x, y, key):
    batched = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
    prediction, state = batched(x, state, jax.random.split(key, len(x)))
    return jnp.mean((prediction - y) ** 2), (prediction, state)


def plain_loop(f, **keywords):
    one = eqx.filter_jit(eqx.filter_value_and_grad(f, **keywords))

    def looped(model, state, x, y, key):
        results, predictions = [], []
        for part in zip(jnp.split(x, 4), jnp.split(y, 4), jax.random.split(key, 4), strict=True):
            (loss, (prediction, state)), grads = one(model, state, *part)
            results.append((loss, grads))
            predictions.append(prediction)
        loss, grads = jax.tree.map(lambda *values: sum(values) / 4, *results)
        return (loss, (jnp.concat(predictions), state)), grads

    return looped


def train(jit, value_and_grad, make_key):
    model, state = eqx.nn.make_with_state(Net)(jax.random.key(0))
    optimizer = optax.sgd(0.01, momentum=0.9)
    opt_state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))

    @jit
    def step(model, state, opt_state, key, x, y):
        key, part = jax.random.split(key)
        (loss, (out, state)), grads = value_and_grad(loss_fn, has_aux=True)(
            model, state, x, y, part
        )
        updates, opt_state = optimizer.update(grads, opt_state)
        return eqx.apply_updates(model, updates), state, opt_state, key, (loss, out)

    key = make_key(1)
    for number in range(5):
        model, state, opt_state, key, aux = step(model, state, opt_state, key, X + number, Y + 0)
    return model, jax.tree.leaves(eqx.filter((model, state, opt_state, key, aux), eqx.is_array))


@pytest.mark.parametrize(
    ("make_key", "donate"), [(jax.random.key, "none"), (jax.random.PRNGKey, "all")]
)
def test_five_steps_equal_a_plain_loop(make_key, donate):
    model, results = train(jipu.equinox.filter_jit(donate=donate), PIPELINED, make_key)

    assert_close(results, train(eqx.filter_jit, plain_loop, make_key)[1])
    assert [device_ids(norm.weight) for norm in model.norms] == [[0], [1]]
    assert model.layers[0].activation is jnp.tanh


def test_a_frozen_part_is_passed_whole_and_a_scalar_is_reduced_as_the_loss_is():
    def loss(trained, frozen, x):
        y = jax.vmap(eqx.combine(trained, frozen))(x)
        return jnp.mean(y**2), {"mean": y.mean(), "name": "text"}

    model = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))
    args = *eqx.partition(model, lambda leaf: eqx.is_array(leaf) and leaf.ndim == 1), X

    results = jipu.equinox.filter_jit(PIPELINED(loss, has_aux=True))(*args)

    expected = eqx.filter_value_and_grad(loss, has_aux=True)(*args)
    assert results[0][1]["name"] == "text"
    assert_close(eqx.filter(results, eqx.is_array), eqx.filter(expected, eqx.is_array))


def test_leaves_that_are_no_arrays_are_static_and_methods_bind():
    class Scaler(eqx.Module):
        weight: jax.Array
        name: str

        @jipu.equinox.filter_jit(donate="all-except-first")
        def __call__(self, x, factor):
            return jipu.stage(1)(jnp.multiply)(x, self.weight) * factor, type(factor)

    scaler, x = Scaler(jnp.ones(2, int), "a"), jax.device_put(jnp.ones(2, int), jax.devices()[1])
    compiled = scaler.__call__.compile(x, 2)
    with compilations() as names:
        doubled, kind = scaler(x, 2)

    assert names == [] and (doubled.tolist(), kind) == ([2, 2], int)
    assert x.is_deleted() and not scaler.weight.is_deleted()
    assert scaler(doubled, 2.0)[1] is float
    assert compiled.input_shardings[0].weight.device_set == {jax.devices()[1]}
    with pytest.raises(jipu.Error, match="factor is a set"):
        scaler(jnp.ones(2), {2})


def test_a_state_that_is_closed_over_is_refused():
    model, state = eqx.nn.make_with_state(Net)(jax.random.key(0))
    gradient = PIPELINED(lambda model, *batch: loss_fn(model, state, *batch), has_aux=True)

    with pytest.raises(jipu.Error, match="Pass the state to the loss"):
        gradient(model, X, Y, jax.random.key(0))


class Counter(eqx.Module):
    weight: jax.Array
    index: eqx.nn.StateIndex

    def __init__(self):
        self.weight, self.index = jnp.ones(()), eqx.nn.StateIndex(jnp.zeros(()))

    def count(self, state):
        return state.set(self.index, state.get(self.index) + 1)


def two_states():
    model, student = eqx.nn.make_with_state(Counter)()
    return model, jax.tree.map(lambda count: count + 100, student), student


@pytest.mark.parametrize(
    ("returned", "mean", "counts"),
    [
        (lambda m, teacher, student: [m.count(student)], 100, [4]),
        (lambda m, teacher, student: [jax.jit(Counter.count)(m, student), teacher], 100, [4, 100]),
        (lambda m, teacher, student: [student, m.count(teacher)], 101.5, [0, 104]),
        (lambda m, teacher, student: [student.set(m.index, teacher.get(m.index) + 1)], 100, [101]),
    ],
)
def test_a_returned_state_is_carried_into_the_one_that_it_was_made_from(returned, mean, counts):
    def loss(model, teacher, student, x):
        value = (model.weight * x).mean() * teacher.get(model.index)
        return value, returned(model, teacher, student)

    step = jipu.equinox.filter_jit(PIPELINED(loss, has_aux=True))
    (value, states), _ = step(*two_states(), jnp.ones(4))

    assert (value, jax.tree.leaves(states)) == (mean, counts)


@pytest.mark.parametrize(
    "returned",
    [
        lambda teacher, student: jax.tree.map(jnp.add, teacher, student),
        lambda teacher, student: (student, student),
        lambda teacher, student: two_states()[2],
    ],
)
def test_a_state_of_unknown_descent_is_refused(returned):
    def loss(model, teacher, student, x):
        return (model.weight * x).mean(), returned(teacher, student)

    with pytest.raises(jipu.Error, match="next value of exactly one"):
        PIPELINED(loss, has_aux=True)(*two_states(), jnp.ones(4))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, ids: (X[ids].sum(), None),
        lambda x, ids: (x.sum(), ids),
        lambda x, ids: (jnp.einsum("b,b->", x.reshape(1), ids.reshape(1)), None),
        lambda x, ids: (jax.random.normal(ids) + jax.jit(jnp.sum)(ids), None),
    ],
)
def test_two_unsigned_labels_are_not_taken_for_a_key(use):
    def loss(weight, x, ids):
        return use(weight * x, ids)

    gradient = PIPELINED(loss, has_aux=True, micro_batches=2)
    with pytest.raises(jipu.Error, match=r"(?s)ids is uint32\[2\].*cast it to int32"):
        gradient(jnp.ones(()), jnp.ones(2), jnp.array([1, 3], jnp.uint32))


def test_two_unsigned_numbers_may_be_passed_whole():
    gradient = PIPELINED(lambda w, x, ids: (w * x).mean() * ids.sum(), in_axes=(None, 0, None))

    assert gradient(jnp.ones(()), jnp.ones(4), jnp.array([1, 3], jnp.uint32)) == (4, 4)
