"""The planner against exhaustive search over cuts made by hand."""

import itertools
import random

import numpy as np
import pytest

from jipu.planner.propose import balance
from jipu.targets import MK2
from tests.planner.chains import chip, fullest, matmul_stages, report, shapes, step_of


def random_case(seed):
    rng = random.Random(seed)
    layers, ipus = rng.choice([(6, 2), (5, 3), (6, 3), (5, 4)])
    micro_batches = rng.choice([2, 4, 8])
    widths = [rng.choice([64, 256, 512, 1024]) for _ in range(layers + 1)]
    cuts = list(itertools.combinations(range(1, layers), ipus - 1))
    return rng, ipus, micro_batches, shapes(widths, micro_batches * rng.choice([16, 256])), cuts


@pytest.mark.parametrize("seed", range(6))
def test_no_cuts_by_hand_are_faster(seed):
    _, ipus, micro_batches, args, cuts = random_case(seed)
    training, schedule = seed % 3 > 0, ("1f1b", "1f1b", "zero_bubble", "gpipe")[seed % 4]
    options = {"schedule": schedule, "target": (MK2, None)[seed // 4], "auto_round_ipus": True}

    by_hand = [report(step_of(c, micro_batches, training), *args, **options) for c in cuts]
    planned = report(step_of((), micro_batches, training), *args, auto_partition=ipus, **options)

    best = min(each.seconds for each in by_hand)
    assert planned.seconds == pytest.approx(best, rel=1e-9, abs=0)
    assert planned.chosen.modelled_seconds == planned.seconds
    assert len(planned.stages) == ipus


@pytest.mark.parametrize("seed", [6, 7, 208])
def test_no_cuts_by_hand_that_fit_are_faster(seed):
    rng, ipus, micro_batches, args, cuts = random_case(seed)
    options = {"recompute": "elementwise", "auto_round_ipus": True}

    def by_hand(target):
        return [report(step_of(c, micro_batches), *args, target=target, **options) for c in cuts]

    needs = sorted(map(fullest, by_hand(chip(1 << 20))))
    target = chip(1.02 * needs[rng.randrange(len(needs) // 2)])
    planned = report(
        step_of((), micro_batches), *args, target=target, auto_partition=ipus, **options
    )

    best = min((not each.fits, each.seconds) for each in by_hand(target))
    assert planned.fits == (not best[0])
    assert not planned.fits or planned.seconds == pytest.approx(best[1], abs=0)


@pytest.mark.parametrize("seed", range(30))
def test_dynamic_programming_finds_the_least_costly_worst_stage(seed):
    rng = np.random.default_rng(seed)
    stages, count = rng.integers(1, 5), 8
    table = rng.random((stages, count + 1, count + 1))
    inner = [sorted(rng.choice(range(1, count), 3, replace=False)) for _ in range(stages - 1)]
    starts = [[0], *inner, [count]]

    def worst(cuts):
        return max(table[s, cuts[s], cuts[s + 1]] for s in range(stages))

    rising = [cuts for cuts in itertools.product(*starts) if list(cuts) == sorted(set(cuts))]
    found = balance(starts, lambda s, start, stop: table[s, start, stop])
    assert (found in rising and worst(found) == min(map(worst, rising))) if rising else not found


def test_a_cut_avoids_a_wide_activation_when_transfers_cost_more_than_balance():
    args = shapes([8, 8, 4096, 8], rows=8 * 256)  # the two halves meet at the 4096
    assert matmul_stages(report(step_of(), *args, auto_partition=2, target=MK2)) == [0, 1, 1]
