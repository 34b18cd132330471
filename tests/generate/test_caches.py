"""A cache is held once, and updated where it lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from jipu.lower.calls import HostLoop, distinct_calls
from jipu.plan.types import Exchange, Run, Transfer
from tests.generate import decoder
from tests.generate.decoder import PROMPTS, empty_cache, greedy, listed, stacked
from tests.internals import lowered_for
from tests.oracle import assert_close, check, normal

PARAMS, LONG = decoder.parameters(), 1 << 12
BY_ROWS = {"in_axes": (None, 0, 1, None), "out_axes": (0, 1)}


def peak(function, *args, **jit):
    """Of all IPUs, in caches for four rows."""
    report = jipu.jit(function, jipu.Options(target=None), **jit).report(*args)
    return sum(memory.total for memory in report.memory) / empty_cache(4, LONG).nbytes


@pytest.mark.parametrize(
    ("step", "cache", "axes"),
    [(listed, list, {"in_axes": (None, 0, 0, None)}), (stacked(), jnp.asarray, BY_ROWS)],
    ids=["list", "stack"],
)
def test_one_token_for_micro_batches_of_a_donated_cache(step, cache, axes):
    decode = jipu.pipeline(step, micro_batches=4, **axes)
    assert peak(decode, PARAMS, PROMPTS, cache(empty_cache(4, LONG)), 0, donate_argnums=2) < 1.5
    compiled = jipu.jit(decode, donate_argnums=2)
    _, old = compiled(PARAMS, PROMPTS, cache(empty_cache(4)), 0)
    expected = jax.jit(decode)(PARAMS, PROMPTS, jax.tree.map(np.array, old), 1)
    assert_close(compiled(PARAMS, PROMPTS, old, 1), expected)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old))


def test_a_cache_that_an_earlier_stage_reads_is_cut_like_any_batch():
    def step(cache, x):
        h = jipu.stage(0)(lambda: x + cache.sum(1))()
        return jipu.stage(1)(lambda: cache.at[:, 1].set(h))()

    check(jipu.pipeline(step, micro_batches=2, in_axes=0), normal(0, 4, 3), normal(1, 4))


def test_layers_that_are_indexed_and_stacked_again():
    def step(params, token, cache, position):
        logits, caches = listed(params, token, list(cache), position)
        return logits, jnp.stack(caches)

    check(jipu.pipeline(step, micro_batches=2, **BY_ROWS), PARAMS, PROMPTS, empty_cache(4), 1)
    check(greedy(step, 2), PARAMS, PROMPTS, empty_cache(4))


@pytest.mark.parametrize("ids", [(0, 0, 1, 1), (0, 1, 1, 1)])
def test_a_token_moves_no_cache_and_no_weight(ids):
    def generate(params, token):
        return greedy(stacked(ids))(params, token, empty_cache(len(token), LONG))[0]

    function = jipu.pipeline(generate, micro_batches=2)
    lowered = lowered_for(function, PARAMS, PROMPTS)
    (loop,) = (call for call in lowered.calls if isinstance(call.instruction, HostLoop))
    moves = [c.instruction for c in distinct_calls([loop])]
    moved = [s for each in moves if isinstance(each, Transfer | Exchange) for s in each.inputs]
    assert 0 < max(lowered.plan.buffers[slot].aval.size for slot in moved) <= 2 * decoder.WIDTH
    assert 1 <= peak(function, PARAMS, PROMPTS) < 1.3


WRITES = {
    "slice": lambda c, new, at: jax.lax.dynamic_update_slice(c, new[:, None], (0, at[0] - 9, 0)),
    "set, then add": lambda c, new, at: c.at[:, 0].set(new).at[:, 2].add(c[:, 1]),
    "by row": lambda c, new, at: c.at[jnp.arange(len(c)), at].set(new, mode="drop"),
    "mapped": jax.vmap(lambda c, new, at: c.at[at].set(new, mode="clip")),
    "one row": lambda c, new, at: jax.lax.dynamic_update_slice(c, new[:1, None], (at[0], 1, 0)),
    "masked": lambda c, new, at: jnp.where(c > 0, c, new[:, None]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_ways_to_write_a_cache_even_out_of_bounds(write):
    def step(h, at, stack, single):
        def layer(h, cache):
            cache = write(cache, h, at)
            return jnp.sin(h + cache.sum(1)), cache

        with jipu.stages([0, 1]):
            h, stack = jax.lax.scan(layer, h, stack, reverse=True)
        return (*jipu.stage(1)(layer)(h, single), stack)

    decode = jipu.pipeline(step, micro_batches=2, in_axes=(0, 0, 1, 0), out_axes=(0, 0, 1))
    check(
        decode, normal(0, 4, 2), jnp.array([1, 7, 8, 0]), normal(1, 4, 4, 3, 2), normal(2, 4, 3, 2)
    )


def test_a_loop_around_the_pipeline_holds_its_cache_once():
    generate = greedy(jipu.pipeline(stacked(), micro_batches=4, **BY_ROWS), 3)
    assert peak(generate, PARAMS, PROMPTS, empty_cache(4, LONG), donate_argnums=2) < 1.5
    step = jipu.jit(generate, donate_argnums=2)
    _, old = step(PARAMS, PROMPTS, empty_cache(4))
    expected = jax.jit(generate)(PARAMS, PROMPTS, np.array(old))
    assert_close(step(PARAMS, PROMPTS, old), expected, 1e-3)
    assert old.is_deleted()


@pytest.mark.parametrize("prefills", [False, True])
@pytest.mark.parametrize("step", [stacked(), listed], ids=["stack", "list"])
def test_token_loops_in_flight_share_a_donated_cache(step, prefills):
    def generate(params, token, cache):
        if prefills:
            logits, cache = step(params, token, cache, 7)
            token = logits.argmax(-1)
        tokens, new = greedy(step, 3)(params, token, cache)
        return (tokens, cache[1][:, 0], new[2][:, 0]), new

    def cache(*args):
        empty = empty_cache(*args) + normal(0, 4, 1, 1)
        return list(empty) if step is listed else empty

    axes = (
        {"in_axes": (None, 0, 0)}
        if step is listed
        else {"in_axes": (None, 0, 1), "out_axes": (0, 1)}
    )
    function = jipu.pipeline(generate, micro_batches=4, **axes)
    _, report = check(function, PARAMS, PROMPTS, cache(4), tolerance=1e-4)

    assert report.schedule.name == "round_robin"
    lowered = lowered_for(function, PARAMS, PROMPTS, cache(4, LONG))
    (outer,) = (
        call.instruction for call in lowered.calls if isinstance(call.instruction, HostLoop)
    )
    assert sum(block.loop is not None for block in outer.blocks) == 1  # so no lock holds it
    only_cache = jipu.pipeline(lambda *args: (None, generate(*args)[1]), micro_batches=4, **axes)
    assert peak(only_cache, PARAMS, PROMPTS, cache(4, LONG), donate_argnums=2) < 1.4


def test_the_last_result_of_a_token_loop_is_not_shared():
    def generate(params, token):
        return greedy(stacked(), 3)(params, token, empty_cache(len(token)))[1]

    check(jipu.pipeline(generate, micro_batches=4, collect="last"), PARAMS, PROMPTS, tolerance=1e-4)


def test_caches_keep_their_memory_when_a_large_stage_is_several_tasks():
    def layer(h, own):
        keys, values = (cache.at[:, 0].set(h @ own[0]) for cache in own[1])
        return keys.sum(1) * values.sum(1), (keys, values)

    def step(weights, h, caches):
        with jipu.stages([0, 1]):
            return jax.lax.scan(layer, h, (weights, caches))

    shapes = (16, 1024, 1024), (8, 1024), (16, 8, 1024, 1024)
    weights, h, cache = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    decode = jipu.pipeline(step, micro_batches=4, in_axes=(None, 0, 1), out_axes=(0, 1))
    lowered = lowered_for(decode, weights, h, (cache, cache), donated=(2, 3))
    for run in (c.instruction for c in distinct_calls(lowered.calls)):
        for position, slot in enumerate(run.outputs if isinstance(run, Run) else ()):
            if lowered.plan.buffers[slot].aval.shape == (8, 8, 1024, 1024):
                assert position in dict(lowered.interfaces[run.task].reuse)
