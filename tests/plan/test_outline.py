import random
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from jipu.plan import outline
from tests.oracle import assert_close, compilations, normal, python_loop, training_step

ADAM = optax.adam(0.01)


@pytest.fixture
def every_layer_is_worth_a_call(monkeypatch):
    monkeypatch.setattr(outline, "WORTH_A_CALL", 1)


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


def compiled_programs(layers, **options):
    loss, params, x = model(layers)
    args = params, ADAM.init(params), x
    with compilations() as names:
        compiled = jipu.jit(training_step(loss, ADAM, 2), jipu.Options(**options)).compile(*args)
    sizes = [len(unit.as_text()) for unit in compiled._executor.compiled.values()]
    return len(names), sum(sizes)


def distinct_ops(layers, width=4, **options):
    """How many ops XLA would be given, and in how many programs; nothing is compiled."""
    loss, params, x = model(layers, width)
    step = jipu.jit(training_step(loss, ADAM, 2), jipu.Options(**options))
    plan = step._look_up((params, ADAM.init(params), x), {})[0].decision.plan
    programs = {task.program: len(task.region.ops) for task in plan.tasks()}
    return sum(programs.values()), len(programs)


def test_a_deeper_model_compiles_no_more_programs_and_no_more_code(every_layer_is_worth_a_call):
    (few, small), (many, large) = (compiled_programs([layer] * depth) for depth in (8, 32))

    assert many == few
    assert large < 1.3 * small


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
def test_repeated_layers_share_their_code(make, recompute, every_layer_is_worth_a_call):
    layers = [make(i) for i in range(16)]

    shared, _ = distinct_ops(layers, recompute=recompute)
    whole, _ = distinct_ops(layers, recompute=recompute, outlining=False)

    assert shared < whole / 2


def test_tiny_layers_are_left_together_and_large_ones_are_not():
    together, apart = distinct_ops([layer] * 6, outlining=False), distinct_ops([layer] * 6, 2048)

    assert distinct_ops([layer] * 6)[1] <= together[1]
    assert apart[0] < together[0] * 0.7


@pytest.mark.parametrize("seed", range(6))
def test_near_identical_layers_are_never_confused(seed, every_layer_is_worth_a_call):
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


def test_an_outlined_update_is_exact(every_layer_is_worth_a_call):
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
