"""Runs a task op by op, and into its loops and calls, to find the op that makes a NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jipu import compat
from jipu.frontend.layers import scans_operands
from jipu.ir.convert import is_library_call, to_jaxpr
from jipu.ir.ops import Op, Origin, nested_eqns
from jipu.plan.types import Plan, Task
from jipu.plan.unroll import InLayer

IsInvalid = Callable[[Sequence[Any]], bool]


class Culprit(NamedTuple):
    """Describes the first op whose results are invalid."""

    name: str
    source: str
    phase: str  # "forward", "recompute", "backward" or "outer"
    iterations: str  # of the loops around it, in words


def first_invalid(
    is_invalid: IsInvalid, plan: Plan, task: Task, args: Sequence[Any]
) -> Culprit | None:
    """Returns the first op with invalid results, or None if there is none.

    A loaded task has no ops, so it always gives None.
    """
    if task.region is None or not (found := _first(is_invalid, to_jaxpr(task.region), args)):
        return None
    position, eqn, args = found
    op = task.region.ops[position]
    origin, phase, has_own_lines = op.origin, op.phase, True
    loops = [_layer(plan, origin.scan, origin.layer)] if isinstance(origin, InLayer) else []
    is_over_layers = not loops and _is_over_layers(op)
    while True:
        has_own_lines &= not is_library_call(eqn)
        bodies = ((i, _first(is_invalid, *body)) for i, body in _runs(eqn, args))
        iteration, found = next((each for each in bodies if each[1]), (None, None))
        if found is None:
            return Culprit(eqn.primitive.name, origin.source, phase, ", ".join(loops))
        _, eqn, args = found
        if iteration is not None:
            is_layer = is_over_layers and not loops
            loops.append(_layer(plan, op, iteration) if is_layer else f"iteration {iteration}")
        if has_own_lines:
            origin = Origin("", eqn.source_info.traceback, origin.source)
        if "rematted_computation" in compat.name_stack(eqn)[0]:
            phase = "recompute"


def _is_over_layers(op: Op) -> bool:
    """Tells whether `op` is a scan that takes entries of stacks, or a call that holds one."""
    return any(map(scans_operands, nested_eqns(op.operation.eqn)))


def _layer(plan: Plan, scan: Op, index: int) -> str:
    """Names a layer by its index in the whole stack, of which `scan` runs one stage's part."""
    site, lengths = compat.call_sites(scan.origin.traceback), dict[Any, int]()
    is_reversed = False
    for op in plan.ops:
        op = op.origin.scan if isinstance(op.origin, InLayer) else op
        is_part = scans_operands(op.operation.eqn) and op.phase in ("forward", "outer")
        if is_part and not op.transposed and compat.call_sites(op.origin.traceback) == site:
            lengths[op.stage], is_reversed = op.params["length"], op.params["reverse"]
    stages = sorted(lengths, reverse=is_reversed)
    before = stages[: stages.index(scan.stage)] if scan.stage in stages else []
    return f"layer {index + sum(lengths[stage] for stage in before)}"


def _first(
    is_invalid: IsInvalid, jaxpr: Jaxpr, args: Sequence[Any]
) -> tuple[int, JaxprEqn, list[Any]] | None:
    """Returns the position, equation and operands of the first equation with invalid results."""
    code = jaxpr.jaxpr
    values = dict(zip([*code.constvars, *code.invars], [*jaxpr.consts, *args], strict=True))
    for position, eqn in enumerate(code.eqns):
        operands = [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
        inputs = list(dict.fromkeys(x for x in eqn.invars if not isinstance(x, Literal)))
        results = jaxpr_as_fun(compat.make_jaxpr(inputs, [eqn], eqn.outvars))(
            *map(values.get, inputs)
        )
        if is_invalid(results):
            return position, eqn, operands
        values.update(zip(eqn.outvars, results, strict=True))
    return None


def _runs(
    eqn: JaxprEqn, args: Sequence[Any]
) -> Iterator[tuple[int | None, tuple[Jaxpr, Sequence[Any]]]]:
    """Yields each run of a jaxpr inside `eqn`: its iteration if any, the jaxpr, its arguments."""
    params, name, inner = eqn.params, eqn.primitive.name, list(compat.inner_jaxprs(eqn.params))
    if name == "scan":
        fixed, carried = compat.scan_layout(params)
        carry, body = args[fixed : fixed + carried], jax.jit(jaxpr_as_fun(inner[0]))
        for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
            own = [*args[:fixed], *carry, *(x[i] for x in args[fixed + carried :])]
            yield i, (inner[0], own)
            carry = body(*own)[:carried]
    elif name == "while":
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        test, body = (jax.jit(jaxpr_as_fun(params[key])) for key in ("cond_jaxpr", "body_jaxpr"))
        carry, i = args[fixed:], 0
        while test(*args[:tested], *carry)[0].any():
            yield i, (params["body_jaxpr"], [*args[tested:fixed], *carry])
            carry, i = body(*args[tested:fixed], *carry), i + 1
    elif name == "cond":
        yield None, (inner[int(args[0])], args[1:])
    elif name in (
        "jit",
        "closed_call",
        "checkpoint",
        "remat2",
        "custom_jvp_call",
        "custom_vjp_call",
    ):
        yield None, (inner[0], args)
