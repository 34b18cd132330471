import jax
import optax
import pytest

import jipu
from tests.oracle import assert_close, chain, check, device_ids, training_step

OPTIMIZER = optax.adam(0.1)


def memory_kinds(tree):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree)}


@pytest.mark.parametrize("options", [{}, {"replicas": 2, "shard_optimizer_state": True}])
def test_offloaded_state_lives_in_host_memory(options):
    loss, params, batch = chain(2)
    function, state = training_step(loss, OPTIMIZER), OPTIMIZER.init(params)
    step = jipu.jit(function, jipu.Options(offload_optimizer_state=True, **options))
    first, plain = step(params, state, *batch), jax.jit(function)
    second = step(*first[:2], *batch)
    expected = plain(params, state, *batch)
    assert_close((first, second), (expected, plain(*expected[:2], *batch)))
    assert memory_kinds(second[1]) == {"pinned_host"}
    assert memory_kinds(second[0]) == {"device"}
    assert device_ids(second[1][0].mu[1]["w"]) == device_ids(second[0][1]["w"])


def test_offloaded_state_goes_on_under_other_layouts():
    loss, params, batch = chain(2)
    function = training_step(loss, OPTIMIZER)
    carry = expected = params, OPTIMIZER.init(params)
    split = {"replicas": 2, "shard_optimizer_state": True}
    for offloads, options in [(True, split), (True, {}), (True, {"replicas": 4}), (False, {})]:
        step = jipu.jit(function, jipu.Options(offload_optimizer_state=offloads, **options))
        carry, expected = step(*carry, *batch)[:2], jax.jit(function)(*expected, *batch)[:2]
    assert_close(carry, expected)


def test_a_runtime_carries_offloaded_state(tmp_path):
    loss, params, batch = chain(2)

    def body(carry, batch):
        *carry, value = training_step(loss, OPTIMIZER)(*carry, *batch)
        return carry, value

    carry = [params, OPTIMIZER.init(params)]
    step = jipu.jit(body, jipu.Options(offload_optimizer_state=True))
    step.compile(carry, batch).save(tmp_path / "step.jipu")
    with jipu.Runtime(tmp_path / "step.jipu", carry, carry=True) as runtime:
        value = runtime(batch)
        assert_close((runtime.state, value), jax.jit(body)(carry, batch))


def test_state_is_still_state_when_a_loop_reads_the_updated_weights():
    loss, params, batch = chain(2)

    def train_and_evaluate(params, state):
        params, state, _ = training_step(loss, OPTIMIZER)(params, state, *batch)
        return params, state, jipu.pipeline(loss, micro_batches=2)(params, *batch)

    args = params, OPTIMIZER.init(params)
    (params, state, _), _ = check(train_and_evaluate, *args, offload_optimizer_state=True)
    assert (memory_kinds(params), memory_kinds(state)) == ({"device"}, {"pinned_host"})


def test_weights_are_told_from_state_of_their_shape_in_any_order():
    loss, params, batch = chain(2)

    def step(params, average):
        gradients = jipu.value_and_grad(loss, micro_batches=2)(params, *batch)[1]
        params = jax.tree.map(lambda w, g: w - g, params, gradients)
        return optax.incremental_update(params, average, 0.1), params

    (average, params), _ = check(step, params, params, offload_optimizer_state=True)
    assert (memory_kinds(params), memory_kinds(average)) == ({"device"}, {"pinned_host"})


def test_weights_are_told_from_their_last_value():
    loss, params, batch = chain(2)

    def heavy_ball(params, previous):
        gradients = jipu.value_and_grad(loss, micro_batches=2)(params, *batch)[1]
        return jax.tree.map(
            lambda w, v, g: w - g + (w - v) / 2, params, previous, gradients
        ), params

    (params, _), _ = check(heavy_ball, params, params, offload_optimizer_state=True)
    assert memory_kinds(params) == {"device"}


def test_the_report_says_when_there_is_no_state_to_offload():
    loss, params, batch = chain(2)
    options = jipu.Options(offload_optimizer_state=True)
    report = jipu.jit(jipu.value_and_grad(loss, micro_batches=2), options).report(params, *batch)
    assert "offload_optimizer_state finds no state" in report.notes[0]


@pytest.mark.parametrize("donated", [1, ()])
def test_state_is_offloaded_between_the_trips_of_a_scan(donated):
    loss, params, batch = chain(2)
    one = training_step(loss, OPTIMIZER)

    def three(params, state):
        return jax.lax.scan(lambda c, _: (one(*c, *batch)[:2], None), (params, state), length=3)[0]

    expected = jax.jit(three)(params, OPTIMIZER.init(params))
    step = jipu.jit(three, jipu.Options(offload_optimizer_state=True), donate_argnums=donated)
    results = step(params, OPTIMIZER.init(params))
    assert_close(results, expected)
    assert memory_kinds(results[1]) == {"pinned_host"}


@pytest.mark.parametrize("target", [None, jipu.targets.MK2])
def test_offloaded_state_is_no_part_of_the_peak_of_the_loop(target):
    loss, params, batch = chain(2, width=64, batch=2048)
    args = params, OPTIMIZER.init(params), *batch
    kept, offloaded = (
        jipu.jit(training_step(loss, OPTIMIZER), options).report(*args).memory[1]
        for options in (
            jipu.Options(target=target, offload_optimizer_state=x) for x in (False, True)
        )
    )
    moments = 2 * 4 * (64 * 64 + 64)
    assert (kept.offloaded, kept.by_category["optimizer_state"]) == (0, moments)
    assert (offloaded.offloaded, offloaded.by_category["optimizer_state"]) == (moments, 0)
    assert offloaded.total == kept.total - moments
