"""Feeding and offloading, in real runs: what the devices hold, and that the numbers stay."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jipu
from benchmarks import savings
from benchmarks.savings import ADAM, ROOMY
from jipu.lower.calls import Drain, Enqueue
from jipu.lower.fetching import direction
from jipu.plan.types import Run, Transfer
from tests.internals import lowered_for, plan_of
from tests.oracle import assert_close, check, device_ids, normal

BOTH = {"offload_weights": True, "offload_optimizer_state": True}


def most_held(case, **options):
    results, most, report = savings.run(case, **options)
    assert_close(results, jax.jit(case[0])(*case[1]), 1e-4)
    return most, results, report


def kinds(tree):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree)}


@pytest.mark.parametrize(
    ("options", "share"),
    [({"target": ROOMY}, 0.2), ({"target": ROOMY, "replicas": 2}, 0.2), ({"replicas": 4}, 0.8)],
)
def test_no_device_holds_the_batch(options, share):
    case = savings.mlp(layers=2, stages=2, width=16, rows=4096, count=64)
    most, _, report = most_held(case, **options)
    assert report.memory[0].by_category["inputs"] < share * case[1][2].nbytes
    assert most < (0.4 + share) * case[1][2].nbytes


def test_each_stage_is_fed_what_it_reads_from_anywhere(tmp_path):
    def rows(w, x, y):
        h = jipu.stage(0)(lambda: x @ w)()
        return jipu.stage(1)(lambda: h * y.sum(0)[:, None])()

    def step(w, pixels, y, mean):
        x = (pixels[:, 1:].astype(jnp.float32) - mean) / 255
        return jipu.pipeline(rows, micro_batches=32, in_axes=(None, 0, 1))(w, x, y)

    pixels = np.arange(320).astype("uint8").reshape(64, 5)
    args = normal(0, 4, 4), pixels, normal(1, 3, 64), normal(2, 4)
    plan = plan_of(step, *args, target=ROOMY, replicas=2)
    feeds = [each for each in plan.walk() if isinstance(each, Transfer) and each.how == "feed"]
    assert [(f.inputs[0], plan.buffers[f.outputs[0]].ipu) for f in feeds] == [(1, 0), (2, 1)]

    compiled = jipu.jit(step, jipu.Options(target=ROOMY, replicas=2)).compile(*args)
    assert [x.memory_kind for x in compiled.input_shardings[1:3]] == ["pinned_host"] * 2
    compiled.save(tmp_path / "step.jipu")
    placed = jax.device_put(args, compiled.input_shardings)
    results = compiled(*args), compiled(*placed), jipu.load(tmp_path / "step.jipu")(*args)
    assert_close(results, (jax.jit(step)(*args),) * 3)


def test_a_batch_that_is_needed_whole_stays_on_the_device():
    def step(w, x):
        return jipu.pipeline(jnp.multiply, micro_batches=2)(w, x - x.mean())

    check(step, 2.0, normal(0, 4), target=ROOMY)
    assert not plan_of(step, 2.0, normal(0, 4), target=ROOMY).fed


@pytest.mark.parametrize("scans", [False, True])
def test_24_layers_train_with_4_on_the_device(scans):
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, 0.9))
    case = savings.mlp(width=192, rows=1, count=2, optimizer=optimizer, scans=scans)
    most, results, report = most_held(case, **BOTH)
    layer = 2 * 4 * 192**2  # a weight and its sum
    assert max(most, report.memory[0].total) <= 4 * layer
    assert report.memory[0].offloaded >= 1.5 * 24 * layer
    assert kinds(results[:2]) == {"pinned_host"}


def test_the_host_fetches_for_one_task_while_the_one_before_runs():
    function, args = savings.mlp(layers=8, stages=2, width=384, count=2)
    lowered = lowered_for(function, *args, offload_weights=True)
    queued, ahead, order = {}, set(), []
    for each in (call.instruction for call, _ in lowered.dispatched()):
        if isinstance(each, Enqueue):
            queued[each.queue] = queued.get(each.queue, 0) + 1
        elif isinstance(each, Drain):
            queued[each.queue] = min(each.most, queued.get(each.queue, 0))
        elif direction(each, lowered.plan) == "fetch":
            ahead.add(queued["phases", (lowered.plan.buffers[each.outputs[0]].ipu,)])
        elif isinstance(each, Run) and each.task.kind == "forward":
            order.append(each.task.stage.ipu)
    assert max(ahead) == 1
    assert order[4:12].count(0) == 4 and order[4:8].count(1) > 0 < order[4:8].count(0)


@pytest.mark.parametrize(
    "options", [{"schedule": "zero_bubble"}, {"replicas": 2, "shard_optimizer_state": True}]
)
def test_everything_is_offloaded_with_a_tied_table(options, tmp_path):
    def loss(params, ids):
        params = jax.tree.map(jnp.tanh, params)
        for stage, own in enumerate(params["stacks"]):
            with jipu.stage(stage):
                h = params["table"][ids] if stage == 0 else h  # noqa: F821
                h, _ = jax.lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None)), h, own)
        with jipu.stage(2, ipu=0):
            return jax.nn.logsumexp(h @ params["table"].T + params["bias"], -1).mean()

    params = {"table": normal(0, 4096, 32), "bias": normal(1, 4096)}
    params["stacks"] = [normal(2, 2, 32, 32), normal(3, 2, 32, 32)]
    function, args = savings.training(loss, params, np.arange(16).reshape(8, 2), ADAM)
    options = jipu.Options(offload_stashes=True, **BOTH, **options)
    step = jipu.jit(function, options).compile(*args)
    step.save(tmp_path / "step.jipu")
    first, plain = step(*args), jax.jit(function)
    second = jipu.load(tmp_path / "step.jipu")(*first[:2], args[2])
    assert_close(second, plain(*plain(*args)[:2], args[2]))
    assert kinds(second[:2]) == {"pinned_host"}
    assert device_ids(first[0]["stacks"][1])[0] == options.replicas


def test_a_forward_pass_with_no_loop_runs_layer_by_layer():
    def forward(ws, x):
        return functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, x)

    ws = [normal(i, 64, 64) for i in range(8)]
    result, report = check(forward, ws, normal(9, 2, 64), offload_weights=True)
    assert report.memory[0].by_category["weights"] == 2 * ws[0].nbytes
    assert kinds(result) == {"device"}


@pytest.mark.parametrize(
    ("ipus", "options"),
    [([0, 1], {}), ([0, 0, 1], {"replicas": 2, "shard_optimizer_state": True}), ([0, 8], {})],
    ids=["even", "uneven", "sharing a device"],
)
def test_a_stack_over_several_ipus_is_offloaded(ipus, options):
    def loss(stack, h):
        with jipu.stages(ipus):
            return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, stack)[0].mean()

    stack = normal(0, 12, 96, 96) / 8
    most, results, _ = most_held(
        savings.training(loss, stack, normal(1, 4, 96), ADAM, 2), **BOTH, **options
    )
    assert kinds(results[:2]) == {"pinned_host"}
    assert options or most < 0.7 * stack.nbytes  # uneven parts are exchanged on the devices


def test_a_large_leafs_state_streams_through_in_pieces():
    def loss(table, ids):
        return (table[ids] ** 2).sum()

    table = normal(0, 2051, 128)
    most, _, _ = most_held(
        savings.training(loss, table, np.arange(8), ADAM), offload_optimizer_state=True
    )
    assert most < 2.3 * table.nbytes  # the table and its sum


def test_stashes_wait_in_host_memory():
    deep = functools.partial(savings.mlp, layers=4, stages=2, width=16, rows=1024, count=6)
    keeps = jax.checkpoint_policies.dots_saveable
    kept, *_ = most_held(deep(policy=keeps), schedule="gpipe")
    for case, options in (
        (deep(), {"offload_stashes": True}),
        (deep(policy=savings.OFFLOADS), {}),
        (deep(), {"recompute": savings.OFFLOADS}),
    ):
        most, _, report = most_held(case, schedule="gpipe", **options)
        assert report.memory[0].offloaded >= 5 * 2 * 4 * 16 * 1024
        assert most < kept - 4 * 2 * 4 * 16 * 1024


def test_replicas_and_offloaded_layers_with_keys_that_nothing_reads():
    def loss(ws, x, key):
        with jipu.stages(range(2)):
            xs = ws, jax.random.split(key, 4)
            return jax.lax.scan(lambda h, own: (h @ own[0], None), x, xs)[0].mean()

    args = normal(0, 4, 2, 2), normal(1, 4, 2), jax.random.key(0)
    step = jipu.jit(
        jipu.grad(loss, micro_batches=2), jipu.Options(replicas=2, offload_weights=True)
    )
    assert_close(step(*args), jax.grad(loss)(*args))


@pytest.mark.parametrize("why", ["spans stages", "offloaded"])
def test_a_scan_that_is_too_long_to_unroll_is_refused(why):
    def layer(h, w):
        return jipu.stage(int(why != "offloaded"))(jnp.sin)(jipu.stage(0)(jnp.add)(h, w @ w)), None

    def loss(ws, x):
        if why == "offloaded":
            return jax.lax.scan(layer, x, ws)[0].mean()
        return jax.lax.map(lambda w: layer(x, w)[0], ws).mean()

    step = jipu.jit(jipu.grad(loss, micro_batches=2), jipu.Options(offload_weights=True))
    with pytest.raises(jipu.Error, match=f"10,000,000 iterations must be unrolled.*{why}"):
        step.report(jax.ShapeDtypeStruct((10**7, 2, 2), "float32"), jnp.ones((4, 2)))


@pytest.mark.parametrize("replicas", [1, 2])
def test_arguments_in_host_memory_stay_there(replicas):
    def loss(ws, x):
        ws = jax.device_put(ws, jax.memory.Space.Device)
        return jipu.stage(1)(jnp.dot)(jipu.stage(0)(jnp.dot)(x, ws[0]), ws[1]).mean()

    def train(ws, state, x):
        state, x = jax.device_put((state, x), jax.memory.Space.Device)
        state = jax.tree.map(jnp.add, state, jipu.grad(loss, micro_batches=2)(ws, x))
        return jax.device_put(state, jax.memory.Space.Host)

    args = [normal(0, 4, 4), normal(1, 4, 4)], [normal(2, 4, 4), normal(3, 4, 4)], normal(4, 4, 4)
    hosted = jax.device_put(args, args[2].sharding.with_memory_kind("pinned_host"))
    step = jipu.jit(train, jipu.Options(replicas=replicas))

    for given, kind in (hosted, "pinned_host"), (args, "device"):
        assert {x.memory_kind for x in jax.tree.leaves(step.compile(*given).input_shardings)} == {
            kind
        }
        assert_close(step(*given), jax.jit(train)(*args))
