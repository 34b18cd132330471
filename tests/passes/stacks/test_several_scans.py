"""`jipu.stages` takes the layers of several scans together, and cuts any count."""

import jax
import jax.numpy as jnp
import pytest

import jipu
from jipu.frontend.layers import even_parts
from tests.oracle import check, device_ids, normal

X = normal(0, 4, 6)


def scan(h, stack):
    return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, stack)[0]


def decoder(params, x):
    with jax.named_scope("decoder"):
        h = scan(2 * scan(x, params["dense"]), params["experts"] / 2)
        add = lambda total, chunk: (total + (chunk[0] * chunk[1]).sum(), None)  # noqa: E731
        return jax.lax.scan(add, 0.0, (h.reshape(4, -1), jnp.linspace(0, 1, 4)))[0]


@pytest.mark.parametrize(
    ("count", "stages", "sizes"),
    [(7, 3, [2, 3, 2]), (30, 4, [7, 8, 8, 7]), (8, 3, [3, 3, 2]), (8, 2, [4, 4])],
)
def test_the_shorter_parts_are_first_and_last(count, stages, sizes):
    assert [size for size, _ in even_parts(count, range(stages))] == sizes


def test_seven_layers_on_three_stages():
    loss = jipu.stages(range(3))(lambda stack, x: scan(x, stack).mean())
    _, report = check(jipu.grad(loss, micro_batches=2), normal(1, 7, 6, 6), X)
    assert [stage.ipu for stage in report.stages] == [0, 1, 2]


@pytest.mark.parametrize("how", ["stages", "strict", "place", "jax.grad"])
def test_a_dense_scan_an_expert_scan_and_a_chunked_loss(how):
    params = {"dense": normal(1, 4, 6, 6), "experts": normal(2, 4, 6, 6)}
    loss = decoder if how == "place" else jipu.stages(range(4))(decoder)
    options = {"place": {"decoder": range(4)}} if how == "place" else {}
    gradient = jax.grad(loss) if how == "jax.grad" else jipu.grad(loss, micro_batches=2)

    gradients, _ = check(gradient, params, X, strict_stages=how == "strict", **options)

    assert [device_ids(x) for x in gradients.values()] == [[0, 1], [2, 3]]


def test_a_chunked_loss_with_a_custom_derivative_is_no_layer():
    chunked = jax.custom_jvp(lambda h: jax.lax.map(jnp.sum, h).sum())
    chunked.defjvp(lambda h, t: (h[0].sum(), t[0].sum()))
    loss = jipu.stages(range(2))(lambda stack, x: chunked(scan(x, stack)))

    assert device_ids(check(jipu.grad(loss, micro_batches=2), normal(1, 2, 6, 6), X)[0]) == [0, 1]


def test_a_stage_holds_the_end_of_one_scan_and_the_start_of_the_next():
    params = {"dense": normal(1, 1, 6, 6), "experts": normal(2, 5, 6, 6)}
    gradient = jipu.grad(jipu.stages(range(3))(decoder), micro_batches=2)

    gradients, _ = check(gradient, params, X)

    assert [device_ids(x) for x in gradients.values()] == [[0], [0, 1, 2]]
