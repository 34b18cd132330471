"""Values that the model for GPUs gives no buffer. `tests/gpu_code` holds it to XLA's figures."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import jipu
from jipu.mesh.grid import auto_mesh

N = 4096
HALF, FULL = (jax.ShapeDtypeStruct((N, N), dtype) for dtype in ("bfloat16", "float32"))


def softmax_gradient(logits):
    labels, loss = jnp.arange(N), optax.softmax_cross_entropy_with_integer_labels
    return jax.grad(lambda x: loss(x.astype("float32"), labels).sum())(logits)


def before_and_after_a_matmul(x):
    h = jnp.tanh(x)
    return ((2 * h) @ x * h).sum()


@pytest.mark.parametrize(
    ("function", "args", "bytes_for_each_element"),
    [
        (lambda total, x: total + x @ x, (FULL, FULL), 0),
        (lambda x, w: x @ w.astype(x.dtype), (HALF, FULL), 0),
        (softmax_gradient, (HALF,), 4),
        (before_and_after_a_matmul, (HALF,), 6),
    ],
)
def test_only_what_xla_stores_is_counted(function, args, bytes_for_each_element):
    step = jipu.jit(function, jipu.Options(target=jipu.targets.H100))
    arrays = (*args, step.eval_shape(*args))
    rest = step.report(*args).memory[0].total - sum(x.size * x.dtype.itemsize for x in arrays)

    assert rest / N**2 == pytest.approx(bytes_for_each_element, abs=0.01)


def test_a_large_table_that_is_split_by_rows_is_not_gathered():
    def update(table, tokens):
        return table.at[tokens].add(jnp.tanh(table[tokens]))

    mesh = auto_mesh({"stage": 1, "data": 4})
    options = jipu.Options(target=jipu.targets.H100, mesh=mesh)
    step = jipu.jit(update, options, donate_argnums=0, in_shardings=P("data"))
    report = step.report(FULL, jax.ShapeDtypeStruct((64,), "int32"))

    assert report.memory[0].total == pytest.approx(4 * N**2 / 4, rel=0.15)
