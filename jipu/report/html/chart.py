"""Provides what the charts share: a canvas, labels, scales, axes and legends.

They are drawn with SVG attributes alone, so they look the same where a host strips the CSS.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from jipu.report.html.markup import number, tag
from jipu.report.html.style import GREY

FULL_WIDTH, HALF_WIDTH = 920, 448
LEFT, RIGHT = 58, 26  # margins: for the rows' names, and for half of the last tick's label
AXIS_HEIGHT = 38
CHARACTER_WIDTH = 6.4

_BYTE_UNITS = (("TiB", 2.0**40), ("GiB", 2.0**30), ("MiB", 2.0**20), ("KiB", 2.0**10), ("B", 1.0))
_TIME_UNITS = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9))

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Scale:
    """Maps values between 0 and `limit` to coordinates between `start` and `end`."""

    limit: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return self.start + self.length(value)

    def length(self, value: float) -> float:
        return (self.end - self.start) * value / (self.limit or 1)


@dataclass(frozen=True)
class RowLayout:
    """Lays out a row for each IPU. The more there are, the thinner they get."""

    count: int
    top: float = 2.0

    @property
    def pitch(self) -> int:
        return max(6, min(28, 320 // max(1, self.count)))

    @property
    def height(self) -> float:
        return self.pitch - (4.0 if self.pitch > 14 else 1.0)

    @property
    def bottom(self) -> float:
        return self.y(self.count)

    def y(self, row: int) -> float:
        return self.top + row * self.pitch

    def names(self, unit: str) -> Iterator[Markup]:
        for row in range(0, self.count, 1 if self.pitch > 12 else 4):
            name = f"{unit.split()[-1]} {row}"  # the margin has room for one word
            yield label(LEFT - 8, self.y(row) + self.height / 2 + 4, name, anchor="end")


def canvas(width: float, height: float, description: str, *children: Any) -> Markup:
    svg = tag(
        "svg",
        *children,
        viewBox=f"0 0 {number(width)} {number(height)}",
        width=width,
        role="img",
        aria_label=description,
        font_size=11,
        fill="currentColor",
    )
    # An untrusted notebook drops SVG tags and keeps their text, which this size then hides.
    return tag("div", svg, class_="jipu-scroll", style="font-size:0px")


def label(x: float, y: float, text: str, anchor: str | None = None, **more: Any) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor, **more)


def faint(x: float, y: float, text: str, anchor: str | None = None, **more: Any) -> Markup:
    return label(x, y, text, anchor, opacity=0.7, **more)


def box(x: float, y: float, width: float, height: float, tip: str = "", **more: Any) -> Markup:
    title = tag("title", tip) if tip else None
    return tag("rect", title, x=x, y=y, width=width, height=height, **more)


def boxes(rectangles: Iterable[Sequence[float]], **more: Any) -> Markup:
    """Draws many `(x, y, width, height)` rectangles as one path, which takes far fewer bytes."""
    numbers = (map(number, rectangle) for rectangle in rectangles)
    outline = "".join(f"M{x} {y}h{w}v{h}h-{w}z" for x, y, w, h in numbers)
    return tag("path", d=outline, **more) if outline else Markup()


def line(x1: float, y1: float, x2: float, y2: float, stroke: str = GREY, **more: Any) -> Markup:
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=stroke, **more)


def clipped(text: str, width: float) -> str:
    room = max(2, int(width / CHARACTER_WIDTH))
    return text if len(text) <= room else text[: room - 1] + "…"


def count_ticks(limit: float, most: int) -> Ticks:
    return [(x, f"{x:,.0f}") for x in _round_values(limit, most) if x == int(x)]


def byte_ticks(limit: float, most: int) -> Ticks:
    return [
        tick for tick in _unit_ticks(_BYTE_UNITS, limit, most) if limit > most or not tick[0] % 1
    ]


def time_ticks(limit: float, most: int) -> Ticks:
    return _unit_ticks(_TIME_UNITS, limit, most)


def time_unit(most: float) -> tuple[str, float]:
    """Returns the name and seconds of a unit in which to write times up to `most`."""
    return next((unit for unit in _TIME_UNITS if most >= 10 * unit[1]), _TIME_UNITS[-1])


def x_axis(
    scale: Scale, ticks: Callable[[float, int], Ticks], y: float, title: str
) -> Iterator[Markup]:
    yield line(scale.start, y, scale.end, y, opacity=0.6)
    for value, text in ticks(scale.limit, int(scale.end - scale.start) // 75):
        yield line(scale(value), y, scale(value), y + 4)
        yield faint(scale(value), y + 16, text, "middle")
    yield faint((scale.start + scale.end) / 2, y + 32, title, "middle")


def key(colour: str, name: str, opacity: float | None = None) -> Markup:
    """Returns a legend entry: a swatch and its name."""
    swatch = tag("svg", box(0, 0, 10, 10, rx=2, fill=colour, opacity=opacity), width=10, height=10)
    return tag("span", swatch, " ", name, " ", class_="jipu-key")


def legend(*keys: Any) -> Markup:
    return tag("p", *keys, class_="jipu-legend")


def _unit_ticks(units: Sequence[tuple[str, float]], limit: float, most: int) -> Ticks:
    name, size = next((unit for unit in units if limit >= 2 * unit[1]), units[-1])
    return [(x * size, f"{x:g} {name}" if x else "0") for x in _round_values(limit / size, most)]


def _round_values(limit: float, most: int) -> list[float]:
    if limit <= 0:
        return [0.0]
    power = 10.0 ** math.floor(math.log10(limit / most))
    step = next(power * n for n in (1, 2, 5, 10, 20) if power * n * most >= limit)
    return [step * i for i in range(int(limit / step + 1e-9) + 1)]
