"""Converts records to and from JSON data.

Stored reports stay readable: a field that this release does not know is skipped, and one that the
data lacks takes its default. So a field that is added to a record must have a default.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

from jipu.errors import refusal

_Record = TypeVar("_Record")


def to_dict(value: Any) -> Any:
    """Returns a record as dicts, lists, strings and numbers."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple | list):
        return [to_dict(item) for item in value]
    if isinstance(value, dict):
        return {key: to_dict(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        saved = (f for f in dataclasses.fields(value) if f.metadata.get("saved", True))
        return {f.name: to_dict(getattr(value, f.name)) for f in saved}
    return value.item()  # a NumPy scalar


def from_dict(kind: type[_Record], data: Any) -> _Record:
    """Returns the record of type `kind` that `to_dict` turned into `data`."""
    try:
        return _read(kind, data)
    except (TypeError, AttributeError, ValueError) as error:
        raise refusal(
            f"This is not the data of a {kind.__name__}: {error}.", "Save it again."
        ) from None


def _read(kind: Any, data: Any) -> Any:
    if kind in (str, int, float, bool):
        return data
    if dataclasses.is_dataclass(kind):
        fields = _field_types(kind)  # type: ignore[arg-type]
        known = {name: _read(fields[name], x) for name, x in data.items() if name in fields}
        return kind(**known)  # type: ignore[operator]
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # only `X | None` is used
        return None if data is None else _read(parts[0], data)
    if origin is tuple:
        kinds = [parts[0]] * len(data) if parts[-1] is Ellipsis else parts
        return tuple(_read(part, item) for part, item in zip(kinds, data, strict=True))
    if origin is dict:
        return {key: _read(parts[1], item) for key, item in data.items()}
    return data


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)
