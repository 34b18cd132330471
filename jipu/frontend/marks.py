"""Writes a mark into a jaxpr in a form that every JAX transformation keeps.

A mark has two parts. A named scope, whose name encodes the whole mark, covers its ops. A `mark_p`
equation at its start gives it a place in program order, which automatic numbering and sticky marks
need.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.interpreters import partial_eval as pe

from jipu.errors import encodable

_ON = "jipu.stage"
_OFF = "jipu.remove_stages"
_entries = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Mark:
    """Holds the arguments of one `jipu.stage(...)` or `jipu.stages(...)`."""

    id: int | None
    ipu: int | None
    name: str | None
    sticky: bool
    on_instance: bool = False  # so that `switched_off` can tell it from a `with` block's
    entry: int = 0  # tells apart equal marks with no id, for the user's own backward pass
    parts: tuple[tuple[int | None, int], ...] = ()  # of `jipu.stages`: each one's id and IPU

    def __repr__(self) -> str:
        if self.parts:
            ids, ipus = (spelled([part[i] for part in self.parts]) for i in range(2))
            return f"stages({ids})" if ids == ipus else f"stages({ids}, ipus={ipus})"
        words = [] if self.id is None else [str(self.id)]
        words += [] if self.ipu is None else [f"ipu={self.ipu}"]
        words += [] if self.name is None else [f"name={self.name!r}"]
        words += ["sticky=True"] if self.sticky else []
        return f"stage({', '.join(words)})"


def spelled(numbers: Sequence[int | None]) -> str:
    """Returns a short Python expression for a list, such as "[0] * 7 + [1] * 8"."""
    runs = [(number, len(list(run))) for number, run in itertools.groupby(numbers)]
    if 2 * len(runs) > len(numbers):
        return repr(list(numbers))
    return " + ".join(f"[{number}]" + f" * {count}" * (count > 1) for number, count in runs)


def _decoded(fields: list[Any]) -> Mark:
    mark = Mark(*fields)
    return dataclasses.replace(mark, parts=tuple((id, ipu) for id, ipu in mark.parts))


mark_p = Primitive("jipu_mark")
mark_p.multiple_results = True
mark_p.def_impl(lambda *, mark: [])
mark_p.def_abstract_eval(lambda *, mark: [])
mlir.register_lowering(mark_p, lambda ctx, *, mark: [])
batching.fancy_primitive_batchers[mark_p] = lambda axis, args, dims, *, mark: (announce(mark), [])
# JAX must not drop it for having no results. The equation is the last argument in every version.
pe.dce_rules[mark_p] = lambda *args: ([], args[-1])


def announce(mark: Mark) -> Any:
    """Records that `mark` begins here."""
    return mark_p.bind(mark=mark)


@contextlib.contextmanager
def marked(mark: Mark) -> Iterator[None]:
    """Puts `mark` on all that is traced in the block."""
    if mark.id is None:
        mark = dataclasses.replace(mark, entry=next(_entries))
    announce(mark)
    with jax.named_scope(_ON + json.dumps(dataclasses.astuple(mark))):
        yield


def switched_off(keep: Iterable[Mark] = ()) -> contextlib.AbstractContextManager[Any]:
    """Switches off the marks in the block, except those in `keep`."""
    return jax.named_scope(_OFF + json.dumps([dataclasses.astuple(mark) for mark in keep]))


@dataclasses.dataclass(frozen=True)
class Scopes:
    """Holds the path and the marks that are decoded from the named scopes around an equation."""

    path: tuple[str, ...]  # the user's own scopes
    innermost: Mark | None
    allowed: frozenset[Mark] | None  # under `switched_off`, the marks that still count

    def allows(self, mark: Mark) -> bool:
        return self.allowed is None or dataclasses.replace(mark, entry=0) in self.allowed


@functools.lru_cache(maxsize=4096)
def read_scopes(names: tuple[str, ...]) -> Scopes:
    scopes = Scopes((), None, None)
    for name in names:
        if name.startswith(_ON + "["):
            if scopes.allows(mark := _decoded(json.loads(name.removeprefix(_ON)))):
                scopes = dataclasses.replace(scopes, innermost=mark)
        elif name.startswith(_OFF + "["):
            kept = map(_decoded, json.loads(name.removeprefix(_OFF)))
            scopes = dataclasses.replace(scopes, allowed=frozenset(filter(scopes.allows, kept)))
        elif name != "rematted_computation":  # `jax.checkpoint`'s, not the user's
            scopes = dataclasses.replace(scopes, path=(*scopes.path, *encodable(name).split("/")))
    return scopes
