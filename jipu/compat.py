"""The one module that knows how JAX versions differ, and what JAX leaves unnamed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

_DEBUG_INFO = core.DebugInfo("jipu", "task", None, None)


def make_jaxpr(inputs: Sequence[Any], eqns: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """A closed jaxpr with no constants."""
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    return closed(core.Jaxpr((), inputs, outputs, eqns, effects, _DEBUG_INFO))


def closed(jaxpr: Any) -> Any:
    """`jaxpr` with `.jaxpr` and `.consts`; JAX 0.12 has one class for both forms."""
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


def lift_constants(jaxpr: Any) -> Any:
    """The closed `jaxpr` with its constants as leading inputs."""
    inner = jaxpr.jaxpr
    return make_jaxpr([*inner.constvars, *inner.invars], inner.eqns, inner.outvars)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def inner_jaxprs(params: Mapping[str, Any]) -> Iterator[Any]:
    """The closed jaxprs among an equation's parameters."""
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if is_jaxpr(item):
                yield closed(item)


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def name_stack(eqn: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The named scopes around `eqn`, and the transformations ("jvp", "vmap") that made it."""
    scopes: list[str] = []
    transforms: list[str] = []
    for entry in eqn.source_info.name_stack.stack:
        (scopes if type(entry).__name__ == "Scope" else transforms).append(entry.name)
    return tuple(scopes), tuple(transforms)


def frames(traceback: Any) -> Iterator[tuple[str, int]]:
    """The files and lines of an equation's traceback, innermost first."""
    if traceback is not None:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            yield code.co_filename, type(traceback).code_addr2line(code, offset)


def is_ordered(effect: Any) -> bool:
    return type(effect).__name__.startswith("Ordered")


def is_key(value: Any) -> bool:
    """Whether an array or abstract value holds typed PRNG keys."""
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or vars(jax.sharding)["SingleDeviceSharding"])(device)
