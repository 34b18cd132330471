"""A file knows the static fields that it was compiled for, and names no folder."""

import dataclasses
import functools
import os
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from jipu.archive import container, file, programs, trees
from jipu.frontend.settings import Settings
from tests.oracle import assert_close, chain
from tests.subprocesses import output_of

ONE = np.float32(1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    w: jax.Array
    setting: object = dataclasses.field(metadata={"static": True})


class Plain:
    def __init__(self, scale):
        self.scale = scale


def scaling(factor):
    def scale(x):
        return factor * x

    return scale


def test_a_static_field_that_differs_is_refused_and_one_that_is_saved_picks_its_program(tmp_path):
    step, path = jipu.jit(lambda m: m[0].w * m[0].setting), tmp_path / "f.jipu"
    step.compile([Model(ONE, 2.0)]).save(path)
    loaded = jipu.load(path)

    assert loaded([Model(ONE, 2.0)]) == loaded([{"w": ONE}]) == 2
    with pytest.raises(jipu.Error, match=r"m\[0\] is a Model whose static fields differ.*5\.0"):
        loaded([Model(ONE, 5.0)])
    with pytest.raises(jipu.Error, match="static fields differ"):
        jipu.Runtime(path, [Model(ONE, 5.0)])
    with pytest.raises(jipu.Error, match="static fields differ"):
        step.compile([Model(ONE, 2.0)]).save(path, frozen=([Model(ONE, 5.0)],))
    jipu.save(path, [step.compile([Model(ONE, scale)]) for scale in (2.0, 5.0)])
    assert jipu.load(path)([Model(ONE, 5.0)]) == 5


def digest(tree):
    return trees.from_treedef(jax.tree.structure(tree)).static


def test_the_digest_tells_values_apart_and_not_their_copies():
    def settings():
        functions = jax.nn.relu, jax.nn.gelu, jnp.tanh, jnp.add, jnp.multiply, np.sin, np.cos
        lambdas = (lambda x: x + 1), (lambda x: x - 1), (lambda x: x + 2)
        return [
            *(None, True, 1, 1.0, "w", "v", (1, (2, 3)), ((1, 2), 3), frozenset("ab")),
            *(jnp.float32, jnp.bfloat16, Plain(1), Plain(2), Model(1, 2), Model(1, 3)),
            *(*functions, *lambdas, scaling(1), scaling(2)),
            *(functools.partial(jax.nn.gelu, approximate=each) for each in (False, True)),
        ]

    first, second = ([digest(Model(ONE, each)) for each in settings()] for _ in range(2))

    assert first == second and len(set(first)) == len(first)


def test_the_digest_is_the_same_in_another_process_and_under_a_mark(tmp_path):
    make = "eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, frozenset('abc'), mode='batch')"
    norm, state = eval(make, {"eqx": eqx})
    there = output_of(
        tmp_path,
        "import equinox as eqx, jax; from jipu.archive.trees import from_treedef\n"
        f"print(*(from_treedef(jax.tree.structure(x)).static for x in {make}))",
    )

    assert there.split() == [digest(norm), digest(state)]
    assert digest(jipu.stage(1)(norm)) == digest(norm)


def paths_in(path):
    manifest, blobs = container.read_container(path)
    reports = [str(container.decompress(blobs[step["report"]])) for step in manifest["steps"]]
    text = path.read_bytes().decode("latin-1") + "".join(reports)
    return re.findall(r"[\w/.-]*\w\.py\b", text)


def test_a_file_names_source_files_but_no_folders(tmp_path):
    loss, params, batch = chain(2)
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=2)).compile(params, *batch)
    note = f"See ({os.path.abspath('my models/net.py')}:3) for a/b."
    (saved,) = step._as_saved()
    saved = dataclasses.replace(saved, report=dataclasses.replace(saved.report, notes=(note,)))
    file.write(path := tmp_path / "f.jipu", [saved])

    assert "oracle.py" in paths_in(path) and not any("/" in each for each in paths_in(path))
    assert jipu.load(path).report.notes == ("See (net.py:3) for a/b.",)


def test_an_older_file_loses_its_folders_when_it_is_saved_again(tmp_path, monkeypatch):
    loss, params, batch = chain(2)
    function, old, new = jipu.grad(loss, micro_batches=2), tmp_path / "old", tmp_path / "new"
    with monkeypatch.context() as patch:
        patch.setattr(programs, "_NO_FOLDERS", Settings({}))
        jipu.jit(function).compile(params, *batch).save(old)
    jipu.load(old).save(new)

    assert [any("/" in each for each in paths_in(path)) for path in (old, new)] == [True, False]
    assert_close(jipu.load(new)(params, *batch), jax.jit(function)(params, *batch))
