"""Builds HTML. Every string is text unless it is `Markup`, so a user's names cannot become tags."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup, escape

from jipu.report.printable import printable

_MOST_ROWS = 200


class Sorted(NamedTuple):
    """Holds a table's cell that sorts by `key`, lowest first, and not by its text."""

    content: object
    key: float | str


def join(*children: Any) -> Markup:
    """Concatenates text, markup and iterables of those. None is left out."""
    return Markup("".join(map(_written, children)))


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Builds an element. `class_` is written as `class`, and `font_size` as `font-size`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def number(value: float) -> str:
    """Formats a coordinate in few characters."""
    return f"{round(value, 2):g}"


def code(text: str) -> Markup:
    return tag("code", text) if text else Markup()


def remark(*children: Any) -> Markup:
    return tag("p", *children, class_="jipu-remark")


def fallback(*children: Any) -> Markup:
    """Wraps content that shows only if a viewer has removed the styles, and perhaps the charts."""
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
    header: Sequence[str],
    rows: Iterable[Sequence[Any]],
    numeric: Collection[int] = (),
    sorts: bool = False,
) -> Markup:
    """Builds a table whose `numeric` columns align to the right. A very long one is cut short.

    If it `sorts`, each heading is a radio button and each row holds its rank in every column. The
    style sheet then orders the rows, so the page needs no script.
    """

    def line(kind: str, cells: Sequence[Any], style: str | None = None) -> Markup:
        contents = (cell.content if isinstance(cell, Sorted) else cell for cell in cells)
        classes = ("jipu-number" if i in numeric else None for i in range(len(cells)))
        tags = (tag(kind, x, class_=c) for x, c in zip(contents, classes, strict=True))
        return tag("tr", tags, style=style)

    rows = list(rows)
    shown, more = rows[:_MOST_ROWS], len(rows) - _MOST_ROWS
    styles = _ranks(shown) if sorts else [None] * len(shown)
    button = Markup('<input type="radio" name="sort">')
    head = line("th", [tag("label", button, name) if sorts else name for name in header])
    body = (line("td", row, style) for row, style in zip(shown, styles, strict=True))
    whole = tag("table", tag("thead", head), tag("tbody", body))
    if sorts:  # a form keeps one table's buttons apart from another's
        whole = tag("form", whole, class_="jipu-sorts", style=f"--columns:{len(header)}")
    return join(
        tag("div", whole, class_="jipu-scroll"),
        remark(f"And {more:,} more, which a report saved as .json has.") if more > 0 else None,
    )


def _ranks(rows: Sequence[Sequence[Any]]) -> Sequence[str | None]:
    """Returns, as CSS variables, each row's place when the table is sorted by each column."""
    styles = [""] * len(rows)
    for number, column in enumerate(zip(*rows, strict=True), 1):
        keys = [cell.key if isinstance(cell, Sorted) else str(cell) for cell in column]
        for rank, row in enumerate(sorted(range(len(rows)), key=keys.__getitem__), 1):
            styles[row] += f"--r{number}:{rank};"
    return styles


def _written(child: Any) -> str:
    if child is None or isinstance(child, Markup):
        return child or ""
    if isinstance(child, Iterable) and not isinstance(child, str):
        return join(*child)
    return escape(printable(str(child)))


def _value(value: Any) -> str:
    return number(value) if isinstance(value, float) else escape(printable(str(value)))
