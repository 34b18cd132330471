"""Defines `jipu.jit`, and the methods of the function that it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import jax

from jipu.api import meshes
from jipu.api.cross import cross_compile
from jipu.api.executable import Executable
from jipu.api.explore import Subject, explore
from jipu.api.selection import select
from jipu.api.staged import (
    LEFT_OUT_OF_JIT,
    LoweredStep,
    Staged,
    decorator_or_call,
)
from jipu.api.step_cache import StepCache, being_traced
from jipu.errors import refusal
from jipu.frontend.arguments import (
    refuse_keywords,
)
from jipu.frontend.naming import reduce_by_name
from jipu.ir.convert import struct
from jipu.options import Options
from jipu.report.exploration import Exploration
from jipu.report.report import Report
from jipu.run.compile import CompilerOptions
from jipu.run.gpus import check_compilable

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
        settings = donated, static, out_shardings, in_shardings, compiler_options
        return Jitted(StepCache(function, options, *settings))

    return decorator_or_call(f, options, make)


class Jitted(Staged, Generic[_P, _R]):
    """Wraps a function for `jipu.jit`. Calling it compiles the function if need be, and runs it."""

    def __init__(self, cache: StepCache) -> None:
        functools.update_wrapper(self, cache.function, updated=())
        self.options = cache.options
        self._cache = cache

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (outer := being_traced.get()) is not None:
            if self.options not in (outer, Options()) or self._cache.compiler_options:
                raise refusal(
                    f"{self!r} is called inside another jipu.jit, whose options differ.",
                    "Give the options and compiler_options to the outer one alone.",
                )
            return self._cache.function(*args, **kwargs)
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            args, kwargs = jax.tree.map(_to_default_device, (args, kwargs))
            return self._cache.function(*args, **kwargs)
        planned, leaves = self._cache.look_up(args, kwargs)
        return self._cache.compiled(planned)._run(leaves)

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
        return self._cache.look_up(args, kwargs)[0].report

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
            if name not in self._cache.static.names:
                raise refusal(
                    f"vary names {name!r}, which is no static keyword of the step.",
                    f"Give jipu.jit static_argnames=({name!r},).",
                )

        def trace(mesh: Any, varied: Mapping[str, Any]) -> Subject:
            return self._cache.subject(mesh, *args, **{**kwargs, **varied})

        return explore(trace, meshes.with_current_mesh(self.options), ipus, mesh_axes, vary)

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
        planned, leaves = self._cache.look_up(args, kwargs)
        return self._cache.compiled(planned)._measure(leaves)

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
        return self._cache.compiled(self._cache.look_up(args, kwargs)[0])

    def lower(self, *args: Any, **kwargs: Any) -> LoweredStep:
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
        planned, _ = self._cache.look_up(args, kwargs)

        def compile(more: CompilerOptions) -> Executable:
            options = {**self._cache.compiler_options, **more}
            return self._cache.compiled(
                replace(planned, compiler_options=options) if more else planned
            )

        return LoweredStep(compile, lambda: planned.report)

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
        return cross_compile(self._cache.look_up(args, kwargs)[0])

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
        step = self._cache.traced(args, kwargs)[0].step
        return step.out_tree.unflatten(struct(atom.aval) for atom in step.region.outputs)

    def clear_cache(self) -> None:
        """Forgets what has been traced and compiled."""
        self._cache.clear()

    def __repr__(self) -> str:
        options = "" if self.options == Options() else f", {self.options}"
        return f"jipu.jit({self._cache.function!r}{options})"

    def __reduce__(self) -> Any:
        return reduce_by_name(self) or (Jitted, (self._cache,))


def _to_default_device(leaf: Any) -> Any:
    return jax.device_put(leaf, jax.devices()[0]) if isinstance(leaf, jax.Array) else leaf
