"""The lowered calls: their order, what they hold, and that a loop stays rolled."""

from collections import Counter

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from jipu.lower.calls import Handover, distinct_calls
from jipu.plan.types import Run, Transfer
from tests.internals import lowered_for, plan_of
from tests.oracle import chain, check, normal, training_step

SGD = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1))


def test_a_value_is_sent_as_it_is_made():
    def model(x):
        return jipu.stage(1)(jnp.sin)(jipu.stage(0)(lambda x: jnp.sin(x) @ x.T @ x)(x))

    lowered = lowered_for(jipu.pipeline(model, micro_batches=3, in_axes=0), normal(0, 6, 4))

    words = [
        "send" if isinstance(each, Transfer) else f"{'ab'[each.task.stage.ipu]}{micro_batch}"
        for call, micro_batch in lowered.dispatched()
        if micro_batch is not None and isinstance(each := call.instruction, Run | Transfer)
    ]
    beats = [sorted(beat.split()) for beat in " ".join(words).split("send")]
    assert beats == [["a0"], ["a1", "b0"], ["a2", "b1"], ["b2"]]


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "sequential", "zero_bubble"])
def test_every_buffer_is_made_before_it_is_read_and_let_go_once(schedule):
    loss, params, batch = chain(3)
    args = params, SGD.init(params), *batch
    lowered = lowered_for(training_step(loss, SGD), *args, schedule=schedule, replicas=2)

    plan = lowered.plan
    held = Counter([*range(plan.argument_count), *plan.constants])
    for call, _ in lowered.dispatched():
        assert all(held[slot] > 0 for slot in call.instruction.inputs)
        held.subtract(call.frees)
        held.update(set(call.instruction.outputs) - set(call.unused))
    assert {slot: count for slot, count in held.items() if count} == dict.fromkeys(plan.results, 1)


def test_a_plan_and_its_calls_do_not_grow_with_the_micro_batches():
    def size(micro_batches):
        loss, params, _ = chain(3, width=256)
        batch = [jax.ShapeDtypeStruct((1024 * micro_batches, 256), "float32")] * 2
        args = training_step(loss, SGD, micro_batches), params, SGD.init(params), *batch
        plan, calls = plan_of(*args), distinct_calls(lowered_for(*args).calls)
        return len(plan.buffers), len(plan.constants), len(list(plan.walk())), len(list(calls))

    assert size(4) == size(256)


def test_stacked_results_are_written_in_place_whatever_the_patterns():
    def model(x):
        return jipu.stage(1)(jnp.sin)(jipu.stage(0)(jnp.cos)(x))

    function, x = jipu.pipeline(model, micro_batches=3, in_axes=0), normal(0, 6, 4)
    check(function, x, patterns=())
    lowered = lowered_for(function, x, patterns=())

    calls = [call for call, micro_batch in lowered.dispatched() if micro_batch is not None]
    for call in calls:
        if isinstance(run := call.instruction, Run):
            reused = {run.outputs[output] for output, _ in lowered.interfaces[run.task].reuse}
            assert reused == {s for s in run.outputs if lowered.plan.buffers[s].role == "sum"}
        elif isinstance(call.instruction, Handover):
            assert len(call.donatable) == len(call.instruction.inputs)


def test_a_scan_whose_carries_swap_repeat_and_come_from_outside():
    def function(a, b, fixed):
        def trip(carry, _):
            a, b, _, _, _ = carry
            with jipu.stage(0):
                new = jnp.sin(a) + fixed
            with jipu.stage(1):
                new = new * b
            return (b, new, new, fixed, a), None

        return jax.lax.scan(trip, (a, b, a, a, b), length=3)[0]

    args = normal(0, 4), normal(1, 4), normal(2, 4)
    check(function, *args)

    assert not any(x.is_deleted() for x in args)
