"""Exports a `Program` as StableHLO, for one replica and unsharded arrays, and loads it back.

The file holds the bare module. JAX's serialized wrapper stays readable for months, but StableHLO's
own bytecode does for years.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.export
import jax.extend.mlir
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.mlir.passmanager import PassManager  # type: ignore[attr-defined]
from jax.interpreters.mlir import make_ir_context

from jipu.archive.arrays import data_struct, from_data, to_data
from jipu.errors import refusal
from jipu.frontend.settings import Settings
from jipu.ir.convert import with_type
from jipu.ir.ops import nested_eqns
from jipu.mesh.grid import tracing_on
from jipu.plan.types import Task

# The version of StableHLO that JAX 0.10 writes, and so the newest that every supported JAX reads.
_COMMON_VERSION = (1, 15, 0)
_VERSION = re.compile(rb"StableHLO_v(\d+)\.(\d+)\.(\d+)")
# JAX deletes what this matches from the file names in a module's debug locations.
_NO_FOLDERS = Settings({"jax_hlo_source_file_canonicalization_regex": r".*[/\\]"})


@dataclass(frozen=True, eq=False)
class Module:
    """Holds a StableHLO module, and what is needed to call it."""

    code: bytes
    kept: tuple[int, ...]  # the positions of the inputs that it takes
    calling_convention: int


@dataclass(frozen=True, eq=False)
class LoadedFunction:
    """Calls a loaded module, restoring the key types and weak types that the module lacks."""

    module: Module
    platforms: tuple[str, ...]
    inputs: tuple[ShapedArray, ...]
    outputs: tuple[ShapedArray, ...]

    @functools.cached_property
    def _exported(self) -> jax.export.Exported:
        """Wraps the saved module, by exporting a dummy of the same types and swapping its code."""
        results = list(map(data_struct, self.outputs))
        blank = jax.jit(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in results])
        with tracing_on(None):  # a wrapper for one device may be called on any number
            exported = jax.export.export(blank, platforms=self.platforms)
            wrapper = exported(*map(data_struct, self.inputs))
        return dataclasses.replace(
            wrapper,
            mlir_module_serialized=self.module.code,
            module_kept_var_idx=self.module.kept,
            calling_convention_version=self.module.calling_convention,
        )

    def __call__(self, *args: Any) -> list[Any]:
        results = self._exported.call(*map(to_data, args, self.inputs))
        return list(map(with_type, map(from_data, results, self.outputs), self.outputs))


def export_task(
    task: Task, inputs: Sequence[Any], outputs: Sequence[Any], platforms: Sequence[str]
) -> Module:
    function = task.program.function
    if isinstance(function, LoadedFunction):
        return dataclasses.replace(function.module, code=_without_paths(function.module.code))

    def program(*data: Any) -> list[Any]:
        return list(map(to_data, function(*map(from_data, data, inputs)), outputs))

    exporter = jax.export.export(jax.jit(program), platforms=platforms)
    try:
        with _NO_FOLDERS.applied():
            exported = exporter(*map(data_struct, inputs))
    except (NotImplementedError, ValueError, TypeError) as error:
        raise refusal(
            f"JAX cannot export the code of {task.stage} for {', '.join(platforms)}: "
            f"{error!s:.400}",
            "Leave that operation out of the program that you save, or name other platforms.",
        ) from error
    kept, convention = tuple(exported.module_kept_var_idx), exported.calling_convention_version
    return Module(_for_older_readers(exported.mlir_module_serialized), kept, convention)


def _without_paths(code: bytes) -> bytes:
    """Drops the debug locations of a module from an older file, which named whole paths."""
    if not re.search(rb"[/\\][\w.-]+\.py\0", code) or not (version := _VERSION.search(code[:64])):
        return code
    with make_ir_context() as context:
        module = jax.extend.mlir.deserialize_portable_artifact(code, context)
        PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        target = b".".join(version.groups()).decode()
        return jax.extend.mlir.serialize_portable_artifact(str(module), target, True)


def _for_older_readers(code: bytes) -> bytes:
    """Converts `code` to the common version of StableHLO, unless it needs a newer feature.

    In a newer version even an old operation can have a new form, as the calls of LAPACK do.
    """
    version = _VERSION.search(code[:64])
    if version is None or tuple(map(int, version.groups())) <= _COMMON_VERSION:
        return code
    try:
        target = ".".join(map(str, _COMMON_VERSION))
        return jax.extend.mlir.serialize_portable_artifact(code, target, True)
    except (jax.errors.JaxRuntimeError, ValueError):
        return code


def check_no_callbacks(task: Task) -> None:
    for op in task.region.ops if task.region else ():
        for eqn in nested_eqns(op.operation.eqn):
            if (name := eqn.primitive.name).endswith("callback") or name == "debug_print":
                raise refusal(
                    f"The program has a host callback ({name}), and a file holds no Python code.",
                    "Remove it from the program that you save, and return the value instead.",
                    op.origin.source,
                )
