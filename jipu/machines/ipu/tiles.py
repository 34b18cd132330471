"""Models how buffers, and the temporaries of a matmul, are spread over an IPU's tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from jipu.machines.ipu.kernels import Kernel
from jipu.machines.memory import Footprint
from jipu.targets import Target

# A buffer is not spread more thinly than this many bytes on a tile.
GRAIN = 128
# Tiles load and exchange this many bytes at a time.
ALIGNMENT = 8
# A matmul is not spread more thinly than this many multiplications on a tile. That is one pass of 4
# rows through a 16 x 16 unit.
MATMUL_GRAIN = 4 * 16 * 16


def spread(size: int, target: Target) -> Footprint:
    """Returns the footprint of a buffer of `size` bytes that is spread evenly over tiles."""
    if size == 0:
        return Footprint(size, 1)
    each = _aligned(min(size, max(GRAIN, -(-size // target.tiles))))
    tiles = -(-size // each)
    return Footprint(each * tiles, tiles)


def kernel_tiles(kernel: Kernel, target: Target) -> int:
    products = kernel.batch * kernel.m * kernel.k * kernel.n
    return max(1, min(target.tiles, products // MATMUL_GRAIN))


@functools.lru_cache(maxsize=4096)
def kernel_blocks(kernel: Kernel, target: Target, proportion: float) -> Footprint:
    """Returns the working space of a matmul or convolution.

    Each tile multiplies one block: it receives the block's part of both operands, and holds partial
    sums. Blocks that would take more than `proportion` of a tile are computed serially.
    """
    if kernel.has_vector or 0 in kernel.sizes:
        return Footprint(0, 1)
    tiles, needed = kernel_tiles(kernel, target), _traffic(kernel, kernel.overlap, target)
    if kernel.reads > kernel.overlap:
        # A convolution is faster as a matmul on a copy of each window, if it has enough to compute
        # to pay for sending those copies.
        expanded = _traffic(kernel, kernel.reads, target)
        rate = target.float16_flops if kernel.dtypes[0].itemsize <= 2 else target.float32_flops
        flops = 2 * kernel.batch * kernel.m * kernel.k * kernel.n
        needed = expanded if expanded / target.exchange_bandwidth <= flops / rate else needed
    each = _aligned(math.ceil(min(needed / tiles, proportion * target.bytes_per_tile)))
    return Footprint(each * tiles, tiles)


def _traffic(kernel: Kernel, copies: float, target: Target) -> float:
    """Returns the bytes of all blocks, if each left-hand element is duplicated `copies` times."""
    lhs, rhs, _ = (n * t.itemsize for n, t in zip(kernel.sizes, kernel.dtypes, strict=True))
    # Splitting n duplicates the left operand, m the right one, and k the partial sums.
    sizes = lhs * copies, rhs, kernel.sizes[2] * kernel.partial_bytes
    limits = kernel.n, kernel.m, kernel.k
    return _least_traffic(sizes, limits, kernel_tiles(kernel, target) / kernel.batch)


def _least_traffic(sizes: Sequence[float], limits: Sequence[int], parts: float) -> float:
    """Minimises the sum of `size * cut`, with each cut in [1, limit] and their product `parts`."""

    def cuts(level: float) -> list[float]:
        pairs = zip(sizes, limits, strict=True)
        return [min(limit, max(1, level / size)) for size, limit in pairs]

    # At the optimum, all the terms that are not at a bound are equal. Bisect for that level.
    low, high = 1.0, max(sizes) * max(1.0, parts)
    for _ in range(30):
        level = math.sqrt(low * high)
        low, high = (level, high) if math.prod(cuts(level)) < parts else (low, level)
    return sum(size * cut for size, cut in zip(sizes, cuts(high), strict=True))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
