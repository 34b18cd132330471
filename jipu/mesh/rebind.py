"""Runs code that was traced under the user's whole mesh on the mesh that is current.

The user's annotations name the whole mesh, so tracing and differentiation must happen under it. A
task has only its stage's devices. So each equation is bound again there, with all axes Auto: types
with Explicit axes become constraints, and `shard_map`s and inner jaxprs are rebuilt.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jipu import compat
from jipu.ir.convert import called_jaxpr, with_type
from jipu.ir.signature import CUSTOM_RULES
from jipu.mesh.grid import Sizes, names_in, partition_spec, spec_of, tracing_on
from jipu.options import REPLICA_AXIS, STAGE_AXIS

_OWN_AXES = (STAGE_AXIS, REPLICA_AXIS)
# These change only a value's sharding or varying-axes type, which is not checked again.
_MERE_TYPES = ("pvary", "reshard", "mesh_cast")


def rebound(jaxpr: Jaxpr) -> Callable[..., list[Any]]:
    """Returns a function that evaluates an open or closed `jaxpr` under the current mesh."""
    return functools.partial(_evaluate, compat.closed(jaxpr))


def _evaluate(closed: Jaxpr, *args: Any) -> list[Any]:
    jaxpr, mesh = closed.jaxpr, jax.sharding.get_abstract_mesh()
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

    def read(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return values[atom]
        return with_type(np.asarray(atom.val, atom.aval.dtype), atom.aval)  # type: ignore[arg-type]

    for eqn in jaxpr.eqns:
        stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)
        with source, eqn.ctx.manager, tracing_on(mesh):
            results = _apply(eqn, list(map(read, eqn.invars)))
            for var, result in zip(eqn.outvars, results, strict=True):
                sharding = var.aval.sharding
                is_typed = AxisType.Explicit in sharding.mesh.axis_types
                values[var] = (
                    _pinned(result, sharding.spec, sharding.mesh.auto_axes) if is_typed else result
                )
    return list(map(read, jaxpr.outvars))


def _apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name == "shard_map":
        return _shard_map(eqn, args)
    if name == "sharding_constraint":
        return [_pinned(args[0], params["sharding"].spec)]
    if name in _MERE_TYPES:
        return args
    if name in ("psum", "psum_invariant"):
        return _psum(eqn, args)
    if name == "all_gather_invariant":
        axis, tiled = params["all_gather_dimension"], params["tiled"]
        return jax.lax.all_gather(args, params["axis_name"], axis=axis, tiled=tiled)
    if eqn.primitive in CUSTOM_RULES or called_jaxpr(eqn) is not None:
        return rebound(next(compat.inner_jaxprs(params)))(*args)  # nothing differentiates it now
    if eqn.primitive is primitives.remat_p:
        is_guarded = params["differentiated"] and params["prevent_cse"]
        return rebound(params["jaxpr"])(
            *(jax.lax.optimization_barrier(args) if is_guarded else args)
        )
    if name != "pallas_call":
        params = {key: _parameter(value) for key, value in params.items()}
    results = eqn.primitive.bind(*args, **params)
    return results if eqn.primitive.multiple_results else [results]


def _parameter(value: Any) -> Any:
    if isinstance(value, NamedSharding):
        return None
    if type(value) is tuple:
        return tuple(map(_parameter, value))
    if not compat.is_jaxpr(value):
        return value
    closed = compat.closed(value)
    types = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in closed.in_avals)
    again = jax.make_jaxpr(rebound(closed))(*types)
    return again if closed is value else again.jaxpr


def _shard_map(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    mesh, params = jax.sharding.get_abstract_mesh(), eqn.params
    names = params["newly_manual_axes"].intersection(mesh.auto_axes).difference(_OWN_AXES)
    body, sizes = rebound(params["jaxpr"]), params["mesh"].shape
    in_specs, out_specs = (
        tuple(partition_spec(spec_of(spec, names)) for spec in params[key])
        for key in ("in_specs", "out_specs")
    )
    mapped = (
        jax.shard_map(
            lambda *shards: tuple(body(*shards)),
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=names,
            check_vma=False,
        )
        if names
        else body
    )
    pairs = zip(args, params["in_specs"], strict=True)
    results = mapped(*(_with_copies(x, spec, sizes, present=False) for x, spec in pairs))
    pairs = zip(results, params["out_specs"], strict=True)
    return [_with_copies(x, spec, sizes, present=True) for x, spec in pairs]


def _with_copies(value: Any, spec: PartitionSpec, sizes: Sizes, present: bool) -> Any:
    """Adds or drops the copies of `value` along the stage and replica axes.

    The model never names those, but JAX's derivative of an unchecked `shard_map` names all axes.
    """
    for axis, names in enumerate(map(names_in, spec)):
        if not set(names).isdisjoint(_OWN_AXES):
            every = [sizes[name] for name in names]
            one = [1 if name in _OWN_AXES else sizes[name] for name in names]
            before, after = value.shape[:axis], value.shape[axis + 1 :]
            parts = value.reshape(*before, *(one if present else every), -1, *after)
            if present:
                parts = jnp.broadcast_to(parts, (*before, *every, *parts.shape[axis + len(one) :]))
            else:
                parts = parts[(slice(None),) * axis + tuple(map(slice, one))]
            value = parts.reshape(*before, -1, *after)
    return value


def _psum(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    axes, sizes = eqn.params["axes"], eqn.outvars[0].aval.sharding.mesh.shape
    kept = tuple(axis for axis in axes if axis not in _OWN_AXES)
    sums = jax.lax.psum(args, kept, axis_index_groups=eqn.params.get("axis_index_groups"))
    copies = math.prod(sizes[axis] for axis in axes if axis in _OWN_AXES)
    return sums if copies == 1 else [each * copies for each in sums]


def _pinned(value: Any, spec: PartitionSpec, open_axes: Sequence[str] = ()) -> Any:
    """Constrains `value` to `spec`. A mesh axis that `spec` cannot name is left to XLA."""
    auto = set(jax.sharding.get_abstract_mesh().auto_axes)
    if auto.issubset(_OWN_AXES) or not np.ndim(value):
        return value
    is_open = bool(auto.intersection((STAGE_AXIS, *open_axes)))
    entries = [
        tuple(name for name in names_in(entry) if name in auto)
        or (
            PartitionSpec.UNCONSTRAINED if is_open or entry is PartitionSpec.UNCONSTRAINED else None
        )
        for entry in (*spec, *[None] * (np.ndim(value) - len(spec)))
    ]
    return jax.lax.with_sharding_constraint(value, PartitionSpec(*entries))
