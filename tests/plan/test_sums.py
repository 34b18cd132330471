"""Gradient sums: their type, that a weight has one, and that nothing else is as large."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jipu
from benchmarks.memory_model import xla_peaks
from jipu.plan.types import Exchange
from jipu.run.compile import unit_of
from tests.oracle import assert_close, chain, check, normal, python_loop, training_step

IDS = jnp.asarray(np.random.default_rng(0).integers(0, 2048, (8, 4)), jnp.int32)


def whole(table, h):
    return h @ table.T


def by_rows(table, h):
    return jipu.serialized(lambda rows: h @ rows.T, 8, out_axes=-1)(table)


def by_columns(table, h):
    return jipu.serialized(lambda w: h @ w, 8, in_axes=1, out_axes=-1)(table.T)


def by_both(table, h):
    return jipu.serialized(functools.partial(by_rows, table), 2, in_axes=1, out_axes=1)(h)


def by_hand(table, h):
    return jnp.concatenate([h @ table[i : i + 512].T for i in range(0, 2048, 512)], -1)


def tied(head, last_ipu=0):
    def loss(table, ids):
        with jipu.stage(0):
            h = table[ids]
        with jipu.stage(1):
            h = jnp.tanh(h)
        with jipu.stage(2, ipu=last_ipu):
            return jax.nn.logsumexp(head(table, h), -1).mean()

    return loss


@pytest.mark.parametrize(
    ("head", "options"),
    [
        (whole, {"schedule": "zero_bubble"}),
        (by_rows, {}),
        (by_columns, {"recompute": "stage"}),
        (by_both, {"replicas": 2}),
        (by_hand, {"schedule": "gpipe"}),
    ],
)
def test_a_tied_table_has_one_sum(head, options):
    table = normal(0, 2048, 32)
    step = jipu.jit(jipu.value_and_grad(tied(head), micro_batches=4), jipu.Options(**options))
    assert_close(step(table, IDS), python_loop(tied(whole), 4, table, IDS))
    assert step.report(table, IDS).memory[0].by_category["gradient_sums"] == table.nbytes


def test_a_shared_sum_survives_bundles_one_device_and_a_file(tmp_path):
    def on_one_ipu(table, ids):
        h = jipu.stage(0)(lambda: jnp.tanh(table[ids]))()
        return jipu.stage(1, ipu=0)(lambda: jnp.sin(whole(table, h)).mean())()

    table, ids = normal(0, 2048, 4), jnp.tile(IDS, (8, 1))
    for loss in tied(whole), on_one_ipu:
        step = jipu.jit(jipu.value_and_grad(loss, micro_batches=64)).compile(table, ids)
        step.save(tmp_path / "step.jipu")
        results = step(table, ids), jipu.load(tmp_path / "step.jipu")(table, ids)
        assert_close(results, (python_loop(loss, 64, table, ids),) * 2)


def test_a_serialized_tables_gradient_never_exists_beside_its_sum():
    table = jax.ShapeDtypeStruct((2048, 512), jnp.float32)

    def peak(head):
        def step(table, ids):
            return table - jipu.grad(tied(head), micro_batches=4)(table, ids)

        compiled = jipu.jit(step, donate_argnums=0).compile(table, IDS)
        return xla_peaks(compiled)[0] / (4 * table.size)

    assert peak(by_rows) < 2.5 < 3 <= peak(whole)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("replicas", [1, 2])
def test_sums_have_the_type_that_is_asked_for(dtype, replicas):
    table, loss = normal(0, 2048, 32), tied(by_rows)
    gradient = jipu.grad(loss, micro_batches=4, accumulate_dtype=dtype)
    step = jipu.jit(gradient, jipu.Options(replicas=replicas, target=jipu.targets.MK2))
    expected = python_loop(loss, 4, table, IDS)[1]
    for result in step(table, IDS), jax.jit(gradient)(table, IDS):
        assert result.dtype == table.dtype
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        assert 1e-5 < error < 4 * jnp.finfo(dtype).eps
    buffers = step.report(table, IDS).memory[0].buffers
    assert {b.dtype for b in buffers if b.category == "gradient_sums"} == {jnp.dtype(dtype).name}


def test_a_float16_mean_does_not_overflow_or_stall():
    def loss(ws, x):
        return sum((w.astype(jnp.float32) * x).sum() for w in ws)

    ws = [jnp.ones(size, jnp.float16) for size in (2, 3, 10_000)]
    x = jnp.full(64, 60_000.0)
    gradient = jipu.grad(loss, micro_batches=64, accumulate_dtype="float16")
    for replicas in 1, 2:
        means, _ = check(gradient, ws, x, replicas=replicas)
        assert all((mean == 60_000).all() for mean in means)
    summed = jipu.grad(loss, micro_batches=64, reduce="sum", accumulate_dtype="float16")
    assert check(summed, ws, x / 60_000)[0][2][0] == 64


@pytest.mark.parametrize(
    ("dtype", "w", "message"),
    [
        ("int32", 1.0, "accumulate_dtype is 'int32'"),
        ("half a float", 1.0, "accumulate_dtype is 'half a float'"),
        ("float64", 1.0, "JAX has not enabled"),
        ("float16", 1j, "w is complex"),
    ],
)
def test_a_type_that_cannot_hold_the_sums_is_refused(dtype, w, message):
    with pytest.raises(jipu.Error, match=message):
        jipu.grad(lambda w, x: abs(w), micro_batches=2, accumulate_dtype=dtype)(w, jnp.ones(2))


@pytest.mark.parametrize("shards", [False, True])
def test_replicas_add_up_in_place_and_in_buckets(shards):
    def loss(params, x, y):
        return jnp.mean((functools.reduce(lambda x, p: jnp.tanh(x @ p["w"]), params, x) - y) ** 2)

    _, params, batch = chain(1, width=1024)
    params, optimizer = params * 2, optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1, 0.9))
    args = params, optimizer.init(params), *batch
    function = training_step(loss, optimizer)
    options = jipu.Options(replicas=2, shard_optimizer_state=shards)
    step = jipu.jit(function, options).compile(*args)
    assert_close(step(*args), jax.jit(function)(*args), 1e-4)

    lowered, size = step._executor.lowered, params[0]["w"].nbytes
    sums = [i for i in lowered.plan.walk() if isinstance(i, Exchange) and i.how == "sum"]
    added = []
    for each in sums:
        uses = step._executor.compiled[unit_of(each, lowered)].memory_analysis()
        added.append(uses.output_size_in_bytes - uses.alias_size_in_bytes + uses.temp_size_in_bytes)
    assert len(sums) >= 2
    assert max(added) < 0.6 * size
