"""The mesh in a report."""

import json

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

import jipu
from tests.mesh import models
from tests.report.samples import Page, training


def report_on(mesh):
    gradients = jipu.value_and_grad(models.loss_with(models.mlp), micro_batches=4)
    return jipu.jit(gradients, jipu.Options(mesh=mesh)).report(models.parameters(), models.tokens())


def test_the_groups_are_the_devices_that_run_each_stage(tmp_path):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2, 2), ("replica", "model", "stage"))
    report = report_on(mesh)
    report.save(tmp_path / "report.json")
    second = jipu.jit(jipu.stage(1)(lambda x: x + 1), jipu.Options(mesh=mesh))(np.ones(2048))

    assert json.loads((tmp_path / "report.json").read_text())["mesh"] == {
        "axes": [["replica", 2], ["model", 2], ["stage", 2]],
        "groups": [[[0, 2], [4, 6]], [[1, 3], [5, 7]]],
        "is_abstract": False,
    }
    assert sorted(device.id for device in second.devices()) == [1, 3, 5, 7]
    for text in str(report), Page(report._repr_html_()).text:
        assert "replica 2 x model 2 x stage 2" in text and "1, 3 | 5, 7" in text


def test_a_large_abstract_mesh_is_drawn_in_blocks():
    report = report_on(AbstractMesh((4, 2, 512), ("stage", "replica", "model")))

    assert "Abstract mesh" in str(report) and "3072-3583 | 3584-4095" in str(report)
    assert "devices 512-1023" in Page(report._repr_html_()).text
    assert len(report._repr_html_()) < 100_000


def test_without_a_mesh_there_is_none():
    assert training().mesh is None and "Mesh" not in str(training())
