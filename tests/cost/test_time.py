"""The targets, and the modelled time of a step."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jipu
from benchmarks.time_model import ON_AN_H200, predict_on_an_h200
from jipu import probes
from jipu.mesh.grid import auto_mesh
from jipu.targets import A100, B200, H100, H200, TPU_V5P
from tests.planner.chains import report, shapes, step_of
from tests.report.samples import Page


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("size", ON_AN_H200)
def test_it_predicts_the_steps_that_were_measured_on_an_h200(size):
    assert predict_on_an_h200(size).seconds == pytest.approx(ON_AN_H200[size][0], rel=0.15)


def test_a_large_matmul_and_a_copy_reach_an_h200s_measured_rates():
    square = array(16384, 16384)
    matmul, copy = (
        report(jnp.matmul, square, square, target=H200),
        report(jnp.negative, square, target=H200),
    )
    thin = report(jnp.matmul, array(1 << 22, 16), array(16, 16), target=H200)

    assert matmul.flops == 2 * 16384**3
    assert matmul.flops / matmul.seconds == pytest.approx(790e12, rel=0.03)
    assert matmul.utilization == pytest.approx(790 / 989, rel=0.03)
    assert 4 * square.size / copy.seconds == pytest.approx(4.3e12, rel=0.03)
    assert thin.utilization < 0.05


@pytest.mark.parametrize("target", [A100, H100, B200, TPU_V5P], ids=lambda target: target.name)
def test_an_accelerator_has_one_memory_and_comes_in_any_number(target):
    six = report(step_of(), *shapes([64] * 4, 8), target=target, auto_partition=3, replicas=2)
    vast = report(jnp.sin, array(1 << 37), target=target)

    assert six.ipus == 6 and six.memory[0].by_category["code"] == 0
    assert "Modelled step on " + target.name in str(six)
    assert not vast.fits
    with pytest.raises(jipu.OutOfMemoryError, match="a device needs") as error:
        jipu.jit(jnp.sin, jipu.Options(target=target)).compile(array(1 << 37))
    page = Page(six._repr_html_()).text
    assert "MFU" in str(six) and "MFU" in page
    for text in str(six), page, str(error.value), str(six.compare(vast)):
        assert target.kind.upper() in text and "IPU" not in text and "tile" not in text


def test_a_step_fits_only_in_the_memory_that_jax_takes(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    x = array(int(0.835 * H100.bytes_per_tile) // 4)  # with its result, 83.5% of the GPU
    advice = "XLA_PYTHON_CLIENT_MEM_FRACTION=0.84"

    assert (H100.memory_fraction, H200.memory_fraction, TPU_V5P.memory_fraction) == (0.75, 0.75, 1)
    assert not (tight := report(jnp.sin, x, target=H100)).fits and advice in str(tight)
    with pytest.raises(jipu.OutOfMemoryError, match=advice):
        jipu.jit(jnp.sin, jipu.Options(target=H100)).compile(x)
    assert report(jnp.sin, x, target=dataclasses.replace(H100, memory_fraction=0.84)).fits
    monkeypatch.setenv(*advice.split("="))
    assert report(jnp.sin, x, target=H100).fits and H200.memory_fraction == 0.84


@pytest.mark.parametrize(
    ("dtype", "precision", "peak"),
    [
        ("float32", None, 495e12),
        ("float32", "highest", 67e12),
        ("float32", "BF16_BF16_F32_X3", 989e12 / 3),
        ("float32", "F32_F32_F32", 67e12),
        ("float64", None, 67e12),
        ("complex64", None, 495e12 / 4),
        ("int8", None, 1979e12),
        ("float8_e4m3fn", None, 1979e12),
    ],
)
def test_a_matmul_runs_at_the_rate_of_its_precision(dtype, precision, peak):
    with jax.enable_x64():
        x = array(16384, 16384, dtype=dtype)
        found = report(functools.partial(jnp.dot, precision=precision), x, x, target=H100)

    assert found.flops / found.seconds == pytest.approx(H100.matmul_efficiency * peak, rel=0.02)


@pytest.mark.parametrize(("hop", "far_share"), [(None, 1 / 2), (8, 1), (1, 0)])
def test_an_exchange_takes_as_long_as_the_bytes_that_leave_each_device(hop, far_share):
    def exchange(x):
        if hop is None:
            return jax.lax.all_to_all(x, "expert", 0, 0, tiled=True)
        return jax.lax.ppermute(x, "expert", [(i, i ^ hop) for i in range(16)])

    options = jipu.Options(mesh=auto_mesh({"stage": 1, "expert": 16}), target=H100)
    function = jax.shard_map(exchange, in_specs=P("expert"), out_specs=P("expert"))
    step = jipu.jit(function, options, in_shardings=(P("expert"),))
    seconds = 2**30 * max(far_share / H100.network_bandwidth, 1 / H100.link_bandwidth)

    assert step.report(array(2**20, 2**13)).seconds == pytest.approx(seconds / 0.8, rel=0.02)


def test_a_transfer_between_hosts_holds_both_devices():
    args, far = shapes([8192] * 4, 64 * 4096), dataclasses.replace(H100, devices_per_host=1)
    one, three = (report(step_of((1, 2), 64), *args, target=t).seconds for t in (H100, far))

    assert three > 0.9 * one + 4 * 64 * 4 * 4096 * 8192 / far.network_bandwidth


def test_the_host_launches_each_kernel():
    def chain(count, x):
        return jax.lax.fori_loop(0, count, lambda _, x: x @ x, x)

    few, many = (report(functools.partial(chain, n), array(8, 8), target=H100) for n in (10, 50))

    assert few.seconds > H100.call_seconds  # so the host is what both wait for
    assert many.seconds - few.seconds >= 0.999 * 40 * H100.kernel_seconds


def test_without_a_target_the_report_says_that_no_limit_was_checked():
    vast = report(jnp.sin, array(1 << 37))

    assert "no limit was checked" in str(vast)
    assert "Modelled step on CPU" in str(vast) and "MK2" not in str(vast)
    assert "no memory limit was checked" in Page(vast._repr_html_()).text


def test_what_is_computed_again_takes_time_and_is_no_useful_work():
    args = shapes([4096] * 5, 8 * 4096)
    plain, again = (
        report(step_of((2,)), *args, target=H100, recompute=x) for x in ("none", "stage")
    )

    assert plain.flops == again.flops == (4 * 3 - 1) * 2 * 8 * 4096**3
    assert plain.seconds < again.seconds


def test_links_between_hosts_host_memory_and_calls_all_take_time():
    def seconds(widths, rows, changes, **options):
        targets = H100, dataclasses.replace(H100, **changes)
        step = step_of((2,))
        return [report(step, *shapes(widths, rows), target=t, **options).seconds for t in targets]

    def update(weights, state, x):
        grads = jipu.grad(lambda w, x: jnp.sum(x @ w), micro_batches=1)(weights, x)
        return weights - state - grads, state + grads

    for options in {}, {"replicas": 2}:
        near, far = seconds([4096] * 5, 8 * 4096, {"devices_per_host": 1}, **options)
        assert 1.2 * near < far
    quick, slow = seconds([8] * 5, 8, {"call_seconds": 10 * H100.call_seconds})
    assert 5 * quick < slow
    args = *[array(8192, 8192, dtype="float32")] * 2, array(8, 8192, dtype="float32")
    kept, moved = (
        report(update, *args, target=H100, offload_optimizer_state=x) for x in (False, True)
    )
    assert moved.seconds - kept.seconds > 8192 * 8192 * 4 / H100.host_bandwidth


def attention(implementation, **options):
    def loss(q, k):
        mixed = jax.nn.dot_product_attention(q, k, k, is_causal=True, implementation=implementation)
        return mixed.astype("float32").sum()

    return jipu.jit(jax.grad(loss, (0, 1)), jipu.Options(**options))


def test_fused_attention_is_planned_as_fused_where_it_cannot_run():
    args, original = [array(1, 8192, 32, 128)] * 2, jax.nn.dot_product_attention
    fused, plain = (attention(name, target=H100).report(*args) for name in ("cudnn", "xla"))

    assert fused.memory[0].total < 32 * 8192**2 < plain.memory[0].total
    assert fused.seconds < plain.seconds / 3 and not fused.unmodelled
    assert jax.nn.dot_product_attention is original
    with pytest.raises(jipu.Error, match="can plan for and cannot run"):
        attention("cudnn", target=H100).compile(*args)


@pytest.mark.parametrize("how", ["by XLA", "by hand"])
def test_a_sharded_stage_does_its_share_of_the_work_and_sums_over_its_shards(how):
    def sharded(shards, target):
        mesh = auto_mesh({"stage": 1, "model": shards})
        specs = P(), P(None, "model"), P("model")

        @functools.partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=P())
        def by_hand(x, up, down):
            return jax.lax.psum(x @ up @ down, "model")

        args = (
            jax.ShapeDtypeStruct((16384, 16384), "bfloat16", sharding=NamedSharding(mesh, s))
            for s in specs
        )
        function = by_hand if how == "by hand" else lambda x, up, down: x @ up @ down
        return report(function, *args, mesh=mesh, target=target)

    free = dataclasses.replace(H100, link_bandwidth=1e30)
    one, four, linked = sharded(1, H100), sharded(4, free), sharded(4, H100)
    all_reduce = 2 * 3 / 4 * 2 * 16384**2 / (H100.link_bandwidth * H100.link_efficiency)

    assert one.flops == four.flops == 4 * 16384**3
    assert four.seconds == pytest.approx(one.seconds / 4, rel=0.05)
    assert linked.seconds - four.seconds == pytest.approx(all_reduce, rel=0.01)
    assert sharded(4, dataclasses.replace(H100, devices_per_host=2)).seconds > 1.5 * linked.seconds


def test_the_local_target_is_measured_once_even_inside_a_trace(monkeypatch):
    monkeypatch.setattr(probes, "_ROUNDS", 2)  # nothing here depends on the rates
    found = []
    jax.jit(lambda x: found.append(jipu.targets.local()) or x)(1)

    assert found[0] is jipu.targets.local() and found[0].kind == "cpu"
    assert report(step_of((1,)), *shapes([64] * 3, 8), target=found[0]).seconds > 0


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "npu"},
        {"tiles": 2},
        {"call_seconds": -1},
        {"matmul_efficiency": 0},
        {"memory_fraction": 75},
        {"float8_flops": "fast"},
    ],
)
def test_a_target_that_makes_no_sense_is_refused(changes):
    with pytest.raises(jipu.Error, match=f"Target.{next(iter(changes))}"):
        dataclasses.replace(H100, **changes)
