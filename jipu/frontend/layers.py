"""Cuts a scan over stacked layers into one shorter scan for each stage."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, primitives

from jipu import compat
from jipu.errors import refusal
from jipu.ir.convert import emit, with_type
from jipu.ir.ops import Atom, Op, Operation, Origin, Stage, rename
from jipu.ir.slicing import Slice, slice_ops

# So many trips, and their stage if it is known.
Part = tuple[int, Stage | None]


def scans_operands(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a scan that takes an entry of some operand on each trip."""
    return eqn.primitive is primitives.scan_p and sum(compat.scan_layout(eqn.params)) < len(
        eqn.invars
    )


@dataclass
class Block:
    """One run of a `jipu.stages` block, or of a `place` with a list."""

    label: str
    stages: Sequence[Stage]
    origin: Origin
    scan: Origin | None = None
    is_reversed: bool = False

    def parts_of(self, eqn: JaxprEqn, origin: Origin, transposed: bool) -> list[Part] | None:
        """In the order in which they run. `jax.grad` adds scans that are cut like the first."""
        length, count = eqn.params["length"], len(self.stages)
        if not transposed:
            self._take(length, origin)
            self.is_reversed = eqn.params["reverse"]
        elif length % count:
            return None
        stages = self.stages[:: 1 if eqn.params["reverse"] == self.is_reversed else -1]
        return [(length // count * len(list(run)), s) for s, run in itertools.groupby(stages)]

    def check_used(self) -> None:
        if self.scan is None:
            raise refusal(
                f"{self.label} holds no scan over stacked layers.",
                "Put a lax.scan, nnx.scan or nn.scan inside it that takes the layers' weights as "
                "its xs. For layers in a Python loop, use jipu.stage.",
                self.origin.source,
            )

    def _take(self, length: int, origin: Origin) -> None:
        if self.scan is not None:
            raise refusal(
                f"{self.label} holds a second scan; the first is at {self.scan.source}.",
                "It cuts just one. Move the other out of it, or give it a block of its own.",
                origin.source,
            )
        if not length or length % len(self.stages):
            raise refusal(
                f"{self.label} cannot cut a scan of {length} trips into {len(self.stages)} equal "
                "parts.",
                f"Give a number of stages that divides {length}, or one for each trip, as in "
                "[0] * 3 + [1] * 4.",
                origin.source,
            )
        self.scan = origin


def cut_scan(scan: Op, parts: Sequence[Part]) -> list[Op]:
    """Ops that do what `scan` does, with a scan for each of `parts`, in the order that they run."""
    if len(parts) == 1:
        return [replace(scan, stage=parts[0][1])]
    constants, carried = compat.scan_layout(scan.params)
    fixed, carry = scan.inputs[:constants], scan.inputs[constants : constants + carried]
    ops: list[Op] = []
    stacks: dict[int, Sequence[Var]] = {}
    done = 0
    for trips, stage in parts:
        start = scan.params["length"] - done - trips if scan.params["reverse"] else done
        entries: list[Atom] = []
        for whole in scan.inputs[constants + carried :]:
            slicing, entry = slice_ops(Slice(whole, 0, start, start + trips), **_like(scan, stage))
            ops += slicing
            entries.append(entry)
        operation = _shortened(scan.operation, trips)
        outputs = tuple(Var(var.aval) for var in operation.eqn.outvars)
        done += trips
        if done == scan.params["length"]:
            outputs = (*scan.outputs[:carried], *outputs[carried:])
        inputs = (*fixed, *carry, *entries)
        ops.append(replace(scan, operation=operation, inputs=inputs, outputs=outputs, stage=stage))
        carry, stacks[start] = outputs[:carried], outputs[carried:]
    for number, output in enumerate(scan.outputs[carried:]):
        pieces = [stacks[start][number] for start in sorted(stacks)]
        joining, (joined,) = emit(_join, pieces, (output.aval,), **_like(scan, stage))
        ops += [rename(op, {joined: output}) for op in joining]
    return ops


def _like(scan: Op, stage: Stage | None) -> dict[str, Any]:
    names = "origin", "phase", "transposed", "checkpoint"
    return {name: getattr(scan, name) for name in names} | {"stage": stage}


@functools.lru_cache(maxsize=64)
def _shortened(scan: Operation, trips: int) -> Operation:
    """Stages with as many layers share it, and so are differentiated once."""
    eqn = scan.eqn
    constants, carried = compat.scan_layout(eqn.params)

    def cut(atoms: Sequence[Atom], whole: int) -> list[Atom]:
        return [*atoms[:whole], *(Slice(atom, 0, 0, trips).fresh() for atom in atoms[whole:])]

    invars, outvars = cut(eqn.invars, constants + carried), cut(eqn.outvars, carried)
    return Operation(
        eqn.replace(invars=invars, outvars=outvars, params=eqn.params | {"length": trips})
    )


def _join(aval: jax.core.ShapedArray, *pieces: Any) -> Any:
    return with_type(jax.lax.concatenate(pieces, 0), aval)
