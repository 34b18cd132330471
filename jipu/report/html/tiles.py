"""Draws a heat map of tile memory: a grid for each of a few IPUs, or a strip for each of many."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup

from jipu.report.html import chart
from jipu.report.html.chart import RowLayout, Scale, faint, key, label
from jipu.report.html.markup import join, number, remark, tag
from jipu.report.html.style import HEAT, RED
from jipu.report.memory import MemoryRecord
from jipu.report.text import format_bytes, format_share

_MOST_DICE = 8
_GAP, _HEADING = 20, 20
_MOST_CELLS = 2048  # for one IPU; beyond that a cell shows the fullest of several tiles


class _Shade(NamedTuple):
    most: float  # bytes
    colour: str
    opacity: float


def heat_map(memories: Sequence[MemoryRecord]) -> Markup:
    capacity, count = memories[0].bytes_per_tile or 0, len(memories[0].tiles)
    shades = _shades([size for memory in memories for size in set(memory.tiles)], capacity)
    bounds, stride = [shade.most for shade in shades], math.ceil(count / _MOST_CELLS)
    cells = [
        [
            shades[bisect.bisect_left(bounds, max(memory.tiles[i : i + stride]))]
            for i in range(0, count, stride)
        ]
        for memory in memories
    ]
    height, marks = (_dice if len(memories) <= _MOST_DICE else _strips)(memories, cells)
    keys = (
        key(shade.colour, f"≤ {format_bytes(shade.most)}", shade.opacity)
        for shade in sorted({shade for own in cells for shade in own})
    )
    red = "; red ones need more" if bounds[-1] > capacity else ""
    return join(
        tag("h4", "Tiles"),
        remark(
            f"Bytes on each of an IPU's {count:,} tiles, at its peak. "
            f"A tile holds {format_bytes(capacity)}{red}."
        ),
        chart.canvas(chart.FULL_WIDTH, height, "The modelled bytes on each tile", marks),
        chart.legend(keys),
    )


def _shades(sizes: Sequence[int], capacity: int) -> list[_Shade]:
    """Returns evenly spaced shades, first for the sizes that fit and then for those that do not."""
    shades = []
    for colour, steps, palest, group in (
        (HEAT, 5, 0.25, [size for size in sizes if size <= capacity]),
        (RED, 3, 0.55, [size for size in sizes if size > capacity]),
    ):
        low, high = min(group, default=0), max(group, default=0)
        for step in range(1, steps + 1) if group else ():
            opacity = palest + (1 - palest) * (step - 1) / (steps - 1)
            shades.append(_Shade(low + (high - low) * step / steps, colour, opacity))
    return shades


def _dice(
    memories: Sequence[MemoryRecord], cells: list[list[_Shade]]
) -> tuple[float, list[Markup]]:
    count, across = (
        len(cells[0]),
        2 if len(memories) <= 2 else 3 if len(memories) in (3, 5, 6) else 4,
    )
    width = (chart.FULL_WIDTH + _GAP) / across - _GAP
    columns = min(count, 2 ** math.ceil(math.log2(2 * count) / 2))
    size = min(16.0, math.floor(width / columns * 4) / 4)
    pitch = _HEADING + math.ceil(count / columns) * size + 8
    marks, lines = [], []
    for place, (memory, own) in enumerate(zip(memories, cells, strict=True)):
        x, y = place % across * (width + _GAP), place // across * pitch + _HEADING
        share = format_share(memory.max_tile / (memory.bytes_per_tile or 1))
        paint = {} if memory.fits else {"fill": RED}
        marks.append(label(x, y - 6, f"IPU {memory.ipu}", font_weight=600, **paint))
        marks.append(faint(x + 44, y - 6, f"fullest tile {share}"))
        for row, start in enumerate(range(0, count, columns)):
            lines.append((x, y + (row + 0.5) * size, own[start : start + columns]))
    # A dashed stroke separates the tiles, without an element for each.
    drawn = _lines(lines, size, stroke_width=size - 1, stroke_dasharray=f"{size - 1} 1")
    return math.ceil(len(memories) / across) * pitch, [*marks, *drawn]


def _strips(
    memories: Sequence[MemoryRecord], cells: list[list[_Shade]]
) -> tuple[float, list[Markup]]:
    rows = RowLayout(len(memories))
    scale = Scale(len(memories[0].tiles), chart.LEFT, chart.FULL_WIDTH - chart.RIGHT)
    lines = [(scale.start, rows.y(row) + rows.height / 2, own) for row, own in enumerate(cells)]
    drawn = _lines(lines, (scale.end - scale.start) / len(cells[0]), stroke_width=rows.height)
    axis = chart.x_axis(scale, chart.count_ticks, rows.bottom, "tile")
    return rows.bottom + chart.AXIS_HEIGHT, [*rows.names("IPU"), *drawn, *axis]


def _lines(
    lines: Sequence[tuple[float, float, list[_Shade]]], size: float, **stroke: object
) -> Iterator[Markup]:
    """Draws rows of cells that are `size` wide, with one stroke for each run of equal cells."""
    strokes = defaultdict(list)
    for x, y, cells in lines:
        for shade, alike in itertools.groupby(cells):
            length = size * len(list(alike))
            strokes[shade].append(f"M{number(x)} {number(y)}h{number(length)}")
            x += length
    for shade, each in strokes.items():
        yield tag("path", d="".join(each), stroke=shade.colour, opacity=shade.opacity, **stroke)
