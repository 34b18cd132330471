"""Writes instructions, and keeps track of which buffer holds each variable in each place."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import Literal, Var

from jipu.ir.ops import Atom, Origin, Region
from jipu.plan.drafts import Draft, Programs, interfaces
from jipu.plan.types import REPLICA_AXIS, Buffer, Instruction, Placement, Run, Transfer


@dataclass(frozen=True)
class Label:
    """What a variable is to the user, and how it rests between steps; see `Buffer`."""

    role: str = "activation"
    name: str = ""
    spec: tuple[tuple[str, ...], ...] = ()
    memory: str = "device"


class Writer:
    def __init__(
        self, programs: Programs, constants: Mapping[Var, Any], labels: Mapping[Var, Label]
    ) -> None:
        self.buffers: list[Buffer] = []
        self.instructions: list[Instruction] = []
        self.constants: dict[int, Any] = {}
        self.labels = dict(labels)
        self.slots: dict[Var, int] = {}
        self.stashed: set[tuple[Var, int]] = set()  # each with the IPU that it waits on
        self._programs = programs
        self._values = constants
        self._copies: dict[tuple[int, Placement], int] = {}
        self._constant_slots: dict[tuple[Any, Placement], int] = {}

    def label(self, atom: Atom | None) -> Label:
        return self.labels.get(atom, Label()) if isinstance(atom, Var) else Label()

    def resting_place(self, var: Var, ipu: int) -> Placement:
        label = self.label(var)
        return Placement((ipu,), label.spec, memory=label.memory)

    def working_place(self, var: Var, ipu: int, per_replica: bool = False) -> Placement:
        return Placement((ipu,), self.label(var).spec, (REPLICA_AXIS,) * per_replica)

    def declare(self, var: Var, placement: Placement, origin: Origin | None = None) -> int:
        """A new buffer for `var`, which the caller's instruction fills."""
        label = Label("stash") if (var, placement.ipus[0]) in self.stashed else self.label(var)
        self.slots[var] = self._allocate(
            Buffer(var.aval, placement, label.role, label.name, origin)
        )
        return self.slots[var]

    def locate(self, atom: Atom, ipu: int) -> int:
        """The buffer from which a task on `ipu` reads `atom`."""
        own = self._placement(atom)
        return self.move(atom, replace(own, ipus=(ipu,), memory="device"))

    def result(self, atom: Atom) -> int:
        """The buffer in which `atom` leaves the step."""
        is_hosted = atom.aval.memory_space == jax.memory.Space.Host
        memory = "host" if is_hosted else self.label(atom).memory
        return self.move(atom, replace(self._placement(atom), memory=memory))

    def move(self, atom: Atom, placement: Placement) -> int:
        """The buffer with `atom` in `placement`, sent there if need be."""
        if isinstance(atom, Literal):
            return self._constant(id(atom), atom.val, atom, placement)
        if atom not in self.slots:
            return self._constant(atom, self._values[atom], atom, placement)
        slot = self.slots[atom]
        if (own := self.buffers[slot].placement) == placement:
            return slot
        if (own.ipus, own.spec) != (placement.ipus, placement.spec):
            # JAX changes an array's devices only within device memory.
            for stop in own, placement:
                slot = self._transfer(atom, slot, replace(stop, memory="device"))
        return self._transfer(atom, slot, placement)

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Instruction]]:
        """Collects what is written inside, as a part of a loop."""
        outer, self.instructions = self.instructions, []
        yield self.instructions
        self.instructions = outer

    @contextlib.contextmanager
    def trip(self) -> Iterator[None]:
        """A copy that is made inside is gone afterwards."""
        copies = dict(self._copies)
        yield
        self._copies = copies

    def run_once(
        self, drafts: Sequence[Draft], keep: Collection[Var], per_replica: bool = False
    ) -> None:
        pairs = zip(drafts, interfaces(drafts, keep), strict=True)
        for ipu, group in itertools.groupby(pairs, lambda pair: pair[0].stage.ipu):
            stretch = list(group)
            # A transfer between two tasks would keep them from being joined.
            for var in (var for _, region in stretch for var in region.inputs):
                if var in self.slots and self._placement(var).memory == "device":
                    self.locate(var, ipu)
            for draft, region in stretch:
                self.run(draft, region, per_replica)

    def run(
        self, draft: Draft, region: Region, per_replica: bool, carried: Mapping[Var, Var] = {}
    ) -> None:
        """`carried` maps a result to the input that it replaces on the next trip."""
        ipu = draft.stage.ipu
        origins = {var: op.origin for op in region.ops for var in op.outputs}
        inputs = tuple([self.locate(var, ipu) for var in region.inputs])
        outputs = tuple(
            self.declare(var, self.working_place(var, ipu, per_replica), origins[var])
            for var in region.outputs
        )
        task = self._programs.task(draft, region, per_replica, carried)
        self.instructions.append(Run(task, inputs, outputs))
        for var in region.outputs:
            if self.label(var).memory != "device":  # it leaves the device as soon as it can
                self.result(var)

    def _placement(self, atom: Atom) -> Placement:
        is_held = isinstance(atom, Var) and atom in self.slots
        return self.buffers[self.slots[atom]].placement if is_held else Placement((0,))

    def _transfer(self, var: Var, slot: int, placement: Placement) -> int:
        source = self.buffers[slot]
        if source.placement == placement:
            return slot
        if (slot, placement) not in self._copies:
            role = "activation" if source.role == "stash" else source.role
            role = "stash" if (var, placement.ipus[0]) in self.stashed else role
            target = self._allocate(replace(source, placement=placement, role=role))
            self.instructions.append(Transfer((slot,), (target,)))
            self._copies[slot, placement] = target
        return self._copies[slot, placement]

    def _constant(self, key: Any, value: Any, atom: Atom, placement: Placement) -> int:
        if (key, placement) not in self._constant_slots:
            slot = self._allocate(Buffer(atom.aval, placement, "constant"))
            self._constant_slots[key, placement], self.constants[slot] = slot, value
        return self._constant_slots[key, placement]

    def _allocate(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1
