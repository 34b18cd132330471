import random
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from tests.internals import lowered_for, plan_of
from tests.oracle import assert_close, normal, python_loop, training_step

ADAM = optax.adam(0.01)


def scaled_gradient(factor):
    """The identity, with a new custom rule each time."""

    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (factor * cotangent,))
    return identity


def layer(params, x, scale=0.5, factor=1.0, swapped=False):
    normed = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1)
    a, b = jax.nn.gelu(normed @ params["up"]), jnp.tanh(normed @ params["gate"])
    a, b = (b, a) if swapped else (a, b)
    return x + scale * scaled_gradient(factor)(jax.nn.relu(a - 2 * b)) @ params["down"]


def model(layers, width=4, stages=2):
    """A loss that applies the functions in `layers`, and its arguments."""

    def loss(params, x):
        for number, (apply, own) in enumerate(zip(layers, params, strict=True)):
            with jipu.stage(number * stages // len(layers)):
                x = apply(own, x)
        return jnp.mean(x**2)

    names = list(enumerate(["up", "gate", "down"]))
    params = [{k: normal(3 * i + j, width, width) for j, k in names} for i in range(len(layers))]
    return loss, params, normal(999, 4, width)


def step_and_shapes(layers, width=4, rows=4):
    loss, params, _ = model(layers)
    params = jax.tree.map(lambda _: jax.ShapeDtypeStruct((width, width), "float32"), params)
    x = jax.ShapeDtypeStruct((rows, width), "float32")
    return training_step(loss, ADAM, 2), params, jax.eval_shape(ADAM.init, params), x


def distinct_ops(layers, **options):
    """How many ops are traced and lowered, and in how many programs."""
    plan = plan_of(*step_and_shapes(layers), **options)
    programs = {task.program: len(task.region.ops) for task in plan.tasks()}
    return sum(programs.values()), len(programs)


def compiled_ops(depth, width, rows):
    """How many ops XLA would compile for a CPU, a layer's each time that a program holds it."""
    tasks = lowered_for(*step_and_shapes([layer] * depth, width, rows)).plan.tasks()
    return sum({task.program: len(task.region.ops) for task in tasks}.values())


def test_a_deeper_model_has_no_more_programs_and_no_more_code():
    (small, few), (large, many) = (distinct_ops([layer] * depth) for depth in (8, 32))

    assert many == few
    assert large < 1.3 * small


@pytest.mark.parametrize(("width", "rows", "depth"), [(1024, 512, 8), (128, 256, 32)])
def test_nor_is_more_compiled_once_its_layers_are_worth_calls(width, rows, depth):
    assert compiled_ops(2 * depth, width, rows) < 1.3 * compiled_ops(depth, width, rows)


@pytest.mark.parametrize("recompute", ["none", "elementwise", "stage"])
@pytest.mark.parametrize(
    "make",
    [
        lambda i: layer,
        lambda i, jitted=jax.jit(layer): jitted,  # noqa: B008
        lambda i: lambda params, x: layer(params, x, scale=1 / (i + 2)),
    ],
    ids=["plain", "inner jit", "a constant for each layer"],
)
def test_repeated_layers_share_their_code(make, recompute):
    layers = [make(i) for i in range(16)]

    shared, _ = distinct_ops(layers, recompute=recompute)
    whole, _ = distinct_ops(layers, recompute=recompute, outlining=False)

    assert shared < whole / 2


@pytest.mark.parametrize("seed", range(6))
def test_near_identical_layers_are_never_confused(seed):
    rng = random.Random(seed)
    changes = [{}, {}, {}, {"scale": 0.25}, {"factor": -1.0}, {"swapped": True}]
    variants = [rng.choice(changes) for _ in range(6)]
    layers = [lambda params, x, v=variant: layer(params, x, **v) for variant in variants]
    loss, params, x = model(layers, stages=1 + seed % 2)
    expected = python_loop(loss, 2, params, x)

    for outlining in (True, False):
        options = jipu.Options(
            outlining=outlining,
            recompute=("elementwise", "none", "stage")[seed % 3],
            schedule=("1f1b", "zero_bubble")[seed // 3],
        )
        step = jipu.jit(jipu.value_and_grad(loss, micro_batches=2), options)
        assert_close(step(params, x), expected, 1e-4)


def test_an_outlined_update_is_exact():
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.lamb(0.1))
    loss, params, x = model([layer] * 7)
    step = training_step(loss, optimizer, 2)
    args = params, optimizer.init(params), x

    assert_close(jipu.jit(step, jipu.Options(replicas=2))(*args), jax.jit(step)(*args), 1e-4)


def test_a_second_process_finds_every_program_in_the_persistent_cache(tmp_path):
    script = f"""
        import jax, numpy as np, jipu
        jipu.configure(devices=2)
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        def loss(w, x):
            return jipu.stage(1)(lambda h: (h @ w[1]).sum())(jipu.stage(0)(lambda x: x @ w[0])(x))
        ones = np.ones((2, 2), "f")
        value, _ = jipu.jit(jipu.value_and_grad(loss, micro_batches=2))([ones, ones], ones)
        prefix = "/jax/compilation_cache/cache_"
        print(value, events.count(prefix + "hits"), events.count(prefix + "misses"))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    first, second = (subprocess.check_output(command, text=True).split() for _ in range(2))

    assert first[:2] == ["8.0", "0"] and int(first[2]) > 0
    assert second == ["8.0", first[2], "0"]
