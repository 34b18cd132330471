"""Rewrites a `lax.scan` that spans stages, either unrolled or as a state and one iteration.

It also restores the scopes of the equations that `jax.grad` hoists out of a scan.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import JaxprEqn

from jipu import compat
from jipu.errors import source_line
from jipu.frontend.marks import mark_p
from jipu.ir.convert import struct, with_type
from jipu.ir.ops import Op, Origin, Region, Stage, inferred_stages, latest_stage


def unrolled(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """Returns the scan's results, with its body traced once for each iteration."""
    constants, carry, xs = _split(eqn, operands)
    iterations = range(eqn.params["length"])
    ys = {}
    for iteration in reversed(iterations) if eqn.params["reverse"] else iterations:
        entries = [jax.lax.index_in_dim(x, iteration, keepdims=False) for x in xs]
        carry, ys[iteration] = _call_body(eqn, constants, carry, entries)
    stacks = map(jnp.stack, zip(*(ys[iteration] for iteration in iterations), strict=True))
    return _typed_as(eqn.outvars, [*carry, *stacks])


def initial_state(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """Returns the first state for `one_iteration`: a counter, the carry, and zeros for the `ys`."""
    _, carry, _ = _split(eqn, operands)
    ys = [_zeros(struct(var.aval)) for var in eqn.outvars[len(carry) :]]
    return [jnp.int32(0), *_typed_as(eqn.outvars, [*carry, *ys])]


def one_iteration(eqn: JaxprEqn, *operands_and_state: Any) -> list[Any]:
    """Returns the next state, given the scan's operands followed by the current state."""
    constants, carry, xs = _split(eqn, operands_and_state[: len(eqn.invars)])
    iteration, *state = operands_and_state[len(eqn.invars) :]
    carry, ys = state[: len(carry)], state[len(carry) :]
    index = eqn.params["length"] - 1 - iteration if eqn.params["reverse"] else iteration
    entries = [jax.lax.dynamic_index_in_dim(x, index, keepdims=False) for x in xs]
    carry, new = _call_body(eqn, constants, carry, entries)
    ys = [
        jax.lax.dynamic_update_index_in_dim(*pair, index, 0) for pair in zip(ys, new, strict=True)
    ]
    return [iteration + 1, *_typed_as(eqn.outvars, [*carry, *ys])]


def flows_back(body: Region, carried: Sequence[core.Var]) -> bool:
    """Returns whether a stage reads what a later one made in the iteration before.

    The body's first outputs replace `carried`.
    """
    ops = [node for node in body.ops if isinstance(node, Op) and not node.transposed]
    latest: dict[core.Var, Stage] = {}
    for _ in range(2):
        latest = inferred_stages(ops, latest)
        sources = ((op.stage, latest_stage(op.inputs, latest)) for op in ops)
        if any(own and source and source.id > own.id for own, source in sources):
            return True
        pairs = zip(carried, body.outputs, strict=False)
        latest = {var: latest[x] for var, x in pairs if isinstance(x, core.Var) and x in latest}
    return False


def name_stacks(eqns: Sequence[JaxprEqn], differentiated: bool) -> list[Any]:
    """Returns each equation's scopes and transformations.

    `jax.grad` hoists what does not vary out of a scan, marks included, and forgets the scopes that
    were around the scan. Only an equation's traceback still shows that it was inside.
    """
    stacks = [compat.name_stack(eqn) for eqn in eqns]
    scan_line = None
    outer_scopes: tuple[str, ...] = ()
    outer_transforms: tuple[str, ...] = ()
    for position, eqn in reversed(list(enumerate(eqns))):
        scopes, transforms = stacks[position]
        if eqn.primitive is core.primitives.scan_p and (differentiated or "jvp" in transforms):
            scan_line = Origin(traceback=eqn.source_info.traceback).source
            outer_scopes, outer_transforms = scopes, transforms
        elif scan_line and (scopes or eqn.primitive is mark_p):
            is_whole = outer_scopes and scopes[: len(outer_scopes)] == outer_scopes
            callers = (source_line(*frame) for frame in compat.frames(eqn.source_info.traceback))
            if not is_whole and scan_line in callers:
                stacks[position] = outer_scopes + scopes, outer_transforms + transforms
    return stacks


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype, out_sharding=like.sharding)


def _typed_as(results: Sequence[core.Var], values: Sequence[Any]) -> list[Any]:
    """Gives `values` the types of `results`. A weak type matters, since it decides later dtypes."""
    return [with_type(x, var.aval) for var, x in zip(results, values, strict=True)]


def _split(eqn: JaxprEqn, operands: Any) -> tuple[Any, Any, Any]:
    constants, carried = compat.scan_layout(eqn.params)
    end = constants + carried
    return operands[:constants], operands[constants:end], operands[end:]


def _call_body(eqn: JaxprEqn, constants: Any, carry: Any, entries: Any) -> tuple[Any, Any]:
    results = core.jaxpr_as_fun(eqn.params["jaxpr"])(*constants, *carry, *entries)
    return results[: len(carry)], results[len(carry) :]
