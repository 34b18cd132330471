from collections import defaultdict, deque

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.layout import Format, Layout

import jipu
from jipu.lower.calls import Drain, Enqueue
from tests.internals import lowered_for
from tests.oracle import assert_close, chain, check, compilations, device_ids, training_step

ADAM = optax.adam(0.1)


def test_weights_and_optimizer_state_live_on_their_stages_device():
    loss, params, batch = chain(stages=4)
    (trained, state, value), report = check(
        training_step(loss, ADAM), params, ADAM.init(params), *batch
    )

    for tree in (trained, state[0].mu, state[0].nu):
        assert [device_ids(layer[name]) for layer in tree for name in "wb"] == [
            [stage] for stage in range(4) for _ in "wb"
        ]
    assert device_ids(value) == [3]
    assert (report.ipus, report.pipelined) == (4, True)


def test_a_second_step_compiles_nothing_and_takes_over_donated_memory():
    loss, params, batch = chain(stages=3)
    step = jipu.jit(training_step(loss, ADAM), donate_argnums=(0, 1))
    params, state, _ = step(params, ADAM.init(params), *batch)

    with compilations() as compiled:
        jax.block_until_ready(step(params, state, *batch))

    assert compiled == []
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((params, state[0].mu)))


def test_4_and_256_micro_batches_compile_as_many_programs():
    loss, params, batch = chain(stages=3, batch=256)
    state = ADAM.init(params)

    def programs(micro_batches):
        with compilations() as compiled:
            jipu.jit(training_step(loss, ADAM, micro_batches))(params, state, *batch)
        return len(compiled)

    assert programs(4) == programs(256) >= 5


def test_a_report_compiles_and_allocates_nothing():
    loss, params, batch = chain(stages=3)
    shapes = jax.eval_shape(lambda: (params, ADAM.init(params), *batch))
    before = len(jax.live_arrays())

    with compilations() as compiled:
        report = jipu.jit(training_step(loss, ADAM)).report(*shapes)

    assert compiled == []
    assert len(jax.live_arrays()) <= before
    assert "IPU 0  F0 F1 F2 ·  ·  B0 F3 B1" in str(report)


def test_more_ipus_than_devices_share_them():
    loss, params, batch = chain(stages=11)
    (_, gradients), report = check(jipu.value_and_grad(loss, micro_batches=4), params, *batch)

    assert [device_ids(layer["w"]) for layer in gradients] == [[i % 8] for i in range(11)]
    assert "11 virtual IPUs share 8 devices" in str(report)


def test_arguments_come_from_anywhere_and_input_shardings_say_where_they_go():
    loss, params, (x, y) = chain(stages=2)
    function = jipu.value_and_grad(loss, micro_batches=2)
    compiled = jipu.jit(function).compile(params, x, y)
    devices = [
        [s["w"].device_set for s in compiled.input_shardings[0]],
        compiled.input_shardings[2].device_set,
    ]
    elsewhere = jax.device_put(params, jax.devices()[5])

    assert devices == [[{jax.devices()[0]}, {jax.devices()[1]}], {jax.devices()[1]}]
    assert_close(compiled(elsewhere, np.asarray(x, np.float64), y), jax.jit(function)(params, x, y))


def test_one_array_at_two_donated_leaves():
    loss, params, batch = chain(stages=2)
    step = training_step(loss, optax.sgd(0.1))
    params = [params[0], params[0]]
    expected = jax.jit(step)(params, optax.sgd(0.1).init(params), *batch)

    results = jipu.jit(step, donate_argnums=0)(params, optax.sgd(0.1).init(params), *batch)

    assert_close(results, expected)


def test_an_array_that_is_both_donated_and_not_survives():
    x = jnp.arange(4.0)

    assert_close(jipu.jit(lambda a, b: a + b, donate_argnums=0)(x, x), 2 * np.arange(4, dtype="f"))
    assert not x.is_deleted()


def test_an_input_returned_unchanged_can_be_donated_without_harm_to_the_original():
    x = jnp.arange(4.0)
    same, twice, again = jipu.jit(lambda x: (x, (y := x * 2), y))(x)

    jipu.jit(lambda a, b: (a + 1, b + 1), donate_argnums=(0, 1))(same, twice)

    assert same.is_deleted()
    assert_close((x, again), (np.arange(4, dtype="f"), 2 * np.arange(4, dtype="f")))


def test_a_donated_input_returned_unchanged_is_not_copied():
    frozen = jax.device_put(jnp.arange(4.0), jax.devices()[0])
    address = frozen.unsafe_buffer_pointer()

    result, _ = jipu.jit(lambda w, x: (w, w * x), donate_argnums=0)(frozen, 2.0)

    assert result.unsafe_buffer_pointer() == address


@pytest.mark.parametrize("stages", [2, 10])
def test_arguments_that_were_not_donated_are_intact(stages):
    loss, params, batch = chain(stages)
    args = (params, ADAM.init(params), *batch)
    saved = jax.tree.map(np.array, args)
    step = jipu.jit(training_step(loss, ADAM))

    assert_close(step(*args), step(*args), tolerance=0)
    assert_close(args, saved, tolerance=0)


def test_a_donated_numpy_array_is_left_alone():
    x = np.ones(1 << 16, np.float32)

    assert jipu.jit(lambda x: x + 1, donate_argnums=0)(x)[0] == 2
    assert np.all(x == 1)


def test_the_host_runs_a_bounded_way_ahead_of_the_devices():
    loss, params, batch = chain(stages=2, width=64, batch=64 * 4096)
    shapes = jax.eval_shape(lambda: (params, *batch))
    lowered = lowered_for(jipu.value_and_grad(loss, micro_batches=64), *shapes)

    queues, finished, ahead = defaultdict(deque), -1, 0
    for call, micro_batch in lowered.dispatched():
        if isinstance(each := call.instruction, Enqueue):
            queues[each.queue].append(micro_batch)
            ahead = max(ahead, micro_batch - finished)
        while isinstance(each, Drain) and len(queues[each.queue]) > each.most:
            finished = max(finished, queues[each.queue].popleft())

    assert 1 < ahead <= 5


def test_an_array_that_the_step_closes_over_may_be_donated():
    start = jnp.ones(3)
    step = jipu.jit(lambda w: (w + start) * start, donate_argnums=0)

    assert step(step(start)).tolist() == [3, 3, 3]


def test_all_shapes_share_one_copy_of_an_array_that_the_step_closes_over():
    table = jnp.ones((7, 11))
    step = jipu.jit(lambda x: (x @ table).sum())

    assert [step(jnp.ones((rows, 7))) for rows in (1, 2, 3)] == [77, 154, 231]
    assert sum(array.shape == table.shape for array in jax.live_arrays()) == 2


@pytest.mark.parametrize("stage", [0, 1])
def test_an_argument_may_have_any_layout(stage):
    x = jnp.arange(6.0).reshape(2, 3)
    by_column = jax.device_put(x, Format(Layout((1, 0)), x.sharding))

    assert_close(jipu.jit(jipu.stage(stage)(jnp.sin))(by_column), jnp.sin(x))


def test_a_result_that_is_put_in_host_memory_comes_back_there():
    def function(x):
        return jax.device_put(jipu.stage(1)(jnp.sin)(x), jax.memory.Space.Host)

    result = jipu.jit(function)(x := jnp.arange(4.0))

    assert (result.sharding.memory_kind, device_ids(result)) == ("pinned_host", [1])
    assert_close(result, jnp.sin(x))
