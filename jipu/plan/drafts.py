"""Turns drafts, which are tasks whose ops may still change, into tasks.

Each task gets its inputs and outputs, and a program that it shares with equal tasks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from jax.extend.core import Var

from jipu.ir.convert import as_function, is_identity, to_jaxpr
from jipu.ir.cost import total_bytes, work
from jipu.ir.ops import Op, Region, Stage, free_variables, holds, variables
from jipu.ir.primitives import VIEWS
from jipu.mesh.grid import Grid
from jipu.mesh.rebind import rebound
from jipu.plan.types import Program, Task
from jipu.schedule.actions import Lane

# Recomputing less than this saves too little memory to be worth guarding from XLA, which would
# merge it with the forward pass.
_WORTH_FREEING = 1 << 20


@dataclass(frozen=True, eq=False)
class Draft:
    stage: Stage
    kind: str
    ops: tuple[Op, ...]
    lane: Lane | None = None  # in a loop


def interfaces(drafts: Sequence[Draft], keep: Collection[Var]) -> list[Region]:
    """Returns each draft as a region, which outputs what other drafts read or `keep` holds."""
    inputs = [free_variables(draft.ops) for draft in drafts]
    wanted = set(keep).union(*inputs)
    return [
        Region(tuple(free), d.ops, tuple(v for op in d.ops for v in op.outputs if v in wanted))
        for d, free in zip(drafts, inputs, strict=True)
    ]


@dataclass
class Programs:
    """Makes tasks. With `share`, those that do the same work get the same program."""

    share: bool
    in_place: bool = True  # whether results may take over their inputs' memory
    grid: Grid | None = None
    _known: dict[Hashable, Program] = field(default_factory=dict)

    def task(
        self, draft: Draft, region: Region, per_replica: bool, carried: Mapping[Var, Var]
    ) -> Task:
        """Returns the task for `draft`. Each result in `carried` overwrites its input."""
        kept = tuple(
            (position, region.inputs.index(carried[var]))
            for position, var in enumerate(region.outputs)
            if var in carried and carried[var] in region.inputs
        )
        # A file holds a sharded program for one number of devices.
        width = len(draft.stage.ipus) if self.grid else None
        key = (region.key, kept, width) if self.share else region
        if key not in self._known:
            reuse = kept + (_reuse(region, kept) if self.in_place else ())
            calls_back = any(holds(op, "pure_callback") for op in region.ops)
            function = rebound(to_jaxpr(region)) if self.grid else as_function(region)
            amount = work(region.ops).shared_by(self.grid.inner_size if self.grid else 1)
            self._known[key] = Program(draft.kind, function, reuse, amount, calls_back)
        again = recomputation(region.ops)
        return Task(self._known[key], draft.stage, draft.kind, per_replica, again, region)


def recomputation(ops: Sequence[Op]) -> str:
    """Returns which kind of work `ops` recompute; see `Task.recomputes`."""
    again = [op for op in ops if op.phase == "recompute"]
    if total_bytes(var for op in again for var in op.outputs) < _WORTH_FREEING:
        return ""
    return "contractions" if any(work(again)[:2]) else "elementwise"


def _reuse(region: Region, taken: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Pairs each output with the input of the same type that died most recently before it."""
    dies_at: dict[Var, int] = {}
    bases = {var: var for var in region.inputs}
    for position, op in enumerate(region.ops):
        read = [bases[var] for var in variables(op.inputs) if var in bases]
        dies_at.update(dict.fromkeys(read, position))
        if read and op.primitive.name in VIEWS:
            bases[op.outputs[0]] = read[0]
    paired, pairs = dict(taken), []
    # An input that is passed through, like carried state, keeps its memory even if it is read
    # later.
    inputs = {var: number for number, var in enumerate(region.inputs)}
    for op in filter(is_identity, region.ops):
        if isinstance(op.inputs[0], Var) and op.outputs[0] in region.outputs:
            output, input = region.outputs.index(op.outputs[0]), inputs.get(op.inputs[0])
            if input is not None and output not in paired and input not in paired.values():
                pairs.append((output, input))
                paired[output] = input
    dying = defaultdict(list)
    for number in sorted(set(range(len(region.inputs))).difference(paired.values())):
        dying[dies_at[region.inputs[number]]].append(number)

    numbers = {var: number for number, var in enumerate(region.outputs) if number not in paired}
    dead = defaultdict(list)
    for position, op in enumerate(region.ops):
        for number in reversed(dying[position]):
            aval = region.inputs[number].aval
            dead[aval.shape, aval.dtype].append(number)
        for var in op.outputs:
            if var in numbers and (free := dead[var.aval.shape, var.aval.dtype]):
                pairs.append((numbers[var], free.pop()))
    return tuple(pairs)
