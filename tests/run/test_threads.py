"""Programs that block the thread that starts them, as a callback does on a CPU."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jipu
from jipu.run import executor
from tests.generate import decoder
from tests.oracle import chain, check, training_step
from tests.passes.stacks import models


def launchers():
    return [thread for thread in threading.enumerate() if thread.name == "jipu-launch"]


def pipeline(first, second, count=4):
    """Two stages that each show their micro-batch, a number, to a function."""

    def shown(function, x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda x: (function(int(x[0])), x)[1], like, x)

    def model(x):
        return jipu.stage(1)(lambda x: shown(second, x))(jipu.stage(0)(lambda: shown(first, x))())

    step = jipu.jit(jipu.pipeline(model, micro_batches=count, in_axes=0))
    return lambda: step(np.arange(count, dtype=np.float32)).tolist()


def test_blocking_stages_overlap_and_each_keeps_its_order():
    both, seen = threading.Barrier(2, timeout=60), ([], [])

    def first(number):
        seen[0].append(number)
        return number > 0 and both.wait()

    def second(number):
        seen[1].append(number)
        return number < 3 and both.wait()

    assert pipeline(first, second)() == seen[0] == seen[1] == [0, 1, 2, 3]
    assert launchers() == []


def test_a_step_that_cannot_block_starts_no_thread():
    loss, params, batch = chain(2)
    compiled = jipu.jit(jipu.grad(loss, micro_batches=2)).compile(params, *batch)

    assert not compiled._executor.uses_threads


def test_an_error_or_an_interrupt_stops_the_step_and_the_next_one_runs():
    seen, faults = [], [lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)]
    faults.append(lambda: 1 / 0)

    def second(number):
        seen.append(number)
        return number == 1 and faults and faults.pop()()

    run = pipeline(lambda _: None, second, count=600)
    for kind, message in (Exception, "division by zero"), (KeyboardInterrupt, None):
        with pytest.raises(kind, match=message):
            run()
        assert launchers() == [] and len(seen) < 600
        seen.clear()
    assert run() == list(range(600))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(executor, "_may_block", lambda _: True)


@pytest.mark.parametrize(
    "options",
    [{"replicas": 2, "schedule": "zero_bubble"}, {"offload_optimizer_state": True}],
    ids=str,
)
def test_threads_train_an_unevenly_cut_stack(as_on_a_gpu, options):
    loss, params, x = models.model(models.scanned([0, 1, 1, 1]), layers=4)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.01))

    check(training_step(loss, optimizer, 2), params, optimizer.init(params), x, **options)


def test_threads_decode_until_each_micro_batch_ends(as_on_a_gpu):
    generate = jipu.pipeline(decoder.until_end(decoder.stacked()), micro_batches=4)

    check(generate, decoder.parameters(), decoder.PROMPTS, jax.random.key(0))


def test_threads_have_the_callers_settings(as_on_a_gpu):
    def model(x):
        return jipu.stage(1)(jnp.sin)(y := jipu.stage(0)(jnp.cos)(x)), y, y

    with jax.enable_x64(True):
        check(model, np.linspace(0, 1, 4), tolerance=1e-14)
