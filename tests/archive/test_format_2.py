from pathlib import Path

import jax
import pytest

import jipu
from jipu.archive import container
from tests.archive import format_2
from tests.oracle import assert_close, device_ids

FILE = Path(format_2.__file__).with_suffix(".jipu")


def test_the_second_format_still_loads():
    frozen, rest, loaded = format_2.frozen(), format_2.train_arguments(), jipu.load(FILE)
    state, _, metrics = results = loaded(*rest, rate=0.25)
    assert_close(results, jax.jit(format_2.train)(frozen, *rest, rate=0.25))
    assert [device_ids(weight) for weight in state.params.values()] == [[0, 1], [2, 3]]
    assert metrics["losses"].sharding.spec == jax.P("half")
    assert loaded.report.schedule.name == "zero_bubble"
    for x in format_2.waves(2, 4), format_2.waves(6, 4):
        assert_close(loaded(x), jax.jit(format_2.whiten)(frozen, x))
    _, cache = results = loaded(*(rest := format_2.generate_arguments()))
    assert_close(results, jax.jit(format_2.generate)(frozen, *rest))
    assert device_ids(cache) == [0, 1]
    assert_close(jipu.load_frozen(FILE), (frozen | {"key": jax.random.key_data(frozen["key"])},))


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("loop", {"trips": 10**18}),
        ("loop", {"trips": -1}),
        ("loop", {"trips": 5}),
        ("loop", {"actions": []}),
        ("loop", {"carries": []}),
        ("loop", {"carries": [[0, 0, 0, 0]]}),
        ("loop", {"pipeline": 0}),
        ("loop", {"while": True}),
        ("loop", {"in_flight": 1}),
        ("pipeline", {"rows": []}),
        ("pipeline", {"rows": [[0, [1, 1]], [1, [0, 0]]]}),
        ("pipeline", {"kinds": "FB"}),
        ("pipeline", {"stages": []}),
        ("pipeline", {"durations": [["F", 0, float("nan")]]}),
        ("placement", {"ipus": []}),
        ("placement", {"ipus": [1]}),
        ("placement", {"ipus": [7]}),
        ("placement", {"spec": [["nowhere"]]}),
        ("placement", {"spec": [[]] * 9}),
        ("placement", {"varies": ["replica"]}),
        ("placement", {"memory": "tape"}),
    ],
)
def test_a_damaged_plan_with_right_checksums_is_refused(tmp_path, part, change):
    manifest, blobs = container.read_container(FILE)
    step, path = manifest["steps"][-1], tmp_path / "damaged.jipu"
    manifest["steps"] = [step]
    loop = next(each for each in step["plan"]["instructions"] if each["do"] == "iterate")
    pipeline = container.decompress(blobs[blob := loop["pipeline"]])
    parts = {"loop": loop, "pipeline": pipeline, "placement": step["slots"][0]["placement"]}
    parts[part] |= change
    blobs[blob] = container.compress(path, pipeline)
    container.write_container(path, manifest, blobs)
    with pytest.raises(jipu.Error, match=r"is damaged|over the limit"):
        jipu.load(path)
