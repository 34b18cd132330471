"""Estimates a task's time under XLA. Each kernel is compute-bound or memory-bound."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jipu.ir.cost import attention_width, flops_of, size_bytes
from jipu.ir.primitives import CHEAP, CONTRACTIONS, ELEMENTWISE, REDUCTIONS, UPDATES
from jipu.machines.flat import Flat, FlatOp
from jipu.machines.ipu.kernels import normal_form
from jipu.machines.memory import Interface, value_sizes
from jipu.machines.xla.fusion import Fused, fuse
from jipu.machines.xla.kernels import (
    LOOPS,
    bytes_read,
    extent,
    fuse_on_accelerator,
    with_siblings,
)
from jipu.targets import Target

if TYPE_CHECKING:
    from jipu.machines.rates import Rates

# For each kind of device: the rows and columns of a matrix unit's output tile, and the overhead of
# starting and storing a tile, expressed as extra contraction depth.
_TILES = {"gpu": (128, 64, 64), "tpu": (128, 128, 128), "cpu": (8, 16, 16)}
_DEEPEST = 2048  # a deeper contraction is split over idle units
# What an element costs, in simple operations.
_TRANSCENDENTAL, _RANDOM = 10, 100
# XLA's name for each of JAX's collectives.
COLLECTIVES = {
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), "all-reduce"),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), "all-gather"),
    **dict.fromkeys(("all_to_all", "ragged_all_to_all"), "all-to-all"),
    "reduce_scatter": "reduce-scatter",
    "ppermute": "collective-permute",
}


class Duration(NamedTuple):
    """Holds a program's time on its device, and how many kernels the host launches for it."""

    seconds: float
    kernels: int = 0
    parts: Sequence[tuple[FlatOp, float]] = ()  # the seconds, by each kernel's main op


def program_time(flat: Flat, interface: Interface, parts: int, rates: Rates) -> Duration:
    """Returns one device's time for a program. Split values are divided into `parts`."""
    target, sizes = rates.target, value_sizes(flat, interface, parts)
    if target.kind == "cpu":
        groups = [[each] for each in fuse(flat, sizes)[0]]
    else:
        groups = with_siblings(_with_addends(*fuse_on_accelerator(flat, sizes), sizes), flat, sizes)
    written = {id(node.eqn): node for node in flat.nodes if node.name == node.eqn.primitive.name}
    loops: list[tuple[FlatOp, float]] = []
    others = [(n, collective_time(n, flat, rates)) for n in flat.nodes if n.name in COLLECTIVES]
    kernels = len(groups)
    for group in groups:
        node = group[0].node
        if node.bodies:
            inside = _bodies_time(node, rates)
            others, kernels = [*others, *inside.parts], kernels + inside.kernels
        elif node.name in LOOPS:
            loops.append((node, _moving(group, flat, sizes, target)))
        elif node.name not in COLLECTIVES:  # a library call, as it was before XLA added operands
            arithmetic = _arithmetic(written.get(id(node.eqn), node), flat, rates)
            others.append((node, max(arithmetic, _moving(group, flat, sizes, target))))
    others += [(group[0].node, target.kernel_seconds) for group in groups]
    # A device computes while it waits for memory, so the slower of the two counts.
    computing = [(n, _operations(n, flat, sizes) / target.vector_flops) for n in flat.nodes]
    others += max(loops, computing, key=lambda times: sum(seconds for _, seconds in times))
    return Duration(math.fsum(seconds for _, seconds in others), kernels, others)


def _with_addends(
    kernels: list[Fused], outputs: Sequence[int], sizes: Sequence[int]
) -> list[Fused]:
    """Fuses an addition into the matmul before it, if that is the matmul's only use."""
    reads = Counter([*outputs, *(value for kernel in kernels for value in kernel.reads)])
    matmuls = {
        k.node.outputs[0]: at for at, k in enumerate(kernels) if k.node.name == "dot_general"
    }
    merged: dict[int, Fused] = dict(enumerate(kernels))
    for at, (node, read) in enumerate(kernels):
        if node.name in ("add", "add_any") and read == set(node.inputs):
            own = (v for v in read if v in matmuls and reads[v] == 1)
            for value in [v for v in own if sizes[v] == sizes[node.outputs[0]]][:1]:
                matmul, operands = merged.pop(matmuls[value])
                merged[at] = Fused(matmul._replace(outputs=node.outputs), operands | read - {value})
    return list(merged.values())


def _bodies_time(node: FlatOp, rates: Rates) -> Duration:
    """Returns the time inside a loop or a branch. A `while` counts as one iteration."""
    times = [program_time(body, Interface(), 1, rates) for body in node.bodies]
    times = [max(times, key=lambda time: time.seconds)] if node.name == "cond" else times
    length = node.eqn.params.get("length", 1)
    parts = [(inner, length * seconds) for time in times for inner, seconds in time.parts]
    return Duration(sum(x for _, x in parts), length * sum(time.kernels for time in times), parts)


def collective_axes(node: FlatOp) -> tuple[str, ...]:
    """Returns the mesh axes of a collective, whether the user wrote it or XLA adds it."""
    names = node.axes or node.eqn.params.get("axes", node.eqn.params.get("axis_name"))
    return names if isinstance(names, tuple) else (names,)


def collectives(flat: Flat, times: int = 1) -> Iterator[tuple[FlatOp, Flat, int]]:
    """Yields each collective of a device's program, with its body and how often it runs."""
    for node in flat.nodes:
        if node.name in COLLECTIVES:
            yield node, flat, times
        for body in node.bodies:
            yield from collectives(body, times * node.eqn.params.get("length", 1))


def collective_bytes(flat: Flat) -> Counter[str]:
    """Counts the bytes of one run of a device's program, by kind of collective."""
    totals: Counter[str] = Counter()
    for node, body, times in collectives(flat):
        totals[COLLECTIVES[node.name]] += times * _larger_side(node, body)
    return totals


def _larger_side(node: FlatOp, flat: Flat) -> int:
    return max(sum(size_bytes(flat.avals[v]) for v in side) for side in (node.inputs, node.outputs))


def collective_time(node: FlatOp, flat: Flat, rates: Rates) -> float:
    """Returns the time of one of the `collectives`."""
    size, devices = _larger_side(node, flat), rates.wiring.along(collective_axes(node))
    hops = node.eqn.params["perm"] if node.name == "ppermute" and devices[1:] else ()
    groups = [[devices[a], devices[b]] for a, b in hops if a != b] or [devices]
    return max(rates.collective_seconds(COLLECTIVES[node.name], size, each) for each in groups)


def _moving(group: Sequence[Fused], flat: Flat, sizes: Sequence[int], target: Target) -> float:
    """Returns the time that a kernel takes to read its operands and write its results."""
    node, made = group[0].node, {value for each in group for value in each.node.outputs}
    reads = set().union(*(each.reads for each in group)) - made
    written = sum(sizes[value] for value in made)
    if node.name in UPDATES:  # in place
        written = min(written, 4 * extent(node, flat, sizes))
    moved = bytes_read(Fused(node, reads), flat, sizes) + written
    return moved / (target.exchange_bandwidth * target.memory_efficiency)


def _arithmetic(node: FlatOp, flat: Flat, rates: Rates) -> float:
    """Returns the time that a contraction keeps the matrix units busy."""
    if not (flops := flops_of(node.eqn)):
        return 0.0
    target, (rows, columns, lost) = rates.target, _TILES[rates.target.kind]
    rate, share = _peak_rate(node.eqn, target) * target.matmul_efficiency, _local_share(node, flat)
    if width := attention_width(node.eqn):  # it never stores the scores
        return share * flops * (1 + lost / width) / rate
    if node.name not in CONTRACTIONS:
        return share * flops / rate
    whole = normal_form(node.eqn)
    batch, m, k, n = whole.batch * share, whole.m, whole.k, whole.n
    if node.name == "dot_general" and rates.wiring.shards > 1:
        batch, m, k, n = _local_matmul(node, flat)
    tiles = batch * min(_tiles(m, n, rows, columns), _tiles(n, m, rows, columns))
    # On average, half of the units have nothing to do during the last wave of tiles.
    depths = tiles * (k + lost) + (target.matrix_units - 1) / 2 * min(k + lost, _DEEPEST)
    return 2 * rows * columns * depths / rate


def _peak_rate(eqn: JaxprEqn, target: Target) -> float:
    """Returns the FLOPs a second for a contraction's operand types and `precision`."""
    precision = eqn.params.get("precision")
    types, passes = [atom.aval.dtype for atom in eqn.invars[:2]] or [jnp.float32], 1
    is_exact = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
    if isinstance(precision, lax.DotAlgorithm):
        types, passes = [precision.lhs_precision_type], precision.num_primitive_operations
    elif isinstance(precision, lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
        # A name gives the operands' types first, and the number of passes last: BF16_BF16_F32_X3.
        first, *_, last = precision.name.split("_")
        width = {"ANY": 8, "BF16": 16, "F16": 16, "F64": 64}.get(first, 32)
        types, is_exact = [f"int{width}"], first == "F32"
        passes = int(last[1:]) if last.startswith("X") else 1
    elif all(jnp.issubdtype(each, jnp.integer) for each in types):
        is_exact = True  # no matrix unit multiplies 32-bit integers
    widest = max(map(jnp.dtype, types), key=lambda dtype: dtype.itemsize)
    is_complex = jnp.issubdtype(widest, jnp.complexfloating)
    return target.matmul_flops(widest.itemsize >> is_complex, is_exact) / (passes << 2 * is_complex)


def _tiles(m: int, n: int, rows: int, columns: int) -> int:
    return -(-m // rows) * -(-n // columns)


def _local_share(node: FlatOp, flat: Flat) -> float:
    """Returns the fraction of an op's result that one device computes."""
    value, whole = node.outputs[0], node.eqn.outvars[0].aval.size
    return flat.avals[value].size / whole if whole else 1.0


def _local_matmul(node: FlatOp, flat: Flat) -> tuple[float, int, int, int]:
    """Returns one device's batch, rows, depth and columns."""
    (summed, batch), left = node.eqn.params["dimension_numbers"], node.eqn.invars[0].aval
    depths = [
        math.prod(flat.avals[value].shape[axis] for axis in axes)
        for value, axes in zip(node.inputs, summed, strict=False)
    ]
    shape, first, second = (
        flat.avals[node.outputs[0]].shape,
        len(batch[0]),
        left.ndim - len(summed[0]),
    )
    return (
        math.prod(shape[:first]),
        math.prod(shape[first:second]),
        min(depths),
        math.prod(shape[second:]),
    )


def _operations(node: FlatOp, flat: Flat, sizes: Sequence[int]) -> int:
    """Counts the simple operations of an op other than a contraction."""
    if node.name in ELEMENTWISE or node.name in REDUCTIONS:
        is_simple = node.name in CHEAP or node.name in REDUCTIONS or node.name == "div"
        return extent(node, flat, sizes) * (1 if is_simple else _TRANSCENDENTAL)
    return (
        _RANDOM * extent(node, flat, sizes) if node.name in ("random_bits", "threefry2x32") else 0
    )
