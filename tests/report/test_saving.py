import dataclasses
import errno
import json
import os
from pathlib import Path

import pytest

import jipu
from jipu.errors import encodable
from jipu.report.choices import ChoiceRecord, CutRecord
from tests.report.samples import HOSTILE, hostile, training

SAVERS = {
    "report.html": lambda report: report.save,
    "report.json": lambda report: report.save,
    "trace.json": lambda report: report.save_trace,
    "comparison.html": lambda report: report.compare(report).save,
}
each_file = pytest.mark.parametrize("name", SAVERS)


@each_file
def test_a_save_that_fails_leaves_the_earlier_file(tmp_path, monkeypatch, name):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / name).write_text("earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(jipu.Error, match=f"Cannot write .*{name}: No space left"):
        SAVERS[name](training())(path)
    assert path.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_save_keeps_a_link_and_the_files_mode(tmp_path):
    (target := tmp_path / "target.json").write_text("earlier")
    target.chmod(0o600)
    (link := tmp_path / "link.json").symlink_to(target)
    training().save(link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert json.loads(target.read_text())["name"] == "step"


@each_file
@pytest.mark.parametrize("kind", [str, Path])
def test_a_nul_in_a_path_is_refused(tmp_path, name, kind):
    with pytest.raises(jipu.Error, match=r"cannot hold '\\x00'"):
        SAVERS[name](training())(kind(tmp_path / f"a\0{name}"))
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="Windows allows it")
def test_a_lone_surrogate_in_a_path_is_refused(tmp_path):
    with pytest.raises(jipu.Error, match=r"cannot hold '\\ud800'"):
        training().save(tmp_path / "\ud800.html")


def test_a_folder_is_not_replaced(tmp_path):
    (folder := tmp_path / "report.html").mkdir()
    with pytest.raises(jipu.Error, match="it is a folder"):
        training().save(folder)


def test_any_name_can_be_printed_and_saved(tmp_path):
    cut = CutRecord(1, 1, HOSTILE, HOSTILE, 1, "add", splits_layer=False)
    chosen = ChoiceRecord((cut,), {HOSTILE: 1})
    report = dataclasses.replace(hostile(), notes=(HOSTILE,), chosen=chosen)
    for view in report, report.compare(report, (HOSTILE, "other")), chosen:
        assert str(view).replace("\n", "").isprintable()
        assert r"\x00\x1b\u202e\ud800" in str(view)
    for name, saver in SAVERS.items():
        saver(report)(tmp_path / name)
    assert json.loads((tmp_path / "report.json").read_bytes())["name"] == encodable(HOSTILE)
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    assert HOSTILE in events[0]["args"]["name"]
