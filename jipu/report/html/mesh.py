"""Draws the mesh, with a row of devices for each IPU and a block for each replica."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from markupsafe import Markup

from jipu.options import REPLICA_AXIS, STAGE_AXIS
from jipu.report.html import chart
from jipu.report.html.chart import RowLayout, box, clipped, faint, label
from jipu.report.html.markup import folded, remark, section, table
from jipu.report.html.style import GREY, HEAT
from jipu.report.records import MeshRecord
from jipu.report.step import StepRecord
from jipu.report.text import counted, format_ranges

_STAGES_WIDTH, _WIDEST_CELL, _GAP = 130, 44, 10
# Beyond these, a block stands for all its devices, and a row for all its replicas.
_MOST_DEVICES, _MOST_REPLICAS = 1024, 16


def mesh_section(report: StepRecord) -> Markup | None:
    if (mesh := report.mesh) is None:
        return None
    stages = [[s.id for s in report.stages if s.ipu == ipu] for ipu in range(len(mesh.groups))]
    rows = (
        (ipu, format_ranges(stages[ipu]), " | ".join(map(format_ranges, group)))
        for ipu, group in enumerate(mesh.groups)
    )
    return section(
        "Mesh",
        None,
        remark(_summary(mesh, report.unit)),
        _diagram(mesh, stages, report.unit),
        folded("Devices as a table", table((report.unit, "stages", "devices, by replica"), rows)),
    )


def _summary(mesh: MeshRecord, unit: str) -> str:
    inner = [name for name, _ in mesh.axes if name not in (STAGE_AXIS, REPLICA_AXIS)]
    text = f"{mesh.shape}. Each {unit} is a row of devices."
    if inner:
        shards = counted(len(mesh.groups[0][0]), "device")
        text += f" A micro-batch is shared by {shards}, along {' and '.join(inner)}."
    return text + " The mesh is abstract, so its devices are numbered in order." * mesh.is_abstract


def _diagram(mesh: MeshRecord, stages: Sequence[Sequence[int]], unit: str) -> Markup:
    groups: Sequence[Sequence[Sequence[int]]] = mesh.groups
    if is_merged := len(groups[0]) > _MOST_REPLICAS:
        groups = [[[device for block in group for device in block]] for group in groups]
    blocks, shards = len(groups[0]), len(groups[0][0])
    room = chart.FULL_WIDTH - chart.LEFT - _STAGES_WIDTH
    pitch = min(room / blocks, shards * _WIDEST_CELL + _GAP)
    rows = RowLayout(len(groups), top=18.0 if blocks > 1 else 2.0)
    is_fine = not is_merged and len(groups) * blocks * shards <= _MOST_DEVICES
    parts = []
    for number in range(blocks if blocks > 1 else 0):
        name = f"replica {number}" if pitch > 64 else str(number)
        parts.append(faint(chart.LEFT + number * pitch + (pitch - _GAP) / 2, 11, name, "middle"))
    for ipu, group in enumerate(groups):
        for number, devices in enumerate(group):
            cells = [[each] for each in devices] if is_fine and pitch > 8 * shards else [devices]
            x, colour = chart.LEFT + number * pitch, HEAT if stages[ipu] else GREY
            parts += _block(x, rows.y(ipu), pitch - _GAP, rows.height, cells, colour)
        if rows.pitch > 12:
            noun = "stages" if stages[ipu][1:] else "stage"
            text = f"{noun} {format_ranges(stages[ipu])}" if stages[ipu] else "no stage"
            x, y = chart.LEFT + blocks * pitch, rows.y(ipu) + rows.height / 2 + 4
            parts.append(faint(x, y, clipped(text, _STAGES_WIDTH)))
    description = f"The devices of each {unit}"
    return chart.canvas(chart.FULL_WIDTH, rows.bottom + 2, description, rows.names(unit), parts)


def _block(
    x: float, y: float, width: float, height: float, cells: Sequence[Sequence[int]], colour: str
) -> Iterator[Markup]:
    each = width / len(cells)
    for number, devices in enumerate(cells):
        text, left = format_ranges(devices), x + number * each
        tip = f"device{'s' * (len(devices) > 1)} {text}"
        yield box(left, y, each - 2, height, tip, rx=3, fill=colour, opacity=0.3)
        if height > 11 and len(text) * chart.CHARACTER_WIDTH < each:
            yield label(left + each / 2 - 1, y + height / 2 + 4, text, "middle")
