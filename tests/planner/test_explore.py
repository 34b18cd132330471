"""`explore`."""

import dataclasses
import functools
import io
import itertools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding

import jipu
from jipu.mesh.grid import auto_mesh
from jipu.planner import layouts
from jipu.planner.meshes import checked_axes, mesh_shapes
from tests.mesh import models
from tests.oracle import assert_close, compilations, normal
from tests.planner.chains import arrays, report, shapes, step_of
from tests.report.samples import Page

H100 = jipu.targets.H100
WIDE = shapes([8192] * 7, 8 * 4096)


def explore(function, *args, ipus=None, target=H100, **options):
    return jipu.jit(function, jipu.Options(target=target, **options)).explore(*args, ipus=ipus)


def with_room(size):
    return dataclasses.replace(H100, bytes_per_tile=size, memory_fraction=1)


@functools.cache
def cramped():
    with compilations() as compiled:
        found = explore(step_of(), *WIDE, ipus=4, target=with_room(4.5e9))
    assert not compiled
    return found


def test_the_reports_fit_come_fastest_first_and_are_reproduced_by_their_options():
    found = cramped()

    assert len(found) > 3 and all(each.fits and each.ipus == 4 for each in found)
    assert [each.seconds for each in found] == sorted(each.seconds for each in found)
    assert len({(r.replicas, r.schedule.name, r.seconds, r.memory) for r in found}) == len(found)
    assert any(other.share > 1 and not other.is_planned for other in found.others)
    for each in found:
        assert jipu.jit(step_of(), each.options).report(*WIDE) == each


def test_no_layout_that_fits_is_faster_than_the_first():
    choices = itertools.product([1, 2, 4], ["1f1b", "zero_bubble", "zero_bubble_v"])
    plain = functools.partial(report, step_of(), *WIDE, target=with_room(4.5e9), recompute="none")
    reports = [
        plain(auto_partition=n, replicas=4 // n, schedule=schedule)
        for n, schedule in choices
        if n == 2 or schedule != "zero_bubble_v"
    ]

    assert not all(each.fits for each in reports)
    assert cramped()[0].seconds <= 1.005 * min(each.seconds for each in reports if each.fits)


def test_it_draws_as_a_table_and_a_chart(tmp_path):
    found = cramped()
    found.save(tmp_path / "layouts.html")
    page = Page((tmp_path / "layouts.html").read_text("utf-8"))
    tags = [tag for tag, _ in page.elements]

    assert len(str(found).splitlines()) == len(found) + 6
    assert tags.count("tr") == len(found) + 1 and tags.count("circle") >= len(found)
    assert "limit 4.2 GiB" in page.text and "need too much memory" in page.text


def test_where_nothing_fits_it_shows_the_closest():
    found = explore(step_of(), *WIDE, ipus=2, target=with_room(1e8))

    assert list(found) == [] and not found.closest.fits
    assert "No layout fits 2 GPUs" in str(found) and Page(found._repr_html_()).text
    with pytest.raises(IndexError, match="The closest needs"):
        found[0]


def test_options_and_marks_that_are_given_stay():
    found = explore(step_of((2,)), *WIDE, ipus=4, schedule="gpipe", recompute="elementwise")
    chosen = {(r.schedule.name, r.options.recompute, r.replicas) for r in found}

    assert chosen == {("gpipe", "elementwise", 2)}
    with pytest.raises(jipu.Error, match="No layout of 6 devices suits"):
        explore(step_of(), *WIDE, ipus=6, replicas=4)
    with pytest.raises(jipu.Error, match="is marked for IPU"):
        explore(step_of((1, 2)), *WIDE, ipus=2)
    with pytest.raises(jipu.Error, match="ipus is 0"):
        explore(step_of(), *WIDE, ipus=0)


def test_its_choice_runs_and_it_shows_progress(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(layouts, "_SECONDS_BEFORE_BAR", 0)
    args = arrays([8] * 3, 8)
    best = explore(step_of(), *args, ipus=2, recompute="none")[0]

    assert "estimating" in terminal.getvalue()
    assert_close(jipu.jit(step_of(), best.options)(*args), jax.jit(step_of())(*args))


def test_with_a_mesh_it_chooses_within_the_mesh():
    mesh = auto_mesh({"stage": 2, "model": 2})
    params = {
        name: jax.ShapeDtypeStruct(
            w.shape, w.dtype, sharding=NamedSharding(mesh, models.TENSOR[name])
        )
        for name, w in models.parameters().items()
    }
    gradients = jipu.value_and_grad(models.loss_with(models.mlp), micro_batches=4)
    found = explore(gradients, params, models.tokens(), mesh=mesh, recompute="none")

    assert {each.mesh.shape for each in found} == {"stage 2 x model 2"}
    again = jipu.jit(gradients, found[0].options).report(params, models.tokens())
    assert (again.seconds, again.schedule) == (found[0].seconds, found[0].schedule)
    with pytest.raises(jipu.Error, match="has 4 devices"):
        explore(gradients, params, models.tokens(), mesh=mesh, ipus=8)


def sharded_step(weights, x, micro_batches=2):
    def layer(h, w):
        wide = jax.lax.with_sharding_constraint(jnp.tanh(h @ w[0]), jax.P("data", "model"))
        return h + wide @ w[1], None

    def loss(weights, x):
        return jnp.mean(jax.lax.scan(layer, x, weights)[0] ** 2)

    gradients = jipu.grad(loss, micro_batches=micro_batches)(weights, x)
    return jax.tree.map(jnp.subtract, weights, gradients)


def on_a_mesh(options):
    specs = (jax.P(None, None, "model"), jax.P(None, "model")), jax.P("data")
    return jipu.jit(sharded_step, options, in_shardings=specs, static_argnames="micro_batches")


def test_the_first_mesh_and_arguments_are_within_two_percent_of_an_exhaustive_search():
    stack, x = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((4, 8192, 8192), (16384, 8192)))
    options = jipu.Options(
        target=dataclasses.replace(H100, devices_per_host=2), schedule="1f1b", recompute="none"
    )
    search = {"mesh_axes": ("data", "model"), "vary": {"micro_batches": [2, 8]}}
    found = on_a_mesh(options).explore((stack, stack), x, ipus=4, **search)

    def seconds(stage, model, count):
        mesh = auto_mesh({"stage": stage, "data": 4 // (stage * model), "model": model})
        step = on_a_mesh(dataclasses.replace(options, mesh=mesh, auto_partition=stage))
        return step.report((stack, stack), x, micro_batches=count).seconds

    shapes = (1, 1), (1, 2), (2, 1), (2, 2), (4, 1)
    assert found[0].seconds <= 1.02 * min(seconds(*s, n) for s in shapes for n in (2, 8))
    assert max(each.options.mesh.shape["model"] for each in (*found, *found.others)) == 2
    for each in found[0], found[-1]:
        assert on_a_mesh(each.options).report((stack, stack), x, **each.arguments) == each
    assert "IPU" not in str(found) + Page(found._repr_html_()).text


def test_the_printed_mesh_and_options_can_be_pasted_and_run():
    args = (normal(0, 2, 8, 8), normal(1, 2, 8, 8)), normal(2, 8, 8)
    given = jipu.Options(target=H100, schedule="1f1b", recompute="none")
    found = on_a_mesh(given).explore(
        *args, ipus=4, mesh_axes={"stage": 2, "data": None, "model": 2}
    )
    exec(str(found).partition("To use the first:")[2], names := {**globals(), "options": given})

    assert names["options"] == found[0].options
    with jax.set_mesh(found[0].options.mesh):
        expected = jax.jit(sharded_step)(*args)
    assert_close(on_a_mesh(names["options"])(*args), expected)


def test_tensor_axes_come_last_and_leave_their_host_only_if_told_to():
    def meshes(axes):
        options = jipu.Options(target=H100, auto_partition=2)
        return list(mesh_shapes(checked_axes(axes, options), 64, {"data"}, options))

    assert [tuple(each.values()) for each in meshes(("model", "data"))] == [
        (2, 32 // n, n) for n in (8, 4, 2, 1)
    ]
    assert meshes({"model": [16], "data": None}) == [{"stage": 2, "data": 2, "model": 16}]


@pytest.mark.parametrize(
    ("search", "words"),
    [
        ({"mesh_axes": "data"}, "mesh_axes is 'data'"),
        ({"mesh_axes": {"data": [0], "model": None}}, "axis 'data' is 0"),
        ({"mesh_axes": {"data": [3], "model": None}}, "No mesh of 4 devices"),
        ({"vary": {"layers": [1]}}, "static_argnames"),
        ({"vary": {"micro_batches": 4}}, "vary is"),
        ({"vary": {"micro_batches": [[4]]}}, "hashed"),
        ({"vary": {"micro_batches": range(1, 10**9)}}, "at most 64"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(search, words):
    stack, x = (jax.ShapeDtypeStruct(s, "float32") for s in ((2, 8, 8), (8, 8)))
    with pytest.raises(jipu.Error, match=words):
        on_a_mesh(jipu.Options(target=H100)).explore((stack, stack), x, ipus=4, **search)


def test_the_interleaved_schedule_gives_each_ipu_two_stages():
    args = arrays([8] * 5, 8)
    step = jipu.jit(step_of(), jipu.Options(auto_partition=2, schedule="interleaved"))

    assert [stage.ipu for stage in step.report(*args).stages] == [0, 1, 0, 1]
    assert_close(step(*args), jax.jit(step_of())(*args))
    assert "interleaved" in {each.options.schedule for each in (*cramped(), *cramped().others)}
