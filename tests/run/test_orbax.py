import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jipu
from tests.oracle import assert_close, device_ids
from tests.run import process_worker as worker
from tests.run.test_processes import launch


def test_a_run_that_is_killed_while_it_saves_resumes_on_other_processes(tmp_path):
    first = launch(tmp_path, ["save_and_restore", "train_until_killed"])
    assert first.codes[1] == -signal.SIGKILL, first.logs[1]
    assert sorted(os.listdir(tmp_path / "run")) == ["1", "2", "3.orbax-checkpoint-tmp"]
    second = launch(tmp_path, ["resume"], count=3)

    after_2, after_4 = (worker.unbroken_run(steps) for steps in (2, 4))
    for start, state in second.seen("resume"):
        assert start == 2
        assert_close(state, after_4)
    for same_places, gathered, state in first.seen("save_and_restore"):
        assert (same_places, gathered) == (True, 0)
        assert_close(state, worker.unbroken_run(1)[:2])
    with ocp.StandardCheckpointer() as plain:
        assert_close(plain.restore(tmp_path / "run/2/default", worker.start((0, 1))), after_2)


def test_one_process_restores_to_other_devices(tmp_path):
    tree = {"w": jipu.jit(jipu.stage(1)(jnp.sin))(np.ones(4)), "key": jax.random.key(1), "step": 3}
    elsewhere = jax.device_put(0, jax.devices()[2]).sharding
    like = tree | {"w": jax.ShapeDtypeStruct((4,), "float32", sharding=elsewhere), "step": 0}

    jipu.orbax.save(tmp_path / "a", tree)
    restored = jipu.orbax.restore(tmp_path / "a", like)

    assert (device_ids(restored["w"]), restored.pop("step")) == ([2], tree.pop("step"))
    assert_close(restored, tree)


def test_bad_input_is_refused_and_the_checkpoint_stays(tmp_path):
    path, tree, gone = tmp_path / "a", {"w": jnp.ones(2)}, jnp.ones(2)
    jipu.orbax.save(path, tree)
    gone.delete()

    for call, message in [
        (lambda: jipu.orbax.save(path, {"w": jnp.zeros(2)}), "exists already"),
        (lambda: jipu.orbax.save(tmp_path / "b", [gone]), r"tree\[0\] has been donated"),
        (lambda: jipu.orbax.save(tmp_path / "b", tree["w"]), "Give a container"),
        (lambda: jipu.orbax.restore(tmp_path / "b", tree), "no checkpoint"),
        (lambda: jipu.orbax.restore(path, {"w": jnp.ones(3)}), "shapes that were saved"),
        (lambda: jipu.orbax.restore(path, {"v": jnp.ones(2)}), "shapes that were saved"),
    ]:
        with pytest.raises(jipu.Error, match=message):
            call()
    assert_close(jipu.orbax.restore(path, tree), tree)
