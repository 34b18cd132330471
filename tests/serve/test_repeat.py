import dataclasses
import itertools
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jipu
from tests.oracle import assert_close, chain, compilations, device_ids, normal, training_step


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    # Python lists one of XLA's threads as "Dummy" once a callback has logged from it.
    assert {t for t in threading.enumerate() if not t.name.startswith("Dummy")} <= before


def double(carry, x):
    return carry, {"result": 2 * x}


def add(total, x):
    return total + x, total + x


def numbers(stop=None):
    return map(np.float32, itertools.count(1) if stop is None else range(1, stop + 1))


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize(("mode", "shape"), [("all", (16, 4)), ("last", (4,))])
def test_an_endless_infeed_fills_the_outfeed(mode, shape):
    outfeed = jipu.Outfeed(mode)
    jipu.repeat(16, double, (), jipu.Infeed(itertools.repeat(jnp.ones(4))), outfeed)
    np.testing.assert_array_equal(outfeed.dequeue()["result"], np.full(shape, 2, "f4"), strict=True)
    assert outfeed.dequeue() is None


@pytest.mark.parametrize("form", ["jitted", "loaded"])
def test_training_equals_a_python_loop(form, tmp_path):
    loss, params, _ = chain(2)
    optimizer = optax.sgd(0.1, momentum=0.9)
    step = training_step(loss, optimizer)
    batches = [{"x": np.asarray(normal(i, 8, 4)), "y": normal(9 + i, 8, 4)} for i in range(6)]

    def body(carry, batch):
        params, state, value = step(*carry, batch["x"], batch["y"])
        return (params, state), value

    expected, losses, reference = (params, optimizer.init(params)), [], jax.jit(body)
    for batch in batches:
        expected, value = reference(expected, batch)
        losses.append(value)

    carry, outfeed = (params, optimizer.init(params)), jipu.Outfeed()
    runner = jipu.jit(body, donate_argnums=0)
    if form == "loaded":
        runner.compile(carry, batches[0]).save(tmp_path / "step.jipu")
        runner = jipu.load(tmp_path / "step.jipu")
    carry = jipu.repeat(6, runner, carry, jipu.Infeed(batches), outfeed)
    assert_close((carry, outfeed.dequeue()), (expected, np.stack(losses)))
    assert [device_ids(layer["w"]) for layer in carry[0]] == [[0], [1]]


def test_each_leaf_is_prefetched_onto_the_device_that_needs_it(monkeypatch):
    loss, params, batch = chain(2)
    step = jipu.jit(lambda params, batch: (params, loss(params, *batch))).compile(params, batch)
    seen, run = [], step._run
    monkeypatch.setattr(step, "_run", lambda leaves: seen.append(leaves[-2:]) or run(leaves))
    jipu.repeat(8, step, params, jipu.Infeed(itertools.repeat(jax.device_get(batch))))
    assert [device_ids(leaf) for leaf in seen[-1]] == [[0], [1]]


def test_prefetching_is_bounded_and_the_next_repeat_goes_on():
    made, outfeed, done = [], jipu.Outfeed(), []

    def source():
        for x in numbers():
            if (arrived := outfeed.dequeue()) is not None:
                done.extend(arrived)
            made.append(int(x) - len(done))
            yield x

    infeed = jipu.Infeed(source(), prefetch=2)
    total = jipu.repeat(20, add, np.float32(0), infeed, outfeed)
    assert len(made) == 20 and max(made) <= 2 + 1  # and one that is being dispatched
    with compilations() as compiled:
        total = jipu.repeat(10, add, total, infeed, outfeed)
    assert total == sum(range(31)) and not compiled
    assert jipu.repeat(0, add, 7, infeed) == 7 and len(made) == 30


def test_a_loader_may_fill_one_buffer_again_and_yield_its_own_array_type():
    class Tensor:
        def __init__(self, values):
            self.values = values

        def __array__(self):
            return self.values

    def source(buffer):
        for x in numbers():
            buffer[:] = x
            yield Tensor(buffer)

    total = jipu.repeat(30, add, jnp.zeros(64), jipu.Infeed(source(np.zeros(64))))
    assert total.tolist() == [sum(range(31))] * 64


def test_another_thread_drains_the_outfeed_while_the_loop_runs():
    outfeed, drained = jipu.Outfeed(), []

    def drain():
        if (arrived := outfeed.dequeue()) is not None:
            drained.extend(arrived)
        return len(drained) == 100

    def source():
        for x in numbers():
            if x == 50:  # the loop cannot end unless its outputs are read on the way
                wait_until(lambda: len(drained) == 49)
            yield x

    reader = threading.Thread(target=wait_until, args=(drain,))
    reader.start()
    jipu.repeat(100, add, 0.0, jipu.Infeed(source()), outfeed)
    reader.join()
    assert drained == list(itertools.accumulate(range(1, 101)))


def test_keys_pass_through_both_feeds():
    keys, outfeed = jax.random.split(jax.random.key(0), 6), jipu.Outfeed()
    jipu.repeat(6, lambda _, key: (None, key), None, jipu.Infeed(keys), outfeed)
    assert_close(outfeed.dequeue(), keys)


def test_progress_shows_the_count_and_the_scalars(capsys):
    jipu.repeat(4, lambda c, x: (c, {"loss": x / 8}), (), jipu.Infeed(numbers()), progress="epoch")
    shown = capsys.readouterr().err
    assert "epoch" in shown and "4/4" in shown and "loss=0.5" in shown
    jipu.repeat(4, add, 0.0, jipu.Infeed(numbers()))
    assert not capsys.readouterr().err


def test_an_infeed_that_ends_early_hands_the_carry_back():
    outfeed = jipu.Outfeed()
    with pytest.raises(jipu.Error, match="ended after 3 of 5 steps") as caught:
        body = jipu.jit(add, donate_argnums=0)
        jipu.repeat(5, body, jnp.zeros(()), jipu.Infeed(numbers(3)), outfeed)
    assert (caught.value.carry, caught.value.steps) == (6, 3)
    assert outfeed.dequeue().tolist() == [1, 3, 6]
    assert __file__ in str(caught.value)


@dataclasses.dataclass
class LoaderError(Exception):
    shard: int


@pytest.mark.parametrize("error", [LoaderError(3), KeyboardInterrupt(), SystemExit(1)], ids=repr)
def test_an_infeed_that_raises_keeps_its_exception(error):
    def source():
        yield from numbers(4)
        raise error

    with pytest.raises(type(error)) as caught:
        jipu.repeat(9, jipu.jit(add, donate_argnums=0), jnp.zeros(()), jipu.Infeed(source()))
    assert caught.value is error and (error.carry, error.steps) == (10, 4)


def test_ctrl_c_in_the_middle_of_a_donating_step_loses_nothing(monkeypatch):
    step = jipu.jit(add, donate_argnums=0).compile(jnp.zeros(()), np.float32(0))
    calls, run, handler = itertools.count(1), step._run, signal.getsignal(signal.SIGINT)

    def interrupted(leaves):
        results = run(leaves)
        if next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return results

    monkeypatch.setattr(step, "_run", interrupted)
    infeed, outfeed = jipu.Infeed(numbers()), jipu.Outfeed()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            jipu.repeat(10, step, jnp.zeros(()), infeed, outfeed)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (caught.value.carry, caught.value.steps) == (6, 3)
    assert jipu.repeat(7, step, caught.value.carry, infeed, outfeed) == 55
    assert outfeed.dequeue().tolist() == list(itertools.accumulate(range(1, 11)))


def test_a_short_last_batch_compiles_again_unless_its_output_cannot_be_stacked():
    def body(total, x):
        return total + x.sum(), x

    batches = [np.ones(4), np.ones(4), np.ones(3)]
    assert jipu.repeat(3, body, 0.0, jipu.Infeed(batches)) == 11
    outfeed = jipu.Outfeed()
    with pytest.raises(jipu.Error, match="cannot stack") as caught:
        jipu.repeat(3, body, 0.0, jipu.Infeed(batches), outfeed)
    assert (caught.value.carry, caught.value.steps, outfeed.dequeue().shape) == (8, 2, (2, 4))


@pytest.mark.parametrize("bad", ["text", np.ones(2, "f4"), {"x": np.float32(1)}], ids=str)
def test_a_bad_element_stops_the_loop_and_is_dropped(bad):
    step = jipu.jit(add, donate_argnums=0).compile(jnp.zeros(()), np.float32(0))
    infeed = jipu.Infeed([*numbers(5), bad, np.float32(100)])
    with pytest.raises(jipu.Error) as caught:
        jipu.repeat(7, step, jnp.zeros(()), infeed)
    assert (caught.value.carry, caught.value.steps) == (15, 5)
    assert jipu.repeat(1, step, caught.value.carry, infeed) == 115


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda c, x: c + x, "not a pair"),
        (lambda c, x: (c, x, x), "tuple of 3"),
        (lambda c, x: ({"c": c + x}, x), "structure"),
        (lambda c, x: (c[:1] + x, x), r"from shape \(2,\) to \(1,\)"),
    ],
)
def test_a_wrong_body_is_refused_before_the_carry_is_donated(body, message):
    carry = jnp.ones(2)
    with pytest.raises(jipu.Error, match=message):
        jipu.repeat(2, jipu.jit(body, donate_argnums=0), carry, jipu.Infeed(numbers()))
    assert carry.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jipu.Infeed(numbers), "given a function"),
        (lambda: jipu.Infeed({"x": [1]}), "given a dict"),
        (lambda: jipu.Infeed([], prefetch=0), "prefetch is 0"),
        (lambda: jipu.Outfeed("first"), "Unknown mode"),
        (lambda: jipu.repeat(-1, add, 0, jipu.Infeed([])), "n is -1"),
        (lambda: jipu.repeat(1, None, 0, jipu.Infeed([])), "body is"),
        (lambda: jipu.repeat(1, jipu.jit(lambda a, b, x: x), 0, jipu.Infeed([])), "two arguments"),
        (lambda: jipu.repeat(1, add, 0, [1]), "jipu.Infeed"),
        (lambda: jipu.repeat(1, add, 0, jipu.Infeed([]), []), "jipu.Outfeed"),
        (lambda: jipu.repeat(1, add, 0, jipu.Infeed([]), progress=5), "progress is 5"),
        (jax.jit(lambda: jipu.repeat(1, add, 0, jipu.Infeed([1]))), "runs on the host"),
        (jipu.jit(lambda: jipu.repeat(1, add, 0, jipu.Infeed([1]))), "runs on the host"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(jipu.Error, match=message):
        call()


@pytest.mark.parametrize("failing", [1, 3, 4])
def test_a_callback_that_raises_leaves_the_last_good_carry(failing):
    def checked(x):
        if x == failing:
            raise ValueError("a bad batch")
        return x

    def body(total, x):
        slow = jipu.stage(0)(lambda: jnp.linalg.matrix_power(jnp.eye(256) * x / x, 8)[0, 0] * x)()
        with jipu.stage(1):
            return total + jax.pure_callback(checked, jax.typeof(slow), jnp.round(slow)), x

    outfeed = jipu.Outfeed()
    with pytest.raises(Exception, match="a bad batch") as caught:
        jipu.repeat(4, body, jnp.float32(0), jipu.Infeed(numbers()), outfeed)

    assert (caught.value.steps, caught.value.carry) == (failing - 1, sum(range(failing)))
    sent = outfeed.dequeue()
    assert ([] if sent is None else list(sent)) == list(range(1, failing))
