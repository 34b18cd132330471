"""Defines a `Report`'s memory records. Every figure is modelled or compiled, never measured."""

from __future__ import annotations

from dataclasses import dataclass, field

CATEGORIES = (
    "weights",
    "optimizer_state",
    "gradient_sums",
    "inputs",
    "stashes",
    "activations",
    "temporaries",
    "code",
)


@dataclass(frozen=True)
class BufferRecord:
    """Describes a group of similar buffers that are live at an IPU's peak."""

    name: str  # an argument's path, or the primitive that makes it
    source: str = field(compare=False)  # file and line; empty for arguments and code
    category: str
    shape: tuple[int, ...]
    dtype: str  # empty for what is no array: code and scratch space
    copies: int
    bytes: int  # of all copies, padding included
    always_live: bool
    # The user's named scopes around the op that makes it or, with none, the user's functions.
    scope: str = field(default="", compare=False)

    @property
    def full_name(self) -> str:
        return f"{self.scope}/{self.name}" if self.scope else self.name


@dataclass(frozen=True)
class CurvePoint:
    """Gives the most bytes that an IPU holds during one task or transfer."""

    position: int  # in the step's order of tasks and transfers, which all IPUs share
    label: str  # such as "backward, stage 1, micro-batch 3"
    bytes: int
    modelled_span: tuple[float, float] | None = None  # its start and end, if they are known


@dataclass(frozen=True)
class MemoryRecord:
    """Describes one IPU at its peak. With no target it is one tile, with no code and no limit."""

    ipu: int
    total: int
    max_tile: int
    bytes_per_tile: int | None  # what a tile can hold
    always_live: int  # the part of `total` that is held for the whole step
    offloaded: int  # kept in host memory, and no part of `total`
    peak: CurvePoint
    peak_source: str = field(compare=False)  # the line of the op that runs at the peak
    by_category: dict[str, int] = field(hash=False)  # has each of `CATEGORIES`
    tiles: tuple[int, ...] = field(repr=False)
    buffers: tuple[BufferRecord, ...] = field(repr=False)  # largest first; they add up to `total`
    curve: tuple[CurvePoint, ...] = field(repr=False)  # a long one is thinned, keeping its peaks
    unit: str = "IPU"  # what the views call it
    basis: str = "modelled"  # or "compiled", if the temporaries are XLA's own

    @property
    def not_always_live(self) -> int:
        return self.total - self.always_live

    @property
    def fits(self) -> bool:
        return self.bytes_per_tile is None or self.max_tile <= self.bytes_per_tile


@dataclass(frozen=True)
class KernelRecord:
    """Describes the code for a matmul or convolution, which equal ones on an IPU share."""

    kind: str  # "matmul" or "conv"
    ipu: int
    window: tuple[int, ...]  # a convolution's kernel size
    calls: int  # places in the code, however often a loop passes them
    batch: int  # as a matmul: `batch` products of [m, k] and [k, n]
    m: int
    k: int
    n: int
    dtypes: tuple[str, ...]  # of both operands and the result
    source: str = field(compare=False)  # of the first call
