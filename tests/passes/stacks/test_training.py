import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from jipu.plan.types import Exchange, Run
from tests.oracle import assert_close, check, python_loop, training_step
from tests.passes.stacks.models import layer, model, scan, scanned, shares

CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1))
QUARTERS = dict.fromkeys(range(4), 0.25)


def sliced_by_hand(stack, h):
    for number in range(4):
        with jipu.stage(number):
            h = scan(jax.tree.map(lambda w, at=2 * number: w[at : at + 2], stack), h)
    return h


def split_by_hand(stack, h):
    parts = {name: jnp.split(w.astype(h.dtype) * 1, 4) for name, w in stack.items()}
    for number in range(4):
        h = jipu.stage(number)(scan)({name: w[number] for name, w in parts.items()}, h)
    return h


def iterated(stack, h):
    for number, weights in enumerate(zip(*stack.values(), strict=True)):
        h = jipu.stage(number // 2)(layer)(h, dict(zip(stack, weights, strict=True)))
    return h


def first_layer_apart(stack, h):
    h = jipu.stage(0)(layer)(h, jax.tree.map(lambda w: w[0], stack))
    return scanned([0, 1, 1, 2, 2, 3, 3])(jax.tree.map(lambda w: w[1:], stack), h)


CUTS = {
    "even": scanned(range(4)),
    "uneven": scanned([0, 1, 1, 1, 2, 2, 2, 3]),
    "interleaved": scanned(range(8), [0, 1, 2, 3] * 2),
    "reversed": scanned(range(4), reverse=True),
    "sliced by hand": sliced_by_hand,
    "split by hand": split_by_hand,
    "iterated": iterated,
    "first layer apart": first_layer_apart,
}


@pytest.mark.parametrize("cut", CUTS)
def test_each_device_holds_its_share_of_a_stack_and_of_its_state(cut):
    loss, params, x = model(CUTS[cut])
    function = training_step(loss, CLIPPED)
    step, oracle = jipu.jit(function, donate_argnums=(0, 1)), jax.jit(function)
    wanted = params, CLIPPED.init(params)
    got = jax.tree.map(jnp.copy, wanted)

    for _ in range(2):
        got, wanted = step(*got, x)[:2], oracle(*wanted, x)[:2]

    assert_close(got, wanted, 1e-4)
    adam = got[1][1][0]
    for leaf in jax.tree.leaves([tree["layers"] for tree in (got[0], adam.mu, adam.nu)]):
        assert shares(leaf) == QUARTERS
    notes = step.report(*got, x).notes
    is_uneven = cut in ("uneven", "interleaved")
    assert ["exchanged" in note for note in notes] == [True] * is_uneven


def test_gradients_equal_a_loop_with_no_jipu():
    loss, params, x = model(CUTS["uneven"])

    results = jipu.jit(jipu.value_and_grad(loss, micro_batches=4))(params, x)

    assert_close(results, python_loop(model(scan)[0], 4, params, x))


def test_an_evenly_cut_stack_is_never_copied():
    loss, params, x = model(CUTS["even"], width=64)
    args = params, CLIPPED.init(params), x
    step = jipu.jit(training_step(loss, CLIPPED), donate_argnums=(0, 1)).compile(*args)
    params, state, _ = step(*args)

    def addresses(params):
        return [s.data.unsafe_buffer_pointer() for s in params["layers"]["up"].addressable_shards]

    before = addresses(params)
    assert addresses(step(params, state, x)[0]) == before
    lowered = step._executor.lowered
    plan = lowered.plan
    assert {each.how for each in plan.walk() if isinstance(each, Exchange)} == {"stack", "unstack"}
    assert all(sent.aval.ndim < 3 for sent, _ in plan.transfers())
    for run in (
        each for each in plan.walk() if isinstance(each, Run) and not each.task.stage.group
    ):
        reused = {output for output, _ in lowered.interfaces[run.task].reuse}
        new = (plan.buffers[slot] for i, slot in enumerate(run.outputs) if i not in reused)
        assert {buffer.role for buffer in new if buffer.aval.shape == (2, 64, 128)} <= {"sum"}


def muon():
    def dimensions(params):
        numbers = optax.contrib.MuonDimensionNumbers
        return jax.tree.map(lambda w: numbers(1, 2) if w.ndim == 3 else None, params)

    return optax.contrib.muon(0.1, muon_weight_dimension_numbers=dimensions)


OPTIMIZERS = {
    "lamb": lambda: optax.lamb(0.1),
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=4),
    "muon": muon,
    "noise, if finite": lambda: optax.apply_if_finite(optax.noisy_sgd(0.1, key=0), 2),
}


@pytest.mark.parametrize("cut", ["even", "uneven"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_sees_the_whole_stack(name, cut):
    optimizer, (loss, params, x) = OPTIMIZERS[name](), model(CUTS[cut])

    (params, _, _), _ = check(
        training_step(loss, optimizer), params, optimizer.init(params), x, tolerance=1e-3
    )

    assert shares(params["layers"]["up"]) == QUARTERS


@pytest.mark.parametrize(
    ("cut", "options"),
    [
        ("even", {"schedule": "zero_bubble", "recompute": "stage"}),
        ("even", {"replicas": 2, "shard_optimizer_state": True}),
        ("uneven", {"replicas": 2, "shard_optimizer_state": True, "offload_optimizer_state": True}),
        (
            "interleaved",
            {"schedule": "gpipe", "recompute": "none", "offload_optimizer_state": True},
        ),
        ("uneven", {"replicas": 4, "schedule": "sequential", "outlining": False, "patterns": ()}),
    ],
)
def test_options(cut, options):
    loss, params, x = model(CUTS[cut])

    check(training_step(loss, CLIPPED), params, CLIPPED.init(params), x, tolerance=1e-4, **options)


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("cut", ["even", "uneven"])
def test_fewer_devices_than_ipus(monkeypatch, cut, devices):
    loss, params, x = model(CUTS[cut])
    few = jax.devices()[:devices]
    monkeypatch.setattr(jax, "devices", lambda: few)

    check(training_step(loss, CLIPPED), params, CLIPPED.init(params), x, tolerance=1e-4)


@pytest.mark.parametrize("cut", ["even", "uneven"])
def test_a_scan_of_steps_saved_and_measured(cut, tmp_path):
    loss, params, x = model(CUTS[cut])
    step = training_step(loss, CLIPPED)

    def steps(*state):
        return jax.lax.scan(lambda state, _: (step(*state, x)[:2], None), state, length=2)[0]

    args = params, CLIPPED.init(params)
    jipu.jit(steps).compile(*args).save(tmp_path / "steps.jipu")
    loaded = jipu.load(tmp_path / "steps.jipu")
    results = loaded(*args)

    assert_close(results, jax.jit(steps)(*args), 1e-4)
    assert shares(results[0]["layers"]["up"]) == QUARTERS
    assert all(loaded.measure(*args).measured.tasks)


@pytest.mark.parametrize("cut", ["even", "uneven"])
def test_jax_grad_with_no_loop(cut):
    loss, params, x = model(CUTS[cut])

    gradients, _ = check(jax.grad(loss), params, x)

    assert shares(gradients["layers"]["up"]) == QUARTERS


def test_a_penalty_on_the_whole_stack_adds_to_its_gradient():
    plain, params, x = model(CUTS["even"])

    def loss(params, x):
        return plain(params, x) + jnp.sum(params["layers"]["up"] ** 2)

    check(jipu.value_and_grad(loss, micro_batches=2), params, x)
