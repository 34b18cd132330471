"""Counts the bytes in a value and the work in an op, from shapes alone."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jax import ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, primitives

from jipu import compat
from jipu.ir.ops import Atom, Op, Operation, inner_code, nested_eqns
from jipu.ir.primitives import CONTRACTIONS, FUSED_CONTRACTIONS, VIEWS
from jipu.options import REPLICA_AXIS, STAGE_AXIS


def size_bytes(aval: ShapedArray | ShapeDtypeStruct) -> int:
    dtype = aval.dtype if hasattr(aval.dtype, "itemsize") else compat.stored_dtype(aval.dtype)
    return math.prod(aval.shape) * dtype.itemsize  # type: ignore[union-attr]


def total_bytes(atoms: Iterable[Atom]) -> int:
    return sum(size_bytes(atom.aval) for atom in atoms)


def is_contraction(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    """Returns whether the primitive is a matmul, a convolution, or a Pallas kernel with one."""
    if primitive.name == "pallas_call":
        return _kernel_flops(params) > 0
    return primitive.name in CONTRACTIONS or primitive.name in FUSED_CONTRACTIONS


def has_contraction(op: Op) -> bool:
    """Returns whether `op` is or contains a contraction."""
    return any(is_contraction(eqn.primitive, eqn.params) for eqn in nested_eqns(op.operation.eqn))


class Work(NamedTuple):
    """Counts the FLOPs of contractions by operand width, the bytes accessed, and the ops run."""

    half_flops: int = 0
    full_flops: int = 0
    bytes: int = 0
    ops: int = 0

    def shared_by(self, devices: int) -> Work:
        """Returns one device's work, if each op is split evenly over `devices`."""
        half, full, touched, ops = self
        return Work(half // devices, full // devices, touched // devices, ops)


def work(ops: Iterable[Op]) -> Work:
    return total_work(_operation_work(op.operation) for op in ops)


def _operation_work(operation: Operation) -> Work:
    """Returns the work in `operation`, cached because the planner asks for it many times."""
    if operation not in _known:
        _known[operation] = _eqn_work(operation.eqn)
    return _known[operation]


_known: weakref.WeakKeyDictionary[Operation, Work] = weakref.WeakKeyDictionary()


def total_work(works: Iterable[Work], times: int = 1) -> Work:
    return Work(*(times * sum(column) for column in zip(*works, strict=True)))


def _eqn_work(eqn: JaxprEqn) -> Work:
    name = eqn.primitive.name
    if name in VIEWS or name == "optimization_barrier":
        return Work()
    if name == "scatter":  # in place, as a cache is written
        return Work(bytes=2 * total_bytes(eqn.invars[1:]), ops=1)
    if name == "gather" or name.endswith("slice"):
        moved = eqn.invars[1] if name == "dynamic_update_slice" else eqn.outvars[0]
        return Work(bytes=2 * size_bytes(moved.aval), ops=1)
    if bodies := [total_work(map(_eqn_work, jaxpr.jaxpr.eqns)) for jaxpr in inner_code(eqn)]:
        if eqn.primitive is primitives.cond_p:
            return max(bodies, key=sum)
        if name == "shard_map":  # its body is one device's part
            return total_work(bodies, _shards(eqn))._replace(ops=bodies[0].ops)
        return total_work(bodies, eqn.params.get("length", 1))  # a `while` counts once
    flops, touched = flops_of(eqn), total_bytes([*eqn.invars, *eqn.outvars])
    is_half = flops > 0 and bool(eqn.invars) and eqn.invars[0].aval.dtype.itemsize <= 2
    return Work(flops, 0, touched, 1) if is_half else Work(0, flops, touched, 1)


def _shards(eqn: JaxprEqn) -> int:
    """Returns how many of a stage's devices run the body of a `shard_map`."""
    own = eqn.params["newly_manual_axes"] - {STAGE_AXIS, REPLICA_AXIS}
    return math.prod(eqn.params["mesh"].shape[axis] for axis in own)


def _kernel_flops(params: Mapping[str, Any]) -> int:
    """Returns the FLOPs of a Pallas kernel over its grid. A dynamic grid size counts as 1."""
    eqns = (inner for eqn in params["jaxpr"].eqns for inner in nested_eqns(eqn))
    grid = math.prod(size for size in params["grid_mapping"].grid if isinstance(size, int))
    return grid * sum(map(flops_of, eqns))


def attention_width(eqn: JaxprEqn) -> int:
    """Returns the head dimension if `eqn` is fused attention or its gradient, and else 0."""
    is_attention = eqn.primitive.name.startswith(("dot_product_attention", "jipu_attention"))
    return eqn.invars[0].aval.shape[-1] if is_attention else 0


def useful_flops(ops: Iterable[Op]) -> int:
    """Returns the FLOPs of the contractions in `ops`, not counting recomputation."""
    counts = Counter(op.operation for op in ops if op.phase != "recompute")
    return sum(count * _useful_flops(operation.eqn) for operation, count in counts.items())


def _useful_flops(eqn: JaxprEqn) -> int:
    bodies = [
        sum(
            _useful_flops(inner)
            for inner in jaxpr.jaxpr.eqns
            if "rematted_computation" not in compat.name_stack(inner)[0]
        )
        for jaxpr in inner_code(eqn)
    ]
    if not bodies:
        # A fifth of the work in the gradient of fused attention recomputes the scores.
        repeats = attention_width(eqn) and "bwd" in eqn.primitive.name
        return flops_of(eqn) * (4 if repeats else 5) // 5
    if eqn.primitive is primitives.cond_p:
        return max(bodies)
    times = _shards(eqn) if eqn.primitive.name == "shard_map" else eqn.params.get("length", 1)
    return times * sum(bodies)


def _fused_flops(eqn: JaxprEqn) -> int:
    name, (first, second, *_) = eqn.primitive.name, (atom.aval for atom in eqn.invars)
    result = eqn.outvars[0].aval
    if attention_width(eqn):
        keys = second.shape[-2 if eqn.params.get("layout") else -3]  # BNTH or BTNH
        mask = getattr(eqn.params.get("mask_type"), "name", "")
        is_causal = (
            "CAUSAL" in mask or eqn.params.get("is_causal") or eqn.params.get("use_causal_mask")
        )
        window = min(keys, eqn.params.get("sliding_window_length") or keys)
        seen = window - window**2 / (2 * keys) if is_causal or window < keys else keys  # on average
        return int((10 if "bwd" in name else 4) * first.size * seen)
    if name.startswith("scaled"):
        return 2 * result.size * first.shape[-1]
    return 2 * first.size * (result.shape[-1] if result.ndim > 1 else 1)  # `first` is the nonzeros


def flops_of(eqn: JaxprEqn) -> int:
    if eqn.primitive.name == "pallas_call":
        return _kernel_flops(eqn.params)
    if eqn.primitive.name in FUSED_CONTRACTIONS:
        return _fused_flops(eqn)
    if eqn.primitive.name == "ragged_dot_general":  # each element on the left meets one group
        numbers, right = eqn.params["ragged_dot_dimension_numbers"], eqn.invars[1].aval
        (_, summed), (_, batch) = numbers.dot_dimension_numbers
        taken = {*summed, *batch, *numbers.rhs_group_dimensions}
        columns = math.prod(n for axis, n in enumerate(right.shape) if axis not in taken)
        return 2 * eqn.invars[0].aval.size * columns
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
