"""Lists the axis rules, which say how each primitive can be applied to parts of its arrays.

A rule reads like an einsum. Each axis of each operand and result names a factor, or None:

    dot_general   b i k, b k j -> b i j     the parts' results over k are added up
    cumsum        None d -> None d          axis 0 cannot be split
    reshape       l d -> l None d           l is the major factor of both first axes

Splitting every axis that names a factor at the same fractions, applying the op to each part and
concatenating the results equals applying the op. A part does not need to know its position. A
primitive that is not in the table lets no axis be split, which is always right. `ranges.py` has the
rules for ops that move entries along an axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from jax.extend.core import JaxprEqn, Var

from jipu.ir.primitives import ELEMENTWISE, UPDATES

Factors: TypeAlias = tuple[int | None, ...]  # one for each axis of an array


@dataclass(frozen=True)
class Rule:
    """Names the factor of each axis of an op's operands and results."""

    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    # The `jax.lax` function that combines the parts' results for a factor that no result has.
    combiner: str | None = None

    def is_reduced(self, factor: int) -> bool:
        """Returns whether splitting `factor` gives partial results, which must be combined."""
        return all(factor not in factors for factors in self.results)


def primitive_rule(eqn: JaxprEqn) -> Rule:
    """Returns the rule of `eqn`. It does not look into control flow, as `nested.rule_of` does."""
    if (rule := _TABLE.get(eqn.primitive.name)) is not None and eqn.outvars:
        return rule(eqn)
    return whole_rule(eqn)


def whole_rule(eqn: JaxprEqn) -> Rule:
    """Returns the rule that lets no axis be split."""
    return Rule(_whole(eqn.invars), _whole(eqn.outvars))


def granularity(eqn: JaxprEqn, rule: Rule, factors: Collection[int]) -> int:
    """Returns the largest number of equal parts into which `factors` can be split."""
    arrays = zip((*eqn.invars, *eqn.outvars), (*rule.operands, *rule.results), strict=True)
    return math.gcd(
        *(n for x, own in arrays for n, f in zip(x.aval.shape, own, strict=True) if f in factors)
    )


def on_part(eqn: JaxprEqn, rule: Rule, factors: Collection[int], share: Fraction) -> JaxprEqn:
    """Returns `eqn` with each axis that names one of `factors` scaled by the fraction `share`."""

    def scaled(sizes: Sequence[int], own: Factors) -> tuple[int, ...]:
        return tuple(int(n * share) if f in factors else n for n, f in zip(sizes, own, strict=True))

    def parts(atoms: Sequence[Any], named: Sequence[Factors]) -> list[Var]:
        pairs = zip(atoms, named, strict=True)
        return [Var(x.aval.update(shape=scaled(x.aval.shape, own))) for x, own in pairs]

    name, params = eqn.primitive.name, dict(eqn.params)
    if name in ("broadcast_in_dim", "iota", "reshape"):
        key = "new_sizes" if name == "reshape" else "shape"
        params[key] = scaled(params[key], rule.results[0])
    elif name in ("slice", "dynamic_slice", "gather"):
        key = "limit_indices" if name == "slice" else "slice_sizes"
        batching = params["dimension_numbers"].operand_batching_dims if name == "gather" else ()
        own = tuple(None if axis in batching else f for axis, f in enumerate(rule.operands[0]))
        params[key] = scaled(params[key], own)
    invars, outvars = parts(eqn.invars, rule.operands), parts(eqn.outvars, rule.results)
    return eqn.replace(invars=invars, outvars=outvars, params=params)


def _whole(atoms: Sequence[Any]) -> tuple[Factors, ...]:
    return tuple((None,) * len(getattr(atom.aval, "shape", ())) for atom in atoms)


def _shape(eqn: JaxprEqn, operand: int = 0) -> tuple[int, ...]:
    return eqn.invars[operand].aval.shape


def _aligned(eqn: JaxprEqn, whole: Iterable[int] = ()) -> Rule:
    """Gives axis `i` of every array the factor `i`, except where it is `whole` or broadcast."""
    shape, whole = eqn.outvars[0].aval.shape, set(whole)

    def factors(atom: Any) -> Factors:
        sizes = enumerate(atom.aval.shape)
        return tuple(None if i in whole or shape[i : i + 1] != (n,) else i for i, n in sizes)

    return Rule(tuple(map(factors, eqn.invars)), tuple(map(factors, eqn.outvars)))


def _leading(eqn: JaxprEqn, count: int) -> Rule:
    """Maps the op over the first `count` axes of every array."""
    return _aligned(eqn, range(count, max(x.aval.ndim for x in (*eqn.invars, *eqn.outvars))))


def _resizing(eqn: JaxprEqn, operand: int = 0) -> Rule:
    """Returns a rule that splits only the axes on which that operand has the result's size."""
    sizes = zip(_shape(eqn, operand), eqn.outvars[0].aval.shape, strict=True)
    return _aligned(eqn, (axis for axis, (own, result) in enumerate(sizes) if own != result))


def _each_apart(eqn: JaxprEqn) -> Rule:
    """Gives each operand and its result factors of their own."""
    rank = max(x.aval.ndim for x in eqn.invars)
    own = tuple(tuple(range(i * rank, i * rank + x.aval.ndim)) for i, x in enumerate(eqn.invars))
    return Rule(own, own)


def _dropping(eqn: JaxprEqn, axes: Collection[int], combiner: str | None = None) -> Rule:
    """Returns the rule of an op that removes `axes`, which can be split only with a `combiner`."""
    every = range(len(_shape(eqn)))
    operand = tuple(None if axis in axes and not combiner else axis for axis in every)
    kept = tuple(axis for axis in every if axis not in axes)
    return Rule((operand,), (kept,) * len(eqn.outvars), combiner)


def _reduction(combiner: str | None) -> Callable[[JaxprEqn], Rule]:
    return lambda eqn: _dropping(eqn, eqn.params["axes"], combiner)


def _stack(eqn: JaxprEqn) -> Rule:
    own, axis = tuple(range(len(_shape(eqn)))), eqn.params["axis"]
    return Rule((own,) * len(eqn.invars), ((*own[:axis], None, *own[axis:]),))


def _transpose(eqn: JaxprEqn) -> Rule:
    return Rule((tuple(range(len(_shape(eqn)))),), (tuple(map(int, eqn.params["permutation"])),))


def _broadcast(eqn: JaxprEqn) -> Rule:
    shape = eqn.params["shape"]
    pairs = zip(eqn.params["broadcast_dimensions"], _shape(eqn), strict=True)
    operand = tuple(int(axis) if shape[axis] == size else None for axis, size in pairs)
    return Rule((operand,), (tuple(range(len(shape))),))


def _reshape(eqn: JaxprEqn) -> Rule:
    """Pairs the axes that have equally many elements before them, so that their parts agree."""
    order = eqn.params["dimensions"] or range(len(_shape(eqn)))
    old, new = (
        [math.prod(shape[:i]) if size > 1 else None for i, size in enumerate(shape)]
        for shape in ([_shape(eqn)[axis] for axis in order], eqn.outvars[0].aval.shape)
    )
    shared = set(old) & set(new) if eqn.outvars[0].aval.size else ()
    operand = (old[list(order).index(axis)] for axis in range(len(old)))
    before, after = (tuple(f if f in shared else None for f in own) for own in (operand, new))
    return Rule((before,), (after,))


def _pad(eqn: JaxprEqn) -> Rule:
    return _aligned(eqn, (i for i, pads in enumerate(eqn.params["padding_config"]) if any(pads)))


def _dot(eqn: JaxprEqn) -> Rule:
    summed, batch = eqn.params["dimension_numbers"]
    result: list[int] = list(range(len(batch[0])))
    operands = []
    for side in range(2):
        own = {axis: factor for factor, axis in enumerate((*batch[side], *summed[side]))}
        for axis in range(len(_shape(eqn, side))):
            if axis not in own:
                own[axis] = len(summed[0]) + len(result)
                result.append(own[axis])
        operands.append(tuple(factor for _, factor in sorted(own.items())))
    return Rule(tuple(operands), (tuple(result),), "add")


def _convolution(eqn: JaxprEqn) -> Rule:
    """Names the batch (0), output (1) and input (2) features as factors, unless grouped."""
    is_plain = eqn.params["batch_group_count"] == 1
    is_dense = is_plain and eqn.params["feature_group_count"] == 1
    batch = 0 if is_plain else None
    outer, inner = (1, 2) if is_dense else (None, None)
    named = (batch, inner), (outer, inner), (batch, outer)
    left, right, result = (
        tuple(map(dict(zip(spec[:2], factors, strict=True)).get, range(len(spec))))
        for spec, factors in zip(eqn.params["dimension_numbers"], named, strict=True)
    )
    return Rule((left, right), (result,), "add")


def _indexing(
    eqn: JaxprEqn,
    entries: Sequence[int],
    window_axes: Sequence[int],
    dropped: Collection[int],
    indexed: Collection[int],
    batching: dict[int, int],
    free_rows: bool,
) -> tuple[Factors, Factors, Factors]:
    """Returns the factors of a gather's or scatter's operand, its indices, and its `entries`.

    `batching` maps axes of the indices to the operand's. With `free_rows`, the indices' other axes
    are factors too.
    """
    shape = _shape(eqn)
    windowed = [a for a in range(len(shape)) if a not in (*dropped, *batching.values())]
    window = {
        at: axis
        for at, axis in zip(window_axes, windowed, strict=True)
        if axis not in indexed and entries[at] == shape[axis]
    }
    rows = [
        batching.get(axis, len(shape) + axis if free_rows else None)
        for axis in range(len(_shape(eqn, 1)) - 1)
    ]
    named = window | dict(
        zip((at for at in range(len(entries)) if at not in window_axes), rows, strict=True)
    )
    operand = tuple(axis if axis in named.values() else None for axis in range(len(shape)))
    return operand, (*rows, None), tuple(map(named.get, range(len(entries))))


def _gather(eqn: JaxprEqn) -> Rule:
    n = eqn.params["dimension_numbers"]
    batching = dict(zip(n.start_indices_batching_dims, n.operand_batching_dims, strict=True))
    layout = n.offset_dims, n.collapsed_slice_dims, n.start_index_map, batching
    operand, indices, result = _indexing(eqn, eqn.outvars[0].aval.shape, *layout, free_rows=True)
    return Rule((operand, indices), (result,))


def _scatter(eqn: JaxprEqn) -> Rule:
    n = eqn.params["dimension_numbers"]
    batching = dict(zip(n.scatter_indices_batching_dims, n.operand_batching_dims, strict=True))
    layout = n.update_window_dims, n.inserted_window_dims, n.scatter_dims_to_operand_dims, batching
    operands = _indexing(eqn, _shape(eqn, 2), *layout, free_rows=False)
    return Rule(operands, operands[:1])


def _each(names: str | Iterable[str], rule: Callable[[JaxprEqn], Rule]) -> dict[str, Any]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, rule)


_TABLE: dict[str, Callable[[JaxprEqn], Rule]] = {
    **_each(ELEMENTWISE, _aligned),
    **_each("name stop_gradient sharding_constraint reshard threefry2x32 random_fold_in", _aligned),
    **_each(
        "bitcast_convert_type random_bits random_clone random_seed random_split random_unwrap "
        "random_wrap",
        lambda eqn: _leading(eqn, min(len(_shape(eqn)), eqn.outvars[0].aval.ndim)),
    ),
    **_each("optimization_barrier device_put pvary", _each_apart),
    **_each(
        "cholesky eig eigh lu qr svd triangular_solve",
        lambda eqn: _leading(eqn, len(_shape(eqn)) - 2),
    ),
    **_each(
        "cumsum cumprod cummax cummin cumlogsumexp split top_k jipu_stack jipu_unstack",
        lambda eqn: _aligned(eqn, [eqn.params["axis"]]),
    ),
    **_each("concatenate sort iota", lambda eqn: _aligned(eqn, [eqn.params["dimension"]])),
    **_each("slice dynamic_slice tile", _resizing),
    **_each(UPDATES, _scatter),
    **_each("argmax argmin", _reduction(None)),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_update_slice": lambda eqn: _resizing(eqn, 1),
    "fft": lambda eqn: _leading(eqn, len(_shape(eqn)) - len(eqn.params["fft_lengths"])),
    "gather": _gather,
    "pad": _pad,
    "reduce_and": _reduction("bitwise_and"),
    "reduce_max": _reduction("max"),
    "reduce_min": _reduction("min"),
    "reduce_or": _reduction("bitwise_or"),
    "reduce_prod": _reduction("mul"),
    "reduce_sum": _reduction("add"),
    "reduce_xor": _reduction("bitwise_xor"),
    "reshape": _reshape,
    "rev": lambda eqn: _aligned(eqn, eqn.params["dimensions"]),
    "squeeze": lambda eqn: _dropping(eqn, eqn.params["dimensions"]),
    "stack": _stack,
    "transpose": _transpose,
    "unstack": lambda eqn: _dropping(eqn, [eqn.params["axis"]]),
}
