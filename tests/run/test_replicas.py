from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jipu
from jipu.lower.calls import Drain
from jipu.plan.types import Exchange, Run
from tests.oracle import assert_close, chain, check, device_ids, normal, python_loop, training_step
from tests.subprocesses import output_of


@pytest.mark.parametrize("device_count", [8, 1])
def test_4_stages_by_16_replicas_fold_onto_the_devices_there_are(device_count, monkeypatch):
    devices = jax.devices()[:device_count]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    loss, params, batch = chain(stages=4, batch=64)

    results, report = check(
        jipu.value_and_grad(loss, micro_batches=32), params, *batch, replicas=16
    )

    assert_close(results, python_loop(loss, 32, params, *batch))
    assert report.ipus == 64
    expected = [[2 * s, 2 * s + 1] if device_count == 8 else [0] for s in range(4)]
    assert [device_ids(layer["w"]) for layer in results[1]] == expected


def test_gradients_are_reduced_once_a_step():
    loss, params, batch = chain(stages=2, batch=32)
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=16), jipu.Options(replicas=2))
    compiled = step.compile(params, *batch)

    sums = [i for i in compiled._plan.instructions if isinstance(i, Exchange) and i.how == "sum"]
    reducing = [
        unit.program.name
        for unit, program in compiled._executor.compiled.items()
        if "all-reduce" in program.as_text()
    ]
    assert len(sums) == 2
    assert reducing == ["sum_replicas"] * 2


@pytest.mark.parametrize("replicas", [1, 2, 6])
def test_results_come_back_in_the_order_of_the_batch(replicas):
    def model(x):
        with jipu.stage(0):
            h = x + 1
        with jipu.stage(1):
            h = h * 2
        return dict.fromkeys(["stack", "concat", "sum", "mean", "last"], h)

    collect = {word: word for word in ["stack", "concat", "sum", "mean", "last"]}
    function = jipu.pipeline(model, micro_batches=6, in_axes=0, collect=collect)
    results, _ = check(function, jnp.arange(12), replicas=replicas)

    parts = (2 * np.arange(12, dtype=np.int32) + 2).reshape(6, 2)
    expected = {"stack": parts, "concat": parts.ravel(), "last": parts[-1]}
    expected |= {"sum": parts.sum(0, np.int32), "mean": parts.mean(0, np.float32)}
    assert_close(results, expected)


def test_optimizer_state_is_split_over_the_replicas():
    loss, params, batch = chain(stages=2, width=8)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1))
    function = training_step(loss, optimizer)
    options = jipu.Options(replicas=4, shard_optimizer_state=True)
    step, oracle = jipu.jit(function, options, donate_argnums=1), jax.jit(function)
    got, wanted = (params, optimizer.init(params)), (params, optimizer.init(params))

    for _ in range(2):
        got, wanted = step(*got, *batch)[:2], oracle(*wanted, *batch)[:2]

    assert_close(got, wanted, 1e-4)
    weight, moment = got[0][1]["w"], got[1][1][0].mu[1]["w"]
    assert device_ids(weight) == device_ids(moment) == [4, 5, 6, 7]
    assert {shard.data.shape for shard in weight.addressable_shards} == {(8, 8)}
    assert {shard.data.shape for shard in moment.addressable_shards} == {(2, 8)}


def test_replicas_that_cannot_share_the_work_are_refused():
    loss, params, batch = chain(stages=2)
    options = jipu.Options(replicas=3)

    with pytest.raises(jipu.Error, match=r"(?s)4 micro.* 3 replicas.*test_replicas.py.*of 3"):
        jipu.jit(jipu.value_and_grad(loss, micro_batches=4), options)(params, *batch)
    with pytest.raises(jipu.Error, match="no micro-batch loop"):
        jipu.jit(loss, options)(params, *batch)


def test_little_work_is_queued_on_a_mesh_of_cpus_and_none_is_left():
    """XLA can deadlock once 32 programs wait on one of its devices."""
    loss, params, batch = chain(2, batch=64)
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=64), jipu.Options(replicas=2))
    lowered = step.compile(params, *batch)._executor.lowered

    queued, longest = Counter(), 0
    for call, _ in lowered.dispatched():
        if isinstance(each := call.instruction, Run | Exchange):
            queued[lowered.plan.ipus_of(each)[0]] += 1
            longest = max(longest, *queued.values())
        elif isinstance(each, Drain):
            queued[each.queue[1]] = min(each.most, queued[each.queue[1]])
    assert 1 < longest < 16 and not queued.total()


def test_steps_that_nobody_waits_for_do_not_deadlock_two_devices(tmp_path):
    code = """
import jax.numpy as jnp, jipu
jipu.configure(devices=2)
gradient = jipu.value_and_grad(lambda w, x: jnp.tanh(x @ w).mean(), micro_batches=2)
step = jipu.jit(lambda w, x: w - gradient(w, x)[1], jipu.Options(replicas=2), donate_argnums=0)
w, x = jnp.eye(256), jnp.ones((1024, 256))
for _ in range(300):
    w = step(w, x)
print(jnp.isfinite(w).all())
"""
    assert output_of(tmp_path, code) == "True\n"


def test_an_initialiser_runs_on_the_replicas_that_its_results_go_to():
    loss, params, batch = chain(2)
    step = jipu.jit(jipu.grad(loss, micro_batches=2), jipu.Options(replicas=2))
    wanted = step.compile(params, *batch).input_shardings[0]

    def initialise():
        drawn = jax.random.normal(jax.random.key(0), (4, 4))
        return [layer | {"w": drawn * number} for number, layer in enumerate(params)]

    compiled = jipu.jit(initialise, out_shardings=wanted).compile()
    made = compiled._executor([])  # before anything is moved

    assert [x.sharding for x in made] == jax.tree.leaves(wanted)
    assert_close(compiled(), jax.jit(initialise)())


def test_ops_on_the_batch_are_not_partitioned_over_the_replicas():
    def step(w, x):
        x = jnp.moveaxis(x.at[3:, 1].add(0.5).at[1].set(0.25), 0, 2).cumsum(0)
        x = jnp.repeat((jnp.moveaxis(x, 2, 0) / 2)[::2], 2, 0)
        x += jnp.nan_to_num(x.at[3, 0, 0].set(jnp.nan).max(0), nan=9)
        return jipu.pipeline(jnp.multiply, micro_batches=2)(w, x)

    check(step, jnp.ones(4), normal(0, 4, 4, 4), replicas=2)


def extrema(x):
    rows = jnp.arange(len(x)) % 3
    nested = jax.lax.cond(x.size > 0, jnp.max, jnp.min, x)
    return x.max(), x.min(0), nested, jnp.zeros(3).at[rows].max(x[:, 0]), x[:, 1].max()


@pytest.mark.parametrize("row", [0, 3])
def test_a_maximum_of_sharded_optimizer_state_keeps_its_nan(row):
    def step(w, momentum, x):
        momentum += jipu.grad(lambda w, x: jnp.sum(x @ w), micro_batches=2)(w, x)
        return w - momentum, momentum, extrema(momentum)

    args = jnp.eye(4), normal(0, 4, 4).at[row, 0].set(jnp.nan), normal(1, 4, 4)
    results = jipu.jit(step, jipu.Options(replicas=2, shard_optimizer_state=True))(*args)

    assert results[1].addressable_shards[0].data.shape == (2, 4)
    assert_close(results, jax.jit(step)(*args))


@pytest.mark.parametrize("row", [0, 3])
def test_a_maximum_over_the_rows_of_a_token_loop_keeps_its_nan(row):
    def decode(w, x):
        def token(h, _):
            h = jipu.stage(1)(jnp.sin)(jipu.stage(0)(jnp.multiply)(h, w))
            return h, extrema(h)

        return jax.lax.scan(token, x, length=2)[1]

    step = jipu.pipeline(decode, micro_batches=2, collect="stack")
    args = jnp.ones(4), normal(0, 8, 4).at[row, 0].set(jnp.nan)

    assert_close(jipu.jit(step, jipu.Options(replicas=2))(*args), jax.jit(step)(*args))
