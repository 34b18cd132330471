"""Implements `jipu.load` and `jipu.load_frozen`, which read a saved file."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jipu.api.binding import Binder, Picker
from jipu.api.executable import Executable
from jipu.api.signature import Signature
from jipu.archive import file, trees
from jipu.archive.file import Saved
from jipu.archive.frozen import read_frozen
from jipu.cost.notes import shared_devices
from jipu.errors import Error
from jipu.files import path_text
from jipu.mesh.grid import no_mesh_set
from jipu.plan.types import Plan
from jipu.report.printable import printable
from jipu.report.report import Report
from jipu.run.collectives import move
from jipu.run.devices import copy, local_devices, put, struct_of


def load(path: str | os.PathLike[str]) -> Executable:
    """Reads a saved step, and compiles it for this process's devices.

    It needs none of the model's source. A saved program is code: load only files that you trust.

    Args:
        path: A file from `jipu.save` or `Executable.save`.

    Returns:
        A step that takes the arguments that were not frozen. If the file holds several, each call
        runs the one for its arguments' shapes.

    Examples:
        >>> import numpy as np
        >>> w, x = np.float32(2), np.arange(3, dtype="float32")
        >>> jipu.jit(lambda w, x: w * x).compile(w, x).save("model.jipu", frozen=(w,))
        >>> jipu.load("model.jipu")(x).tolist()
        [0.0, 2.0, 4.0]
    """
    path = path_text(path)
    steps = read_runnable(path)
    unfrozen = range(len(steps[0].frozen), max(len(step.names) for step in steps))
    with no_mesh_set():
        return Loaded(steps, compile_steps(path, steps, unfrozen))


def load_frozen(path: str | os.PathLike[str]) -> tuple[Any, ...]:
    """Reads the arguments that were saved as `frozen`, even if this JAX cannot run the programs.

    Args:
        path: A file from `jipu.save` or `Executable.save`.

    Returns:
        A tuple of them, as read-only NumPy arrays in plain containers. A typed key comes back as
        its `jax.random.key_data`.

    Examples:
        >>> import numpy as np
        >>> params = {"w": np.ones(2, "float32")}
        >>> step = jipu.jit(lambda params, x: params["w"] * x).compile(params, 1.0)
        >>> step.save("model.jipu", frozen=(params,))
        >>> jipu.load_frozen("model.jipu")
        ({'w': array([1., 1.], dtype=float32)},)
    """
    return read_frozen(path_text(path))


def read_runnable(path: str) -> tuple[Saved, ...]:
    steps = file.read(path)
    for step in steps:
        file.check_runs_here(path, step)
    return steps


class Loaded(Executable):
    """Runs a file's steps. It matches a call's pytrees to a flat `Executable` for each step."""

    def __init__(self, steps: Sequence[Saved], flat: Sequence[Executable]) -> None:
        self._flat = flat
        self._executor = flat[0]._executor  # like the report, the programs are the first step's
        self._steps = [
            replace(step, plan=each._plan, frozen=tuple(frozen))
            for step, each, frozen in zip(
                steps, flat, place_once(flat, steps[0].frozen), strict=True
            )
        ]
        self._picker = Picker([Binder(step, step.frozen_count) for step in self._steps])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        number, leaves, fit = self._picker.bind(args, kwargs)
        return fit.results(self._flat[number]._run([*self._steps[number].frozen, *leaves]))

    @functools.cached_property
    def report(self) -> Report:
        """Returns the report of the file's first step."""
        return self._flat[0].report

    def measure(self, *args: Any, **kwargs: Any) -> Report:
        number, leaves, _ = self._picker.bind(args, kwargs)
        return self._flat[number]._measure([*self._steps[number].frozen, *leaves])

    @property
    def input_shardings(self) -> tuple[Any, ...]:
        """Returns the first step's shardings, in plain containers and without frozen arguments."""
        args, _ = trees.build(self._steps[0].arguments, self._flat[0].input_shardings, {})
        return args[self._steps[0].frozen_count :]

    def __repr__(self) -> str:
        return f"<jipu.Executable {printable(self._picker.name)}>"

    def _as_saved(self) -> Sequence[Saved]:
        return self._steps

    def _preview(self, *args: Any) -> tuple[Sequence[Any], Any]:
        number, _, fit = self._picker.bind(args, {})
        flat = self._flat[number]
        own = flat.input_shardings[len(self._steps[number].frozen) :]
        shardings = dict(zip(fit.argument_order, own, strict=True))
        return [shardings[i] for i in range(len(own))], fit.results(flat._result_structs())


def compile_steps(
    path: str, steps: Sequence[Saved], donatable: Collection[int]
) -> list[Executable]:
    """Compiles each step to an `Executable` of flat leaves, donating only `donatable` ones."""
    placed: dict[Any, jax.Array] = {}
    flat = []
    for step in steps:
        try:
            plan = _with_shared_constants(step.plan, placed)
            flat.append(_compile(step, plan, step.donated.intersection(donatable)))
        except Error:
            raise
        except Exception as error:
            raise file.cannot_compile(path, step, error) from error
    return flat


def place_once(
    flat: Sequence[Executable], leaves: Sequence[Any], copied: Collection[int] = ()
) -> list[list[Any]]:
    """Places each step's leading `leaves`. Steps that want the same sharding share one array.

    The leaves at the positions `copied` share no memory with those that were given.
    """
    wanted = [each.input_shardings for each in flat]
    reads = [{slot for i in each._plan.walk() for slot in i.inputs} for each in flat]
    placed: list[list[Any]] = [[] for _ in flat]
    for position, leaf in enumerate(leaves):
        places = [at[position] for at, read in zip(wanted, reads, strict=True) if position in read]
        places = list(dict.fromkeys(places)) or [wanted[0][position]]
        moved = move([leaf] * len(places), places)
        copies = dict(zip(places, map(copy, moved) if position in copied else moved, strict=True))
        for own, at in zip(placed, wanted, strict=True):
            own.append(copies.get(at[position], copies[places[0]]))
    return placed


def _compile(step: Saved, plan: Plan, donated: Collection[int]) -> Executable:
    avals = [buffer.aval for buffer in plan.arguments]
    signature = Signature(
        in_tree=jax.tree.structure((tuple(range(len(avals))), {})),
        out_tree=jax.tree.structure(list(plan.results)),
        names=step.names,
        types=tuple((aval.shape, aval.dtype, aval.weak_type) for aval in avals),
    )
    notes = (*shared_devices(plan, jax.device_count()), *step.report.notes)
    report = replace(step.report, notes=notes)
    return Executable(step.name, plan, signature, donated, lambda: report, step.out_shardings)


def _with_shared_constants(plan: Plan, placed: dict[Any, jax.Array]) -> Plan:
    """Places a plan's constants, so that all steps share the weights that they closed over."""
    if jax.process_count() > 1:
        return plan
    constants, devices = dict(plan.constants), local_devices(plan)
    for slot, value in plan.constants.items():
        buffer = plan.buffers[slot]
        if isinstance(value, np.ndarray) and value.nbytes and not buffer.aval.weak_type:
            sharding = struct_of(buffer, devices).sharding
            if (key := (id(value), sharding)) not in placed:
                placed[key] = put(value, sharding)
            constants[slot] = placed[key]
    return replace(plan, constants=constants)
