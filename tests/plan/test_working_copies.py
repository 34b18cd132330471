"""Working copies: what leaves the micro-batch loop, and that no result changes."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jipu
from jipu import probes
from jipu.ir.cost import work
from jipu.machines.xla.machine import H100
from jipu.plan import outer
from jipu.plan.types import Iterate, Run, Transfer
from tests.internals import lowered_for, plan_of
from tests.mesh import models
from tests.mesh.test_programs import collectives
from tests.oracle import assert_close, check, normal, training_step

LAYERS = 4


def layer(h, w):
    w = jax.tree.map(lambda leaf: leaf.astype(h.dtype), w)
    return h + jnp.tanh(h * w["scale"] @ w["up"]) @ w["down"], h.mean()


def stack_shapes(width, layers):
    sizes = {"scale": (width,), "up": (width, 2 * width), "down": (2 * width, width)}
    return {name: jax.ShapeDtypeStruct((layers, *s), "float32") for name, s in sizes.items()}


def weights():
    return {
        name: normal(i, *w.shape) for i, (name, w) in enumerate(stack_shapes(8, LAYERS).items())
    }


def shapes(width, layers=LAYERS):
    return stack_shapes(width, layers), jax.ShapeDtypeStruct((8, width), "bfloat16")


def scanned(w, x, body=layer, stages=(0, 1), ipus=None, **settings):
    with jipu.stages(stages, ipus=ipus):
        h, means = jax.lax.scan(body, x, w, **settings)
    return jnp.mean(h.astype("float32") ** 2) + means.sum()


def nested(w, x):
    blocks = jax.tree.map(lambda leaf: leaf.reshape(2, 2, *leaf.shape[1:]), w)
    return scanned(blocks, x, lambda h, block: jax.lax.scan(layer, h, block), stages=[0])


def twice(w, x):
    """Each stage runs all the layers, and the weights decay."""
    with jipu.stage(0):
        x, _ = jax.lax.scan(layer, x, w)
    with jipu.stage(1):
        x, _ = jax.lax.scan(layer, x, w)
        return jnp.mean(x**2) + jnp.mean(w["up"] ** 2)


def with_shared_weight(w, x):
    return scanned(w, x, lambda h, own: layer(h @ w["up"][0, :, :8], own))


LOSSES = {
    "plain": scanned,
    "reversed": lambda w, x: scanned(w, x, reverse=True),
    "checkpointed": lambda w, x: scanned(w, x, jax.checkpoint(layer)),
    "one IPU": lambda w, x: scanned(w, x, ipus=[0, 0]),
    "nested": nested,
    "twice": twice,
    "shared": with_shared_weight,
}


def gradient_of(loss, micro_batches=4):
    return jipu.value_and_grad(loss, micro_batches=micro_batches)


def loop_ops(plan):
    runs = (each for each in plan.walk() if isinstance(each, Run) and each.task.kind != "outer")
    return [op for run in runs for op in run.task.region.ops]


@pytest.mark.parametrize("name", LOSSES)
def test_unrolled_layers_give_the_results_of_their_scan(name):
    gradient, args = gradient_of(LOSSES[name]), (weights(), normal(9, 8, 8))
    check(gradient, *args, working_copies=True)

    plan = plan_of(gradient, *args, working_copies=True)
    assert "scan" not in {op.primitive.name for op in loop_ops(plan)}


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": "stage"},
        {"schedule": "zero_bubble"},
        {"replicas": 2},
        {"offload_stashes": True},
    ],
    ids=str,
)
def test_working_copies_go_with_other_options(options):
    x = normal(9, 8, 8, dtype="bfloat16")
    check(gradient_of(scanned), weights(), x, tolerance=3e-2, working_copies=True, **options)


@pytest.mark.parametrize("recompute", ["none", "elementwise", "stage"])
def test_the_loop_touches_a_weight_only_in_matmuls_and_one_addition(recompute):
    plan = plan_of(gradient_of(scanned), *shapes(256), recompute=recompute)
    large = [op for op in loop_ops(plan) if any(v.aval.size >= 2 * 256**2 for v in op.outputs)]

    made = {(op.primitive.name, str(op.outputs[0].aval.dtype)) for op in large}
    assert made - {("name", "float32"), ("convert_element_type", "float32")} == {
        ("dot_general", "float32"),
        ("add", "float32"),
    }
    copies = [b for b in plan.buffers if b.name.startswith("working copy") and b.aval.size > 256]
    assert [b.aval.dtype for b in copies] == [jnp.bfloat16] * 2 * LAYERS


def test_more_layers_need_no_more_programs():
    plans = (plan_of(gradient_of(scanned), *shapes(2048, layers)) for layers in (8, 32))
    few, many = (len({task.program for task in plan.tasks()}) for plan in plans)

    assert many == few


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_fsdp_gathers_and_reduces_once_a_step(kind):
    mesh = models.mesh_of(kind, stage=2, data=2)
    specs = {
        "scale": P(None, "data") if kind is AxisType.Auto else P(),
        "up": P(None, "data"),
        "down": P(None, "data"),
    }
    args = weights(), normal(9, 16, 8)
    expected = jax.jit(gradient_of(scanned))(*args)
    args = models.placed(mesh, (specs, P("data")), args)
    compiled = jipu.jit(gradient_of(scanned), jipu.Options(mesh=mesh)).compile(*args)

    assert_close(compiled(*args), expected)
    for name in "all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute":
        assert max(map(math.prod, collectives(compiled, name, in_loop=True)), default=1) == 1
    assert collectives(compiled, "all-gather", in_loop=False)


def report_with(limit=None, **options):
    """Stage 0 has three times the layers of stage 1."""

    def loss(stacks, x):
        for number, stack in enumerate(stacks):
            x, _ = jipu.stage(number)(jax.lax.scan)(layer, x, stack)
        return jnp.mean(x.astype("float32") ** 2)

    target = limit and dataclasses.replace(jipu.targets.H100, bytes_per_tile=limit)
    step = jipu.jit(gradient_of(loss), jipu.Options(target=target, **options))
    return step.report([stack_shapes(1024, 6), stack_shapes(1024, 2)], shapes(1024)[1])


@pytest.mark.parametrize("options", [{}, {"schedule": "auto"}], ids=str)
def test_only_the_stages_with_room_get_copies(options):
    lean = report_with(10**12, working_copies=False, **options)
    roomy = report_with(10**12, **options)
    share = lean.memory[0].bytes_per_tile / 10**12
    tight = report_with(int(1.01 * lean.memory[0].total / share), **options)

    assert (lean.working_copies, roomy.working_copies, tight.working_copies) == ((), (0, 1), (1,))
    assert tight.fits
    assert "Stage 1 keeps working copies" in str(tight)


def test_the_device_limits_the_copies_too(monkeypatch):
    monkeypatch.setattr(probes, "memory_limit", lambda _: 10**12)
    lean = report_with(working_copies=False)
    monkeypatch.setattr(probes, "memory_limit", lambda _: int(1.01 * lean.memory[0].total))

    assert report_with().working_copies == (1,)


@pytest.mark.parametrize(
    "given", [{"working_copies": 1}, {"working_copies": True, "offload_weights": True}]
)
def test_bad_options_are_refused(given):
    with pytest.raises(jipu.Error, match="working_copies"):
        jipu.Options(**given)


@pytest.mark.parametrize("name", ["plain", "shared"])
def test_the_backward_pass_of_a_rolled_scan_is_split(name):
    gradient, args = gradient_of(LOSSES[name]), (weights(), normal(9, 8, 8))
    options = {"schedule": "zero_bubble", "working_copies": False}
    check(gradient, *args, **options)

    tasks = [task for task in plan_of(gradient, *args, **options).tasks() if task.stage.id == 1]
    late = [op for task in tasks if task.kind == "weight_gradient" for op in task.region.ops]
    assert "scan" in {op.primitive.name for op in late}


@pytest.mark.parametrize("copies", [False, True])
def test_a_scan_idles_as_little_as_unrolled_layers(copies):
    ipus = [0, 1, 2, 3, 3, 2, 1, 0]

    def unrolled(ws, x):
        for number, w in enumerate(ws):
            x, _ = jipu.stage(number // 2, ipu=ipus[number // 2])(layer)(x, w)
        return jnp.mean(x.astype("float32") ** 2)

    def idle(loss, w):
        options = jipu.Options(
            schedule="zero_bubble_v", working_copies=copies, target=jipu.targets.H100
        )
        x = jax.ShapeDtypeStruct((32 * 4096, 1024), "bfloat16")
        return jipu.jit(gradient_of(loss, 32), options).report(w, x).schedule.bubble

    stack, _ = shapes(1024, 16)
    layers = [jax.eval_shape(lambda w: jax.tree.map(lambda x: x[0], w), stack)] * 16
    assert idle(lambda *a: scanned(*a, stages=range(8), ipus=ipus), stack) < 1.15 * idle(
        unrolled, layers
    )


@pytest.mark.parametrize("devices", [1, 2])
def test_no_program_holds_all_the_layers_of_a_deep_scan(devices):
    lowered = lowered_for(gradient_of(scanned), *shapes(256, 128), machine=H100, devices=devices)
    passes = (task for task in lowered.interfaces if task.kind != "outer")

    assert max(sum(work(part.region.ops).ops for part in t.parts or [t]) for t in passes) < 1024


@pytest.mark.parametrize(("stages", "ipus"), [([0, 0, 0, 1], None), (range(4), [0, 1, 0, 1])])
def test_layers_travel_in_the_type_that_is_read(stages, ipus, monkeypatch):
    monkeypatch.setattr(outer, "_WORTH_A_TURN", 1)
    gradient = gradient_of(lambda *args: scanned(*args, stages=stages, ipus=ipus))
    args = weights(), normal(9, 8, 8, dtype="bfloat16")
    check(gradient, *args, tolerance=3e-2, working_copies=True)

    plan = plan_of(gradient, *shapes(256))
    ahead = itertools.takewhile(lambda each: not isinstance(each, Iterate), plan.instructions)
    sent = {plan.buffers[each.inputs[0]].aval for each in ahead if isinstance(each, Transfer)}
    assert {str(aval.dtype) for aval in sent if aval.ndim == 3} == {"bfloat16"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_interleaved_stack_peaks_within_a_tenth_of_a_plain_one(dtype):
    optimizer, stack = optax.adam(0.1), stack_shapes(1024, 16)
    stack["gate"] = stack["up"]
    args = stack, jax.eval_shape(optimizer.init, stack), jax.ShapeDtypeStruct((8, 1024), dtype)

    def gated(h, w):
        gate, up, down = (w[name].astype(h.dtype) for name in ("gate", "up", "down"))
        return h + (jax.nn.silu(h @ gate) * (h @ up)) @ down, h.mean()

    def peak(**marks):
        step = training_step(lambda w, x: scanned(w, x, gated, **marks), optimizer)
        options = jipu.Options(target=jipu.targets.H100)
        report = jipu.jit(step, options, donate_argnums=(0, 1)).report(*args)
        return max(memory.total for memory in report.memory)

    assert peak(stages=range(8), ipus=[0, 1, 2, 3] * 2) <= 1.1 * peak(stages=range(4))


def test_working_copies_survive_a_scan_of_steps_and_a_file(tmp_path):
    def steps(w, x):
        def step(w, _):
            value, gradient = gradient_of(scanned)(w, x)
            return jax.tree.map(lambda a, b: a - b / 100, w, gradient), value

        return jax.lax.scan(step, w, length=2)

    args = weights(), normal(9, 8, 8)
    compiled = jipu.jit(steps, jipu.Options(working_copies=True)).compile(*args)
    compiled.save(tmp_path / "steps.jipu")

    assert compiled.report.working_copies == (0, 1)
    assert_close(jipu.load(tmp_path / "steps.jipu")(*args), jax.jit(steps)(*args))
