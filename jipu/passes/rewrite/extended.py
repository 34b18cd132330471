"""Keeps a library's own dtypes, such as Flax's `fp32_max_grad`, inside single ops.

Such a dtype changes only how gradients are added. After differentiation, plain arrays can therefore
pass between the ops, and so between tasks and devices.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Var

from jipu import compat
from jipu.errors import refusal
from jipu.ir.convert import as_function, struct
from jipu.ir.ops import Atom, Op, Operation, Region, substitute


def is_extended(atom: Atom) -> bool:
    return not compat.is_key(atom.aval) and compat.stored_dtype(atom.aval.dtype) is not None


def check_plain(atoms: Iterable[Atom], where: str, source: str | None = None) -> None:
    for atom in filter(is_extended, atoms):
        raise refusal(
            f"An array of the extended dtype {atom.aval.dtype} enters or leaves {where}.",
            f"Hold it as {compat.stored_dtype(atom.aval.dtype)} there, and convert it inside, "
            "with lax.convert_element_type.",
            source,
        )


def with_plain_arrays(op: Op, plain: dict[Var, Var]) -> Op:
    """Returns `op` with plain arrays in place of its extended operands and results.

    `plain` maps extended variables to their replacements, and the op's results are added to it.
    """
    if not any(map(is_extended, (*op.inputs, *op.outputs))):
        return op
    for var in filter(is_extended, op.outputs):
        plain[var] = Var(var.aval.update(dtype=compat.stored_dtype(var.aval.dtype)))
    inputs, outputs = substitute(op.inputs, plain), substitute(op.outputs, plain)
    binders = tuple(Var(atom.aval) for atom in op.inputs)
    function = as_function(Region(binders, (replace(op, inputs=binders),), op.outputs))

    def converting(*args: jax.Array) -> list[Any]:
        results = function(*map(_as_type_of, args, binders))
        return list(map(_as_type_of, results, outputs))

    (eqn,) = jax.make_jaxpr(jax.jit(converting))(*(struct(atom.aval) for atom in inputs)).eqns
    return replace(op, operation=Operation(eqn), inputs=inputs, outputs=outputs)


def _as_type_of(array: jax.Array, var: Var) -> jax.Array:
    is_same = array.dtype == var.aval.dtype
    return array if is_same else jax.lax.convert_element_type(array, var.aval.dtype)
