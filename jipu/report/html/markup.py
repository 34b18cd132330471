"""Builds HTML. Every string is text unless it is `Markup`, so a user's names cannot become tags."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from markupsafe import Markup, escape

from jipu.report.printable import printable

_MOST_ROWS = 200


def join(*children: Any) -> Markup:
    """Text, markup and iterables of those, one after another. None is left out."""
    return Markup("".join(map(_written, children)))


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """An element. `class_` is written as `class`, and `font_size` as `font-size`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def number(value: float) -> str:
    """A coordinate, as short as it can be."""
    return f"{round(value, 2):g}"


def code(text: str) -> Markup:
    return tag("code", text) if text else Markup()


def remark(*children: Any) -> Markup:
    return tag("p", *children, class_="jipu-remark")


def fallback(*children: Any) -> Markup:
    """What shows only where a viewer has removed the styles, and so perhaps the charts."""
    return tag("div", *children, class_="jipu-fallback")


def badge(basis: str) -> Markup:
    """Says whether figures are "modelled", "compiled" or "measured"."""
    return tag("small", basis, class_=f"jipu-badge jipu-{basis}")


def section(title: str, basis: str | None, *children: Any) -> Markup:
    heading = tag("h3", title, basis and [" ", badge(basis)])
    return tag("div", heading, *children, class_="jipu-section")


def folded(summary: str, *children: Any, is_open: bool = False) -> Markup:
    return tag("details", tag("summary", summary), *children, open="" if is_open else None)


def table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], numeric: Collection[int] = ()
) -> Markup:
    """The columns in `numeric` align to the right. A very long table says what it leaves out."""

    def line(kind: str, cells: Sequence[Any]) -> Markup:
        classes = ("jipu-number" if i in numeric else None for i in range(len(cells)))
        return tag("tr", (tag(kind, x, class_=c) for x, c in zip(cells, classes, strict=True)))

    rows = list(rows)
    body = tag("tbody", (line("td", row) for row in rows[:_MOST_ROWS]))
    more = len(rows) - _MOST_ROWS
    return join(
        tag("div", tag("table", tag("thead", line("th", header)), body), class_="jipu-scroll"),
        remark(f"And {more:,} more, which a report saved as .json has.") if more > 0 else None,
    )


def _written(child: Any) -> str:
    if child is None or isinstance(child, Markup):
        return child or ""
    if isinstance(child, Iterable) and not isinstance(child, str):
        return join(*child)
    return escape(printable(str(child)))


def _value(value: Any) -> str:
    return number(value) if isinstance(value, float) else escape(printable(str(value)))
