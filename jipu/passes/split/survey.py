"""Lists a region's ops and loop boundaries in execution order, with facts for the propagation."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.axes import Rule
from jipu.ir.cost import has_contraction
from jipu.ir.nested import rule_of
from jipu.ir.ops import Atom, Loop, Node, Op, Region, dependents, is_pipeline, variables, walk
from jipu.ir.primitives import COPIES, UPDATES, VIEWS
from jipu.ir.ranges import moves_of, writes_of
from jipu.ir.static import evaluate, is_index
from jipu.passes.split.indexed import narrowed

# These only move data, so a mark on one of them does not gather a cut array onto its stage.
_MOVEMENT = VIEWS | COPIES | UPDATES | {"convert_element_type", "select_n", "copy", "add_any"}


class Scope(NamedTuple):
    """Says which loop, if any, contains an op."""

    is_top: bool = False  # outside every loop
    loop: Loop | None = None  # the micro-batch loop that holds it
    batch: frozenset[Var] = frozenset()  # that loop's values that differ between micro-batches

    @property
    def is_differentiated(self) -> bool:
        return self.loop is not None and self.loop.objective is not None


class Edge(NamedTuple):
    """Says that `target` takes the value of `source` across a loop's boundary."""

    source: Atom
    target: Var
    # "in" and "out"; "sliced" for one micro-batch; "gradient" of the binder `source`; or "next" for
    # the value that a binder has in the next iteration.
    kind: str
    loop: Loop | None = None

    @property
    def added_axes(self) -> int:
        """Returns how many more leading axes the target has, for the micro-batches."""
        return self.target.aval.ndim - self.source.aval.ndim


class Survey:
    """Holds what is known of a region before anything is cut."""

    def __init__(self, region: Region, constants: Mapping[Var, Any]) -> None:
        self.steps = list(_steps(region.ops, Scope(is_top=True)))
        self.stages = sorted({n.stage for n in walk(region.ops) if isinstance(n, Op) and n.stage})
        self.activations: set[Var] = set()  # what the model computes, as opposed to its weights
        self.scanned: set[Var] = set()  # the operands that a scan takes an entry at a time
        known = {var: np.asarray(x, np.float64) for var, x in constants.items() if is_index(var)}
        self.narrowed: dict[Op, list[Op]] = {}  # what should replace scans that index a stack
        self.moves = functools.cache(lambda op: moves_of(op, known))
        self.writes = functools.cache(lambda op: writes_of(op, known))
        self._rule = functools.cache(lambda operation, how: rule_of(operation.eqn, how))
        carried = {
            step.target for step in self.steps if isinstance(step, Edge) and step.kind == "next"
        }
        for step in self.steps:
            if not isinstance(step, Edge):
                evaluate(step[0], known)
                self._add(*step)
                is_stage = step[0].stage and step[0].primitive is primitives.scan_p
                if is_stage and (ops := narrowed(step[0], known)):
                    self.narrowed[step[0]] = ops
            elif step.kind == "in" and step.target not in carried:
                known.update(
                    (step.target, known[v]) for v in variables([step.source]) if v in known
                )

    def rule(self, op: Op, scope: Scope) -> Rule:
        """Returns the axis rule of `op`."""
        return self._rule(op.operation, scope.is_differentiated)

    def is_pinned(self, op: Op) -> bool:
        """Returns whether `op` is arithmetic on activations, which its readers must not move."""
        return op.primitive.name not in _MOVEMENT and not self.activations.isdisjoint(op.outputs)

    def _add(self, op: Op, scope: Scope) -> None:
        if op.primitive is primitives.scan_p:
            self.scanned.update(variables(op.inputs[sum(compat.scan_layout(op.params)) :]))
        is_marked = op.stage is not None and op.primitive.name not in _MOVEMENT
        if scope.loop:
            is_model = not scope.batch.isdisjoint(op.outputs) and (is_marked or has_contraction(op))
        else:
            is_model = is_marked and has_contraction(op)
        if is_model or any(v in self.activations and v.aval.size > 1 for v in variables(op.inputs)):
            self.activations.update(op.outputs)


def is_selection(op: Op) -> bool:
    """Returns whether `op` only takes slices, which belong to their readers whatever its mark."""
    return op.primitive.name in ("slice", "split", "unstack") and isinstance(op.inputs[0], Var)


def _steps(nodes: Sequence[Node], scope: Scope) -> Iterator[tuple[Op, Scope] | Edge]:
    """Yields the ops and edges of `nodes` in the order in which they run."""
    for node in nodes:
        if isinstance(node, Op):
            yield node, scope
            continue
        loop = node if is_pipeline(node) else None
        for binder, operand in node.operands.items():
            yield Edge(operand, binder, "sliced" if binder in node.sliced else "in", loop)
        batch = dependents(node.ops, [*node.sliced, *node.carries]) if loop else ()
        yield from _steps(node.ops, Scope(False, loop, frozenset(batch)))
        for result in node.results:
            if result.replaces is not None:
                yield Edge(result.value, result.replaces, "next", loop)
            kind = "gradient" if result.is_gradient else "out"
            yield Edge(result.replaces or result.value, result.output, kind, loop)
