"""A small scanned model, in each way that people shard one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jipu

LAYERS, WIDTH, HIDDEN, VOCABULARY = 4, 16, 32, 24
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))

PLAIN = {"table": P(), "up": P(), "bias": P(), "down": P()}
TENSOR = {
    "table": P(),
    "up": P(None, None, "model"),
    "bias": P(None, "model"),
    "down": P(None, "model"),
}
FSDP = {"table": P("data"), "up": P(None, "data"), "bias": P(), "down": P(None, None, "data")}


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def parameters(width=WIDTH, hidden=HIDDEN):
    shapes = {
        "table": (VOCABULARY, width),
        "up": (LAYERS, width, hidden),
        "bias": (LAYERS, hidden),
        "down": (LAYERS, hidden, width),
    }
    rng = np.random.default_rng(0)
    return {name: 0.2 * rng.standard_normal(shape, "float32") for name, shape in shapes.items()}


def tokens(rows=16, length=4):
    return np.random.default_rng(1).integers(VOCABULARY, size=(rows, length), dtype="int32")


def mlp(h, w):
    return h + jax.nn.relu(h @ w["up"] + w["bias"]) @ w["down"]


def constrained(*axes):
    return lambda h, w: jax.lax.with_sharding_constraint(mlp(h, w), P(*axes))


def by_hand(mesh, **keywords):
    specs = P("data"), {"up": P(None, "model"), "bias": P("model"), "down": P("model")}

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=P("data"), **keywords)
    def layer(h, w):
        return h + jax.lax.psum(jax.nn.relu(h @ w["up"] + w["bias"]) @ w["down"], "model")

    return layer


def explicit(h, w):
    hidden = jax.nn.relu(h @ w["up"] + w["bias"])
    return h + jnp.matmul(hidden, w["down"], out_sharding=jax.typeof(h).sharding)


def loss_with(layer, ids=(0, 1), ipus=None):
    def loss(params, x):
        stack = {name: w for name, w in params.items() if name != "table"}
        with jipu.stage(ids[0]):
            h = jax.nn.one_hot(x, VOCABULARY) @ params["table"]
        with jipu.stages(ids, ipus=ipus):
            h, _ = jax.lax.scan(lambda h, w: (layer(h, w), None), h, stack)
        return jnp.mean((h @ params["table"].T) ** 2)

    return loss


def step_with(loss, micro_batches=4):
    def step(params, state, x):
        value, grads = jipu.value_and_grad(loss, micro_batches=micro_batches)(params, x)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def placed(mesh, specs, tree):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def plain_training(loss, params, x, steps=2, micro_batches=4):
    """A Python loop on one device."""
    state, losses = OPTIMIZER.init(params), []
    gradient = jax.jit(jax.value_and_grad(loss))
    for _ in range(steps):
        parts = [gradient(params, part) for part in np.split(x, micro_batches)]
        value, grads = jax.tree.map(lambda *terms: np.mean(terms, axis=0), *parts)
        updates, state = OPTIMIZER.update(grads, state, params)
        params, losses = optax.apply_updates(params, updates), [*losses, value]
    return params, losses


def training(step, params, x, steps=2):
    state, losses = OPTIMIZER.init(params), []
    for _ in range(steps):
        params, state, value = step(params, state, x)
        losses.append(value)
    return params, state, losses


EXPERTS = 4
BY_EXPERT = {"table": P(), "gate": P(), "up": P(None, "model"), "down": P(None, "model")}


def expert_parameters():
    shapes = {
        "table": (VOCABULARY, WIDTH),
        "gate": (LAYERS, WIDTH, EXPERTS),
        "up": (LAYERS, EXPERTS, WIDTH, HIDDEN),
        "down": (LAYERS, EXPERTS, HIDDEN, WIDTH),
    }
    rng = np.random.default_rng(0)
    return {name: 0.2 * rng.standard_normal(shape, "float32") for name, shape in shapes.items()}


def experts(h, w, exchange=lambda x, *_: x):
    """Each token goes to its best expert. `exchange` trades the expert axis for the token axis."""
    tokens = h.reshape(-1, WIDTH)
    scores = jax.nn.softmax(tokens @ w["gate"])
    chosen = jax.nn.one_hot(scores.argmax(-1), EXPERTS)
    sent = exchange(jnp.einsum("te,td->etd", chosen, tokens), 0, 1)
    back = exchange(jax.nn.relu(sent @ w["up"]) @ w["down"], 1, 0)
    return h + jnp.einsum("te,etd->td", chosen * scores, back).reshape(h.shape)


def spread_experts(mesh):
    def exchange(x, split, join):
        return jax.lax.all_to_all(x, "model", split, join, tiled=True)

    rows, specs = P("data", "model"), {"gate": P(), "up": P("model"), "down": P("model")}
    layer = functools.partial(experts, exchange=exchange)
    return jax.shard_map(layer, mesh=mesh, in_specs=(rows, specs), out_specs=rows)
