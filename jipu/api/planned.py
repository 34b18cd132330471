"""Holds a planned step, and builds its report and its executable when they are first needed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jipu.api.executable import Executable
from jipu.api.fitting import compile_if_it_fits
from jipu.api.signature import Signature
from jipu.cost.advice import out_of_memory_message
from jipu.cost.describe import describe
from jipu.errors import OutOfMemoryError, refusal
from jipu.frontend.settings import Settings
from jipu.mesh.grid import no_mesh_set, tracing_on
from jipu.planner.planner import Decision
from jipu.report.report import Report
from jipu.run.compile import CompilerOptions


@dataclass(frozen=True, eq=False)
class Planned:
    """Holds a step that is planned for one set of argument types, and compiles it on demand."""

    name: str
    decision: Decision
    signature: Signature
    donated: frozenset[int]
    out_shardings: Sequence[Any] | None
    settings: Settings
    hosted: frozenset[int]  # the arguments that were in host memory when it was planned
    compiler_options: CompilerOptions
    notes: Sequence[str]  # for the report, on what the plan does not show

    def takes(self, hosted: frozenset[int]) -> bool:
        """Returns whether this is also the plan for a call with those arguments in host memory."""
        arguments = self.decision.plan.arguments
        is_offloaded = all(arguments[i].placement.memory == "host" for i in hosted)
        return is_offloaded and self.hosted <= hosted

    @functools.cached_property
    def report(self) -> Report:
        plan, options = self.decision.plan, self.decision.options
        timed = self.decision.trial.timed if self.decision.trial else None
        with self.settings.applied(), tracing_on(None):
            report = describe(plan, options, self.donated, self.name, jax.device_count(), timed)
        notes = (*self.notes, *report.notes)
        return replace(report, chosen=self.decision.chosen, notes=notes)

    @functools.cached_property
    def _why_it_does_not_fit(self) -> str:
        decision = self.decision
        message = out_of_memory_message(
            self.report, decision.plan, decision.options, self.donated, decision.plan_with
        )
        return message + decision.remarks()

    @functools.cached_property
    def executable(self) -> Executable:
        if isinstance(self.decision.options.mesh, AbstractMesh):
            raise refusal(
                "The mesh is abstract, so it has no devices to run on.",
                "Give a Mesh, such as jax.make_mesh makes. An AbstractMesh is enough for .report "
                "and .cross_compile.",
            )
        with self.settings.applied(), no_mesh_set():
            if self.decision.options.target is not None and not self.report.fits:
                raise OutOfMemoryError(self._why_it_does_not_fit, self.report)
            return compile_if_it_fits(self._compile, self.decision, self.donated, self.name)

    def _compile(self) -> Executable:
        plan, shardings = self.decision.plan, self.out_shardings
        return Executable(
            self.name,
            plan,
            self.signature,
            self.donated,
            lambda: self.report,
            shardings,
            self.compiler_options,
        )
