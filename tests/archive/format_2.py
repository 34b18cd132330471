"""The programs in format_2.jipu, which uses every part of format 2.

Once a release has that file, never write it again. It is made with JAX 0.10.2, in the repository's
root, by `python - < tests/archive/format_2.py`, which keeps paths out of it.
"""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jipu

Momentum = collections.namedtuple("Momentum", ["velocity", "count"])
OFFSETS = np.linspace(-1, 1, 4, dtype=np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    params: dict
    momentum: Momentum


def loss(params, gain, x, key):
    with jipu.stage(0, name="first"):
        x = jnp.tanh(x @ params[0] + OFFSETS) * jax.random.bernoulli(key, 0.75, x.shape)
    with jipu.stage(1, name="second"):
        return jnp.mean((x @ params[1] * gain.astype(jnp.float32)) ** 2), x.sum()


def train(frozen, state, key, batches, *, rate):
    def step(state, batch):
        differentiate = jipu.value_and_grad(
            loss, micro_batches=4, in_axes=(None, None, 0, 0), has_aux=True
        )
        (value, sums), gradients = differentiate(state.params, frozen["gain"], *batch)
        velocity = jax.tree.map(lambda v, g: v / 2 + g, state.momentum.velocity, gradients)
        params = jax.tree.map(lambda p, v: p - rate * v, state.params, velocity)
        return State(params, Momentum(velocity, state.momentum.count + 1)), (value, sums)

    keys = jax.random.split(key, len(batches) + 1)
    state, (losses, sums) = jax.lax.scan(step, state, (batches, keys[1:]))
    return state, keys[0], {"losses": losses, "more": [sums, None, rate / 2]}


def whiten(frozen, x):
    def rows(frozen, x):
        with jipu.stage(0):
            x = x @ jnp.linalg.cholesky(frozen["covariance"]) + OFFSETS
        with jipu.stage(1):
            return x + jax.random.uniform(frozen["key"], (4,))

    return jipu.pipeline(rows, micro_batches=2)(frozen, x)


def generate(frozen, layers, tokens):
    """A stack of layers, their caches, and micro-batches that stop after different trips."""

    def rows(layers, token):
        def layer(position, h, own):
            cache = own[1].at[:, position].set(h @ own[0])
            return jnp.sin(h + cache.sum(1)), cache

        def one(state):
            position, token, cache = state
            with jipu.stage(0):
                h = jnp.asarray(frozen["covariance"])[token]
            with jipu.stages(range(2)):
                h, cache = jax.lax.scan(functools.partial(layer, position), h, (layers, cache))
            return position + 1, h.argmax(-1), cache

        first = 0, token, jnp.zeros((len(layers), len(token), 4, 4))
        return jax.lax.while_loop(lambda state: state[0] < token[0], one, first)[1:]

    return jipu.pipeline(rows, micro_batches=4, out_axes=(0, 1))(layers, tokens)


def generate_arguments():
    return waves(4, 4, 4), np.array([3, 0, 1, 2], np.int32)


def waves(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def frozen():
    gain, covariance = jnp.array([0.5, 1.5], jnp.bfloat16), np.eye(4, dtype=np.float32) + 1
    return {"gain": gain, "covariance": covariance, "key": jax.random.key(5)}


def train_arguments():
    params = {0: waves(4, 4), 1: waves(4, 2)}
    state = State(params, Momentum(jax.tree.map(np.zeros_like, params), np.int32(0)))
    return state, jax.random.key(3), waves(20, 8, 4)


if __name__ == "__main__":
    jipu.configure(devices=4)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    options = jipu.Options(
        schedule="zero_bubble", replicas=2, shard_optimizer_state=True, offload_optimizer_state=True
    )
    halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("half",)), jax.P("half"))
    shardings = None, None, {"losses": halves, "more": None}
    step = jipu.jit(train, options, donate_argnums=1, out_shardings=shardings)
    steps = [step.compile(frozen(), *train_arguments(), rate=0.1)]
    steps += [jipu.jit(generate).compile(frozen(), *generate_arguments())]
    steps += [jipu.jit(whiten).compile(frozen(), waves(rows, 4)) for rows in (2, 6)]
    jipu.save("tests/archive/format_2.jipu", steps, frozen=(frozen(),), platforms=("cpu", "cuda"))
