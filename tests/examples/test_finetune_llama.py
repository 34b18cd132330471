"""The Llama's fine-tuning on a tiny checkpoint, whose 6 layers are cut unevenly by 4 stages."""

import shutil
from collections import Counter
from functools import partial

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jipu
from examples import finetune_llama, llama, training
from examples.resuming import Checkpoints
from tests.examples.tiny_llama import WORDS, write_checkpoint


@pytest.fixture
def run(tmp_path):
    write_checkpoint(tmp_path)
    (text := tmp_path / "text.txt").write_text(" ".join(WORDS * 30))

    def run(*arguments):
        arguments = text, "--model", tmp_path, "--context", 8, *arguments
        return finetune_llama.run(finetune_llama.parse_arguments(list(map(str, arguments))))

    return run


def saved_arrays(folder, step):
    with ocp.PyTreeCheckpointer() as checkpointer:
        path = folder / f"step_{step}" / "default"
        as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
        tree = checkpointer.metadata(path).item_metadata.tree
        return checkpointer.restore(path, restore_args=jax.tree.map(lambda _: as_numpy, tree))


def test_the_pipelined_step_equals_nnx_jit_and_spreads_the_layers(tmp_path):
    write_checkpoint(tmp_path)
    updates = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
    windows, _ = next(training.random_batches(np.arange(99) % len(WORDS), 4, context=8))

    def trained(jit):
        model = finetune_llama.load_model(tmp_path, stages=4, context=8)
        optimizer = nnx.Optimizer(model, updates, wrt=nnx.Param)
        return model, jit(llama.train_step)(model, optimizer, windows)

    actual, expected = trained(jipu.nnx.jit), trained(nnx.jit)

    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), actual, expected)
    model, _ = actual
    held, stack = Counter(), jax.tree.leaves(model.layers)
    for leaf in stack:
        held.update({shard.device: shard.data.size for shard in leaf.addressable_shards})
    assert set(held) == set(jax.devices()[:4])
    assert max(held.values()) <= optax.tree.size(stack) / 3


def test_a_run_on_4_stages_resumes_on_2_stages_with_2_replicas(run, tmp_path, monkeypatch, capsys):
    whole, resumed, save = tmp_path / "whole", tmp_path / "resumed", Checkpoints.save

    def save_and_keep_step_2(self, step, state):
        save(self, step, state)
        if step == 2:
            shutil.copytree(whole, resumed)

    monkeypatch.setattr(Checkpoints, "save", save_and_keep_step_2)
    before, after = run("--steps", 5, "--save-every", 2, "--checkpoints", whole)
    assert "4 virtual IPUs, pipelined" in capsys.readouterr().out
    halfway, end = run("--steps", 5, "--stages", 2, "--replicas", 2, "--checkpoints", resumed)
    printed = capsys.readouterr().out

    assert "4 virtual IPUs in 2 replicas" in printed and "Resumed after step 2." in printed
    assert before > halfway > after == pytest.approx(end, rel=1e-5)
    close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, saved_arrays(resumed, 5), saved_arrays(whole, 5))
    with pytest.raises(SystemExit, match="already holds step 5"):
        run("--steps", 5, "--checkpoints", resumed)


def test_the_same_model_trains_on_a_mesh_as_under_nnx_jit(tmp_path):
    write_checkpoint(tmp_path)
    mesh = jax.make_mesh((2, 2, 2), ("stage", "data", "model"), (jax.sharding.AxisType.Auto,) * 3)
    windows, _ = next(training.random_batches(np.arange(99) % len(WORDS), 4, context=8))

    def trained(step):
        model = finetune_llama.load_model(tmp_path, stages=2, context=8)
        optimizer = nnx.Optimizer(model, finetune_llama.make_optimizer(3), wrt=nnx.Param)
        return model, [float(step(model, optimizer, windows)) for _ in range(3)]

    model, losses = trained(finetune_llama.make_step(mesh))
    with jax.set_mesh(mesh):
        specs = llama.tensor_parallel(), None, jax.P("data")
        _, expected = trained(nnx.jit(partial(llama.train_step, rows=2), in_shardings=specs))

    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert losses[0] > losses[-1]
    kernel = model.layers.mlp.up.kernel.get_raw_value()
    assert [shard.data.size for shard in kernel.addressable_shards] == [kernel.size // 4] * 8


def test_the_script_runs_on_a_mesh(run, capsys):
    before, after = run("--steps", 2, "--stages", 2, "--data", 2, "--tensor", 2)
    assert before > after and "train_step: 8 devices" in capsys.readouterr().out


def test_a_checkpoint_of_another_model_is_explained(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, {"weight": jax.numpy.ones(3)})
    other = {"weight": jax.numpy.ones(4)}
    with pytest.raises(SystemExit, match=r"(?s)Cannot resume from step 1.*another model"):
        checkpoints.restore(1, other, {"weight": other["weight"].sharding})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stages", 7], "only 6 layers"),
        (["--context", 13], "has 12 positions"),
        (["--checkpoints", __file__], "Cannot keep checkpoints"),
    ],
)
def test_what_cannot_work_is_explained(run, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(*arguments)


def test_replicas_must_divide_the_batch(run, capsys):
    with pytest.raises(SystemExit):
        run("--replicas", 3)
    assert "--batch is 4. Give a multiple of --replicas, 3." in capsys.readouterr().err
