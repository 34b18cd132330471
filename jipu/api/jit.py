"""Implements `jipu.jit`, which traces, plans and compiles a step, and caches each result."""

from __future__ import annotations

import contextvars
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import jax
from jax.sharding import NamedSharding, Sharding

from jipu import compat
from jipu.api import meshes
from jipu.api.cross import cross_compile
from jipu.api.executable import Executable
from jipu.api.explore import Subject, explore
from jipu.api.planned import Planned
from jipu.api.selection import Selection, select, split_static
from jipu.api.signature import LeafType, Signature, leaf_types
from jipu.api.staged import (
    LEFT_OUT_OF_JIT,
    Lowered,
    Staged,
    checked_compiler_options,
    decorator_or_call,
)
from jipu.cost.notes import division_notes, missing_marks
from jipu.cost.placement import op_records
from jipu.errors import Error, encodable, refusal
from jipu.frontend.arguments import (
    argument_names,
    leaf_names,
    merge_static,
    refuse_keywords,
)
from jipu.frontend.attention import attention_for
from jipu.frontend.naming import reduce_by_name
from jipu.frontend.step import Step, trace
from jipu.ir.convert import struct
from jipu.ir.ops import Loop, walk
from jipu.mesh.grid import Spec, tracing_on
from jipu.options import REPLICA_AXIS, Options
from jipu.passes.partition.idle import idle_arguments
from jipu.passes.partition.unmarked import following_arguments, is_unmarked
from jipu.planner.planner import decide
from jipu.report.exploration import Exploration
from jipu.report.report import Report
from jipu.run.compile import CompilerOptions
from jipu.run.gpus import check_compilable

_logger = logging.getLogger("jipu")
_being_traced: contextvars.ContextVar[Options | None] = contextvars.ContextVar("jipu", default=None)

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Keywords(TypedDict, total=False):
    """Lists the keywords of `jit`, for type checkers."""

    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Iterable[str] | None
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    in_shardings: Any
    out_shardings: Any
    compiler_options: CompilerOptions | None


@overload
def jit(
    f: Callable[_P, _R], options: Options | None = None, **keywords: Unpack[_Keywords]
) -> Jitted[_P, _R]: ...
@overload
def jit(
    f: Options | None = None, options: Options | None = None, **keywords: Unpack[_Keywords]
) -> Callable[[Callable[_P, _R]], Jitted[_P, _R]]: ...
def jit(  # type: ignore[misc]
    f: Any = None,
    options: Options | None = None,
    *,
    donate_argnums: int | Sequence[int] | None = (),
    donate_argnames: str | Iterable[str] | None = (),
    static_argnums: int | Sequence[int] | None = (),
    static_argnames: str | Iterable[str] | None = (),
    in_shardings: Any = None,
    out_shardings: Any = None,
    compiler_options: CompilerOptions | None = None,
    **left_out: Any,
) -> Any:
    """Compiles `f` as `jax.jit` does, but each stage has its own device and micro-batches overlap.

    It is also a decorator, with or without arguments. The result compiles once for each set of
    argument types, and accepts arguments from any device.

    Args:
        f: A pure function of pytrees.
        options: How to lay it out; see `Options`.
        donate_argnums: Positional arguments whose memory the results may take over.
        donate_argnames: The same by name. As in `jax.jit`, either alone implies the other.
        static_argnums: Positional arguments that are hashable Python values, fixed at compile time.
        static_argnames: The same by name.
        in_shardings: With a mesh, a pytree prefix of specs or shardings, which say how arguments
            are split within their stages. By default each keeps its own `NamedSharding`.
        out_shardings: A pytree prefix of shardings for the results. By default each stays on the
            devices of the stage that made it, and so does one that is given a bare spec. With a
            mesh, small results such as a loss come back on all of it.
        compiler_options: XLA's options for every program of the step, as in `jax.jit`.

    Returns:
        A function that is called as `f` is. It also has methods such as `report` and `compile`.

    Examples:
        >>> def f(x):
        ...     with jipu.stage(1):
        ...         return x + 1
        >>> jipu.jit(f)(jnp.ones(2)).device.id
        1
    """
    refuse_keywords("jipu.jit", left_out, LEFT_OUT_OF_JIT)

    def make(function: Callable[..., Any], options: Options) -> Jitted:
        donated = select("donate", function, donate_argnums, donate_argnames)
        static = select("static", function, static_argnums, static_argnames)
        return Jitted(
            function, options, donated, static, out_shardings, in_shardings, compiler_options
        )

    return decorator_or_call(f, options, make)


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


class Jitted(Staged, Generic[_P, _R]):
    """Wraps a function for `jipu.jit`. Calling it compiles the function if need be, and runs it."""

    def __init__(
        self,
        function: Callable[_P, _R],
        options: Options,
        donated: Selection,
        static: Selection,
        out_shardings: Any,
        in_shardings: Any = None,
        compiler_options: CompilerOptions | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options
        self._function = function
        self._donated = donated
        self._static = static
        self._out_shardings = out_shardings
        self._in_shardings = in_shardings
        self._compiler_options = checked_compiler_options(compiler_options)
        # JAX's own cache tells its settings apart, so a step is traced again when `jax.jit`'s is.
        self._traces: Callable[[], dict[Any, _Traced]] = compat.per_context(dict)
        self._lock = threading.RLock()

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (outer := _being_traced.get()) is not None:
            if self.options not in (outer, Options()) or self._compiler_options:
                raise refusal(
                    f"{self!r} is called inside another jipu.jit, whose options differ.",
                    "Give the options and compiler_options to the outer one alone.",
                )
            return self._function(*args, **kwargs)
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            args, kwargs = jax.tree.map(_to_default_device, (args, kwargs))
            return self._function(*args, **kwargs)
        planned, leaves = self._look_up(args, kwargs)
        return self._compiled(planned)._run(leaves)

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """Describes what a call would do, and compiles nothing.

        Args:
            *args: The step's arguments, as arrays or `jax.ShapeDtypeStruct`s.
            **kwargs: Its keyword arguments.

        Returns:
            The step's stages, schedule, memory and time, even if it does not fit.

        Examples:
            >>> jipu.jit(jnp.sin).report(jax.ShapeDtypeStruct((4,), "float32")).fits
            True
        """
        return self._look_up(args, kwargs)[0].report

    def explore(
        self,
        *args: Any,
        ipus: int | None = None,
        mesh_axes: Sequence[str] | Mapping[str, Sequence[int] | None] = (),
        vary: Mapping[str, Sequence[Any]] = {},
        **kwargs: Any,
    ) -> Exploration:
        """Ranks the ways to run the step on `ipus` devices.

        It varies the stages, replicas, cuts, schedule, recomputation, working copies and sharding
        of the state, except where the options or marks set them. Nothing compiles. Each report's
        `.options` and `.arguments` reproduce it. The default target is `targets.local()`.

        Args:
            ipus: The number of devices. The default is all those of the mesh, or of JAX.
            mesh_axes: The mesh axes that the model names, whose sizes are searched in place of the
                replicas. Tensor axes stay within a host, unless a mapping gives sizes to try.
            vary: Values to try for static keyword arguments of the step.
            *args: The step's arguments, as arrays or `jax.ShapeDtypeStruct`s.
            **kwargs: Its keyword arguments.

        Returns:
            A sequence of the reports of the layouts that fit, fastest first. Print it for a table.
            Its `others` are the remaining layouts, and `closest` is the best report even if nothing
            fits.

        Examples:
            >>> def loss(weights, x):
            ...     return jnp.sum(x @ weights[0] @ weights[1])
            >>> gradients = jipu.value_and_grad(loss, micro_batches=4)
            >>> step = jipu.jit(gradients, jipu.Options(target=jipu.targets.H100))
            >>> best = step.explore([jnp.eye(8)] * 2, jnp.ones((4, 8)), ipus=2)[0].options
            >>> best.auto_partition * best.replicas
            2
        """
        for name in vary if isinstance(vary, Mapping) else ():
            if name not in self._static.names:
                raise refusal(
                    f"vary names {name!r}, which is no static keyword of the step.",
                    f"Give jipu.jit static_argnames=({name!r},).",
                )

        def trace(mesh: Any, varied: Mapping[str, Any]) -> Subject:
            return self._subject(mesh, *args, **{**kwargs, **varied})

        return explore(trace, meshes.with_current_mesh(self.options), ipus, mesh_axes, vary)

    def _subject(self, mesh: Any, /, *args: Any, **kwargs: Any) -> Subject:
        """Traces the step for `explore`, as it would be if `mesh` were that of the options."""
        traced, leaves, shardings = self._traced(args, kwargs, mesh)
        specs = meshes.inner_specs(shardings, mesh) if mesh else ()
        step = _with_specs(traced, meshes.with_state_like_weights(traced.step, specs))
        step = replace(step, hosted=meshes.in_host_memory(leaves))
        staying = dict.fromkeys(traced.idle, (0,))
        return Subject(_name_of(self._function), step, traced.donated, staying)

    def measure(self, *args: Any, **kwargs: Any) -> Report:
        """Times a real call.

        The step runs twice, first to warm up. Its results are dropped, and nothing is donated.

        Args:
            *args: The step's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The report, with the timeline in `measured`.

        Examples:
            >>> jipu.jit(jnp.sin).measure(jnp.ones(4)).measured.seconds > 0
            True
        """
        planned, leaves = self._look_up(args, kwargs)
        return self._compiled(planned)._measure(leaves)

    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        """Compiles the step for these arguments' shapes and dtypes.

        Args:
            *args: The step's arguments, as arrays or `jax.ShapeDtypeStruct`s.
            **kwargs: Its keyword arguments.

        Returns:
            The compiled step.

        Examples:
            >>> print(jipu.jit(jnp.negative).compile(jnp.zeros(2))(jnp.ones(2)))
            [-1. -1.]
        """
        return self._compiled(self._look_up(args, kwargs)[0])

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """Plans the step for these arguments' shapes and dtypes, as `jax.jit`'s `lower` does.

        Args:
            *args: The step's arguments, as arrays or `jax.ShapeDtypeStruct`s.
            **kwargs: Its keyword arguments.

        Returns:
            An object with `.report` and `.compile(compiler_options=None)`.

        Examples:
            >>> jipu.jit(jnp.sin).lower(jnp.ones(4)).report.ipus
            1
        """
        planned, _ = self._look_up(args, kwargs)

        def compile(more: CompilerOptions) -> Executable:
            options = {**self._compiler_options, **more}
            return self._compiled(replace(planned, compiler_options=options) if more else planned)

        return Lowered(compile, lambda: planned.report)

    def cross_compile(self, *args: Any, **kwargs: Any) -> Report:
        """Compiles the step for the GPUs of `Options.target`, on a machine that needs none.

        It needs the extra `jipu[cuda]`. A mesh may be an `AbstractMesh`.

        Args:
            *args: The step's arguments, as arrays or `jax.ShapeDtypeStruct`s.
            **kwargs: Its keyword arguments.

        Returns:
            The report, with XLA's `programs`. Its `memory` and `fits` count XLA's buffers, and a
            step that does not fit is no error.

        Examples:
            >>> step = jipu.jit(jnp.sin, jipu.Options(target=jipu.targets.H100))
            >>> step.cross_compile(jnp.ones(4)).fits  # doctest: +SKIP
            True
        """
        check_compilable(self.options.target)
        return cross_compile(self._look_up(args, kwargs)[0])

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Traces the step, and plans and compiles nothing.

        Args:
            *args: The step's arguments, as arrays or `jax.ShapeDtypeStruct`s.
            **kwargs: Its keyword arguments.

        Returns:
            The results as `jax.ShapeDtypeStruct`s.

        Examples:
            >>> jipu.jit(jnp.sum).eval_shape(jnp.ones(4)).shape
            ()
        """
        step = self._traced(args, kwargs)[0].step
        return step.out_tree.unflatten(struct(atom.aval) for atom in step.region.outputs)

    def clear_cache(self) -> None:
        """Forgets what has been traced and compiled."""
        self._traces = compat.per_context(dict)

    def __repr__(self) -> str:
        options = "" if self.options == Options() else f", {self.options}"
        return f"jipu.jit({self._function!r}{options})"

    def __reduce__(self) -> Any:
        settings = self._function, self.options, self._donated, self._static
        return reduce_by_name(self) or (
            Jitted,
            (*settings, self._out_shardings, self._in_shardings, self._compiler_options),
        )

    def _compiled(self, planned: Planned) -> Executable:
        with self._lock:
            return planned.executable

    def _look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Planned, list[Any]]:
        traced, leaves, shardings = self._traced(args, kwargs)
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

    def _traced(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], mesh: Any = None
    ) -> tuple[_Traced, list[Any], list[Any]]:
        """Returns the trace for these arguments, their leaves and, with a mesh, their shardings."""
        moving, keywords, static = split_static(self._static, args, kwargs)
        leaves, tree = jax.tree.flatten((moving, keywords))

        def names() -> list[str]:
            labels = split_static(self._static, (*argument_names(self._function, len(args)),), {})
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
        token = _being_traced.set(self.options)
        try:
            with attention_for(options.target):
                step = trace(self._function, tree, structs, names, static, options)
        finally:
            _being_traced.reset(token)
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
        name = _name_of(self._function)
        shardings = shardings and [x if isinstance(x, Sharding) else None for x in shardings]
        shardings = meshes.with_small_results_everywhere(shardings, step, decision.plan, options)
        notes = [*division_notes(step.local_divisions)]
        notes += missing_marks(decision.plan) if traced.followed else ()
        settings = step.settings, hosted, self._compiler_options, notes
        return Planned(name, decision, traced.signature, donated, shardings, *settings)

    def _donated_leaves(self, tree: Any, static: dict[Any, Any]) -> frozenset[int]:
        moving, keywords = tree.unflatten(range(tree.num_leaves))
        args = merge_static(moving, {i: None for i in static if isinstance(i, int)})
        self._donated.check(len(args))
        self._static.check(len(args))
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


def _to_default_device(leaf: Any) -> Any:
    return jax.device_put(leaf, jax.devices()[0]) if isinstance(leaf, jax.Array) else leaf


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
    is_plain = not any(isinstance(node, Loop) or node.effects for node in walk(step.region.ops))
    is_open = options.replicas == 1 and options.mesh is None and is_plain
    return replace(options, replicas=widths.pop()) if is_open and len(widths) == 1 else options


def _ipus_of(shardings: Sequence[Any], step: Step, options: Options) -> dict[int, tuple[int, ...]]:
    """Returns the IPUs of each result's sharding, so that an initialiser computes it there.

    A step with a micro-batch loop has the IPUs of its stages, and its results are moved afterwards.
    """
    if not shardings or any(isinstance(node, Loop) for node in walk(step.region.ops)):
        return {}
    held = (meshes.ipus_holding(sharding, options) for sharding in shardings)
    return {position: ipus for position, ipus in enumerate(held) if ipus}


def _home_of(leaf: Any, options: Options) -> tuple[int, ...]:
    """Returns the IPUs whose devices `leaf` is committed to, if any."""
    sharding = getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None
    return meshes.ipus_holding(sharding, options)
