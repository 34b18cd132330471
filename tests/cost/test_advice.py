import dataclasses
import functools
import json
import math
import pickle
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from tests.oracle import chain, check, normal, training_step

MK2 = jipu.targets.MK2


def all_products(*inputs):
    products = [a @ b for a in inputs for b in inputs]
    return sum(products)


def test_out_of_memory_says_where_and_what_to_try(tmp_path):
    inputs = [normal(i, 100, 100) for i in range(8)]
    options = jipu.Options(target=dataclasses.replace(MK2, tiles=4), patterns=())
    step = jipu.jit(all_products, options, donate_argnums=0)
    for attempt in (step.compile, step):
        with pytest.raises(jipu.OutOfMemoryError) as caught:
            attempt(*inputs)
    assert not inputs[0].is_deleted()
    message, report = str(caught.value), caught.value.report
    assert report == step.report(*inputs) and not report.fits
    needed = report.memory[0].max_tile
    assert re.match(
        rf"Out of memory on IPU 0: tile \d needs {needed:,} bytes and holds 638,976", message
    )
    line = all_products.__code__.co_firstlineno + 1
    assert re.search(
        rf"dot_general +64 x float32\[100, 100\] +{re.escape(__file__)}:{line}", message
    )
    assert "What to try" in message and "would fit" not in message
    assert pickle.loads(pickle.dumps(caught.value)).report == report
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["memory"][0]["max_tile"] == needed
    assert check(all_products, *inputs, tolerance=1e-3, target=MK2, patterns=())[1].fits


def test_advice_is_what_planning_again_gives():
    def loss(params, x):
        for number, w in enumerate(params):
            with jipu.stage(number):
                x = x @ w
                for _ in range(1 if number else 6):
                    x = jnp.tanh(x @ w)
        return x.sum()

    function = jipu.value_and_grad(loss, micro_batches=4)
    args = [jax.ShapeDtypeStruct((16, 16), jnp.float32)] * 2, jnp.ones((4096, 16))
    options = jipu.Options(target=dataclasses.replace(MK2, tiles=2), recompute="none")

    def fullest(**changes):
        report = jipu.jit(function, dataclasses.replace(options, **changes)).report(*args)
        return max(memory.max_tile for memory in report.memory)

    capacity = fullest() - 8
    options = dataclasses.replace(
        options, target=dataclasses.replace(options.target, bytes_per_tile=capacity)
    )
    with pytest.raises(jipu.OutOfMemoryError) as caught:
        jipu.jit(function, options).compile(*args)
    advice = re.findall(r"(\w+)='(\w+)' would fit, at (\d+)% of a tile", str(caught.value))
    assert {name for name, _, _ in advice} == {"recompute", "schedule"}
    for name, value, percent in advice:
        assert int(percent) == math.ceil(100 * fullest(**{name: value}) / capacity) <= 100


def test_donation_is_advised_where_it_would_fit():
    loss, params, batch = chain(1, width=128)
    optimizer = optax.adam(0.1)
    function, args = training_step(loss, optimizer), (params, optimizer.init(params), *batch)
    target = dataclasses.replace(MK2, tiles=1)
    options = functools.partial(jipu.Options, available_memory_proportion=0.01)
    report = jipu.jit(function, options(target=target), donate_argnums=(0, 1)).report(*args)
    target = dataclasses.replace(target, bytes_per_tile=report.memory[0].max_tile)
    with pytest.raises(jipu.OutOfMemoryError, match=r"\(donate_argnums\) would fit"):
        jipu.jit(function, options(target=target))(*args)


def test_narrow_sums_and_offloading_are_advised_with_what_they_save():
    def loss(ws, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), ws, x).sum()

    args = (
        [
            jax.ShapeDtypeStruct((8192, 4096), jnp.float16),
            jax.ShapeDtypeStruct((4096, 8192), jnp.float16),
        ]
        * 2,
        jnp.ones((8, 8192), jnp.float16),
    )

    def step(dtype=None, **options):
        def update(ws, x):
            gradients = jipu.grad(loss, micro_batches=4, accumulate_dtype=dtype)(ws, x)
            return jax.tree.map(jnp.subtract, ws, gradients)

        return jipu.jit(update, jipu.Options(target=MK2, **options), donate_argnums=0)

    with pytest.raises(jipu.OutOfMemoryError) as caught:
        step().compile(*args)
    now = caught.value.report.memory[0].max_tile
    for words, other in (
        (r"accumulate_dtype=jnp.float16 \(on the gradient\)", step("float16")),
        ("offload_weights=True", step(offload_weights=True)),
    ):
        found = re.search(
            rf"\n +{words} would .* (\d+)% of a tile, and save ([\d.]+) MiB", str(caught.value)
        )
        then = other.report(*args).memory[0].max_tile
        assert int(found[1]) == pytest.approx(100 * then / MK2.bytes_per_tile, abs=2)
        assert float(found[2]) == pytest.approx((now - then) * MK2.tiles / 2**20, rel=0.05)


def test_serializing_is_advised_for_a_large_activation():
    def loss(w, x):
        return jax.nn.logsumexp(x @ w, -1).mean()

    args = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(8, 65536), (8192, 8)])
    with pytest.raises(jipu.OutOfMemoryError, match=rf"serialized.*{__file__}.*could save about"):
        jipu.jit(jipu.grad(loss, micro_batches=2), jipu.Options(target=MK2)).compile(*args)
