"""Predicts how each value is sharded, from its operands and the user's annotations.

A task's results are pinned to these specs, and the memory model counts by them. XLA partitions the
inside of a task as it sees fit, so a poor prediction costs time and never a wrong number.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Var
from jax.sharding import PartitionSpec

from jipu import compat
from jipu.ir.ops import Op, Region, free_variables
from jipu.ir.primitives import REDUCTIONS, UPDATES
from jipu.machines.flat import Flat, FlatOp, flat_form
from jipu.mesh.grid import Sizes, Spec, merged, padded, shard_shape, spec_of


def spread_specs(ops: Sequence[Op], known: dict[Var, Spec], sizes: Sizes) -> None:
    """Adds to `known` the specs of what `ops` make. One that is there already stays."""
    inputs, made = free_variables(ops), [var for op in ops for var in op.outputs]
    flat = flat_form(Region(tuple(inputs), tuple(ops), tuple(made)))
    pinned = {
        value: known[var] for var, value in zip(made, flat.outputs, strict=True) if var in known
    }
    specs = _value_specs(flat, [known.get(var, ()) for var in inputs], sizes, pinned)
    for var, value in zip(made, flat.outputs, strict=True):
        known.setdefault(var, specs[value])


def on_one_device(
    flat: Flat, inputs: Sequence[Spec], outputs: Sequence[Spec] | None, sizes: Sizes
) -> Flat:
    """`flat` with the shapes of the shards, and with the copies that a matmul has to gather."""
    pinned = dict(zip(flat.outputs, outputs, strict=True)) if outputs else {}
    specs = _value_specs(flat, inputs, sizes, pinned)
    avals = [_shard(aval, spec, sizes) for aval, spec in zip(flat.avals, specs, strict=True)]
    nodes = []
    for node in flat.nodes:
        operands = list(node.inputs)
        if node.name == "dot_general":
            for side, wanted in enumerate(_dot_operands(node, flat, specs, sizes)):
                needed = _shard(flat.avals[operands[side]], wanted, sizes)
                if needed.size > avals[operands[side]].size:
                    gathered = (operands[side],), (len(avals),)
                    nodes.append(FlatOp("all_gather", node.eqn, *gathered, node.site, ()))
                    operands[side] = len(avals)
                    avals.append(needed)
        inner = zip(node.bodies, _body_inputs(node, flat, specs, sizes), strict=True)
        bodies = tuple(on_one_device(body, own, None, sizes) for body, own in inner)
        nodes.append(node._replace(inputs=tuple(operands), bodies=bodies))
    return replace(flat, avals=avals, nodes=nodes)


def _shard(aval: Any, spec: Spec, sizes: Sizes) -> Any:
    return type(aval)(shard_shape(aval.shape, spec, sizes), aval.dtype) if spec else aval


def _value_specs(
    flat: Flat, inputs: Sequence[Spec], sizes: Sizes, pinned: Mapping[int, Spec] = {}
) -> list[Spec]:
    specs = [*inputs, *[()] * (len(flat.avals) - len(inputs))]
    for node in flat.nodes:
        for value, guesses in zip(node.outputs, _guesses(node, flat, specs, sizes), strict=True):
            aval = flat.avals[value]
            typed = spec_of(aval.sharding.spec, sizes)  # an Explicit axis is part of the type
            specs[value] = (
                pinned[value] if value in pinned else merged(aval.shape, sizes, typed, *guesses)
            )
    return specs


def _guesses(node: FlatOp, flat: Flat, specs: Sequence[Spec], sizes: Sizes) -> list[list[Any]]:
    """For each result, specs that it may have: the likeliest first."""
    params = node.eqn.params
    if node.name == "shard_map":
        return [[spec_of(spec, sizes)] for spec in params["out_specs"]]
    if node.bodies:
        body, inputs = node.bodies[-1], _body_inputs(node, flat, specs, sizes)[-1]
        inner = _value_specs(body, inputs, sizes)
        if len(body.outputs) != len(node.outputs):
            return [[] for _ in node.outputs]
        return [
            [[()] * (flat.avals[outer].ndim - body.avals[value].ndim) + [*inner[value]]]
            for outer, value in zip(node.outputs, body.outputs, strict=True)
        ]
    shapes = [flat.avals[value].shape for value in node.inputs]
    given = [padded(specs[value], len(s)) for value, s in zip(node.inputs, shapes, strict=True)]
    if node.name in ("sharding_constraint", "reshard"):
        wanted = params.get("sharding", params.get("dst_sharding")).spec
        free = [
            own if entry is PartitionSpec.UNCONSTRAINED else ()
            for entry, own in zip(wanted, given[0], strict=False)
        ]
        return [[spec_of(wanted, sizes), free]]
    if not any(map(any, given)):
        return [[] for _ in node.outputs]
    return [_follows(node, shapes, given, flat.avals[value].shape) for value in node.outputs]


def _follows(
    node: FlatOp, shapes: list[Any], given: list[Spec], shape: tuple[int, ...]
) -> list[Any]:
    name, params, first = node.name, node.eqn.params, given[0]
    if name == "dot_general":
        return _dot_results(params["dimension_numbers"], given)
    if name == "transpose":
        return [[first[axis] for axis in params["permutation"]]]
    if name == "broadcast_in_dim":
        own = dict(zip(params["broadcast_dimensions"], first, strict=True))
        return [[own.get(axis, ()) for axis in range(len(shape))]]
    if name in REDUCTIONS and "axes" in params:
        return [[names for axis, names in enumerate(first) if axis not in params["axes"]]]
    if name in ("reshape", "squeeze"):
        # A split axis goes to the one that begins at the same place, with more than one entry.
        starts = {math.prod(shapes[0][:i]): names for i, names in enumerate(first) if names}
        return [[starts.get(math.prod(shape[:i]), ()) * (n > 1) for i, n in enumerate(shape)]]
    if name == "gather":
        return _gathered(params, shapes, given, len(shape))
    if name in UPDATES and name != "dynamic_update_slice":
        return [first]
    return [
        [names * (size == own) for names, size, own in zip(spec, sizes, shape, strict=True)]
        for spec, sizes in zip(given, shapes, strict=True)
        if len(sizes) == len(shape)
    ]


def _dot_results(dimensions: Any, given: Sequence[Spec]) -> list[Any]:
    """Where both sides want a mesh axis, the left keeps it: it is mostly the activation."""
    batch, free = [], []
    for spec, summed, shared in zip(given, *dimensions, strict=True):
        batch.append([spec[axis] for axis in shared])
        free.append([names for axis, names in enumerate(spec) if axis not in (*summed, *shared)])
    return [[*batch[0], *free[0]], [*batch[1], *[()] * len(free[0]), *free[1]]]


def _dot_operands(node: FlatOp, flat: Flat, specs: Sequence[Spec], sizes: Sizes) -> list[Spec]:
    """The specs in which a matmul reads its operands: a mesh axis splits only one of its loops."""
    given = [padded(specs[value], flat.avals[value].ndim) for value in node.inputs]
    (summed, _) = dimensions = node.eqn.params["dimension_numbers"]
    result = merged(flat.avals[node.outputs[0]].shape, sizes, *_dot_results(dimensions, given))
    kept = {name for names in result for name in names}
    from_left = {
        name for axis, names in enumerate(given[0]) if axis not in summed[0] for name in names
    }

    def read(side: int, axis: int, name: str) -> bool:
        if axis in summed[side]:
            return name not in kept
        return not side or name not in from_left or axis in dimensions[1][side]

    return [
        tuple(tuple(n for n in names if read(side, axis, n)) for axis, names in enumerate(spec))
        for side, spec in enumerate(given)
    ]


def _gathered(params: Mapping[str, Any], shapes: list[Any], given: list[Spec], rank: int) -> Any:
    numbers = params["dimension_numbers"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    whole = zip(given[0], shapes[0], params["slice_sizes"], strict=True)
    kept = [
        names * (size == taken) for i, (names, size, taken) in enumerate(whole) if i not in gone
    ]
    offsets = dict(zip(numbers.offset_dims, kept, strict=True))
    batch = dict(zip((i for i in range(rank) if i not in offsets), given[1], strict=False))
    return [[each.get(axis, ()) for axis in range(rank)] for each in (batch, offsets)]


def _body_inputs(node: FlatOp, flat: Flat, specs: Sequence[Spec], sizes: Sizes) -> list[list[Spec]]:
    """For each body of a loop or a branch, the specs of its inputs."""
    given = [specs[value] for value in node.inputs]
    if node.name == "scan":
        return [scan_inputs(node.bodies[0], node.eqn.params, given, sizes)]
    if node.name in ("cond", "while"):  # their bodies take the last operands
        return [
            [
                merged(aval.shape, sizes, spec[: aval.ndim])
                for aval, spec in zip(
                    body.avals, given[len(given) - body.input_count :], strict=False
                )
            ]
            for body in node.bodies
        ]
    return [[()] * body.input_count for body in node.bodies]


def scan_inputs(
    body: Flat, params: Mapping[str, Any], given: Sequence[Spec], sizes: Sizes
) -> list[Spec]:
    """A carry may be sharded only once it has been through the body."""
    constants, carried = compat.scan_layout(params)
    inputs = [*given[: constants + carried], *(spec[1:] for spec in given[constants + carried :])]
    after = _value_specs(body, inputs, sizes)
    for position, value in enumerate(body.outputs[:carried], constants):
        inputs[position] = merged(body.avals[value].shape, sizes, after[value], inputs[position])
    return inputs
