"""Turns a traced step into its `Plan`.

It partitions the step, differentiates and schedules each micro-batch loop, and groups the loops'
ops and the outer code into tasks on numbered buffers.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jax.extend.core import Var

from jipu.frontend.step import Step
from jipu.ir.ops import (
    Loop,
    Op,
    Order,
    Region,
    Stage,
    free_variables,
    is_pipeline,
    needed,
    variables,
    walk,
)
from jipu.ir.stacks import is_stacking
from jipu.mesh.grid import Spec, auto_mesh, grid_of, inner_axes, tracing_on, within_stage
from jipu.options import Options
from jipu.passes.differentiate.passes import differentiate
from jipu.passes.differentiate.scanned_weights import reading_in_place, transposed_weights
from jipu.passes.differentiate.scans import prepare_scans
from jipu.passes.differentiate.vjp import Differentiator
from jipu.passes.partition.checks import check_ipus, check_on_mesh
from jipu.passes.partition.roles import argument_roles
from jipu.passes.pipeline import observe, partition
from jipu.plan.addends import with_sums_in
from jipu.plan.copies import Copier
from jipu.plan.drafts import Programs
from jipu.plan.feeding import with_feeds
from jipu.plan.hosted_layers import split_hosted_layers
from jipu.plan.inspection import check_dataflow, format_plan
from jipu.plan.iterate import write_loop
from jipu.plan.labels import Hosting, Label, argument_labels, follow_splits
from jipu.plan.loop import DraftedLoop, draft_loop
from jipu.plan.narrowing import cast_before_sending
from jipu.plan.outer import outer_drafts
from jipu.plan.outline import outline
from jipu.plan.pack import may_pack, pack
from jipu.plan.products import widen_products
from jipu.plan.sharding import Sharder
from jipu.plan.specs import SpecChooser
from jipu.plan.streaming import Streamer, side_by_side
from jipu.plan.types import Carry, Iterate, Plan
from jipu.plan.writer import Writer
from jipu.schedule.auto import Scheduler, auto_schedule


def build_plan(
    step: Step,
    options: Options,
    result_ipus: Mapping[int, tuple[int, ...]] | None = None,
    *,
    vjp: Differentiator | None = None,
    scheduler: Scheduler = auto_schedule,
    sum_dtype: str | None = None,
    has_room: Callable[[int], bool] = lambda _: False,
) -> Plan:
    """Returns the plan of `step`.

    `result_ipus` says where results should be computed, by position, if nothing else decides. Plans
    of one step may share a `vjp`. `scheduler` builds the schedule when that is "auto". A
    `sum_dtype` changes the numbers, so it is only for finding out what `accumulate_dtype` would
    save. Unless the options decide, an IPU gets working copies if `has_room` is true for it.
    """
    with tracing_on(options.mesh):
        partitioned = partition(step, options, result_ipus or {})
    region, homes = partitioned.region, partitioned.homes
    region = with_sums_in(sum_dtype, region, homes) if sum_dtype else region
    stages = [
        *homes.values(),
        *(n.stage for n in walk(region.ops) if isinstance(n, Op) and n.stage),
    ]
    ipus = 1 + max((ipu for stage in stages for ipu in stage.ipus), default=0)
    check_on_mesh(stages, options)
    check_ipus(ipus, options)
    roles, successors = argument_roles(replace(step, region=region))
    batch = [var for var, role in roles.items() if role == "input"] if options.target else []
    with tracing_on(options.mesh):
        region, fed = with_feeds(region, batch)
    step = replace(step, region=region)
    specs = _given_specs(step, successors)
    constants, grid, sizes = dict(step.constants), grid_of(options.mesh), inner_axes(options.mesh)
    programs = Programs(options.outlining, "in_place" in options.patterns, grid)
    labels = argument_labels(step, roles, successors, fed, options)
    chooser = SpecChooser(region, options.replicas, sizes)
    # Only the writer needs to know which axis of a result the stages split.
    inner = {var: within_stage(spec) for var, spec in specs.items()}
    writer = Writer(programs, constants, labels, chooser, ChainMap(specs, inner))
    sharder = Sharder(inner, homes, sizes)
    copier = Copier(options, has_room, sharder, homes, writer.labels, constants)
    builder = _Builder(
        options, homes, constants, writer, sharder, copier, vjp or Differentiator(), scheduler, fed
    )
    for var in step.arguments:
        writer.declare(var, writer.stored_place(var, homes[var].ipus))
    with tracing_on(auto_mesh(sizes)):
        builder.write(region)
    results = tuple(map(writer.result, region.outputs))
    plan = Plan(
        ipus=ipus,
        replicas=options.replicas,
        buffers=tuple(writer.buffers),
        argument_count=len(step.arguments),
        constants=writer.constants,
        instructions=tuple(writer.instructions),
        results=results,
        ops=tuple(builder.ops),
        grid=grid,
        notes=partitioned.notes,
    )
    observe("planning", plan, check_dataflow, format_plan)
    return plan


def _given_specs(step: Step, successors: Mapping[int, int]) -> dict[Var, Spec]:
    """Returns the specs of the step's arguments and results, where they are known.

    An argument's next value is sharded like the argument, unless `out_shardings` says otherwise.
    """
    kept = {at: step.in_specs[i] for at, i in successors.items() if i in step.in_specs}
    results = ((step.region.outputs[at], spec) for at, spec in (kept | {**step.out_specs}).items())
    specs = {var: spec for var, spec in results if isinstance(var, Var)}
    return specs | {step.arguments[i]: spec for i, spec in step.in_specs.items()}


class _Builder:
    def __init__(
        self,
        options: Options,
        homes: dict[Var, Stage],
        constants: dict[Var, Any],
        writer: Writer,
        sharder: Sharder,
        copier: Copier,
        vjp: Differentiator,
        scheduler: Scheduler,
        fed: Mapping[Var, int],
    ) -> None:
        self._fed = fed
        self._hosting = Hosting(writer.labels, constants) if options.offload_weights else None
        self._options = options
        self._homes = homes
        self._constants = constants
        self._sharder = sharder
        self._copier = copier
        self._vjp = vjp
        self._scheduler = scheduler
        self.writer = writer
        self.ops: list[Op] = []

    def write(self, region: Region) -> None:
        nodes: list[Op | DraftedLoop | Loop] = []
        for kind, group in itertools.groupby(region.ops, type):
            run: list[Any] = list(group)
            if kind is Op:
                nodes += self._follow(run)
                continue
            for loop in run:
                if is_pipeline(loop):
                    nodes += self._drafted(loop)
                else:
                    made = {var for op in nodes if isinstance(op, Op) for var in op.outputs}
                    self._sharder.outer_loop(loop, made)
                    nodes.append(loop)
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
                for loop in run:
                    self._write_outer_loop(loop)

    def _follow(self, ops: list[Op]) -> list[Op]:
        """Records how the results of outer ops are sharded, and which stay in host memory."""
        self._sharder.outer(ops)
        if self._hosting:
            self._hosting.outer(ops)
        return ops

    def _drafted(self, loop: Loop) -> list[Op | DraftedLoop]:
        """Returns the drafted loop, with the outer ops that go before and after it."""
        options, sharder, homes = self._options, self._sharder, self._homes
        cutting: list[Op] = []
        joining: list[Op] = []
        with tracing_on(options.mesh):
            if self._hosting:
                pairs = loop.operands.items()
                hosted = {b for b, x in pairs if self.writer.is_hosted(x) and b not in loop.sliced}
                cutting, loop, joining = split_hosted_layers(loop, hosted, homes)
                self._follow(cutting)
            loop = prepare_scans(loop, options)
            passes = differentiate(loop, options, self._vjp)
        copying, loop, passes, restacking, stages, unrolls = self._copier(loop, passes)
        transposed = transposed_weights(passes.ops, [*loop.sliced, *loop.carries])
        passes = passes.map_blocks(lambda ops: reading_in_place(ops, transposed)).without_dead_ops()
        before, loop, passes, after = sharder.loop(loop, passes, self._fed, stages)
        passes = widen_products(passes, sharder.specs)
        if self._hosting:
            self._hosting.loop(loop)
        drafted = draft_loop(
            loop, passes, homes, options, self._constants, self._scheduler, self._fed
        )
        pipeline = replace(drafted.pipeline, working_copies=stages, unrolls_scans=unrolls)
        drafted = replace(drafted, pipeline=pipeline)
        sharder.drafted(drafted)
        # A batch that the step computes stays replicated until it is scattered. Otherwise XLA would
        # partition the user's ops over the replicas, which can change a maximum or a scatter.
        labels = self.writer.labels
        for batch in drafted.scattered:
            sources = free_variables(needed(drafted.before, [batch]))
            labels[batch] = Label("input", "", all(var in labels for var in sources))
        if self._hosting:
            self._hosting.outer(drafted.after)
        after = self._follow([*after, *restacking, *joining])
        return [*cutting, *copying, *before, *drafted.before, drafted, *drafted.after, *after]

    def _write_outer(self, ops: list[Op], keep: set[Var]) -> None:
        options, writer = self._options, self.writer
        if not keep.isdisjoint(self._copier.made):
            ops = cast_before_sending(ops, keep, self._sharder.specs)
        follow_splits(ops, writer.labels, keep)
        drafts = outer_drafts(ops, options.outlining, writer.is_for_host)
        streamer = Streamer(writer, self._constants, drafts, keep, may_pack(options.mesh))
        streamed, drafts = itertools.groupby(drafts, streamer.streams), []
        for streams, group in streamed:
            if streams:
                drafts += side_by_side(list(map(streamer, group)))
            else:
                drafts += outline(list(group), self._constants) if options.outlining else group
        hosted = (v for d in drafts for op in d.ops for v in op.outputs if writer.is_hosted(v))
        split = (var for op in ops for var in op.outputs if self._sharder.spec(var))
        writer.run_once(
            pack(drafts, {*keep, *hosted, *split}) if may_pack(options.mesh) else drafts, keep
        )
        self.ops += (op for op in ops if not is_stacking(op))

    def _write_outer_loop(self, loop: Loop) -> None:
        writer, carried = self.writer, loop.carries
        operands, places = {}, {}
        for binder, atom in loop.operands.items():
            if isinstance(atom, Var) and atom in writer.labels:
                writer.labels[binder] = writer.labels[atom]
            places[binder] = writer.stored_place(binder, self._homes[binder].ipus)
            operands[binder] = writer.move(atom, places[binder])
        for binder, result in carried.items():
            if isinstance(result.value, Var) and binder in writer.labels:
                writer.labels.setdefault(result.value, writer.labels[binder])

        writer.slots |= operands
        befores = [writer.declare(binder, places[binder]) for binder in carried]
        with writer.iteration(), writer.block() as iteration:
            outer = self._sharder
            self._sharder = outer.inside(loop, self._options.replicas)
            self.write(loop.body)
            self._sharder = outer
            afters = list(map(writer.move, loop.roots, map(places.__getitem__, carried)))
        finals = map(writer.declare, loop.outputs, map(places.__getitem__, carried))
        carries = map(Carry, map(operands.__getitem__, carried), befores, afters, finals)
        most = 1 if self._options.schedule == "sequential" else loop.in_flight
        writer.instructions.append(
            Iterate(
                loop.length,
                {("F", 0): tuple(iteration)},
                tuple(carries),
                is_while=loop.order is Order.CONDITIONAL,
                in_flight=min(loop.in_flight, most),
            )
        )
