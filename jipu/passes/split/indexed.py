"""Hands a scan only the layers that it indexes, so that the stack can be cut like any other.

    scan(lambda h, i: h @ stack[i], h, [4, 5, 6, 7])
    ->  part = stack[4:8];  scan(lambda h, i: h @ part[i - 4], h, [4, 5, 6, 7])

An array that the scan carries and updates at such indices gets its part written back afterwards.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from jipu import compat
from jipu.ir.convert import as_function, called_jaxpr, from_jaxpr, replacing, scan_like
from jipu.ir.ops import Op, Operation, Region, free_variables, inner_code, readers
from jipu.ir.primitives import UPDATES
from jipu.ir.ranges import shifted, window_of
from jipu.ir.static import Known, evaluate, is_index, value_of

_MOST_LAYERS = 1024


class _Part(NamedTuple):
    """Names the entries of one operand that a scan touches."""

    operand: int
    axis: int
    start: int
    stop: int


def narrowed(scan: Op, known: dict[Var, np.ndarray]) -> list[Op] | None:
    """Returns ops that do what `scan` does on parts of its operands, if it indexes only parts.

    The counters that it carries are added to `known`, for the next stage's scan.
    """
    constants, carried = compat.scan_layout(scan.params)
    indices = (x for x in scan.inputs[constants:] if is_index(x))
    if (
        scan.effects
        or not 0 < scan.params["length"] <= _MOST_LAYERS
        or not any(isinstance(x, Literal) or x in known for x in indices)
    ):
        return None
    body = from_jaxpr(scan.params["jaxpr"], _opened)
    iterations = _iterations(scan, body, known)
    parts = [
        part
        for position, binder in enumerate(body.inputs[: constants + carried])
        if binder.aval.ndim > 1 and (part := _touched(body, position, constants, iterations))
    ]
    return replacing(scan, _on_parts, scan.operation, tuple(parts)) if parts else None


def _opened(eqn: JaxprEqn) -> Jaxpr | None:
    return inner_code(eqn)[0] if eqn.primitive is primitives.remat_p else called_jaxpr(eqn)


def _iterations(scan: Op, body: Region, known: dict[Var, np.ndarray]) -> list[Known]:
    """Returns what is known of the body's integers in each iteration."""
    constants, carried = compat.scan_layout(scan.params)
    ops = [op for op in body.ops if all(map(is_index, op.outputs))]
    values = {i: value_of(x, known) for i, x in enumerate(scan.inputs) if is_index(x)}
    iterations: list[Known] = []
    for step in range(scan.params["length"])[:: -1 if scan.params["reverse"] else 1]:
        own = {body.inputs[i]: x if i < constants + carried else x[step] for i, x in values.items()}
        for op in ops:
            evaluate(op, own)
        iterations.append(own)
        for i in values.keys() & range(constants, constants + carried):
            values[i] = known[scan.outputs[i - constants]] = value_of(
                body.outputs[i - constants], own
            )
    return iterations


def _touched(
    body: Region, position: int, constants: int, iterations: Sequence[Known]
) -> _Part | None:
    """Returns the part of an operand that the body indexes, if it does nothing else with it."""
    read_at, versions, indexing = readers(body.ops), [body.inputs[position]], []
    for var in versions:
        for op in (body.ops[at] for at in read_at.get(var, ())):
            if op.inputs[0] is not var or any(other is var for other in op.inputs[1:]):
                return None
            indexing.append(op)
            versions += op.outputs if op.primitive.name in UPDATES else ()
    returned = [i for i, x in enumerate(body.outputs) if any(x is var for var in versions)]
    if not indexing or returned != [position - constants] * (position >= constants):
        return None
    for axis, size in enumerate(versions[0].aval.shape):
        windows = [window_of(op, axis, known) for known in iterations for op in indexing]
        if all(windows):
            start, stop = min(w.start for w in windows if w), max(w.stop for w in windows if w)
            if stop - start < size:
                return _Part(position, axis, start, stop)
    return None


def _on_parts(scan: Operation, parts: Sequence[_Part], *operands: Any) -> list[Any]:
    params, (constants, _) = scan.eqn.params, compat.scan_layout(scan.eqn.params)
    args, by_position = list(operands), {part.operand: part for part in parts}
    for position, axis, start, stop in parts:
        args[position] = jax.lax.slice_in_dim(args[position], start, stop, axis=axis)

    results = scan_like(scan.eqn, lambda *args: _run(params["jaxpr"], by_position, *args)[0], args)
    for position, axis, start, _ in (part for part in parts if part.operand >= constants):
        whole, part = operands[position], results[position - constants]
        results[position - constants] = jax.lax.dynamic_update_slice_in_dim(
            whole, part, start, axis
        )
    return results


def _run(
    jaxpr: Jaxpr, parts: Mapping[int, _Part], *args: Any
) -> tuple[list[Any], dict[int, _Part]]:
    """Runs `jaxpr` where some `args` are only `parts`. It also returns which results are."""
    region = from_jaxpr(jaxpr)
    values = dict(zip(region.inputs, args, strict=True))
    narrow = {region.inputs[position]: part for position, part in parts.items()}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    def among(atoms: Sequence[Any]) -> dict[int, _Part]:
        return {i: narrow[x] for i, x in enumerate(atoms) if isinstance(x, Var) and x in narrow}

    for op in region.ops:
        made: dict[int, _Part] = {}
        if not (own := among(op.inputs)):
            inputs = tuple(free_variables([op]))
            results = as_function(Region(inputs, (op,), op.outputs))(*read(inputs))
        elif op.primitive is primitives.remat_p:
            results = _checkpointed(op, own, made)(*read(op.inputs))
        else:
            results = [shifted(op.operation, own[0].axis, own[0].start, *read(op.inputs))]
            made = own if op.primitive.name in UPDATES else {}
        values.update(zip(op.outputs, results, strict=True))
        narrow.update((op.outputs[position], part) for position, part in made.items())
    return read(region.outputs), among(region.outputs)


def _checkpointed(op: Op, parts: Mapping[int, _Part], made: dict[int, _Part]) -> Any:
    """Returns the checkpoint `op` as a function of parts. Tracing it fills in `made`."""

    @functools.partial(jax.checkpoint, policy=op.params["policy"], prevent_cse=False)
    def run(*args: Any) -> list[Any]:
        results, narrow = _run(inner_code(op.operation.eqn)[0], parts, *args)
        made.update(narrow)
        return results

    return run
