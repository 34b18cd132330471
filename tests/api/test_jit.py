import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from tests.oracle import assert_close, chain, check, device_ids, normal


def test_it_is_a_decorator_with_or_without_arguments():
    @jipu.jit
    def bare(x):
        """Doubles."""
        return 2 * x

    @jipu.jit(options=jipu.Options(schedule="gpipe"), static_argnums=0)
    def with_arguments(times, x, *, plus):
        return sum(x for _ in range(times)) + plus

    assert (bare(2.0), bare.__doc__) == (4, "Doubles.")
    assert (with_arguments(2, 5, plus=1), with_arguments(3, 5, plus=2)) == (11, 17)
    assert with_arguments.compile(4, 5, plus=1)(10, plus=3) == 43


def test_it_traces_once_for_each_type_of_arguments():
    traced = []
    step = jipu.jit(lambda x: traced.append(x.shape) or x + 1)

    for size in (2, 3, 2):
        step.report(jax.ShapeDtypeStruct((size,), jnp.float32))
        step(np.ones(size))
        step(jnp.ones(size))

    assert traced == [(2,), (3,)]


def test_configure_accepts_the_count_that_jax_already_has():
    jipu.configure(devices=jax.device_count())

    assert jax.device_count() == 8


def test_constants_literals_and_nothing_are_results_too():
    table = normal(0, 3)

    results, _ = check(lambda x: (table, 1.5, None, {}, table[x], jnp.zeros(2, bool)), 1)

    assert not results[0].is_deleted()
    assert jipu.jit(lambda: None)() is None


def test_weak_types_are_kept():
    results = jipu.jit(lambda scale, x: (scale * 2, scale * x))(3.0, jnp.ones(2, jnp.float16))

    assert [(r.dtype, r.weak_type) for r in results] == [("float32", True), ("float16", False)]


def test_whole_values_reach_every_micro_batch():
    offset = normal(1, 4)

    def model(params, x, table, scale, word, *, shift):
        with jipu.stage(0):
            h = getattr(jnp, word)(x * params + offset)
        with jipu.stage(1):
            return h * scale + table + shift, word, scale

    def step(params, x, table, shift):
        function = jipu.pipeline(model, micro_batches=4, in_axes=(None, 0, None, 0, 0))
        y, word, scales = function(params, x, table, 3.0, "sin", shift=shift)
        assert word == "sin"
        return y, scales

    args = normal(2, 4), normal(3, 8, 4), normal(4, 4), normal(5, 4)
    (y, scales), _ = check(step, *args)

    assert_close(y, jnp.sin(args[1] * args[0] + offset) * 3 + args[2] + args[3])
    assert_close(scales, np.full(4, 3, np.float32))


def test_each_micro_batch_gets_its_own_part_of_a_key():
    key = jax.random.key(7)
    function = jipu.pipeline(jipu.stage(1)(jax.random.uniform), micro_batches=3, in_axes=0)

    draws, _ = check(function, key)

    assert_close(draws, jnp.stack([jax.random.uniform(k) for k in jax.random.split(key, 3)]))


def test_the_gradient_of_an_argument_that_is_cut():
    def loss(x):
        return jipu.stage(1)(jnp.mean)(jipu.stage(0)(jnp.sin)(x) ** 2)

    x = normal(0, 6, 2)
    results, _ = check(jipu.value_and_grad(loss, micro_batches=3, in_axes=0), x)

    assert_close(results, jax.value_and_grad(loss)(x))


@pytest.mark.parametrize("dtype", [jnp.float64, jnp.complex128])
def test_wide_types(dtype):
    with jax.enable_x64():
        loss, params, batch = chain(stages=2)
        params = jax.tree.map(lambda w: w.astype(dtype), params)
        step = jipu.value_and_grad(lambda *args: loss(*args).real, micro_batches=2)
        (_, gradients), _ = check(step, params, *batch, tolerance=1e-12)

    assert gradients[0]["w"].dtype == dtype


def test_a_jitted_function_inside_another_keeps_its_marks():
    inner = jipu.jit(jipu.stage(2)(jnp.sin))

    assert device_ids(jipu.jit(lambda x: inner(x) + 1)(1.0)) == [2]


def test_a_constant_loss_has_zero_gradients():
    (value, gradient), _ = check(
        jipu.value_and_grad(lambda w, x: 1.5, micro_batches=2), normal(0, 2), normal(1, 2)
    )

    assert_close((value, gradient), (np.float32(1.5), np.zeros(2, np.float32)))


def test_with_jit_disabled_a_step_runs_op_by_op_on_results_of_a_pipeline():
    loss, params, batch = chain(stages=2)
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=2))
    _, spread = step(params, *batch)

    with jax.disable_jit():
        eager = step(spread, *batch)

    assert_close(eager, step(spread, *batch))


def test_transfers_between_stages_pass_a_transfer_guard():
    loss, params, batch = chain(stages=2)
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=2))
    expected = step(params, *batch)

    with jax.transfer_guard("disallow"):
        results = step(params, *batch)

    assert_close(results, expected)


def test_a_mesh_around_the_call_is_refused():
    with jax.set_mesh(jax.make_mesh((8,), ("data",))), pytest.raises(jipu.Error, match="set_mesh"):
        jipu.jit(jnp.sin)(1.0)


def test_a_report_is_named_after_the_function_inside_a_partial():
    assert jipu.jit(functools.partial(jnp.add, 1)).report(2).name == "add"


def test_out_shardings_add_no_ipu_to_a_pipeline():
    loss, params, batch = chain(2)
    gradient = jipu.value_and_grad(loss, micro_batches=2)
    third = jnp.ones(1, device=jax.devices()[2]).sharding
    step = jipu.jit(lambda: (gradient(params, *batch), jnp.zeros(3)), out_shardings=third)

    assert step.report().ipus == 2
    assert all(device_ids(leaf) == [2] for leaf in jax.tree.leaves(step()))


def test_a_loop_leaks_no_tracer():
    loss, params, batch = chain(2)
    with jax.checking_leaks():
        check(jipu.value_and_grad(loss, micro_batches=2), params, *batch)


@jipu.stage(1)
def squares(w, x):
    return jnp.sum((w * x) ** 2)


@pytest.mark.parametrize("loop", [jipu.pipeline, jipu.value_and_grad])
def test_a_loop_pickles_and_shows_its_marks(loop):
    step = jipu.jit(loop(squares, micro_batches=2))
    copy = pickle.loads(pickle.dumps(step))
    args = jnp.arange(2.0), jnp.ones((4, 2))

    assert_close(copy(*args), step(*args))
    assert f"jipu.{loop.__name__}(stage(1)(<function squares" in repr(copy)


def test_a_lone_surrogate_in_a_name_is_escaped(tmp_path):
    def f(x):
        with jax.named_scope("s\udc80"):
            return jipu.stage(0, name="a\udc80")(jnp.sin)(x)

    f.__name__ = "f\udc80"
    executable = jipu.jit(f).compile(jnp.zeros(2))
    executable.save(tmp_path / "f.jipu")
    executable.report.save(tmp_path / "f.html")

    assert_close(jipu.load(tmp_path / "f.jipu")(jnp.zeros(2)), jnp.zeros(2))
    assert rb"f\udc80" in str(executable.report).encode()
    assert executable.report.stages[0].name == r"a\udc80"
