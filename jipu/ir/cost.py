"""The size of a value and the work in an op, counted from shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax.extend.core import primitives

from jipu.ir.ops import Op, inner_code, nested_eqns
from jipu.ir.primitives import VIEWS

CONTRACTIONS = (primitives.dot_general_p, primitives.conv_general_dilated_p)


def size_bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize


def total_bytes(atoms: Iterable[Any]) -> int:
    return sum(size_bytes(atom.aval) for atom in atoms)


def has_contraction(op: Op) -> bool:
    """Whether `op` is, or has inside it, a matmul or a convolution."""
    return any(eqn.primitive in CONTRACTIONS for eqn in nested_eqns(op.operation.eqn))


class Work(NamedTuple):
    """The FLOPs in contractions, by operand width; the bytes that ops touch; and how many run."""

    half_flops: int = 0
    full_flops: int = 0
    bytes: int = 0
    ops: int = 0


def work(ops: Iterable[Op]) -> Work:
    return total_work(_eqn_work(op.operation.eqn) for op in ops)


def total_work(works: Iterable[Work], times: int = 1) -> Work:
    return Work(*(times * sum(column) for column in zip(*works, strict=True)))


def _eqn_work(eqn: Any) -> Work:
    name = eqn.primitive.name
    if name in VIEWS:
        return Work()
    if name == "gather" or name.endswith("slice"):
        moved = eqn.invars[1] if name == "dynamic_update_slice" else eqn.outvars[0]
        return Work(bytes=2 * size_bytes(moved.aval), ops=1)
    if bodies := [total_work(map(_eqn_work, jaxpr.jaxpr.eqns)) for jaxpr in inner_code(eqn)]:
        if eqn.primitive is primitives.cond_p:
            return max(bodies, key=sum)
        return total_work(bodies, eqn.params.get("length", 1))  # a `while` counts as one trip
    flops, touched = _flops(eqn), total_bytes([*eqn.invars, *eqn.outvars])
    is_half = flops > 0 and eqn.invars[0].aval.dtype.itemsize <= 2
    return Work(flops, 0, touched, 1) if is_half else Work(0, flops, touched, 1)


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
