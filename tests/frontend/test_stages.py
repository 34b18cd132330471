"""Which stage and IPU each way of marking gives."""

import logging
import threading

import jax
import jax.numpy as jnp
import pytest

import jipu
from tests.frontend.placement import X, looped, places, refused, run
from tests.oracle import assert_close, chain, check, device_ids, normal


def double(x):
    return x * 2


def sticky(ipu):
    return jipu.stage(ipu=ipu, sticky=True)(double)


def blocks(*ipus):
    def model(x):
        for ipu in ipus:
            with jipu.stage(ipu=ipu):
                x = x * 2
        return x

    return model


def statements(x):
    jipu.stage(ipu=0).begin()
    x = x * 2
    jipu.stage(ipu=1).begin()
    return x * 3


class Methods:
    @jipu.stage(ipu=0)
    def first(self, x):
        return x * 2

    @jipu.stage(ipu=1)
    def second(self, x):
        return x * 3

    def __call__(self, x):
        return self.second(self.first(x))


def scoped(*names):
    def model(x):
        for name in names:
            with jax.named_scope(name):
                x = x * 2
        return x

    return model


@pytest.mark.parametrize("model", [blocks(0, 1), statements, Methods()])
def test_blocks_statements_and_methods_mark_alike(model):
    result, report = check(looped(model), X)
    assert places(report) == [(0, 0), (1, 1)] and report.pipelined
    assert device_ids(result) == [1]
    assert_close(model(X), result)


def test_two_sticky_layers_on_one_ipu_are_no_pipeline():
    report = run(lambda x: sticky(0)(sticky(0)(x)))
    assert places(report) == [(0, 0), (0, 0)] and not report.pipelined


def test_work_before_the_first_mark_is_stage_zero():
    report = run(lambda x: sticky(1)(sticky(1)(double(x))))
    assert places(report) == [(0, 0), (1, 1), (1, 1)] and report.pipelined


def test_increment_counts_blocks_in_program_order():
    report = run(blocks(0, 1, 2, 1), auto_stage="increment")
    assert places(report) == [(0, 1), (1, 2), (2, 3), (1, 4)]


def test_increment_counts_sticky_layers_after_an_unmarked_one():
    report = run(lambda x: sticky(1)(sticky(2)(sticky(1)(double(x)))), auto_stage="increment")
    assert places(report) == [(0, 0), (1, 1), (2, 2), (1, 3)]


def test_increment_starts_afresh_in_each_loop():
    model = looped(blocks(0, 1))
    _, report = check(lambda x: model(model(x)), X, auto_stage="increment")
    assert places(report) == [(0, 1), (1, 2)] * 2


def test_a_sticky_mark_holds_work_that_dataflow_would_leave_behind():
    def ipus(second):
        report = run(lambda x: (second(h := sticky(0)(x)), h * 3))
        return [ipu for ipu, _ in places(report)]

    assert ipus(sticky(1)) == [0, 1, 1]
    assert ipus(jipu.stage(1)(double)) == [0, 0, 1]


def test_the_innermost_mark_wins():
    @jipu.stage(2)
    def outer(x):
        return jipu.stage(1)(double)(x) * 3

    assert places(run(outer)) == [(1, 1), (2, 2)]


def test_a_block_that_raises_leaves_no_mark_behind():
    def model(x):
        with pytest.raises(ZeroDivisionError), jipu.stage(1):
            raise ZeroDivisionError
        return x * 2

    assert places(run(model)) == [(0, 0)]


def test_one_marker_serves_threads_that_overlap():
    marker, inside, reports = jipu.stage(1), threading.Barrier(2, timeout=60), []

    def model(x):
        with marker:
            inside.wait()
            return x * 2

    threads = [
        threading.Thread(target=lambda: reports.append(jipu.jit(looped(model)).report(X)))
        for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [places(report) for report in reports] == [[(1, 1)]] * 2


def test_strict_stages_refuses_an_op_after_a_block_and_leaves_no_trace():
    def model(x):
        with jipu.stage(1):
            x = x * 2
        return x * 3  # outside

    assert "No active stage" in refused(looped(model), X, at="outside", strict_stages=True)
    assert places(run(model)) == [(1, 1), (1, 1)]
    assert places(run(lambda x: sticky(1)(x * 2) * 3, strict_stages=True))[-1] == (1, 1)


def test_strict_stages_looks_inside_a_scan():
    def model(x):
        def body(h, _):
            with jipu.stage(1):
                h = h * 2
            return h * 3, None  # outside

        return jax.lax.scan(body, x, length=2)[0]

    assert "No active stage" in refused(looped(model), X, at="outside", strict_stages=True)


def test_strict_stages_leaves_the_optimizer_alone():
    def loss(w, x):
        jipu.stage(0).begin()
        x = x @ w[0]
        jipu.stage(1).begin()
        return jnp.sum(x @ w[1])

    def step(w, x):
        _, gradients = jipu.value_and_grad(loss, micro_batches=2)(w, x)
        return jax.tree.map(jnp.subtract, w, gradients)

    weights, _ = check(step, [normal(0, 2, 2), normal(1, 2, 2)], X, strict_stages=True)
    assert [device_ids(w) for w in weights] == [[0], [1]]


def test_returning_to_an_ipu_without_a_new_stage_is_refused():
    def model(x):
        x = blocks(0, 1, 2)(x)
        with jipu.stage(ipu=1):
            return x * 2  # back

    message = refused(looped(model), X, at="back")
    assert "from stage 2" in message and "to stage 1" in message and '"increment"' in message


def test_one_stage_on_two_ipus_is_refused():
    def model(x):
        x = jipu.stage(1)(double)(x)
        with jipu.stage(1, ipu=2):
            return x * 2  # second

    assert "IPU 1 and for IPU 2" in refused(looped(model), X, at="second")


def test_a_mark_with_no_number_needs_increment():
    def model(x):
        with jipu.stage(name="top"):  # bare
            return x * 2

    assert '"increment"' in refused(looped(model), X, at="bare")
    assert places(run(model, auto_stage="increment")) == [(1, 1)]


@pytest.mark.parametrize(
    "arguments", [{"id": -1}, {"ipu": -1}, {"id": 1.5}, {"id": True}, {"name": 3}, {"id": double}]
)
def test_a_bad_mark_is_refused_where_it_is_written(arguments):
    with pytest.raises(jipu.Error, match=f"at {__file__}:"):
        jipu.stage(**arguments)


def test_place_puts_sticky_marks_on_whole_scopes():
    model = scoped("Net/Block_1", "Net/Block_10", "Net/Block_2/Dense", "Net/Head")
    report = run(model, place={"Net/Block_10": 1, "Block_2": 2})
    assert places(report) == [(0, 0), (1, 1), (2, 2), (2, 2)]
    assert places(run(model, place={"Block_1": 1})) == [(1, 1)] * 4


def test_a_mark_at_the_start_of_a_placed_scope_wins():
    model = jax.named_scope("Block")(jipu.stage(2)(lambda x: x * 2))
    assert places(run(model, place={"Block": 1})) == [(2, 2)]


def test_place_returns_to_an_ipu_with_increment():
    report = run(scoped(*"abc"), place={"b": 1, "c": 0}, auto_stage="increment")
    assert places(report) == [(0, 0), (1, 1), (0, 2)]


def test_a_place_path_that_matches_nothing_is_refused_with_the_nearest():
    step = jipu.jit(looped(scoped("Net/Block_1")), jipu.Options(place={"Net/Blok_1": 1}))
    with pytest.raises(jipu.Error, match=rf"(?s)'Net/Blok_1'.*at {__file__}:.*'Net/Block_1'"):
        step(X)


def test_a_place_path_that_a_deeper_one_hides_is_no_mismatch():
    report = run(scoped("a", "b/c", "b/d"), place={"b": 1, "b/d": 2})
    assert places(report) == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize("freeze", ["closure", "stop_gradient"])
def test_a_frozen_first_stage_has_no_backward_work_and_no_stash(freeze):
    loss, params, batch = chain(3)

    def frozen(p, *batch):
        first = params[0] if freeze == "closure" else jax.lax.stop_gradient(p[0])
        return loss([first, *p[1:]], *batch)

    _, report = check(jipu.value_and_grad(frozen, micro_batches=4), params, *batch)
    assert {op.stage for op in report.ops if op.phase in ("backward", "recompute")} == {1, 2}
    assert {stash.stage for stash in report.stashes} == {1}


def test_debug_logging_gives_each_ops_ipu_and_stage(caplog):
    with caplog.at_level(logging.DEBUG, logger="jipu"):
        run(blocks(0, 1, 0), auto_stage="increment")
    lines = [message for message in caplog.messages if "mul" in message and __file__ in message]
    expected = ["IPU 0, stage 1", "IPU 1, stage 2", "IPU 0, stage 3"]
    assert [line.partition(":")[0] for line in lines] == expected
