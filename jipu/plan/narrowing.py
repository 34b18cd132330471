"""Casts a value before it goes to another IPU, if it is read there only after that cast.

    IPU 0: part = stack[4:6]                        IPU 0: part = stack[4:6].astype(bfloat16)
    IPU 1: w = part[0].astype(bfloat16)       ->    IPU 1: w = part[0]

When layers are divided unevenly among stages, those that change IPU are therefore sent in the
narrower type of their working copies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.extend.core import Var, primitives

from jipu.ir.convert import emit
from jipu.ir.ops import Op, Operation, substitute, variables
from jipu.mesh.grid import Spec

_MOVING = ("slice", "dynamic_slice", "squeeze", "reshape", "transpose", "name", "concatenate")


def cast_before_sending(
    ops: Sequence[Op], keep: Collection[Var], specs: dict[Var, Spec]
) -> list[Op]:
    """Returns outer `ops` with such casts moved up. The values in `keep` are read later."""
    wanted = _only_cast(ops, keep)
    # An op on a group of IPUs is skipped, since only a reader says which IPU holds its result.
    sources = {var: op.stage for op in ops for var in op.outputs if op.stage and not op.stage.group}
    narrow: dict[Var, Var] = {}
    done = []
    for op in ops:
        data = [var for var in variables(op.inputs) if var in wanted]
        sent = [
            var
            for var in data
            if var in sources and op.stage and sources[var].ipus != op.stage.ipus
        ]
        if not sent and narrow.keys().isdisjoint(data):
            done.append(op)
            continue
        inputs, dtype = list(substitute(op.inputs, narrow)), wanted[data[0]]
        for position, atom in enumerate(
            inputs if op.primitive.name == "concatenate" else inputs[:1]
        ):
            stage = sources[atom] if any(atom is var for var in sent) else op.stage
            casting, (inputs[position],) = emit(
                _cast, (atom,), (dtype,), origin=op.origin, stage=stage
            )
            done += casting
            if casting and isinstance(atom, Var) and atom in wanted:
                narrow[atom] = casting[-1].outputs[0]
        if op.primitive.name in _MOVING:
            narrow[op.outputs[0]] = Var(op.outputs[0].aval.update(dtype=dtype))
        outputs = substitute(op.outputs, narrow)
        eqn = op.operation.eqn.replace(invars=inputs, outvars=list(outputs))
        done.append(replace(op, operation=Operation(eqn), inputs=tuple(inputs), outputs=outputs))
    specs.update((new, specs[old]) for old, new in narrow.items() if old in specs)
    return done


def _only_cast(ops: Sequence[Op], keep: Collection[Var]) -> dict[Var, np.dtype]:
    """Returns the values that are only rearranged and cast to one narrower type, with that type."""
    uses: dict[Var, set[np.dtype | None]] = defaultdict(set)

    def agreed(var: Var) -> np.dtype | None:
        return next(iter(uses[var])) if len(uses[var]) == 1 and var not in keep else None

    for op in reversed(ops):
        dtype = None
        if op.primitive is primitives.convert_element_type_p:
            old, new = op.inputs[0].aval.dtype, op.outputs[0].aval.dtype
            is_plain = isinstance(old, np.dtype) and isinstance(new, np.dtype)
            dtype = new if is_plain and new.itemsize < old.itemsize else None
        elif op.primitive.name in _MOVING:
            dtype = agreed(op.outputs[0])
        for position, atom in enumerate(op.inputs):
            if isinstance(atom, Var):
                uses[atom].add(
                    dtype if not position or op.primitive.name == "concatenate" else None
                )
    return {var: dtype for var in list(uses) if (dtype := agreed(var)) is not None}


def _cast(dtype: np.dtype, value: jax.Array) -> jax.Array:
    return jax.lax.convert_element_type(value, dtype)
