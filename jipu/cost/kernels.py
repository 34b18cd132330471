"""Lists the distinct matmul and convolution kernels on each IPU, for the report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jipu.ir.primitives import CONTRACTIONS
from jipu.machines.flat import Flat, origin_of
from jipu.machines.ipu.kernels import Kernel, normal_form
from jipu.plan.types import Program, Task
from jipu.report.memory import KernelRecord


def _kernels_in(flat: Flat) -> list[tuple[Kernel, Any]]:
    """Returns each matmul and convolution, with its site."""
    return [(normal_form(node.eqn), node.site) for node in flat.walk() if node.name in CONTRACTIONS]


def kernel_records(
    tasks: Sequence[Task], flats: Mapping[Program, Flat], outlining: bool
) -> Iterator[KernelRecord]:
    found = {program: _kernels_in(flat) for program, flat in flats.items()}
    calls: dict[tuple[int, Kernel, int], list[Any]] = {}
    for task in sorted(tasks, key=lambda task: task.stage.ipu):
        for kernel, site in found[task.program]:
            key = task.stage.ipu, kernel, 0 if outlining else len(calls)
            calls.setdefault(key, []).append(origin_of(site, task.region))
    for (ipu, kernel, _), origins in calls.items():
        yield KernelRecord(
            kernel.kind,
            ipu,
            kernel.window,
            len(origins),
            kernel.batch,
            kernel.m,
            kernel.k,
            kernel.n,
            tuple(map(str, kernel.dtypes)),
            origins[0].source,
        )
