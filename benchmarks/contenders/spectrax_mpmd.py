"""SpectraX's `sxjit`: a program and a device for each stage, under its 1F1B schedule.

Its step ends with the gradients, so each stage's Adam update is a `jax.jit` on that stage's device.
Its schedules need a loss, so inference goes through its forward-only executor.

In version 0.1.4 no other schedule is faster here, and `treduce` compiles again whenever the weights
change, so it cannot train.
"""

import logging
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh
from spectrax.runtime.mpmd import MpmdPipelineExecutor, sxjit, sxstage_iter, sxvalue_and_grad
from spectrax.runtime.schedules import Std1F1B
from spectrax.runtime.types import MpMdMesh

from benchmarks.contenders import Contender, Job, Results
from benchmarks.transformer import OPTIMIZER, Params, Transformer, update


def split(model: Transformer, params: Params) -> list[Params]:
    """Each stage's own weights."""
    stages: list[Params] = [{"layers": [params["layers"][i] for i in own]} for own in model.stages]
    if model.vocabulary:
        stages[0]["embedding"], stages[-1]["head"] = params["embedding"], params["head"]
    return stages


def join(stages: list[Params]) -> Params:
    layers = [layer for stage in stages for layer in stage["layers"]]
    return stages[0] | stages[-1] | {"layers": layers}


def forward(model: Transformer, stages: list[Params], x: Array) -> Array:
    h = model.embed(stages[0], x)
    for index, stage in enumerate(stages):
        h = sxstage_iter(h) if index else h
        for layer in stage["layers"]:
            h = model.layer(layer, h)
    return model.head(stages[-1], h)


def trainer(
    model: Transformer, mesh: MpMdMesh, stages: list[Params], x: Array, y: Array
) -> Contender:
    @sxvalue_and_grad
    @sxjit(mesh=mesh, schedule=Std1F1B(model.micro_batches), batch_argnums=(1, 2))
    def gradient(stages: list[Params], x: Array, y: Array) -> Array:
        return model.criterion(forward(model, stages, x), y)

    apply = jax.jit(update, donate_argnums=(0, 1))
    states: list[optax.OptState] = [
        jax.device_put(OPTIMIZER.init(stage), mesh.sub_sharding(rank))
        for rank, stage in enumerate(stages)
    ]
    loss = np.nan

    def run() -> None:
        nonlocal loss
        loss, (grads,) = gradient(stages, x, y)
        for rank, own in enumerate(grads):
            stages[rank], states[rank] = apply(stages[rank], states[rank], own)
        jax.block_until_ready((stages, states, loss))

    def results() -> Results:
        momentum = join([state[0].mu for state in states])
        return {"loss": loss, "params": join(stages), "momentum": momentum}

    return Contender(run, results)


def predictor(model: Transformer, mesh: MpMdMesh, stages: list[Params], x: Array) -> Contender:
    infer = sxjit(partial(forward, model), mesh=mesh)
    calls = [(stages, part) for part in jnp.split(x, model.micro_batches)]
    executor = MpmdPipelineExecutor()

    def run() -> Array:
        outputs = executor.dispatch_many(infer, calls, prepare_cache_key="step")
        return jnp.concatenate(outputs).block_until_ready()

    return Contender(run, lambda: {"outputs": run()})


def build(job: Job) -> Contender:
    logging.disable(logging.WARNING)  # or it prints statistics within its timed steps
    model = job.model
    jax.config.update("jax_num_cpu_devices", len(model.stages))
    mesh = MpMdMesh(Mesh(np.array(jax.devices()), ("stage",)), "stage")
    places = [mesh.sub_sharding(rank) for rank in range(len(model.stages))]
    stages = jax.device_put(split(model, model.init()), places)
    x, y = jax.device_put(model.batch(), (places[0], places[-1]))
    return trainer(model, mesh, stages, x, y) if job.training else predictor(model, mesh, stages, x)
