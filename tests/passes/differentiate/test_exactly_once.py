"""Work that JAX does once for each micro-batch is neither dropped nor repeated."""

import jax
import jax.numpy as jnp
import pytest

import jipu
from tests.oracle import assert_close

W, X = jnp.ones(4), jnp.ones((2, 4))


def draw(x):
    return jax.lax.rng_uniform(jnp.float32(1), jnp.float32(2), x.shape)


@jax.custom_vjp
def noisy(h):
    return h * draw(h)


noisy.defvjp(lambda h: (h * (noise := draw(h)), noise), lambda noise, g: (g * noise,))


@pytest.mark.parametrize("recompute", ["elementwise", "stage"])
@pytest.mark.parametrize("f", [lambda h: h * draw(h), noisy])
def test_a_draw_without_a_key_is_the_same_in_both_passes(f, recompute):
    def loss(w, x):
        return jipu.stage(1)(jnp.sum)(jipu.stage(0)(f)(w * x))

    step = jipu.value_and_grad(loss, micro_batches=2)
    value, gradient = jipu.jit(step, jipu.Options(recompute=recompute))(W, X)

    assert_close(gradient.sum(), value)  # it is linear, and the weights are 1


def test_two_stages_read_one_draw():
    def f(x):
        noise = draw(x)
        return jipu.stage(1)(jnp.subtract)(jipu.stage(0)(jnp.multiply)(x, noise), noise)

    assert_close(jipu.jit(jipu.pipeline(f, micro_batches=2, in_axes=0))(X), 0 * X)


def tapped(calls):
    def forward(h):
        jax.debug.callback(lambda _: calls.append("forward"), h)
        return 2 * h, h

    def backward(h, g):
        jax.debug.callback(lambda _: calls.append("backward"), g)
        return (g * h,)

    tap = jax.custom_vjp(lambda h: h)
    tap.defvjp(forward, backward)
    return tap


KEPT = {
    "all": lambda value, gradients: (value, gradients),
    "the loss": lambda value, gradients: (value,),
    "another gradient": lambda value, gradients: (value, gradients[1]),
    "nothing": lambda value, gradients: (),
}


@pytest.mark.parametrize("kept", KEPT)
def test_a_rule_runs_once_whatever_results_are_used(kept):
    calls = []
    tap = tapped(calls)

    def loss(w, x):
        h = jipu.stage(0)(lambda: jnp.square(tap(w[0] * x)))()
        return jipu.stage(1)(lambda: (h * w[1]).sum())()

    def step(w, x):
        return KEPT[kept](*jipu.value_and_grad(loss, micro_batches=2)(w, x))

    results = jipu.jit(step, jipu.Options(recompute="stage"))([W, W], X)
    jax.effects_barrier()

    assert_close(results, KEPT[kept](jnp.float32(16), [4 * W, 4 * W]))
    assert sorted(calls) == ["backward"] * 2 + ["forward"] * 2


def test_a_rule_on_a_weight_that_two_stages_read_sees_the_whole_cotangent():
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -1, 1),))

    def loss(w, x):
        w = clipped(w)
        return jipu.stage(1)(jnp.vdot)(jipu.stage(0)(jnp.multiply)(w, x), w)

    assert_close(jipu.jit(jipu.value_and_grad(loss, micro_batches=2))(W, X)[1], W)


@pytest.mark.parametrize("recompute", ["none", "elementwise", "stage"])
def test_a_rule_runs_when_a_later_one_gives_it_no_cotangent(recompute):
    observe = jax.custom_vjp(lambda state, x: x)
    observe.defvjp(lambda state, x: (x, x[0]), lambda row, _: (3 * row, None))
    ignore = jax.custom_vjp(lambda h: h.sum())
    ignore.defvjp(lambda h: (h.sum(), None), lambda *_: (None,))

    def loss(state, x):
        h = jipu.stage(0)(observe)(state, x)
        return jipu.stage(2)(ignore)(jipu.stage(1)(jnp.sin)(h))

    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=2), jipu.Options(recompute=recompute))

    assert_close([step(W, X)[1], jax.grad(loss)(W, X)], [3 * W, 3 * W])
