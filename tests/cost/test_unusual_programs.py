"""The model answers, and its figures agree with one another, whatever is in the program."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jipu
from jipu.ir.cost import size_bytes


def depthwise(x):
    image, filters = x.reshape(1, 4, 4, 4), x[:2].reshape(4, 1, 2, 2)
    return lax.conv_general_dilated(image, filters, (2, 2), "SAME", feature_group_count=4).sum()


PROGRAMS = {
    "nothing": lambda x: None,
    "identity": lambda x: (x, x, 1.0),
    "views": lambda x: (x.reshape(-1), x.T, x.reshape(4, 16), (y := x + 1), y.reshape(-1)),
    "empty": lambda x: (x[:0] @ x, x[:, :0] @ x[:0]),
    "keys": lambda x: (key := jax.random.key(0), jax.random.bernoulli(key, x)),
    "while": lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] @ x), (0, x)),
    "cond": lambda x: lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x),
    "scan": jax.grad(lambda x: lax.scan(lambda c, r: (jnp.tanh(c @ x + r), c), x, x)[1].sum()),
    "print": lambda x: jax.debug.print("{}", x * 2),
    "sort": lambda x: (jnp.argsort(x), lax.top_k(x, 2), jnp.cumsum(x), jnp.split(x, 2)),
    "scatter": lambda x: x.at[jnp.array([1, 1])].add(x[:2] * 2).at[0].set(0),
    "solve": lambda x: jnp.linalg.solve(x, x),
    "depthwise": jax.grad(depthwise),
    "checkpoint": jax.grad(lambda x: jax.checkpoint(lambda y: jnp.sin(y @ y))(x).sum()),
}


@pytest.mark.parametrize("target", [None, jipu.targets.MK2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_peak_holds_the_results_and_adds_up(name, target):
    x = jax.ShapeDtypeStruct((8, 8), jnp.float32)
    for donated in ((), 0):
        step = jipu.jit(PROGRAMS[name], jipu.Options(target=target), donate_argnums=donated)
        (memory,) = step.report(x).memory
        assert memory.total == memory.peak.bytes == sum(b.bytes for b in memory.buffers)
        results = jax.tree.leaves(jax.eval_shape(PROGRAMS[name], x))
        assert memory.total >= max(map(size_bytes, [x, *results]))
