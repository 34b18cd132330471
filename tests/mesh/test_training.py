"""Each way of sharding a stage gives the plain numbers, and leaves each device only its part."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jipu
from tests.mesh import models
from tests.mesh.models import FSDP, PLAIN, TENSOR, constrained, mesh_of, mlp

CUBE = mesh_of(stage=2, data=2, model=2)
TYPED = mesh_of(AxisType.Explicit, stage=2, data=2, model=2)
COPIED = mesh_of(replica=2, stage=2, model=2)
LINE = mesh_of(stage=2, data=1, model=1)
UNEVEN, INTERLEAVED = {"ids": (0, 0, 0, 1)}, {"ids": range(4), "ipus": (0, 1, 0, 1)}

# The mesh, the weights' specs, the batch's, the layer, its cuts, and the options.
CASES = {
    "data": (mesh_of(stage=2, data=4), PLAIN, P("data"), mlp, {}, {}),
    "tensor": (CUBE, TENSOR, P("data"), constrained("data"), {}, {"schedule": "zero_bubble"}),
    "fsdp": (CUBE, FSDP, P("data"), constrained("data"), UNEVEN, {"recompute": "stage"}),
    "sequence": (CUBE, PLAIN, P("data", "model"), mlp, INTERLEAVED, {"recompute": "none"}),
    "shard_map": (CUBE, TENSOR, P("data"), models.by_hand(CUBE), {}, {"schedule": "gpipe"}),
    "unchecked": (CUBE, TENSOR, P("data"), models.by_hand(CUBE, check_vma=False), {}, {}),
    "explicit": (TYPED, TENSOR, P("data"), models.explicit, UNEVEN, {"schedule": "auto"}),
    "replicas": (COPIED, TENSOR, P(), constrained(), {}, {"shard_optimizer_state": True}),
    "offloaded": (CUBE, TENSOR, P("data"), mlp, {}, {"offload_optimizer_state": True}),
    "axes of 1": (LINE, TENSOR, P("data"), models.by_hand(LINE), {}, {}),
}


@functools.cache
def expected():
    return models.plain_training(models.loss_with(mlp), models.parameters(), models.tokens())


@pytest.mark.parametrize("case", CASES)
def test_a_sharded_step_gives_the_plain_numbers_and_stays_sharded(case):
    mesh, specs, rows, layer, cuts, options = CASES[case]
    params, x = models.placed(mesh, (specs, rows), (models.parameters(), models.tokens()))
    step = jipu.jit(models.step_with(models.loss_with(layer, **cuts)), jipu.Options(**options))

    with jax.set_mesh(mesh):
        first = step.compile(params, models.OPTIMIZER.init(params), x)
        params, state, losses = models.training(step, params, x)
        assert step.compile(params, state, x) is first
        with jax.transfer_guard_device_to_host("disallow"):
            step(params, state, x)

    jax.tree.map(assert_close, jax.device_get((params, losses)), expected())
    for name in ("up", "down"):
        shards = 2 * np.prod([mesh.shape[axis] for axis in specs[name] if axis], dtype=int)
        for array in params[name], state[1][0].trace[name]:
            assert array.sharding.device_set == set(mesh.devices.flat)
            assert max(shard.data.size for shard in array.addressable_shards) <= array.size / shards
    first_stage = np.take(mesh.devices, 0, mesh.axis_names.index("stage"))
    assert params["table"].sharding.device_set == set(first_stage.flat)


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", ["tensor", "shard_map", "explicit"])
def test_jax_jit_runs_the_same_step_on_the_same_mesh(case):
    mesh, specs, rows, layer, cuts, _ = CASES[case]
    params, x = models.placed(mesh, (specs, rows), (models.parameters(), models.tokens()))
    with jax.set_mesh(mesh):
        step = jax.jit(models.step_with(models.loss_with(layer, **cuts)))
        *_, losses = models.training(step, params, x, steps=1)
    assert_close(losses, expected()[1][:1])


def test_a_mixture_of_experts_exchanges_its_tokens():
    start, x = models.expert_parameters(), models.tokens()
    function = models.step_with(models.loss_with(models.spread_experts(CUBE)))
    params, rows = models.placed(CUBE, (models.BY_EXPERT, P("data")), (start, x))
    with jax.set_mesh(CUBE):
        trained, _, losses = models.training(jipu.jit(function), params, rows)
        assert_close(losses, models.training(jax.jit(function), params, rows)[2])
    plain = models.plain_training(models.loss_with(models.experts), start, x)
    jax.tree.map(assert_close, jax.device_get((trained, losses)), plain)
    assert {shard.data.size for shard in trained["up"].addressable_shards} == {start["up"].size / 4}


@pytest.mark.parametrize("case", ["shard_map", "replicas", "explicit"])
def test_a_saved_step_keeps_its_shardings(case, tmp_path):
    mesh, specs, rows, layer, cuts, options = CASES[case]
    params, x = models.placed(mesh, (specs, rows), (models.parameters(), models.tokens()))
    step = jipu.jit(models.step_with(models.loss_with(layer, **cuts)), jipu.Options(**options))
    with jax.set_mesh(mesh):
        compiled = step.compile(params, models.OPTIMIZER.init(params), x)
        compiled.save(tmp_path / "step.jipu")
        loaded = jipu.load(tmp_path / "step.jipu")
        params, _, losses = models.training(loaded, params, x)

    jax.tree.map(assert_close, jax.device_get((params, losses)), expected())
    assert loaded.input_shardings[0] == compiled.input_shardings[0]
    assert params["up"].sharding == compiled.input_shardings[0]["up"]


def test_an_initialiser_makes_each_shard_in_place():
    step = jipu.jit(
        models.step_with(models.loss_with(mlp)),
        jipu.Options(mesh=CUBE),
        in_shardings=(TENSOR, None, P("data")),
    )

    def initialise(key):
        shapes = models.parameters()
        params = {name: jax.random.normal(key, w.shape) for name, w in shapes.items()}
        return params, models.OPTIMIZER.init(params)

    shapes = jax.eval_shape(initialise, key := jax.random.key(0))
    wanted = step.compile(*shapes, models.tokens()).input_shardings[:2]
    initialiser = jipu.jit(initialise, jipu.Options(mesh=CUBE), out_shardings=wanted)
    made = initialiser(key)

    assert jax.tree.map(lambda x: x.sharding, made) == wanted
    jax.tree.map(assert_close, jax.device_get(made), initialise(key))
    whole = sum(x.nbytes for x in jax.tree.leaves(made))
    assert max(memory.total for memory in initialiser.report(key).memory) < whole


def test_a_scan_of_steps_with_explicit_axes_stacks_its_results():
    step = models.step_with(models.loss_with(models.explicit))

    def several(params, batches):
        def one(carry, x):
            *carry, value = step(*carry, x)
            return tuple(carry), (value, x + 1)

        return jax.lax.scan(one, (params, models.OPTIMIZER.init(params)), batches)[1]

    batches = np.stack([models.tokens()] * 2)
    args = models.placed(TYPED, (TENSOR, P(None, "data")), (models.parameters(), batches))
    with jax.set_mesh(TYPED):
        losses, following = jipu.jit(several)(*args)
    jax.tree.map(assert_close, (list(np.asarray(losses)), following), (expected()[1], batches + 1))
