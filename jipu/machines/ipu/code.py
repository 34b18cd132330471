"""Estimates how much of each tile's memory a program's code takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from jipu.ir.cost import size_bytes
from jipu.ir.primitives import CONTRACTIONS, COPIES, VIEWS
from jipu.machines.flat import Flat
from jipu.machines.ipu.kernels import Kernel, normal_form
from jipu.machines.ipu.tiles import kernel_tiles, spread
from jipu.machines.memory import Footprint
from jipu.targets import Target

# Bytes on every tile: RUNTIME for stacks and start-up, and CONTROL for each op's step of the
# control program.
RUNTIME = 512
CONTROL = 4
# Bytes on each participating tile: VERTEX for an op's vertex state and exchange code, and KERNEL
# for each distinct matmul. A convolution needs KERNEL once for each overlapping row.
VERTEX = 48
KERNEL = 512
# Data to or from the host travels in packets, and each takes code to send or receive.
HOST_PACKET = 1024
HOST_PACKET_CODE = 16


def code_footprints(
    flats: Iterable[Flat], streamed: int, target: Target, outlining: bool
) -> Iterator[tuple[str, Footprint]]:
    """Yields the code of an IPU that runs `flats` and exchanges `streamed` bytes with the host."""
    widths: Counter[int] = Counter()
    kernels: Counter[Kernel] = Counter()
    for flat in flats:
        for node in flat.walk():
            if node.name not in VIEWS:
                atoms = [*node.eqn.outvars, *(() if node.name in COPIES else node.eqn.invars)]
                largest = max((size_bytes(atom.aval) for atom in atoms), default=0)
                widths[spread(largest, target).tiles] += 1
            if node.name in CONTRACTIONS and not (kernel := normal_form(node.eqn)).has_vector:
                kernels[kernel] += 1

    control = RUNTIME + CONTROL * widths.total()
    yield "control code", Footprint(control * target.tiles, target.tiles)
    yield "host exchange code", spread(-(-streamed // HOST_PACKET) * HOST_PACKET_CODE, target)
    for tiles, ops in widths.items():
        # Ops that need few tiles are assigned round-robin, as their small arrays are.
        rounds, rest = divmod(ops * tiles, target.tiles)
        for each, count in (rounds, target.tiles), (1, rest):
            if each and count:
                yield "vertex state and exchange code", Footprint(VERTEX * each * count, count)
    for kernel, calls in kernels.items():
        tiles = kernel_tiles(kernel, target)
        each = KERNEL * (1 if outlining else calls) * round(kernel.overlap)
        yield "matmul and convolution code", Footprint(each * tiles, tiles)
