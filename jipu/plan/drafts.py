"""Drafts are tasks whose ops may still change. This is how they become tasks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

from jax.extend.core import Var

from jipu.ir.convert import as_function
from jipu.ir.ops import Op, Region, Stage, free_variables, holds, variables
from jipu.ir.primitives import VIEWS
from jipu.plan.types import Program, Task


@dataclass(frozen=True, eq=False)
class Draft:
    stage: Stage
    kind: str
    ops: tuple[Op, ...]
    action: tuple[str, int] | None = None  # in a loop: the kind of action and the stage's position


def interfaces(drafts: Sequence[Draft], keep: Collection[Var]) -> list[Region]:
    """Each draft as a region, whose results are what others read and what is in `keep`."""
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
    _known: dict[Hashable, Program] = field(default_factory=dict)

    def task(self, draft: Draft, region: Region, per_replica: bool) -> Task:
        key = region.key if self.share else region
        if key not in self._known:
            reuse = _reuse(region) if self.in_place else ()
            calls_back = any(holds(op, "pure_callback") for op in region.ops)
            self._known[key] = Program(draft.kind, as_function(region), reuse, calls_back)
        return Task(self._known[key], draft.stage, draft.kind, per_replica, region)


def _reuse(region: Region) -> tuple[tuple[int, int], ...]:
    """Gives each output the memory of an input of its type: the one that died last before it."""
    dies_at: dict[Var, int] = {}
    bases = {var: var for var in region.inputs}
    for position, op in enumerate(region.ops):
        read = [bases[var] for var in variables(op.inputs) if var in bases]
        dies_at.update(dict.fromkeys(read, position))
        if read and op.primitive.name in VIEWS:
            bases[op.outputs[0]] = read[0]
    dying = defaultdict(list)
    for number, var in enumerate(region.inputs):
        dying[dies_at[var]].append(number)

    numbers = {var: number for number, var in enumerate(region.outputs)}
    dead = defaultdict(list)
    pairs = []
    for position, op in enumerate(region.ops):
        for number in reversed(dying[position]):
            aval = region.inputs[number].aval
            dead[aval.shape, aval.dtype].append(number)
        for var in op.outputs:
            if var in numbers and (free := dead[var.aval.shape, var.aval.dtype]):
                pairs.append((numbers[var], free.pop()))
    return tuple(pairs)
