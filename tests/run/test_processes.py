"""Processes over loopback. Each test starts them once, and they run all of its cases."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jipu
from tests.oracle import assert_close
from tests.run import process_worker as worker

CASES = "stages replicas odds_and_ends offloaded_scan initialise_in_place compiled_programs"
CASES += " stacked tokens dispatch_ahead part_ways own_values nan_search measured in_pieces"
CASES += " initialise_replicas small_results"


def test_two_processes(tmp_path):
    """One test, so that parallel test runners do not each start a pair."""
    run = launch(tmp_path, [*CASES.split(), "differ", "die"])
    check_training_matches_one_process(run, "stages", holders=[[0], [1]])
    check_training_matches_one_process(run, "replicas", holders=[[0, 1], [0, 1]])
    check_loops_keys_and_results_that_change_process(run)
    check_state_is_made_in_place(run.seen("initialise_in_place") + run.seen("initialise_replicas"))
    check_a_process_compiles_only_its_own_tasks(run)
    check_processes_that_differ_are_all_refused_before_anything_runs(run)
    check_a_later_call_waits_for_no_process_and_is_still_compared(run)
    check_values_that_differ_are_refused_at_any_call(run)
    check_the_nan_search_and_measure_see_every_process(run)
    assert run.seen("small_results") == [([[0, -1, -2], [-1, -2, -3]], 0)] * 2
    for values, most_bytes in run.seen("in_pieces"):
        assert (values.tolist(), most_bytes) == (list(range(0, -1000, -1)), 512)
    check_the_survivor_of_a_killed_process_ends_with_an_error(run)


@pytest.mark.parametrize("direct", ["", "1"], ids=["ppermute", "device_put"])
def test_three_processes_with_threads_until_a_stage_fails(tmp_path, direct):
    run = launch(tmp_path, ["with_callbacks", "caught_failure"], count=3, DIRECT_TRANSFERS=direct)

    assert_close(run.seen("with_callbacks"), [worker.with_callbacks(jax.jit)] * 3)
    for left_behind, messages in run.seen("caught_failure"):
        assert left_behind == []
        for message in messages:
            assert message.startswith("Process 1 failed in stage 1 (fragile) (forward)")
            assert "out of luck" in message and "process_worker.py:" in message
    assert run.codes == [0, 0, 0], run.logs


def test_two_processes_share_a_mesh(tmp_path):
    cases = ["initialise_replicas", "stage_in_each", "stages_across", "llama_across", "experts"]
    run = launch(tmp_path, cases, devices=4)
    check_state_is_made_in_place(run.seen("initialise_replicas"))
    expected = worker.sharded("stages_across", jax.jit)["values"]
    for case, holders in ("stage_in_each", [0]), ("stages_across", [0, 1]):
        for seen in run.seen(case):
            assert_close(seen["values"], expected)
            assert (seen["holders"], seen["gathered"]) == (holders, 0)
    for losses in run.seen("llama_across"):
        np.testing.assert_allclose(losses, worker.llama_across(plain=True), rtol=1e-5)
    assert_close(run.seen("experts"), [worker.experts(jax.jit)] * 2)


def launch(folder, cases, devices=1, count=2, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = environment | {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "no_proxy": "127.0.0.1",
    }
    processes = []
    try:
        for index in range(count):
            arguments = map(str, (folder, port, index, count, devices, *cases))
            with open(folder / f"log.{index}", "w") as log:
                processes.append(
                    subprocess.Popen(
                        [sys.executable, worker.__file__, *arguments],
                        # A fingerprint must not depend on the order of a set.
                        env=os.environ | settings | {"PYTHONHASHSEED": str(index + 1)},
                        stdout=log,
                        stderr=log,
                    )
                )
        with contextlib.suppress(subprocess.TimeoutExpired):  # the logs say more
            for process, seconds in zip(reversed(processes), (300, 60, 60), strict=False):
                process.wait(timeout=seconds)
        codes = [process.poll() for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    logs = [(folder / f"log.{index}").read_text() for index in range(count)]

    def seen(case):
        paths = [folder / f"{case}.{index}" for index in range(count)]
        assert all(path.exists() for path in paths), "\n".join(logs)
        return [pickle.loads(path.read_bytes()) for path in paths]

    return SimpleNamespace(seen=seen, logs=logs, codes=codes)


def check_training_matches_one_process(run, layout, holders):
    expected = worker.train(layout, jax.jit)["values"]
    for seen in run.seen(layout):
        assert_close(seen["values"], expected)
        assert seen["holders"] == holders
        assert set(seen["donated"]) == {True}


def check_loops_keys_and_results_that_change_process(run):
    for case in (worker.odds_and_ends, worker.offloaded_scan, worker.stacked, worker.tokens):
        expected = case(jax.jit)
        for seen in run.seen(case.__name__):
            assert_close(seen, expected)


def check_state_is_made_in_place(seen):
    for values, in_place, gathered in seen:
        assert_close(values, worker.start((0, 1))[:2])
        assert (in_place, gathered) == (True, 0)


def check_a_process_compiles_only_its_own_tasks(run):
    assert run.seen("compiled_programs") == [0, 1]


def check_processes_that_differ_are_all_refused_before_anything_runs(run):
    differences = {
        "shape": "the arguments' shapes or dtypes",
        "ipus": "the number of IPUs or replicas",
        "literal": "the function or its options",
        "constant": "the values that the function closes over",
        "compiled": "the function or its options",
        "call": "the call that it makes",
    }
    for messages, was_donated in run.seen("differ"):
        assert messages.keys() == differences.keys()
        for name, difference in differences.items():
            assert f"Process 1 differs from process 0 in {difference}" in messages[name]
            assert "process_worker.py:" in messages[name]
        assert not was_donated


def check_a_later_call_waits_for_no_process_and_is_still_compared(run):
    (_, values), (process_0_had_returned, same_values) = run.seen("dispatch_ahead")
    assert process_0_had_returned and values == same_values
    for message in run.seen("part_ways"):
        assert "Process 1 differs from process 0 in the function" in message


def check_values_that_differ_are_refused_at_any_call(run):
    differs, right = "Process 1 differs from process 0 in the values of ", "no error, but 0.0"
    expected = [f"{differs}x.", right, f"{differs}y.", f"{differs}x.", f"{differs}w[1]."]
    expected += [f"{differs}x, from index (0,) on.", right]
    for messages in run.seen("own_values"):
        assert [message.splitlines()[0] for message in messages] == expected


def check_the_nan_search_and_measure_see_every_process(run):
    for message in (message for messages in run.seen("nan_search") for message in messages):
        assert "(nan) encountered in log, stage 1 (forward), micro-batch 2" in message
    first, second = run.seen("measured")
    forward = [[task for task in row if task.kind.startswith("forward")] for row in first.tasks]
    assert first == second and [len(row) for row in forward] == [4, 4]
    assert all(0 < a.end <= b.start for a, b in zip(*forward, strict=True))


def check_the_survivor_of_a_killed_process_ends_with_an_error(run):
    assert run.codes[1] == -signal.SIGKILL, run.logs[1]
    assert run.codes[0] not in (0, None)
    assert "Error: Process 0 cannot reach another process" in run.logs[0]


def test_device_get_in_one_process():
    fetched = jipu.device_get({"x": jipu.jit(jipu.stage(1)(abs))(np.float32([-1, 2])), "n": 3})
    assert isinstance(fetched["x"], np.ndarray)
    assert (fetched["x"].tolist(), fetched["n"]) == ([1, 2], 3)
