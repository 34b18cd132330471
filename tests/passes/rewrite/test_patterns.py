import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from jipu.options import PATTERNS
from jipu.passes.rewrite.patterns import REWRITES
from tests.oracle import assert_close, chain, check, normal, training_step

FOUR_TILES = dataclasses.replace(jipu.targets.MK2, tiles=4)


def broadcast_then_cast(shape):
    def function(x, cotangent):
        y, pull_back = jax.vjp(lambda x: jnp.broadcast_to(x, shape).astype(jnp.float32) + 1, x)
        return y, pull_back(cotangent)

    return function, normal(0, 2, 1, 3, 1, dtype=jnp.float16), jnp.full(shape, 1 / 64, jnp.float32)


def memory(function, *args, patterns):
    options = jipu.Options(target=FOUR_TILES, patterns=patterns)
    return jipu.jit(function, options).report(*args).memory[0]


def primitives(report, *names):
    return [op.primitive for op in report.ops if op.primitive in names]


def test_every_pattern_has_a_rewrite():
    assert {*REWRITES, "in_place"} == set(PATTERNS)


@pytest.mark.parametrize("others", [(), ("in_place",)])
def test_expand_cast_saves_memory(others):
    case = broadcast_then_cast((2, 50, 3, 50))
    without, with_it = (memory(*case, patterns=(*others, *x)) for x in ((), ("expand_cast",)))
    assert with_it.total < without.total
    assert with_it.max_tile < without.max_tile


@pytest.mark.parametrize("others", [(), ("in_place",)])
def test_expand_cast_leaves_a_broadcast_that_keeps_the_shape(others):
    case = broadcast_then_cast((2, 1, 3, 1))
    without, with_it = (memory(*case, patterns=(*others, *x)) for x in ((), ("expand_cast",)))
    assert (with_it.total, with_it.max_tile) == (without.total, without.max_tile)


def test_expand_cast_changes_both_passes_of_what_runs():
    names = broadcast, cast, total = "broadcast_in_dim", "convert_element_type", "reduce_sum"
    case = broadcast_then_cast((2, 5, 3, 5))
    _, report = check(*case, tolerance=1e-2)
    assert primitives(report, *names)[:4] == [cast, broadcast, total, cast]
    _, report = check(*case, tolerance=1e-2, patterns=())
    assert primitives(report, *names)[:4] == [broadcast, cast, cast, total]


def test_expand_cast_never_moves_a_gradients_sum_to_a_narrower_type():
    def loss(w, x):
        return (jnp.broadcast_to(w, x.shape).astype(jnp.float16) * x).astype(jnp.float32).sum()

    gradient = jipu.jit(jipu.value_and_grad(loss, micro_batches=1))
    assert gradient(jnp.ones(1), jnp.full(4, 60_000, jnp.float16))[1] == 240_000


@pytest.mark.parametrize("pick", [lambda t, i: t[i], lambda t, i: t[:2] * i[:, None]])
def test_slice_cast_converts_only_what_is_picked(pick):
    def loss(table, rows):
        return (pick(table.astype(jnp.bfloat16), rows).astype(jnp.float32) ** 2).sum()

    args = normal(0, 512, 16), jnp.array([3, 7, 7, 1])
    check(jipu.value_and_grad(loss, micro_batches=2), *args, tolerance=2e-2)
    without, with_it = (memory(loss, args[0], args[1][:2], patterns=x) for x in ((), PATTERNS))
    assert with_it.total < without.total - args[0].nbytes // 4


def test_a_value_with_another_reader_is_left_alone():
    def function(x):
        narrow = x.astype(jnp.float16)
        return narrow[:2], narrow

    _, report = check(function, normal(0, 8))
    assert [op.primitive for op in report.ops] == ["convert_element_type", "slice"]


@pytest.mark.parametrize(("patterns", "reused"), [(("in_place",), True), ((), False)])
def test_in_place_decides_whether_real_buffers_are_reused(patterns, reused):
    x = jnp.ones(1024) + 1
    address = x.unsafe_buffer_pointer()
    step = jipu.jit(lambda x: jnp.tanh(x) * 2, jipu.Options(patterns=patterns), donate_argnums=0)
    assert step.report(x).memory[0].total == (1 if reused else 2) * x.nbytes
    assert (step(x).unsafe_buffer_pointer() == address) == reused


def test_a_pipeline_trains_with_no_patterns():
    loss, params, batch = chain(2)
    optimizer = optax.sgd(0.1)
    step, args = training_step(loss, optimizer), (params, optimizer.init(params), *batch)
    assert_close(jipu.jit(step, jipu.Options(patterns=[]))(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(
    ("patterns", "message"), [(["fuse"], "Unknown pattern 'fuse'"), ("in_place", "Give names")]
)
def test_bad_patterns_are_refused(patterns, message):
    with pytest.raises(jipu.Error, match=message):
        jipu.Options(patterns=patterns)
