"""Resolves which arguments `jipu.jit` donates or holds static, from positions or names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from jipu.errors import refusal

# Each static argument's position or keyword, its type and its value.
Static: TypeAlias = tuple[tuple[int | str, type, Any], ...]


@dataclass(frozen=True)
class Selection:
    kind: str  # "static" or "donate"
    positions: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    parameter_count: int = 0  # how many of the function's parameters can be given by position

    def within(self, count: int) -> set[int]:
        """Returns the selected positions in a call with `count` positional arguments."""
        counted = (position + count if position < 0 else position for position in self.positions)
        return {position for position in counted if 0 <= position < count}

    def check(self, count: int) -> None:
        for position in self.positions:
            if not -count <= position < max(count, self.parameter_count):
                raise refusal(
                    f"{self.kind}_argnums holds {position}, but the call has {count} "
                    "positional arguments.",
                    f"Pass that argument by position, or name it in {self.kind}_argnames.",
                )


def select(kind: str, function: Callable[..., Any], argnums: Any, argnames: Any) -> Selection:
    """Builds a `Selection`. As in `jax.jit`, positions alone imply their names, and the reverse."""
    positions, names = _entries(argnums), _entries(argnames)
    if not all(type(position) is int for position in positions):
        raise refusal(f"{kind}_argnums is {argnums!r}.", "Give positions, such as (0, 1).")
    if not all(isinstance(name, str) for name in names):
        raise refusal(f"{kind}_argnames is {argnames!r}.", 'Give names, such as ("params",).')
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return Selection(kind, positions, names)
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if all(p.kind is not p.VAR_KEYWORD for p in parameters):
        for name in (name for name in names if name not in known):
            raise refusal(
                f"{kind}_argnames holds {name!r}, which is no keyword of the function.",
                f"Its keywords are {', '.join(known) or 'none'}; or give {kind}_argnums.",
            )
    either = {i: p.name for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
    if not positions:
        positions = tuple(i for i, name in either.items() if name in names)
    elif not names:
        names = tuple(either[i] for i in positions if i in either)
    count = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    return Selection(kind, positions, names, count)


def split_static(
    static: Selection, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], Mapping[str, Any], Static]:
    """Returns the positional and keyword arguments that are traced, and the static ones."""
    if not static.positions and not static.names:
        return args, kwargs, ()
    chosen: dict[Any, Any] = {i: args[i] for i in sorted(static.within(len(args)))}
    chosen |= {name: kwargs[name] for name in static.names if name in kwargs}
    for key, value in chosen.items():
        try:
            hash(value)
        except TypeError:
            raise refusal(
                f"Argument {key} is static, but a {type(value).__name__} cannot be hashed.",
                "Pass a hashable value, or take it out of static_argnums and static_argnames.",
            ) from None
    return (
        tuple(arg for i, arg in enumerate(args) if i not in chosen),
        {name: arg for name, arg in kwargs.items() if name not in chosen},
        tuple((key, type(value), value) for key, value in chosen.items()),
    )


def _entries(given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(given) if is_many else (given,)
