"""`jipu.jit`."""

from __future__ import annotations

import contextvars
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import jax

from jipu import compat
from jipu.analyse.advice import out_of_memory_message
from jipu.analyse.describe import describe
from jipu.analyse.placement import op_records
from jipu.api.executable import Executable
from jipu.api.selection import Selection, select, split_static
from jipu.api.signature import LeafType, Signature, leaf_types
from jipu.api.staged import LEFT_OUT_OF_JIT, Lowered, Staged, decorator_or_call
from jipu.errors import Error, OutOfMemoryError, encodable, refusal
from jipu.ir.convert import struct
from jipu.ir.ops import Loop, walk
from jipu.options import Options
from jipu.partition.idle import idle_arguments
from jipu.planner.planner import Decision, decide
from jipu.report.report import Report
from jipu.trace.arguments import (
    argument_names,
    leaf_names,
    merge_static,
    refuse_keywords,
    spread_prefix,
)
from jipu.trace.naming import reduce_by_name
from jipu.trace.settings import Settings
from jipu.trace.step import Step, trace

_logger = logging.getLogger("jipu")
_being_traced: contextvars.ContextVar[Options | None] = contextvars.ContextVar("jipu", default=None)


@overload
def jit(f: Callable[..., Any], options: Options | None = None, **keywords: Any) -> Jitted: ...
@overload
def jit(
    f: Options | None = None, options: Options | None = None, **keywords: Any
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(  # type: ignore[misc]
    f: Any = None,
    options: Options | None = None,
    *,
    donate_argnums: int | Sequence[int] | None = (),
    donate_argnames: str | Iterable[str] | None = (),
    static_argnums: int | Sequence[int] | None = (),
    static_argnames: str | Iterable[str] | None = (),
    out_shardings: Any = None,
    **left_out: Any,
) -> Any:
    """Like `jax.jit`, but each marked stage runs on its own device and micro-batches overlap.

    It is also a decorator, with or without arguments. The result compiles once for each set of
    argument types, and accepts arguments from any device.

    >>> def f(x):
    ...     with jipu.stage(1):
    ...         return x + 1
    >>> jipu.jit(f)(jnp.ones(2)).devices() == {jax.devices()[1]}
    True

    Args:
        f: A pure function of pytrees.
        options: How to lay it out; see `Options`.
        donate_argnums: Positional arguments whose memory the results may take over.
        donate_argnames: The same by name. As in `jax.jit`, either alone implies the other.
        static_argnums: Positional arguments that are hashable Python values, fixed at compile time.
        static_argnames: The same by name.
        out_shardings: A pytree prefix of shardings for the results. By default each stays on the
            devices of the stage that made it.
    """
    refuse_keywords("jipu.jit", left_out, LEFT_OUT_OF_JIT)

    def make(function: Callable[..., Any], options: Options) -> Jitted:
        donated = select("donate", function, donate_argnums, donate_argnames)
        static = select("static", function, static_argnums, static_argnames)
        return Jitted(function, options, donated, static, out_shardings)

    return decorator_or_call(f, options, make)


@dataclass(frozen=True, eq=False)
class _Planned:
    """A step that is planned for one set of argument types, and compiled when first needed."""

    name: str
    decision: Decision
    signature: Signature
    donated: frozenset[int]
    out_shardings: Sequence[Any] | None
    settings: Settings

    @functools.cached_property
    def report(self) -> Report:
        plan, options = self.decision.plan, self.decision.options
        with self.settings.applied():
            report = describe(plan, options, self.donated, self.name, jax.device_count())
        return replace(report, chosen=self.decision.chosen)

    @functools.cached_property
    def _why_it_does_not_fit(self) -> str:
        decision = self.decision
        message = out_of_memory_message(
            self.report, decision.plan, decision.options, self.donated, decision.plan_with
        )
        return message + decision.remarks()

    @functools.cached_property
    def executable(self) -> Executable:
        with self.settings.applied():
            if self.decision.options.target is not None and not self.report.fits:
                raise OutOfMemoryError(self._why_it_does_not_fit, self.report)
            return Executable(
                self.name,
                self.decision.plan,
                self.signature,
                self.donated,
                lambda: self.report,
                self.out_shardings,
            )


@dataclass(frozen=True, eq=False)
class _Traced:
    """A step that is traced for one set of argument types."""

    step: Step
    signature: Signature
    donated: frozenset[int]
    out_shardings: Sequence[Any] | None
    idle: dict[int, int]  # see `idle_arguments`
    plans: dict[tuple[int, ...], _Planned]  # by the IPUs that those arguments are on


class Jitted(Staged):
    """What `jipu.jit` returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        donated: Selection,
        static: Selection,
        out_shardings: Any,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options
        self._function = function
        self._donated = donated
        self._static = static
        self._out_shardings = out_shardings
        # JAX's own cache tells its settings apart, so a step is traced again when `jax.jit`'s is.
        self._traces: Callable[[], dict[Any, _Traced]] = compat.per_context(dict)
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (outer := _being_traced.get()) is not None:
            if self.options not in (outer, Options()):
                raise refusal(
                    f"{self!r} is called inside another jipu.jit, whose options differ.",
                    "Give the options to the outer one alone.",
                )
            return self._function(*args, **kwargs)
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            args, kwargs = jax.tree.map(_to_default_device, (args, kwargs))
            return self._function(*args, **kwargs)
        planned, leaves = self._look_up(args, kwargs)
        return self._compiled(planned)._run(leaves)

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """What a call would do. It takes arrays or `jax.ShapeDtypeStruct`s; nothing compiles."""
        return self._look_up(args, kwargs)[0].report

    def measure(self, *args: Any, **kwargs: Any) -> Report:
        """The report, with the measured timeline of a real call; see `Executable.measure`."""
        planned, leaves = self._look_up(args, kwargs)
        return self._compiled(planned)._measure(leaves)

    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        """Compiles for these arguments' types. It takes arrays or `jax.ShapeDtypeStruct`s."""
        return self._compiled(self._look_up(args, kwargs)[0])

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """The step, planned for these arguments' types. It has `.compile()` and `.report`."""
        planned, _ = self._look_up(args, kwargs)
        return Lowered(lambda: self._compiled(planned), lambda: planned.report)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The results as `jax.ShapeDtypeStruct`s. Nothing is planned or compiled."""
        step = self._traced(args, kwargs)[0].step
        return step.out_tree.unflatten(struct(atom.aval) for atom in step.region.outputs)

    def clear_cache(self) -> None:
        """Forgets what has been traced and compiled."""
        self._traces = compat.per_context(dict)

    def __repr__(self) -> str:
        options = "" if self.options == Options() else f", {self.options}"
        return f"jipu.jit({self._function!r}{options})"

    def __reduce__(self) -> Any:
        settings = self._function, self.options, self._donated, self._static, self._out_shardings
        return reduce_by_name(self) or (Jitted, settings)

    def _compiled(self, planned: _Planned) -> Executable:
        with self._lock:
            return planned.executable

    def _look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Planned, list[Any]]:
        traced, leaves = self._traced(args, kwargs)
        with self._lock:
            homes = tuple(_ipu_of(leaves[i], self.options.replicas) for i in traced.idle.values())
            if (planned := traced.plans.get(homes)) is None:
                planned = traced.plans[homes] = self._plan(traced, homes)
        return planned, leaves

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Traced, list[Any]]:
        moving, keywords, static = split_static(self._static, args, kwargs)
        leaves, tree = jax.tree.flatten((moving, keywords))

        def names() -> list[str]:
            labels = split_static(self._static, (*argument_names(self._function, len(args)),), {})
            positional = dict(zip(labels[0], moving, strict=True))
            return leaf_names(positional | dict(sorted(keywords.items())))

        key = tree, leaf_types(leaves, names), static
        with self._lock:
            traces = self._traces()
            if (traced := traces.get(key)) is None:
                values = {position: value for position, _, value in static}
                traced = traces[key] = self._trace(tree, key[1], values, names())
        return traced, leaves

    def _trace(
        self, tree: Any, leaves: tuple[LeafType, ...], static: dict[Any, Any], names: list[str]
    ) -> _Traced:
        if not jax.sharding.get_abstract_mesh().empty:
            raise refusal(
                "A mesh is set, but under jipu.jit the stages choose the devices.",
                "Call it outside jax.set_mesh; for data parallelism, use Options(replicas=...).",
            )
        donated = self._donated_leaves(tree, static)
        structs = [jax.ShapeDtypeStruct(*leaf[:2], weak_type=leaf[2]) for leaf in leaves]
        token = _being_traced.set(self.options)
        try:
            step = trace(self._function, tree, structs, names, static, self.options)
        finally:
            _being_traced.reset(token)
        signature = Signature(tree, step.out_tree, step.names, leaves)
        with step.settings.applied():
            idle = idle_arguments(step)
        return _Traced(step, signature, donated, self._result_shardings(step), idle, {})

    def _plan(self, traced: _Traced, homes: Sequence[int]) -> _Planned:
        step, donated, shardings = traced.step, traced.donated, traced.out_shardings
        result_ipus = _ipus_of(shardings or (), step)
        staying = dict(zip(traced.idle, homes, strict=True))
        with step.settings.applied():
            try:
                decision = decide(step, self.options, donated, staying | result_ipus)
            except Error:
                if not any(homes):
                    raise
                # The target or the options may not allow the IPUs that idle arguments are on.
                decision = decide(step, self.options, donated, result_ipus)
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
        return _Planned(name, decision, traced.signature, donated, shardings, step.settings)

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

    def _result_shardings(self, step: Step) -> Sequence[Any] | None:
        if self._out_shardings is None:
            return None
        results = step.out_tree.unflatten(range(step.out_tree.num_leaves))
        shardings = spread_prefix("out_shardings", self._out_shardings, results)
        names = leaf_names({"result": results})
        for name, atom, sharding in zip(names, step.region.outputs, shardings, strict=True):
            if sharding is not None:
                _check_sharding(name, atom.aval.shape, sharding)
        return shardings


def _check_sharding(name: str, shape: tuple[int, ...], sharding: Any) -> None:
    if not isinstance(sharding, jax.sharding.Sharding):
        raise refusal(
            f"out_shardings holds {sharding!r}.",
            "Give shardings, such as those in an Executable's input_shardings.",
        )
    try:
        sharding.shard_shape(shape)
        fits = len(getattr(sharding, "spec", ())) <= len(shape)
    except (ValueError, IndexError, AssertionError):
        fits = False
    if not fits:
        raise refusal(
            f"out_shardings cannot split {name}, of shape {shape}, as {sharding}.",
            "Give that result a sharding that divides its axes, or None.",
        )


def _to_default_device(leaf: Any) -> Any:
    return jax.device_put(leaf, jax.devices()[0]) if isinstance(leaf, jax.Array) else leaf


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return encodable(str(getattr(function, "__name__", type(function).__name__)))


def _ipus_of(shardings: Sequence[Any], step: Step) -> dict[int, int]:
    """The IPU on each sharding's first device, so that an initialiser works where it should.

    A step with a micro-batch loop has the IPUs of its stages, and its results are moved afterwards.
    """
    if not shardings or any(isinstance(node, Loop) for node in walk(step.region.ops)):
        return {}
    numbers = {device: number for number, device in enumerate(jax.devices())}
    return {
        position: min(numbers.get(device, 0) for device in sharding.device_set)
        for position, sharding in enumerate(shardings)
        if sharding is not None
    }


def _ipu_of(leaf: Any, replicas: int) -> int:
    """The IPU whose devices `leaf` has been put on; 0 if there is none."""
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or not getattr(leaf, "committed", True):
        return 0
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return 0
    devices, everywhere = sharding.device_set, jax.devices()
    if replicas % len(devices) or not devices.issubset(everywhere):
        return 0
    return min(map(everywhere.index, devices)) // len(devices)
