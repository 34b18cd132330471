"""The passes in order: from a traced step to its `Plan`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jax.extend.core import Var

from jipu.differentiate.passes import differentiate
from jipu.differentiate.vjp import Differentiator
from jipu.ir.ops import Loop, Op, Region, Scan, Stage, variables, walk
from jipu.options import Options
from jipu.partition.checks import check_ipus, check_options, check_strict, unify_stages
from jipu.partition.outer import partition_outer
from jipu.partition.prune import prune
from jipu.partition.roles import argument_roles
from jipu.plan.drafts import Programs
from jipu.plan.loop import Pipeline, plan_loop
from jipu.plan.offload import offload
from jipu.plan.outer import outer_drafts
from jipu.plan.outline import outline
from jipu.plan.pack import pack
from jipu.plan.types import Iterate, Plan
from jipu.plan.writer import Label, Writer
from jipu.rewrite.patterns import rewrite
from jipu.schedule.auto import Scheduler, auto_schedule
from jipu.trace.step import Step


def build_plan(
    step: Step,
    options: Options,
    result_ipus: Mapping[int, int] | None = None,
    *,
    vjp: Differentiator | None = None,
    scheduler: Scheduler = auto_schedule,
) -> Plan:
    """`result_ipus` says where results should be made, by position, if nothing else decides.

    Plans of one step may share a `vjp`. `scheduler` makes the schedule "auto".
    """
    if options.strict_stages:
        check_strict(step.region)
    region = prune(replace(step.region, ops=unify_stages(step.region.ops)))
    wanted = [
        (region.outputs[position], Stage(ipu, ipu))
        for position, ipu in (result_ipus or {}).items()
        if isinstance(region.outputs[position], Var)
    ]
    region, homes = partition_outer(region, wanted)
    check_options(region, options)
    region = rewrite(region, options.patterns)
    stages = [
        *homes.values(),
        *(n.stage for n in walk(region.ops) if isinstance(n, Op) and n.stage),
    ]
    ipus = 1 + max((stage.ipu for stage in stages), default=0)
    check_ipus(ipus, options)
    builder = _Builder(options, homes, step.constants, ipus, vjp or Differentiator(), scheduler)
    labels = _labels(replace(step, region=region), options)
    plan = builder.plan(replace(region, inputs=step.arguments), labels)
    return offload(plan) if options.offload_optimizer_state else plan


def _labels(step: Step, options: Options) -> dict[Var, Label]:
    """A label for each argument, and the same for the result that is its next value."""
    roles, successors = argument_roles(step)
    labels = {}
    for var, name in zip(step.arguments, step.names, strict=True):
        axes = (axis for axis, size in enumerate(var.aval.shape) if size % options.replicas == 0)
        splits = options.shard_optimizer_state and options.replicas > 1 and roles[var] == "state"
        labels[var] = Label(roles[var], name, next(axes, None) if splits else None)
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
        constants: Mapping[Var, Any],
        ipus: int,
        vjp: Differentiator,
        scheduler: Scheduler,
    ) -> None:
        self._options = options
        self._homes = homes
        self._constants = dict(constants)
        self._ipus = ipus
        self._programs = Programs(share=options.outlining, in_place="in_place" in options.patterns)
        self._vjp = vjp
        self._scheduler = scheduler

    def plan(self, region: Region, labels: Mapping[Var, Label]) -> Plan:
        nodes: list[Op | Pipeline | Scan] = []
        for node in region.ops:
            if isinstance(node, Loop):
                passes = differentiate(node, self._options, self._vjp)
                pipeline = plan_loop(
                    node, passes, self._homes, self._options, self._constants, self._scheduler
                )
                nodes += [*pipeline.before, pipeline, *pipeline.after]
            else:
                nodes.append(node)
        last_read = {var: i for i, node in enumerate(nodes) for var in variables(node.inputs)}
        last_read |= dict.fromkeys(variables(region.outputs), len(nodes))

        writer = Writer(self._programs, self._options.replicas, self._constants, labels)
        writer.declare(region.inputs, (self._homes[var].ipu for var in region.inputs))
        ops: list[Op] = []
        done = 0
        for kind, group in itertools.groupby(nodes, type):
            run: list[Any] = list(group)
            done += len(run)
            if kind is Op:
                keep = {var for op in run for var in op.outputs if last_read.get(var, 0) >= done}
                self._write_outer(writer, run, keep)
                ops += run
            elif kind is Pipeline:
                for pipeline in run:
                    writer.run_pipeline(pipeline)
                    ops += pipeline.planned.ops
            else:
                ops += [op for scan in run for op in self._write_scan(writer, scan, labels).ops]
        results = tuple(writer.locate(atom) for atom in region.outputs)
        return Plan(
            ipus=self._ipus,
            replicas=self._options.replicas,
            buffers=tuple(writer.buffers),
            argument_count=len(region.inputs),
            constants=writer.constants,
            instructions=tuple(writer.instructions),
            results=results,
            loops=tuple(node.planned for node in nodes if isinstance(node, Pipeline)),
            ops=tuple(ops),
        )

    def _write_outer(self, writer: Writer, ops: list[Op], keep: set[Var]) -> None:
        drafts = outer_drafts(ops, self._options.outlining)
        if self._options.outlining:
            drafts = outline(drafts, self._constants)
        writer.run_once(pack(drafts, keep), keep)

    def _write_scan(self, writer: Writer, scan: Scan, labels: Mapping[Var, Label]) -> Plan:
        body = scan.body
        inner = {
            binder: labels[atom]
            for binder, atom in zip(body.inputs, scan.inputs, strict=True)
            if isinstance(atom, Var) and atom in labels
        }
        carried = body.inputs[len(body.inputs) - len(body.outputs) :]
        for binder, atom in zip(carried, body.outputs, strict=True):
            if isinstance(atom, Var) and binder in inner:
                inner.setdefault(atom, inner[binder])
        plan = self.plan(body, inner)
        inputs = [writer.locate(x, b.ipu) for x, b in zip(scan.inputs, plan.arguments, strict=True)]
        outputs = writer.declare(scan.outputs, (self._homes[var].ipu for var in carried))
        writer.instructions.append(Iterate(plan, scan.length, tuple(inputs), outputs))
        return plan
