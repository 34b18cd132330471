"""Defines `Executable`, a step that is compiled for one set of argument types."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax

from jipu.api.measure import measure_step
from jipu.api.signature import Signature, check_alive
from jipu.api.staged import ManyPrograms
from jipu.api.writing import write_steps
from jipu.archive import file, trees
from jipu.cost.compiled import memory_analysis, program_records
from jipu.cost.notes import shared_devices
from jipu.frontend.settings import current_settings
from jipu.ir.convert import struct
from jipu.mesh.grid import no_mesh_set
from jipu.plan.types import Plan
from jipu.report.printable import printable
from jipu.report.programs import MemoryAnalysis, ProgramRecord
from jipu.report.report import Report
from jipu.run.collectives import move
from jipu.run.compile import CompilerOptions
from jipu.run.executor import Executor
from jipu.run.processes import SpreadExecutor


class Executable(ManyPrograms):
    """Runs a step from `.compile` or `jipu.load`. Call it without the static arguments.

    Examples:
        >>> import numpy as np
        >>> step = jipu.jit(lambda x: 2 * x).compile(jax.ShapeDtypeStruct((3,), "float32"))
        >>> step(np.ones(3, "float32")).tolist()
        [2.0, 2.0, 2.0]
    """

    def __init__(
        self,
        name: str,
        plan: Plan,
        signature: Signature,
        donated: Collection[int],
        report: Callable[[], Report],
        out_shardings: Sequence[Any] | None = None,
        compiler_options: CompilerOptions | None = None,
    ) -> None:
        self._name = name
        self._plan = plan
        self._signature = signature
        self._donated = frozenset(donated)
        self._report = report
        self._out_shardings = out_shardings
        self._settings = current_settings()
        load = Executor if jax.process_count() == 1 else SpreadExecutor
        with no_mesh_set():
            self._executor = load(plan, donated, compiler_options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._signature.flatten(args, kwargs))

    @functools.cached_property
    def report(self) -> Report:
        """Returns the report, with its `programs`. Its memory and times are still modelled."""
        return replace(self._report(), programs=self.programs)

    @functools.cached_property
    def programs(self) -> tuple[ProgramRecord, ...]:
        """Returns a record of each XLA program: its text, temporaries and collectives.

        With several processes, each lists the programs that run on its own devices.

        Examples:
            >>> step = jipu.jit(lambda x: jipu.stage(1)(jnp.sin)(2 * x)).compile(jnp.ones(3))
            >>> [(program.name, program.ipus, program.calls) for program in step.programs]
            [('stage1_outer', (1,), 1)]
        """
        return program_records(self._executor.lowered, self._executor.compiled)

    def as_text(self) -> str:
        """Returns the optimized HLO of all the programs, one after another."""
        return "\n".join(program.hlo for program in self.programs)

    def memory_analysis(self) -> MemoryAnalysis:
        """Returns the memory of the fullest device, from XLA's figures for each program."""
        return memory_analysis(self._executor.lowered, self._executor.compiled)

    def measure(self, *args: Any, **kwargs: Any) -> Report:
        """Times a real call.

        The step runs twice, first to warm up. Its results are dropped, and nothing is donated.

        Args:
            *args: The step's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The report, with the timeline in `measured`.
        """
        return self._measure(self._signature.flatten(args, kwargs))

    @property
    def input_shardings(self) -> tuple[Any, ...]:
        """Says where the step wants each positional argument, as a pytree of shardings.

        Arguments are accepted from anywhere, but those that are already there are not moved.
        """
        return self._signature.in_tree.unflatten(self._executor.input_shardings)[0]

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        frozen: Sequence[Any] = (),
        platforms: Sequence[str] | None = None,
    ) -> None:
        """Writes one file, which `jipu.load` and `jipu.Runtime` run without the model's source.

        A file that is already there stays whole until the new one is complete. It holds the
        programs before compilation, so it does not keep `compiler_options`.

        Args:
            path: The file to write.
            frozen: Leading arguments to store too, such as `(params,)`. The loaded program takes
                the rest.
            platforms: Where the file is to run, such as `("cpu", "cuda")`. The default is the
                current platform.

        Examples:
            >>> jipu.jit(jnp.sin).compile(jnp.ones(2)).save("sin.jipu")
        """
        write_steps(path, self._as_saved(), frozen, platforms)

    def __repr__(self) -> str:
        return f"<jipu.Executable {printable(self._name)}>"

    def _as_saved(self) -> Sequence[file.Saved]:
        plan, signature = self._plan, self._signature
        arguments, results = map(trees.from_treedef, (signature.in_tree, signature.out_tree))
        result_types = [(result.shape, result.dtype) for result in self._result_structs()]
        types = result_types, [leaf[:2] for leaf in signature.types]
        local = set(shared_devices(plan, jax.device_count()))  # the loading process writes its own
        notes = tuple(note for note in self._report().notes if note not in local)
        saved = file.Saved(
            name=self._name,
            plan=plan,
            arguments=arguments,
            results=trees.with_likenesses(results, arguments, types),
            names=signature.names,
            donated=self._donated,
            out_shardings=self._out_shardings,
            report=replace(self._report(), notes=notes),
            platforms=(file.current_platform(),),
            jax_version=jax.__version__,
            settings=self._settings,
        )
        return [saved]

    def _preview(self, *args: Any) -> tuple[Sequence[Any], Any]:
        """Returns the input shardings and the result types of a call, without making it."""
        self._signature.flatten(args, {})
        results = self._signature.out_tree.unflatten(self._result_structs())
        return self._executor.input_shardings, results

    def _result_structs(self) -> list[jax.ShapeDtypeStruct]:
        return [struct(self._plan.buffers[slot].aval) for slot in self._plan.results]

    def _measure(self, leaves: Sequence[Any]) -> Report:
        check_alive(leaves, self._signature.names)
        with no_mesh_set():
            return replace(self.report, measured=measure_step(self._executor, leaves))

    def _run(self, leaves: Sequence[Any]) -> Any:
        check_alive(leaves, self._signature.names)
        with no_mesh_set():
            results = self._executor(leaves)
            if self._out_shardings is not None:
                results = move(results, self._out_shardings)
        return self._signature.out_tree.unflatten(results)
