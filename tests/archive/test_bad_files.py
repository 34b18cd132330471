import dataclasses
import errno
import gzip
import os
import pickle
import random
import signal
import struct
import zlib

import jax.numpy as jnp
import pytest

import jipu
from jipu.__main__ import main
from jipu.archive import container
from tests.subprocesses import run_python


def model(params, x):
    with jipu.stage(0):
        x = x * params["w"]
    with jipu.stage(1):
        return {"y": x + 1}


@pytest.fixture(scope="module")
def step():
    return jipu.jit(model).compile({"w": jnp.ones(3)}, jnp.ones(3))


@pytest.fixture(scope="module")
def good(step, tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "model.jipu"
    step.save(path, frozen=({"w": jnp.arange(3.0)},))
    return path.read_bytes()


@pytest.fixture
def path(tmp_path, good):
    (tmp_path / "model.jipu").write_bytes(good)
    return tmp_path / "model.jipu"


def answer(path):
    return jipu.load(path)(jnp.full(3, 2.0))["y"].tolist()


def with_header(data, offset, layout, value):
    fields = bytearray(data[:60])
    struct.pack_into(layout, fields, offset, value)
    return fields + struct.pack("<I", zlib.crc32(fields)) + data[64:]


def edit(path, change):
    """Changes the first step or the blobs, and makes the checksums right again."""
    manifest, blobs = container.read_container(path)
    change(manifest["steps"][0], blobs)
    container.write_container(path, manifest, blobs)


def test_no_cut_or_flipped_bit_goes_unnoticed(path, good):
    assert answer(path) == [1, 3, 5]
    rng = random.Random(0)
    for position in [*range(80), *rng.sample(range(len(good)), 300), len(good) - 1]:
        flipped = bytearray(good)
        flipped[position] ^= 1 << rng.randrange(8)
        for data, message in [
            (good[:position], "is truncated"),
            (flipped, "damaged|not a jipu file"),
            (good[:position] + good[position + 1 :], "damaged|not a jipu file|truncated"),
        ]:
            path.write_bytes(data)
            with pytest.raises(jipu.Error, match=message):
                jipu.load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: pickle.dumps({"w": 1}), "not a jipu file"),
        (gzip.compress, "not a jipu file"),
        (lambda data: data.replace(b"\r\n", b"\n"), "text mode"),
        (lambda data: data + b"\n", "1 bytes follow its end"),
        (lambda data: with_header(data, 8, "<I", 3), "format 3, newer than format 2"),
        (lambda data: with_header(data, 12, "<Q", 1 << 60), "manifest bytes, over the limit"),
        (lambda data: with_header(data, 20, "<Q", 1 << 41), "blob bytes, over the limit"),
        (lambda data: with_header(data, 20, "<Q", 1 << 39), "truncated"),
    ],
)
def test_the_error_says_what_is_wrong(path, good, spoil, message):
    path.write_bytes(spoil(good))
    for open_it in (jipu.load, jipu.Runtime):
        with pytest.raises(jipu.Error, match=message) as caught:
            open_it(path)
        assert str(path) in str(caught.value) and __file__ in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, _: m.update(replicas=10**9), "IPUs, over the limit"),
        (lambda m, _: m["types"][0].update(shape=[10**7] * 2), "one array, over the limit"),
        (lambda m, _: m["types"][0].update(dtype="float3"), "does not have"),
        (lambda m, _: m.update(platforms=["tpu"]), "platform 'tpu'"),
        (lambda m, _: m.pop("tasks"), "damaged"),
        (lambda m, _: m["names"].pop(), "damaged"),
        (lambda m, _: m["plan"]["instructions"].reverse(), "read before it is written"),
        (lambda m, _: m["plan"]["instructions"][0].update(do="jump"), "unknown instruction"),
        (lambda m, blobs: blobs.append(blobs.pop()[:-4]), "damaged"),
        (lambda m, _: m["programs"][0].update(blob=m["report"]), "cannot compile"),
    ],
)
def test_right_checksums_are_not_enough(path, change, message):
    edit(path, change)
    with pytest.raises(jipu.Error, match=message):
        jipu.load(path)


def test_fields_that_a_later_release_adds_are_skipped(path, step):
    def change(manifest, blobs):
        report = container.decompress(blobs[manifest["report"]])
        report["energy"] = report["ops"][0]["energy"] = manifest["comment"] = 1
        blobs[manifest["report"]] = container.compress(path, report)

    edit(path, change)
    assert jipu.load(path).report == step.report


def test_paths_that_name_no_file(step, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("pipe", "not a regular file"), (".", "folder"), ("a/b", "No such")]:
        for use in (jipu.load, step.save):
            with pytest.raises(jipu.Error, match=message):
                use(tmp_path / name)
    for use in (jipu.load, step.save, jipu.Runtime):
        with pytest.raises(jipu.Error, match="path is 3"):
            use(3)


def test_a_failed_save_leaves_the_earlier_file_whole(step, path, good, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(jipu.Error, match="No space left"):
        step.save(path)
    assert path.read_bytes() == good and list(path.parent.iterdir()) == [path]


def test_a_killed_save_leaves_the_earlier_file_whole(path, good):
    code = """
import os, signal, numpy as np, jipu
os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)
jipu.load("model.jipu").save("model.jipu", frozen=(np.ones(3),))
"""
    assert run_python(path.parent, "-c", code).returncode == -signal.SIGKILL
    assert path.read_bytes() == good


def test_saving_keeps_a_link_and_the_permissions(step, path, good):
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    step.save(link)
    assert link.is_symlink() and path.read_bytes() != good and path.stat().st_mode & 0o777 == 0o600


def test_inspect_prints_the_signature_and_the_report(step, path, capsys):
    edit(path, lambda manifest, _: manifest.update(platforms=["tpu"]))  # nothing has to run here
    assert main(["inspect", str(path)]) == 0
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines()]
    assert ["params['w']", "float32[3]", "0", "frozen"] in rows
    assert ["x", "float32[3]", "0"] in rows and ["result['y']", "float32[3]", "1"] in rows
    assert str(dataclasses.replace(step.report, programs=None)) in printed


def test_inspect_explains_a_bad_file_without_a_traceback(path, good):
    path.write_bytes(good[:100])
    process = run_python(path.parent, "-m", "jipu", "inspect", path.name)
    assert (process.returncode, process.stdout) == (1, "")
    assert "jipu: model.jipu is truncated" in process.stderr and "Traceback" not in process.stderr
