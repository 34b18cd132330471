"""How data, and the temporaries of a matmul, are laid over a chip's tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jipu.analyse.kernels import Kernel
from jipu.targets import Target

# The least of a buffer that is worth a tile of its own, in bytes.
GRAIN = 128
# Tiles load and exchange this many bytes at a time.
ALIGNMENT = 8
# The least of a matmul that is worth a tile of its own, in multiplications: one pass of 4 rows
# through a 16 x 16 unit.
MATMUL_GRAIN = 4 * 16 * 16
# Products are added up in float32, or wider.
PARTIAL_BYTES = 4


class Footprint(NamedTuple):
    """An equal share of `bytes` on each of `tiles` consecutive tiles."""

    bytes: int
    tiles: int


def spread(size: int, target: Target | None) -> Footprint:
    """Where a buffer of `size` bytes lies."""
    if target is None or size == 0:
        return Footprint(size, 1)
    each = _aligned(min(size, max(GRAIN, -(-size // target.tiles))))
    tiles = -(-size // each)
    return Footprint(each * tiles, tiles)


def tile_bytes(footprints: Iterable[Footprint], tiles: int) -> np.ndarray:
    """The bytes on each tile, when each footprint begins where the last one ended."""
    steps, start = [0] * (2 * tiles + 1), 0
    for size, count in footprints:
        steps[start] += size // count
        steps[start + count] -= size // count
        start = (start + count) % tiles
    return np.cumsum(steps[:-1], dtype=np.int64).reshape(2, tiles).sum(0)


def kernel_tiles(kernel: Kernel, target: Target) -> int:
    products = kernel.batch * kernel.m * kernel.k * kernel.n
    return max(1, min(target.tiles, products // MATMUL_GRAIN))


@functools.lru_cache(maxsize=4096)
def kernel_temporaries(
    kernel: Kernel, target: Target, proportion: float
) -> tuple[tuple[str, Footprint], ...]:
    """What a matmul or convolution needs beside its operands and its result.

    Each tile multiplies one block. It receives the block's part of both operands, which are first
    rearranged into that order, and it holds partial sums. Blocks that would take more than
    `proportion` of a tile are done in turns.
    """
    m, k, n = kernel.m, kernel.k, kernel.n
    if 0 in kernel.sizes or k == 1:  # an outer product is elementwise
        return ()
    lhs, rhs, out = (n * t.itemsize for n, t in zip(kernel.sizes, kernel.dtypes, strict=True))
    partials = kernel.sizes[2] * max(PARTIAL_BYTES, kernel.dtypes[2].itemsize)
    # In a product with a vector each element of the matrix is read once, so it stays where it is.
    lhs, rhs = (lhs if n > 1 or m == 1 else 0), (rhs if m > 1 else 0)

    tiles = kernel_tiles(kernel, target)
    # Cutting n sends the left operand to more tiles, m the right one, and k makes more partials.
    needed = _least_traffic((lhs, rhs, partials), (n, m, k), tiles / kernel.batch)
    each = _aligned(math.ceil(min(needed / tiles, proportion * target.bytes_per_tile)))
    # The result is written once the rearranged operands have been sent, and takes their place.
    rearranged = spread(max(0, lhs + rhs - out), target)
    return ("blocks and partials", Footprint(each * tiles, tiles)), ("rearranged", rearranged)


def _least_traffic(sizes: Sequence[int], limits: Sequence[int], parts: float) -> float:
    """The least sum of `size * cuts`, where each cut is in [1, limit] and they make `parts`."""

    def cuts(level: float) -> list[float]:
        pairs = zip(sizes, limits, strict=True)
        return [min(limit, max(1, level / size)) if size else limit for size, limit in pairs]

    # At the optimum, all the terms that are not at a bound are equal. Bisect for that level.
    low, high = 1.0, max(sizes) * max(1.0, parts)
    for _ in range(30):
        level = math.sqrt(low * high)
        low, high = (level, high) if math.prod(cuts(level)) < parts else (low, level)
    return sum(size * cut for size, cut in zip(sizes, cuts(high), strict=True))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
