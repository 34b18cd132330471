"""Keeps the NaNs in a maximum or minimum over an array that jipu itself has sharded.

XLA combines the shards' results with an all-reduce, which drops a NaN. So a guard against NaNs
would pass. The op is therefore applied a second time, to flags that say where the NaNs are.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from jipu import compat
from jipu.frontend.nested import map_code
from jipu.ir.convert import traced, with_type
from jipu.ir.ops import Node, Op, Operation, Region, is_outer_loop

# For each primitive, the flag that wins over 0.
_FLAGS = {
    kind + name: flag
    for kind in ("reduce_", "scatter_", "scatter-")
    for name, flag in (("max", 1), ("min", -1))
}


def with_nans_kept(region: Region, has_replicas: bool) -> Region:
    """Guards the outer ops that several IPUs or replicas run together, each on its shard."""

    def guarded(node: Node) -> Node:
        if is_outer_loop(node):
            return node.map_body(lambda body: with_nans_kept(body, has_replicas))
        if not (isinstance(node, Op) and (has_replicas or (node.stage and node.stage.group))):
            return node
        eqn = _guarded(node.operation.eqn)
        return node if eqn is node.operation.eqn else replace(node, operation=Operation(eqn))

    return replace(region, ops=tuple(map(guarded, region.ops)))


def _guarded(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name not in _FLAGS or not _is_float(eqn.outvars[0].aval):
        return map_code(eqn, _guarded_code)
    (call,) = traced(_as_call, eqn, eqn.invars).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def _guarded_code(jaxpr: Jaxpr) -> Jaxpr:
    old = compat.closed(jaxpr).jaxpr.eqns
    new = list(map(_guarded, old))
    is_same = all(one is other for one, other in zip(old, new, strict=True))
    return jaxpr if is_same else compat.with_code(jaxpr, eqns=new)


def _as_call(eqn: JaxprEqn, *operands: Any) -> Any:
    apply, flag = functools.partial(eqn.primitive.bind, **eqn.params), _FLAGS[eqn.primitive.name]

    def keeping_nans(*args: Any) -> Any:
        flags = (jnp.isnan(x).astype(x.dtype) * flag if _is_float(x) else x for x in args)
        result = jnp.where(apply(*flags) == flag, jnp.nan, apply(*args))
        return with_type(result, eqn.outvars[0].aval)

    return jax.jit(keeping_nans)(*operands)


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)
