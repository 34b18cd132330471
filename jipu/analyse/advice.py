"""What to say when a step does not fit."""

from __future__ import annotations

from jipu.errors import OutOfMemoryError
from jipu.report.report import Report
from jipu.report.text import buffer_table

_BUFFERS_NAMED = 6


def out_of_memory(report: Report) -> OutOfMemoryError:
    worst = max(report.memory, key=lambda memory: memory.max_tile)
    tile = worst.tiles.index(worst.max_tile)
    message = (
        f"Out of memory on IPU {worst.ipu}: tile {tile} needs {worst.max_tile:,} bytes and holds "
        f"{worst.bytes_per_tile:,}.\n  at {worst.peak_source}\n"
        f"{buffer_table(worst.buffers[:_BUFFERS_NAMED])}"
    )
    return OutOfMemoryError(message, report)
