"""Puts matmuls and convolutions in a normal form. Ops with equal forms share their code."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Kernel(NamedTuple):
    """Describes `batch` products of [m, k] by [k, n]. A convolution's k includes its window."""

    kind: str
    batch: int
    m: int
    k: int
    n: int
    dtypes: tuple[Any, ...]  # of both operands and the result
    sizes: tuple[int, ...]  # element counts, in the same order
    window: tuple[int, ...] = ()
    attributes: tuple[Any, ...] = ()
    overlap: float = 1.0  # how many rows of a convolution's result read each row of its input
    reads: float = 1.0  # how many positions of the result read each position of the input
    partial_bytes: int = 4  # of each partial sum

    @property
    def has_vector(self) -> bool:
        """Tells whether an operand is a vector, so that the large one is read once, in place."""
        return self.kind == "matmul" and 1 in (self.m, self.k)


def normal_form(eqn: Any) -> Kernel:
    """Returns the normal form of a matmul or convolution.

    Products accumulate in the `preferred_element_type`, or in float32 or wider if there is none.
    """
    size = eqn.outvars[0].aval.dtype.itemsize
    is_given = eqn.params["preferred_element_type"] is not None
    return _shapes(eqn)._replace(partial_bytes=max(size, 2 if is_given else 4))


def _shapes(eqn: Any) -> Kernel:
    lhs, rhs, out = (atom.aval for atom in (*eqn.invars[:2], *eqn.outvars))
    if eqn.primitive.name == "ragged_dot_general":
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        return _matmul(lhs, rhs, out, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)
    if eqn.primitive.name == "dot_general":
        return _matmul(lhs, rhs, out, eqn.params["dimension_numbers"])
    return _convolution(lhs, rhs, out, eqn.params)


def _matmul(lhs: Any, rhs: Any, out: Any, dimensions: Any, groups: Sequence[int] = ()) -> Kernel:
    """Returns a matmul's normal form. Each row of `lhs` uses one entry of `rhs`'s `groups` axes."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimensions

    def side(aval: Any, taken: Sequence[int]) -> tuple[int, Any]:
        return math.prod(n for axis, n in enumerate(aval.shape) if axis not in taken), aval

    # Swapping the operands only transposes the result.
    sides = side(lhs, (*lhs_summed, *lhs_batch)), side(rhs, (*rhs_summed, *rhs_batch, *groups))
    (m, first), (n, second) = sorted(sides, key=lambda side: (side[0], side[1].dtype.name))
    batch, k = (math.prod(lhs.shape[axis] for axis in axes) for axes in (lhs_batch, lhs_summed))
    dtypes, sizes = (first.dtype, second.dtype, out.dtype), (first.size, second.size, out.size)
    return Kernel("matmul", batch, m, k, n, dtypes, sizes)


def _convolution(lhs: Any, rhs: Any, out: Any, params: Mapping[str, Any]) -> Kernel:
    image, filters, result = (
        tuple(aval.shape[axis] for axis in spec)
        for aval, spec in zip((lhs, rhs, out), params["dimension_numbers"], strict=True)
    )
    groups = params["feature_group_count"] * params["batch_group_count"]
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count"
    # Zeros that dilate the input are never multiplied.
    depth = -(-math.prod(filters[1:]) // math.prod(params["lhs_dilation"]))
    rows_read = math.prod(result[2:-1]) * math.prod(filters[2:-1])
    rows = math.prod(image[2:-1]) * math.prod(params["lhs_dilation"][:-1])
    positions = math.prod(image[2:]) * math.prod(params["lhs_dilation"])
    return Kernel(
        "conv",
        batch=groups,
        m=result[0] * math.prod(result[2:]),
        k=depth,
        n=filters[0] // groups,
        dtypes=(lhs.dtype, rhs.dtype, out.dtype),
        sizes=(lhs.size, rhs.size, out.size),
        window=filters[2:],
        attributes=(image, *(params[name] for name in names)),
        overlap=max(1.0, rows_read / max(1, rows)),
        reads=max(1.0, math.prod(result[2:]) * math.prod(filters[2:]) / max(1, positions)),
    )
