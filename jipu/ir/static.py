"""Evaluates the small integer arrays that depend on no argument, such as the `i` in `stack[i]`.

An index vector may be known only in part, as in `cache.at[i, :, position]`. So the values are
float64 arrays, with NaN for each element that is known only at run time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jipu.ir.ops import Atom, Op

Known: TypeAlias = Mapping[Var, np.ndarray]

_MOST_ELEMENTS = 4096
_LARGEST = 2**31 - 1  # Products of such numbers are either exact in float64, or out of range.

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "and": np.logical_and,
    "div": lambda x, y: np.trunc(x / y),
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "rem": np.fmod,
    "select_n": lambda which, *cases: np.choose(np.nan_to_num(which).astype(int), cases),
    "sign": np.sign,
    "sub": np.subtract,
}


def is_index(atom: Atom) -> bool:
    """Returns whether `atom` is a small array of integers or booleans."""
    dtype = atom.aval.dtype
    return atom.aval.size <= _MOST_ELEMENTS and (
        dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.integer)
    )


def value_of(atom: Atom, known: Known) -> np.ndarray:
    """Returns what is known of `atom`, which must pass `is_index`."""
    if isinstance(atom, Literal):
        return np.asarray(atom.val, np.float64)
    return known[atom] if atom in known else np.full(atom.aval.shape, np.nan)


def evaluate(op: Op, known: dict[Var, np.ndarray]) -> None:
    """Adds the result of `op` to `known`, if any of it is known statically."""
    if len(op.outputs) != 1 or not all(map(is_index, (*op.inputs, *op.outputs))):
        return
    if op.inputs and not any(isinstance(x, Literal) or x in known for x in op.inputs):
        return
    with np.errstate(all="ignore"):
        value = _result(op, [value_of(atom, known) for atom in op.inputs])
    if value is not None:
        dtype = op.outputs[0].aval.dtype
        low, high = (0, 1) if dtype == jnp.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        fits = (value >= max(low, -_LARGEST)) & (value <= min(high, _LARGEST))  # else it wraps
        known[op.outputs[0]] = np.where(fits, value, np.nan)


def _result(op: Op, values: list[np.ndarray]) -> np.ndarray | None:
    name, params, aval = op.primitive.name, op.params, op.outputs[0].aval
    if name in _ARITHMETIC and (name != "and" or aval.dtype == jnp.bool_):
        unknown = functools.reduce(np.logical_or, map(np.isnan, values))
        return np.where(unknown, np.nan, _ARITHMETIC[name](*values))
    if name in ("convert_element_type", "reshape", "name") and params.get("dimensions") is None:
        return values[0].reshape(aval.shape)
    if name in ("broadcast_in_dim", "iota"):
        axes = params["broadcast_dimensions"] if values else (params["dimension"],)
        value = values[0] if values else np.arange(aval.shape[axes[0]], dtype=np.float64)
        others = [axis for axis in range(aval.ndim) if axis not in axes]
        is_ordered = list(axes) == sorted(axes)
        return np.broadcast_to(np.expand_dims(value, others), aval.shape) if is_ordered else None
    if name == "squeeze":
        return values[0].reshape(aval.shape)
    if name == "concatenate":
        return np.concatenate(values, params["dimension"])
    if name == "rev":
        return np.flip(values[0], params["dimensions"])
    if name == "slice":
        steps = params["strides"] or [1] * aval.ndim
        return values[0][tuple(map(slice, params["start_indices"], params["limit_indices"], steps))]
    return None
