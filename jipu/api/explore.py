"""Implements `jit(...).explore`, which lists the layouts of some devices and reports the best."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh

from jipu import targets
from jipu.cost.describe import describe
from jipu.errors import Error, check_count, refusal
from jipu.frontend.step import Step
from jipu.ir.ops import holds
from jipu.mesh.grid import parts_in, tracing_on
from jipu.options import MOST_IPUS, MOST_REPLICAS, REPLICA_AXIS, STAGE_AXIS, Options, is_given
from jipu.planner.cuts import Partitioner
from jipu.planner.layouts import Guess, Search, Shape
from jipu.planner.meshes import Axes, checked_axes, mesh_of, mesh_shapes
from jipu.planner.planner import Decision, decide_cuts
from jipu.planner.trials import Bench
from jipu.report.exploration import Exploration
from jipu.report.layouts import Unranked, share_of
from jipu.report.report import Report
from jipu.report.text import fullest

_MOST_VARIANTS = 64  # each is traced


class Subject(NamedTuple):
    """Holds a step that is traced for one mesh and one set of static arguments."""

    name: str
    step: Step
    donated: Collection[int]
    result_ipus: Mapping[int, tuple[int, ...]]


Tracer = Callable[[Mesh | AbstractMesh | None, Mapping[str, Any]], Subject]


def explore(trace: Tracer, options: Options, ipus: Any, mesh_axes: Any, vary: Any) -> Exploration:
    """Searches the layouts of `ipus` devices. `trace` takes a mesh and the varied keywords."""
    if ipus is None:
        ipus = options.mesh.size if options.mesh else jax.device_count()
    check_count("ipus", ipus, minimum=1, maximum=MOST_IPUS * MOST_REPLICAS)
    axes, variants = checked_axes(mesh_axes, options), _variants(vary)
    options = replace(options, target=options.target or targets.local())
    steps, shapes, refusals = _Steps(trace, options), list[Shape](), []
    for arguments in variants:
        try:
            shapes += steps.on_meshes(axes, int(ipus), arguments) if axes else ()
            shapes += () if axes else steps.in_replicas(int(ipus), arguments)
        except Error as error:  # as when a number of micro-batches does not divide the batch
            refusals.append(error)
    if not shapes:
        raise refusals[0]
    return _exploration(Search(shapes, steps.plan), steps)


def _variants(vary: Any) -> list[dict[str, Any]]:
    """Returns each combination of the values in `vary`."""
    is_valid = isinstance(vary, Mapping) and all(
        isinstance(name, str) and isinstance(values, list | tuple | range) and values
        for name, values in vary.items()
    )
    if not is_valid or math.prod(map(len, vary.values())) > _MOST_VARIANTS:
        raise refusal(
            f"vary is {vary!r:.80}.",
            'Give a list of values for each keyword, as in {"micro_batches": [16, 32]}, with at '
            f"most {_MOST_VARIANTS} combinations.",
        )
    for name, value in ((key, each) for key in vary for each in vary[key]):
        if not isinstance(value, Hashable):
            raise refusal(f"vary gives {name} {value!r:.80}.", "Give values that can be hashed.")
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


class _Steps:
    """Traces the step for each mesh and set of keywords that the search asks about."""

    def __init__(self, trace: Tracer, options: Options) -> None:
        self._trace, self._options = trace, options
        self._prepared = functools.cache(self._prepare)

    def get(self, mesh: Any, arguments: Mapping[str, Any]) -> tuple[Subject, Bench, Partitioner]:
        return self._prepared(mesh, tuple(arguments.items()))

    def plan(self, guess: Guess) -> tuple[Decision, list[int]]:
        subject, bench, partitioner = self.get(guess.options.mesh, guess.arguments)
        step, options, before = subject.step, guess.options, len(bench.sizes)
        with step.settings.applied(), tracing_on(options.mesh):
            decision = decide_cuts(partitioner.under(options), step, options, bench)
        return decision, bench.sizes[before:]

    def in_replicas(self, devices: int, arguments: Mapping[str, Any]) -> list[Shape]:
        """Lists the ways to make replicas of a pipeline, or takes the mesh that is given."""
        options = self._options
        if (mesh := options.mesh) is not None and devices != mesh.size:
            raise refusal(
                f"ipus is {devices}, but the mesh {dict(mesh.shape)} has {mesh.size} devices.",
                "Leave ipus out, or name the axes whose sizes may change in mesh_axes.",
            )
        partitioner = self.get(mesh, arguments)[2]
        if mesh is not None:
            depth = options.auto_partition or mesh.shape[STAGE_AXIS]
            return [Shape(replace(options, auto_partition=depth), arguments, partitioner)]
        count = partitioner.main.loop.length
        shapes = [
            Shape(replace(options, auto_partition=n, replicas=devices // n), arguments, partitioner)
            for n in range(1, min(devices, MOST_IPUS) + 1)
            if devices % n == 0 and count % (devices // n) == 0
            if options.auto_partition in (None, n)
            if options.replicas == devices // n or not is_given(options.replicas)
        ]
        if not shapes:
            raise refusal(
                f"No layout of {devices} devices suits {options} and {count} micro-batches.",
                "The IPUs of a pipeline times its replicas must make that many, and the replicas "
                "must share the micro-batches equally. Leave auto_partition and replicas unset.",
            )
        return shapes

    def on_meshes(self, axes: Axes, devices: int, arguments: Mapping[str, Any]) -> list[Shape]:
        """Lists the meshes that the step's arrays can be split over."""
        if shapes := list(self._on_meshes(axes, devices, arguments)):
            return shapes
        raise refusal(
            f"No mesh of {devices} devices with the axes {', '.join(axes)} suits the step.",
            "Each axis must divide the arrays that it splits, and tensor axes stay within a host. "
            'Add "replica" to mesh_axes, or give sizes to try, as in {"model": (8, 16)}.',
        )

    def _on_meshes(self, axes: Axes, devices: int, arguments: Mapping[str, Any]) -> Iterator[Shape]:
        like = self._options.mesh
        # A trace on the smallest mesh that splits anything gives estimates for all the others,
        # unless the step's shapes depend on the mesh.
        own = STAGE_AXIS, REPLICA_AXIS
        least = {name: 1 if name in own else 2 for name in axes}
        try:
            subject, _, common = self.get(mesh_of(least, like), arguments)
            ops = common.main.loop.ops
            is_shared = not (like and like.explicit_axes) and not any(
                holds(x, "shard_map") for x in ops
            )
        except (Error, ValueError):  # an array is of an odd size
            subject, _, common = self.get(mesh_of(dict.fromkeys(axes, 1), like), arguments)
            is_shared = False
        for sizes in mesh_shapes(axes, devices, common.sharding.data_axes, self._options):
            count, depth = common.main.loop.length, sizes[STAGE_AXIS]
            if count % sizes.get(REPLICA_AXIS, 1) or depth > common.main.count:
                continue
            if not _divides(subject.step, common, sizes):
                continue
            options = replace(self._options, mesh=mesh_of(sizes, like), auto_partition=depth)
            try:
                partitioner = common if is_shared else self.get(options.mesh, arguments)[2]
            except (Error, ValueError):  # JAX refuses to split one of its values so
                continue
            yield Shape(options, arguments, partitioner)

    def _prepare(self, mesh: Any, items: Any) -> tuple[Subject, Bench, Partitioner]:
        subject = self._trace(mesh, dict(items))
        options = replace(self._options, mesh=mesh, replicas=Options().replicas)
        bench = Bench(subject.donated, subject.result_ipus)
        with subject.step.settings.applied(), tracing_on(mesh):
            return subject, bench, Partitioner(subject.step, options, bench)


def _divides(step: Step, partitioner: Partitioner, sizes: Mapping[str, int]) -> bool:
    """Returns whether a mesh divides the arguments, and the rows of each micro-batch."""
    given = ((step.arguments[i], spec) for i, spec in step.in_specs.items())
    return all(
        size % parts_in(names, sizes) == 0
        for var, spec in (*given, *partitioner.sharding.specs.items())
        for size, names in zip(var.aval.shape, spec, strict=False)
    )


def _exploration(search: Search, steps: _Steps) -> Exploration:
    reports: list[Report] = []
    for guess, decision, *_ in search.planned:
        name, step, donated, _ = steps.get(guess.options.mesh, guess.arguments)[0]
        timed = decision.trial.timed if decision.trial else None
        with step.settings.applied(), tracing_on(None):
            report = describe(
                decision.plan, decision.options, donated, name, jax.device_count(), timed
            )
        layout: dict[str, Any] = {"options": guess.options, "arguments": dict(guess.arguments)}
        reports.append(replace(report, chosen=decision.chosen, **layout))
    # Options that make no difference to this model give the same layout again.
    distinct: dict[Hashable, Report] = {}
    for report in sorted((report for report in reports if report.fits), key=_rank):
        key = report.replicas, report.schedule.name, report.seconds, fullest(report).total
        distinct.setdefault(key, report)
    fitting = list(distinct.values())
    closest = fitting[0] if fitting else min(reports, key=share_of)
    # Scale the estimates by the ratio of the best layout's modelled time to its own estimate.
    guessed = next(each.guess for each in search.planned if each.guess.options is closest.options)
    scale = closest.seconds / guessed.seconds if guessed.seconds else 1.0
    others = [
        *(Unranked.of(report) for report in reports if not report.fits),
        *(Unranked(g.options, scale * g.seconds, g.share, False, g.arguments) for g in search.left),
    ]
    return Exploration(tuple(fitting), tuple(others), closest)


def _rank(report: Report) -> tuple[Any, ...]:
    """Sorts by time. Ties go to the shorter loop, then less memory, then plainer options."""
    options = report.options or Options()
    costs = report.seconds, report.schedule.modelled_seconds, fullest(report).total
    given = is_given(options.recompute), bool(options.working_copies)
    return *costs, options.shard_optimizer_state, *given
