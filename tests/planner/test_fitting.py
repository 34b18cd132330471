"""What the planner does about memory: recomputation, the "auto" schedule, and giving up."""

import dataclasses
import pickle

import jax
import pytest

import jipu
from jipu.options import may_recompute_more
from jipu.schedule.presets import PRESETS
from tests.oracle import check
from tests.planner.chains import (
    arrays,
    chip,
    forward,
    fullest,
    matmul_stages,
    report,
    shapes,
    step_of,
)


def test_the_default_recomputation_is_told_from_the_same_word():
    default = pickle.loads(pickle.dumps(dataclasses.replace(jipu.Options(), replicas=2)))
    assert default.recompute == "elementwise" and may_recompute_more(default, 0)
    assert not may_recompute_more(jipu.Options(recompute="elementwise"), 0)
    by_stage = jipu.Options(recompute={0: "elementwise"})
    assert [may_recompute_more(by_stage, stage) for stage in (0, 1)] == [False, True]


def test_only_the_stage_that_does_not_fit_recomputes_more():
    step, args = step_of(cuts=(2, 3, 4)), arrays([2, 256, 2, 2, 2, 2], rows=8 * 64)
    options = {"schedule": "gpipe", "target": chip(36_000), "auto_partition": 4}

    _, planned = check(step, *args, **options)

    assert planned.fits and planned.chosen.recomputed == (0,)
    assert planned.chosen.options == "recompute={0: 'stage'}"
    again = {
        op.stage for op in planned.ops if (op.primitive, op.phase) == ("dot_general", "recompute")
    }
    assert again == {0}
    assert not report(step, *args, recompute="elementwise", **options).fits


def test_a_heavy_embedding_takes_room_though_it_takes_no_time():
    def model(table, weights, tokens):
        return forward((), weights, table[tokens])

    step = jipu.pipeline(model, micro_batches=8, in_axes=(None, None, 0))
    weights, table = shapes([512] * 5, rows=4096)
    args = table, weights, jax.ShapeDtypeStruct((64,), "int32")
    roomy, tight = (report(step, *args, auto_partition=2, **_on(n)) for n in (1 << 20, 620_000))

    assert matmul_stages(roomy) == [0, 0, 1, 1]
    assert tight.fits and matmul_stages(tight) == [1, 1, 1, 1]


def test_when_nothing_fits_the_error_has_the_closest_plan_and_the_fewest_ipus():
    args = shapes([256] * 7, rows=8)
    needs = {n: fullest(report(step_of(), *args, auto_partition=n, **_on(1 << 17))) for n in (2, 3)}
    options = _on((needs[2] + needs[3]) / 2)

    with pytest.raises(jipu.OutOfMemoryError) as error:
        jipu.jit(step_of(), jipu.Options(auto_partition=2, **options)).compile(*args)

    closest = error.value.report
    assert not closest.fits and str(closest.chosen.cuts[0]) in str(error.value)
    by_hand = [fullest(report(step_of((cut,)), *args, **options)) for cut in range(1, 6)]
    assert fullest(closest) <= min(by_hand)
    assert "use auto_partition=3." in str(error.value)
    assert report(step_of(), *args, auto_partition=3, **options).fits


def test_the_error_says_when_no_number_of_ipus_would_do():
    step = jipu.jit(step_of(), jipu.Options(auto_partition=1, target=chip(4096)))
    with pytest.raises(jipu.OutOfMemoryError, match="no number of IPUs"):
        step.compile(*shapes([256] * 3, rows=8))


def _on(bytes_per_tile):
    return {"target": chip(bytes_per_tile), "auto_round_ipus": True}


def test_auto_is_never_slower_than_a_preset_that_fits():
    step, args = step_of(cuts=(2, 3, 4)), shapes([8, 256, 64, 64, 256, 8], rows=8 * 512)
    autos = []
    for roomiest in ("sequential", "1f1b", "gpipe"):
        target = chip(1.05 * fullest(report(step, *args, schedule=roomiest, target=chip(1 << 18))))
        presets = [report(step, *args, schedule=name, target=target) for name in PRESETS]
        autos.append(auto := report(step, *args, schedule="auto", target=target))

        best = min(each.schedule.modelled_seconds for each in presets if each.fits)
        assert auto.fits and auto.schedule.modelled_seconds <= best * (1 + 1e-9)
    assert autos[0].chosen.depths[0] < autos[-1].chosen.depths[0]


def test_cuts_and_schedule_together_fit_where_1f1b_does_not():
    args = arrays([4, 64, 64, 64, 4], rows=8 * 256)
    options = {"auto_partition": 4, "recompute": "none"}
    need = fullest(report(step_of(), *args, schedule="sequential", **options, **_on(1 << 16)))
    options |= _on(1.1 * need)

    _, planned = check(step_of(), *args, schedule="auto", **options)

    assert planned.fits and not report(step_of(), *args, **options).fits
