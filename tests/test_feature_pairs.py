"""Every pair of features works together, in a seeded set of steps that covers all the pairs."""

import itertools
import random

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from tests.oracle import assert_close, normal

FEATURES = {
    "stacking": ["list", "stack"],
    "cuts": ["even", "uneven", "interleaved"],
    "schedule": ["1f1b", "gpipe", "zero_bubble", "auto"],
    "replicas": ["one", "two", "two with sharded state"],
    "axis": [None, "model", "data"],
    "state": [None, "counter", "statistics"],
    "recompute": ["none", "elementwise", "stage"],
    "offload": [None, "offload_optimizer_state", "offload_weights", "offload_stashes"],
    "working_copies": [False, True],
    "tied": [False, True],
    "tokens": [False, True],
    "saved": [False, True],
}
STAGES = {
    "even": ([0, 0, 1, 1], [0, 0, 1, 1]),
    "uneven": ([0, 1, 1, 1], [0, 1, 1, 1]),
    "interleaved": ([0, 1, 2, 3], [0, 1, 0, 1]),
}
# Each pair that is refused, with words from the reason.
REFUSED = {
    (("replicas", "two"), ("state", "statistics")): "run side by side",
    (("replicas", "two with sharded state"), ("state", "statistics")): "run side by side",
    (("offload", "offload_weights"), ("working_copies", True)): "working_copies",
}


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


def covering_cases():
    """Picks, of many random cases, the one with the most new pairs, until none is left."""
    rng, cases = random.Random(0), []
    drawn = ({name: rng.choice(own) for name, own in FEATURES.items()} for _ in range(1500))
    allowed = [(case, pairs) for case in drawn if (pairs := pairs_in(case)).isdisjoint(REFUSED)]
    missing = set().union(*(pairs for _, pairs in allowed))
    while missing:
        case, pairs = max(allowed, key=lambda each: len(each[1] & missing))
        cases.append(case)
        missing -= pairs
    return cases


def model(case, params, h):
    ids, ipus = STAGES[case["cuts"]]
    h = jipu.stage(0)(jnp.dot)(h, params["in"])
    if case["stacking"] == "stack":
        with jipu.stages(ids, ipus=ipus):
            h, _ = jax.lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), h, params["layers"])
    for stage, ipu, w in (
        zip(ids, ipus, params["layers"], strict=True) if case["stacking"] == "list" else ()
    ):
        with jipu.stage(stage, ipu=ipu):
            h = h + jnp.tanh(h @ w)
    with jipu.stage(ids[-1], ipu=ipus[-1]):
        return jnp.tanh(h @ params["in" if case["tied"] else "out"].T)


def step_of(case, optimizer):
    def loss(params, state, x):
        if case["tokens"]:
            y = jax.lax.fori_loop(0, 2, lambda _, x: model(case, params, x), x)
        else:
            y = model(case, params, x)
        value = jnp.mean((y - state) ** 2)
        new = state + 0.1 if case["state"] == "counter" else (state + y.mean()) / 2
        return (new, value) if case["state"] else value

    def step(params, moments, state, x):
        how = {"carry": 1} if case["state"] else {"in_axes": (None, None, 0)}
        results = jipu.value_and_grad(loss, micro_batches=4, **how)(params, state, x)
        state, (value, gradients) = results if case["state"] else (state, results)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, state, value

    return step


def run(case, path):
    layers = normal(0, 4, 4, 4)
    params = {"layers": list(layers) if case["stacking"] == "list" else layers}
    params |= {"in": normal(1, 6, 4), "out": normal(2, 6, 4)}
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9))
    args = params, optimizer.init(params), jnp.float32(0.5), normal(3, 16, 6)
    replicas = 1 if case["replicas"] == "one" else 2
    options = {name: case[name] for name in ("schedule", "recompute", "working_copies")}
    options |= {"replicas": replicas, "shard_optimizer_state": "sharded" in case["replicas"]}
    options |= {case["offload"]: True} if case["offload"] else {}
    shardings = None
    if axis := case["axis"]:
        auto = (jax.sharding.AxisType.Auto,) * 3
        options["mesh"] = jax.make_mesh((2, replicas, 2), ("stage", "replica", axis), auto)
        by_columns = jax.tree.map(lambda w: jax.P(*[None] * (w.ndim - 1), axis), params)
        shardings = (
            (by_columns, None, None, None) if axis == "model" else (*[None] * 3, jax.P(axis))
        )
    function = step_of(case, optimizer)
    step = jipu.jit(function, jipu.Options(**options), in_shardings=shardings).compile(*args)
    if case["saved"]:
        step.save(path)
        step = jipu.load(path)

    results = step(*args)

    assert_close(jax.device_get(results), jax.jit(function)(*args), 1e-4)
    holders = set().union(*(each.devices() for each in jax.tree.leaves(results[0]["layers"])))
    assert len(holders) == 2 * replicas * (2 if axis else 1)


@pytest.mark.parametrize(
    "case", covering_cases(), ids=lambda case: "-".join(str(x)[:12] for x in case.values())
)
def test_features_combine(case, tmp_path):
    run(case, tmp_path / "step.jipu")


@pytest.mark.parametrize("pair", REFUSED, ids=str)
def test_a_pair_that_cannot_work_is_refused(pair, tmp_path):
    plain = {name: own[0] for name, own in FEATURES.items()}
    with pytest.raises(jipu.Error, match=REFUSED[pair]):
        run(plain | dict(pair), tmp_path / "step.jipu")
