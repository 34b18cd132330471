"""Verifies a region: each value is defined once, before it is read, and has the type expected."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jax.extend.core import Var

from jipu.ir.ops import Atom, Loop, Node, Op, Region, is_pipeline, variables


class MalformedRegion(Exception):
    """Reports a fault in one of jipu's own passes."""


def check_region(region: Region, is_placed: bool = False) -> None:
    """Raises `MalformedRegion` for a fault. If the region `is_placed`, each op needs a stage."""
    _check_block(region.inputs, region.ops, region.outputs, is_placed)


def _check_block(
    inputs: Sequence[Var], nodes: Sequence[Node], outputs: Iterable[Atom], is_placed: bool
) -> None:
    defined = set(inputs)
    for node in nodes:
        name = f"{node.primitive.name if isinstance(node, Op) else 'loop'} at {node.origin.source}"
        _require(defined.issuperset(variables(node.inputs)), name, "reads an undefined value")
        _require(defined.isdisjoint(node.outputs), name, "defines a value again")
        defined.update(node.outputs)
        if isinstance(node, Op):
            eqn = node.operation.eqn
            _same_shapes((*node.inputs, *node.outputs), (*eqn.invars, *eqn.outvars), name)
            _require(node.stage is not None or not is_placed, name, "has no stage")
        else:
            _check_loop(node, name, is_placed)
    _require(defined.issuperset(variables(outputs)), "a block", "returns an undefined value")


def _check_loop(loop: Loop, name: str, is_placed: bool) -> None:
    for operand, binder in zip(loop.inputs, loop.binders, strict=True):
        parts = loop.length if binder in loop.sliced else 1
        _require(operand.aval.size == parts * binder.aval.size, name, "binds another size")
    for result in loop.results:
        leading = (loop.length,) * (result.collect == "stack")
        is_alike = result.output.aval.shape == (*leading, *result.value.aval.shape)
        _require(is_alike, name, "collects another shape")
    for binder, result in loop.carries.items():
        _same_shapes([loop.operands[binder], result.value], [binder, binder], name)
    is_carried = len(loop.carries) == len(loop.results) and not loop.sliced
    _require(is_carried or is_pipeline(loop), name, "slices or collects outside a pipeline")
    _check_block(loop.binders, loop.ops, [*loop.roots, *loop.carries], is_placed)


def _same_shapes(atoms: Sequence[Atom], wanted: Sequence[Atom], name: str) -> None:
    shapes = ([getattr(x.aval, "shape", None) for x in each] for each in (atoms, wanted))
    _require(next(shapes) == next(shapes), name, "is wired to values of other shapes")


def _require(condition: bool, subject: str, fault: str) -> None:
    if not condition:
        raise MalformedRegion(f"{subject} {fault}.")
