"""Marked functions, methods and module instances behave as the originals do."""

import copy
import functools
import pickle
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen

import jipu
from tests.frameworks.available import needs_nnx, nnx
from tests.frontend import models
from tests.frontend.placement import X, looped, places, run
from tests.oracle import assert_close, check, device_ids, normal

each_style = pytest.mark.parametrize("layer", models.LAYERS)
W = jnp.array([2.0, 3.0])


def paths(tree):
    return [path for path, _ in jax.tree.leaves_with_path(tree)]


@each_style
def test_a_marked_instance_is_a_new_value_with_the_same_leaves_and_attributes(layer):
    original = layer(W)
    marked = jipu.stage(1, name="top")(original)
    assert repr(marked).startswith("stage(1, name='top')(") and "stage" not in repr(original)
    assert isinstance(marked, layer) and marked.w is original.w
    assert (type(marked).__name__, marked.__doc__) == (layer.__name__, "Scales.")
    assert paths(marked) == paths(original)
    assert places(run(lambda x: marked(original(x)))) == [(0, 0), (1, 1)]


@each_style
def test_an_instance_keeps_its_mark_through_copies(layer):
    marked = jipu.stage(1)(layer(W))
    copies = [
        copy.copy(marked),
        copy.deepcopy(marked),
        pickle.loads(pickle.dumps(marked)),
        jax.tree.map(lambda leaf: leaf, marked),
    ]
    assert all(type(each) is type(marked) for each in copies)
    assert places(run(lambda x: [each(x) for each in copies])) == [(1, 1)] * 4


@each_style
def test_an_instance_is_marked_once_until_its_stages_are_removed(layer):
    marked = jipu.stage(1)(layer(W))
    with pytest.raises(jipu.Error, match=r"already marked stage\(1\)"):
        jipu.stage(2)(marked)
    removed = jipu.remove_stages(marked)
    again = copy.deepcopy(jipu.stage(2)(removed))
    assert paths(removed) == paths(again) == paths(marked)
    assert places(run(lambda x: again(marked(removed(x))))) == [(0, 0), (1, 1), (2, 2)]


def test_a_marked_function_keeps_its_name_docstring_and_attributes():
    marked = jipu.stage(ipu=1, sticky=True)(models.double)
    marked.note = "added"
    for each in (marked, copy.copy(marked), copy.deepcopy(marked)):
        assert (each.__name__, each.__doc__) == ("double", "Doubles.")
        assert (each.cost, each.note) == (7, "added")
        assert repr(each) == f"stage(ipu=1, sticky=True)({models.double!r})"
        assert each == marked and hash(each) == hash(marked)
    assert places(run(copy.deepcopy(marked))) == [(1, 1)]


def test_marks_and_jitted_functions_pickle_into_another_process():
    jitted = jipu.jit(jipu.stage(1)(models.double), jipu.Options(schedule="gpipe"))
    assert repr(jitted) == f"jipu.jit(stage(1)({models.double!r}), Options(schedule='gpipe'))"
    values = [jipu.stage(1)(layer(W)) for layer in models.LAYERS]
    values += [jipu.stage(1)(models.double), models.decorated, jitted]
    script = """
import pickle, sys, jax.numpy as jnp, jipu
for value in pickle.load(sys.stdin.buffer):
    step = value if hasattr(value, "report") else jipu.jit(value)
    (op,) = [op for op in step.report(jnp.ones(2)).ops if op.primitive == "mul"]
    print(op.ipu, step(jnp.ones(2)).tolist())
"""
    child = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(values),
        capture_output=True,
        cwd=Path(__file__).parents[2],
        timeout=120,
    )
    expected = [f"1 {value(jnp.ones(2)).tolist()}" for value in values]
    assert child.stdout.decode().splitlines() == expected, child.stderr.decode()


def test_a_parent_shows_the_marks_of_its_layers():
    class Parent(linen.Module):
        child: linen.Module

    layer = jipu.stage(1)(models.EquinoxLayer(W))
    activation = eqx.nn.Lambda(jipu.stage(2)(models.double))
    shown = repr(eqx.nn.Sequential([layer, activation]))
    assert "stage(1)(EquinoxLayer(w=f32[2]))" in shown and "stage(2)(<function double" in shown
    assert "stage(1)(Dense(" in repr(Parent(jipu.stage(1)(linen.Dense(2))))


def test_an_equinox_checkpoint_loads_with_or_without_marks(tmp_path):
    def model(seed):
        return eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(seed))

    def mark(mlp):
        return eqx.tree_at(lambda m: m.layers[1], mlp, replace_fn=jipu.stage(1))

    eqx.tree_serialise_leaves(tmp_path / "plain", model(0))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "plain", mark(model(1)))
    assert places(run(jax.vmap(loaded)), "dot_general") == [(0, 0), (1, 1)]
    eqx.tree_serialise_leaves(tmp_path / "marked", loaded)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "marked", model(2)), model(0))


@pytest.mark.parametrize("layer", [models.EquinoxLayer, *models.NNX, models.DataclassLayer])
def test_marked_instances_train_on_their_devices(layer):
    def loss(layers, x):
        return jnp.sum(layers[1](jnp.sin(layers[0](x))))

    layers = [jipu.stage(i)(layer(W + i)) for i in range(2)]
    (_, gradients), _ = check(jipu.value_and_grad(loss, micro_batches=2), layers, X)
    assert [device_ids(leaf) for leaf in jax.tree.leaves(gradients)] == [[0], [1]]


def test_linen_layers_keep_their_names_and_scopes_however_they_are_marked():
    def net(mark):
        class Net(linen.Module):
            first: linen.Module

            def setup(self):
                self.second = mark(2)(linen.Dense(2))

            @mark(4)
            def last(self, x):
                return x @ jnp.ones((2, 2))

            @linen.compact
            def __call__(self, x):
                return self.last(mark(3)(linen.Dense(2))(self.second(self.first(x))))

        return Net(mark(1)(linen.Dense(2)))

    marked, plain = net(jipu.stage), net(lambda _: lambda layer: layer)
    params = marked.init(jax.random.key(0), X)
    assert_close(params, plain.init(jax.random.key(0), X))
    report = run(functools.partial(marked.apply, params))
    assert [(op.ipu, op.scope) for op in report.ops if op.primitive == "dot_general"] == [
        (1, "Net/first"),
        (2, "Net/second"),
        (3, "Net/Dense_0"),
        (4, "Net/Net.last"),
    ]
    twice = functools.partial(jipu.remove_stages(marked).apply, params, method=lambda m, x: m(m(x)))
    assert {op.ipu for op in run(twice).ops} == {0}


@needs_nnx
def test_a_marked_nnx_layer_shares_its_variables_and_survives_split_and_merge():
    class NoPytree(nnx.Module, pytree=False):
        def __call__(self, x):
            return x * 2

    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    marked = jipu.stage(1)(norm)
    marked(X)
    assert_close(norm.mean[...], 0.01 * X.mean(0))
    model = nnx.Sequential(jipu.stage(1)(models.NnxLayer(W)), jipu.stage(2)(NoPytree()))
    assert "stage(1)(NnxLayer(" in repr(model)
    assert places(run(nnx.merge(*nnx.split(model)))) == [(1, 1), (2, 2)]
    assert places(run(jipu.remove_stages(model))) == [(0, 0), (0, 0)]
    assert places(run(model)) == [(1, 1), (2, 2)]


def test_every_kind_of_function_can_be_marked():
    @jipu.stage(1)
    @jax.custom_jvp
    def custom(x):
        return x * 2

    custom.defjvp(lambda primals, tangents: (custom(*primals), tangents[0] * 2))

    class Holder:
        bound = jipu.stage(2)(models.PlainLayer(W).__call__)

        @jipu.stage(3)
        @staticmethod
        def static(x):
            return x * 2

        @jipu.stage(4)
        @classmethod
        def of_class(cls, x):
            return x * 2

    partial = jipu.stage(7)(jax.tree_util.Partial(jnp.multiply, W))
    assert jax.tree.leaves(partial) == [W]
    chain = [custom, Holder().bound, Holder().static, Holder().of_class]
    chain += [jipu.stage(5)(jax.jit(models.double)), jipu.stage(6)(eqx.filter_jit(models.double))]
    chain += [partial, jipu.stage(8)(functools.partial(jnp.multiply, 2.0))]
    report = run(lambda x: functools.reduce(lambda h, f: f(h), chain, x))
    assert places(report) == [(i, i) for i in range(1, 9)]


def test_marking_twice_names_the_first_mark():
    class Equinox(eqx.Module):
        @jipu.stage(1)
        def __call__(self, x): ...

        @jipu.stage(1)
        def method(self, x): ...

    class Linen(linen.Module):
        @jipu.stage(1)
        def __call__(self, x): ...

    class Plain:
        method = models.decorated

    for marked in (models.decorated, Equinox(), Equinox().method, Linen(), Plain().method):
        with pytest.raises(jipu.Error, match=rf"(?s)already marked stage\(1\).*{__file__}"):
            jipu.stage(2)(marked)


def test_what_cannot_be_marked_is_refused_with_other_ways():
    class Final(models.PlainLayer):
        def __init_subclass__(cls):
            raise TypeError("Final is final")

    def generator(x):
        yield x

    for target in (Final(W), generator, {"w": W}, W, None, property(models.double)):
        with pytest.raises(jipu.Error, match=rf"(?s){__file__}.*`with jipu.stage.*place"):
            jipu.stage(1)(target)
    with pytest.raises(jipu.Error, match="is a class"):
        jipu.stage(1)(models.PlainLayer)
    with pytest.raises(jipu.Error, match="not callable"):
        jipu.remove_stages(3)


def test_removing_a_functions_stages_reaches_into_a_jit_that_was_traced_earlier():
    @jax.jit
    def inner(x):
        jipu.stage(1).begin()
        return jipu.stage(2)(models.double)(x * 2)

    assert places(run(inner)) == [(1, 1), (2, 2)]
    removed = jipu.remove_stages(inner)
    assert places(run(removed)) == [(0, 0), (0, 0)]
    assert places(run(jipu.stage(3)(removed))) == [(3, 3), (3, 3)]
    assert places(run(lambda x: models.decorated(removed(x)))) == [(0, 0), (0, 0), (1, 1)]


def test_removal_covers_every_method_and_spares_marks_that_come_later():
    class Model:
        def __init__(self):
            self.layers = {"a": [models.PlainLayer(W)], "f": jipu.stage(2)(models.double)}
            self.layers["a"][0].parent = self

        def __call__(self, x):
            with jipu.stage(1):
                x = x * 2
            return self.layers["f"](self.layers["a"][0](x))

        @jipu.stage(1)
        def encode(self, x):
            return x * 2

    original = Model()
    removed = jipu.remove_stages(original)
    assert places(run(lambda x: removed(removed.encode(x)))) == [(0, 0)] * 4
    removed.layers["a"][0] = jipu.stage(1)(removed.layers["a"][0])
    removed.layers["f"] = jipu.stage(3)(removed.layers["f"])
    assert places(run(lambda x: removed(x))) == [(0, 0), (1, 1), (3, 3)]
    assert places(run(original)) == [(1, 1), (1, 1), (2, 2)]


def test_sticky_groups_of_layers_can_be_unmarked_and_marked_again():
    class Group(eqx.Module):
        layers: dict

        def __call__(self, x):
            for name, layer in self.layers.items():
                with jax.named_scope(name):
                    x = layer(x)
            return x

    def group():
        return Group({name: models.EquinoxLayer(normal(0, 2)) for name in "xyz"})

    def mark(model):
        second, last = jipu.stage(ipu=1, sticky=True), jipu.stage(ipu=2, sticky=True)
        model = eqx.tree_at(lambda m: m.layers["b1"].layers["y"], model, replace_fn=second)
        return eqx.tree_at(lambda m: m.layers["b2"], model, replace_fn=last)

    def layout(model):
        _, report = check(lambda model, x: looped(model)(x), model, X)
        ops = [op for op in report.ops if op.primitive == "mul"]
        assert [op.scope for op in ops] == [f"{b}/{name}" for b in ("b1", "b2") for name in "xyz"]
        return [op.ipu for op in ops], report.pipelined

    marked = mark(Group({"b1": group(), "b2": group()}))
    assert layout(marked) == ([0, 1, 1, 2, 2, 2], True)
    removed = jipu.remove_stages(marked)
    assert layout(removed) == ([0] * 6, False) and "stage(" not in repr(removed)
    assert layout(mark(removed)) == layout(marked)
