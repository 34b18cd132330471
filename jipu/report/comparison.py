"""Defines `Comparison`, which shows two reports side by side."""

from __future__ import annotations

import os
from dataclasses import dataclass

from jipu.report.differences import Difference, differences
from jipu.report.html.page import document
from jipu.report.html.pair import comparison_fragment
from jipu.report.saving import save_view
from jipu.report.step import StepRecord
from jipu.report.text import table


@dataclass(frozen=True, repr=False)
class Comparison:
    """Holds the result of `Report.compare`.

    Print it, display it in a notebook, or save it as .html.
    """

    reports: tuple[StepRecord, StepRecord]
    labels: tuple[str, str]

    @property
    def title(self) -> str:
        return " and ".join(dict.fromkeys(report.name for report in self.reports))

    @property
    def differences(self) -> tuple[Difference, ...]:
        """Returns the main figures of both reports, and any lesser ones that differ."""
        return tuple(differences(*self.reports))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained .html file."""
        save_view(path, "A comparison", {".html": lambda: document(self.title, self._repr_html_())})

    def __repr__(self) -> str:
        rows = ((d.name, *d.values, d.change) for d in self.differences)
        return table((self.title, *self.labels, "change"), rows)

    def _repr_html_(self) -> str:
        return str(comparison_fragment(self.title, self.reports, self.labels))
