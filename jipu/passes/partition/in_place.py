"""Makes a scan over layers update their caches in place.

A scan's `ys` are a new array, so XLA would fill a second cache for every token, and copy it back.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jipu import compat
from jipu.ir.convert import as_function, from_jaxpr, replacing, with_type
from jipu.ir.lineage import updated_operands
from jipu.ir.ops import Loop, Node, Op, Operation, Region
from jipu.ir.windows import Cut, on_whole


def with_updates_in_place(region: Region) -> Region:
    """Makes scans carry the `xs` that they update, except in loops that will be differentiated."""
    return replace(region, ops=tuple(new for node in region.ops for new in _in_place(node)))


def _in_place(op: Node) -> list[Any]:
    if isinstance(op, Loop) and op.objective is None:
        return [op.map_body(with_updates_in_place)]
    if not isinstance(op, Op) or op.primitive is not primitives.scan_p or op.stage is None:
        return [op]
    if not (pairs := tuple(updated_operands(op).items())):
        return [op]
    return replacing(op, _carrying, op.operation, pairs)


def _carrying(scan: Operation, pairs: tuple[tuple[int, int], ...], *operands: Any) -> list[Any]:
    """Runs `scan` with its updated `xs` carried. `pairs` has their (result, operand) positions."""
    params, (constants, carried) = scan.eqn.params, compat.scan_layout(scan.eqn.params)
    end, results = constants + carried, dict(pairs)
    wholes = {result: (i, Var(scan.eqn.invars[i].aval)) for result, i in pairs}
    body = as_function(on_whole(from_jaxpr(params["jaxpr"]), wholes, Cut(0, None), scan))

    def iteration(state: Any, entries: Any) -> Any:
        (carry, caches), (index, xs) = state, entries
        own = (value for _, value in sorted((xs | caches).items()))
        new = dict(enumerate(body(*operands[:constants], *carry, *own, index)))
        caches = {i: new.pop(result) for result, i in pairs}
        return ([new.pop(position) for position in range(carried)], caches), new

    xs = dict(list(enumerate(operands))[end:])
    first = list(operands[constants:end]), {i: xs.pop(i) for i in results.values()}
    entries = jnp.arange(params["length"], dtype=jnp.int32), xs
    (carry, caches), ys = jax.lax.scan(
        iteration, first, entries, reverse=params["reverse"], unroll=params["unroll"]
    )
    made = dict(enumerate(carry)) | ys | {result: caches[i] for result, i in pairs}
    return [with_type(made[i], var.aval) for i, var in enumerate(scan.eqn.outvars)]
