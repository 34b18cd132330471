"""What a report says of loops over tokens."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jipu

WEIGHTS = jax.ShapeDtypeStruct((32, 4096, 4096), jnp.float32)
X = jax.ShapeDtypeStruct((4, 4096), jnp.float32)


def one_token(weights, x):
    with jipu.stages(range(4)):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0]


def scanned(count, step=one_token):
    return lambda weights, x: lax.fori_loop(0, count, lambda _, x: step(weights, x), x)


def until_small(weights, x):
    return lax.while_loop(lambda x: x.sum() > 0, lambda x: one_token(weights, x), x)


def report(function, micro_batches=4, **options):
    function = jipu.pipeline(function, micro_batches=micro_batches) if micro_batches else function
    return jipu.jit(function, jipu.Options(target=jipu.targets.A100, **options)).report(WEIGHTS, X)


@pytest.mark.parametrize("function", [scanned(64), until_small])
def test_four_micro_batches_keep_four_stages_busy(function):
    full = report(function)
    assert full.pipelined and full.schedule.bubble < 0.05
    assert [len(row) for row in full.schedule.actions] == [4 * 64] * 4
    assert str(full.schedule).splitlines()[3].startswith("GPU 3  ·  ·  ·  F0 F1 F2 F3 F0")
    assert {(3, 0), (0, 1)} <= {(flow.source, flow.target) for flow in full.flows}
    assert all(stage.modelled_forward_seconds > 0 for stage in full.stages)
    assert full.memory[1].by_category["weights"] == 8 * 4096 * 4096 * 4
    assert "round_robin" in full._repr_html_()


def test_idle_shares_are_those_of_the_formulas():
    drains = report(scanned(64, jipu.pipeline(one_token, micro_batches=4)), 0)
    assert drains.schedule.bubble == pytest.approx(3 / 7, abs=0.05)
    assert report(scanned(64), 2).schedule.bubble == pytest.approx(1 / 2, abs=0.05)
    alone = report(scanned(64), schedule="sequential")
    assert alone.schedule.bubble == pytest.approx(3 / 4, abs=0.05) and not alone.pipelined


def test_a_long_loop_is_timed_from_its_first_trips():
    short, long = report(scanned(64)), report(scanned(64_000))
    ratio = long.schedule.modelled_seconds / short.schedule.modelled_seconds
    assert 950 < ratio < 1000 and long.schedule.bubble < short.schedule.bubble
    assert long.flops == 1000 * short.flops


def test_a_loop_with_no_micro_batches_gets_a_note():
    assert any("only one stage works at a time" in note for note in report(scanned(3), 0).notes)
    assert not report(scanned(3)).notes
