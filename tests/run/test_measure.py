"""Measured timelines and profiles. Only orders are checked, and waits that a test itself makes."""

import itertools
import json
import threading
import time

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from jipu.report.data import from_dict
from jipu.report.text import format_seconds
from tests.oracle import assert_close, chain, normal, training_step


def training(**options):
    loss, params, batch = chain(2)
    optimizer = optax.sgd(0.1)
    step = training_step(loss, optimizer)
    args = params, optimizer.init(params), *batch
    return jipu.jit(step, jipu.Options(**options), donate_argnums=(0, 1)), step, args


def passes(row):
    """A row's tasks in the loop, as the schedule's actions."""
    letters = {"forward": "F", "backward": "B", "forward_backward": "FB", "weight_gradient": "W"}
    return [(letter, t.micro_batch) for t in row for letter in letters.get(t.kind, "")]


@pytest.mark.parametrize("options", [{}, {"schedule": "gpipe", "replicas": 2}])
def test_it_follows_the_schedule_and_leaves_the_arguments_alone(options):
    step, plain, args = training(**options)
    report = step.measure(*args)
    measured = report.measured
    assert step.report(*args).measured is None
    assert measured.devices == f"{report.ipus} CPU devices"
    assert 0 <= measured.idle < 1
    for row, actions in zip(measured.tasks, report.schedule.actions, strict=True):
        assert passes(row) == [(action.kind, action.micro_batch) for action in actions]
        times = [0, *(moment for task in row for moment in (task.start, task.end))]
        assert times == sorted(times) and times[-1] <= measured.seconds
        assert ("exchange" in {task.kind for task in row}) == ("replicas" in options)
    first, second = ([t for t in row if t.kind.startswith("forward")] for row in measured.tasks)
    assert all(a.end <= b.start for a, b in zip(first, second, strict=True))
    assert not [thread for thread in threading.enumerate() if "jipu-measure" in thread.name]
    expected = jax.jit(plain)(*args)
    assert_close(step(*args), expected)


def test_time_goes_to_the_stage_that_takes_it():
    def wait(x):
        time.sleep(0.05)
        return x

    def model(x):
        with jipu.stage(0):
            x = jax.pure_callback(wait, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        with jipu.stage(1):
            return x + 1

    step = jipu.jit(jipu.pipeline(model, micro_batches=2, in_axes=0))
    rows = step.measure(normal(0, 2, 3)).measured.tasks
    slow, fast = ([task for task in row if task.kind == "forward"] for row in rows)
    assert slow[0].end - slow[0].start >= 0.05 and slow[1].end - slow[0].start >= 0.1
    assert fast[0].start >= slow[0].end


def test_each_step_of_a_scan_is_measured():
    _, step, (params, state, x, y) = training()

    def three_steps(params, state):
        return jax.lax.scan(lambda c, _: (step(*c, x, y)[:2], None), (params, state), length=3)[0]

    rows = jipu.jit(three_steps).measure(params, state).measured.tasks
    assert [len(passes(row)) for row in rows] == [3 * 8, 3 * 8]


def test_a_loaded_program_is_measured_and_shapes_are_refused(tmp_path):
    step = jipu.jit(lambda w, x: jipu.stage(1)(jnp.sin)(jipu.stage(0)(jnp.dot)(x, w)))
    w, x = normal(0, 3, 3), normal(1, 2, 3)
    step.compile(w, x).save(tmp_path / "step.jipu", frozen=(w,))
    rows = jipu.load(tmp_path / "step.jipu").measure(x).measured.tasks
    assert [[task.stage for task in row] for row in rows] == [[0], [1]]
    with pytest.raises(jipu.Error, match="no values to run on"):
        step.measure(w, jax.ShapeDtypeStruct(x.shape, x.dtype))


def test_the_views_keep_measured_and_modelled_apart(tmp_path):
    step, _, args = training()
    report = step.compile(*args).measure(*args)
    assert "Measured step" in str(report)
    seconds = report.measured.stage_seconds
    assert sorted(seconds) == [0, 1] and 0 < max(seconds.values()) < report.measured.seconds
    header, first = str(report).splitlines()[2:4]
    each = format_seconds(seconds[0] / report.schedule.micro_batches)
    assert first[header.index("measured") :].startswith(each)
    for view in report, report.compare(report):
        assert "measured time" in view._repr_html_() and "modelled time" in view._repr_html_()
    report.save(tmp_path / "report.json")
    assert from_dict(jipu.Report, json.loads((tmp_path / "report.json").read_text())) == report

    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert [title.split(":")[0] for title in titles.values()] == ["measured", "modelled"]
    measured, modelled = ([e for e in events if e["ph"] == "X" and e["pid"] == p] for p in titles)
    tasks = itertools.chain(*report.measured.tasks)
    assert [e["ts"] for e in measured] == pytest.approx([1e6 * t.start for t in tasks], abs=1e-3)
    assert len(modelled) == 16 and modelled[0]["name"] == "forward, stage 0"


def test_the_profiler_names_stages_that_share_a_program(tmp_path):
    def model(x):
        for number, name in enumerate(["encode", "mix #1", "decode"]):
            with jipu.stage(number, name=name):
                x = jnp.tanh(x @ x.T @ x)
        return x

    step, x = jipu.jit(jipu.pipeline(model, micro_batches=2, in_axes=0)), normal(0, 4, 3)
    expected = step(x)
    with jax.profiler.trace(tmp_path):
        assert_close(step(x), expected)
    (file,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    names = [e.name for plane in planes for line in plane.lines for e in line.events]
    for stage in "stage 0 (encode)", "stage 1 (mix _1)", "stage 2 (decode)":
        assert names.count(f"{stage} forward") == 2
