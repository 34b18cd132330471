"""A `Program` as StableHLO, through `jax.export`, for one replica on one device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.export

from jipu.archive.arrays import data_struct, from_data, to_data
from jipu.errors import refusal
from jipu.ir.ops import nested_eqns
from jipu.plan.types import Task


@dataclass(frozen=True, eq=False)
class ExportedFunction:
    """A loaded program's function. The module has no key types or weak types; this adds them."""

    code: bytes
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]

    @functools.cached_property
    def _module(self) -> jax.export.Exported:
        return jax.export.deserialize(bytearray(self.code))

    def __call__(self, *args: Any) -> list[Any]:
        results = self._module.call(*map(to_data, args, self.inputs))
        return [_typed(x, aval) for x, aval in zip(results, self.outputs, strict=True)]


def export_task(task: Task, inputs: Sequence[Any], outputs: Sequence[Any], platform: str) -> bytes:
    function = task.program.function
    if isinstance(function, ExportedFunction):
        return function.code

    def program(*data: Any) -> list[Any]:
        return list(map(to_data, function(*map(from_data, data, inputs)), outputs))

    exporter = jax.export.export(jax.jit(program), platforms=[platform])
    try:
        return bytes(exporter(*map(data_struct, inputs)).serialize())
    except (NotImplementedError, ValueError, TypeError) as error:
        raise refusal(
            f"JAX cannot export the code of {task.stage}: {error!s:.400}",
            "Leave that operation out of the program that you save.",
        ) from error


def check_no_callbacks(task: Task) -> None:
    for op in task.region.ops if task.region else ():
        for eqn in nested_eqns(op.operation.eqn):
            if (name := eqn.primitive.name).endswith("callback") or name == "debug_print":
                raise refusal(
                    f"The program has a host callback ({name}), and a file holds no Python code.",
                    "Remove it from the program that you save, and return the value instead.",
                    op.origin.source,
                )


def _typed(data: Any, aval: Any) -> Any:
    value = from_data(data, aval)
    if aval.weak_type == jax.typeof(value).weak_type:
        return value
    return jax.lax.convert_element_type_p.bind(
        value, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )
