"""Splits a scan over stacked layers into one shorter scan for each stage.

With four layers under `jipu.stages(range(2))`:

    h = scan(layer, h, w)    ->    h = scan(layer, h, w[:2])    on stage 0
                                   h = scan(layer, h, w[2:])    on stage 1
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from jipu import compat
from jipu.errors import refusal
from jipu.ir.convert import emit, with_type
from jipu.ir.ops import (
    Atom,
    Node,
    Op,
    Operation,
    Origin,
    Stage,
    dependents,
    like,
    rename,
    variables,
)
from jipu.ir.slicing import Slice, slice_ops

# A number of iterations, and their stage if it is known.
Part = tuple[int, Stage | None]


def scans_operands(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` is a scan with at least one `xs` operand."""
    return eqn.primitive is primitives.scan_p and sum(compat.scan_layout(eqn.params)) < len(
        eqn.invars
    )


@dataclass(eq=False)
class StagesBlock:
    """Collects the scans of one run of a `jipu.stages` block, or of a `place` with a list.

    The layers are known only when the block has ended, so `cut_blocks` cuts the scans then.
    """

    label: str
    stages: Sequence[Stage]
    origin: Origin
    # The forward scans in the latest region that has any, and whether each runs over weights.
    scans: dict[Op, bool] = field(default_factory=dict)

    @functools.cached_property
    def following(self) -> Stage:
        """Returns a placeholder for the stage of the preceding layer.

        It equals the last stage but is a distinct object, which `cut_blocks` recognises by its id.
        """
        return replace(self.stages[-1])

    @property
    def layers(self) -> list[Op]:
        """Returns the scans over weights, or else the first scan, which may index its weights."""
        return [scan for scan, is_layers in self.scans.items() if is_layers] or [*self.scans][:1]

    def is_in(self, nodes: Sequence[Node]) -> bool:
        """Returns whether the block's scans so far are among `nodes`."""
        return any(node in self.scans for node in nodes)

    def add(self, scan: Op, nodes: Sequence[Node], batch: Collection[Var]) -> None:
        """Notes a forward `scan`, which follows `nodes` in its region."""
        self.scans = self.scans if self.is_in(nodes) else {}
        carries = (var for op in self.scans for var in op.outputs)
        activations = dependents(nodes, [*batch, *carries])
        constants, carried = compat.scan_layout(scan.params)
        carry, stacks = map(variables, (scan.inputs[constants:][:carried], stacks_of(scan)))
        has_weights = any(x not in activations and _is_float(x) for x in stacks)
        is_chunked = activations.isdisjoint(carry) and not activations.isdisjoint(stacks)
        self.scans[scan] = has_weights and not (is_chunked and any(self.scans.values()))

    def parts_of(self, scan: Op) -> list[Part]:
        """Returns the parts of `scan` in the order that they run; none if it holds no layers."""
        layers, length = self.layers, scan.params["length"]
        if scan.transposed:  # `jax.grad` adds scans that are cut like the ones that they mirror
            alike = [op for op in self.scans if op.params["length"] == length]
            if (twin := max(alike, key=functools.partial(_likeness, scan), default=None)) is None:
                return []
            is_mirrored = twin.params["reverse"] != scan.params["reverse"]
            return self.parts_of(twin)[:: -1 if is_mirrored else 1]
        if scan not in layers:
            return []
        lengths = [op.params["length"] for op in layers]
        start, parts = -sum(lengths[: layers.index(scan)]), Counter[Stage | None]()
        for size, stage in even_parts(sum(lengths), self.stages):
            parts[stage] += max(0, min(start + size, length) - max(start, 0))
            start += size
        return [(size, stage) for stage, size in parts.items() if size]

    def check_used(self) -> None:
        if not self.scans:
            raise refusal(
                f"{self.label} holds no scan over stacked layers.",
                "Put a lax.scan, nnx.scan or nn.scan inside it that takes the layers' weights as "
                "its xs. For layers in a Python loop, use jipu.stage.",
                self.origin.source,
            )
        if (count := sum(scan.params["length"] for scan in self.layers)) < len(self.stages):
            raise refusal(
                f"{self.label} cannot cut {count} layer(s) into {len(self.stages)} parts.",
                "Give no more stages than there are layers.",
                self.layers[0].origin.source,
            )


def even_parts(count: int, stages: Sequence[Stage]) -> list[Part]:
    """Cuts `count` layers into parts that differ by at most one.

    The shorter ones are first and last, where the embedding and the head are.
    """
    size, longer = divmod(count, len(stages))
    first = (len(stages) - longer) // 2
    return [(size + (first <= i < first + longer), stage) for i, stage in enumerate(stages)]


def cut_blocks(
    nodes: Sequence[Node], blocks: Mapping[Op, StagesBlock], is_strict: bool
) -> list[Node]:
    """Returns a region's `nodes`, with the scans that `blocks` names cut into their stages."""
    done: list[Node] = []
    # For the ops that follow a scan and precede a layer, by the id of their block's `following`.
    between: dict[int, Stage | None] = {
        id(block.following): block.stages[0] for block in blocks.values()
    }
    for node in nodes:
        if isinstance(node, Op) and node in blocks and (parts := blocks[node].parts_of(node)):
            done += cut_scan(node, parts)
            between[id(blocks[node].following)] = parts[-1][1]
            if node.transposed or node is blocks[node].layers[-1]:
                del between[id(blocks[node].following)]
        elif isinstance(node, Op) and id(node.stage) in between:
            done.append(replace(node, stage=between[id(node.stage)] if is_strict else None))
        else:
            done.append(node)
    return done


def stacks_of(scan: Op) -> Sequence[Atom]:
    """Returns the operands of which `scan` takes an entry in each iteration."""
    return scan.inputs[sum(compat.scan_layout(scan.params)) :]


def _is_float(var: Var) -> bool:
    """Returns whether `var` may be a weight. Quantized weights come with floating-point scales."""
    return jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _likeness(backward: Op, forward: Op) -> tuple[int, bool]:
    shared = set(variables(backward.inputs)) & {*variables(stacks_of(forward)), *forward.outputs}
    return len(shared), backward.origin.source == forward.origin.source


def cut_scan(scan: Op, parts: Sequence[Part]) -> list[Op]:
    """Returns ops that replace `scan` with one scan for each of `parts`, in execution order."""
    if len(parts) == 1:
        return [replace(scan, stage=parts[0][1])]
    constants, carried = compat.scan_layout(scan.params)
    fixed, carry = scan.inputs[:constants], scan.inputs[constants : constants + carried]
    ops: list[Op] = []
    stacks: dict[int, Sequence[Var]] = {}
    done = 0
    for iterations, stage in parts:
        start = scan.params["length"] - done - iterations if scan.params["reverse"] else done
        entries: list[Atom] = []
        for whole in scan.inputs[constants + carried :]:
            slicing, entry = slice_ops(
                Slice(whole, 0, start, start + iterations), **like(scan, stage=stage)
            )
            ops += slicing
            entries.append(entry)
        operation = _shortened(scan.operation, iterations)
        outputs = tuple(Var(var.aval) for var in operation.eqn.outvars)
        done += iterations
        if done == scan.params["length"]:
            outputs = (*scan.outputs[:carried], *outputs[carried:])
        inputs = (*fixed, *carry, *entries)
        ops.append(replace(scan, operation=operation, inputs=inputs, outputs=outputs, stage=stage))
        carry, stacks[start] = outputs[:carried], outputs[carried:]
    for number, output in enumerate(scan.outputs[carried:]):
        pieces = [stacks[start][number] for start in sorted(stacks)]
        joining, (joined,) = emit(_join, pieces, (output.aval,), **like(scan, stage=stage))
        ops += [rename(op, {joined: output}) for op in joining]
    return ops


@functools.lru_cache(maxsize=64)
def _shortened(scan: Operation, iterations: int) -> Operation:
    """Returns `scan` with fewer iterations.

    It is cached, so that stages with equally many layers share one operation and are differentiated
    once.
    """
    eqn = scan.eqn
    constants, carried = compat.scan_layout(eqn.params)

    def cut(atoms: Sequence[Atom], whole: int) -> list[Atom]:
        return [*atoms[:whole], *(Slice(atom, 0, 0, iterations).fresh() for atom in atoms[whole:])]

    invars, outvars = cut(eqn.invars, constants + carried), cut(eqn.outvars, carried)
    return Operation(
        eqn.replace(invars=invars, outvars=outvars, params=eqn.params | {"length": iterations})
    )


def _join(aval: jax.core.ShapedArray, *pieces: Any) -> Any:
    return with_type(jax.lax.concatenate(pieces, 0), aval)
