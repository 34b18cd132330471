import jax
import optax
import pytest

import jipu
from jipu.plan.types import Run, Transfer
from jipu.run.devices import Layout
from jipu.run.lockstep import in_lockstep
from tests.oracle import chain, training_step


def plan_of(function, *args, **options):
    return jipu.jit(function, jipu.Options(**options))._look_up(args, {})[0].decision.plan


def reordered(plan):
    return in_lockstep(plan, Layout(plan.ipus, plan.replicas, tuple(jax.devices()))).instructions


def test_a_value_is_sent_between_the_beats():
    loss, params, batch = chain(2)
    plan = plan_of(jipu.pipeline(loss, micro_batches=4), params, *batch)
    words = [
        "send" if isinstance(i, Transfer) else f"{'ab'[i.task.stage.ipu]}{i.micro_batch}"
        for i in reordered(plan)
        if isinstance(i, Transfer) or (isinstance(i, Run) and i.micro_batch is not None)
    ]
    beats = [sorted(beat.split()) for beat in " ".join(words).split("send")]
    assert beats == [["a0"], ["a1", "b0"], ["a2", "b1"], ["a3", "b2"], ["b3"]]


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "sequential", "zero_bubble"])
def test_data_and_each_ipu_keep_their_order(schedule):
    loss, params, batch = chain(3)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1))
    step = training_step(loss, optimizer)
    plan = plan_of(step, params, optimizer.init(params), *batch, schedule=schedule, replicas=2)
    instructions = reordered(plan)

    assert sorted(map(id, instructions)) == sorted(map(id, plan.instructions))
    written = {*range(plan.argument_count), *plan.constants}
    for instruction in instructions:
        assert written.issuperset(instruction.inputs)
        written.update(instruction.outputs)
    for ipu in range(3):
        after, before = (
            [i for i in order if isinstance(i, Run) and i.task.stage.ipu == ipu]
            for order in (instructions, plan.instructions)
        )
        assert after == before
