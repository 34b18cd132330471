"""Marks under JAX's transformations and control flow."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jipu
from tests.frontend.placement import X, looped, places, refused, run
from tests.oracle import (
    assert_close,
    chain,
    check,
    compilations,
    device_ids,
    normal,
    training_step,
)

WEIGHTS = [normal(0, 2, 2), normal(1, 2, 2)]
TWO_STAGES = [(0, 0), (1, 1)]


def layer(w, x):
    return jnp.tanh(x @ w)


def with_blocks(w, x):
    return jipu.stage(1)(layer)(w[1], jipu.stage(0)(layer)(w[0], x))


def with_statements(w, x):
    jipu.stage(0).begin()
    x = layer(w[0], x)
    jipu.stage(1).begin()
    return layer(w[1], x)


def total(model):
    return lambda w, x: jnp.sum(model(w, x) ** 2)


def train(model, weights=WEIGHTS, **options):
    """Checks the gradients of `model`; gives the devices that they are on, and the report."""
    step = jipu.value_and_grad(total(model), micro_batches=2)
    results, report = check(step, weights, X, **options)
    return [device_ids(leaf) for leaf in jax.tree.leaves(results[1])], report


def traced_earlier(model):
    jitted = jax.jit(model)
    jitted(WEIGHTS, X[:2])
    return jitted


def scanned_once(model):
    return lambda w, x: lax.scan(lambda h, _: (model(w, h), None), x, length=1)[0]


TRANSFORMATIONS = {
    "vmap": lambda model: jax.vmap(model, (None, 0)),
    "jit": jax.jit,
    "jit traced earlier": traced_earlier,
    "checkpoint": jax.checkpoint,
    "scan": scanned_once,
    "all": lambda model: jax.checkpoint(jax.vmap(jax.jit(scanned_once(model)), (None, 0))),
}


@pytest.mark.parametrize(
    ("name", "model"),
    [*((name, with_blocks) for name in TRANSFORMATIONS), ("all", with_statements)],
)
def test_marks_survive(name, model):
    devices, report = train(TRANSFORMATIONS[name](model))
    assert places(report, "tanh") == TWO_STAGES and report.pipelined
    assert devices == [[0], [1]]


def test_increment_counts_each_call_of_one_jitted_function():
    block = jax.jit(jipu.stage()(layer))
    devices, report = train(lambda w, x: block(w[1], block(w[0], x)), auto_stage="increment")
    assert places(report, "tanh") == [(1, 1), (2, 2)] and devices == [[1], [2]]


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_a_whole_step_under_vmap_is_still_pipelined(in_axes):
    step = jipu.value_and_grad(total(with_blocks), micro_batches=2)
    args = [
        arg if axis is None else jax.tree.map(lambda x: jnp.stack([x, x / 2, -x]), arg)
        for arg, axis in zip((WEIGHTS, X), in_axes, strict=True)
    ]
    results, report = check(jax.vmap(step, in_axes), *args)
    assert places(report, "tanh") == TWO_STAGES and report.pipelined
    assert_close(jax.tree.map(lambda x: x[0], results), step(WEIGHTS, X))


@pytest.mark.parametrize("name", ["plain", "jit", "checkpoint", "scan"])
def test_the_users_own_grad_runs_each_backward_pass_on_its_stage(name):
    model = TRANSFORMATIONS.get(name, lambda model: model)(with_blocks)
    gradients, report = check(jax.grad(total(model)), WEIGHTS, X)
    assert set(places(report, "tanh")) == set(TWO_STAGES)
    assert [device_ids(g) for g in gradients] == [[0], [1]]


def test_the_users_own_grad_tells_equal_marks_apart():
    block = jipu.stage()(layer)
    loss = total(lambda w, x: block(w[1], block(w[0], x)))
    gradients, _ = check(jax.grad(loss), WEIGHTS, X, auto_stage="increment")
    assert [device_ids(g) for g in gradients] == [[1], [2]]


def test_the_users_own_grad_refuses_one_traced_mark_on_several_ipus():
    def marked_inside(w, x):
        with jipu.stage():  # mark
            return layer(w, x)

    def gradient(block):
        return jax.grad(total(lambda w, x: block(w[1], block(w[0], x))))

    message = refused(
        gradient(jax.jit(marked_inside)), WEIGHTS, X, at="mark", auto_stage="increment"
    )
    assert "outside the jax.jit" in message
    gradients, _ = check(gradient(jipu.stage()(jax.jit(layer))), WEIGHTS, X, auto_stage="increment")
    assert [device_ids(g) for g in gradients] == [[1], [2]]


def test_the_users_own_grad_follows_place():
    def model(w, x):
        return jax.named_scope("b")(layer)(w[1], jax.named_scope("a")(layer)(w[0], x))

    gradients, _ = check(jax.grad(total(model)), WEIGHTS, X, place={"a": 0, "b": 1})
    assert [device_ids(g) for g in gradients] == [[0], [1]]


def test_the_users_own_grad_inside_a_loop():
    step = jipu.pipeline(jax.grad(total(with_blocks)), micro_batches=2, collect="sum")
    gradients, report = check(step, WEIGHTS, X)
    assert [device_ids(g) for g in gradients] == [[0], [1]] and report.pipelined
    assert_close(gradients, jax.grad(total(with_blocks))(WEIGHTS, X))


def test_a_gradient_penalty_trains():
    devices, _ = train(jax.grad(total(with_blocks), argnums=1))
    assert devices == [[0], [1]]


def test_the_users_own_grad_of_a_loop_keeps_the_marks():
    gradients, report = check(
        jax.grad(total(jipu.pipeline(with_blocks, micro_batches=2))), WEIGHTS, X
    )
    assert set(places(report, "tanh")) == set(TWO_STAGES) and not report.pipelined
    assert_close(gradients, jax.grad(total(with_blocks))(WEIGHTS, X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, scanned_once])
def test_a_sticky_mark_under_the_users_own_grad_is_refused(wrap):
    def model(w, x):
        jipu.stage(1).begin()  # sticky
        return layer(w[1], x)

    assert "under jax.grad" in refused(jax.grad(total(wrap(model))), WEIGHTS, X, at="sticky")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_removed_marks_stay_off_when_grad_hoists_them_out_of_a_scan(wrap):
    def model(w, x):
        with jipu.stage(2):
            transposed = w[0].T
        return with_statements([transposed, w[1]], x)

    loss = total(wrap(jipu.remove_stages(scanned_once(model))))
    _, report = check(jax.grad(loss), WEIGHTS, X)
    assert {op.ipu for op in report.ops} == {0}


def test_a_mark_around_a_differentiated_scan_is_not_taken_for_one_inside_it():
    def step(w, x):
        jipu.stage(1).begin()
        return jax.grad(total(scanned_once(lambda w, x: layer(w[0], x))))(w, x)

    assert places(check(step, WEIGHTS, X)[1], "tanh") == [(1, 1)]


def test_each_stage_may_scan_over_its_own_layers():
    def stack(w, x):
        return lax.scan(lambda h, w: (layer(w, h), None), x, w)[0]

    def model(w, x):
        return jipu.stage(1)(stack)(w[1], jipu.stage(0)(stack)(w[0], x))

    devices, report = train(model, [normal(0, 3, 2, 2), normal(1, 3, 2, 2)])
    assert places(report, "scan") == TWO_STAGES and devices == [[0], [1]]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_across_ipus_counts_new_stages_on_each_trip(reverse):
    def body(h, w):
        h = jipu.stage(ipu=1)(layer)(w, jipu.stage(ipu=0)(layer)(w, h))
        return h, h

    def model(w, x):
        return lax.scan(body, x, w, reverse=reverse)[1] * jnp.array([1.0, 2.0])[:, None, None]

    _, report = train(model, normal(0, 2, 2, 2), auto_stage="increment")
    assert places(report, "tanh") == [(0, 1), (1, 2), (0, 3), (1, 4)]


def test_a_scan_may_return_to_an_earlier_stage():
    def body(h, _):
        with jipu.stage(0):
            h = h * 2
        return jipu.stage(1)(jnp.sin)(h), None

    assert places(run(lambda x: lax.scan(body, x, length=2)[0]), "sin") == [(1, 1)]


CONTROL_FLOW = {
    "cond": lambda f, x: lax.cond(x.sum() > 1, f, lambda x: x, x),
    "while": lambda f, x: lax.while_loop(lambda h: h.sum() < 9, f, x),
    "scan": lambda f, x: lax.fori_loop(0, 3, lambda _, h: f(h), x),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_goes_to_the_one_stage_that_is_marked_inside_it(name):
    body = jipu.stage(1)(lambda h: h * 2)
    report = run(lambda x: CONTROL_FLOW[name](body, x * 3))
    assert places(report) == TWO_STAGES and places(report, name) == [(1, 1)]


def test_what_cannot_be_split_is_refused():
    def both(x):
        return with_blocks(WEIGHTS, x)

    forward, backward = jax.custom_jvp(both), jax.custom_vjp(both)
    forward.defjvp(lambda primals, tangents: (both(*primals), tangents[0]))
    backward.defvjp(lambda x: (both(x), None), lambda _, cotangent: (cotangent,))
    models = {
        "cond": lambda x: lax.cond(x.sum() > 1, both, jnp.sin, x),  # cond
        "custom": lambda x: forward(x),  # custom
        "derivative": lambda x: backward(x),  # derivative
        "inside another": lambda x: looped(both)(x),  # inside another
    }
    for thing, model in models.items():
        message = refused(looped(model), X, at=thing)
        assert thing in message and "stage 0 and stage 1" in message


def test_a_custom_derivative_inside_a_stage_keeps_its_rule():
    reverse = jax.custom_vjp(jipu.stage(1)(lambda x: x * 1))
    reverse.defvjp(lambda x: (x, None), lambda _, cotangent: (-3 * cotangent,))
    devices, _ = train(lambda w, x: layer(w[1], reverse(layer(w[0], x))))
    assert devices == [[0], [1]]


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_rule_that_closes_over_a_tracer_is_refused(kind):
    def loss(w, x):
        scale = x.sum()
        if kind == "jvp":
            f = jax.custom_jvp(lambda h: h * 2)
            f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * scale))
        else:
            f = jax.custom_vjp(lambda h: h * 2)
            f.defvjp(lambda h: (h * 2, None), lambda _, cotangent: (cotangent * scale,))
        h = jax.nn.relu(with_blocks(w, x))
        return f(h).sum()  # call

    step = jipu.value_and_grad(loss, micro_batches=2)
    assert "closes over" in refused(step, WEIGHTS, X, at="call")
    with pytest.raises(jipu.Error, match="closes over"):
        jax.jit(step)(WEIGHTS, X)


def test_an_ordered_effect_is_refused_when_pipelined_or_replicated(capsys):
    def model(x):
        jax.debug.print("{}", x[0, 0], ordered=True)  # ordered
        return x * 2

    staged = looped(lambda x: jipu.stage(1)(jnp.sin)(model(x)))
    assert "ordered=True" in refused(staged, X, at="ordered")
    assert "ordered=True" in refused(looped(model), X, at="ordered", replicas=2)
    assert_close(jipu.jit(looped(model))(X), X * 2)
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["0.0", "0.5"]


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": "none"},
        {"recompute": "elementwise"},
        {"recompute": "stage", "schedule": "zero_bubble"},
        {"recompute": "stage", "replicas": 2},
        {"recompute": jax.checkpoint_policies.nothing_saveable, "replicas": 4},
    ],
    ids=lambda options: "-".join(str(getattr(x, "__name__", x)) for x in options.values()),
)
def test_debug_print_fires_once_for_each_micro_batch(options, capsys):
    def model(w, x):
        h = x
        for number in range(3):
            with jipu.stage(number):
                h = layer(w[number % 2], h)
                jax.debug.print("<{} {}>", number, x[0, 0] + 0 * h[0, 0])
        return h

    step = jipu.value_and_grad(total(model), micro_batches=4)
    results = jax.block_until_ready(jipu.jit(step, jipu.Options(**options))(WEIGHTS, X))
    jax.effects_barrier()
    printed = capsys.readouterr().out
    assert [printed.count(f"<{n} {x}>") for n in range(3) for x in X[:, 0]] == [1] * 12
    assert_close(results, jax.jit(step)(WEIGHTS, X))
    jax.effects_barrier()


def many_steps(length, reverse=False):
    loss, params, batch = chain(2)
    optimizer = optax.sgd(0.1, momentum=0.9)
    step = training_step(loss, optimizer)

    def steps(params, state, batches):
        def body(carry, batch):
            *carry, value = step(*carry, *batch)
            return carry, value

        return lax.scan(body, [params, state], batches, reverse=reverse)

    batches = [normal(seed, length, *part.shape) for seed, part in enumerate(batch)]
    return steps, (params, optimizer.init(params), batches)


@pytest.mark.parametrize(
    ("length", "reverse", "options"),
    [(3, True, {"replicas": 2}), (1, False, {}), (0, False, {})],
)
def test_a_scan_of_whole_steps_is_pipelined(length, reverse, options):
    steps, args = many_steps(length, reverse)
    ((params, _), _), report = check(steps, *args, **options)
    if length:
        assert report.pipelined and places(report, "tanh") == TWO_STAGES
        assert not set(device_ids(params[0]["w"])) & set(device_ids(params[1]["w"]))


def test_a_scan_of_whole_steps_compiles_as_many_programs_at_any_length():
    def cost(length):
        steps, args = many_steps(length)
        step = jipu.jit(steps, donate_argnums=(0, 1))
        expected, report = jax.jit(steps)(*args), step.report(*args)
        with compilations() as programs:
            results = step(*args)
        assert_close(results, expected)
        return len(programs), len(report.ops)

    cost(2)  # JAX keeps some small programs for the rest of the process
    short = cost(3)
    assert short == cost(40) and min(short) > 0


def test_several_loops_in_one_step():
    loss, params, (x, y) = chain(2)

    def sharpness_aware(params, x, y):
        _, ascent = jipu.value_and_grad(loss, micro_batches=4)(params, x, y)
        nearby = jax.tree.map(lambda p, g: p + 0.1 * g, params, ascent)
        _, descent = jipu.value_and_grad(loss, micro_batches=2)(nearby, x, y)
        params = jax.tree.map(jnp.subtract, params, descent)
        return params, jipu.pipeline(loss, micro_batches=8)(params, x, y)

    (params, _), report = check(sharpness_aware, params, x, y)
    assert places(report, "tanh") == TWO_STAGES * 3
    assert [device_ids(layer["w"]) for layer in params] == [[0], [1]]


def test_a_loop_under_a_cond_that_spans_stages_is_refused():
    def step(w, x):
        loop = jipu.pipeline(with_blocks, micro_batches=2)
        return lax.cond(x.sum() > 0, loop, lambda w, x: x, w, x)  # cond

    assert "stage 0 and stage 1" in refused(step, WEIGHTS, X, at="cond")
