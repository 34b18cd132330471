"""The memory that a program's code takes on each tile."""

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

# Bytes on every tile: stacks and start-up; and for each op, a step of the control program.
RUNTIME = 512
CONTROL = 4
# Bytes on each tile that takes part: an op's vertex state and the exchange that feeds it; and the
# same for a distinct matmul, which a convolution needs for each row that overlaps.
VERTEX = 48
KERNEL = 512
# Data to or from the host travels in packets, and each takes code to send or receive.
HOST_PACKET = 1024
HOST_PACKET_CODE = 16


def code_footprints(
    flats: Iterable[Flat], streamed: int, target: Target, outlining: bool
) -> Iterator[tuple[str, Footprint]]:
    """The code of an IPU that runs `flats`, and trades `streamed` bytes with the host."""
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
        # Narrow ops take the tiles in turn, as their small arrays do.
        rounds, rest = divmod(ops * tiles, target.tiles)
        for each, count in (rounds, target.tiles), (1, rest):
            if each and count:
                yield "vertex state and exchange code", Footprint(VERTEX * each * count, count)
    for kernel, calls in kernels.items():
        tiles = kernel_tiles(kernel, target)
        each = KERNEL * (1 if outlining else calls) * round(kernel.overlap)
        yield "matmul and convolution code", Footprint(each * tiles, tiles)
