import dataclasses
import itertools
import random

import pytest

import jipu
from jipu.schedule.actions import Chain
from jipu.schedule.presets import PRESETS, gpipe, one_f_one_b, sequential, zero_bubble
from jipu.schedule.simulate import Costs, simulate
from jipu.schedule.v_shapes import V_PRESETS, v_shape

TWO_STAGES = Chain((0, 1), micro_batches=3, training=True)


@pytest.mark.parametrize(
    ("preset", "first", "second"),
    [
        (one_f_one_b, "0F0 0F1 0B0 0F2 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"),
        (gpipe, "0F0 0F1 0F2 0B0 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"),
        (sequential, "0F0 0B0 0F1 0B1 0F2 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"),
        (zero_bubble, "0F0 0F1 0B0 0W0 0F2 0B1 0W1 0B2 0W2", "1F0 1B0 1F1 1B1 1W0 1F2 1B2 1W1 1W2"),
    ],
)
def test_the_order_on_two_ipus(preset, first, second):
    assert str(preset(TWO_STAGES)) == f"IPU 0: {first}\nIPU 1: {second}"


def with_first_row(change):
    schedule = one_f_one_b(TWO_STAGES)
    return dataclasses.replace(schedule, rows={**schedule.rows, 0: change(schedule.rows[0])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: tuple(sorted(row)), "deadlocks: IPU 0 waits at 0B0, IPU 1 waits at 1F0"),
        (lambda row: (row[1], row[0], *row[2:]), "has too early 0F1 on IPU 0"),
        (lambda row: row[:-1], "lacks 0B2 on IPU 0"),
        (lambda row: row + row[:1], "has an extra 0F0 on IPU 0"),
    ],
)
def test_a_faulty_schedule_is_rejected(change, message):
    with pytest.raises(jipu.Error, match=message):
        simulate(with_first_row(change), Costs({}))


@pytest.mark.parametrize("name", PRESETS)
def test_any_placement_and_count_is_scheduled_in_a_dispatchable_order(name):
    rng = random.Random(0)
    for _ in range(150):
        ring = rng.randint(1, 4)
        scattered = tuple(rng.randrange(4) for _ in range(rng.randint(1, 7)))
        ipus = rng.choice([scattered, tuple(range(ring)) * rng.randint(1, 3)])
        schedule = PRESETS[name](Chain(ipus, rng.randint(1, 11), rng.random() < 0.8))
        lanes = itertools.product("FBW", range(len(ipus)))
        order = simulate(schedule, Costs({lane: rng.randint(0, 2) for lane in lanes})).spans
        positions = {action: position for position, action in enumerate(order)}
        for action, position in positions.items():
            assert positions.get(schedule.prerequisite(action), -1) < position


def idle(preset, ipus, f, b, w):
    """With the costs `f`, `b` and `w` on each IPU, shared among its stages."""
    share = len(set(ipus)) / len(ipus)
    costs = Costs.uniform(len(ipus), F=f * share, B=b * share, W=w * share)
    return simulate(preset(Chain(ipus, 4 * len(set(ipus)), True)), costs).idle


@pytest.mark.parametrize("p", [2, 3, 4, 8])
@pytest.mark.parametrize(("f", "b", "w"), [(1, 1, 1), (2, 3, 1), (3, 2, 2)])
def test_idle_time(p, f, b, w):
    ipus = tuple(range(p))

    assert idle(gpipe, ipus, f, b, w) == pytest.approx((p - 1) * (f + b + w))
    for v in (1, 2, 3):
        assert idle(one_f_one_b, ipus * v, f, b, w) == pytest.approx((p - 1) * (f + b + w) / v)
    assert idle(zero_bubble, ipus, f, b, w) <= (p - 1) * (f + b - w) + 1e-9


@pytest.mark.parametrize("p", [2, 4, 8])
def test_zero_bubble_holds_no_more_than_the_peak_of_1f1b(p):
    chain = Chain(tuple(range(p)), 4 * p, True)
    held = max(zero_bubble(chain).depth(stage, until="W") for stage in range(p))

    assert held == one_f_one_b(chain).depth(0) == p


def test_a_v_shape_is_interleaved():
    schedule = one_f_one_b(Chain((0, 1, 2, 3, 3, 2, 1, 0), 32, True))

    assert simulate(schedule, Costs.uniform(8, F=1, B=2)).bubble < 0.06
    assert all(schedule.depth(stage) <= 8 - stage for stage in range(8))


@pytest.mark.parametrize("name", V_PRESETS)
def test_a_v_schedule_is_right_for_any_count_and_keeps_to_its_memory(name):
    for p, count, training in itertools.product(range(1, 7), range(1, 15), (True, False)):
        schedule = V_PRESETS[name](Chain(v_shape(p), count, training))

        assert simulate(schedule, Costs.uniform(2 * p, F=1, B=1, W=1)).duration >= 2 * count
        assert not training or most_held(schedule) <= 2 * p + (name == "dualpipe_v")


def most_held(schedule):
    """The most stages' activations that any IPU holds."""
    change = {"F": 1, schedule.kinds[-1]: -1}
    rows = ([change.get(action.kind, 0) for action in row] for row in schedule.rows.values())
    return max(max(itertools.accumulate(row)) for row in rows)


@pytest.mark.parametrize("name", V_PRESETS)
def test_a_v_schedule_hardly_idles(name):
    schedule = V_PRESETS[name](Chain(v_shape(8), 32, True))

    assert simulate(schedule, Costs.uniform(16, F=1, B=1, W=1)).bubble < 0.05


def test_zero_bubble_v_holds_what_1f1b_does_with_stages_twice_as_large():
    halves = V_PRESETS["zero_bubble_v"](Chain(v_shape(8), 32, True))

    assert most_held(halves) == 2 * most_held(one_f_one_b(Chain(tuple(range(8)), 32, True)))
