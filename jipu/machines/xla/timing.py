"""How long XLA's kernels take on a target: each is bound by its arithmetic or by its bytes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from jax.extend.core import Var

from jipu.ir.cost import attention_width, flops_of
from jipu.ir.ops import Op, Region, free_variables, variables
from jipu.ir.primitives import CHEAP, CONTRACTIONS, ELEMENTWISE, REDUCTIONS, UPDATES
from jipu.machines.flat import Flat, FlatOp, flat_form
from jipu.machines.ipu.kernels import normal_form
from jipu.machines.machine import Rates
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

# The rows and columns of the result that a matrix unit makes at once, and the depth that it could
# have summed in the time that it takes to begin and to store them.
_TILES = {"gpu": (128, 64, 64), "tpu": (128, 128, 128), "cpu": (8, 16, 16)}
_DEEPEST = 2048  # a longer sum is split among units that would idle
# What an element costs, in simple operations.
_TRANSCENDENTAL, _RANDOM = 10, 100
# The bytes that a device sends, as a multiple of the larger of operand and result.
_COLLECTIVES = {
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), 2),
    **dict.fromkeys(("all_gather", "all_gather_invariant", "all_to_all", "reduce_scatter"), 1),
    "ppermute": 1,
}


@dataclass(frozen=True, kw_only=True)
class KernelRates(Rates):
    """Times ops as the kernels that XLA makes of them."""

    target: Target

    def ops_seconds(self, ops: Iterable[Op], kept: Collection[Var] = ()) -> float:
        ops = tuple(ops)
        read = {var for op in ops for var in variables(op.inputs)}
        made = (var for op in ops for var in op.outputs if var in kept or var not in read)
        flat = flat_form(Region(tuple(free_variables(ops)), ops, tuple(made)))
        return self.flat_seconds(flat, Interface(), 1) / self.wiring.shards

    def flat_seconds(self, flat: Flat, interface: Interface, parts: int) -> float:
        """`interface` says which values are cut into `parts`."""
        target, sizes = self.target, value_sizes(flat, interface, parts)
        computing = sum(_operations(node, flat, sizes) for node in flat.nodes) / target.vector_flops
        if target.kind == "cpu":
            groups = [[each] for each in fuse(flat, sizes)[0]]
        else:
            groups = with_siblings(fuse_on_accelerator(flat, sizes)[0], flat, sizes)
        loops = sum(self._moving(g, flat, sizes) for g in groups if g[0].node.name in LOOPS)
        written = {id(node.eqn): node for node in flat.nodes}  # before XLA adds to their operands
        others = sum(
            self._alone(first, written[id(first.node.eqn)], flat, sizes)
            for first, *_ in groups
            if first.node.name not in LOOPS and first.node.name not in _COLLECTIVES
        )
        loops = max(loops, computing)  # a device computes while it waits for memory
        sharing = sum(self._collective(n, flat, sizes) for n in flat.nodes if self.wiring.inner)
        return loops + others + sharing + len(groups) * target.kernel_seconds

    def _collective(self, node: FlatOp, flat: Flat, sizes: Sequence[int]) -> float:
        """One that the user has written, or that XLA adds where a sum runs over shards."""
        wiring = self.wiring
        if node.name in _COLLECTIVES:
            size = max(sum(sizes[value] for value in side) for side in (node.inputs, node.outputs))
            if node.eqn.primitive.name != node.name:  # an operand that a matmul has to gather
                count = sizes[node.outputs[0]] // max(1, sizes[node.inputs[0]])
                return self.collective_seconds(size, count, wiring.stride_of_shards(count, True))
            names = node.eqn.params.get("axes", node.eqn.params.get("axis_name"))
            names = names if isinstance(names, tuple) else (names,)
            axes = [axis for axis in wiring.inner if axis[0] in names] or [("", 1, 1)]
            count, stride = math.prod(axis[1] for axis in axes), min(axis[2] for axis in axes)
            return self.collective_seconds(_COLLECTIVES[node.name] * size, count, stride)
        if node.name == "dot_general":
            count = normal_form(node.eqn).k // max(1, _local_matmul(node, flat)[2])
        elif node.name in REDUCTIONS and "axes" in node.eqn.params:
            whole, own = node.eqn.invars[0].aval.shape, flat.avals[node.inputs[0]].shape
            count = math.prod(whole[axis] // max(1, own[axis]) for axis in node.eqn.params["axes"])
        else:
            return 0.0
        stride = wiring.stride_of_shards(count, outermost=node.name != "dot_general")
        return self.collective_seconds(2 * sizes[node.outputs[0]], max(1, count), stride)

    def _moving(self, group: Sequence[Fused], flat: Flat, sizes: Sequence[int]) -> float:
        node, made = group[0].node, {value for each in group for value in each.node.outputs}
        reads = set().union(*(each.reads for each in group)) - made
        written = sum(sizes[value] for value in made)
        if node.name in UPDATES:  # in place
            written = min(written, 4 * extent(node, flat, sizes))
        moved = bytes_read(Fused(node, reads), flat, sizes) + written
        return moved / (self.target.exchange_bandwidth * self.target.memory_efficiency)

    def _alone(self, kernel: Fused, written: FlatOp, flat: Flat, sizes: Sequence[int]) -> float:
        """A library call, a loop or a branch."""
        node = kernel.node
        if node.bodies:
            times = [self.flat_seconds(body, Interface(), 1) for body in node.bodies]
            once = max(times) if node.name == "cond" else sum(times)
            return once * node.eqn.params.get("length", 1)  # a `while` counts as one trip
        return max(self._arithmetic(written, flat), self._moving([kernel], flat, sizes))

    def _arithmetic(self, node: FlatOp, flat: Flat) -> float:
        """A contraction's time."""
        if not (flops := flops_of(node.eqn)):
            return 0.0
        target, (rows, columns, lost) = self.target, _TILES[self.target.kind]
        is_half = node.eqn.invars[0].aval.dtype.itemsize <= 2
        rate = (
            target.float16_flops if is_half else target.float32_flops
        ) * target.matmul_efficiency
        share = _local_share(node, flat)
        if width := attention_width(node.eqn):  # it never stores the scores
            return share * flops * (1 + lost / width) / rate
        if node.name not in CONTRACTIONS:
            return share * flops / rate
        whole = normal_form(node.eqn)
        batch, m, k, n = whole.batch * share, whole.m, whole.k, whole.n
        if node.name == "dot_general" and self.wiring.shards > 1:
            batch, m, k, n = _local_matmul(node, flat)
        tiles = batch * min(_tiles(m, n, rows, columns), _tiles(n, m, rows, columns))
        # On average, half of the units have nothing to do during the last wave of tiles.
        depths = tiles * (k + lost) + (target.matrix_units - 1) / 2 * min(k + lost, _DEEPEST)
        return 2 * rows * columns * depths / rate


def _tiles(m: int, n: int, rows: int, columns: int) -> int:
    return -(-m // rows) * -(-n // columns)


def _local_share(node: FlatOp, flat: Flat) -> float:
    """The part of an op's result that one device makes."""
    value, whole = node.outputs[0], node.eqn.outvars[0].aval.size
    return flat.avals[value].size / whole if whole else 1.0


def _local_matmul(node: FlatOp, flat: Flat) -> tuple[float, int, int, int]:
    """One device's batch, rows, depth and columns."""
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
    """The simple operations of an op that is no contraction."""
    if node.name in ELEMENTWISE or node.name in REDUCTIONS:
        is_simple = node.name in CHEAP or node.name in REDUCTIONS or node.name == "div"
        return extent(node, flat, sizes) * (1 if is_simple else _TRANSCENDENTAL)
    return (
        _RANDOM * extent(node, flat, sizes) if node.name in ("random_bits", "threefry2x32") else 0
    )
