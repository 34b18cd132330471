"""jipu with default options."""

from functools import cache

import jax

import jipu
from benchmarks.contenders import Contender, Job, predictor, trainer
from benchmarks.transformer import Params


def build(job: Job) -> Contender:
    jipu.configure(devices=job.devices)
    model = job.model
    x, y = jax.device_put(model.batch())
    if job.training:
        step = jipu.jit(model.train_step, donate_argnums=(0, 1))
        return trainer(step, jax.device_put(model.init()), (x, y))

    infer, params = jipu.jit(model.infer), model.init()

    @cache  # This compiles, so it has to count towards the first call.
    def placed_params() -> Params:
        return jax.device_put(params, infer.compile(params, x).input_shardings[0])

    return predictor(lambda: infer(placed_params(), x))
