"""Functions from an array of shape [n, d, d] to another, written freely with `jnp` and `lax`.

Each also takes a number `k`, from 1 to n - 1, which it may use as an index or a shift.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def with_cotangent(change):
    function = jax.custom_vjp(lambda w: w)
    function.defvjp(lambda w: (w, None), lambda _, g: (change(g),))
    return lambda w, k: function(w)


def column(w):
    return jnp.arange(1.0, len(w) + 1)[:, None, None] / len(w)


def shuffled(w, k):
    return np.random.default_rng(k).permutation(len(w))


def joined_in_pairs(w, k):
    pairs = w.reshape(-1, 2, *w.shape[1:])
    return jnp.stack([pairs[:, 1], jnp.sin(pairs[:, 0])], 1).reshape(w.shape)


# Entry i of the result needs only entry i of the operand, and perhaps a reduction of them all.
IN_PLACE = {
    "tanh": lambda w, k: jnp.tanh(w),
    "reuse": lambda w, k: w + 0.1 * jnp.sin(w) * w,
    "iota": lambda w, k: w * column(w),
    "constant": lambda w, k: w * np.linspace(0.5, 1, w.size, dtype="f").reshape(w.shape),
    "cast": lambda w, k: w + (4 * w).astype(jnp.int32).astype(w.dtype) / 8,
    "list": lambda w, k: jnp.stack([each * (1 + i / 8) for i, each in enumerate(w)]),
    "index": lambda w, k: jnp.stack([w[i].T for i in range(len(w))]),
    "split": lambda w, k: jnp.concatenate([w[:k], jnp.cos(w[k:])]),
    "first apart": lambda w, k: jnp.concatenate([2 * w[:1], w[1:]]) * column(w),
    "rows": lambda w, k: jnp.tanh(w.reshape(-1, w.shape[2])).reshape(w.shape),
    "flat": lambda w, k: jnp.sin(w.ravel()).reshape(w.shape),
    "transpose": lambda w, k: jnp.moveaxis(jnp.moveaxis(w, 0, 2).cumsum(0), 2, 0) / 2,
    "inner roll": lambda w, k: jnp.roll(w, k, 1),
    "inner gather": lambda w, k: w[:, np.array([2, 0, 0, 3])],
    "inner pad": lambda w, k: jnp.pad(w[:, 1:], [(0, 0), (0, 1), (0, 0)], constant_values=0.3),
    "pad": lambda w, k: jnp.pad(w, [(k, 1), (0, 0), (0, 0)])[k:-1],
    "inner sort": lambda w, k: jnp.sort(w, -1),
    "top": lambda w, k: w - lax.top_k(w, 1)[0],
    "product": lambda w, k: w + w @ w.mT / 4,
    "solve": lambda w, k: jnp.linalg.cholesky(w @ w.mT + jnp.eye(4)) / 2,
    "own norm": lambda w, k: w / (1 + jnp.linalg.norm(w, axis=(1, 2), keepdims=True)),
    "global norm": lambda w, k: 4 * w / (1 + jnp.sqrt(jnp.vdot(w, w))),
    "centre": lambda w, k: w - w.mean(0) / 2,
    "set": lambda w, k: w.at[k].set(0.25),
    "add to some": lambda w, k: w.at[k:, 1].add(0.5),
    "update": lambda w, k: lax.dynamic_update_slice(w, -w[k - 1 : k + 1, :2], (k - 1, 1, 0)),
    "map": lambda w, k: lax.map(lambda each: each - each.mean(0), w),
    "fori": lambda w, k: lax.fori_loop(0, 2, lambda _, w: w - w @ w / 8, w),
    "cond": lambda w, k: lax.cond(w.sum() > 0.1, jnp.sin, lambda w: w.mT, w),
    "relu": lambda w, k: jax.nn.relu(w) - jax.nn.softplus(w) / 2,
    "clipped cotangent": with_cotangent(lambda g: g.clip(-1e-3, 1e-3)),
    "checkpoint": lambda w, k: jax.checkpoint(jnp.tanh)(w),
    "noise": lambda w, k: w + jax.random.uniform(jax.random.key(k), w.shape) / 8,
    "keys": lambda w, k: (
        w
        * jax.vmap(lambda key: jax.random.bernoulli(key, 0.8, (4, 4)))(
            jax.random.split(jax.random.key(k), len(w))
        )
    ),
}
# Each entry of the result is made from one entry of the operand, but not from the same.
MOVING = {
    "roll": lambda w, k: jnp.roll(w, k, 0),
    "flip": lambda w, k: w[::-1],
    "strides": lambda w, k: jnp.concatenate([w[1::2], w[::2]]),
    "permutation": lambda w, k: w[shuffled(w, k)],
    "pairs": joined_in_pairs,
    "repeat": lambda w, k: jnp.repeat(w[::2], 2, 0),
    "shift": lambda w, k: jnp.pad(w[:-1], [(1, 0), (0, 0), (0, 0)], constant_values=0.1),
}
# These mix the entries, or group them so that they cannot be told apart at every cut.
MIXING = {
    "halves": lambda w, k: jnp.tanh(w.reshape(2, -1, w.shape[2])).reshape(w.shape),
    "cumsum": lambda w, k: w.cumsum(0) / 2,
    "sort": lambda w, k: jnp.sort(w, 0),
    "max": lambda w, k: w - w.max(0) / 2 + w.min() / 4,
    "softmax": lambda w, k: jax.nn.softmax(w, 0),
    "einsum": lambda w, k: jnp.einsum("ab,bij->aij", w[:, 0, :1] * w[:, 1, 0], w) + w,
    "scan": lambda w, k: lax.scan(lambda c, x: (c / 2 + x,) * 2, w[0], w, reverse=k % 2 == 0)[1],
    "chosen": lambda w, k: w + w[w[:, 0, 0].argmax()],
    "dynamic roll": lambda w, k: jnp.roll(w, (w[0, 0, 0] > 0) + 1, 0),
    "scatter": lambda w, k: w.at[shuffled(w, k)[:2]].add(w[:2]),
    "tile": lambda w, k: jnp.tile(w[: len(w) // 2], (2, 1, 1)),
    "interior": lambda w, k: lax.pad(w[::2], 0.2, [(0, 1, 1), (0, 0, 0), (0, 0, 0)]),
    "minor": lambda w, k: w.reshape(2, -1, 4, 4).swapaxes(0, 1).reshape(w.shape),
    "scaled cotangent": with_cotangent(lambda g: g / (1e-2 + jnp.abs(g).sum())),
}
# These make or hide NaN and inf, so they stand only where nothing is differentiated.
NOT_FINITE = {
    "nan": lambda w, k: jnp.nan_to_num(w.at[k, 0, 0].set(jnp.nan).max(0), nan=0.5) + w,
    "inf": lambda w, k: jnp.where(jnp.isfinite(w.at[k, 1].set(jnp.inf)).all(), w, -w),
    "guard": lambda w, k: lax.cond(
        jnp.isfinite(bad := w.at[k, 0, 0].set(jnp.inf)).all(),
        lambda: jnp.linalg.svd(bad)[0] + w,
        lambda: w / 2,
    ),
}
ALL = IN_PLACE | MOVING | MIXING | NOT_FINITE
