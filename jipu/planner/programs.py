"""Models the time and size of each segment's programs and values on one device of a mesh.

Equal layers are modelled once. Shardings are propagated once too, and then scaled to each mesh.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from jipu import machines
from jipu.frontend.step import Step
from jipu.ir.cost import Work, size_bytes, work
from jipu.ir.ops import Node, Op, Region, free_variables, is_outer_loop
from jipu.machines.flat import Flat, flat_form
from jipu.machines.memory import Interface
from jipu.machines.rates import program_of
from jipu.machines.xla.timing import collective_axes, collective_time, collectives, program_time
from jipu.mesh.grid import Sizes, Spec, inner_axes, merged, shard_shape, spec_of, within_stage
from jipu.mesh.propagate import propagate
from jipu.mesh.spmd import on_one_device, resized
from jipu.options import Options
from jipu.plan.sharding import Sharder
from jipu.planner.segments import Segments


class Sharding(NamedTuple):
    """Says how a loop's operands are sharded on the mesh that its step was traced for."""

    sizes: Sizes
    specs: Mapping[Var, Spec]
    data_axes: frozenset[str]  # those that split the rows of a micro-batch


def sharding_of(step: Step, segments: Segments, options: Options) -> Sharding:
    """Follows the arguments' specs through the step, up to the loop that has these `segments`."""
    if not (sizes := inner_axes(options.mesh)):
        return Sharding({}, {}, frozenset())
    given = {step.arguments[i]: within_stage(spec) for i, spec in step.in_specs.items()}
    sharder, loop = Sharder(given, {}, sizes), segments.loop

    def follow(nodes: Sequence[Node]) -> None:
        before = itertools.takewhile(lambda node: node is not segments.written, nodes)
        for is_op, run in itertools.groupby(before, lambda node: isinstance(node, Op)):
            if is_op:
                sharder.outer(list(run))  # type: ignore[arg-type]
            for outer in filter(is_outer_loop, run):
                sharder.outer_loop(outer, ())
                follow(outer.ops)

    follow(step.region.ops)
    specs = {}
    for binder, atom in loop.operands.items():
        spec, extra = sharder.spec(atom), atom.aval.ndim - binder.aval.ndim
        specs[binder] = merged(binder.aval.shape, sizes, spec[extra:], spec[:1][: binder.aval.ndim])
    return Sharding(sizes, specs, sharder.batch_axes(loop))


class DeviceProgram(NamedTuple):
    """Describes one device's part of some ops."""

    flat: Flat
    work: Work  # of all devices
    passing: frozenset[int]  # the inputs that are live only while it runs


class DevicePrograms:
    """Knows the spec of every value of a model, and partitions each distinct program once."""

    def __init__(
        self, sharding: Sharding, pins: Mapping[Var, Spec], segments: Iterable[Sequence[Op]]
    ) -> None:
        """Takes `segments`, which has each segment's forward and backward ops."""
        self.sharding, self.specs = sharding, {**sharding.specs, **pins}
        self._programs: dict[Hashable, DeviceProgram] = {}
        solved: dict[Hashable, list[Spec]] = {}
        for ops in segments if sharding.sizes else ():
            inputs, made = tuple(free_variables(ops)), tuple(v for op in ops for v in op.outputs)
            region, given = Region(inputs, tuple(ops), made), [*map(self.specs.get, inputs + made)]
            if (key := (region.key, *given)) not in solved:
                flat = flat_form(region)
                values = [*range(len(inputs)), *flat.outputs]
                pinned = {v: x for v, x in zip(values, given, strict=True) if x is not None}
                specs = propagate(flat, pinned, sharding.sizes, prefers_larger=False).values
                solved[key] = [specs[value] for value in values]
            self.specs.update(zip(inputs + made, solved[key], strict=True))

    def add(self, ops: Sequence[Op], resident: Collection[Var] | None = None) -> DeviceProgram:
        """Returns the program of `ops`. With `resident` values, it serves only to model a peak."""
        region, passing = program_of(ops), frozenset[int]()
        if resident is not None:
            region = replace(region, outputs=())
            passing = frozenset(i for i, var in enumerate(region.inputs) if var not in resident)
        inputs, outputs = (
            tuple(self.specs.get(var, ()) for var in side)
            for side in (region.inputs, region.outputs)
        )
        if (key := (region.key, inputs, outputs, passing)) not in self._programs:
            flat = flat_form(region)
            if self.sharding.sizes:
                flat = on_one_device(flat, inputs, outputs, self.sharding.sizes)
            self._programs[key] = DeviceProgram(flat, work(ops), passing)
        return self._programs[key]


class Meter:
    """Gives times and sizes on the target and the mesh of some options."""

    def __init__(self, programs: DevicePrograms, options: Options) -> None:
        self._sharding, self._specs = programs.sharding, programs.specs
        self._sizes, self._rates = inner_axes(options.mesh), machines.modelled_rates(options)
        proportion = float(np.min(options.available_memory_proportion))
        self._options = replace(options, available_memory_proportion=proportion)
        self.seconds, self.peak = functools.cache(self._seconds), functools.cache(self._peak)

    def size(self, var: Var, itemsize: int | None = None, is_gathered: bool = False) -> int:
        """Returns a value's bytes on a device, perhaps once it is gathered over the data axes."""
        aval, spec = var.aval, self._specs.get(var, ())
        if is_gathered:
            spec = spec_of(spec, self._sizes.keys() - self._sharding.data_axes)
        count = math.prod(shard_shape(aval.shape, spec, self._sizes) if spec else aval.shape)
        return count * (itemsize or size_bytes(aval) // max(1, aval.size))

    def summing_seconds(self, size: int) -> float:
        """Returns the time to add up a gradient of `size` bytes over the data axes."""
        devices = self._rates.wiring.along(sorted(self._sharding.data_axes))
        return self._rates.collective_seconds("all-reduce", size, devices)

    def _seconds(self, program: DeviceProgram) -> tuple[float, float, float]:
        """Returns the time without the weights' collectives, of the gathers, and of the scatters.

        They are kept apart because a plan may move those collectives out of the loop.
        """
        if self._rates.target.kind == "ipu":
            return self._rates.seconds(program.work.shared_by(self._rates.wiring.shards)), 0, 0
        flat = self._flat(program)
        apart = dict.fromkeys(("all_gather", "reduce_scatter", "psum"), 0.0)
        for node, body, times in collectives(flat):
            if node.name in apart and self._sharding.data_axes.issuperset(collective_axes(node)):
                apart[node.name] += times * collective_time(node, body, self._rates)
        seconds = program_time(flat, Interface(), 1, self._rates).seconds - sum(apart.values())
        return seconds, apart["all_gather"], apart["reduce_scatter"]

    def _peak(self, program: DeviceProgram) -> int:
        """Returns the modelled peak memory, including the operands that are not resident."""
        if self._options.target is None:
            return 0
        flat, machine = self._flat(program), machines.modelled(self._options)
        peak = machine.task_peak(flat, Interface(program.passing), 0, 1)
        return peak.extra + sum(size_bytes(flat.avals[value]) for value in program.passing)

    def _flat(self, program: DeviceProgram) -> Flat:
        old = self._sharding.sizes
        return program.flat if old == self._sizes else resized(program.flat, old, self._sizes)
