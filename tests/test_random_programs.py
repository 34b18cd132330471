"""Random dtypes, control flow, custom rules, JAX settings and options, against plain JAX.

`JIPU_CASES=2000` runs more cases, and `JIPU_CASES=500:1000` those seeds. A case passes by giving
the numbers of a Python loop that uses no jipu. One in twenty holds something that cannot be
pipelined, and passes by being refused; `-k equals` and `-k refused` count the two kinds.
"""

import contextlib
import dataclasses
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import jipu
from jipu.options import PATTERNS, SCHEDULES
from tests.oracle import assert_close

SEEDS = range(*map(int, os.environ.get("JIPU_CASES", "20").split(":")))
WIDTH = 4
TABLE = np.linspace(-1, 1, WIDTH * 320, dtype=np.float32).reshape(320, WIDTH) / 8
GAIN = jax.make_user_context(1.0)
TOLERANCES = {"float32": 2e-4, "float64": 1e-5, "float16": 2e-2, "bfloat16": 1e-1}


@jax.custom_vjp
def amplified(h):
    return h


amplified.defvjp(lambda h: (h, None), lambda _, g: (g * GAIN.value,))


@jax.custom_vjp
def projected(h):
    return jnp.tanh(h)


def project_back(h, g):
    table = jnp.asarray(TABLE, g.dtype)
    return (g @ table.T @ table * jnp.cos(h) / 4,)


projected.defvjp(lambda h: (jnp.tanh(h), h), project_back)


@jax.custom_jvp
def straight_through(h):
    return jnp.sin(h)


straight_through.defjvp(lambda x, t: (straight_through(x[0]), t[0] * GAIN.value / 2))


def spectrum(w, h, n, key):
    wide = (h @ w).astype(jnp.promote_types(h.dtype, "float32"))
    return jnp.fft.irfft(jnp.fft.rfft(wide) * 0.5j, WIDTH).astype(h.dtype)


def settled(w, h, n, key):
    def halve(state):
        return state[0] + 1, state[1] / 2

    _, scale = lax.while_loop(lambda state: state[0] < n[0], halve, (0, lax.stop_gradient(h)))
    return jnp.tanh(h @ w) + scale


# Each takes a weight, an activation, the micro-batch's integers and its key. All are smooth, or a
# difference in rounding could flip a branch.
LAYERS = (
    lambda w, h, n, key: jnp.tanh(h @ w),
    lambda w, h, n, key: jax.nn.softmax(h @ w) + h,
    lambda w, h, n, key: lax.scan(lambda c, row: (jnp.sin(c * row), c), h, w[:, None])[1].mean(0),
    lambda w, h, n, key: lax.scan(lambda c, _: (projected(c @ w), None), h, length=2)[0],
    lambda w, h, n, key: lax.cond(n[0] > 1, lambda: jnp.sin(h @ w), lambda: amplified(h)),
    lambda w, h, n, key: lax.switch(n[0], [jnp.cos, jnp.sin, straight_through], h @ w),
    lambda w, h, n, key: lax.fori_loop(0, 2, lambda _, c: jnp.tanh(c @ w), h),
    lambda w, h, n, key: amplified(jnp.tanh(h @ w)),
    lambda w, h, n, key: projected(h @ w),
    lambda w, h, n, key: jax.vmap(straight_through)(h @ w),
    lambda w, h, n, key: jax.checkpoint(lambda h: amplified(jnp.sin(h @ w)) @ w)(h),
    lambda w, h, n, key: jax.jit(lambda h: jnp.tanh(h @ w) * TABLE[:1].astype(h.dtype) * 8)(h),
    lambda w, h, n, key: jnp.tanh(w[n] + h),
    lambda w, h, n, key: jnp.where(jax.random.bernoulli(key, 0.75, h.shape), jnp.sin(h @ w), 0),
    lambda w, h, n, key: jnp.tanh(h @ w.astype("float32").T.astype(h.dtype)),
    lambda w, h, n, key: jnp.sin(lax.ragged_dot(h, jnp.stack([w, w.T]), jnp.int32([1, 1]))),
    spectrum,
    settled,
)
SETTINGS = (
    lambda: GAIN(0.5),
    lambda: jax.default_matmul_precision("highest"),
    lambda: jax.numpy_rank_promotion("raise"),
    lambda: jax.threefry_partitionable(False),
    lambda: jax.softmax_custom_jvp(True),
    lambda: jax.default_device(jax.devices()[1]),
    lambda: set_xla_metadata(tag="drawn"),
)
RECOMPUTE = (
    "none",
    "elementwise",
    "stage",
    jax.checkpoint_policies.dots_saveable,
    jax.checkpoint_policies.everything_saveable,
)
JOIN = {
    "stack": jnp.stack,
    "concat": jnp.concatenate,
    "sum": lambda parts: jnp.stack(parts).sum(0),
    "mean": lambda parts: jnp.stack(parts).mean(0),
    "last": lambda parts: parts[-1],
}


@dataclasses.dataclass
class Case:
    dtype: str
    x64: bool
    layers: list  # each a stage, its IPU, a function and the position of an earlier value to add
    micro_batches: int
    reduce: str
    collect: tuple
    aux_dtype: str
    around_call: list
    inside_step: list
    steps: int  # in a `lax.scan`; 0 for no scan
    options: dict
    donates: bool


def draw(seed):
    rng = random.Random(seed)
    stages, replicas = rng.randint(1, 3), rng.choice([1, 1, 1, 2])
    ipus = [rng.randrange(2) for _ in range(stages)] if rng.random() < 0.3 else range(stages)
    numbers = sorted([*range(stages), *rng.choices(range(stages), k=rng.randint(0, 1))])
    dtype = rng.choice(["float32", "float32", "float32", "float64", "float16", "bfloat16"])
    options = {
        "schedule": rng.choice(SCHEDULES),
        "replicas": replicas,
        "recompute": rng.choice(RECOMPUTE),
        "outlining": rng.random() < 0.8,
        "patterns": [name for name in PATTERNS if rng.random() < 0.8],
        "shard_optimizer_state": rng.random() < 0.3,
        "offload_optimizer_state": rng.random() < 0.2,
    }
    if rng.random() < 0.15:
        options |= {"target": jipu.targets.MK2, "auto_round_ipus": True}
    layers = [(s, ipus[s], rng.choice(LAYERS), rng.randint(0, i)) for i, s in enumerate(numbers)]
    if rng.random() < 0.15:  # the planner needs a matmul on each side of its cut
        options["auto_partition"] = 2
        layers = [(None, None, f, skip) for _, _, f, skip in layers]
        layers += [(None, None, LAYERS[0], 0)] * 2
    return Case(
        dtype=dtype,
        x64=dtype == "float64" or rng.random() < 0.1,
        layers=layers,
        micro_batches=replicas * rng.randint(1, 3),
        reduce=rng.choice(["mean", "sum"]),
        collect=(rng.choice(list(JOIN)), rng.choice(list(JOIN))),
        aux_dtype=rng.choice(["bool", "int8", "uint8", "int16", "int32", "uint32"]),
        around_call=rng.sample(SETTINGS, rng.randint(0, 2)),
        inside_step=rng.sample(SETTINGS[:5] + SETTINGS[6:], rng.randint(0, 2)),
        steps=rng.choice([0, 0, 0, 2]),
        options=options,
        donates=rng.random() < 0.5,
    )


@contextlib.contextmanager
def under(settings):
    with contextlib.ExitStack() as stack:
        for setting in settings:
            stack.enter_context(setting())
        yield


def model(case, marks):
    def loss(params, x, n, key):
        values = [x]
        for w, (stage, ipu, layer, skip) in zip(params, case.layers, strict=True):
            is_marked = marks and stage is not None
            with jipu.stage(stage, ipu=ipu) if is_marked else contextlib.nullcontext():
                values.append((layer(w, values[-1], n, key) + values[skip]) / 2)
        is_bool = case.aux_dtype == "bool"
        large = (
            n > 0 if is_bool else n.astype(case.aux_dtype) * (jnp.iinfo(case.aux_dtype).max // 2)
        )
        return jnp.mean(values[-1] ** 2), (values[len(values) // 2], large)

    return loss


def looped_by_hand(case):
    """`jipu.value_and_grad`, as a Python loop."""
    one = jax.jit(jax.value_and_grad(model(case, marks=False), has_aux=True))

    def run(params, x, n, key):
        count = case.micro_batches
        parts = zip(
            jnp.split(x, count), jnp.split(n, count), jax.random.split(key, count), strict=True
        )
        results = [one(params, *part) for part in parts]
        words = ((case.reduce, case.collect), [case.reduce] * len(params))
        return jax.tree.map(lambda word, *values: JOIN[word](values), words, *results)

    return run


def training(case, gradient):
    def step(params, momentum, x, n, key):
        with under(case.inside_step):
            results, grads = gradient(params, x, n, key)
        momentum = jax.tree.map(lambda m, g: m / 2 + g, momentum, grads)
        return (jax.tree.map(lambda w, m: w - m / 4, params, momentum), momentum), results

    def steps(params, momentum, *batch):
        return lax.scan(
            lambda state, _: step(*state, *batch), (params, momentum), length=case.steps
        )

    return steps if case.steps else step


def arguments(case, seed):
    rng = np.random.default_rng(seed)
    rows = 2 * case.micro_batches

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape) / 2, case.dtype)

    params, momentum = ([normal(WIDTH, WIDTH) for _ in case.layers] for _ in range(2))
    integers = jnp.asarray(rng.integers(3, size=rows), "int32")
    return params, momentum, normal(rows, WIDTH), integers, jax.random.key(seed)


def pipelined(case, loss):
    gradient = jipu.value_and_grad(
        loss,
        micro_batches=case.micro_batches,
        has_aux=True,
        reduce=case.reduce,
        collect=case.collect,
    )
    donated = (0, 1) if case.donates else ()
    return jipu.jit(training(case, gradient), jipu.Options(**case.options), donate_argnums=donated)


@pytest.fixture(autouse=True)
def _few_programs_stay_loaded(seed):
    yield
    if seed % 50 == 49:
        jax.clear_caches()


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 20 != 19])
def test_a_drawn_step_equals_plain_jax(seed):
    case = draw(seed)
    with jax.enable_x64(case.x64), under(case.around_call):
        expected = jax.jit(training(case, looped_by_hand(case)))(*arguments(case, seed))
        results = pipelined(case, model(case, marks=True))(*arguments(case, seed))

        assert_close(results, expected, TOLERANCES[case.dtype])


def spanning(w, h):
    return jipu.stage(9)(jnp.dot)(jipu.stage(8)(jnp.dot)(h, w), w)


def through_a_ref(w, h):
    ref = jax.new_ref(lax.stop_gradient(h))
    return ref[...] @ w


def leaking(w, h):
    f = jax.custom_vjp(lambda h: h)
    f.defvjp(lambda h: (h, None), lambda _, g: (g @ w,))
    return f(h @ w)


UNSUPPORTED = (
    (lambda w, h: lax.cond(h.sum() > 0, spanning, jnp.dot, w, w) @ h.T, "cannot be split"),
    (lambda w, h: lax.while_loop(jnp.isnan, lambda s: s + spanning(w, h).sum(), h.sum()), "split"),
    (lambda w, h: jipu.stage(8)(jnp.sin)(jipu.stage(9)(jnp.dot)(h, w)), "flows from"),
    (through_a_ref, "Ref"),
    (leaking, "closes over a traced value"),
)


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 20 == 19])
def test_a_drawn_step_with_an_unsupported_part_is_refused(seed):
    case = draw(seed)
    case.options.pop("auto_partition", None)
    part, words = UNSUPPORTED[seed // 20 % len(UNSUPPORTED)]

    def loss(params, x, *rest):
        value, aux = model(case, marks=True)(params, x, *rest)
        return value + part(params[0], x).sum(), aux

    with jax.enable_x64(case.x64), under(case.around_call), pytest.raises(jipu.Error, match=words):
        pipelined(case, loss)(*arguments(case, seed))
