"""Defines `Exploration`, which lists the layouts of some devices, fastest first."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jipu.report import layouts
from jipu.report.html.layouts import layouts_fragment
from jipu.report.html.page import document
from jipu.report.layouts import Unranked
from jipu.report.printable import printable
from jipu.report.report import Report
from jipu.report.saving import save_view
from jipu.report.text import table


@dataclass(frozen=True, repr=False)
class Exploration(Sequence[Report]):
    """Holds the reports that `explore` returns. Print it, display it, or save it as .html.

    Attributes:
        reports: Those of the layouts that were planned and fit, fastest first.
        others: The rest, each with `options`, `arguments`, `seconds`, `share` of the limit and
            `is_planned`.
        closest: The first report; or if there is none, that of the layout that is nearest to
            fitting.
    """

    reports: tuple[Report, ...]
    others: tuple[Unranked, ...]
    closest: Report

    def __len__(self) -> int:
        return len(self.reports)

    def __getitem__(self, index: Any) -> Any:
        if not self.reports and not isinstance(index, slice):
            raise IndexError(f"{layouts.headline(self.closest)} See its report, `.closest`.")
        return self.reports[index]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained .html file."""
        views = {".html": lambda: document(self.closest.name, self._repr_html_())}
        save_view(path, "An exploration", views)

    def __repr__(self) -> str:
        rows = [[text for text, _ in row] for row in layouts.rows(self.reports)]
        lines = [
            f"{printable(self.closest.name)}: {layouts.headline(self.closest)}",
            table(layouts.header(self.closest), rows) if rows else "",
            layouts.footnote(self.others),
            f"To use the first:\n{layouts.to_paste(self.closest)}" if self.reports else "",
        ]
        return "\n".join(filter(None, lines))

    def _repr_html_(self) -> str:
        return str(layouts_fragment(self.reports, self.others, self.closest))
