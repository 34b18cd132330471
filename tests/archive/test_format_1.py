import hashlib
from pathlib import Path

import jax

import jipu
from tests.archive import format_1
from tests.oracle import assert_close, device_ids

FILE = Path(format_1.__file__).with_suffix(".jipu")


def test_the_first_format_still_loads(monkeypatch):
    monkeypatch.delattr(jax.export, "deserialize")  # JAX may refuse a wrapper of this age
    assert hashlib.sha256(FILE.read_bytes()).hexdigest().startswith("4cdc54892bd19f0c")
    gain, *rest = format_1.arguments()
    step = jipu.load(FILE)
    state, _, metrics = results = step(*rest, rate=0.25)
    assert_close(results, jax.jit(format_1.train)(gain, *rest, rate=0.25))
    assert [device_ids(weight) for weight in state.params.values()] == [[0, 1], [2, 3]]
    assert metrics["losses"].sharding.spec == jax.P("half")
    assert [stage.name for stage in step.report.stages] == ["first", "second"]
    assert "sequential" in str(step.report)


def test_it_can_be_saved_again_in_the_current_format(tmp_path):
    _, *rest = format_1.arguments()
    old = jipu.load(FILE)
    old.save(tmp_path / "again.jipu")
    new = jipu.load(tmp_path / "again.jipu")

    assert new.report == old.report
    assert_close(new(*rest, rate=0.25), old(*rest, rate=0.25), tolerance=0)
