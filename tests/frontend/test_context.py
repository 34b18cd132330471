"""Everything is traced in the context that it was written in, and constants are read once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.experimental.xla_metadata import set_xla_metadata

import jipu
from tests.oracle import assert_close, check, device_ids, normal

GAIN = jax.make_user_context(1.0)
W, X = normal(0, 4, 4), normal(1, 4, 4)


def scaling_the_gradient(read, kind="vjp"):
    if kind == "jvp":
        f = jax.custom_jvp(lambda h: h)
        f.defjvp(lambda x, t: (x[0], t[0] * read()))
    else:
        f = jax.custom_vjp(lambda h: h)
        f.defvjp(lambda h: (h, read() ** 0.5), lambda root, g: (g * root * read() ** 0.5,))
    return f


def in_a_scan(f):
    return lambda h: jax.lax.scan(lambda h, _: (jax.jit(f)(h), None), h, length=1)[0]


@pytest.mark.parametrize("jit", [jax.jit, jipu.jit])
@pytest.mark.parametrize("wrap", [lambda f: f, in_a_scan, jax.checkpoint, jax.vmap])
@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_a_rule_sees_the_with_block_around_its_loop(jit, wrap, kind):
    f = wrap(scaling_the_gradient(lambda: GAIN.value, kind))

    def step(w, x):
        with GAIN(4.0):
            return jipu.value_and_grad(lambda w, x: f(x * w).sum(), micro_batches=2)(w, x)[1]

    assert_close(jit(step)(W[0], X), 2 * X.sum(0))


def test_a_rule_sees_a_python_variable_as_it_was():
    def step(w, x):
        gradients = []
        for gain in (1.0, 4.0):
            f = scaling_the_gradient(lambda: gain)  # noqa: B023
            loss = lambda w, x: f(x * w).sum()  # noqa: B023, E731
            gradients.append(jipu.value_and_grad(loss, micro_batches=2)(w, x)[1])
        return gradients

    assert_close(jipu.jit(step)(W[0], X), [X.sum(0) / 2, 2 * X.sum(0)])


def scaling(kind, read):
    """The identity, with a gradient that is scaled by what `read` gives in its forward rule."""
    if kind == "custom_gradient":
        return jax.custom_gradient(lambda h: (h, lambda g, gain=read(): g * gain))  # noqa: B008
    f, is_symbolic = (jax.custom_vjp if "vjp" in kind else jax.custom_jvp)(lambda h: h), "0" in kind
    if kind == "defjvps":
        f.defjvps(lambda t, *_: t * read())
    elif "jvp" in kind:
        f.defjvp(lambda x, t: (x[0], t[0] * read()), symbolic_zeros=is_symbolic)
    else:
        forward = lambda h: (h.value if is_symbolic else h, read())  # noqa: E731
        f.defvjp(forward, lambda gain, g: (g * gain,), symbolic_zeros=is_symbolic)
    return f


@pytest.mark.parametrize("wrap", [lambda f: f, in_a_scan, jax.vmap])
@pytest.mark.parametrize("kind", ["jvp", "jvp 0", "vjp", "vjp 0", "defjvps", "custom_gradient"])
def test_a_rule_sees_a_loop_variable_as_under_jax_grad(kind, wrap):
    def loss(ws, x):
        for depth, w in enumerate(ws):
            with jipu.stage(depth):
                x = wrap(scaling(kind, lambda: depth + 2.0))(x * w)  # noqa: B023
        return x.mean()

    gradients, _ = check(jipu.grad(loss, micro_batches=2), [1.0, 1.0], jnp.ones(4))
    assert_close(gradients, [jnp.float32(2 * 3), jnp.float32(3)])


def test_a_rule_is_told_of_zeros_as_under_jax_grad():
    def backward(is_perturbed, cotangents):
        is_zero = [isinstance(g, jax.custom_derivatives.SymbolicZero) for g in cotangents]
        assert (is_perturbed, is_zero) == ({"w": None}, [False, True])
        return cotangents[0] * GAIN.value, None

    def forward(w, x):
        seen = dict.fromkeys(["w"] * w.perturbed + ["x"] * x.perturbed)
        return (w.value, w.value * x.value), seen

    pair = jax.custom_vjp(lambda w, x: (w, w * x))
    pair.defvjp(forward, backward, symbolic_zeros=True)

    def step(w, x):
        with GAIN(4.0):
            return jipu.grad(lambda w, x: pair(w, x.sum())[0], micro_batches=2)(w, x)

    assert check(step, 1.0, X)[0] == 4


def test_a_rule_gets_real_zeros_for_a_tangent_that_turns_out_to_be_zero():
    def loss(w, x):
        for gain in (2.0, 3.0):
            f = jax.custom_jvp(jnp.multiply)
            rule = lambda x, t: (x[0] * x[1], t[0] * gain)  # noqa: B023, E731
            f.defjvp(rule, symbolic_zeros=True)
            x = f(x * w, jnp.floor(w))
        return x.mean()

    assert check(jipu.grad(loss, micro_batches=2), 1.0, jnp.ones(4))[0] == 9


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("hands_on", [False, True])
def test_state_comes_from_the_forward_rule(hands_on, replicas):
    update = jax.custom_vjp(lambda state, w: state if hands_on else state + 0 * w)
    update.defvjp(lambda state, w: (state + w, None), lambda *_: (None, None))
    loss = lambda w, state, x: (update(state, w), (x * w).mean())  # noqa: E731
    gradient = jipu.grad(loss, micro_batches=2, carry=1)

    assert check(gradient, jnp.float32(3), jnp.float32(0), X, replicas=replicas)[0][0] == 6


@pytest.mark.parametrize("constant", [np.full(4, 2, np.float32), np.array(2, np.float32)])
@pytest.mark.parametrize("wrap", [lambda f: f, in_a_scan])
def test_a_file_holds_the_constants_that_were_compiled(constant, wrap, tmp_path):
    constant = constant.copy()
    executable = jipu.jit(wrap(lambda x: x * constant)).compile(X)
    constant[...] = 7
    executable.save(tmp_path / "step.jipu")

    assert_close([executable(X), jipu.load(tmp_path / "step.jipu")(X)], [2 * X, 2 * X])


@pytest.mark.parametrize("where", ["model", "nested jit", "rule"])
def test_a_large_constant_may_be_on_any_device_and_be_deleted_later(where, tmp_path):
    table = jax.device_put(jnp.full((4, 512), 1 / 512), jax.devices()[5])
    rule = jax.custom_vjp(lambda h: h)
    rule.defvjp(lambda h: (h, None), lambda _, g: (g * table.sum(1) * 3,))

    def scale(h):
        return h * table.sum(1) * 3

    f = {"model": scale, "nested jit": in_a_scan(scale), "rule": rule}[where]
    loss = jipu.stage(1)(lambda w, x: f(w * x).sum())
    executable = jipu.jit(jipu.value_and_grad(loss, micro_batches=2)).compile(W[0], X)
    table.delete()
    executable.save(tmp_path / "step.jipu")

    for step in (executable, jipu.load(tmp_path / "step.jipu")):
        assert_close(step(W[0], X)[1], 1.5 * X.sum(0))


def test_a_key_may_be_a_constant_of_nested_code():
    key = jax.random.key(3)
    check(in_a_scan(lambda x: x + jax.random.normal(key, x.shape)), X)


def test_a_deleted_constant_is_refused():
    table = jnp.ones(4)
    table.delete()
    with pytest.raises(jipu.Error, match=r"closes over float32 of shape .* deleted"):
        jipu.jit(lambda x: x * table)(X)


def look_up(table, ids):
    checkify.check(ids.min() >= 0, "negative id")
    rows = jipu.stage(0)(lambda: table[ids])()
    return jipu.stage(1)(jnp.sum)(rows)


@pytest.mark.parametrize(
    ("ids", "message"), [([0, 1], None), ([0, 9], "out-of-bounds"), ([-1, 0], "negative id")]
)
def test_checkify_sees_into_the_loop(ids, message):
    errors = checkify.index_checks | checkify.user_checks
    step = checkify.checkify(jipu.value_and_grad(look_up, micro_batches=2), errors)
    error, (_, gradient) = jipu.jit(step)(W[0], jnp.array(ids))

    assert error.get() is None if message is None else message in error.get()
    assert gradient[0] == 0.5


def test_checkify_of_a_loop_that_it_cannot_see_into_is_refused():
    jaxpr = jax.make_jaxpr(jipu.pipeline(jnp.log, micro_batches=2, in_axes=0))(X)
    step = checkify.checkify(jax.extend.core.jaxpr_as_fun(jaxpr), checkify.nan_checks)
    with pytest.raises(jipu.Error, match="checkify cannot see"):
        jipu.jit(step)(X)


def test_a_linear_loop_can_be_transposed():
    loop = jipu.pipeline(lambda x: jipu.stage(1)(jnp.dot)(x, W), micro_batches=2, in_axes=0)

    assert_close(jipu.jit(jax.linear_transpose(loop, X))(X), (X @ W.T,))


@pytest.fixture(params=["jax_remat3", "jax_scan3"])
def upgrade_flag(request):
    before = getattr(jax.config, request.param)
    jax.config.update(request.param, True)
    yield
    jax.config.update(request.param, before)


def test_marks_hold_under_jaxs_upgrade_flags(upgrade_flag):
    second = in_a_scan(jax.checkpoint(jipu.stage(1)(jnp.sin)))
    third = jax.checkpoint(jipu.stage(2)(jnp.dot))

    def loss(w, x):
        return third(second(jipu.stage(0)(jnp.dot)(x, w[0])), w[1]).sum()

    _, gradients = jipu.jit(jipu.value_and_grad(loss, micro_batches=2))([W, W], X)

    assert_close(gradients, jax.grad(lambda w: (jnp.sin(X @ w[0]) @ w[1]).sum() / 2)([W, W]))
    assert list(map(device_ids, gradients)) == [[0], [2]]


def hiding(f, x):
    """`f(x)` as a primitive that keeps its jaxpr in an object of its own."""

    class Holder:
        def __init__(self):
            self.code = jax.make_jaxpr(f)(x)

    primitive = jax.extend.core.Primitive("hiding")
    primitive.def_abstract_eval(lambda x, holder: x)
    lowering = jax.interpreters.mlir.lower_fun(lambda x, holder: f(x), multiple_results=False)
    jax.interpreters.mlir.register_lowering(primitive, lowering)
    return primitive.bind(x, holder=Holder())


def test_marks_inside_an_unknown_primitive_are_honoured_or_refused():
    first, second = jipu.stage(1)(jnp.sin), jipu.stage(2)(jnp.cos)
    assert device_ids(check(lambda x: hiding(second, x), X)[0]) == [2]
    with pytest.raises(jipu.Error, match="hiding cannot be split"):
        jipu.jit(lambda x: hiding(lambda x: second(first(x)), x))(X)


@pytest.mark.parametrize(
    "setting",
    [lambda: GAIN(3.0), lambda: jax.default_prng_impl("rbg"), lambda: jax.enable_x64(True)],
)
def test_a_step_is_traced_again_exactly_when_jaxs_is(setting):
    def traces(jit):
        gains = []
        step = jit(lambda x: (gains.append(GAIN.value), x * GAIN.value)[1])
        results = [step(X), step(X)]
        with setting():
            results += [step(X), step(X)]
        return [*results, step(X)], gains

    (results, gains), (expected, expected_gains) = traces(jipu.jit), traces(jax.jit)

    assert_close(results, expected)
    assert gains == expected_gains


def test_matmuls_keep_their_own_metadata_and_get_no_other():
    def tags(loss):
        plan = jipu.jit(jipu.value_and_grad(loss, micro_batches=2)).compile(W, X)._plan
        eqns = [op.operation.eqn for task in plan.tasks() for op in task.region.ops]
        return [eqn.ctx.xla_metadata for eqn in eqns if eqn.primitive.name == "dot_general"]

    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    assert tags(set_xla_metadata(tag="a")(loss)) == [{"tag": "a"}] * 2
    assert not any(tags(loss))


def wide_across_stages(w, x):
    with jax.enable_x64(True):
        h = jipu.stage(0)(lambda: (x * w).astype("float64") + 1e9)()
        return jipu.stage(1)(lambda: jnp.square(h - 1e9).sum().astype("float32"))()


def wide_loop(w, x):
    with jax.enable_x64(True):
        return jipu.value_and_grad(wide_across_stages, micro_batches=2)(w, x)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (wide_across_stages, jnp.square(X * W[0]).sum()),
        (
            jipu.pipeline(wide_across_stages, micro_batches=2, collect="sum"),
            jnp.square(X * W[0]).sum(),
        ),
        (
            jipu.value_and_grad(wide_across_stages, micro_batches=1),
            jax.value_and_grad(lambda w: jnp.square(X * w).sum())(W[0]),
        ),
        (wide_loop, jax.value_and_grad(lambda w: jnp.square(X * w).sum() / 2)(W[0])),
    ],
)
def test_64_bit_values_pass_between_stages_inside_a_with_block(step, expected):
    assert_close(jipu.jit(step)(W[0], X), expected)
