"""Keeps the queues of CPU devices short where programs span several of them.

XLA lets 32 programs wait on a CPU device, and blocks a thread of its pool to launch one more. If a
collective holds the pool's other threads, none is left to run its peer, and the process hangs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jipu.run.compile import Unit
from jipu.run.devices import are_several_cpus
from jipu.run.link import Call

# Under half of XLA's limit, since a measured step adds a program after each of its own.
_LONGEST_QUEUE = 12


def awaited_calls(calls: Sequence[Call]) -> set[int]:
    """The positions of the calls that the host must wait for. They leave no queue behind."""
    queues: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for position, call in enumerate(calls):
        if isinstance(call.target, Unit) and call.outputs and are_several_cpus(call.target.devices):
            queues[call.target.devices].append(position)
    return {position for queue in queues.values() for position in queue[::-_LONGEST_QUEUE]}
