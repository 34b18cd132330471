"""Writes instructions, and keeps track of which buffer holds each variable in each place."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
from jax.extend.core import Literal, Var

from jipu.ir.ops import Atom, Op, Origin, Region
from jipu.ir.stacks import unstack_p
from jipu.mesh.grid import Spec, padded, trimmed, within_stage
from jipu.options import REPLICA_AXIS, STAGE_AXIS
from jipu.plan.drafts import Draft, Programs, interfaces
from jipu.plan.resting import Resting
from jipu.plan.types import (
    Buffer,
    Exchange,
    Instruction,
    Placement,
    Run,
    Transfer,
)

Ipus: TypeAlias = int | tuple[int, ...]  # one IPU, or those of a stack


@dataclass(frozen=True)
class Label:
    """What a variable is to the user, and how it rests between steps; see `Buffer`."""

    role: str = "activation"
    name: str = ""
    over_replicas: bool = False  # whether each holds only a part
    memory: str = "device"


class Writer:
    def __init__(
        self,
        programs: Programs,
        constants: Mapping[Var, Any],
        labels: Mapping[Var, Label],
        resting: Resting,
        specs: Mapping[Var, Spec],
    ) -> None:
        self.buffers: list[Buffer] = []
        self.instructions: list[Instruction] = []
        self.constants: dict[int, Any] = {}
        self.labels = dict(labels)
        self.slots: dict[Var, int] = {}
        self.stashed: set[tuple[Var, int]] = set()  # each with the IPU that it waits on
        self._programs = programs
        self._resting = resting
        self._specs = specs
        self._values = constants
        self._copies: dict[tuple[int, Placement], int] = {}
        self._constant_slots: dict[tuple[Any, Placement], int] = {}

    def label(self, atom: Atom | None) -> Label:
        return self.labels.get(atom, Label()) if isinstance(atom, Var) else Label()

    def resting_place(self, atom: Atom, ipus: Ipus) -> Placement:
        return replace(self.working_place(atom, ipus), memory=self.label(atom).memory)

    def working_place(self, atom: Atom, ipus: Ipus, per_replica: bool = False) -> Placement:
        ipus = ipus if isinstance(ipus, tuple) else (ipus,)
        inner = self._specs.get(atom, ()) if isinstance(atom, Var) else ()
        spec = self._resting.spec(atom.aval.shape, ipus, self.label(atom).over_replicas, inner)
        return Placement(ipus, spec, (REPLICA_AXIS,) * per_replica)

    def declare(self, var: Var, placement: Placement, origin: Origin | None = None) -> int:
        """A new buffer for `var`, which the caller's instruction fills."""
        label = Label("stash") if (var, placement.ipus[0]) in self.stashed else self.label(var)
        self.slots[var] = self._allocate(
            Buffer(var.aval, placement, label.role, label.name, origin)
        )
        return self.slots[var]

    def locate(self, atom: Atom, ipus: Ipus) -> int:
        """The buffer from which a task on `ipus` reads `atom`."""
        own, wanted = self._placement(atom), self.working_place(atom, ipus)
        if own.ipus == wanted.ipus or len(own.ipus) == len(wanted.ipus) == 1:
            wanted = replace(own, ipus=wanted.ipus, memory="device")
        return self.move(atom, wanted)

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
            slot = self._transfer(atom, slot, replace(own, memory="device"))
            if own.ipus != placement.ipus:
                slot = self._send(atom, slot, placement.ipus)
            (slot,) = self._reshard([slot], [placement.spec])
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
        for (ipu, kind), group in itertools.groupby(pairs, lambda p: (p[0].stage.ipus, p[0].kind)):
            stretch = list(group)
            if kind == "stacking":
                self._stacking([op for draft, _ in stretch for op in draft.ops], ipu)
                continue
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
        ipu = draft.stage.ipus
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

    def _stacking(self, ops: Sequence[Op], ipus: tuple[int, ...]) -> None:
        """Views of stacks, with one exchange for all that do not rest split by their layers."""
        dealt = [op for op in ops if op.primitive is unstack_p]
        stacks = [self.locate(op.inputs[0], ipus) for op in dealt]
        layered = [_by_layers(op, self._shard_spec(op.outputs[0])) for op in dealt]
        for op, slot in zip(dealt, self._reshard(stacks, layered), strict=True):
            spec = self._shard_spec(op.outputs[0])
            label = self.label(op.inputs[0])
            self.labels.update(dict.fromkeys(op.outputs, Label(label.role, label.name)))
            shards = map(self.declare, op.outputs, (Placement((ipu,), spec) for ipu in ipus))
            self.instructions.append(Exchange("unstack", (slot,), tuple(shards)))

        collected = [op for op in ops if op.primitive is not unstack_p]
        outputs, stacks = [op.outputs[0] for op in collected], []
        for op in collected:
            spec = self._shard_spec(op.inputs[0])
            parts = tuple(map(self.move, op.inputs, (Placement((ipu,), spec) for ipu in ipus)))
            self.labels.setdefault(op.outputs[0], self.label(op.inputs[0]))
            place = Placement(ipus, _by_layers(op, spec))
            stacks.append(self.declare(op.outputs[0], place, op.origin))
            self.instructions.append(Exchange("stack", parts, (stacks[-1],)))
        specs = [self.working_place(var, ipus).spec for var in outputs]
        self.slots.update(zip(outputs, self._reshard(stacks, specs), strict=True))

    def _shard_spec(self, shard: Atom) -> Spec:
        """How one IPU's part of a stack is split within its stage."""
        return within_stage(self.working_place(shard, 0).spec)

    def _send(self, var: Var, slot: int, ipus: tuple[int, ...]) -> int:
        """To or from several IPUs, a value goes from one IPU to another, split only within it."""
        own = self.buffers[slot].placement
        if len(own.ipus) == len(ipus) == 1:
            return self._transfer(var, slot, replace(own, ipus=ipus))
        (slot,) = self._reshard([slot], [spec := within_stage(own.spec)])
        source, target = Placement(own.ipus[:1], spec), Placement(ipus, spec)
        if len(own.ipus) > 1 and (slot, source) not in self._copies:
            shards = tuple(self._copy(slot, Placement((ipu,), spec)) for ipu in own.ipus)
            self.instructions.append(Exchange("unstack", (slot,), shards))
        first = self._copies.get((slot, source), slot)
        parts = tuple(
            self._copies.get((slot, place)) or self._transfer(var, first, place)
            for place in (Placement((ipu,), spec) for ipu in ipus)
        )
        if len(ipus) > 1 and (slot, target) not in self._copies:
            self.instructions.append(Exchange("stack", parts, (self._copy(slot, target),)))
        return self._copies[slot, target] if len(ipus) > 1 else parts[0]

    def _reshard(self, slots: Sequence[int], specs: Sequence[Spec]) -> list[int]:
        places = (self.buffers[slot].placement for slot in slots)
        wanted = [
            (s, replace(p, spec=spec)) for s, p, spec in zip(slots, places, specs, strict=True)
        ]
        self._copies.update(((s, p), s) for s, p in wanted if self.buffers[s].placement == p)
        if new := [key for key in dict.fromkeys(wanted) if key not in self._copies]:
            targets = tuple(itertools.starmap(self._copy, new))
            self.instructions.append(Exchange("reshard", tuple(slot for slot, _ in new), targets))
        return [self._copies[key] for key in wanted]

    def _copy(self, slot: int, placement: Placement) -> int:
        """A new buffer for the value of `slot`, which the caller's instruction fills."""
        self._copies[slot, placement] = self._allocate(
            replace(self.buffers[slot], placement=placement)
        )
        return self._copies[slot, placement]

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


def _by_layers(stacking: Op, inner: Spec) -> Spec:
    spec = list(padded(inner, stacking.outputs[0].aval.ndim))
    spec[stacking.params["axis"]] = (STAGE_AXIS, *spec[stacking.params["axis"]])
    return trimmed(spec)
