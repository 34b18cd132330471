"""Moves a cast to the side of its neighbour where there are fewer elements to convert.

Each rewrite takes two ops, where `first` produces the first operand of `second`. It returns ops
that replace both, or None. No rewrite makes a sum less precise, in the forward or backward pass.
"""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax.extend.core import Var, primitives
from jax.sharding import NamedSharding

from jipu.ir.ops import Atom, Op, Operation

_SLICES = (primitives.slice_p, primitives.dynamic_slice_p)


def expand_cast(first: Op, second: Op) -> list[Op] | None:
    """Moves a cast before a broadcast or, in the backward pass, after the matching sum."""
    if first.primitive is primitives.broadcast_in_dim_p and _is_cast(second):
        (small,), (large,) = first.inputs, first.outputs
        keeps_precision = not _is_float(small) or _width(second.outputs[0]) > _width(small)
        if keeps_precision and small.aval.size < large.aval.size:
            cast = _rewired(second, (small,), _retyped(small, second.outputs[0]))
            return [cast, _rewired(first, cast.outputs, second.outputs[0])]
    if _narrows(first) and second.primitive is primitives.reduce_sum_p and second.transposed:
        return _cast_last(first, second)
    return None


def slice_cast(first: Op, second: Op) -> list[Op] | None:
    """Casts after a slice or a look-up, rather than the whole table before it."""
    is_slice = _is_cast(first) and second.primitive in _SLICES
    is_look_up = _narrows(first) and second.primitive is primitives.gather_p
    return _cast_last(first, second) if is_slice or is_look_up else None


def _cast_last(cast: Op, op: Op) -> list[Op] | None:
    (source,), (result,) = cast.inputs, op.outputs
    if result.aval.size >= source.aval.size:
        return None
    moved = _rewired(op, (source, *op.inputs[1:]), _retyped(result, source))
    return [moved, _rewired(cast, moved.outputs, result)]


def _rewired(op: Op, inputs: tuple[Atom, ...], output: Var) -> Op:
    # A transposed cast has an empty sharding of its old operand's rank, which may no longer fit.
    params = {**op.params, "sharding": None} if _is_cast(op) else op.params
    eqn = op.operation.eqn.replace(invars=list(inputs), outvars=[output], params=params)
    return replace(op, operation=Operation(eqn), inputs=inputs, outputs=(output,))


def _retyped(atom: Atom, like: Atom) -> Var:
    return Var(atom.aval.update(dtype=like.aval.dtype, weak_type=like.aval.weak_type))


def _is_cast(op: Op) -> bool:
    if op.primitive is not primitives.convert_element_type_p:
        return False
    sharding = op.params["sharding"]
    return sharding is None or (isinstance(sharding, NamedSharding) and sharding.mesh.empty)


def _narrows(op: Op) -> bool:
    ends = (*op.inputs, *op.outputs)
    return _is_cast(op) and all(map(_is_float, ends)) and _width(ends[1]) < _width(ends[0])


def _is_float(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def _width(atom: Atom) -> int:
    return atom.aval.dtype.itemsize
