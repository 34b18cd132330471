import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from tests.oracle import chain, compilations


def loss(w, batch):
    return (batch["x"] * w).sum()


def ones(*shape):
    return np.ones(shape, np.float32)


BATCHES = {
    "does not divide": (loss, {"x": ones(6, 3)}, r"batch\['x'\].*\(6, 3\).*multiple of 4"),
    "sizes differ": (
        loss,
        {"x": ones(8, 3), "y": ones(4)},
        r"\(8, 3\).*batch\['y'\].*\(4,\).*None",
    ),
    "empty": (loss, {"x": ones(0, 3)}, r"empty: batch\['x'\].*\(0, 3\).*at least one"),
    "nothing to cut": (loss, {"x": ones()}, r"nothing to cut.*batch\['x'\].*\(\).*in_axes=0"),
    "untyped key": (
        loss,
        {"x": ones(8, 3), "key": np.zeros(2, np.uint32)},
        r"batch\['key'\].*\(2,\).*jax.random.key",
    ),
    "loss is no scalar": (lambda w, b: b["x"] * w, {"x": ones(8, 3)}, r"loss.*\(2, 3\).*jnp.mean"),
}


@pytest.mark.parametrize("case", BATCHES)
def test_a_bad_batch_is_refused_before_anything_runs_or_is_donated(case):
    function, batch, message = BATCHES[case]
    w = jnp.ones(3)

    def step(w, batch):
        return w - jipu.value_and_grad(function, micro_batches=4)(w, batch)[1]

    with compilations() as compiled, pytest.raises(jipu.Error, match="(?s)" + message) as caught:
        jipu.jit(step, donate_argnums=0)(w, batch)

    assert f"{__file__}:{step.__code__.co_firstlineno + 1}" in str(caught.value)
    assert compiled == []
    assert w.sum() == 3


def call(function, *args, **keywords):
    return jipu.value_and_grad(function, micro_batches=2, **keywords)(*args)


def split_in_two(x):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "halves")
    return jipu.jit(jnp.sin, out_shardings=jax.NamedSharding(mesh, jax.P("halves"))).compile(x)


def recomputing(policy):
    model, params, batch = chain(2)
    step = jipu.value_and_grad(model, micro_batches=2)
    return jipu.jit(step, jipu.Options(recompute=policy)).report(params, *batch)


REFUSALS = {
    "'1f1b', 'gpipe', 'sequential'": lambda: jipu.Options(schedule="1F1B"),
    "'none', 'elementwise', 'stage'": lambda: jipu.Options(recompute={0: True}),
    "'same_as_ipu', 'increment'": lambda: jipu.Options(auto_stage="count"),
    "replicas is 0": lambda: jipu.Options(replicas=0),
    "True or False": lambda: jipu.Options(outlining="no"),
    "stage id is -1": lambda: jipu.stage(-1),
    "micro_batches is 0": lambda: jipu.pipeline(loss, micro_batches=0),
    "'stack', 'concat'": lambda: jipu.pipeline(loss, micro_batches=1, collect="first"),
    "'mean', 'sum'": lambda: jipu.value_and_grad(loss, micro_batches=1, reduce="max"),
    "in_axes holds .rows": lambda: jipu.pipeline(loss, micro_batches=1, in_axes="rows"),
    "does not match": lambda: call(loss, 1.0, {"x": ones(2)}, in_axes=(None, 0, 0)),
    "w is int32 .* no gradient": lambda: call(loss, np.ones(1, np.int32), {"x": ones(2)}),
    "w is a PRNG key.*with the batch": lambda: call(loss, jax.random.key(0), {"x": ones(2)}),
    "must return a pair": lambda: call(loss, 1.0, {"x": ones(2)}, has_aux=True),
    "already started with 8": lambda: (jax.devices(), jipu.configure(devices=3)),
    "devices is 0": lambda: jipu.configure(devices=0),
    "jipu.Options": lambda: jipu.jit(loss, {"replicas": 2}),
    "batch is a str.*static_argnums": lambda: jipu.jit(loss)(1.0, "text"),
    "cannot be hashed": lambda: jipu.jit(loss, static_argnums=1)(1.0, {}),
    "donate_argnums holds 2": lambda: jipu.jit(loss, donate_argnums=2)(1.0, {"x": 1.0}),
    "outermost": lambda: jax.grad(jipu.jit(loss))(1.0, {"x": 1.0}),
    "no values to run on": lambda: jipu.jit(jnp.sin)(jax.ShapeDtypeStruct((), jnp.float32)),
    r"compiled for float32 of shape \(2,\)": lambda: jipu.jit(jnp.sin).compile(ones(2))(ones(3)),
    r"frozen=\(params,\)": lambda: jipu.jit(sum).compile([1.0, 2.0]).save("x", frozen=[1.0, 2.0]),
    r"cannot split result, of shape \(3,\)": lambda: split_in_two(ones(3)),
    r"cannot split result, of shape \(\)": lambda: split_in_two(ones()),
    "no jax.checkpoint policy": lambda: recomputing(jax.checkpoint_policies.save_only_these_names),
    "structure": lambda: jipu.jit(jnp.sin).compile(ones(2))([ones(2)]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_thing_and_the_line(message):
    with pytest.raises(jipu.Error, match="(?s)" + message) as caught:
        REFUSALS[message]()

    assert f"at {__file__}:" in str(caught.value)


def test_an_update_in_place_is_refused_unless_it_is_returned():
    def update(model, batch):
        value, gradient = call(loss, model["w"], {"x": batch.pop("x")})
        model["w"] -= gradient
        return value, gradient.sum()

    args = {"w": ones(3)}, {"x": ones(2, 3)}
    with pytest.raises(jipu.Error, match=r"(?s)updates model\['w'\] in place.*Return the new"):
        jipu.jit(update)(*args)

    _, model = jipu.jit(lambda model, batch: (update(model, batch), model))(*args)
    assert model["w"].tolist() == [0, 0, 0]
    assert jipu.jit(lambda m, batch: call(loss, m["w"], {"x": batch.pop("x")})[0])(*args) == 3


def test_jaxs_own_errors_name_the_users_function_and_argument():
    def predict(mode, weights, training):
        return weights[0] if training else weights[1]

    with pytest.raises(TypeError, match=r"function predict at .* the argument training"):
        jipu.jit(predict, static_argnums=0)("fast", [ones(2), ones(2)], True)


def test_a_deleted_argument_is_refused_before_the_others_are_donated():
    step = jipu.jit(lambda a, b: (a + 1, b + 1), donate_argnums=(0, 1))
    kept, gone = jnp.ones(3), jnp.ones(3)
    gone.delete()

    with pytest.raises(jipu.Error, match="b has been deleted"):
        step(kept, gone)

    assert kept.sum() == 3


NO_ARRAYS = {
    "mutable Ref": lambda: jax.new_ref(jnp.ones(2)),
    "masked array": lambda: np.ma.masked_array(ones(2), [True, False]),
    "symbolic shape": lambda: jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "float32"),
}


@pytest.mark.parametrize("kind", NO_ARRAYS)
def test_what_only_looks_like_an_array(kind):
    with pytest.raises(jipu.Error, match=rf"batch\['x'\] is .*{kind}"):
        jipu.jit(loss).compile(ones(2), {"x": NO_ARRAYS[kind]()})


@pytest.mark.parametrize(
    "make",
    [
        lambda: jipu.pipeline(loss, micro_batches=2**20 + 1),
        lambda: jipu.stage(4096),
        lambda: jipu.stage(2**20, ipu=0),
        lambda: jipu.stage(ipu=4096),
        lambda: jipu.Options(auto_partition=4097),
        lambda: jipu.Options(place={"a": 4096}),
        lambda: jipu.Options(replicas=2**16 + 1),
    ],
)
def test_a_count_beyond_its_limit(make):
    with pytest.raises(jipu.Error, match="beyond jipu's limit"):
        make()


@pytest.mark.parametrize("options", [{"replicas": 2}, {"auto_partition": 2}])
def test_a_loop_that_jax_has_differentiated_is_not_called_missing(options):
    step = jipu.pipeline(jnp.dot, micro_batches=2, in_axes=(0, None), collect="sum")
    with pytest.raises(jipu.Error, match=r"not inside .*jax\.grad"):
        jipu.jit(jax.grad(lambda *a: step(*a).sum()), jipu.Options(**options))(ones(2, 2), ones(2))


def test_a_masked_batch_that_the_step_closes_over():
    batch = {"x": np.ma.masked_array(ones(2, 3))}
    with pytest.raises(jipu.Error, match=r"batch\['x'\] is a masked array"):
        jipu.jit(lambda w: jipu.pipeline(loss, micro_batches=2)(w, batch))(ones(3))
