"""Files with several shapes or platforms, and reading only their weights."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from jipu.__main__ import main
from jipu.archive import container
from tests.archive import format_1
from tests.archive.test_bad_files import edit
from tests.archive.test_format_1 import FILE as FORMAT_1
from tests.oracle import assert_close, device_ids

RANDOM = np.random.default_rng(0)
PARAMS = {"w": RANDOM.normal(size=(3, 20011)).astype("f4"), "v": np.full((20011, 2), 1e-3, "f4")}
CLOSED_OVER = RANDOM.normal(size=20011).astype("f4")
WEIGHT_BYTES = 6 * CLOSED_OVER.nbytes


def model(params, x):
    with jipu.stage(0):
        x = jnp.tanh(x @ params["w"])
    with jipu.stage(1):
        return (x + CLOSED_OVER) @ params["v"]


def rows(count):
    return np.linspace(-1, 1, 3 * count, dtype="f4").reshape(count, 3)


@pytest.fixture(scope="module")
def sizes():
    return [jipu.jit(model).compile(PARAMS, rows(count)) for count in (1, 2, 4)]


@pytest.fixture(scope="module")
def saved(sizes, tmp_path_factory):
    path = tmp_path_factory.mktemp("several") / "model.jipu"
    jipu.save(path, sizes, frozen=(PARAMS,))
    return path


def test_a_call_picks_by_shapes_also_after_saving_again(saved, tmp_path):
    jipu.load(saved).save(tmp_path / "again.jipu")
    loaded = jipu.load(tmp_path / "again.jipu")
    for count in (4, 1, 2, 1):
        assert_close(loaded(rows(count)), jax.jit(model)(PARAMS, rows(count)))
    with pytest.raises(jipu.Error, match=r"(?s)none of the 3 .* \(1, 3\).* \(4, 3\)") as caught:
        loaded(rows(3))
    assert __file__ in str(caught.value)
    with pytest.raises(jipu.Error, match=r"args\[0\] is a str"):
        loaded("text")


@pytest.mark.parametrize("open_it", [jipu.load, jipu.Runtime])
def test_weights_are_stored_once_and_on_the_devices_once(saved, open_it):
    def weights():
        gc.collect()
        return {id(x): x for x in jax.live_arrays() if 20011 in x.shape}

    assert WEIGHT_BYTES < saved.stat().st_size < 1.1 * WEIGHT_BYTES
    before = weights()
    program = open_it(saved)
    jax.block_until_ready([program(rows(count)) for count in (1, 2, 4)])
    added = {x.unsafe_buffer_pointer(): x for key, x in weights().items() if key not in before}
    assert sum(x.nbytes for x in added.values()) == WEIGHT_BYTES
    assert sorted(map(device_ids, added.values())) == [[0], [1], [1]]


def test_different_functions_share_a_runtimes_state(tmp_path):
    def add(total, x):
        return total + x.sum(), total

    def scale(total, *, by):
        return total * by, {"was": total}

    zero = np.float32(0)
    steps = [jipu.jit(add, donate_argnums=0).compile(zero, rows(n)) for n in (1, 2)]
    jipu.save(tmp_path / "f", [*steps, jipu.jit(scale).compile(zero, by=zero)])
    with jipu.Runtime(tmp_path / "f", zero, carry=True) as runtime:
        answers = [runtime(np.ones((n, 3), "f4")) for n in (1, 2)]
        assert (answers, runtime(by=2.0), runtime.state) == ([0, 3], {"was": 9}, 18)

    jipu.save(tmp_path / "f", steps)
    batches = jipu.Infeed([np.ones((n, 3), "f4") for n in (2, 2, 1)])
    assert jipu.repeat(3, jipu.load(tmp_path / "f"), zero, batches) == 15


def test_inspect_lists_each_step_and_the_weights_once(saved, capsys):
    assert main(["inspect", str(saved)]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^model \((\d) of 3\): format 2", printed, re.M) == ["1", "2", "3"]
    assert re.findall(r"^x +float32\[(\d),3\]", printed, re.M) == ["1", "2", "4"]
    assert printed.count("frozen") == 2


def test_what_cannot_share_a_file_is_refused(sizes, saved, tmp_path):
    other = jipu.jit(lambda params, x: x).compile({"w": PARAMS["w"]}, rows(1))
    loaded = jipu.load(saved)
    for executables, keywords, message in [
        (sizes[0], {}, "executables is an? Executable"),
        ([], {}, "is empty"),
        ([jipu.jit(model)], {}, r"executables\[0\] is"),
        ([sizes[0], sizes[1], sizes[0]], {}, "Executables 0 .* and 2 .* the same shapes"),
        ([sizes[0], other], {"frozen": (PARAMS,)}, "params is a dict with the keys"),
        (sizes, {"frozen": (PARAMS, rows(1))}, r"compiled for float32 of shape \(2, 3\)"),
        ([other, loaded], {}, "loaded with frozen arguments"),
        (sizes, {"platforms": "cpu"}, "Give a tuple of names"),
        (sizes, {"platforms": ()}, "Give a tuple of names"),
        (sizes, {"platforms": ("cpu", "gpu")}, "Unknown platform 'gpu'"),
        ([loaded], {"platforms": ("cpu", "cuda")}, "loaded from a file"),
    ]:
        with pytest.raises(jipu.Error, match=message):
            jipu.save(tmp_path / "f", executables, **keywords)
    assert not list(tmp_path.iterdir())


def test_a_file_holds_code_for_each_platform_in_a_stablehlo_that_jax_0_10_reads(tmp_path):
    def factor(a):
        with jipu.stage(0):
            lower = jnp.linalg.cholesky(a)
        with jipu.stage(1):
            return lower * jax.lax.platform_dependent(cpu=lambda: 1.0, default=lambda: 2.0)

    path, a = tmp_path / "f", np.eye(3, dtype="f4") + 1
    step = jipu.jit(factor).compile(a)
    step.save(path, platforms=("cuda", "cpu"))
    assert_close(jipu.load(path)(a), jax.jit(factor)(a))
    manifest, blobs = container.read_container(path)
    code = b"".join(blobs[program["blob"]] for program in manifest["steps"][0]["programs"])
    assert b"lapack_spotrf" in code and b"cusolver_potrf" in code
    versions = re.findall(rb"StableHLO_v1\.(\d+)", code)
    assert versions and max(map(int, versions)) <= 15

    step.save(path, platforms=["cuda"])
    with pytest.raises(jipu.Error, match=r"(?s)platform 'cuda'.*platforms=\('cuda', 'cpu'\)"):
        jipu.load(path)


def test_load_frozen_needs_nothing_of_the_programs(saved, tmp_path):
    (path := tmp_path / "f").write_bytes(saved.read_bytes())
    edit(path, lambda step, _: step.update(platforms=["tpu"], plan=None))
    data = bytearray(path.read_bytes())
    data[data.index(b"StableHLO_v")] ^= 1
    path.write_bytes(data)
    (params,) = jipu.load_frozen(path)
    assert {type(leaf) for leaf in params.values()} == {np.ndarray}
    assert_close(params, PARAMS, tolerance=0)

    data[-1] ^= 1
    path.write_bytes(data)
    with pytest.raises(jipu.Error, match="fails its checksum"):
        jipu.load_frozen(path)


def test_load_frozen_reads_format_1_keys_and_64_bit_values(tmp_path):
    assert_close(jipu.load_frozen(FORMAT_1), format_1.arguments()[:1], tolerance=0)

    args = jax.random.split(jax.random.key(1), 3), np.float64(1 + 1e-12)
    with jax.enable_x64(True):
        step = jipu.jit(lambda keys, x: x).compile(*args)
    step.save(tmp_path / "f", frozen=args)
    keys, x = jipu.load_frozen(tmp_path / "f")
    assert keys.tolist() == jax.random.key_data(args[0]).tolist() and x == args[1]

    step.save(tmp_path / "f")
    assert jipu.load_frozen(tmp_path / "f") == ()
