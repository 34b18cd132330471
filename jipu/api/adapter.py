"""Adapts `jipu.jit` to a framework whose objects are more than pytrees of arrays."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jipu.api.executable import Executable
from jipu.api.explore import Subject, explore
from jipu.api.jit import Jitted
from jipu.api.meshes import with_current_mesh
from jipu.api.staged import LoweredStep, ManyPrograms, Staged
from jipu.errors import refusal
from jipu.frontend.naming import reduce_by_name
from jipu.options import Options
from jipu.report.exploration import Exploration
from jipu.report.programs import MemoryAnalysis, ProgramRecord
from jipu.report.report import Report

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Adapter(Staged, abc.ABC):
    """Offers the methods of a `jipu.jit` function, on the framework's objects."""

    def __init__(self, function: Callable[..., Any], options: Options, settings: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options
        self._function = function
        self._settings = settings

    @abc.abstractmethod
    def _jitted(self, arguments: Arguments) -> Jitted:
        """Returns the jitted step, which works on pytrees of arrays."""

    @abc.abstractmethod
    def _with_arrays(
        self, use: Callable[..., Any], arguments: Arguments, restore: bool, static: bool = True
    ) -> Any:
        """Calls `use` on `arguments` as pytrees of arrays.

        With `restore`, `use` gives the step's results, and they become objects again. Without
        `static`, the static arguments are already left out.
        """

    @abc.abstractmethod
    def _shown(self, shardings: Any) -> Any:
        """Converts shardings for the pytrees of arrays to the structure that users know."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_arrays(self._jitted((args, kwargs)), (args, kwargs), restore=True)

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """Describes what a call would do. Nothing compiles, and nothing is updated."""
        return self.lower(*args, **kwargs).report

    def explore(
        self,
        *args: Any,
        ipus: int | None = None,
        mesh_axes: Any = (),
        vary: Mapping[str, Sequence[Any]] = {},
        **kwargs: Any,
    ) -> Exploration:
        """Returns reports of the layouts of `ipus` devices that fit, as `jipu.jit`'s does."""

        def trace(mesh: Any, varied: Any) -> Subject:
            arguments = args, {**kwargs, **varied}
            subject = functools.partial(self._jitted(arguments)._cache.subject, mesh)
            return self._with_arrays(subject, arguments, restore=False)

        return explore(trace, with_current_mesh(self.options), ipus, mesh_axes, vary)

    def measure(self, *args: Any, **kwargs: Any) -> Report:
        """Returns the report, with the measured timeline of a real call. Nothing is updated."""
        measure = self._jitted((args, kwargs)).measure
        return self._with_arrays(measure, (args, kwargs), restore=False)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the shapes and dtypes of the results. Nothing is updated."""
        shapes = self._jitted((args, kwargs)).eval_shape
        return self._with_arrays(shapes, (args, kwargs), restore=True)

    def lower(self, *args: Any, **kwargs: Any) -> LoweredStep:
        """Plans the step for these arguments' types."""
        lower = self._jitted((args, kwargs)).lower
        lowered = self._with_arrays(lower, (args, kwargs), restore=False)
        return LoweredStep(
            lambda more: Compiled(self, lowered.compile(more)), lambda: lowered.report
        )

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        """Compiles for these arguments' types."""
        return self.lower(*args, **kwargs).compile()

    def cross_compile(self, *args: Any, **kwargs: Any) -> Report:
        """Compiles for the GPUs of `Options.target` without one, and returns XLA's report."""
        cross_compile = self._jitted((args, kwargs)).cross_compile
        return self._with_arrays(cross_compile, (args, kwargs), restore=False)

    def __reduce__(self) -> Any:
        return reduce_by_name(self) or (type(self), (self._function, self.options, self._settings))


class Compiled(ManyPrograms):
    """Wraps an `Executable` for the framework's objects. Call it without the static arguments."""

    def __init__(self, adapter: Adapter, executable: Executable) -> None:
        self._adapter = adapter
        self._executable = executable

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = self._executable
        return self._adapter._with_arrays(run, (args, kwargs), restore=True, static=False)

    @property
    def report(self) -> Report:
        return self._executable.report

    @property
    def programs(self) -> tuple[ProgramRecord, ...]:
        """Returns a record of each XLA program; see `Executable.programs`."""
        return self._executable.programs

    def as_text(self) -> str:
        """Returns the optimized HLO of all the programs."""
        return self._executable.as_text()

    def memory_analysis(self) -> MemoryAnalysis:
        """Returns the memory of the fullest device."""
        return self._executable.memory_analysis()

    def measure(self, *args: Any, **kwargs: Any) -> Report:
        """Returns the report, with the measured timeline of a real call. Nothing is updated."""
        measure = self._executable.measure
        return self._adapter._with_arrays(measure, (args, kwargs), restore=False, static=False)

    @property
    def input_shardings(self) -> tuple[Any, ...]:
        """Returns the shardings that the step expects, for each positional argument."""
        return self._adapter._shown(self._executable.input_shardings)

    def save(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses: a file cannot hold the framework's objects."""
        raise refusal(
            "A saved step runs without its source, so it cannot take a framework's objects.",
            "Split the model with nnx.split or eqx.partition, and save a jipu.jit of a function "
            "of its arrays.",
        )
