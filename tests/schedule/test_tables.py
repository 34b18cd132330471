"""`Options.schedule` as a table, and the V schedules, as a user meets them."""

import jax
import jax.numpy as jnp
import pytest

import jipu
from tests.oracle import assert_close, device_ids, normal

WEIGHTS, X = [normal(i, 8, 8) for i in range(4)], normal(9, 8, 8)


def gradients(ipus=(0, 1), micro_batches=2):
    def loss(weights, x):
        for number, weight in enumerate(weights):
            if ipus:
                stage = number * len(ipus) // len(weights)
                jipu.stage(stage, ipu=ipus[stage]).begin()
            x = jnp.tanh(x @ weight)
        return jnp.mean(x**2)

    return jipu.value_and_grad(loss, micro_batches=micro_batches)


def report(function, **options):
    return jipu.jit(function, jipu.Options(**options)).report(WEIGHTS, X)


def rows(schedule):
    return [" ".join(f"{a.stage}{a.kind}{a.micro_batch}" for a in row) for row in schedule.actions]


@pytest.mark.parametrize("name", ["1f1b", "zero_bubble", "zero_bubble_v", "dualpipe_v", "auto"])
def test_a_reports_actions_are_a_table_that_gives_the_same_plan(name):
    function = gradients((0, 1, 1, 0), 8)
    first = report(function, schedule=name)
    again = report(function, schedule=first.schedule.actions)

    assert rows(again.schedule) == rows(first.schedule)
    assert again.seconds == pytest.approx(first.seconds, rel=0.05)
    assert again.stashes == first.stashes


def test_a_table_of_words_runs_in_its_order_and_can_be_saved(tmp_path):
    table = ["0F0 0F1 0B0 0B1", "1F0 1F1 1B0 1B1"]  # the last stage does not turn at once
    step = jipu.jit(gradients(), jipu.Options(schedule=table)).compile(WEIGHTS, X)
    step.save(tmp_path / "step.jipu")

    assert rows(step.report.schedule) == table
    assert {stash.depth for stash in step.report.stashes if stash.stage == 1} == {2}
    for run in step, jipu.load(tmp_path / "step.jipu"):
        assert_close(run(WEIGHTS, X), jax.jit(gradients())(WEIGHTS, X))


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"], "deadlocks: IPU 0 waits at 0B0 for 1B0"),
        (["0B0 0F0 0F1 0B1", "1F0 1B0 1F1 1B1"], "deadlocks: IPU 0 waits at 0B0"),
        (["0F0 0F1 0B0", "1F0 1B0 1F1 1B1"], "lacks 0B1 on IPU 0"),
        (["0F0 0F1 0B0 0B1"], "lacks 1F0 on IPU 1"),
        (["0F0 0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"], "has an extra 0F0 on IPU 0"),
        (["0F0 0F1 0F2 0B0 0B1", "1F0 1B0 1F1 1B1"], "has an extra 0F2 on IPU 0"),
        (["0F1 0F0 0B0 0B1", "1F0 1B0 1F1 1B1"], "has too early 0F1 on IPU 0"),
        (["0F0 1F0", "1B0"], "has 1F0 on IPU 0.*Stage 1 is on IPU 1"),
        (["0F0", "7F0"], "has 7F0 on IPU 1.*stages are 0, 1"),
        (["0F0 0X0"], "'0X0' on IPU 0, which is no action"),
        ([[("F", 0, -1)]], "micro-batch of the action"),
        ([], "a row of actions for each IPU"),
        ([3], "a row of actions for each IPU"),
        ("zero_bubble_v", "needs two stages on each IPU.*on IPU 0, 1"),
    ],
)
def test_a_wrong_table_is_refused_by_name(table, words):
    with pytest.raises(jipu.Error, match=f"(?s){words}") as error:
        report(gradients(), schedule=table)
    assert "test_tables.py" in str(error.value)


@pytest.mark.parametrize("name", ["zero_bubble_v", "dualpipe_v"])
def test_the_planner_cuts_an_unmarked_model_into_a_v(name):
    function = gradients((), 4)
    step = jipu.jit(function, jipu.Options(auto_partition=2, schedule=name))
    value, grads = step(WEIGHTS, X)

    assert_close((value, grads), jax.jit(function)(WEIGHTS, X))
    assert list(map(device_ids, grads)) == [[0], [1], [1], [0]]
    table = rows(step.report(WEIGHTS, X).schedule)
    assert rows(report(function, auto_partition=2, schedule=table).schedule) == table


def test_auto_takes_a_v_where_that_is_fastest():
    function = gradients((), 4)
    shapes = [jax.ShapeDtypeStruct((2048, 2048), "float32")] * 8
    batch = jax.ShapeDtypeStruct((4 * 2048, 2048), "float32")
    auto, straight = (
        jipu.jit(function, jipu.Options(auto_partition=4, schedule=name)).report(shapes, batch)
        for name in ("auto", "zero_bubble")
    )

    assert [stage.ipu for stage in auto.stages] == [0, 1, 2, 3, 3, 2, 1, 0]
    assert auto.seconds < straight.seconds


def test_a_scanned_model_trains_in_a_v():
    def loss(stack, x):
        with jipu.stages(range(4), ipus=[0, 1, 1, 0]):
            return jnp.mean(jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0] ** 2)

    function, stack = jipu.value_and_grad(loss, micro_batches=4), jnp.stack(WEIGHTS)
    step = jipu.jit(function, jipu.Options(schedule="zero_bubble_v"))

    assert_close(step(stack, X), jax.jit(function)(stack, X))
