"""The schedule "auto", on random costs."""

import itertools
import random

import pytest

from jipu.schedule.actions import Chain
from jipu.schedule.auto import auto_schedule, depths
from jipu.schedule.presets import PRESETS
from jipu.schedule.simulate import Costs, simulate


@pytest.mark.parametrize("seed", range(40))
def test_it_keeps_to_its_limits_and_no_preset_within_them_is_faster(seed):
    rng = random.Random(seed)
    stages = range(rng.randint(1, 5))
    ipus = tuple(rng.randrange(3) for _ in stages) if seed % 3 == 0 else tuple(stages)
    chain = Chain(ipus, rng.randint(1, 9), training=seed % 5 > 0)
    costs = Costs(
        {(kind, s): rng.uniform(0.2, 3) for kind in "FBW" for s in stages},
        {(kind, s): rng.random() for kind in "FB" for s in stages} | {("B", chain.last): 0},
    )
    limits = {ipu: rng.randint(1, 5) for ipu in ipus} if seed % 2 else {}

    def is_within(schedule):
        return all(d <= limits.get(ipu, d) for d, ipu in zip(depths(schedule), ipus, strict=False))

    schedule = auto_schedule(chain, lambda _: costs, limits)

    presets = filter(is_within, (preset(chain) for preset in PRESETS.values()))
    best = min(simulate(preset, costs).duration for preset in presets)
    assert is_within(schedule) and simulate(schedule, costs).duration <= best * (1 + 1e-9)
    for action, following in itertools.pairwise(schedule.rows[ipus[-1]]):
        if chain.training and action[:2] == ("F", chain.last):  # the two may be one task
            assert following == action._replace(kind="B")


def test_backward_passes_are_split_only_where_that_pays():
    def splits(stages, **by_kind):
        costs = Costs.uniform(stages, **by_kind)
        return auto_schedule(Chain(tuple(range(stages)), 8, True), lambda _: costs).splits_backward

    assert splits(4, F=1, B=1, W=1)
    assert not splits(4, F=1, B=2) and not splits(1, F=1, B=1, W=1)


def test_it_hides_transfers_that_1f1b_waits_for():
    chain = Chain((0, 1, 2, 3), 16, True)
    costs = Costs(Costs.uniform(4, F=1, B=2).durations, Costs.uniform(4, F=1, B=1).durations)
    auto, preset = auto_schedule(chain, lambda _: costs), PRESETS["1f1b"](chain)
    assert simulate(auto, costs).duration < 0.8 * simulate(preset, costs).duration
    assert max(depths(auto)) < 16
