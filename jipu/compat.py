"""Hides how JAX versions differ, and wraps the parts of JAX that have no public name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jipu.errors import is_machinery, source_line

_DEBUG_INFO = core.DebugInfo("jipu", "task", None, None)
_JAXPR_TYPES = (core.Jaxpr, core.ClosedJaxpr)
# Whether XLA's CPU compiler still sees an `optimization_barrier` when it fuses ops.
BARRIERS_STOP_FUSION = jax.__version_info__ >= (0, 12)
# Whether it may fuse a read of an array into a write to that array, and so read the new values.
MISFUSES_UPDATES = jax.__version_info__ < (0, 12)


def make_jaxpr(inputs: Sequence[Any], eqns: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """Returns a closed jaxpr with no constants."""
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    return closed(core.Jaxpr((), inputs, outputs, eqns, effects, _DEBUG_INFO))


def closed(jaxpr: Any) -> Any:
    """Returns `jaxpr` with `.jaxpr` and `.consts`. JAX 0.12 has one class for both forms."""
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


def lift_constants(jaxpr: Any) -> Any:
    """Returns the closed `jaxpr` with its constants as leading inputs."""
    inner = jaxpr.jaxpr
    return make_jaxpr([*inner.constvars, *inner.invars], inner.eqns, inner.outvars)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, _JAXPR_TYPES)


def inner_jaxprs(params: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the closed jaxprs among an equation's parameters."""
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if is_jaxpr(item):
                yield closed(item)


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many of a `scan`'s operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def name_stack(eqn: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the named scopes around `eqn`, and the transformations (such as "jvp") behind it."""
    scopes: list[str] = []
    transforms: list[str] = []
    for entry in eqn.source_info.name_stack.stack:
        (scopes if type(entry).__name__ == "Scope" else transforms).append(entry.name)
    return tuple(scopes), tuple(transforms)


def frames(traceback: Any) -> Iterator[tuple[str, int]]:
    """Yields a traceback's files and lines, innermost first, without JAX's and jipu's."""
    if traceback is not None:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if not is_machinery(code.co_filename):  # finding a line is slow
                yield code.co_filename, type(traceback).code_addr2line(code, offset)


def call_sites(traceback: Any) -> list[tuple[Any, int]]:
    """Returns the code objects of a traceback, each with the offset in it, outermost first."""
    return [] if traceback is None else list(zip(*traceback.raw_frames(), strict=True))[::-1]


def line_of(traceback: Any, code: Any, offset: int) -> str:
    """Returns the `file:line` of one of the `call_sites` of `traceback`."""
    return source_line(code.co_filename, type(traceback).code_addr2line(code, offset))


def is_ordered(effect: Any) -> bool:
    return type(effect).__name__.startswith("Ordered")


def is_key(value: Any) -> bool:
    """Tells whether an array or abstract value holds typed PRNG keys."""
    return _is_key_dtype(value.dtype)


@functools.cache
def _is_key_dtype(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or vars(jax.sharding)["SingleDeviceSharding"])(device)


@functools.cache
def array_mover(sharding: Any) -> Callable[[Any], Any]:
    """Returns a function that copies an ordinary array (no keys) to `sharding`, shard by shard.

    `jax.device_put` spends 200 microseconds in Python to end in one call of jaxlib's, which takes
    25. So the call is made directly, where this jaxlib has it in the form that is known here.
    """
    try:
        from jaxlib import xla_client

        mesh = getattr(sharding, "mesh", None)
        devices = tuple(sharding.device_set if mesh is None else mesh.devices.flat)
        copy = xla_client.batched_copy_array_to_devices_with_sharding
        where = [xla_client.DeviceList(devices)], [sharding]
        how = [xla_client.ArrayCopySemantics.REUSE_INPUT]
        shape = [] if mesh is None else [mesh.size if names else 1 for names in sharding.spec]
        copy([jax.device_put(np.zeros(shape, np.int8), sharding)], *where, how)
    except (ImportError, AttributeError, TypeError, ValueError):
        return lambda array: jax.device_put(array, sharding)

    def move(array: Any) -> Any:
        with jax.transfer_guard_device_to_device("allow"):  # as for any explicit transfer
            return copy([array], *where, how)[0]

    return move


def per_context(make: Callable[[], Any]) -> Callable[[], Any]:
    """Caches `make()` for each state of the settings that make `jax.jit` trace again.

    JAX's own cache holds the results, so `jax.clear_caches` drops them.
    """
    from jax.extend import linear_util

    key = linear_util.wrap_init(lambda: None, debug_info=_DEBUG_INFO)
    return functools.partial(linear_util.cache(lambda _: make()), key)


def setting(name: str) -> Any:
    """Returns the thread-local context manager for the JAX option `name`, or else None."""
    holder = vars(jax.config)["_value_holders"].get(name)
    return holder if callable(holder) else None


def with_code(jaxpr: Any, **changes: Any) -> Any:
    """Returns an open or closed `jaxpr` with other equations or outputs, or with `constvars=[]`."""
    inner = closed(jaxpr).jaxpr
    if inner is jaxpr:
        return inner.replace(**changes)
    consts = () if "constvars" in changes else jaxpr.consts
    return core.ClosedJaxpr(inner.replace(**changes), consts)


def high_primitive(eqn: Any) -> Any | None:
    """Returns the "hijax" primitive that `eqn` applies, or None. These expand when lowered."""
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def stored_dtype(dtype: Any) -> Any | None:
    """Returns the storage dtype of a custom dtype, such as Flax's `fp32_max_grad`, or else None."""
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return None
    element = dtype._rules.physical_element_aval(dtype)
    return None if element.shape else element.dtype


def layout_of(array: Any) -> Any:
    """Returns a layout to compare with `default_layout`. `array.format` takes ten times as long."""
    return getattr(array, "_pjrt_layout", None) if array.sharding.is_fully_addressable else None


def default_layout(sharding: Any, aval: Any) -> Any:
    """Returns the layout that a program gives its results.

    It is None for keys, and for an array that other processes hold parts of.
    """
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) or not sharding.is_fully_addressable:
        return None
    device = min(sharding.device_set, key=lambda device: device.id)
    dtype = np.dtype(bool) if aval.dtype == jax.dtypes.float0 else aval.dtype
    return device.client.get_default_layout(dtype, sharding.shard_shape(aval.shape), device)


def distributed_client() -> Any | None:
    """Returns the client of `jax.distributed`'s key-value store, which has no public name."""
    return jax.distributed.is_initialized.__globals__["global_state"].client


def can_put_across_processes() -> bool:
    """Tells whether `jax.device_put` moves arrays between processes, natively or by a socket."""
    is_native = getattr(jax.devices()[0].client, "supports_cross_host_transfers", False)
    return is_native or bool(jax.config.values["jax_cross_host_transfer_socket_address"])
