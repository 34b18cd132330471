"""Traces and plans the function of a `jipu.jit`, once for each kind of call.

A trace depends on the types of the arguments. A plan also depends on where they are.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from jipu import compat
from jipu.api import meshes
from jipu.api.executable import Executable
from jipu.api.explore import Subject
from jipu.api.planned import Planned
from jipu.api.selection import Selection, split_static
from jipu.api.signature import LeafType, Signature, leaf_types
from jipu.api.staged import (
    checked_compiler_options,
)
from jipu.cost.notes import division_notes, missing_marks
from jipu.cost.placement import op_records
from jipu.errors import Error, encodable, refusal
from jipu.frontend.arguments import (
    argument_names,
    leaf_names,
    merge_static,
)
from jipu.frontend.attention import attention_for
from jipu.frontend.step import Step, trace
from jipu.ir.ops import is_pipeline, pipelines, walk
from jipu.mesh.grid import Spec, tracing_on
from jipu.options import REPLICA_AXIS, Options
from jipu.passes.partition.idle import idle_arguments
from jipu.passes.partition.unmarked import following_arguments, is_unmarked
from jipu.planner.planner import decide
from jipu.run.compile import CompilerOptions

_logger = logging.getLogger("jipu")
# The options of the `jipu.jit` whose function is being traced, if there is one.
being_traced: contextvars.ContextVar[Options | None] = contextvars.ContextVar("jipu", default=None)


@dataclass(frozen=True, eq=False)
class _Traced:
    """Holds a step that is traced for one set of argument types."""

    step: Step
    options: Options  # with the mesh that was set
    signature: Signature
    donated: frozenset[int]
    out_shardings: Sequence[Any] | None
    idle: dict[int, int]  # see `idle_arguments`
    followed: Sequence[int]  # in a step with no marks, the arguments whose IPUs place the ops
    plans: dict[Any, Planned]  # keyed by those arguments' IPUs, the specs and the memory kinds


class StepCache:
    """Holds the arguments of one `jipu.jit`, and what has been traced and planned for them."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        donated: Selection,
        static: Selection,
        out_shardings: Any,
        in_shardings: Any = None,
        compiler_options: CompilerOptions | None = None,
    ) -> None:
        self.options = options
        self.function = function
        self._donated = donated
        self.static = static
        self._out_shardings = out_shardings
        self._in_shardings = in_shardings
        self.compiler_options = checked_compiler_options(compiler_options)
        # JAX's own cache tells its settings apart, so a step is traced again when `jax.jit`'s is.
        self._traces: Callable[[], dict[Any, _Traced]] = compat.per_context(dict)
        self._lock = threading.RLock()

    def __reduce__(self) -> Any:
        settings = self.function, self.options, self._donated, self.static
        return StepCache, (
            *settings,
            self._out_shardings,
            self._in_shardings,
            self.compiler_options,
        )

    def clear(self) -> None:
        """Forgets every trace and plan."""
        self._traces = compat.per_context(dict)

    def subject(self, mesh: Any, /, *args: Any, **kwargs: Any) -> Subject:
        """Traces the step for `explore`, as it would be if `mesh` were that of the options."""
        traced, leaves, shardings = self.traced(args, kwargs, mesh)
        specs = meshes.inner_specs(shardings, mesh) if mesh else ()
        step = _with_specs(traced, meshes.with_state_like_weights(traced.step, specs))
        step = replace(step, hosted=meshes.in_host_memory(leaves))
        staying = dict.fromkeys(traced.idle, (0,))
        return Subject(_name_of(self.function), step, traced.donated, staying)

    def compiled(self, planned: Planned) -> Executable:
        """Returns the executable of `planned`, which only one thread compiles."""
        with self._lock:
            return planned.executable

    def look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Planned, list[Any]]:
        """Returns the plan for a call, and the leaves of its arguments."""
        traced, leaves, shardings = self.traced(args, kwargs)
        options, step = traced.options, traced.step
        homes = tuple(
            _home_of(leaves[i], options) for i in (*traced.idle.values(), *traced.followed)
        )
        if not any(map(any, homes)):  # uncommitted arrays also go to the first IPU
            homes = ((),) * len(homes)
        specs = meshes.inner_specs(shardings, options.mesh) if options.mesh else ()
        hosted = meshes.in_host_memory(leaves)
        with self._lock:
            if (planned := traced.plans.get((homes, specs, hosted))) is None:
                _check_specs(step.names, traced.signature.types, shardings, options)
                # On the first call the optimizer state may lack the specs that it is returned with.
                settled = meshes.with_state_like_weights(step, specs)
                # Likewise, what the step offloads may be in host memory only from the second call.
                alike = (p for key, p in traced.plans.items() if key[:2] == (homes, settled))
                planned = next((p for p in alike if p.takes(hosted)), None)
                planned = planned or self._plan(traced, homes, settled, hosted)
                traced.plans[homes, specs, hosted] = traced.plans[homes, settled, hosted] = planned
        return planned, leaves

    def traced(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], mesh: Any = None
    ) -> tuple[_Traced, list[Any], list[Any]]:
        """Returns the trace for these arguments, their leaves and, with a mesh, their shardings."""
        moving, keywords, static = split_static(self.static, args, kwargs)
        leaves, tree = jax.tree.flatten((moving, keywords))

        def names() -> list[str]:
            labels = split_static(self.static, (*argument_names(self.function, len(args)),), {})
            positional = dict(zip(labels[0], moving, strict=True))
            return leaf_names(positional | dict(sorted(keywords.items())))

        types, options = leaf_types(leaves, names), meshes.with_current_mesh(self.options)
        options = options if mesh is None else replace(options, mesh=mesh)
        shardings = meshes.argument_shardings(self._in_shardings, moving, leaves, options.mesh)
        explicit = meshes.explicit_specs(shardings, options.mesh)
        key = tree, types, static, options.mesh, explicit
        with self._lock:
            traces = self._traces()
            if (traced := traces.get(key)) is None:
                _check_specs(labels := names(), types, shardings, options)
                values = {position: value for position, _, value in static}
                with tracing_on(options.mesh):
                    traced = traces[key] = self._trace(
                        tree, types, explicit, values, labels, options
                    )
        return traced, leaves, shardings

    def _trace(
        self,
        tree: Any,
        leaves: tuple[LeafType, ...],
        explicit: Sequence[Spec],
        static: dict[Any, Any],
        names: list[str],
        options: Options,
    ) -> _Traced:
        donated = self._donated_leaves(tree, static)
        structs = meshes.traced_types(leaves, explicit, options.mesh)
        token = being_traced.set(self.options)
        try:
            with attention_for(options.target):
                step = trace(self.function, tree, structs, names, static, options)
        finally:
            being_traced.reset(token)
        signature = Signature(tree, step.out_tree, step.names, leaves)
        with step.settings.applied():
            idle = idle_arguments(step)
        shardings = meshes.result_shardings(self._out_shardings, step, options)
        is_free = options.auto_partition is None and is_unmarked(step.region)
        followed = [i for i, var in enumerate(step.arguments) if is_free and var.aval.size > 1]
        options = _with_replicas_of(shardings or (), step, options)
        return _Traced(step, options, signature, donated, shardings, idle, followed, {})

    def _plan(
        self,
        traced: _Traced,
        homes: Sequence[tuple[int, ...]],
        specs: Sequence[Spec],
        hosted: frozenset[int],
    ) -> Planned:
        options, donated, shardings = traced.options, traced.donated, traced.out_shardings
        step = replace(_with_specs(traced, specs), hosted=hosted)
        result_ipus = _ipus_of(shardings or (), step, options)
        staying = {at: ipus or (0,) for at, ipus in zip(traced.idle, homes, strict=False)}
        pairs = zip(traced.followed, homes[len(staying) :], strict=True)
        spread = {step.arguments[i]: ipus for i, ipus in pairs if ipus}
        with step.settings.applied(), tracing_on(options.mesh):
            try:
                region = following_arguments(step.region, spread)
                decision = decide(
                    replace(step, region=region), options, donated, staying | result_ipus
                )
            except Error:
                if not any(map(any, homes)):
                    raise
                # The target or the options may not allow the IPUs that the arguments are on.
                decision = decide(step, options, donated, result_ipus)
        if _logger.isEnabledFor(logging.DEBUG):
            for op in op_records(decision.plan.ops):
                _logger.debug(
                    "IPU %d, stage %d: %s %s (%s)",
                    op.ipu,
                    op.stage,
                    op.phase,
                    op.primitive,
                    op.source,
                )
        name = _name_of(self.function)
        shardings = shardings and [x if isinstance(x, Sharding) else None for x in shardings]
        shardings = meshes.with_small_results_everywhere(shardings, step, decision.plan, options)
        notes = [*division_notes(step.local_divisions)]
        notes += missing_marks(decision.plan) if traced.followed else ()
        settings = step.settings, hosted, self.compiler_options, notes
        return Planned(name, decision, traced.signature, donated, shardings, *settings)

    def _donated_leaves(self, tree: Any, static: dict[Any, Any]) -> frozenset[int]:
        moving, keywords = tree.unflatten(range(tree.num_leaves))
        args = merge_static(moving, {i: None for i in static if isinstance(i, int)})
        self._donated.check(len(args))
        self.static.check(len(args))
        donated = [*sorted(self._donated.within(len(args))), *self._donated.names]
        for key in (key for key in donated if key in static):
            raise refusal(f"Argument {key} is both static and donated.", "Choose one.")
        numbered = dict(enumerate(args)) | keywords
        return frozenset(jax.tree.leaves([numbered.get(key) for key in donated]))


def _with_specs(traced: _Traced, specs: Sequence[Spec]) -> Step:
    out_specs = meshes.result_specs(traced.out_shardings or (), traced.options)
    return replace(traced.step, in_specs=dict(enumerate(specs)), out_specs=out_specs)


def _check_specs(
    names: Sequence[str], types: Sequence[LeafType], shardings: Sequence[Any], options: Options
) -> None:
    if options.mesh is not None:
        for name, (shape, *_), sharding in zip(names, types, shardings, strict=True):
            meshes.check_divides(name, shape, sharding, options.mesh)


def _name_of(function: Any) -> str:
    if isinstance(inner := getattr(function, "__wrapped__", None), functools.partial):
        function = inner  # which had no name to give its wrapper
    while isinstance(function, functools.partial):
        function = function.func
    return encodable(str(getattr(function, "__name__", type(function).__name__)))


def _with_replicas_of(shardings: Sequence[Any], step: Step, options: Options) -> Options:
    """Gives an initialiser as many replicas as its results go to, so each computes its own copy."""
    shapes = (each.mesh.shape for each in shardings if isinstance(each, NamedSharding))
    widths = {shape[REPLICA_AXIS] for shape in shapes if REPLICA_AXIS in shape}
    is_plain = not any(is_pipeline(node) or node.effects for node in walk(step.region.ops))
    is_open = options.replicas == 1 and options.mesh is None and is_plain
    return replace(options, replicas=widths.pop()) if is_open and len(widths) == 1 else options


def _ipus_of(shardings: Sequence[Any], step: Step, options: Options) -> dict[int, tuple[int, ...]]:
    """Returns the IPUs of each result's sharding, so that an initialiser computes it there.

    A step with a micro-batch loop has the IPUs of its stages, and its results are moved afterwards.
    """
    if not shardings or pipelines(step.region.ops):
        return {}
    held = (meshes.ipus_holding(sharding, options) for sharding in shardings)
    return {position: ipus for position, ipus in enumerate(held) if ipus}


def _home_of(leaf: Any, options: Options) -> tuple[int, ...]:
    """Returns the IPUs whose devices `leaf` is committed to, if any."""
    sharding = getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None
    return meshes.ipus_holding(sharding, options)
