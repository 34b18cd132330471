import collections
import dataclasses
import json

import equinox as eqx
import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jipu
from jipu.plan import types
from tests.oracle import assert_close, chain, device_ids, normal, training_step
from tests.subprocesses import output_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.jipu"


def reloaded(path, function, *args, frozen=(), **keywords):
    jipu.jit(function, **keywords).compile(*args).save(path, frozen=frozen)
    return jipu.load(path)


def test_training_goes_on_here_and_in_a_new_process_with_one_device(path):
    options = jipu.Options(replicas=2, shard_optimizer_state=True)
    loss, params, batch = chain(2)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1))
    function = training_step(loss, optimizer)
    state = optimizer.init(params)
    expected, reference, losses = (params, state), jax.jit(function), []
    for _ in range(4):
        *expected, value = reference(*expected, *batch)
        losses.append(value)

    step = jipu.jit(function, options, donate_argnums=(0, 1)).compile(params, state, *batch)
    params, state, _ = step(params, state, *batch)
    step.save(path)
    loaded = jipu.load(path)
    assert loaded.report == step.report
    assert jax.tree.leaves(loaded.input_shardings) == jax.tree.leaves(step.input_shardings)
    np.savez(path.with_name("arguments.npz"), *jax.tree.leaves((params, state, *batch)))

    weight = params[1]["w"]
    for _ in range(3):
        params, state, value = loaded(params, state, *batch)
    assert weight.is_deleted()
    assert_close([params, state, value], [*expected, losses[-1]])
    assert device_ids(params[1]["w"]) == [2, 3]

    code = """
import json, sys, jax, numpy as np, jipu
step = jipu.load("step.jipu")
leaves = list(np.load("arguments.npz").values())
params, state, *batch = jax.tree.structure(step.input_shardings).unflatten(leaves)
losses = []
for _ in range(3):
    params, state, loss = step(params, state, *batch)
    losses.append(float(loss))
assert "optax" not in sys.modules and jax.device_count() == 1 and state[1][0].count == 4
assert "share 1 device" in step.report.notes[0]
print(json.dumps([losses, params[0]["w"].tolist()]))
"""
    there, weight = json.loads(output_of(path.parent, code))
    np.testing.assert_allclose(there, losses[1:], rtol=1e-5)
    np.testing.assert_allclose(weight, expected[0][0]["w"], atol=1e-5)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_keys_as_arguments_constants_frozen_values_and_results(path, impl):
    closed_over = jax.random.key(7, impl=impl)

    def function(frozen, key):
        with jipu.stage(0):
            keys = jax.random.split(key, 3)
        with jipu.stage(1):
            return keys, [jax.random.bits(k, (2,)) for k in (keys[1], closed_over, frozen[0])]

    args = jax.random.split(jax.random.key(1, impl=impl)), jax.random.key(2, impl=impl)
    loaded = reloaded(path, function, *args, frozen=args[:1])
    assert_close(loaded(args[1]), jax.jit(function)(*args), tolerance=0)


def test_dtypes_weak_types_constants_and_odd_keys(path):
    table = normal(0, 3, 2).T

    def function(weights, scale, *, empty):
        with jipu.stage(1):
            values = {key: value * 2 for key, value in weights[1].items()}
        return values, weights[-2], scale * 2, table, jnp.linalg.cholesky(jnp.eye(2) * scale), empty

    dtypes = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int8, jnp.complex64, jnp.uint8]
    weights = {
        1: {(i, "é"): jnp.arange(3).astype(dtype) for i, dtype in enumerate(dtypes)},
        -2: [np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.array([True, False]), 3, None],
    }
    keywords = {"empty": jnp.zeros((0, 2))}
    jipu.jit(function).compile(weights, 1.5, **keywords).save(path, frozen=(weights,))
    results = jipu.load(path)(4.0, **keywords)
    assert_close(results, jax.jit(function)(weights, 4.0, **keywords))
    assert jax.typeof(results[2]).weak_type


def test_gradients_of_integers(path):
    def function(x, count):
        return jax.grad(lambda x, count: jnp.sum(x * count), (0, 1), allow_int=True)(x, count)

    gradient, nothing = reloaded(path, function, jnp.ones(2), 3)(jnp.ones(2), 3)
    assert gradient.tolist() == [3, 3] and nothing.dtype == jax.dtypes.float0


def test_a_scan_of_replicated_steps_with_dropout(path):
    def loss(params, x, key):
        with jipu.stage(0):
            x = (x @ params[0]) * jax.random.bernoulli(key, 0.5, x.shape)
        with jipu.stage(1):
            return jnp.mean((x @ params[1]) ** 2)

    def function(params, batches, keys):
        def step(params, batch):
            value, gradients = jipu.value_and_grad(loss, micro_batches=4)(params, *batch)
            return jax.tree.map(lambda p, g: p - g / 4, params, gradients), value

        return jax.lax.scan(step, params, (batches, keys))

    params = normal(0, 4, 4), normal(1, 4, 4)
    args = params, normal(2, 20, 8, 4), jax.random.split(jax.random.key(0), 20)
    loaded = reloaded(path, function, *args, options=jipu.Options(replicas=2))
    assert sum(isinstance(each, types.Iterate) for each in loaded._flat[0]._plan.walk()) == 2
    assert_close(loaded(*args), jax.jit(function)(*args))


Output = collections.namedtuple("Output", ["logits", "extra"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Metrics:
    total: jax.Array
    count: jax.Array


def test_results_take_the_callers_classes_or_else_plain_ones(path):
    def function(model, metrics, x):
        metrics = Metrics(metrics.total + x.sum(), metrics.count + 10)
        return Output(model(x), metrics), jax.tree.map(lambda w: w + 1, model)

    model = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    args = model, Metrics(jnp.float32(1), jnp.float32(2)), jnp.ones(2)
    loaded = reloaded(path, function, *args)
    (logits, metrics), new_model = jax.jit(function)(*args)
    output, own_model = loaded(*args)
    assert_close((output.logits, output.extra, own_model), (logits, metrics, new_model))

    # Dicts sort their keys, so these leaves are in another order than the classes'.
    plain = {"weight": model.weight, "bias": model.bias}, {"total": 1.0, "count": 2.0}
    output, plain_model = loaded(*plain, args[2])
    assert_close(output.extra, {"total": metrics.total, "count": metrics.count})
    assert_close(plain_model, {"weight": new_model.weight, "bias": new_model.bias})
    assert_close(loaded(plain_model, output.extra, args[2])[0].logits, new_model(args[2]))
    with pytest.raises(jipu.Error, match=r"metrics is a tuple of 2, but .* Metrics with the keys"):
        loaded(model, (1.0, 2.0), args[2])


def test_optax_state_may_be_plain_tuples_or_dicts(path):
    params, optimizer = {"w": jnp.ones(2)}, optax.adam(0.1)
    state = optimizer.init(params)
    loaded = reloaded(path, optimizer.update, params, state)
    expected = optimizer.update(params, state)[1][0]
    assert_close(loaded(params, [tuple(state[0]), ()])[1], [tuple(expected), ()])
    assert_close(loaded(params, (state[0]._asdict(), None))[1], (expected._asdict(), None))


def test_frozen_arguments_are_never_donated_and_a_loaded_step_saves_again(path):
    def function(a, b, x):
        return a + 1, b, a * x + b

    a, b, x = normal(0, 3), normal(1, 3), normal(2, 3)
    expected = function(a, b, x)
    loaded = reloaded(path, function, a, b, x, frozen=(a,), donate_argnums=(0, 1))
    assert len(loaded.input_shardings) == 2
    loaded.save(path, frozen=[b])
    again = jipu.load(path)
    for _ in range(2):
        assert_close(loaded(b + 0, x), expected)
        assert_close(results := again(x), expected)
        results[1].delete()


def test_out_shardings_hold_where_there_are_enough_devices(path, monkeypatch):
    mesh = Mesh(np.array(jax.devices()[2:6]).reshape(2, 2), ("a", "b"))
    single = jax.device_put(0, jax.devices()[3]).sharding
    shardings = NamedSharding(mesh, PartitionSpec(None, ("a", "b"))), single, None
    x = normal(0, 2, 4)
    loaded = reloaded(path, lambda x: (x + 1, x * 2, -x), x, out_shardings=shardings)
    assert [result.sharding for result in loaded(x)[:2]] == list(shardings[:2])

    devices = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    results = jipu.load(path)(x)
    assert_close(results, (x + 1, x * 2, -x))
    assert all(result.devices() <= set(devices) for result in results)


def test_the_settings_at_compile_time_are_the_ones_saved(path):
    def function(key, x):
        return jax.random.uniform(key, (3,), x.dtype) + x

    with jax.enable_x64(True), jax.threefry_partitionable(False):
        args = jax.random.key(0), np.full(3, 1e-12)
        step, expected = jipu.jit(function).compile(*args), jax.jit(function)(*args)
    step.save(path)
    with pytest.raises(jipu.Error, match="64-bit types are off"):
        jipu.load(path)
    with jax.enable_x64(True), jipu.Runtime(path) as runtime:
        assert_close(jipu.load(path)(*args), expected, tolerance=1e-15)
        assert_close(runtime(*args), expected, tolerance=1e-15)


@pytest.mark.parametrize(
    "callback",
    [
        lambda x: jax.debug.print("{}", x) or x,
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: jax.lax.cond(x > 0, lambda: jax.debug.callback(print, x), lambda: None) or x,
    ],
    ids=["print", "pure", "nested"],
)
def test_host_callbacks_are_refused(path, callback):
    with pytest.raises(jipu.Error, match="host callback") as caught:
        jipu.jit(callback).compile(jnp.float32(1)).save(path)
    assert f"{__file__}:{callback.__code__.co_firstlineno}" in str(caught.value)
    assert not list(path.parent.iterdir())


def test_what_a_file_cannot_hold_is_refused(path):
    x = jnp.ones(2)
    with pytest.raises(jipu.Error, match="cannot hold a frozenset"):
        reloaded(path, lambda x: {frozenset(): x}, x)
    impl = jax.extend.random.define_prng_impl(
        key_shape=(2,), seed=None, split=None, random_bits=None, fold_in=None, name="mine"
    )
    key = jax.random.wrap_key_data(np.zeros(2, np.uint32), impl=impl)
    with pytest.raises(jipu.Error, match="not one of JAX's own"):
        reloaded(path, jax.random.key_data, key)

    step = jipu.jit(lambda params, x: params["w"] * x).compile({"w": x}, x)
    for frozen, message in [
        ({"w": x}, r"frozen=\(params,\)"),
        (({"w": x}, x, x), "holds 3 arguments"),
        (({"v": x},), "params is a dict with the keys"),
        (({"w": x[:1]},), r"params\['w'\] is float32 of shape \(1,\)"),
        (({"w": jax.ShapeDtypeStruct((2,), x.dtype)},), "no values"),
    ]:
        with pytest.raises(jipu.Error, match=message):
            step.save(path, frozen=frozen)


def test_the_format_accounts_for_every_field_of_a_plan():
    """A new field that changes what runs needs a place in archive/plans.py and a new format."""
    stored = {
        types.Plan: "ipus replicas buffers argument_count constants instructions results grid",
        types.Buffer: "aval placement role",
        types.Placement: "ipus spec varies memory",
        types.Iterate: "iterations actions carries pipeline is_while in_flight relays",
        types.Pipeline: "stages schedule costs",
        types.Program: "name function reuse work",
        types.Task: "program stage kind per_replica recomputes",
    }
    only_for_reports = {"ops", "name", "origin", "region", "sliced", "stashes", "flows"}
    only_for_reports |= {"notes", "working_copies"}
    never_saved = {"calls_back", "parts", "bundle", "shared", "unrolls_scans"}
    for kind, names in stored.items():
        assert {field.name for field in dataclasses.fields(kind)} <= {
            *names.split(),
            *only_for_reports,
            *never_saved,
        }


def test_a_file_hardly_grows_with_the_micro_batches(path):
    def size(micro_batches):
        loss, params, batch = chain(2, batch=micro_batches)
        step = jipu.jit(jipu.value_and_grad(loss, micro_batches=micro_batches))
        step.compile(params, *batch).save(path)
        assert jipu.load(path).report == step.report(params, *batch)
        return path.stat().st_size

    assert size(1024) < 1.5 * size(16)
