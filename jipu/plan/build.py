"""The passes in order: from a traced step to its `Plan`."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jax.extend.core import Var

from jipu.differentiate.passes import differentiate
from jipu.differentiate.scans import prepare_scans
from jipu.differentiate.vjp import Differentiator
from jipu.ir.ops import Loop, Op, Region, Scan, Stage, variables, walk
from jipu.ir.stacks import is_stacking
from jipu.mesh.grid import Spec, auto_mesh, grid_of, inner_axes, tracing_on, within_stage
from jipu.options import Options
from jipu.partition.checks import (
    check_ipus,
    check_on_mesh,
    check_options,
    check_strict,
    unify_stages,
)
from jipu.partition.outer import partition_outer
from jipu.partition.prune import prune
from jipu.partition.roles import argument_roles
from jipu.partition.rolled import split_all_stacks
from jipu.plan.drafts import Programs
from jipu.plan.iterate import write_loop
from jipu.plan.loop import DraftedLoop, draft_loop
from jipu.plan.outer import outer_drafts
from jipu.plan.outline import outline
from jipu.plan.pack import may_pack, pack
from jipu.plan.resting import Resting
from jipu.plan.scan_sums import sum_inside_scans
from jipu.plan.sharding import Sharder
from jipu.plan.types import Carry, Iterate, Plan
from jipu.plan.writer import Label, Writer
from jipu.rewrite.patterns import rewrite
from jipu.schedule.auto import Scheduler, auto_schedule
from jipu.trace.step import Step


def build_plan(
    step: Step,
    options: Options,
    result_ipus: Mapping[int, tuple[int, ...]] | None = None,
    *,
    vjp: Differentiator | None = None,
    scheduler: Scheduler = auto_schedule,
) -> Plan:
    """`result_ipus` says where results should be made, by position, if nothing else decides.

    Plans of one step may share a `vjp`. `scheduler` makes the schedule "auto".
    """
    with tracing_on(options.mesh):
        region, homes = _partitioned(step, options, result_ipus or {})
    stages = [
        *homes.values(),
        *(n.stage for n in walk(region.ops) if isinstance(n, Op) and n.stage),
    ]
    ipus = 1 + max((ipu for stage in stages for ipu in stage.ipus), default=0)
    check_on_mesh(stages, options)
    check_ipus(ipus, options)
    step = replace(step, region=region)
    roles, successors = argument_roles(step)
    specs = _given_specs(step, successors)
    constants, grid, sizes = dict(step.constants), grid_of(options.mesh), inner_axes(options.mesh)
    programs = Programs(options.outlining, "in_place" in options.patterns, grid)
    labels, resting = (
        _labels(step, roles, successors, options),
        Resting(region, options.replicas, sizes),
    )
    # Only the writer needs to know which axis of a result the stages split.
    inner = {var: within_stage(spec) for var, spec in specs.items()}
    writer = Writer(programs, constants, labels, resting, ChainMap(specs, inner))
    sharder = Sharder(inner, homes, sizes)
    builder = _Builder(
        options, homes, constants, writer, sharder, vjp or Differentiator(), scheduler
    )
    for var in step.arguments:
        writer.declare(var, writer.resting_place(var, homes[var].ipus))
    with tracing_on(auto_mesh(sizes)):
        builder.write(region)
    results = tuple(map(writer.result, region.outputs))
    return Plan(
        ipus=ipus,
        replicas=options.replicas,
        buffers=tuple(writer.buffers),
        argument_count=len(step.arguments),
        constants=writer.constants,
        instructions=tuple(writer.instructions),
        results=results,
        ops=tuple(builder.ops),
        grid=grid,
    )


def _partitioned(
    step: Step, options: Options, result_ipus: Mapping[int, tuple[int, ...]]
) -> tuple[Region, dict[Var, Stage]]:
    if options.strict_stages:
        check_strict(step.region)
    region = split_all_stacks(prune(replace(step.region, ops=unify_stages(step.region.ops))))
    wanted = [
        (region.outputs[position], Stage(ipus[0], ipus[0], group=ipus if len(ipus) > 1 else ()))
        for position, ipus in result_ipus.items()
        if isinstance(region.outputs[position], Var)
    ]
    region, homes = partition_outer(region, wanted)
    check_options(region, options)
    return rewrite(region, options.patterns), homes


def _given_specs(step: Step, successors: Mapping[int, int]) -> dict[Var, Spec]:
    """An argument's next value is split as it is, unless `out_shardings` says otherwise."""
    kept = {at: step.in_specs[i] for at, i in successors.items() if i in step.in_specs}
    results = ((step.region.outputs[at], spec) for at, spec in (kept | {**step.out_specs}).items())
    specs = {var: spec for var, spec in results if isinstance(var, Var)}
    return specs | {step.arguments[i]: spec for i, spec in step.in_specs.items()}


def _labels(
    step: Step, roles: Mapping[Var, str], successors: Mapping[int, int], options: Options
) -> dict[Var, Label]:
    """A label for each argument, and the same for the result that is its next value."""
    labels = {}
    for var, name in zip(step.arguments, step.names, strict=True):
        is_state = roles[var] == "state"
        is_split = is_state and options.shard_optimizer_state and options.replicas > 1
        memory = "host" if is_state and options.offload_optimizer_state else "device"
        labels[var] = Label(roles[var], name, is_split, memory)
    for position, argument in successors.items():
        label = labels[step.arguments[argument]]
        if isinstance(result := step.region.outputs[position], Var) and label.role != "input":
            labels.setdefault(result, label)
    return labels


class _Builder:
    def __init__(
        self,
        options: Options,
        homes: Mapping[Var, Stage],
        constants: dict[Var, Any],
        writer: Writer,
        sharder: Sharder,
        vjp: Differentiator,
        scheduler: Scheduler,
    ) -> None:
        self._options = options
        self._homes = homes
        self._constants = constants
        self._sharder = sharder
        self._vjp = vjp
        self._scheduler = scheduler
        self.writer = writer
        self.ops: list[Op] = []

    def write(self, region: Region) -> None:
        nodes: list[Op | DraftedLoop | Scan] = []
        for kind, group in itertools.groupby(region.ops, type):
            run: list[Any] = list(group)
            if kind is Loop:
                run = [node for loop in run for node in self._drafted(loop)]
            elif kind is Op:
                self._sharder.outer(run)
            else:
                for scan in run:
                    self._sharder.scan(scan)
            nodes += run
        last_read = {var: i for i, node in enumerate(nodes) for var in variables(node.inputs)}
        last_read |= dict.fromkeys(variables(region.outputs), len(nodes))

        done = 0
        for kind, group in itertools.groupby(nodes, type):
            run = list(group)
            done += len(run)
            if kind is Op:
                keep = {var for op in run for var in op.outputs if last_read.get(var, 0) >= done}
                self._write_outer(run, keep)
            elif kind is DraftedLoop:
                for loop in run:
                    write_loop(self.writer, loop, self._options.replicas > 1)
                    self.ops += loop.pipeline.ops
            else:
                for scan in run:
                    self._write_scan(scan)

    def _drafted(self, loop: Loop) -> list[Op | DraftedLoop]:
        """The loop, with the outer ops that go before and after it."""
        options, sharder = self._options, self._sharder
        with tracing_on(options.mesh):
            loop = prepare_scans(loop, options)
            passes = differentiate(loop, options, self._vjp)
        before, loop, passes, after = sharder.loop(loop, passes)
        drafted = draft_loop(loop, passes, self._homes, options, self._constants, self._scheduler)
        sharder.drafted(summing := sum_inside_scans(drafted, options.mesh is not None))
        sharder.outer(after)
        return [*before, *drafted.before, summing, *drafted.after, *after]

    def _write_outer(self, ops: list[Op], keep: set[Var]) -> None:
        drafts = outer_drafts(ops, self._options.outlining)
        if self._options.outlining:
            drafts = outline(drafts, self._constants)
        self.writer.run_once(pack(drafts, keep) if may_pack(self._options.mesh) else drafts, keep)
        self.ops += (op for op in ops if not is_stacking(op))

    def _write_scan(self, scan: Scan) -> None:
        writer, body = self.writer, scan.body
        carried = body.inputs[len(body.inputs) - len(body.outputs) :]
        operands, places = {}, {}
        for binder, atom in zip(body.inputs, scan.inputs, strict=True):
            if isinstance(atom, Var) and atom in writer.labels:
                writer.labels[binder] = writer.labels[atom]
            places[binder] = writer.resting_place(binder, self._homes[binder].ipus)
            operands[binder] = writer.move(atom, places[binder])
        for binder, atom in zip(carried, body.outputs, strict=True):
            if isinstance(atom, Var) and binder in writer.labels:
                writer.labels.setdefault(atom, writer.labels[binder])

        writer.slots |= operands
        befores = [writer.declare(binder, places[binder]) for binder in carried]
        with writer.trip(), writer.block() as trip:
            self.write(body)
            afters = list(map(writer.move, body.outputs, map(places.__getitem__, carried)))
        finals = map(writer.declare, scan.outputs, map(places.__getitem__, carried))
        carries = map(Carry, map(operands.__getitem__, carried), befores, afters, finals)
        loop = Iterate(scan.length, {("F", 0): tuple(trip)}, tuple(carries))
        writer.instructions.append(replace(loop, is_while=scan.is_while, in_flight=scan.in_flight))
