from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from tests.oracle import assert_close

WEIGHTS = np.arange(1, 4, dtype="f4")
FOREVER = 1e6


def model(weights, x, keys):
    with jipu.stage(0):
        y = x[:, :3] * weights / x.sum(1, keepdims=True)  # a row of zeros would give NaN
    with jipu.stage(1):
        return {"y": y + jax.vmap(jax.random.uniform)(keys)[:, None], "keys": keys}


def request(number, count=1, width=3):
    x = 1 + number + np.arange(count * width, dtype="f4").reshape(count, width)
    data = np.arange(number, number + 2 * count, dtype="u4").reshape(count, 2)
    return x, jax.random.wrap_key_data(data)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("batching") / "model.jipu"
    shapes = (8, 3), (1, 3), (4, 3), (2, 5)
    steps = [jipu.jit(model).compile(WEIGHTS, *request(0, *shape)) for shape in shapes]
    jipu.save(path, steps, frozen=(WEIGHTS,))
    return path


def batch_shapes(runtime):
    """A list that gains the shape of each batch that runs."""
    shapes, run = [], runtime._batcher._run

    def watched(number, leaves):
        shapes.append(leaves[0].shape)
        assert leaves[0].all()
        return run(number, leaves)

    runtime._batcher._run = watched
    return shapes


def test_with_16_threads_each_answer_equals_its_lone_calls(path):
    requests = [request(number, 1 + (number % 5 == 0)) for number in range(160)]
    with jipu.Runtime(path, batch_timeout=0.001) as runtime, ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda args: runtime(*args), requests))
    plain, lone = jax.jit(model), jipu.load(path)
    for args, answer in zip(requests, answers, strict=True):
        assert_close(answer, lone(*args) if len(args[0]) == 1 else plain(WEIGHTS, *args), 1e-6)
        assert answer["y"].base is None


def test_batches_start_when_full_or_closed_and_are_padded_to_the_smallest_size(path):
    shapes = (3, 3), (5, 3), (1, 5), (6, 3), (1, 5), (3, 3)
    requests = [request(number, *shape) for number, shape in enumerate(shapes)]
    with jipu.Runtime(path, batch_timeout=FOREVER) as runtime:
        ran = batch_shapes(runtime)
        futures = [runtime.submit(*args) for args in requests]
        futures[3].result(30)
        assert not futures[5].done()
    assert ran == [(8, 3), (2, 5), (8, 3), (4, 3)]
    for args, future in zip(requests, futures, strict=True):
        assert_close(future.result(), jax.jit(model)(WEIGHTS, *args))
    with pytest.raises(jipu.Error, match="closed"):
        runtime.submit(*requests[0])


def test_a_bad_or_cancelled_request_spoils_no_other(path):
    x, keys = request(0)
    with jipu.Runtime(path, batch_timeout=FOREVER) as runtime:
        ran = batch_shapes(runtime)
        cancelled, good = runtime.submit(*request(5, 2)), runtime.submit(x, keys)
        for args, message in [
            (request(0, 9), "9 rows, and the largest saved size is 8"),
            (request(0, 0), "0 rows"),
            (request(0, 1, 4), r"takes float32 of shape \(rows, 3\)"),
            ((x[0], keys), r"x is float32 of shape \(3,\)"),
            ((1.0, keys), r"x is float32 of shape \(\)"),
            ((x.astype("i4"), keys), "x is int32"),
            ((x, request(0, 2)[1]), "x has 1 row, but keys has 2"),
            (("text", keys), "x is a str"),
            ((x,), "1 positional argument"),
        ]:
            with pytest.raises(jipu.Error, match=message) as caught:
                runtime(*args)
            assert __file__ in str(caught.value)
        assert cancelled.cancel()
        x[:] = 0  # the request has its own copy
    assert ran == [(1, 3)]
    assert_close(good.result(), jax.jit(model)(WEIGHTS, *request(0)))


def test_a_batch_that_fails_tells_its_requests_and_the_next_runs(path):
    with jipu.Runtime(path, batch_timeout=0) as runtime:
        run, runtime._batcher._run = runtime._batcher._run, lambda *_: 1 / 0
        assert isinstance(runtime.submit(*request(0)).exception(30), ZeroDivisionError)
        runtime._batcher._run = run
        assert runtime(*request(0))["y"].shape == (1, 3)


def test_what_cannot_be_batched_is_refused_at_the_start(path, tmp_path):
    for timeout in (-1, float("nan"), float("inf"), "1", True):
        with pytest.raises(jipu.Error, match="batch_timeout is"):
            jipu.Runtime(path, batch_timeout=timeout)
    with pytest.raises(jipu.Error, match="padding would change the state"):
        jipu.Runtime(path, carry=True, batch_timeout=0)

    x = np.ones((2, 3), "f4")
    for programs, message in [
        ([(jnp.sum, x)], r"result of sum has the shape \(\)"),
        ([(lambda x, gain: x * gain, x, 1.0)], r"gain of .* has the shape \(\)"),
        ([(lambda x: x @ x.T, x), (lambda x: x @ x.T, x[:1])], "in another form"),
    ]:
        jipu.save(tmp_path / "f", [jipu.jit(f).compile(*args) for f, *args in programs])
        with pytest.raises(jipu.Error, match=message):
            jipu.Runtime(tmp_path / "f", batch_timeout=0)
    jipu.jit(jnp.sin).compile(x).save(tmp_path / "f")
    with pytest.raises(jipu.Error, match="no arguments left"):
        jipu.Runtime(tmp_path / "f", x, batch_timeout=0)
