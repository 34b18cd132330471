"""Where a step's time goes, when its memory is held, and what its buffers are called."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import pytest

import jipu
from jipu.report.spans import step_lane
from jipu.report.times import by_kind
from tests.report.samples import training

H100 = jipu.targets.H100


def layer(h, w):
    with jax.named_scope("up"):
        h = jnp.tanh(h @ w[0])
    with jax.named_scope("down"):
        return h @ w[1], None


def loss(params, tokens):
    h = params["embedding"][tokens]
    with jipu.stages(range(2)):
        h, _ = jax.lax.scan(layer, h, params["layers"])
    return jnp.mean(h**2)


def scanned(width=4096, **options):
    def floats(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    layers = floats(4, width, 4 * width), floats(4, 4 * width, width)
    step = jipu.jit(jipu.grad(loss, micro_batches=4), jipu.Options(**{"target": H100} | options))
    tokens = jax.ShapeDtypeStruct((16, width), jnp.int32)
    return step.report({"embedding": floats(64, width), "layers": layers}, tokens)


def line_of(text):
    lines, first = inspect.getsourcelines(layer)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize("target", [None, H100, jipu.targets.MK2])
@pytest.mark.parametrize("replicas", [1, 2])
def test_each_ipus_times_add_up_to_the_step(target, replicas):
    report = training(target=target, replicas=replicas)
    for ipu in 0, 1:
        seconds = by_kind(record for record in report.times if record.ipu == ipu)
        assert sum(seconds.values()) == pytest.approx(report.seconds)
        assert seconds["matmul"] > 0 and (seconds["collectives"] > 0) == (replicas > 1)
    assert (report.samples, report.tokens) == (8, 0)


@pytest.mark.parametrize("options", [{}, {"working_copies": False}, {"recompute": "stage"}])
def test_matmuls_are_charged_to_the_users_scopes_and_lines(options):
    report = scanned(**options)
    matmuls = [record for record in report.times if record.kind == "matmul"]
    assert {(record.stage, record.layer, record.source) for record in matmuls} == {
        (stage, name, line_of(f"w[{i}]"))
        for stage in (0, 1)
        for i, name in enumerate(("up", "down"))
    }
    at_peak_rate = report.flops / H100.float32_flops
    assert at_peak_rate < by_kind(matmuls)["matmul"] < 2.5 * at_peak_rate
    assert (report.samples, report.tokens) == (16, 16 * 4096)


def test_transfers_and_host_are_what_the_step_would_save_without_them():
    slow = scanned(target=dataclasses.replace(H100, link_bandwidth=1e9))
    free = scanned(target=dataclasses.replace(H100, link_bandwidth=1e18, link_seconds=1e-15))
    first = by_kind(record for record in slow.times if record.ipu == 0)
    assert first["transfers"] == pytest.approx(slow.seconds - free.seconds) and not first["host"]
    tiny = by_kind(scanned(width=8).times)
    assert max(tiny, key=tiny.get) == "host"


@pytest.mark.parametrize("working_copies", [False, True])
def test_a_scans_stashes_are_named_by_the_op_inside_it(working_copies):
    buffers = scanned(working_copies=working_copies, recompute="none").memory[0].buffers
    largest = next(buffer for buffer in buffers if buffer.category == "stashes")
    assert (largest.scope, largest.source) == ("up", line_of("tanh"))
    assert "scan" not in {buffer.name for buffer in buffers if buffer.category != "gradient_sums"}


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_memory_lines_up_with_the_schedule(schedule):
    report = scanned(schedule=schedule)
    for memory in report.memory:
        points = [point for point in memory.curve if "micro-batch" in point.label]
        points = [point for point in points if point.modelled_span[0] < point.modelled_span[1]]
        lane = step_lane(report, memory.ipu)
        assert len(points) >= 4
        for point in points:
            during = (s for s in lane if s.start - 1e-9 <= point.modelled_span[0] < s.end - 1e-9)
            (span,) = during
            assert point.label.endswith(f"stage {span.stage}, micro-batch {span.micro_batch}")
            assert span.kind in point.label
        assert memory.curve[-1].modelled_span[1] <= report.seconds * (1 + 1e-9)


def test_samples_are_counted_along_the_axis_that_is_split():
    step = jipu.jit(jipu.pipeline(jnp.sin, micro_batches=2, in_axes=1, out_axes=1))
    assert step.report(jnp.ones((3, 10))).samples == 10


def test_a_loop_of_steps_claims_no_rate_and_no_times_for_its_memory():
    predict = jipu.pipeline(lambda w, x: jipu.stage(1)(jnp.sum)(w * x), micro_batches=2)

    def steps(w, x):
        return jax.lax.scan(lambda w, _: (predict(w, x).sum(), None), w, length=3)[0]

    report = jipu.jit(steps).report(jnp.float32(1), jnp.ones(4))
    assert report.schedules and "samples/s" not in str(report)
    assert "tasks and transfers, in order" in report._repr_html_()
