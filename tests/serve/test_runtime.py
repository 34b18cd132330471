import threading
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from jipu.serve.engine import QUEUE_LIMIT, Engine
from tests.oracle import assert_close, device_ids
from tests.subprocesses import output_of

PARAMS = {"scale": np.full(4, 3, "f4"), "shift": np.arange(4, dtype="f4")}


def affine(params, x):
    with jipu.stage(0):
        x = x * params["scale"]
    with jipu.stage(1):
        return x + params["shift"]


def count(state, x):
    total = affine(PARAMS, x) + state["total"]
    return {"total": total, "calls": state["calls"] + 1}, total


def request(number):
    return np.full(4, number, "f4")


@pytest.fixture(scope="module")
def stateless(tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "affine.jipu"
    jipu.jit(affine, donate_argnums=(0, 1)).compile(PARAMS, request(0)).save(path)
    return path


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "count.jipu"
    jipu.jit(count, donate_argnums=0).compile(first_state(), request(0)).save(path)
    return path


def first_state():
    return {"total": jax.device_put(jnp.zeros(4), jax.devices()[1]), "calls": jnp.int32(0)}


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def test_a_new_process_serves_the_saved_body(tmp_path):
    def body(carry, x):
        return carry, {"result": 2 * x}

    jipu.jit(body).compile((), jnp.ones(4)).save(tmp_path / "double.jipu")
    code = """
import numpy as np, jipu
with jipu.Runtime("double.jipu", (), carry=True) as runtime:
    for i in range(17):
        print(runtime(i * np.ones(4))["result"].tolist())
unclosed = jipu.Runtime("double.jipu", (), carry=True)
for i in range(17, 40):
    future = unclosed.submit(i * np.ones(4))
future.add_done_callback(lambda done: print(done.result()["result"].tolist()))
"""
    expected = [str([2.0 * i] * 4) for i in (*range(17), 39)]
    assert output_of(tmp_path, code).splitlines() == expected


def test_eight_threads_get_their_own_2000_answers(stateless):
    def client(first):
        numbers = range(first, 2000, 8)
        if first % 2:
            return {number: runtime(request(number)) for number in numbers}
        buffer, futures = request(0), {}
        for number in numbers:
            buffer[:] = number  # free to change as soon as submit returns
            futures[number] = runtime.submit(buffer)
        return {number: future.result() for number, future in futures.items()}

    with jipu.Runtime(stateless, PARAMS) as runtime, ThreadPoolExecutor(8) as pool:
        answers = {n: y for each in pool.map(client, range(8)) for n, y in each.items()}
    expected = 3 * np.arange(2000)[:, None] + np.arange(4)
    np.testing.assert_array_equal([answers[number] for number in range(2000)], expected)


def test_weights_are_resident_and_nothing_of_the_callers_is_donated(stateless):
    params, x = jax.tree.map(jnp.asarray, PARAMS), jnp.ones(4)
    with jipu.Runtime(stateless, params) as runtime:
        assert list(map(device_ids, runtime._held[0])) == [[0], [1]]
        assert runtime(x).tolist() == runtime(x).tolist() == [3, 4, 5, 6]
    assert_close(params, PARAMS)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.ones(5, "f4"),), r"x is float32 of shape \(5,\)"),
        ((np.ones(4, "i4"),), "x is int32"),
        (({"x": request(0)},), "x is a dict with the keys"),
        (([1.0, 2.0, 3.0, 4.0],), "x is a list of 4"),
        ((None,), "x is None"),
        (("text",), "x is a str"),
        ((jax.ShapeDtypeStruct((4,), "f4"),), "no values"),
        ((), "0 positional arguments"),
        ((PARAMS, request(0)), "takes 1 after the 1 that it holds"),
    ],
)
def test_a_bad_request_fails_alone(stateful, args, message):
    with jipu.Runtime(stateful, first_state(), carry=True) as runtime:
        before, bad, after = (runtime.submit(*x) for x in ((request(1),), args, (request(2),)))
        with pytest.raises(jipu.Error, match=message):
            bad.result()
        assert __file__ in str(bad.exception())
        assert (before.result()[0], after.result()[0], runtime.state["calls"]) == (3, 9, 2)


def test_state_is_kept_in_order_and_closing_finishes_what_was_accepted(stateful):
    state = first_state()
    with jipu.Runtime(stateful, state, carry=True) as runtime:
        runtime.submit(request(0))
        early = runtime.state
        futures = [runtime.submit(request(number)) for number in range(1, 100)]
    assert all(future.done() for future in futures)

    expected, answers, reference = jax.device_get(state), [], jax.jit(count)
    for number in range(100):
        expected, y = reference(expected, request(number))
        answers.append(y)
    assert_close([future.result() for future in futures], answers[1:])
    assert_close(runtime.state, expected)
    assert early["total"].tolist() == [0, 1, 2, 3]
    with pytest.raises(jipu.Error, match="closed"):
        runtime.submit(request(0))
    runtime.close()


def test_frozen_state_is_the_first_state(stateful, tmp_path):
    jipu.load(stateful).save(tmp_path / "frozen.jipu", frozen=(first_state(),))
    with jipu.Runtime(tmp_path / "frozen.jipu", carry=True) as runtime:
        assert [runtime(request(1))[0] for _ in range(3)] == [3, 6, 9]


def test_what_does_not_fit_the_program_is_refused_at_the_start(stateless, stateful):
    for args, keywords, message in [
        ((stateless, PARAMS), {"carry": True}, "does not return a pair"),
        ((stateful,), {"carry": True}, "needs a first state"),
        ((stateful, first_state(), request(0)), {"carry": True}, "differs in structure"),
        ((stateful,), {"carry": first_state()}, "by position"),
        ((stateless, PARAMS, 1, 2), {}, "holds 3 arguments"),
        ((stateless, {"scale": 1}), {}, "params is a dict with the keys"),
    ]:
        with pytest.raises(jipu.Error, match=message):
            jipu.Runtime(*args, **keywords)
    with jipu.Runtime(stateless) as runtime, pytest.raises(jipu.Error, match="no state"):
        _ = runtime.state


class Unfinished:
    """Stands for an array that the devices are still working on."""

    def __init__(self, gate):
        self.gate = gate

    def block_until_ready(self):
        assert self.gate.wait(30)


def test_jobs_overlap_up_to_the_depth_and_the_queue_is_bounded():
    engine, gate, started = Engine(depth=3), threading.Event(), threading.Semaphore(0)

    def job():
        started.release()
        return Unfinished(gate)

    futures = [engine.submit(job) for _ in range(QUEUE_LIMIT)]
    assert all(started.acquire(timeout=30) for _ in range(3))
    with ThreadPoolExecutor(1) as pool:
        one_more = pool.submit(engine.submit, job)
        assert not started.acquire(timeout=0.1) and not one_more.done()
        assert futures[-1].cancel()
        gate.set()
        one_more.result().result()
    engine.close()
    assert sum(started.acquire(blocking=False) for _ in range(99)) == QUEUE_LIMIT - 3


def test_a_lone_call_neither_holds_others_up_nor_is_cut_off_by_closing():
    engine, gate, started = Engine(depth=3), threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        lone = pool.submit(engine.call, lambda: started.set() or Unfinished(gate))
        assert started.wait(30) and engine.call(lambda: 5) == 5
        closing = pool.submit(engine.close)
        assert not wait([closing], timeout=0.1).done
        gate.set()
        assert lone.result().gate is gate and closing.result() is None
    with pytest.raises(jipu.Error, match="closed"):
        engine.call(lambda: 5)


def test_a_job_that_raises_fails_alone():
    engine = Engine(depth=1)
    failed, fine = engine.submit(lambda: 1 / 0), engine.submit(lambda: 5)
    engine.close()
    assert isinstance(failed.exception(), ZeroDivisionError) and fine.result() == 5


def test_a_callback_may_submit_but_not_wait(stateless):
    gate, outcome = threading.Event(), []

    def callback(_):
        outcome.append(runtime.submit(request(1)))
        with pytest.raises(jipu.Error, match="callback"):
            runtime(request(1))
        runtime.close()
        outcome.append("did not hang")

    with jipu.Runtime(stateless, PARAMS) as runtime:
        first = runtime._engine.submit(lambda: Unfinished(gate))
        done = threading.Event()
        first.add_done_callback(callback)
        first.add_done_callback(lambda _: done.set())
        gate.set()
        assert done.wait(30)
    assert outcome[0].result()[0] == 3 and outcome[1] == "did not hang"


def test_the_caller_may_go_on_to_donate_what_it_gave(stateless):
    params = jax.device_put(PARAMS, jipu.load(stateless).input_shardings[0])
    with jipu.Runtime(stateless, params) as runtime:
        x = jnp.ones(4)
        with runtime._dispatching:  # so that the request is still queued
            answer = runtime.submit(x)
            for leaf in (x, *params.values()):
                leaf.delete()
        assert answer.result().tolist() == [3, 4, 5, 6]
