"""The size of a value and the work in an op, counted from shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from jax.extend.core import primitives

from jipu import compat
from jipu.ir.ops import Op

# These change how a buffer is read, and move nothing.
VIEWS = frozenset({"reshape", "squeeze", "transpose", "broadcast_in_dim", "name", "stop_gradient"})
CONTRACTIONS = (primitives.dot_general_p, primitives.conv_general_dilated_p)


def size_bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize


def total_bytes(atoms: Iterable[Any]) -> int:
    return sum(size_bytes(atom.aval) for atom in atoms)


def work(ops: Iterable[Op]) -> tuple[int, int]:
    """The FLOPs in the matmuls and convolutions of `ops`, and the bytes that all of them touch."""
    return _total(op.operation.eqn for op in ops)


def _total(eqns: Iterable[Any]) -> tuple[int, int]:
    flops = touched = 0
    for eqn in eqns:
        eqn_flops, eqn_bytes = _eqn_work(eqn)
        flops += eqn_flops
        touched += eqn_bytes
    return flops, touched


def _eqn_work(eqn: Any) -> tuple[int, int]:
    name = eqn.primitive.name
    if name in VIEWS:
        return 0, 0
    if name == "gather" or name.endswith("slice"):
        moved = eqn.invars[1] if name == "dynamic_update_slice" else eqn.outvars[0]
        return 0, 2 * size_bytes(moved.aval)
    bodies = [_total(jaxpr.jaxpr.eqns) for jaxpr in compat.inner_jaxprs(eqn.params)]
    if bodies and not name.startswith(("scatter", "reduce", "select_and")):
        if eqn.primitive is primitives.cond_p:
            return max(bodies)
        times = eqn.params.get("length", 1)  # a `while` counts as one trip
        return times * sum(body[0] for body in bodies), times * sum(body[1] for body in bodies)
    return _flops(eqn), total_bytes([*eqn.invars, *eqn.outvars])


def _flops(eqn: Any) -> int:
    if eqn.primitive is primitives.dot_general_p:
        (contracted, _), _ = eqn.params["dimension_numbers"]
        depth = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    elif eqn.primitive is primitives.conv_general_dilated_p:
        kernel = eqn.invars[1].aval
        output_channels = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        # Zeros that dilate the input are never multiplied.
        depth = kernel.size // max(1, output_channels * math.prod(eqn.params["lhs_dilation"]))
    else:
        return 0
    return 2 * eqn.outvars[0].aval.size * max(1, depth)
