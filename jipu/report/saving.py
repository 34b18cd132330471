"""Writes a view of a report to a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from jipu.errors import refusal
from jipu.files import path_text, replacing


def save_view(
    path: str | os.PathLike[str], what: str, views: Mapping[str, Callable[[], str]]
) -> None:
    """Writes the one of `views` that the suffix of `path` names."""
    name = path_text(path)
    file = Path(name)
    if (view := views.get(file.suffix.lower())) is None:
        raise refusal(
            f"{what} cannot be saved as {file.name!r}.", f"End the name with {' or '.join(views)}."
        )
    content = view().encode()
    with replacing(name) as new:
        new.write(content)
