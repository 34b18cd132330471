import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from tests.oracle import chain, check, normal

PARAMS = {"w1": normal(0, 4, 4), "w2": normal(1, 4, 4)}
X = normal(2, 16)


def stashes(first_stage, recompute="stage", **options):
    def loss(params, x):
        h = jipu.stage(0)(first_stage)(params["w1"], params["w2"], x)
        with jipu.stage(1):
            return jnp.abs(2 * h).sum()

    step = jipu.value_and_grad(loss, micro_batches=4)
    return check(step, PARAMS, X, recompute=recompute, **options)[1].stashes


def test_a_recomputed_stage_keeps_only_its_input():
    (stash,) = stashes(lambda w, _, x: w @ (w @ x))

    assert (stash.stage, stash.shape, stash.dtype, stash.depth) == (0, (4,), "float32", 2)
    assert stash.bytes == 2 * 4 * 4


def test_a_checkpoint_is_kept_too():
    assert len(stashes(lambda w, _, x: w @ jipu.recomputation_checkpoint(w @ x))) == 2


@pytest.mark.parametrize(
    "keep",
    [jipu.recomputation_checkpoint, lambda a, b: jipu.recomputation_checkpoint((a, b))],
    ids=["two arguments", "one tuple"],
)
def test_a_checkpoint_keeps_several_values(keep):
    def first_stage(w1, w2, x):
        a, b = keep(w1 @ x, w2 @ x)
        return w1 @ (a + b)

    assert len(stashes(first_stage)) == 3


def test_what_passes_a_checkpoint_by_is_recomputed():
    def first_stage(w1, w2, x):
        passing = jnp.tanh(w2 @ x)
        return w1 @ (passing * jipu.recomputation_checkpoint(w1 @ x))

    assert len(stashes(first_stage)) == 2


def deep(w1, w2, x):
    return jnp.sin(w2 @ jnp.sin(jnp.sin(w1 @ x)))


def test_each_mode_keeps_less_than_the_one_before():
    counts = [len(stashes(deep, mode)) for mode in ("none", "elementwise", "stage")]

    assert counts == [5, 3, 1]
    assert len(stashes(deep, jax.checkpoint_policies.nothing_saveable)) == 1
    assert len(stashes(deep, jax.checkpoint_policies.dots_saveable)) == 3
    assert len(stashes(deep, {0: "stage", 1: "none"})) == 1


@pytest.mark.parametrize("mode", ["none", "elementwise", "stage"])
def test_the_users_own_checkpoint_is_respected(mode):
    assert len(stashes(jax.checkpoint(deep), mode)) == 1


@pytest.mark.parametrize("mode", ["none", "elementwise", "stage"])
def test_transposes_and_casts_of_weights_are_never_stashed(mode):
    def first_stage(w1, w2, x):
        return w2.T.astype(jnp.float16).astype(x.dtype) @ jnp.tanh((2 * w1).T @ x)

    assert {stash.shape for stash in stashes(first_stage, mode, tolerance=1e-2)} == {(4,)}


@pytest.mark.parametrize("micro_batches", [1, 2, 8])
def test_stash_depths(micro_batches):
    loss, params, batch = chain(stages=4)
    step = jipu.value_and_grad(loss, micro_batches=micro_batches)

    def depths(schedule):
        report = jipu.jit(step, jipu.Options(schedule=schedule)).report(params, *batch)
        return {(stash.stage, stash.depth) for stash in report.stashes}

    assert depths("1f1b") == {(stage, min(micro_batches, 4 - stage)) for stage in range(3)}
    assert depths("gpipe") == {(stage, micro_batches) for stage in range(3)}
    assert depths("sequential") == {(stage, 1) for stage in range(3)}


def test_the_report_shows_what_is_recomputed():
    loss, params, batch = chain(stages=2)

    def recomputed(mode):
        step = jipu.jit(jipu.value_and_grad(loss, micro_batches=2), jipu.Options(recompute=mode))
        return {op.primitive for op in step.report(params, *batch).ops if op.phase == "recompute"}

    assert not recomputed("none")
    assert "tanh" in recomputed("elementwise")
    assert recomputed("stage") - recomputed("elementwise") == {"dot_general"}


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("replicas", [2, 8])
def test_dropout_masks_differ_by_micro_batch_and_are_recomputed_the_same(impl, replicas):
    def loss(w, x, key):
        with jipu.stage(0):
            mask = jax.random.bernoulli(key, 0.5, w.shape)
            h = jnp.where(mask, w * x, 0)
        with jipu.stage(1):
            return h.sum(), mask

    step = jipu.value_and_grad(loss, micro_batches=8, has_aux=True, reduce="sum")
    args = jnp.ones(64), jnp.ones((8, 64)), jax.random.key(0, impl=impl)
    ((_, masks), gradient), _ = check(step, *args, recompute="stage", replicas=replicas)

    assert len(np.unique(masks, axis=0)) == 8
    np.testing.assert_array_equal(gradient, np.sum(masks, axis=0))


def test_recompute_for_a_stage_that_does_not_exist_is_refused():
    loss, params, batch = chain(stages=2)
    step = jipu.jit(jipu.value_and_grad(loss, micro_batches=2), jipu.Options(recompute={5: "none"}))

    with pytest.raises(jipu.Error, match=r"(?s)stage 5, which does not exist.*are 0, 1"):
        step(params, *batch)


def test_a_policy_that_offloads_gives_the_same_numbers():
    loss, params, batch = chain(2)
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    check(jipu.value_and_grad(loss, micro_batches=2), params, *batch, recompute=policy)


@pytest.mark.parametrize("is_scanned", [False, True])
def test_attention_scores_are_not_kept_by_default(is_scanned):
    def layer(h, w):
        heads = (h @ w).reshape(1, -1, 2, 4)
        return h + jax.nn.dot_product_attention(heads, heads, heads).reshape(h.shape), None

    def loss(w, x):
        with jipu.stage(0):
            x, _ = jax.lax.scan(layer, x, w) if is_scanned else layer(x, w[0])
        return jipu.stage(1)(jnp.mean)(x**2)

    _, report = check(jipu.grad(loss, micro_batches=2), normal(0, 2, 8, 8), normal(1, 128, 8))

    assert 64 * 8 <= max(math.prod(stash.shape) for stash in report.stashes) < 64 * 64
