"""`Executable`: a step, compiled for one set of argument types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from jipu.api.signature import Signature, check_alive
from jipu.plan.types import Plan
from jipu.report.report import Report
from jipu.run.collectives import move
from jipu.run.executor import load_plan
from jipu.run.processes import SpreadExecutor


class Executable:
    """What `jipu.jit(f).compile(*args)` returns. Call it as `f`, without the static arguments."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        signature: Signature,
        donated: Collection[int],
        report: Callable[[], Report],
        out_shardings: Sequence[Any] | None = None,
    ) -> None:
        self._name = name
        self._plan = plan
        self._signature = signature
        self._donated = frozenset(donated)
        self._report = report
        self._out_shardings = out_shardings
        load = load_plan if jax.process_count() == 1 else SpreadExecutor
        self._executor = load(plan, donated)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._signature.flatten(args, kwargs))

    @functools.cached_property
    def report(self) -> Report:
        return self._report()

    @property
    def input_shardings(self) -> tuple[Any, ...]:
        """Where the step wants its arguments: a pytree of shardings for each positional one.

        Arguments are accepted from anywhere, but those that are already there are not moved.
        """
        return self._signature.in_tree.unflatten(self._executor.input_shardings)[0]

    def __repr__(self) -> str:
        return f"<jipu.Executable {self._name}>"

    def _run(self, leaves: Sequence[Any]) -> Any:
        check_alive(leaves, self._signature.names)
        results = self._executor(leaves)
        if self._out_shardings is not None:
            results = move(results, self._out_shardings)
        return self._signature.out_tree.unflatten(results)
