"""Refuses equations that cannot be pipelined."""

from __future__ import annotations

import jax
from jax.extend.core import JaxprEqn, primitives

from jipu.errors import Error, refusal
from jipu.ir.ops import Origin, Stage
from jipu.trace.loop_primitive import loop_p
from jipu.trace.rules import is_custom_rule


def cannot_split(eqn: JaxprEqn, stages: set[Stage], origin: Origin) -> Error:
    if is_custom_rule(eqn):
        thing, fix = "function with a custom derivative", "give each stage a function of its own"
    elif eqn.primitive is primitives.while_p:
        thing, fix = "while_loop", "use lax.scan or a Python loop"
    elif eqn.primitive is primitives.cond_p:
        thing, fix = "cond", "give each stage a cond of its own, or use jnp.where"
    elif eqn.primitive is loop_p:
        thing, fix = "micro-batch loop inside another", "use a single loop"
    else:
        thing, fix = eqn.primitive.name, "give each stage one of its own"
    return refusal(
        f"A {thing} cannot be split, but this one spans {' and '.join(map(str, sorted(stages)))}.",
        f"Keep it inside one stage, or {fix}.",
        origin.source,
    )


def check_supported(eqn: JaxprEqn, origin: Origin) -> None:
    if eqn.primitive.name in ("shard_map", "sharding_constraint"):
        raise refusal(
            f"A {eqn.primitive.name} chooses devices, which under jipu.jit the stages do.",
            "Remove it; for data parallelism, use Options(replicas=...).",
            origin.source,
        )
    if any(not isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars)):
        raise refusal(
            f"{eqn.primitive.name} works on a mutable Ref or a token, which cannot be pipelined.",
            "Pass arrays in and return their new values.",
            origin.source,
        )
