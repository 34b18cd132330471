"""`jipu.load`."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax

from jipu.analyse.notes import shared_devices
from jipu.api.binding import Binder
from jipu.api.executable import Executable
from jipu.api.signature import Signature
from jipu.archive import file, trees
from jipu.errors import Error, refusal
from jipu.files import path_text
from jipu.report.report import Report
from jipu.run.collectives import move


def load(path: str | os.PathLike[str]) -> Executable:
    """The `Executable` that `Executable.save` wrote, compiled for the devices that are here.

    It takes the arguments that were not frozen. A saved program is code: load only files that you
    trust.
    """
    path = path_text(path)
    saved = read_runnable(path)
    return Loaded(path, saved, saved.donated - set(range(len(saved.frozen))))


def read_runnable(path: str) -> file.Saved:
    saved = file.read(path)
    file.check_runs_here(path, saved)
    return saved


class Loaded(Executable):
    """An `Executable` of flat leaves, and around it the saved structures and frozen arguments."""

    def __init__(self, path: str, saved: file.Saved, donated: Collection[int]) -> None:
        plan = saved.plan
        avals = [buffer.aval for buffer in plan.arguments]
        flat = Signature(
            in_tree=jax.tree.structure((tuple(range(len(avals))), {})),
            out_tree=jax.tree.structure(list(plan.results)),
            names=saved.names,
            types=tuple((aval.shape, aval.dtype, aval.weak_type) for aval in avals),
        )
        notes = (*shared_devices(plan, jax.device_count()), *saved.report.notes)
        report = replace(saved.report, notes=notes)
        try:
            super().__init__(saved.name, plan, flat, donated, lambda: report, saved.out_shardings)
        except Error:
            raise
        except Exception as error:
            raise refusal(
                f"JAX {jax.__version__} cannot compile {path}, which JAX {saved.jax_version} "
                f"saved: {error!s:.400}",
                "Load it with the version that saved it, or save it again with this one.",
            ) from error
        self._saved = replace(saved, frozen=tuple(self._in_place(saved.frozen)))
        self._binder = Binder(self._saved, saved.frozen_count)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, fit = self._binder.bind(args, kwargs)
        return fit.results(self._run([*self._saved.frozen, *leaves]))

    def measure(self, *args: Any, **kwargs: Any) -> Report:
        return self._measure([*self._saved.frozen, *self._binder.bind(args, kwargs)[0]])

    @property
    def input_shardings(self) -> tuple[Any, ...]:
        """As `Executable.input_shardings`, in plain containers and without the frozen arguments."""
        args, _ = trees.build(self._saved.arguments, self._executor.input_shardings, {})
        return args[self._saved.frozen_count :]

    def _in_place(self, leading: Sequence[Any]) -> list[Any]:
        """The first leaves of the arguments, on the devices where the program wants them."""
        return move(leading, self._executor.input_shardings[: len(leading)])

    def _as_saved(self) -> file.Saved:
        return self._saved

    def _preview(self, *args: Any) -> tuple[Sequence[Any], Any]:
        _, fit = self._binder.bind(args, {})
        own = self._executor.input_shardings[self._binder.first_leaf :]
        shardings = dict(zip(fit.argument_order, own, strict=True))
        return [shardings[i] for i in range(len(own))], fit.results(self._result_structs())
