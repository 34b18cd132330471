"""Splits the backward pass of a scan in two, so that its weight gradients can be made later.

dh, dws = scan(backward, dh, hs)   ->   dh, dys = scan(input_gradient, dh, hs)
                                        dws = scan(weight_gradient, hs, dys)
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.convert import as_function, emit, identity_op, to_jaxpr
from jipu.ir.cost import has_contraction
from jipu.ir.ops import Op, Operation, Region, free_variables, needed
from jipu.mesh.rebind import rebound
from jipu.plan.unroll import scan_body


class _Half(NamedTuple):
    """Describes one of the two scans. Its body takes constants, carries and entries, in order."""

    body: Region
    constants: int
    carried: int
    results: tuple[int, ...]  # which outputs of the original scan its first outputs are


def split_scan(op: Op, urgent: Collection[Var], on_mesh: bool) -> list[Op]:
    """Splits a backward scan so that its first half computes only the `urgent` results.

    Any other op, or a scan that is not worth splitting, is returned as it is.
    """
    early = frozenset(i for i, var in enumerate(op.outputs) if var in urgent)
    is_scan = op.primitive is primitives.scan_p and op.phase == "backward" and not op.effects
    if not (is_scan and early and (halves := _halves(op.operation, early))):
        return [op]
    fields: dict[str, Any] = {"origin": op.origin, "stage": op.stage, "phase": op.phase}
    settings = tuple((name, op.params[name]) for name in ("length", "reverse", "unroll"))
    operands, ops = dict(zip(scan_body(op.operation).inputs, op.inputs, strict=True)), []
    for half in halves:
        scanning, results = emit(
            _scan, [operands[var] for var in half.body.inputs], (half, settings, on_mesh), **fields
        )
        pairs = zip(results, half.results, strict=False)
        ops += [*scanning, *(identity_op(value, op.outputs[i], **fields) for value, i in pairs)]
        operands.update(list(zip(half.body.outputs, results, strict=True))[len(half.results) :])
    return ops


@functools.lru_cache(maxsize=64)
def _halves(scan: Operation, early: frozenset[int]) -> tuple[_Half, _Half] | None:
    """Returns a scan for the `early` outputs and one for the rest; None if that has no matmul."""
    body, (constants, carried) = scan_body(scan), compat.scan_layout(scan.eqn.params)
    carries = body.inputs[constants:][:carried]
    outputs = [body.outputs[i] for i in sorted(early)]
    first = needed(body.ops, outputs)
    read = set(free_variables(first, outputs))
    if more := {i for i, var in enumerate(carries) if var in read} - early:
        return _halves(scan, early | more)
    late = [i for i in range(len(body.outputs)) if i not in early]
    rest, done = [body.outputs[i] for i in late], set(first)
    second = [op for op in needed(body.ops, rest) if op not in done]
    if not any(map(has_contraction, second)):
        return None
    given = set(body.inputs).difference(var for i, var in enumerate(carries) if i in early)
    handed = [var for var in free_variables(second, rest) if var not in given]

    def half(
        ops: Sequence[Op], results: Sequence[int], takes: list[Var], gives: list[Var]
    ) -> _Half:
        made = (*(body.outputs[i] for i in results), *gives)
        free = set(free_variables(ops, made))
        fixed, xs = (
            [v for v in part if v in free]
            for part in (body.inputs[:constants], body.inputs[constants + carried :])
        )
        own = [carries[i] for i in results if i < carried]
        return _Half(
            Region((*fixed, *own, *xs, *takes), tuple(ops), made),
            len(fixed),
            len(own),
            tuple(results),
        )

    return half(first, sorted(early), [], handed), half(second, late, handed, [])


def _scan(half: _Half, settings: Any, on_mesh: bool, *args: jax.Array) -> list[jax.Array]:
    body = rebound(to_jaxpr(half.body)) if on_mesh else as_function(half.body)
    start, stop = half.constants, half.constants + half.carried

    def iteration(carry: list[jax.Array], xs: Sequence[jax.Array]) -> Any:
        results = list(body(*args[:start], *carry, *xs))
        return results[: len(carry)], results[len(carry) :]

    carry, ys = jax.lax.scan(iteration, list(args[start:stop]), args[stop:], **dict(settings))
    return [*carry, *ys]
