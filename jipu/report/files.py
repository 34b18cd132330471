"""Writes a view of a report to a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from jipu.errors import refusal


def save_view(
    path: str | os.PathLike[str], what: str, views: Mapping[str, Callable[[], str]]
) -> None:
    """Writes the one of `views` that the suffix of `path` names."""
    if not isinstance(path, str | os.PathLike):
        raise refusal(f"path is {path!r}.", "Give a file name.")
    file = Path(path)
    if (view := views.get(file.suffix.lower())) is None:
        raise refusal(
            f"{what} cannot be saved as {file.name!r}.", f"End the name with {' or '.join(views)}."
        )
    try:
        file.write_text(view(), encoding="utf-8")
    except OSError as error:
        raise refusal(
            f"Cannot write {file}: {error.strerror}.",
            "Name a file in a folder that you can write to.",
        ) from error
