"""How many calls a step makes, and that fused calls compute what separate ones do."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from benchmarks.gpu import SIZES
from jipu import machines
from jipu.machines.xla.machine import CPU, H100
from jipu.plan.types import Iterate
from tests.internals import lowered_for
from tests.oracle import assert_close, chain, check, device_ids, normal, python_loop, training_step

CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1))


def gpt_shapes(size):
    model = dataclasses.replace(SIZES[size], attention="xla")
    state, windows = jax.eval_shape(lambda: (model.init(), model.batch()))
    return model.pipelined_step, *state, windows


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ("small", {}),
        ("small", {"schedule": "zero_bubble", "outlining": False}),
        ("gpt2", {}),
        ("gpt2", {"recompute": "stage"}),
    ],
)
def test_an_h100_gets_a_call_for_each_action_and_three_for_each_ipu(size, options):
    lowered = lowered_for(*gpt_shapes(size), machine=H100, devices=4, **options)

    (loop,) = lowered.plan.all_loops()
    once = 3 * 4 + len(loop.working_copies)  # one more makes a stage's working copies
    assert lowered.count_programs() <= sum(map(len, loop.schedule.rows.values())) + once


def test_ipus_that_share_an_h100_make_one_call():
    assert lowered_for(*gpt_shapes("gpt2"), machine=H100, devices=1).count_programs() == 1


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("devices", [1, 2, 3])
def test_any_number_of_devices_gives_the_same_step(monkeypatch, devices, schedule):
    loss, params, batch = chain(stages=3)
    step, args = training_step(loss, CLIPPED), (params, CLIPPED.init(params), *batch)
    expected, few = jax.jit(step)(*args), jax.devices()[:devices]
    monkeypatch.setattr(jax, "devices", lambda: few)
    args = jax.tree.map(jnp.copy, args)

    compiled = jipu.jit(step, jipu.Options(schedule=schedule), donate_argnums=(0, 1)).compile(*args)
    results = compiled(*args)

    assert_close(results, expected)
    assert [device_ids(layer["w"]) for layer in results[0]] == [[i % devices] for i in range(3)]
    assert (compiled._executor.lowered.count_programs() == 1) == (devices == 1)
    assert args[0][0]["w"].is_deleted()


@pytest.mark.parametrize("machine", [CPU, H100], ids=["CPU", "H100"])
def test_fusing_does_not_undo_a_recomputation(monkeypatch, machine):
    def loss(weights, x):
        for w in weights:
            x = jipu.recomputation_checkpoint(jnp.tanh(jnp.tanh(x @ w) @ w))
        return jnp.mean(x**2)

    monkeypatch.setattr(machines, "local", lambda: machine)
    args = [normal(i, 16, 16) for i in range(3)], normal(9, 1 << 15, 16)
    function = jipu.value_and_grad(loss, micro_batches=2)
    compiled = jipu.jit(function, jipu.Options(recompute="stage")).compile(*args)

    assert_close(compiled(*args), python_loop(loss, 2, *args), 1e-4)
    units = list(compiled._executor.compiled)
    if machine.keeps_barriers:
        (unit,) = units
        assert "optimization_barrier" in str(jax.make_jaxpr(unit.program.function)(*unit.inputs))
    else:
        assert compiled._executor.lowered.count_programs() >= 2 * 3


@pytest.mark.parametrize(
    "options", [{}, {"schedule": "zero_bubble"}, {"schedule": "gpipe", "replicas": 2}]
)
def test_tiny_micro_batches_go_several_to_a_call(options):
    def loss(params, x, key):
        with jipu.stage(0):
            h = jnp.tanh(x @ params[0]) * jax.random.bernoulli(key, 0.5, x.shape)
        with jipu.stage(1):
            return jnp.mean((h @ params[1]) ** 2), {"rows": h + x, "last": h.sum(), "key": key}

    collect = {"rows": "concat", "last": "last", "key": "stack"}
    function = jipu.value_and_grad(loss, micro_batches=48, has_aux=True, collect=collect)
    args = [normal(0, 4, 4), normal(1, 4, 4)], normal(2, 96, 4), jax.random.key(0)

    (_, gradients), _ = check(function, *args, **options)

    (loop,) = (i for i in lowered_for(function, *args, **options).plan.walk() if type(i) is Iterate)
    assert loop.bundle > 1 and loop.iterations >= 4
    assert device_ids(gradients[0]) != device_ids(gradients[1])


def test_a_held_back_weight_gradient_still_finds_its_cotangent():
    def loss(params, x):
        for number, (w, b) in enumerate(params):
            with jipu.stage(number, ipu=number // 3):
                x = x + b if number % 3 else jnp.tanh(x @ w) * b
        return jnp.mean(x**2)

    params = [(normal(i, 4, 4), normal(i + 9, 4)) for i in range(6)]
    function = jipu.value_and_grad(loss, micro_batches=6)

    results, _ = check(function, params, x := normal(20, 12, 4), schedule="zero_bubble")

    assert_close(results, python_loop(loss, 6, params, x))
