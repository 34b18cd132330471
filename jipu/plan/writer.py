"""Turns drafts into a plan's instructions and numbered buffers.

The `Writer` tracks which buffer holds each variable in each placement. It adds a transfer or an
exchange wherever a task needs a value in another placement.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
from jax.extend.core import Literal, Var

from jipu.ir.ops import Atom, Op, Origin, Region
from jipu.ir.slicing import slices_taken
from jipu.ir.stacks import unstack_p
from jipu.mesh.grid import Spec, padded, trimmed, within_stage
from jipu.options import REPLICA_AXIS, STAGE_AXIS
from jipu.plan.drafts import Draft, Programs, interfaces
from jipu.plan.labels import Label
from jipu.plan.specs import SpecChooser
from jipu.plan.types import (
    Buffer,
    Exchange,
    Instruction,
    Placement,
    Run,
    Transfer,
)

Ipus: TypeAlias = int | tuple[int, ...]  # one IPU, or those of a stack


class Writer:
    def __init__(
        self,
        programs: Programs,
        constants: Mapping[Var, Any],
        labels: Mapping[Var, Label],
        chooser: SpecChooser,
        specs: Mapping[Var, Spec],
    ) -> None:
        self.buffers: list[Buffer] = []
        self.instructions: list[Instruction] = []
        self.constants: dict[int, Any] = {}
        self.labels = dict(labels)
        self.slots: dict[Var, int] = {}
        self.stashed: set[tuple[Var, int]] = set()  # each stash, with the IPU that keeps it
        # In a loop, `offloaded` maps a variable and an IPU to the host buffer to fetch it from.
        # `_fetched` has the device copy of each stash that the current action has fetched.
        self.offloaded: dict[tuple[Var, int], int] = {}
        self._fetched: dict[int, int] = {}
        self._programs = programs
        self._chooser = chooser
        self._specs = specs
        self._values = constants
        self._fixed_specs: dict[Var, Spec] = {}
        self._split_shapes = {
            var.aval.shape for var, x in labels.items() if x.over_replicas and x.role == "state"
        }
        self._copies: dict[tuple[int, Placement], int] = {}
        self._constant_slots: dict[tuple[Any, Placement], int] = {}

    def label(self, atom: Atom | None) -> Label:
        return self.labels.get(atom, Label()) if isinstance(atom, Var) else Label()

    def label_like(self, part: Var, whole: Var, ipus: Ipus) -> None:
        """Gives `part`, a slice along an unsharded axis, the label and the spec of `whole`."""
        self.labels[part] = self.label(whole)
        self._fixed_specs[part] = self.working_place(whole, ipus).spec

    def is_hosted(self, atom: Atom) -> bool:
        """Returns whether `atom` is kept in host memory and fetched for each task. No scalar is."""
        return atom.aval.size > 1 and self.label(atom).memory == "host"

    def is_for_host(self, op: Op) -> bool:
        """Returns whether `op` slices or concatenates host arrays along an unsharded axis."""
        atoms = (*op.inputs, *op.outputs)
        if op.primitive.name not in ("slice", "concatenate") or op.stage is None or op.stage.group:
            return False
        axes = [part.axis for _, part in slices_taken(op)] or [op.params.get("dimension", -1)]
        if axes == [-1] or not all(map(self.is_hosted, atoms)):
            return False
        spec, *others = {self.working_place(atom, 0).spec for atom in atoms}
        return not others and not padded(spec, atoms[0].aval.ndim)[axes[0]]

    def has_split_state(self, weight: Atom) -> bool:
        """Returns whether the update of `weight` is sharded over the replicas."""
        return weight.aval.shape in self._split_shapes

    def stored_place(self, atom: Atom, ipus: Ipus) -> Placement:
        return replace(self.working_place(atom, ipus), memory=self.label(atom).memory)

    def working_place(self, atom: Atom, ipus: Ipus, per_replica: bool = False) -> Placement:
        ipus = ipus if isinstance(ipus, tuple) else (ipus,)
        inner = self._specs.get(atom, ()) if isinstance(atom, Var) else ()
        spec = self._chooser.spec(atom, ipus, self.label(atom).over_replicas, inner)
        spec = self._fixed_specs.get(atom, spec) if isinstance(atom, Var) else spec
        return Placement(ipus, spec, (REPLICA_AXIS,) * per_replica)

    def declare(self, var: Var, placement: Placement, origin: Origin | None = None) -> int:
        """Returns a new buffer for `var`, which the caller's instruction must fill."""
        label = Label("stash") if (var, placement.ipus[0]) in self.stashed else self.label(var)
        self.slots[var] = self._allocate(
            Buffer(var.aval, placement, label.role, label.name, origin)
        )
        return self.slots[var]

    def locate(self, atom: Atom, ipus: Ipus) -> int:
        """Returns the buffer from which a task on `ipus` reads `atom`, sending it if needed."""
        own, wanted = self._placement(atom), self.working_place(atom, ipus)
        if isinstance(atom, Var) and (atom, *wanted.ipus) in self.offloaded:
            return self._fetch(self.offloaded[atom, wanted.ipus[0]])
        if own.ipus == wanted.ipus and own.memory == "host" and atom.aval.size > 1:
            return self._fetch(self.slots[atom])
        if own.ipus == wanted.ipus or len(own.ipus) == len(wanted.ipus) == 1:
            wanted = replace(own, ipus=wanted.ipus, memory="device")
        return self.move(atom, wanted)

    def bring_near(self, var: Var, ipu: int) -> None:
        """Sends a loop invariant to `ipu` before the loop. A host array stays in host memory."""
        own = self._placement(var)
        if own.memory == "device" or var.aval.size <= 1 or len(own.ipus) > 1:
            self.locate(var, ipu)
        elif own.ipus != (ipu,):
            self.offloaded[var, ipu] = self.move(var, replace(own, ipus=(ipu,)))

    def offload(self, var: Var, ipu: int) -> None:
        """Stores a stash in host memory, from where later tasks fetch it."""
        if (var, ipu) not in self.offloaded:
            place = self.buffers[slot := self.locate(var, ipu)].placement
            self.offloaded[var, ipu] = self._transfer(var, slot, replace(place, memory="host"))

    def store(self, values: Sequence[Var]) -> None:
        """Moves those of `values` that belong in host memory off the device."""
        for var in (var for var in values if self.label(var).memory != "device"):
            slot = self.result(var)
            if self.is_hosted(var):
                self.slots[var] = slot

    def feed(self, var: Var, batch: Var, axis: int, place: Placement, micro_batches: int) -> None:
        self.labels[var] = replace(self.label(batch), memory="device")
        ends, rows = ((self.slots[batch],), (self.declare(var, place),)), batch.aval.shape[axis]
        self.instructions.append(Transfer(*ends, "feed", axis, rows=rows // micro_batches))

    def result(self, atom: Atom) -> int:
        """Returns the buffer that holds `atom` as a result of the step."""
        is_hosted = atom.aval.memory_space == jax.memory.Space.Host
        memory = "host" if is_hosted else self.label(atom).memory
        return self.move(atom, replace(self._placement(atom), memory=memory))

    def move(self, atom: Atom, placement: Placement) -> int:
        """Returns the buffer that holds `atom` in `placement`, sending it there if needed."""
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
        """Collects the instructions written in this context, for the body of a loop."""
        outer, self.instructions = self.instructions, []
        yield self.instructions
        self.instructions = outer
        self._fetched = {}

    @contextlib.contextmanager
    def iteration(self) -> Iterator[None]:
        """Forgets on exit the copies made in this context, which last for one iteration."""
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
            if kind == "parting":
                for op in (op for draft, _ in stretch for op in draft.ops):
                    self._part(op, ipu)
                continue
            # Send the operands first, since a transfer between two tasks would prevent their
            # fusion.
            for var in (var for _, region in stretch for var in region.inputs):
                if var in self.slots and self._placement(var).memory == "device":
                    self.locate(var, ipu)
            for draft, region in stretch:
                self.run(draft, region, per_replica)

    def run(
        self, draft: Draft, region: Region, per_replica: bool, carried: Mapping[Var, Var] = {}
    ) -> None:
        """Writes one task. `carried` maps a result to the input that it replaces next time."""
        ipu = draft.stage.ipus
        origins = {var: op.origin for op in region.ops for var in op.outputs}
        inputs = tuple([self.locate(var, ipu) for var in region.inputs])
        outputs = tuple(
            self.declare(var, self.working_place(var, ipu, per_replica), origins[var])
            for var in region.outputs
        )
        task = self._programs.task(draft, region, per_replica, carried)
        self.instructions.append(Run(task, inputs, outputs))
        self.store(region.outputs)

    def _fetch(self, slot: int) -> int:
        """Returns a device copy of a host buffer, for one task or, of a stash, for one action."""
        if (copy := self._fetched.get(slot)) is None:
            source = self.buffers[slot]
            copy = self._allocate(
                replace(source, placement=replace(source.placement, memory="device"))
            )
            self.instructions.append(Transfer((slot,), (copy,)))
            if source.role == "stash":
                self._fetched[slot] = copy
        return copy

    def _part(self, op: Op, ipus: tuple[int, ...]) -> None:
        place = self.stored_place(op.outputs[0], ipus)
        sources = tuple(self.move(atom, place) for atom in op.inputs)
        ends = sources, (self.declare(op.outputs[0], place, op.origin),)
        if op.primitive.name == "concatenate":
            self.instructions.append(Transfer(*ends, "join", op.params["dimension"]))
        for _, part in slices_taken(op):
            self.instructions.append(Transfer(*ends, "cut", part.axis, part.start))

    def _stacking(self, ops: Sequence[Op], ipus: tuple[int, ...]) -> None:
        """Writes the unstack and stack ops, which are views.

        The stacks that are not stored sharded by layer are resharded together, in one exchange.
        """
        unstacking = [op for op in ops if op.primitive is unstack_p]
        layered = [_by_layers(op, self._shard_spec(op.outputs[0])) for op in unstacking]
        stacks = [
            self.move(op.inputs[0], Placement(ipus, spec, memory="host"))
            if self.is_hosted(op.outputs[0])
            else self.locate(op.inputs[0], ipus)
            for op, spec in zip(unstacking, layered, strict=True)
        ]
        for op, slot in zip(unstacking, self._reshard(stacks, layered), strict=True):
            spec = self._shard_spec(op.outputs[0])
            label, memory = self.label(op.inputs[0]), self.buffers[slot].placement.memory
            self.labels.update(dict.fromkeys(op.outputs, replace(label, memory=memory)))
            shards = map(
                self.declare, op.outputs, (Placement((i,), spec, (), memory) for i in ipus)
            )
            self.instructions.append(Exchange("unstack", (slot,), tuple(shards)))

        collected = [op for op in ops if op.primitive is not unstack_p]
        outputs, stacks = [op.outputs[0] for op in collected], []
        for op in collected:
            spec = self._shard_spec(op.inputs[0])
            self.labels.setdefault(op.outputs[0], self.label(op.inputs[0]))
            memory = "host" if all(map(self.is_hosted, (*op.inputs, *op.outputs))) else "device"
            parts = tuple(
                map(self.move, op.inputs, (Placement((i,), spec, (), memory) for i in ipus))
            )
            place = Placement(ipus, _by_layers(op, spec), memory=memory)
            stacks.append(self.declare(op.outputs[0], place, op.origin))
            self.instructions.append(Exchange("stack", parts, (stacks[-1],)))
            if memory == "host":  # any resharding then happens on the device, one stack at a time
                stacks[-1] = self.move(op.outputs[0], self.stored_place(op.outputs[0], ipus))
        specs = [self.working_place(var, ipus).spec for var in outputs]
        self.slots.update(zip(outputs, self._reshard(stacks, specs), strict=True))

    def _shard_spec(self, shard: Atom) -> Spec:
        """Returns how one IPU's part of a stack is sharded within its stage and over replicas."""
        return self.working_place(shard, 0).spec

    def _send(self, var: Var, slot: int, ipus: tuple[int, ...]) -> int:
        """Sends the buffer `slot` to `ipus`, and returns the copy.

        A transfer links only two IPUs. A value on several is therefore first resharded so that each
        IPU holds all of it, and is sent one IPU at a time.
        """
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
        """Returns a new buffer for the value of `slot`, which the caller's instruction fills."""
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
