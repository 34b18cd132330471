"""Finds layouts that cut a scan over layers into equal parts, so its stacks need no copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from jipu.planner.marks import Slots
from jipu.planner.segments import Segments


class EvenCuts:
    def __init__(self, segments: Segments) -> None:
        self._iterations = []  # for each scan and each cut, the iterations before the cut
        for layers in map(set, segments.layers.values()):
            own = ([op for op in segments[k] if op in layers] for k in range(segments.count))
            self._iterations.append(
                np.cumsum([0, *(sum(x.params["length"] for x in o) for o in own)])
            )

    def restacks(self, slots: Slots, cuts: Sequence[int]) -> bool:
        """Returns whether a scan over several IPUs has unequal parts, or two parts on one IPU."""
        for iterations in self._iterations:
            parts = zip(slots.stages, np.diff(iterations[list(cuts)]).tolist(), strict=True)
            ipus, lengths = zip(*((s.ipu, length) for s, length in parts if length), strict=True)
            if len(set(ipus)) > 1 and (len(set(lengths)) > 1 or len(set(ipus)) < len(ipus)):
                return True
        return False

    def starts(self, slots: Slots) -> Iterator[list[list[int]]]:
        """Yields the stages' allowed starts for each way to divide the longest scan equally."""
        if not self._iterations:
            return
        iterations, count = (
            max(self._iterations, key=lambda own: own[-1]).tolist(),
            len(slots.stages),
        )
        total, ahead, behind = (
            iterations[-1],
            iterations.count(0) - 1,
            iterations.count(iterations[-1]) - 1,
        )
        for first in range(min(count, ahead + 1)):
            for stop in range(max(first + 1, count - behind), count + 1):
                ipus = {stage.ipu for stage in slots.stages[first:stop]}
                if total % (parts := stop - first) == 0 and len(ipus) == parts:
                    due = (min(max(s - first, 0), parts) * total // parts for s in range(count + 1))
                    pairs = zip(slots.starts, due, strict=True)
                    yield [[k for k in own if iterations[k] == before] for own, before in pairs]
