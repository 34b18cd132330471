"""Lets a model's `shard_map` name the mesh axis "stage", which a stage's own devices do not have.

Its body was traced for one shard along that axis. So it is called once for each such shard, with
that shard copied along the axis. `mesh/rebind.py` relies on the copies being equal, and drops them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.sharding import PartitionSpec

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.nested import map_code
from jipu.frontend.rules import is_custom_rule
from jipu.ir.convert import struct
from jipu.ir.ops import Origin, nested_eqns
from jipu.mesh.grid import Sizes, check_reduced, names_in
from jipu.options import STAGE_AXIS


def with_stage_axis_unused(jaxpr: Jaxpr) -> Jaxpr:
    """Rewrites `jaxpr` so that no `shard_map` has different shards along the axis "stage"."""
    if not any(_splits_stages(inner) for eqn in jaxpr.eqns for inner in nested_eqns(eqn)):
        return jaxpr
    return compat.with_code(jaxpr, eqns=list(map(_equation, jaxpr.eqns)))


def _splits_stages(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "shard_map" or eqn.params["mesh"].shape.get(STAGE_AXIS, 1) == 1:
        return False
    specs = map(check_reduced, (*eqn.params["in_specs"], *eqn.params["out_specs"]))
    return any(STAGE_AXIS in names_in(entry) for spec in specs for entry in spec)


def _equation(eqn: JaxprEqn) -> JaxprEqn:
    if is_custom_rule(eqn) and any(map(_splits_stages, nested_eqns(eqn))):
        raise refusal(
            'A shard_map inside a custom derivative names the mesh axis "stage".',
            "Leave that axis out of its specs, or put the custom derivative inside the shard_map.",
            Origin(traceback=eqn.source_info.traceback).source,
        )
    if not _splits_stages(eqn):
        return map_code(eqn, with_stage_axis_unused)
    inputs, sizes = [Var(atom.aval) for atom in eqn.invars], eqn.params["mesh"].shape
    bare = eqn.source_info.replace(name_stack=source_info_util.new_name_stack())
    alone = compat.make_jaxpr(inputs, [eqn.replace(invars=inputs, source_info=bare)], eqn.outvars)

    def in_turn(*args: Any) -> list[Any]:
        results = []
        for index in range(sizes[STAGE_AXIS]):
            change = functools.partial(_copies_of, index)
            pairs = zip(args, eqn.params["in_specs"], strict=True)
            results.append(
                core.jaxpr_as_fun(alone)(
                    *(_by_shard(change, [x], spec, sizes) for x, spec in pairs)
                )
            )
        each = zip(zip(*results, strict=True), eqn.params["out_specs"], strict=True)
        return [_by_shard(_one_of_each, values, spec, sizes) for values, spec in each]

    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(jax.jit(in_turn))(*(struct(var.aval) for var in inputs)).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def _copies_of(index: int, shards: Sequence[jax.Array]) -> jax.Array:
    return jnp.broadcast_to(shards[0][index], shards[0].shape)


def _one_of_each(shards: Sequence[jax.Array]) -> jax.Array:
    """Takes the mean of each result's copies, so that their cotangents are equal too."""
    return jnp.stack([x.mean(0) if jnp.issubdtype(x.dtype, jnp.inexact) else x[0] for x in shards])


def _by_shard(
    change: Callable[..., jax.Array], values: Sequence[Any], spec: PartitionSpec, sizes: Sizes
) -> Any:
    """Applies `change` to `values`, seen with a first axis that counts the shards of "stage"."""
    axis = next((i for i, entry in enumerate(spec) if STAGE_AXIS in names_in(entry)), None)
    if axis is None:
        return values[0]
    shape, names = values[0].shape, names_in(spec[axis])
    split = (*shape[:axis], *(sizes[name] for name in names), -1, *shape[axis + 1 :])
    at = axis + names.index(STAGE_AXIS)

    def changed(*values: jax.Array) -> jax.Array:
        shards = change([jnp.moveaxis(x.reshape(split), at, 0) for x in values])
        return jnp.moveaxis(shards, 0, at).reshape(shape)

    if jax.sharding.get_abstract_mesh().explicit_axes:
        own = jax.typeof(values[0]).sharding.spec
        return jax.sharding.auto_axes(changed, out_sharding=own)(*values)
    return changed(*values)
