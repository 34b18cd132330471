"""Refuses equations that cannot be pipelined."""

from __future__ import annotations

import jax
from jax.extend.core import JaxprEqn, primitives

from jipu.errors import Error, refusal
from jipu.frontend.loop_primitive import loop_p
from jipu.frontend.rules import is_custom_rule
from jipu.ir.ops import Origin, Stage, nested_eqns
from jipu.mesh.grid import check_reduced, names_in
from jipu.options import MOST_UNROLLED_OPS, REPLICA_AXIS, STAGE_AXIS


def cannot_split(eqn: JaxprEqn, stages: set[Stage], origin: Origin) -> Error:
    if is_custom_rule(eqn):
        thing, fix = "function with a custom derivative", "give each stage a function of its own"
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


def check_unrollable(length: int, ops: int, why: str, fix: str, origin: Origin) -> None:
    """Refuses to unroll a scan of `length` iterations of `ops` ops if planning would take hours."""
    if length * ops > MOST_UNROLLED_OPS:
        raise refusal(
            f"A scan of {length:,} iterations must be unrolled, since {why}. That makes "
            f"{length * ops:,} ops, and jipu's limit is {MOST_UNROLLED_OPS:,}.",
            fix,
            origin.source,
        )


def check_supported(eqn: JaxprEqn, origin: Origin) -> None:
    """Refuses an equation that no stage could run."""
    if eqn.primitive.name in ("shard_map", "sharding_constraint", "reshard"):
        _check_sharding(eqn, origin)
    if any(not isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars)):
        raise refusal(
            f"{eqn.primitive.name} works on a mutable Ref or a token, which cannot be pipelined.",
            "Pass arrays in and return their new values.",
            origin.source,
        )
    for var in eqn.outvars:
        check_reduced(var.aval.sharding.spec, origin)


def _check_sharding(eqn: JaxprEqn, origin: Origin) -> None:
    name, params, mesh = eqn.primitive.name, eqn.params, jax.sharding.get_abstract_mesh()
    sharding = params.get("sharding", params.get("dst_sharding"))
    own = params.get("mesh", getattr(sharding, "mesh", None))
    if mesh.empty and name == "reshard":
        return
    if mesh.empty or own is None or dict(own.shape) != dict(mesh.shape):
        raise refusal(
            f"A {name} chooses devices of its own, which under jipu.jit the stages do.",
            'Give its mesh an axis "stage", and pass that mesh as Options(mesh=...).',
            origin.source,
        )
    specs = (sharding.spec,) if sharding else (*params["in_specs"], *params["out_specs"])
    for spec in specs:
        check_reduced(spec, origin)
    named = {axis for spec in specs for entry in spec for axis in names_in(entry)} - {STAGE_AXIS}
    for inner in (inner for inner in nested_eqns(eqn) if inner.primitive.name != "pvary"):
        named.update(names_in(inner.params.get("axis_name", inner.params.get("axes"))))
    for axis in sorted(named & {STAGE_AXIS, REPLICA_AXIS}):
        use = "has a collective over" if axis == STAGE_AXIS else "names"
        raise refusal(
            f"A {name} {use} the mesh axis {axis!r}, which is not the model's to use.",
            'Name only the other axes. Marks place the stages, and an axis "data" splits a batch.',
            origin.source,
        )
