"""GPipe as one SPMD program: `shard_map` over a device per stage, and `ppermute` between them.

Every device runs the same code, so the layers are stacked by stage. A short stage is padded and
skips its padding with `lax.cond`. The embedding and the head stay outside the pipeline, split over
the same devices by micro-batch.
"""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.contenders import Contender, Job, predictor, trainer
from benchmarks.transformer import OPTIMIZER, Params, Transformer, update

SPLIT, WHOLE = PartitionSpec("stage"), PartitionSpec()


def stack(model: Transformer, params: Params) -> Params:
    """Entry `i` of the new "layers" holds every stage's `i`-th layer, joined along axis 0."""
    layers = params["layers"]
    padding = jax.tree.map(np.zeros_like, layers[0])
    slots = [
        [layers[stage[i]] if i < len(stage) else padding for stage in model.stages]
        for i in range(max(map(len, model.stages)))
    ]
    joined = [jax.tree.map(lambda *parts: np.concatenate(parts), *slot) for slot in slots]
    return {**params, "layers": joined}


def unstack(model: Transformer, params: Params) -> Params:
    slots, count = jax.device_get(params["layers"]), len(model.stages)
    layers = [
        {name: np.split(value, count)[index] for name, value in slot.items()}
        for index, stage in enumerate(model.stages)
        for slot in slots[: len(stage)]
    ]
    return {**params, "layers": layers}


def gpipe(model: Transformer, layers: list[Params], inputs: Array) -> Array:
    """One device's part. On the last stage, returns the outputs of all micro-batches."""
    lengths = [len(stage) for stage in model.stages]
    stage, last = jax.lax.axis_index("stage"), len(lengths) - 1

    def run_stage(h: Array) -> Array:
        for i, layer in enumerate(layers):
            if i < min(lengths):
                h = model.layer(layer, h)
            else:
                present = i < jnp.array(lengths)[stage]
                h = jax.lax.cond(present, model.layer, lambda _, h: h, layer, h)
        return h

    # Keeping everything, only matmuls, or only inputs: each was the fastest for one kind of model.
    if min(lengths) < max(lengths):
        run_stage = jax.checkpoint(run_stage, prevent_cse=False)
    elif model.width > 64:
        matmuls = jax.checkpoint_policies.dots_saveable
        run_stage = jax.checkpoint(run_stage, prevent_cse=False, policy=matmuls)

    def tick(received: Array, fresh: Array) -> tuple[Array, Array]:
        h = run_stage(jnp.where(stage == 0, fresh, received))
        return jax.lax.ppermute(h, "stage", list(pairwise(range(last + 1)))), h

    drain = jnp.zeros((last, *inputs.shape[1:]))
    _, outputs = jax.lax.scan(tick, drain[0], jnp.concatenate([inputs, drain]))
    return outputs[None, last:]


def infer(model: Transformer, mesh: Mesh, params: Params, x: Array) -> Array:
    h = model.embed(params, x)
    pipeline = jax.shard_map(
        partial(gpipe, model), mesh=mesh, in_specs=(SPLIT, WHOLE), out_specs=SPLIT, check_vma=False
    )
    outputs = pipeline(params["layers"], h.reshape(model.micro_batches, -1, *h.shape[1:]))[-1]
    h = jax.lax.with_sharding_constraint(outputs.reshape(h.shape), NamedSharding(mesh, SPLIT))
    return model.head(params, h)


def train_step(
    model: Transformer, mesh: Mesh, params: Params, opt_state: optax.OptState, x: Array, y: Array
) -> tuple[Params, optax.OptState, Array]:
    loss, grads = jax.value_and_grad(lambda p: model.criterion(infer(model, mesh, p, x), y))(params)
    return *update(params, opt_state, grads), loss


def build(job: Job) -> Contender:
    model = job.model
    jax.config.update("jax_num_cpu_devices", len(model.stages))
    mesh = Mesh(jax.devices("cpu"), ("stage",))
    split, whole = NamedSharding(mesh, SPLIT), NamedSharding(mesh, WHOLE)
    params = stack(model, model.init())
    params = jax.device_put(params, {name: split if name == "layers" else whole for name in params})
    x, y = jax.device_put(model.batch(), (whole, split))
    if not job.training:
        return predictor(partial(jax.jit(partial(infer, model, mesh)), params, x))

    # State goes in as it comes out, step counter included, or the second call would compile again.
    adam, *rest = OPTIMIZER.init(params)
    opt_state = (adam._replace(count=jax.device_put(adam.count, whole)), *rest)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, (params, opt_state))
    step = jax.jit(
        partial(train_step, model, mesh), donate_argnums=(0, 1), out_shardings=(*shardings, whole)
    )
    return trainer(step, params, (x, y), partial(unstack, model), opt_state)
