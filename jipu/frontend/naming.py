"""Pickles wrappers that have taken over their function's name."""

from __future__ import annotations

import sys
from typing import Any


def reduce_by_name(wrapper: Any) -> str | None:
    """Returns the name by which pickle finds `wrapper`, if it replaced its function there."""
    found: Any = sys.modules.get(getattr(wrapper, "__module__", ""))
    name = getattr(wrapper, "__qualname__", "")
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None
