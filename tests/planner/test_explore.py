"""`explore`."""

import dataclasses
import functools
import io
import itertools

import jax
import pytest
from jax.sharding import NamedSharding

import jipu
from jipu.mesh.grid import auto_mesh
from jipu.planner import layouts
from tests.mesh import models
from tests.oracle import assert_close, compilations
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
        found = explore(step_of(), *WIDE, ipus=4, target=with_room(5e9))
    assert not compiled
    return found


def test_the_reports_fit_come_fastest_first_and_are_reproduced_by_their_options():
    found = cramped()

    assert len(found) > 3 and all(each.fits and each.ipus == 4 for each in found)
    assert [each.seconds for each in found] == sorted(each.seconds for each in found)
    assert len({(r.replicas, r.schedule.name, r.seconds, r.memory) for r in found}) == len(found)
    assert any(other.share > 1 and not other.is_planned for other in found.others)
    for each in found[0], found[-1]:
        assert jipu.jit(step_of(), each.options).report(*WIDE) == each


def test_no_layout_that_fits_is_faster_than_the_first():
    choices = itertools.product([1, 2, 4], ["1f1b", "zero_bubble", "zero_bubble_v"])
    plain = functools.partial(report, step_of(), *WIDE, target=with_room(5e9), recompute="none")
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

    assert len(str(found).splitlines()) == len(found) + 3
    assert tags.count("tr") == len(found) + 1 and tags.count("circle") >= len(found)
    assert "limit 4.7 GiB" in page.text and "need too much memory" in page.text


def test_where_nothing_fits_it_shows_the_closest():
    found = explore(step_of(), *WIDE, ipus=2, target=with_room(1e8))

    assert list(found) == [] and not found.closest.fits
    assert "No layout fits 2 devices" in str(found) and Page(found._repr_html_()).text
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
