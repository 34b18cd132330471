"""Lets each gradient matmul add to its float32 accumulator in one kernel.

    sum += (x.T @ dy).astype(float32)   ->   sum += dot(x.T, dy, preferred_element_type=float32)

The matmul accumulates in float32 either way, so this only leaves out a rounding to bfloat16.
Float16 is left alone: loss scaling relies on its overflow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jipu.ir.ops import Atom, Op, Operation, producers, rename, substitute, variables
from jipu.mesh.grid import Spec, padded
from jipu.passes.differentiate.linear import is_addition, is_reshaping, is_widening
from jipu.passes.differentiate.passes import Passes, Term

_UNCHANGED = ("name", "transpose", "sharding_constraint", "reshard")


def widen_products(passes: Passes, specs: dict[Var, Spec]) -> Passes:
    """Returns `passes` with float32 results for the bfloat16 matmuls that only a gradient reads."""
    ops = passes.ops
    made_by = producers(op for op in ops if op.phase == "backward")
    reads = Counter(
        variables([*(t.value for t in passes.terms), *(x for op in ops for x in op.inputs)])
    )

    def narrow(value: Atom) -> list[Var] | None:
        """Returns the values to widen for `value`, or None if a required one cannot be widened."""
        op = made_by.get(value) if isinstance(value, Var) and reads[value] == 1 else None
        found: list[list[Var] | None] = [None]
        if op and _is_local_product(op, specs):
            found = []
        elif op and _passes_on(op):
            found = list(map(narrow, op.inputs))
        below = [var for part in found for var in part or ()]
        if value.aval.dtype != jnp.bfloat16:
            return below if value.aval.dtype == jnp.float32 else None
        return None if None in found else [value, *below]

    sums = (t for t in passes.terms if t.result.is_gradient and t.result.collect == "sum")
    chosen = (
        v for t in sums if t.result.output.aval.dtype == jnp.float32 for v in narrow(t.value) or ()
    )
    if not (wide := {var: Var(var.aval.update(dtype=jnp.dtype("float32"))) for var in chosen}):
        return passes
    specs.update((wide[var], specs[var]) for var in wide if var in specs)

    def widened(op: Op) -> Op:
        if (new := rename(op, wide)) is op:
            return op
        params = dict(op.params)
        if op.primitive is primitives.dot_general_p:
            params["preferred_element_type"] = jnp.dtype("float32")
        ends = {"invars": list(new.inputs), "outvars": list(new.outputs)}
        return replace(new, operation=Operation(op.operation.eqn.replace(params=params, **ends)))

    terms = tuple(Term(term.result, *substitute([term.value], wide)) for term in passes.terms)
    return replace(passes.map_blocks(lambda ops: map(widened, ops)), terms=terms)


def _passes_on(op: Op) -> bool:
    """Returns whether `op` can just as well take float32 operands."""
    is_cast = is_widening(op) and op.outputs[0].aval.dtype == jnp.float32
    return is_cast or op.primitive.name in _UNCHANGED or is_reshaping(op) or is_addition(op)


def _is_local_product(op: Op, specs: Mapping[Var, Spec]) -> bool:
    """Returns whether `op` is a bfloat16 matmul that needs no reduction across devices.

    Such a reduction would send twice the bytes in float32.
    """
    if op.primitive is not primitives.dot_general_p:
        return False
    if any(atom.aval.dtype != jnp.bfloat16 for atom in op.inputs):
        return False
    if not isinstance(op.params["precision"], tuple | None):  # an algorithm names its own types
        return False
    summed = zip(op.inputs, op.params["dimension_numbers"][0], strict=True)
    # If only one operand is sharded along the contraction, XLA gathers it.
    return not all(
        isinstance(x, Var) and any(padded(specs.get(x, ()), x.aval.ndim)[i] for i in axes)
        for x, axes in summed
    )
