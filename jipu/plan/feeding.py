"""Finds the arguments that loops can read from host memory, one micro-batch at a time.

Such an argument is "fed": the device never has to hold the full batch.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import jax
from jax.extend.core import Var

from jipu.frontend.windows import cut_from
from jipu.ir.convert import emit
from jipu.ir.ops import (
    Loop,
    Node,
    Op,
    Region,
    free_variables,
    is_pipeline,
    needed,
    producers,
    rename,
    rewire,
    variables,
)
from jipu.ir.slicing import one_part
from jipu.plan.pack import before_first_use


def with_feeds(region: Region, arguments: Collection[Var]) -> tuple[Region, dict[Var, int]]:
    """Returns the partitioned `region` with feeds, and the batch axis of each fed binder.

    An argument is fed if nothing needs all of it at once. Row-wise ops on it ahead of a loop, such
    as a cast, move into the loop.
    """
    made_by = producers(op for op in region.ops if isinstance(op, Op))
    allowed = {var for var in arguments if _is_plain(var)}
    while True:
        axes: dict[Var, int] = {}
        nodes: list[Node] = [
            _fed(node, made_by, allowed, axes) if is_pipeline(node) else node for node in region.ops
        ]
        nodes = needed(nodes, region.outputs)
        fed, whole = set[Var](), set(variables(region.outputs))
        for node in nodes:
            binders = node.binders if isinstance(node, Loop) else [None] * len(node.inputs)
            for atom, binder in zip(node.inputs, binders, strict=True):
                (fed if binder in axes else whole).update(variables([atom]))
        if fed.isdisjoint(whole):
            return (replace(region, ops=tuple(nodes)) if fed else region), axes
        allowed -= whole


def sliced_arguments(region: Region, arguments: Collection[Var]) -> set[Var]:
    """Returns the arguments whose only use is to be split, unchanged, into micro-batches."""
    cut, whole = set[Var](), set(variables(region.outputs))
    for node in region.ops:
        for position, atom in enumerate(node.inputs):
            is_cut = isinstance(node, Loop) and node.binders[position] in node.sliced
            (cut if is_cut else whole).update(variables([atom]))
    return cut.intersection(arguments) - whole


def _is_plain(var: Var) -> bool:
    """Returns whether `var` is not empty and a NumPy array can hold it without losing its type."""
    aval = var.aval
    is_extended = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
    return aval.size > 0 and not (is_extended or aval.weak_type or aval.dtype == jax.dtypes.float0)


def _fed(loop: Loop, made_by: Mapping[Var, Op], allowed: set[Var], axes: dict[Var, int]) -> Loop:
    """Returns `loop` fed from the `allowed` arguments, and adds its fed binders to `axes`."""
    operands = dict(loop.operands)
    sliced, ops = set(loop.sliced), list(loop.ops)
    leaving = {*variables(loop.roots), *loop.parameters}
    for binder in (binder for binder in loop.binders if binder in loop.sliced):
        if not isinstance(batch := operands[binder], Var):
            continue
        # `in_axes` reshapes and transposes the batch for an axis other than 0.
        window = cut_from(batch, made_by) if batch.aval.shape[1:] == binder.aval.shape else None
        batch, axis = window[:2] if window else (batch, 0)
        if batch in allowed:
            operands[binder], axes[binder] = batch, axis
            continue
        if binder in leaving or batch.aval.shape[axis] % loop.length:
            continue
        region, wholes = one_part([(batch, axis)], loop.length, made_by)
        making, (value,) = list(region.ops), region.outputs
        sources = dict(zip(wholes, region.inputs, strict=False))
        if not making or not sources or any(whole not in allowed for whole, _ in sources):
            continue
        if value.aval.shape != binder.aval.shape:
            shaping, (value,) = emit(_reshaped, (value,), (binder.aval.shape,), origin=loop.origin)
            making += shaping
        extras = {v: Var(v.aval) for v in free_variables(making) if v not in sources.values()}
        stage = next(op.stage for op in ops if any(x is binder for x in op.inputs))
        making = [rename(rewire(op, extras), {value: binder}) for op in making]
        making = [replace(op, stage=stage, phase="forward") for op in making]
        ops = before_first_use(ops, {binder: making})
        del operands[binder]
        operands |= {inner: outer for outer, inner in extras.items()}
        operands |= {inner: whole for (whole, _), inner in sources.items()}
        axes |= {inner: along for (_, along), inner in sources.items()}
        sliced = sliced.union(sources.values()) - {binder}
    return loop.bound_to(operands, sliced=frozenset(sliced), ops=tuple(ops))


def _reshaped(shape: tuple[int, ...], value: jax.Array) -> jax.Array:
    return value.reshape(shape)
