"""`jax.jit` on one device, with a scan over the micro-batches. XLA may use every core."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.contenders import Contender, Job, predictor, trainer
from benchmarks.transformer import Params, Scanned, Transformer, update


def forward(model: Transformer, params: Params, x: Array) -> Array:
    if isinstance(model, Scanned):
        return model.scan(params, x)
    h = model.embed(params, x)
    for layer in params["layers"]:
        h = model.layer(layer, h)
    return model.head(params, h)


def cut(model: Transformer, x: Array) -> Array:
    return x.reshape(model.micro_batches, -1, *x.shape[1:])


def train_step(
    model: Transformer, params: Params, opt_state: optax.OptState, x: Array, y: Array
) -> tuple[Params, optax.OptState, Array]:
    @jax.value_and_grad
    def gradient(params: Params, x: Array, y: Array) -> Array:
        return model.criterion(forward(model, params, x), y) / model.micro_batches

    (loss, grads), _ = jax.lax.scan(
        lambda sums, part: (jax.tree.map(jnp.add, sums, gradient(params, *part)), None),
        (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)),
        (cut(model, x), cut(model, y)),
    )
    return *update(params, opt_state, grads), loss


def infer(model: Transformer, params: Params, x: Array) -> Array:
    return jax.lax.collapse(jax.lax.map(partial(forward, model, params), cut(model, x)), 0, 2)


def build(job: Job) -> Contender:
    params, (x, y) = jax.device_put((job.model.init(), job.model.batch()))
    if job.training:
        step = jax.jit(partial(train_step, job.model), donate_argnums=(0, 1))
        return trainer(step, params, (x, y))
    return predictor(partial(jax.jit(partial(infer, job.model)), params, x))
