"""Writes instructions, and keeps track of which buffer holds each variable on each IPU."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.extend.core import Literal, Var

from jipu.ir.convert import zeros_ops
from jipu.ir.ops import Atom, Region, free_variables
from jipu.plan.drafts import Draft, Programs, interfaces
from jipu.plan.loop import Pipeline
from jipu.plan.totals import Total
from jipu.plan.types import Buffer, Exchange, Instruction, Run, Task, Transfer, Wait

# The host keeps this many actions queued on an IPU: enough that it never idles, and few enough
# that the buffers of queued work stay a constant.
_ACTIONS_AHEAD = 3


@dataclass(frozen=True)
class Label:
    """What a variable is to the user; see `Buffer`."""

    role: str = "activation"
    name: str = ""
    split_axis: int | None = None


@dataclass(frozen=True, eq=False)
class _Call:
    task: Task
    region: Region
    outputs: tuple[Buffer, ...]


class Writer:
    def __init__(
        self,
        programs: Programs,
        replicas: int,
        constants: Mapping[Var, Any],
        labels: Mapping[Var, Label],
    ) -> None:
        self.buffers: list[Buffer] = []
        self.instructions: list[Instruction] = []
        self.constants: dict[int, Any] = {}
        self._programs = programs
        self._replicas = replicas
        self._values = constants
        self._labels = dict(labels)
        self._slots: dict[Var, int] = {}
        self._copies: dict[tuple[Any, int], int] = {}
        self._stashed: set[tuple[Var, int]] = set()

    def declare(
        self, variables: Sequence[Var], ipus: Iterable[int], per_replica: bool = False
    ) -> range:
        """New buffers for `variables`, which the caller's instruction fills."""
        pairs = zip(variables, ipus, strict=True)
        slots = self._allocate(self._buffer(var, ipu, per_replica) for var, ipu in pairs)
        self._slots.update(zip(variables, slots, strict=True))
        return slots

    def locate(self, atom: Atom, ipu: int | None = None, local: Mapping[Var, int] = {}) -> int:
        """The buffer with `atom` on `ipu`, sent there if need be; with no `ipu`, where it is."""
        if isinstance(atom, Literal):
            return self._constant(id(atom), atom.val, atom.aval, ipu or 0)
        slot = local.get(atom)
        if slot is None:
            if atom in self._values:
                return self._constant(atom, self._values[atom], atom.aval, ipu or 0)
            slot = self._slots[atom]
        if ipu is None or self.buffers[slot].ipu == ipu:
            return slot
        if (slot, ipu) not in self._copies:
            source = self.buffers[slot]
            role = "activation" if source.role == "stash" else source.role
            role = "stash" if (atom, ipu) in self._stashed else role
            target = self._allocate([replace(source, ipu=ipu, role=role)])
            self.instructions.append(Transfer((slot,), target))
            self._copies[slot, ipu] = target.start
        return self._copies[slot, ipu]

    def run_once(
        self, drafts: Sequence[Draft], keep: Collection[Var], per_replica: bool = False
    ) -> None:
        for call in self._calls(drafts, keep, per_replica):
            self._run(call, self._slots, None)

    def run_pipeline(self, pipeline: Pipeline) -> None:
        """Scatters the batch, runs the schedule from zeroed totals, and combines the replicas."""
        per_replica = self._replicas > 1
        for whole, part in pipeline.scattered.items():
            source = self.locate(whole)
            self._labels[part] = Label("input")
            target = self.declare([part], [self.buffers[source].ipu], per_replica)
            self.instructions.append(Exchange("scatter", (source,), target))
        by_ipu = defaultdict(list)
        for total, last in pipeline.totals.items():
            by_ipu[total.stage.ipu].append(total)
            label = Label("sum", self._name_of(total, pipeline))
            self._labels.update(dict.fromkeys((total.before, total.after, last), label))
        zeroing = [
            Draft(
                totals[0].stage,
                "outer",
                tuple(op for t in totals for op in zeros_ops(t.before, origin=t.origin)),
            )
            for totals in by_ipu.values()
        ]
        self.run_once(zeroing, {total.before for total in pipeline.totals}, per_replica)

        self._run_schedule(pipeline, per_replica)

        if not per_replica:
            self._slots |= {last: self._slots[t.before] for t, last in pipeline.totals.items()}
            return
        for ipu, totals in by_ipu.items():
            for how in ("sum", "gather"):
                if chosen := [t for t in totals if (t.collect == "sum") == (how == "sum")]:
                    sources = tuple(self._slots[total.before] for total in chosen)
                    targets = self.declare(
                        [pipeline.totals[t] for t in chosen], [ipu] * len(chosen)
                    )
                    self.instructions.append(Exchange(how, sources, targets))

    def _run_schedule(self, pipeline: Pipeline, per_replica: bool) -> None:
        schedule = pipeline.planned.schedule
        self._stashed = _stashed(pipeline.drafts, schedule.chain.last)
        carried = {total.after: total.before for total in pipeline.totals}
        calls = defaultdict(list)
        made = self._calls(pipeline.drafts, {*carried, *pipeline.receipts}, per_replica)
        for draft, call in zip(pipeline.drafts, made, strict=True):
            calls[draft.action].append(call)

        local: dict[int, dict[Var, int]] = defaultdict(dict)
        queued: dict[int, deque[int]] = defaultdict(deque)
        for kind, position, micro_batch in pipeline.planned.timeline.spans:
            ipu, slots = schedule.chain.ipus[position], local[micro_batch]
            if not schedule.overlaps and (kind, position) == ("F", 0):
                self._wait([queue.pop() for queue in queued.values() if queue])
                queued.clear()
            if (kind, position) not in calls:
                continue
            if len(queued[ipu]) >= _ACTIONS_AHEAD:
                self._wait([queued[ipu].popleft()])
            for call in calls[kind, position]:
                if pipeline.index in call.region.inputs:
                    index = np.int32(micro_batch)
                    slots[pipeline.index] = self._constant(
                        ("index", micro_batch), index, pipeline.index.aval, ipu
                    )
                self._run(call, slots, micro_batch)
                for var in call.region.outputs:
                    if var in carried:
                        self._slots[carried[var]] = slots.pop(var)
            if pipeline.receipts:
                queued[ipu].append(slots[call.region.outputs[-1]])

    def _calls(
        self, drafts: Sequence[Draft], keep: Collection[Var], per_replica: bool
    ) -> list[_Call]:
        calls = []
        for draft, region in zip(drafts, interfaces(drafts, keep), strict=True):
            origins = {var: op.origin for op in region.ops for var in op.outputs}
            outputs = tuple(
                replace(self._buffer(var, draft.stage.ipu, per_replica), origin=origins[var])
                for var in region.outputs
            )
            calls.append(_Call(self._programs.task(draft, region, per_replica), region, outputs))
        return calls

    def _run(self, call: _Call, slots: dict[Var, int], micro_batch: int | None) -> None:
        ipu = call.task.stage.ipu
        inputs = tuple([self.locate(var, ipu, slots) for var in call.region.inputs])
        outputs = self._allocate(call.outputs)
        slots.update(zip(call.region.outputs, outputs, strict=True))
        self.instructions.append(Run(call.task, inputs, outputs, micro_batch))

    def _name_of(self, total: Total, pipeline: Pipeline) -> str:
        result = next((term.result for term in total.terms if term.result.is_gradient), None)
        if result is None:
            return ""
        operand = pipeline.operands.get(result.value)
        label = self._labels.get(operand, Label()) if isinstance(operand, Var) else Label()
        name = label.name or "a computed parameter"
        return name if len(total.terms) == 1 else f"{name} and {len(total.terms) - 1} more"

    def _wait(self, slots: Sequence[int]) -> None:
        if slots:
            self.instructions.append(Wait(tuple(slots)))

    def _buffer(self, var: Var, ipu: int, per_replica: bool) -> Buffer:
        label = Label("stash") if (var, ipu) in self._stashed else self._labels.get(var, Label())
        return Buffer(var.aval, ipu, label.role, label.name, None, per_replica, label.split_axis)

    def _allocate(self, buffers: Iterable[Buffer]) -> range:
        start = len(self.buffers)
        self.buffers += buffers
        return range(start, len(self.buffers))

    def _constant(self, key: Any, value: Any, aval: Any, ipu: int) -> int:
        if (("constant", key), ipu) not in self._copies:
            (slot,) = self._allocate([Buffer(aval, ipu, "constant")])
            self._copies[("constant", key), ipu] = slot
            self.constants[slot] = value
        return self._copies[("constant", key), ipu]


def _stashed(drafts: Sequence[Draft], last_stage: int) -> set[tuple[Var, int]]:
    """The variables, with their IPU, that wait there for a later kind of action."""
    made_in = {var: d.action[0] for d in drafts if d.action for op in d.ops for var in op.outputs}
    return {
        (var, draft.stage.ipu)
        for draft in drafts
        if draft.action and draft.action != ("B", last_stage)
        for var in free_variables(draft.ops)
        if made_in.get(var, draft.action[0]) != draft.action[0]
    }
