"""What waits for the backward pass of a scan, and what the planner makes of one."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from tests.internals import plan_of
from tests.oracle import check, normal, training_step
from tests.passes.stacks.models import layer, model, scan, shares

MODES = ["none", "elementwise", "stage"]


def report_of(body, stack, x, mode, prepare=lambda stack: stack):
    def loss(stack, x):
        with jipu.stages(range(2)):
            return jnp.mean(
                jax.lax.scan(lambda h, w: (body(h, w), None), x, prepare(stack))[0] ** 2
            )

    function = jipu.value_and_grad(loss, micro_batches=4)
    if isinstance(x, jax.Array):
        return check(function, stack, x, recompute=mode, tolerance=1e-2)[1]
    return jipu.jit(function, jipu.Options(recompute=mode, working_copies=False)).report(stack, x)


@pytest.mark.parametrize("mode", MODES)
def test_a_checkpoint_in_a_scan_keeps_its_policy(mode):
    def body(h, weights):
        return jnp.sin(jax.checkpoint(layer)(h, jax.tree.map(jnp.cos, weights)))

    report = report_of(body, model(scan)[1]["layers"], normal(0, 12, 8), mode)

    assert {stash.shape[-2:] for stash in report.stashes} == {(3, 8)}


def rounded(tree):
    return jax.tree.map(lambda w: 2 * w.astype(jnp.bfloat16).astype(w.dtype), tree)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_inside", [True, False])
def test_what_is_made_from_weights_is_held_for_one_layer_at_a_time(mode, is_inside):
    def body(h, w):
        return jnp.tanh(h @ (rounded(w) if is_inside else w))

    def report(stack, x):
        return report_of(body, stack, x, mode, (lambda w: w) if is_inside else rounded)

    report(normal(0, 4, 8, 8), normal(1, 4, 8))
    shapes = (jax.ShapeDtypeStruct(s, "float32") for s in [(32, 512, 512), (8, 512)])
    large = report(*shapes)

    assert all(stash.shape[-2:] != (512, 512) for stash in large.stashes)
    held = large.memory[0].by_category
    assert held["weights"] == held["gradient_sums"] == 16 << 20
    assert held["activations"] + held["temporaries"] < 8 << 20


@pytest.mark.parametrize("mode", MODES)
def test_dequantised_weights_of_unrolled_layers_come_and_go(mode):
    def loss(gains, frozen, x):
        for number, (gain, (codes, scale)) in enumerate(zip(gains, frozen, strict=True)):
            with jipu.stage(number // 6):
                x = jnp.tanh(x @ (codes.astype(x.dtype) * scale)) * gain
        return x.sum()

    row, codes = jax.ShapeDtypeStruct((2048,), "float32"), jax.ShapeDtypeStruct((2048,) * 2, "int8")
    function = jipu.value_and_grad(loss, micro_batches=2, in_axes=(None, None, 0))
    args = [row] * 12, [(codes, row)] * 12, jax.ShapeDtypeStruct((16, 2048), "float32")

    report = jipu.jit(function, jipu.Options(recompute=mode, working_copies=False)).report(*args)

    assert report.memory[0].by_category["activations"] <= 2.1 * (16 << 20)


def test_a_deeper_scan_makes_no_larger_plan():
    def size(layers):
        loss, params, x = model(jipu.stages(range(4))(scan), layers, width=64)
        return len(plan_of(jipu.value_and_grad(loss, micro_batches=2), params, x).ops)

    assert size(80) <= size(8)


def test_the_planner_cuts_inside_a_scan_and_its_line_makes_the_same_cuts():
    def make(layers_of):
        def loss(params, x):  # the head does the work of four layers
            return jnp.mean((layers_of(params["layers"], x) @ params["head"]) ** 2)

        return training_step(loss, optax.sgd(0.1), micro_batches=16)

    params = {"layers": model(scan, layers=12, width=32)[1]["layers"], "head": normal(0, 32, 512)}
    args = params, optax.sgd(0.1).init(params), normal(1, 1024, 32)

    (params, *_), report = check(make(scan), *args, auto_partition=2, tolerance=1e-4)

    (line,) = re.findall(r"with (jipu.stages.*):", str(report))
    ids = eval(line).mark.parts
    assert ids.count((0, 0)) > ids.count((1, 1))
    assert shares(params["layers"]["up"]) == {0: 0.5, 1: 0.5}
    pasted = jipu.jit(make(eval(line)(scan))).report(*args)
    assert pasted.schedule.modelled_seconds == report.schedule.modelled_seconds
