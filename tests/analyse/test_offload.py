import jax
import optax
import pytest

import jipu
from tests.oracle import assert_close, chain, device_ids, training_step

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


def test_state_is_offloaded_between_the_trips_of_a_scan():
    loss, params, batch = chain(2)
    one = training_step(loss, OPTIMIZER)

    def three(params, state):
        return jax.lax.scan(lambda c, _: (one(*c, *batch)[:2], None), (params, state), length=3)[0]

    expected = jax.jit(three)(params, OPTIMIZER.init(params))
    step = jipu.jit(three, jipu.Options(offload_optimizer_state=True), donate_argnums=1)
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
