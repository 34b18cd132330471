"""Random stage graphs, under every option, against a Python loop that uses no jipu."""

import contextlib
import functools
import itertools
import random

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from jipu.options import SCHEDULES, V_SCHEDULES
from tests.oracle import assert_close, device_ids, normal, python_loop, training_step

WIDTH = 3
RECOMPUTE = ("none", "elementwise", "stage", jax.checkpoint_policies.dots_saveable, "mixed")
BLOCKS = (
    lambda w, a, b: jnp.tanh(a @ w),
    lambda w, a, b: jax.nn.relu(a @ w.T) + b,
    lambda w, a, b: jnp.sin(a) * (b @ w),
    lambda w, a, b: jnp.where(a > 0, b, a @ w),
    lambda w, a, b: jax.lax.stop_gradient(a) * b + w[0],
    lambda w, a, b: jax.checkpoint(lambda a: jnp.cos(a @ w) @ w)(a) - b,
    lambda w, a, b: a + b,
)


def random_model(rng, stages, ipus):
    """Blocks that read any earlier value and any weight: skips, ties and unused values."""
    weights = stages + 1
    blocks = []
    for stage in range(stages):
        for _ in range(rng.randint(1, 2)):
            weight = stage if rng.random() < 0.7 else rng.randrange(weights)
            operands = [rng.choice([len(blocks), rng.randint(0, len(blocks))]) for _ in range(2)]
            blocks.append((stage, rng.choice(BLOCKS), weight, operands, rng.random() < 0.3))
    early = rng.randint(1, len(blocks))

    def loss(params, x, y, marks=True):
        values = [x]
        for stage, block, weight, (a, b), is_kept in blocks:
            with jipu.stage(stage, ipu=ipus[stage]) if marks else contextlib.nullcontext():
                value = block(params[weight], values[a], values[b])
                values.append(jipu.recomputation_checkpoint(value) if marks and is_kept else value)
        return jnp.mean((values[-1] - y) ** 2) + jnp.mean(values[early] ** 2)

    first_stage = first_readers(blocks, roots={len(blocks), early})
    homes = [ipus[first_stage[w]] if w in first_stage else 0 for w in range(weights)]
    used = 1 + max(ipus[stage] for stage, *_ in live_blocks(blocks, {len(blocks), early}))
    return loss, [normal(i, WIDTH, WIDTH) for i in range(weights)], homes, used


@functools.cache
def reads(block):
    """Whether `block` reads its weight, its first operand and its second."""
    jaxpr = jax.make_jaxpr(block)(*jnp.ones((3, WIDTH, WIDTH))).jaxpr
    return [any(x is var for eqn in jaxpr.eqns for x in eqn.invars) for var in jaxpr.invars]


def live_blocks(blocks, roots):
    """Those that the loss needs, from last to first. Block `i` makes value `i + 1`."""
    live = set(roots)
    for number, entry in reversed(list(enumerate(blocks, 1))):
        if number in live:
            _, block, _, operands, _ = entry
            live.update(itertools.compress(operands, reads(block)[1:]))
            yield entry


def first_readers(blocks, roots):
    """For each weight, the first stage that is marked to read it. That is where it must live."""
    live = live_blocks(blocks, roots)
    return {weight: stage for stage, block, weight, *_ in live if reads(block)[0]}


def devices_of(ipu, ipus, replicas):
    """An IPU's replicas take neighbouring devices, and fold when there are too few."""
    width = max(n for n in range(1, jax.device_count() // ipus + 1) if replicas % n == 0)
    return list(range(ipu * width, (ipu + 1) * width))


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_trains_as_a_python_loop_does(seed):
    rng = random.Random(seed)
    stages = 1 + seed % 5
    replicas = (1, 1, 2, 1, 3, 1, 4)[seed % 7]
    micro_batches = replicas * rng.randint(1, 7 if replicas == 1 else 3)
    ipus = [rng.randrange(3) for _ in range(stages)] if rng.random() < 0.4 else range(stages)
    loss, params, homes, used = random_model(rng, stages, ipus)
    x, y = (normal(seed + i, 2 * micro_batches, WIDTH) for i in (100, 200))
    optimizer = optax.sgd(0.1, momentum=0.5)
    step = training_step(loss, optimizer, micro_batches)

    recompute = RECOMPUTE[(seed + seed // 5) % 5]
    if recompute == "mixed":
        ids = {op.stage for op in jipu.jit(step).report(params, optimizer.init(params), x, y).ops}
        recompute = {stage: rng.choice(RECOMPUTE[:4]) for stage in sorted(ids)}
    options = jipu.Options(
        schedule=SCHEDULES[(seed + seed // 10) % len(SCHEDULES)],
        replicas=replicas,
        recompute=recompute,
        shard_optimizer_state=rng.random() < 0.5,
    )
    value, gradients = python_loop(lambda *a: loss(*a, marks=False), micro_batches, params, x, y)
    expected = [w - 0.1 * gradient for w, gradient in zip(params, gradients, strict=True)]

    compiled = jipu.jit(step, options, donate_argnums=(0, 1)).compile(
        params, optimizer.init(params), x, y
    )
    trained, _, result = compiled(params, optimizer.init(params), x, y)

    assert_close((trained, result), (expected, value))
    wanted = [devices_of(ipu, used, replicas) for ipu in homes]
    assert [device_ids(weight) for weight in trained] == wanted


def random_table(rng, schedule):
    """The actions of a report's `schedule`, in any order that keeps what each has to wait for."""
    homes = {(a.kind, a.stage): ipu for ipu, row in enumerate(schedule.actions) for a in row}
    lanes = sorted(homes, key=lambda x: (x[0] != "F", x[1] if x[0] == "F" else -x[1], x[0]))
    done, rows = [0] * len(lanes), [[] for _ in schedule.actions]
    while ready := [i for i, n in enumerate(done) if n < [schedule.micro_batches, *done][i]]:
        lane = rng.choice(ready)
        rows[homes[lanes[lane]]].append((*lanes[lane], done[lane]))
        done[lane] += 1
    return rows


@pytest.mark.parametrize("seed", range(9))
def test_the_v_schedules_and_any_table_give_the_numbers_of_jax_jit(seed):
    rng, count = random.Random(seed), 1 + seed // 3
    ipus, replicas = [*range(count), *reversed(range(count))], 1 + seed % 2
    micro_batches = replicas * rng.randint(1, 7)
    x, y = (normal(seed + i, 2 * micro_batches, WIDTH) for i in (100, 200))
    while True:  # a stage that the loss does not need is dropped, and then the rest make no V
        loss, params, _, _ = random_model(rng, len(ipus), ipus)
        gradients = jipu.value_and_grad(loss, micro_batches=micro_batches)
        if len(jipu.jit(gradients).report(params, x, y).stages) == len(ipus):
            break
    options = functools.partial(jipu.Options, replicas=replicas, recompute=RECOMPUTE[seed % 4])
    if seed % 3 < 2:
        schedule = V_SCHEDULES[seed % 3]
    else:
        like = options(schedule=rng.choice(["1f1b", "zero_bubble"]))
        schedule = random_table(rng, jipu.jit(gradients, like).report(params, x, y).schedule)

    step = jipu.jit(gradients, options(schedule=schedule))

    assert_close(step(params, x, y), jax.jit(gradients)(params, x, y))
    assert step.report(params, x, y).schedule.name == (schedule if seed % 3 < 2 else "table")
