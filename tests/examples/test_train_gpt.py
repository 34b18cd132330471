import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest

import jipu
from examples import gpt, train_gpt, training
from tests.test_layers import ROOT

TINY = gpt.Config(context=8, width=16, heads=2, layers=2, cuts=(1,), dropout=0.0)
TEXT = b"the quick brown fox jumps over the lazy dog. " * 20


def test_the_demo_learns_a_repeated_sentence(capsys):
    loss = train_gpt.run(TEXT, steps=150, config=TINY, sample_length=10)
    _, counts = np.unique(list(TEXT), return_counts=True)
    frequencies = counts / len(TEXT)
    assert loss < 0.7 * -(frequencies * np.log(frequencies)).sum()
    printed = capsys.readouterr().out
    assert f"Held-out loss: {loss:.3f}" in printed
    assert "tokens per second" in printed


def test_the_pipelined_step_equals_jax_jit_and_keeps_layers_on_their_devices():
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
    params = gpt.init(TINY, jax.random.key(0))
    state = params, optimizer.init(params)
    batch = next(training.random_batches(np.frombuffer(TEXT, np.uint8), 4, TINY.context))
    step = partial(gpt.train_step, replace(TINY, dropout=0.1), optimizer, 2)

    actual, expected = jipu.jit(step)(state, batch), jax.jit(step)(state, batch)

    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), actual, expected)
    (params, _), _ = actual
    for layer, device in zip(params["layers"], jax.devices()[:2], strict=True):
        assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(layer))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*text.txt"),
        (b"", "text.txt is empty"),
        (b"x" * 649, "649.*650"),
        (b"x\0" * 649, "NUL characters.*UTF-8"),
        ("Grüße".encode("cp1252"), "Cannot decode .*text.txt.*0xfc in position 2.*--encoding"),
        ("Grüße".encode("utf-16"), "Cannot decode .*text.txt.*--encoding utf-16"),
    ],
    ids=["missing", "empty", "short", "binary", "cp1252", "utf-16"],
)
def test_an_unusable_file_is_explained(tmp_path, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        train_gpt.main([str(path)])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("saved", "named"),
    [("utf-8", []), ("utf-8-sig", []), ("utf-16", ["utf-16"]), ("cp1252", ["cp1252"])],
)
def test_a_text_is_the_same_however_it_is_saved(tmp_path, saved, named, newline):
    (path := tmp_path / "text.txt").write_text("Grüße\n", saved, newline=newline)
    assert training.read_text(path, *named) == "Grüße\n"


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_demo_gives_advice_in_its_own_terms(tmp_path):
    (path := tmp_path / "text.txt").write_text("Grüße", "cp1252")
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    python.chmod(0o755)
    # --old-file keeps make from building the environment.
    command = [
        "make",
        "-s",
        "demo",
        f"TEXT={path}",
        f"BIN={tmp_path}",
        "VENV=v",
        "--old-file=v/.has-examples",
    ]
    error = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert "ENCODING=cp1252" in error and "--encoding" not in error


def test_an_unknown_encoding_is_explained(tmp_path):
    (path := tmp_path / "text.txt").write_bytes(TEXT)
    with pytest.raises(SystemExit, match="no text encoding 'ansii'"):
        train_gpt.main([str(path), "--encoding", "ansii"])


@pytest.mark.parametrize("length", [90, 1000, 100_000])
def test_training_never_sees_the_last_tenth_and_evaluation_nothing_else(length):
    seen, held_out = training.split(np.arange(length), context=8)
    batch, _ = next(training.random_batches(seen, 1000, context=8))
    windows = training.held_out_windows(held_out, 4, context=8, limit=5)
    assert batch.max() < 0.9 * length <= windows.min()
    assert 1 <= len(windows) <= 5
    assert (np.diff(batch) == 1).all() and (np.diff(windows) == 1).all()
