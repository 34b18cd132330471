"""Captures JAX's settings, so that code traced later sees those that it was written under."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from jipu import compat


@dataclass(frozen=True, repr=False)
class Settings:
    """Holds values of `jax.config` options, by name."""

    values: Mapping[str, Any] = field(hash=False)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Applies the settings for the block, in this thread."""
        now = jax.config.values
        with contextlib.ExitStack() as stack:
            for name, value in self.values.items():
                if now.get(name, value) != value and (change := compat.setting(name)) is not None:
                    stack.enter_context(change(value))
            yield

    def but(self, **changes: Any) -> Settings:
        return Settings({**self.values, **changes})

    def __repr__(self) -> str:
        return "Settings(...)"


def current_settings() -> Settings:
    return Settings(jax.config.values)


# These flags select new forms of `jax.checkpoint` and `lax.scan` that compute the same, but whose
# policies and carries the passes cannot read.
ESTABLISHED_FORMS = Settings({"jax_remat3": False, "jax_scan3": False})
