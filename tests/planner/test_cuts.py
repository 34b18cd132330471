"""Where the planner cuts, what it says, and that the numbers stay those of plain JAX."""

import functools
import linecache

import jax
import jax.numpy as jnp
import pytest

import jipu
from benchmarks.planner_models import language_model
from examples.gpt import Config
from jipu.planner import propose
from tests.oracle import check, device_ids, normal
from tests.planner.chains import arrays, chip, forward, matmul_stages, report, shapes, step_of

WIDTHS = [16, 16, 16, 4, 4, 4]


@pytest.mark.parametrize(
    ("training", "options"),
    [(True, {}), (False, {"schedule": "auto", "replicas": 2})],
)
def test_the_numbers_are_those_of_plain_jax(training, options):
    step = step_of(training=training)
    results, planned = check(step, *arrays(WIDTHS, 16), auto_partition=3, **options)

    replicas = options.get("replicas", 1)
    assert planned.pipelined and planned.ipus == 3 * replicas
    if training and replicas == 1:
        assert [device_ids(w) for w in results[0]] == [[ipu] for ipu in matmul_stages(planned)]


def transformer_report(layers, ipus, vocabulary=16):
    config = Config(vocabulary=vocabulary, context=16, width=64, heads=2, layers=layers)
    model = language_model("GPT", config, rows=1, micro_batches=16)
    params, _, *batch = model.shapes()
    evaluate = jipu.pipeline(functools.partial(model.loss, ()), micro_batches=16)
    return report(evaluate, params, *batch, auto_partition=ipus)


def test_cuts_fall_between_layers_and_a_heavy_head_gets_fewer():
    (light,), (heavy,) = (transformer_report(4, 2, words).chosen.cuts for words in (16, 4000))
    assert (light.scope, light.splits_layer) == ("layer_2", False)
    assert (heavy.scope, heavy.splits_layer) in (("layer_3", False), ("head", False))


def test_layers_are_split_when_there_are_too_few():
    planned = transformer_report(2, 6)
    assert [stage.ipu for stage in planned.stages] == list(range(6))
    assert any(cut.splits_layer for cut in planned.chosen.cuts)
    assert planned.chosen.place == {}


def test_the_report_gives_options_and_lines_that_make_the_same_cuts():
    args = shapes(WIDTHS, 16)
    planned = report(step_of(), *args, auto_partition=3)
    chosen = planned.chosen

    placed = report(step_of(), *args, place=chosen.place)
    marked = report(step_of(tuple(cut.visit - 1 for cut in chosen.cuts)), *args)
    for other in (placed, marked):
        assert (other.ops, other.schedules) == (planned.ops, planned.schedules)
        assert other.chosen is None
    for cut in chosen.cuts:
        file, line = cut.source.rsplit(":", 1)
        assert linecache.getline(file, int(line)).strip() == "x = jnp.tanh(x @ weight)"
        assert cut.scope == f"net/dense_{cut.visit - 1}" and str(cut) in str(planned)
    assert report(step_of(), *args, auto_partition=3).chosen == chosen


def test_a_cut_after_a_checkpointed_layer_names_the_next_layers_line():
    def layer(weight, x):
        return jnp.tanh(x @ weight)

    def model(weights, x):
        for index, weight in enumerate(weights):
            x = (jax.checkpoint(layer) if index == 1 else layer)(weight, x)
        return x

    weights, x, *_ = shapes([16] * 5, 16)
    step = jipu.value_and_grad(lambda weights, x: model(weights, x).sum(), micro_batches=4)
    cuts = report(step, weights, x, auto_partition=4).chosen.cuts
    line = f"{__file__}:{layer.__code__.co_firstlineno + 1}"
    assert [(cut.source, cut.visit) for cut in cuts] == [(line, 2), (line, 3), (line, 4)]


def partly_marked(marks):
    def model(weights, x):
        for index, weight in enumerate(weights):
            x = marks.get(index, lambda f: f)(lambda x, w: jnp.tanh(x @ w))(x, weight)
        return x

    return jipu.pipeline(model, micro_batches=8)


@pytest.mark.parametrize(
    ("marks", "ipus", "stages"),
    [
        ({3: jipu.stage(0)}, 3, [0, 0, 0, 0, 1, 2]),
        ({1: jipu.stage(1, name="early")}, 2, [0, 1, 1, 1, 1, 1]),
        ({2: jipu.stage(1), 4: jipu.stage(1)}, 3, [0, 0, 1, 1, 1, 2]),
        ({1: jipu.stage(1), 2: jipu.stage(2, ipu=0)}, 2, [0, 1, 2, 2, 2, 2]),
    ],
)
def test_marks_are_constraints(marks, ipus, stages):
    planned = report(partly_marked(marks), *shapes([64] * 7, 64), auto_partition=ipus)
    assert (matmul_stages(planned), planned.ipus) == (stages, ipus)


def test_branches_may_be_marked_out_of_order():
    def model(weights, x):
        with jipu.stage(2):
            late = x @ weights[0]
        with jipu.stage(0):
            early = x @ weights[1]
        return early @ weights[2] + late

    _, planned = check(jipu.pipeline(model, micro_batches=2), *arrays([4] * 4, 4), auto_partition=3)
    assert matmul_stages(planned) == [0, 1, 2]


def test_a_tied_weight_stays_on_one_ipu_if_copying_it_costs_more_than_balance():
    def model(tie, weights, x):
        return (x @ weights[0]) @ weights[tie] @ weights[2]

    def stages(tie):
        step = jipu.pipeline(functools.partial(model, tie), micro_batches=4)
        weights, x = shapes([512, 512, 512, 128], 4 * 8)
        return matmul_stages(report(step, weights, x, auto_partition=2, target=jipu.targets.MK2))

    assert (stages(tie=1), stages(tie=0)) == ([0, 1, 1], [0, 0, 1])


def test_loops_over_the_same_weights_are_cut_alike():
    def train_and_evaluate(weights, x):
        def once(weights, _):
            return step_of()(weights, x)

        weights, losses = jax.lax.scan(once, weights, length=2)
        features = jipu.pipeline(functools.partial(forward, ()), micro_batches=2)(weights[:4], x)
        return weights, losses, features

    _, planned = check(train_and_evaluate, *arrays(WIDTHS, 16), auto_partition=3)

    stages = matmul_stages(planned)
    assert stages[5:] == stages[:4] and set(stages) == {0, 1, 2}
    assert not any("Copied" in note for note in planned.notes), planned


def looped(weights, x):
    return jax.lax.fori_loop(0, 3, lambda _, x: x @ weights[0], x)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (step_of(), {"auto_partition": 4}, "only 2 place.*auto_partition=3 or fewer"),
        (jipu.pipeline(looped, micro_batches=2), {"auto_partition": 2}, "any other loop is one op"),
        (functools.partial(forward, ()), {"auto_partition": 2}, "has none.*jipu.pipeline"),
        (step_of((1, 2)), {"auto_partition": 2}, "marked for IPU 2.*auto_partition=3"),
        (step_of((1,)), {"auto_partition": 3}, r"too few places to cut for stage\(s\) 0, 2"),
        (partly_marked({1: jipu.stage(1, ipu=0)}), {"auto_partition": 2}, "puts it elsewhere"),
        (step_of(), {"auto_partition": 3, "target": jipu.targets.MK2}, "power of two"),
        (step_of(), {"auto_partition": 2, "replicas": 3}, "shared equally"),
        (step_of(), {"auto_partition": 2, "recompute": {5: "stage"}}, "names stage 5"),
    ],
)
def test_what_cannot_be_cut_is_refused(function, options, words):
    with pytest.raises(jipu.Error, match=f"(?s){words}") as error:
        report(function, *shapes([4] * 4, 8), **options)
    assert "tests/planner/" in str(error.value)


@pytest.mark.parametrize("count", [0, -1, True, 2.0, "2"])
def test_auto_partition_is_a_count(count):
    with pytest.raises(jipu.Error, match="auto_partition is"):
        jipu.Options(auto_partition=count)


def test_one_ipu_needs_no_cut():
    step = jipu.pipeline(lambda x: 2 * x, micro_batches=2, in_axes=0)
    _, planned = check(step, normal(0, 4, 2), auto_partition=1)
    assert (planned.ipus, planned.chosen.cuts) == (1, ())


@pytest.mark.parametrize("adapters_first", [False, True])
@pytest.mark.parametrize("style", ["added", "merged", "scanned"])
def test_a_model_that_is_called_with_adapters_on_and_off_has_no_weight_copied(
    style, adapters_first
):
    def layer(h, w, *adapter):
        if style == "merged" and adapter:
            return jnp.tanh(h @ (w + adapter[0] @ adapter[1]))
        return jnp.tanh(h @ adapter[0] @ adapter[1] + h @ w) if adapter else jnp.tanh(h @ w)

    def model(h, *layers):
        if style == "scanned":
            return jax.lax.scan(lambda h, own: (layer(h, *own), None), h, layers)[0]
        return functools.reduce(lambda h, own: layer(h, *own), zip(*layers, strict=True), h)

    def step(adapters, base, x):
        def loss(adapters, x):
            calls = (
                model(x, base, *adapters[: 2 * on]) for on in (adapters_first, not adapters_first)
            )
            return jnp.mean(jnp.subtract(*calls) ** 2)

        return jipu.grad(loss, micro_batches=4)(adapters, x)

    def layers(*shape):
        stack, one = (jax.ShapeDtypeStruct(s, "float32") for s in ((8, *shape), shape))
        return stack if style == "scanned" else [one] * 8

    args = (layers(256, 4), layers(4, 256)), layers(256, 256), shapes([256], 1024)[1]
    planned = report(step, *args, auto_partition=4, working_copies=False)

    assert not any("Copied" in note for note in planned.notes)
    assert len({scan.mark for scan in planned.chosen.scans}) == (style == "scanned")
    assert max(memory.by_category["weights"] for memory in planned.memory) < 4 * 4 * 256**2


def test_a_deep_model_is_balanced_although_each_stage_tries_only_some_cuts(monkeypatch):
    monkeypatch.setattr(propose, "_WINDOW", 4)
    args = shapes([512] * 4 + [64] * 21, 8 * 512)
    narrow = report(step_of(), *args, auto_partition=4, target=chip(4 << 20))
    monkeypatch.undo()

    assert (
        narrow.seconds == report(step_of(), *args, auto_partition=4, target=chip(4 << 20)).seconds
    )
