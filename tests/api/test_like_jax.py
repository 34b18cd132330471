"""The keywords and methods of `jax.jit`."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import pytest

import jipu
from tests.oracle import assert_close, compilations


def power(x, exponent=2, *, negate=False):
    with jipu.stage(1):
        return -(x**exponent) if negate or exponent > 5 else x**exponent


@pytest.mark.parametrize(
    "keywords",
    [
        {"static_argnames": ("exponent", "negate")},
        {"static_argnums": 1},
        {"static_argnames": "exponent"},
    ],
)
def test_a_static_argument_may_come_by_position_by_name_or_not_at_all(keywords):
    step, plain, x = jipu.jit(power, **keywords), jax.jit(power, **keywords), jnp.arange(3.0)

    for args, kwargs in [((x,), {}), ((x, 3), {}), ((), {"x": x, "exponent": 6})]:
        assert_close(step(*args, **kwargs), plain(*args, **kwargs))


@pytest.mark.parametrize("keywords", [{"donate_argnames": "x"}, {"donate_argnums": 0}])
def test_a_donated_argument_may_come_by_position_or_by_name(keywords):
    step = jipu.jit(power, **keywords)
    first, second = (jax.device_put(jnp.arange(3.0), jax.devices()[1]) for _ in range(2))

    assert step(first).tolist() == step(x=second).tolist() == [0, 1, 4]
    assert first.is_deleted() and second.is_deleted()


def test_lower_and_eval_shape_compile_nothing():
    step, x = jipu.jit(power, static_argnames="negate", inline=False), jnp.arange(3.0)

    with compilations() as compiled:
        lowered = step.lower(jax.ShapeDtypeStruct((3,), "float32"), negate=True)
        assert step.eval_shape(x) == jax.ShapeDtypeStruct((3,), "float32")
        assert lowered.report.ipus == 2

    assert compiled == [] and lowered.compile()(x).tolist() == [0, -1, -4]
    assert step.compile(x, negate=True) is lowered.compile()
    step.clear_cache()
    assert step.compile(x, negate=True) is not lowered.compile()


class Model:
    @jipu.jit(static_argnames="self")
    def apply(self, x):
        return power(x)


def test_a_methods_report_and_its_kin_bind_self():
    model, x = Model(), jnp.arange(3.0)

    assert model.apply.report(x).ipus == 2 and model.apply.eval_shape(x).shape == (3,)
    assert model.apply.lower(x).compile()(x).tolist() == model.apply(x).tolist() == [0, 1, 4]
    assert model.apply == model.apply != Model().apply and model.apply.__name__ == "apply"
    assert list(inspect.signature(model.apply).parameters) == ["x"]
    assert pickle.loads(pickle.dumps(model.apply))(x).tolist() == [0, 1, 4]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: jipu.jit(power, in_shardings=jax.P())(1.0), "input_shardings"),
        (lambda: jipu.jit(power, device=jax.devices()[0]), "jipu.stage"),
        (lambda: jipu.jit(power, static_argname="x"), "no argument 'static_argname'"),
        (lambda: jipu.jit(power, static_argnames="y"), "keywords are x, exponent, negate"),
        (lambda: jipu.jit(power, donate_argnames=0), "Give names"),
        (lambda: jipu.jit(power, static_argnames="negate")(1.0, negate=[]), "cannot be hashed"),
        (lambda: jipu.jit(power, static_argnums=0, donate_argnames="x")(x=1), "both static"),
        (lambda: jipu.jit(power).trace(1.0), "jax.make_jaxpr"),
        (lambda: jipu.jit(power).lower(1.0).as_text(), r"\.report"),
        (lambda: jipu.jit(power).lower(1.0).compile({"xla_no": 1}), "XLA rejects.*xla_no"),
        (lambda: jipu.jit(power, compiler_options=["a"]), "Give a dict"),
    ],
)
def test_what_jipu_leaves_out_says_what_to_use(use, message):
    with pytest.raises(jipu.Error, match=message):
        use()
