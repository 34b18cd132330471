"""Converts a task's region to the flat form that the memory and time models read.

Calls are inlined, values are numbered and dead ops are dropped, as XLA would do. Loops and branches
keep their bodies.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend.core import Literal, primitives

from jipu import compat
from jipu.ir.convert import called_jaxpr, is_library_call
from jipu.ir.ops import Origin, Region, inner_code
from jipu.ir.primitives import VIEWS
from jipu.ir.signature import CUSTOM_RULES

_WRAPPERS = (*CUSTOM_RULES, primitives.remat_p)


class FlatOp(NamedTuple):
    name: str  # the primitive's name
    eqn: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # The op's position in the region, so that all tasks with the same program can share this node.
    # Inside a loop or branch, it is the op's origin instead.
    site: int | Origin
    bodies: tuple[Flat, ...]  # of a loop or branch
    axes: tuple[str, ...] = ()  # the mesh axes of a collective that XLA adds


@dataclass(frozen=True, eq=False)
class Flat:
    """Holds straight-line code. Inputs are numbered first, and literals have no producer."""

    avals: Sequence[Any]
    input_count: int
    nodes: Sequence[FlatOp]
    outputs: tuple[int, ...]
    # In one device's part of a program: for each value, the mesh axes that split each of its axes.
    specs: Sequence[tuple[tuple[str, ...], ...]] = ()

    def producer(self, value: int) -> FlatOp | None:
        """Returns the node that computes a value, looking past views and into loops' bodies."""
        if (node := self._nodes_by_output.get(value)) is None:
            return None
        if node.name in VIEWS or node.name == "reduce_precision":
            return self.producer(node.inputs[0]) or node
        for body in (body for body in node.bodies if len(body.outputs) == len(node.outputs)):
            inner = body.outputs[node.outputs.index(value)]
            if node.name == "scan" and inner < body.input_count:  # the scan saves its input
                node = node._replace(name="layer input")
            elif found := body.producer(inner):
                return found
        return node

    @functools.cached_property
    def _nodes_by_output(self) -> dict[int, FlatOp]:
        return {value: node for node in self.nodes for value in node.outputs}

    def walk(self) -> Iterator[FlatOp]:
        """Yields every node, including those inside loops and branches."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def flat_form(region: Region) -> Flat:
    builder = _Builder(region.inputs)
    names = {var: number for number, var in enumerate(region.inputs)}
    for site, op in enumerate(region.ops):
        results = builder.add(op.operation.eqn, builder.read(op.inputs, names), site)
        names.update(zip(op.outputs, results, strict=True))
    outputs = builder.read(region.outputs, names)
    nodes = _live(builder.nodes, outputs) if outputs else builder.nodes
    return Flat(builder.avals, len(region.inputs), nodes, outputs)


def _live(nodes: Sequence[FlatOp], outputs: Sequence[int]) -> list[FlatOp]:
    """Eliminates dead nodes, as XLA would. An inlined call often has unused results."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if node.eqn.effects or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def origin_of(site: int | Origin | None, region: Region | None) -> Origin | None:
    if isinstance(site, int):
        return region.ops[site].origin if region else None
    return site


class _Builder:
    def __init__(self, inputs: Sequence[Any]) -> None:
        self.avals = [var.aval for var in inputs]
        self.nodes: list[FlatOp] = []

    def read(self, atoms: Sequence[Any], names: dict[Any, int]) -> tuple[int, ...]:
        return tuple([self._new(a) if isinstance(a, Literal) else names[a] for a in atoms])

    def add(self, eqn: Any, args: tuple[int, ...], site: int | Origin) -> tuple[int, ...]:
        if eqn.primitive.name == "optimization_barrier" and len(args) == 1:
            return args
        bodies = inner_code(eqn)
        if bodies and (eqn.primitive in _WRAPPERS or called_jaxpr(eqn) is not None):
            # Inside a loop's body, ops from the user's own calls keep their source lines.
            scope = None if isinstance(site, int) or is_library_call(eqn) else site.scope
            return self.inline(bodies[0], args, site, scope)
        outputs = tuple([self._new(var) for var in eqn.outvars])
        flats = tuple(map(_flatten_body, bodies))
        self.nodes.append(FlatOp(eqn.primitive.name, eqn, args, outputs, site, flats))
        return outputs

    def inline(
        self, closed: Any, args: Sequence[int], site: int | Origin, scope: str | None
    ) -> Any:
        """Inlines a jaxpr. Its ops get `site`, or their own origins if a `scope` is given."""
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, args, strict=True))
        names.update((var, self._new(var)) for var in jaxpr.constvars)
        for eqn in jaxpr.eqns:
            at = site
            if scope is not None:
                path = "/".join(filter(None, (scope, *compat.name_stack(eqn)[0])))
                at = Origin(path, eqn.source_info.traceback)
            results = self.add(eqn, self.read(eqn.invars, names), at)
            names.update(zip(eqn.outvars, results, strict=True))
        return self.read(jaxpr.outvars, names)

    def _new(self, atom: Any) -> int:
        self.avals.append(atom.aval)
        return len(self.avals) - 1


def _flatten_body(closed: Any) -> Flat:
    inputs = closed.jaxpr.invars
    builder = _Builder(inputs)
    outputs = builder.inline(closed, range(len(inputs)), Origin(), "")
    return Flat(builder.avals, len(inputs), _live(builder.nodes, outputs), outputs)
