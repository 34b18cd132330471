"""Loops over tokens give `jax.jit`'s results, and their micro-batches take turns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jipu
from jipu.lower.calls import distinct_calls
from jipu.plan.types import Run
from tests.generate import decoder
from tests.generate.decoder import (
    END,
    LENGTH,
    PROMPTS,
    empty_cache,
    greedy,
    listed,
    stacked,
    until_end,
)
from tests.internals import lowered_for
from tests.oracle import assert_close, check, device_ids, normal

PARAMS, KEY = decoder.parameters(), jax.random.key(0)
BY_ROWS = {"in_axes": (None, 0, 1), "out_axes": (0, 1)}  # of a stacked cache
CUTS = {"even": (0, 0, 1, 1), "uneven": (0, 1, 1, 1), "four": (0, 1, 2, 3)}


def looped(function, micro_batches, **axes):
    return (
        jipu.pipeline(function, micro_batches=micro_batches, **axes) if micro_batches else function
    )


@pytest.mark.parametrize(("cuts", "micro_batches"), [("even", 0), ("uneven", 2), ("four", 4)])
def test_a_scan_keeps_a_stacked_cache_on_its_stages(cuts, micro_batches):
    generate = looped(greedy(stacked(CUTS[cuts])), micro_batches, **BY_ROWS)
    (_, cache), _ = check(generate, PARAMS, PROMPTS, empty_cache(4), tolerance=1e-4)
    assert device_ids(cache) == sorted(set(CUTS[cuts]))


@pytest.mark.parametrize("micro_batches", [0, 2])
def test_a_scan_updates_donated_caches_on_their_stages(micro_batches):
    generate = looped(greedy(listed), micro_batches)
    step = jipu.jit(generate, donate_argnums=2)
    _, old = step(PARAMS, PROMPTS, list(empty_cache(4)))
    expected = jax.jit(generate)(PARAMS, PROMPTS, [np.array(cache) for cache in old])
    tokens, new = step(PARAMS, PROMPTS, old)
    assert_close((tokens, new), expected, 1e-3)
    assert [device_ids(cache) for cache in new] == [[0], [0], [1], [1]]
    assert all(cache.is_deleted() for cache in old)


@pytest.mark.parametrize("micro_batches", [0, 8])
def test_sampling_stops_at_the_end_token(micro_batches):
    generate = looped(until_end(stacked()), micro_batches)
    tokens, trips = jax.device_get(check(generate, PARAMS, jnp.arange(8), KEY)[0])
    if micro_batches:  # more than are in flight at once, and one that ends before it begins
        assert trips[END] == 0 and len(set(trips.tolist())) > 2
        assert all(
            row[n - 1] == END for row, n in zip(tokens, trips, strict=True) if 0 < n < LENGTH
        )


def test_a_micro_batch_that_has_stopped_does_no_more_work():
    seen = []
    generate = until_end(stacked(), lambda position: jax.debug.callback(seen.append, position))
    _, trips = jipu.jit(looped(generate, 4))(PARAMS, PROMPTS, KEY)
    jax.effects_barrier()
    assert len(seen) == trips.sum() < 4 * trips.max()


def stage_order(micro_batches, **options):
    """The IPU and micro-batch of each call that reads weights, in the host's order."""
    generate = looped(greedy(stacked(), 3), micro_batches, **BY_ROWS)
    lowered = lowered_for(generate, PARAMS, PROMPTS, empty_cache(4), **options)
    runs = ((call.instruction, trip) for call, trip in lowered.dispatched())
    return " ".join(
        f"{run.task.stage.ipu}{'abcd'[trip]}"
        for run, trip in runs
        if isinstance(run, Run) and run.task.program.work.full_flops
    )


def test_micro_batches_take_turns_at_each_token():
    assert stage_order(2) == " ".join(["0a 1a 0b 1b"] * 3)
    assert stage_order(2, schedule="sequential") == " ".join(["0a 1a"] * 3 + ["0b 1b"] * 3)


def test_the_calls_do_not_grow_with_the_tokens():
    def count(tokens):
        generate = looped(greedy(stacked(), tokens), 2, **BY_ROWS)
        lowered = lowered_for(generate, PARAMS, PROMPTS, empty_cache(4))
        return len(list(distinct_calls(lowered.calls))), len(lowered.plan.buffers)

    assert count(3) == count(30_000)


def two_stages(w, x):
    x = jipu.stage(0)(lambda: jnp.sin(x @ w[0]))()
    return jipu.stage(1)(lambda: jnp.cos(x @ w[1]))()


W, X = [normal(0, 3, 3), normal(1, 3, 3)], normal(2, 4, 3)


def repeated(w, x, count=3):
    return lax.fori_loop(0, count, lambda _, x: two_stages(w, x), x)


def nested(w, x):
    def outer(x, count):
        x = repeated(w, x, count)
        return x, x.sum()

    x, sums = lax.scan(outer, x, jnp.arange(3), reverse=True)
    return repeated(w, x + sums[0])


def by_row(w, x):
    return jax.vmap(lambda row: repeated(w, row, (9 * jnp.abs(row[0])).astype(int)))(x)


def swapped(w, x):
    def trip(state, _):
        a, b, fixed = state
        return (b, two_stages(w, a), fixed), None

    return sum(lax.scan(trip, (x, x, x), length=3)[0])


@pytest.mark.parametrize("function", [nested, by_row, swapped])
@pytest.mark.parametrize("micro_batches", [0, 2])
def test_other_shapes_of_loop(function, micro_batches):
    check(looped(function, micro_batches), W, X)


def test_every_way_to_collect():
    ways = "concat", "stack", "sum", "mean", "last"
    check(looped(lambda w, x: (repeated(w, x),) * len(ways), 4, collect=ways), W, X)


def test_a_pipeline_inside_a_while_loop():
    def until_small(w, x):
        step = lambda s: (s[0] + 1, looped(two_stages, 2)(w, s[1]))  # noqa: E731
        return lax.while_loop(lambda s: s[0] < 3, step, (0, x))

    assert check(until_small, W, X)[1].pipelined


def test_stages_that_share_a_device_make_one_call():
    generate = looped(until_end(stacked()), 2)
    assert lowered_for(generate, PARAMS, PROMPTS, KEY, devices=1).count_programs() == 1

    def on_one_ipu(w, x):
        def trip(_, x):
            x = jipu.stage(0)(lambda: x @ w[0])()
            return jipu.stage(1, ipu=0)(lambda: jnp.sin(x @ w[1]))()

        return lax.fori_loop(0, (9 * jnp.abs(x[0, 0])).astype(int), trip, x)

    check(looped(on_one_ipu, 2), W, X)


def test_on_a_mesh():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("stage", "model"))
    specs = {"embedding": jax.P(), "layers": jax.P(None, None, "model")}
    generate = looped(until_end(stacked()), 2)
    step = jipu.jit(generate, jipu.Options(mesh=mesh), in_shardings=(specs, None, None))
    assert_close(step(PARAMS, PROMPTS, KEY), jax.jit(generate)(PARAMS, PROMPTS, KEY))


def test_a_saved_loop_gives_the_same_tokens(tmp_path):
    step = jipu.jit(looped(until_end(stacked()), 4)).compile(PARAMS, PROMPTS, KEY)
    step.save(path := tmp_path / "generate.jipu", frozen=(PARAMS,))
    loaded = jipu.load(path)
    assert_close(loaded(PROMPTS, KEY), step(PARAMS, PROMPTS, KEY))
    assert loaded.report.schedules == step.report.schedules


@pytest.mark.parametrize("settings", [{}, {"accumulate_dtype": "bfloat16"}])
def test_a_scan_across_stages_under_a_gradient(settings):
    function = jipu.value_and_grad(lambda w, x: repeated(w, x).sum(), micro_batches=2, **settings)

    _, report = check(function, W, X, tolerance=2e-2 if settings else 1e-5)

    assert report.schedule.name == "round_robin"


def test_a_gradient_through_the_tokens_of_stacked_layers_stays_on_their_stages():
    def loss(params, token):
        def one(state, position):
            logits, cache = stacked()(params, *state, position)
            return (logits.argmax(-1), cache), logits

        return lax.scan(one, (token, empty_cache(len(token))), jnp.arange(3))[1].var()

    gradients, _ = check(jipu.grad(loss, micro_batches=2), PARAMS, PROMPTS, tolerance=1e-3)

    assert gradients["layers"].sharding.shard_shape((4, 8, 8)) == (2, 8, 8)


def test_a_while_loop_that_jax_cannot_differentiate_is_refused():
    with pytest.raises(jipu.Error, match=r"(?s)cannot differentiate.*test_loops.py"):
        jipu.jit(jipu.grad(lambda w, x: by_row(w, x).sum(), micro_batches=2))(W, X)


@pytest.mark.parametrize("needs_batch", [False, True])
def test_micro_batches_with_token_loops_hand_on_state(needs_batch):
    def generate(state, w, x):
        y = repeated(w, x * state)
        return state + (y.mean() if needs_batch else 1), y

    check(looped(generate, 2, carry=0, in_axes=(None, None, 0)), jnp.float32(1), W, X)


@pytest.mark.parametrize("axis", ["replica", "data"])
def test_a_cache_is_split_like_the_rows_of_its_micro_batch(axis):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("stage", "data"))
    generate, args = looped(until_end(stacked()), 2), (PARAMS, PROMPTS, KEY)
    step = jipu.jit(generate, jipu.Options(mesh=mesh), in_shardings=(None, jax.P("data"), None))
    step = step if axis == "data" else jipu.jit(generate, jipu.Options(replicas=2))

    assert_close(step(*args), jax.jit(generate)(*args))

    buffers = step._cache.look_up(args, {})[0].decision.plan.buffers
    caches = {b.placement.spec for b in buffers if b.aval.shape == (2, 2, LENGTH, 8)}
    assert caches == {((), (axis,))}


@pytest.mark.parametrize("step", [stacked(), listed], ids=["stacked", "listed"])
def test_the_planner_cuts_a_token_loop(step):
    def generate(params, token):
        cache = empty_cache(len(token))
        return greedy(step)(params, token, list(cache) if step is listed else cache)[0]

    function = looped(jipu.remove_stages(generate), 2)

    _, report = check(function, PARAMS, PROMPTS, auto_partition=2)

    assert report.schedule.name == "round_robin" and report.ipus == 2


def test_measuring_and_the_planner():
    measured = jipu.jit(looped(repeated, 2)).compile(W, X).measure(W, X).measured
    assert {task.micro_batch for task in measured.tasks[1]} >= {0, 1}
    check(looped(repeated, 2), W, X, schedule="auto")


def test_keys_come_back_from_a_loop():
    def split(w, x, key):
        trip = lambda _, s: (two_stages(w, s[0]), jax.random.split(s[1])[0])  # noqa: E731
        return lax.fori_loop(0, 2, trip, (x, key))

    check(looped(split, 2, collect=("concat", "stack")), W, X, KEY)


def test_unmarked_matmuls_are_stage_zero_or_refused():
    def trip(w, x):
        x = jipu.stage(1)(jnp.sin)(x @ w[0])
        return jipu.stage(2)(jnp.cos)(x) @ w[1]

    function = looped(lambda w, x: lax.fori_loop(0, 2, lambda _, x: trip(w, x), x), 2)
    ops = check(function, W, X)[1].ops
    assert [op.ipu for op in ops if op.primitive == "dot_general"] == [0, 2]
    strict = jipu.Options(strict_stages=True)
    with pytest.raises(jipu.Error, match="No active stage for dot_general"):
        jipu.jit(function, strict).report(W, X)
    assert jipu.jit(looped(repeated, 2), strict).report(W, X).pipelined
    decode = looped(lambda *args: stacked()(*args, 0), 2, **BY_ROWS)
    assert jipu.jit(decode, strict).report(PARAMS, PROMPTS, empty_cache(4)).pipelined
