import dataclasses
import json

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from jipu.cost.memory import peaks
from jipu.report.data import from_dict, to_dict
from tests.oracle import chain, check, compilations, normal, training_step

MK2 = jipu.targets.MK2
OPTIMIZER = optax.adam(0.1)


def training(stages=2, micro_batches=4, rows=64, **options):
    loss, params, batch = chain(stages, width=128, batch=rows * micro_batches)
    function = training_step(loss, OPTIMIZER, micro_batches)
    step = jipu.jit(function, jipu.Options(**options), donate_argnums=(0, 1))
    return step, (params, jax.eval_shape(OPTIMIZER.init, params), *batch)


def report_of(**settings):
    step, args = training(**settings)
    return step.report(*args)


@pytest.mark.parametrize("target", [None, MK2, jipu.targets.MK1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"schedule": "zero_bubble", "patterns": ()},
        {"replicas": 2, "shard_optimizer_state": True, "offload_optimizer_state": True},
    ],
)
def test_every_view_of_the_peak_adds_up(target, options):
    step, args = training(target=target, **options)
    report = step.report(*args)
    planned = step._cache.look_up(args, {})[0]
    cheap = peaks(planned.decision.plan, step.options, planned.donated)
    assert cheap == tuple((memory.total, memory.max_tile) for memory in report.memory)
    for memory in report.memory:
        assert len(memory.tiles) == (target.tiles if target else 1)
        assert memory.max_tile == max(memory.tiles)
        assert memory.total == sum(memory.tiles) == sum(memory.by_category.values())
        assert memory.total == sum(buffer.bytes for buffer in memory.buffers)
        assert memory.total == max(point.bytes for point in memory.curve)
        assert 0 < memory.always_live <= min(point.bytes for point in memory.curve)
        assert (memory.by_category["code"] > 0) == (target is not None)


def test_buffers_have_the_users_names_and_lines():
    buffers = report_of(rows=1024).memory[0].buffers
    kinds = {(buffer.category, buffer.name, buffer.always_live) for buffer in buffers}
    assert ("weights", "params[0]['w']", True) in kinds
    assert ("gradient_sums", "params[0]['w']", False) in kinds
    assert ("optimizer_state", "state[0].mu[0]['w']", True) in kinds
    assert all("oracle.py:" in b.source for b in buffers if b.category == "stashes")


def test_stashes_grow_with_micro_batches_only_under_gpipe():
    def stashed(schedule, count):
        report = report_of(schedule=schedule, micro_batches=count, rows=1024, target=MK2)
        return report.memory[0].by_category["stashes"]

    assert stashed("1f1b", 4) == stashed("1f1b", 16) > 0
    assert stashed("gpipe", 16) >= 4 * stashed("gpipe", 4) > 0


def test_the_proportion_bounds_each_ipus_matmul_blocks():
    def function(a, b):
        with jipu.stage(0):
            a = a @ b
        with jipu.stage(1):
            return a @ b

    square = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    options = jipu.Options(target=MK2, available_memory_proportion=[0.1, 0.3])
    report = jipu.jit(function, options).report(square, square)
    for memory, share in zip(report.memory, (0.1, 0.3), strict=True):
        (blocks,) = (b.bytes for b in memory.buffers if b.name == "dot_general blocks")
        assert blocks == pytest.approx(share * MK2.tiles * MK2.bytes_per_tile, rel=1e-3)


@pytest.mark.parametrize("target", [None, MK2])
def test_the_model_looks_inside_loops(target):
    def function(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: (jnp.outer(x, x) @ jnp.outer(x, x))[:, 1], x)

    memory = jipu.jit(function, jipu.Options(target=target)).report(jnp.ones(1024)).memory[0]
    assert memory.by_category["activations"] >= 2 * 4 * 1024 * 1024


def test_a_scan_around_the_step_costs_no_more_memory_than_the_step():
    step, args = training(rows=1024)

    def three(params, state, *batch):
        return jax.lax.scan(lambda c, _: (step(*c, *batch)[:2], None), (params, state), length=3)[0]

    once, repeated = (f.report(*args) for f in (step, jipu.jit(three, donate_argnums=(0, 1))))
    assert repeated.memory[0].total == pytest.approx(once.memory[0].total, rel=0.02)


def test_a_report_compiles_and_allocates_nothing():
    step, args = training(target=MK2)
    arrays = len(jax.live_arrays())
    with compilations() as compiled:
        assert "Modelled memory on MK2: fits" in str(step.report(*args))
    assert not compiled and len(jax.live_arrays()) <= arrays


def test_a_primitive_with_no_rule_is_listed():
    report = jipu.jit(jnp.fft.fft).report(jnp.ones(64, jnp.complex64))
    assert (report.unmodelled, report.memory[0].total) == (("fft",), 2 * 64 * 8)
    assert "no rule for fft" in str(report)


def test_a_report_comes_back_from_json_with_fields_added_or_missing(tmp_path):
    report = report_of(target=MK2)
    report.save(tmp_path / "report.json")
    assert from_dict(jipu.Report, json.loads((tmp_path / "report.json").read_text())) == report
    data = to_dict(report) | {"from_a_later_release": 1}
    del data["kernels"]
    assert from_dict(jipu.Report, data) == dataclasses.replace(report, kernels=())
    with pytest.raises(jipu.Error, match=r"\.json"):
        report.save(tmp_path / "report.xyz")


def test_ipus_are_reserved_in_powers_of_two():
    def model(x):
        for ipu in range(3):
            with jipu.stage(ipu=ipu):
                x = x * 2
        return x

    function, x = jipu.pipeline(model, micro_batches=4, in_axes=0), normal(0, 4)
    with pytest.raises(
        jipu.Error, match=r"(?s)3 IPUs are used, but 4 .* 64 at most.*auto_round_ipus"
    ):
        check(function, x, target=MK2)
    _, report = check(function, x, target=MK2, auto_round_ipus=True)
    assert report.ipus == len(report.memory) == 4
    assert check(function, x)[1].ipus == 3
    with pytest.raises(jipu.Error, match="2 at most"):
        check(function, x, target=dataclasses.replace(MK2, max_ipus=2), auto_round_ipus=True)


def test_the_time_model_uses_the_target():
    slow, fast = (report_of(target=chip).schedule for chip in (jipu.targets.MK1, jipu.targets.BOW))
    assert fast.modelled_seconds < slow.modelled_seconds


@pytest.mark.parametrize("proportion", [0, 1.5, float("nan"), "0.5", True, [], [0.5, 0], [0.5] * 3])
def test_a_bad_proportion_is_refused(proportion):
    with pytest.raises(jipu.Error, match="available_memory_proportion"):
        report_of(target=MK2, available_memory_proportion=proportion)


def test_a_bad_target_is_refused():
    with pytest.raises(jipu.Error, match=r"Target\.tiles is 0"):
        dataclasses.replace(MK2, tiles=0)
    with pytest.raises(jipu.Error, match=r"jipu\.targets\.MK2"):
        jipu.Options(target="MK2")
