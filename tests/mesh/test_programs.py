"""What XLA compiles for a sharded step, and what the report says of it."""

import math
import re

import jax
import pytest
from jax.sharding import PartitionSpec as P

import jipu
from benchmarks.memory_model import xla_peaks
from jipu.lower.calls import distinct_calls
from jipu.plan.types import Run
from jipu.run.compile import unit_of
from tests.mesh import models
from tests.mesh.models import FSDP, PLAIN, TENSOR, constrained, mesh_of

WIDTH, HIDDEN = 256, 1024


def step_and_shapes(mesh, specs, rows=32, length=24):
    params = jax.eval_shape(lambda: models.parameters(WIDTH, HIDDEN))
    x = jax.ShapeDtypeStruct((rows, length), "int32")
    step = jipu.jit(
        models.step_with(models.loss_with(constrained("data"))),
        jipu.Options(mesh=mesh),
        in_shardings=(specs, None, P("data")),
        donate_argnums=(0, 1),
    )
    return step, (params, jax.eval_shape(models.OPTIMIZER.init, params), x)


def collectives(executable, kind, in_loop):
    """The shapes of the results of such collectives, in the micro-batches' tasks or the others."""
    executor, shapes = executable._executor, set()
    for run in (call.instruction for call in distinct_calls(executor.lowered.calls)):
        if isinstance(run, Run) and (run.task.kind != "outer") == in_loop:
            text = executor.compiled[unit_of(run, executor.lowered)].as_text()
            for results in re.findall(rf" = (.*) {kind}(?:-start)?\(", text):
                sizes = re.findall(r"\[([\d,]*)\]", results)
                shapes |= {tuple(int(n) for n in each.split(",") if n) for each in sizes}
    return shapes


def test_data_parallel_gradients_are_reduced_once_a_step():
    step, shapes = step_and_shapes(mesh_of(stage=2, data=4), PLAIN)
    compiled = step.compile(*shapes)
    for kind in "all-reduce", "reduce-scatter", "all-gather":
        assert collectives(compiled, kind, in_loop=True) <= {()}  # the loss
    outside = collectives(compiled, "all-reduce", in_loop=False)
    assert max(map(math.prod, outside)) >= WIDTH * HIDDEN


def test_tensor_parallel_tasks_reduce_activations_and_gather_nothing():
    step, shapes = step_and_shapes(mesh_of(stage=2, data=1, model=4), TENSOR)
    compiled = step.compile(*shapes)
    assert not collectives(compiled, "all-gather", in_loop=True)
    assert not collectives(compiled, "all-gather", in_loop=False)
    sizes = set(map(math.prod, collectives(compiled, "all-reduce", in_loop=True)))
    assert sizes - {1} == {8 * 24 * WIDTH}


@pytest.mark.parametrize(
    ("sizes", "specs"),
    [({"data": 1, "model": 4}, TENSOR), ({"data": 4}, FSDP)],
    ids=["tensor", "fsdp"],
)
def test_an_abstract_report_is_within_15_percent_of_xla(sizes, specs):
    mesh = mesh_of(stage=2, **sizes)
    step, shapes = step_and_shapes(mesh.abstract_mesh, specs, length=64)
    report = step.report(*shapes)
    peaks = xla_peaks(step_and_shapes(mesh, specs)[0].compile(*shapes))
    assert report.ipus == 8
    assert [memory.total for memory in report.memory] == pytest.approx(peaks, rel=0.15)
