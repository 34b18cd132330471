"""Turns one replica's program into the program of all replicas.

Each array that differs by replica has a leading axis for them. A `shard_map` over that axis is
right for every program. But inside it, XLA cannot partition everything over the remaining axes:
it rejects cuDNN's attention, and aborts on a scatter whose indices are split two ways. Such a
program is vectorized with `vmap` instead.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import Mesh, PartitionSpec

from jipu import compat
from jipu.errors import refusal
from jipu.ir.cost import attention_width
from jipu.ir.ops import Origin, inner_code, nested_eqns
from jipu.ir.primitives import KNOWN
from jipu.options import REPLICA_AXIS
from jipu.plan.types import Task

USE_A_DATA_AXIS = (
    'Call it inside a jax.shard_map over the stage\'s axes. Or replace the axis "replica" by an '
    'ordinary one, such as "data", and split the batch over it with in_shardings.'
)
# The primitives whose results `vmap` is known to keep. It would run both branches of a `cond`,
# and it draws other numbers from XLA's generator.
_KEPT_BY_VMAP = KNOWN - {"rng_bit_generator", "ragged_dot_general", "debug_callback", "debug_print"}
_KEPT_BY_VMAP |= {"all_to_all", "axis_index", "ppermute", "reshard", "sharding_constraint"}

Function = Callable[..., Sequence[jax.Array]]


def for_each_replica(
    function: Function, task: Task, replicas: int, varying: Collection[int], mesh: Mesh | None
) -> Function:
    """Returns `task`'s `function` for all replicas. The inputs in `varying` differ by replica."""
    width = mesh.shape.get(REPLICA_AXIS, 1) if mesh else 1

    def in_turn(*args: jax.Array) -> Sequence[jax.Array]:
        def one_replica(_: None, own: dict[int, jax.Array]) -> tuple[None, Sequence[jax.Array]]:
            return None, function(*(own.get(i, arg) for i, arg in enumerate(args)))

        own = {position: args[position] for position in varying}
        if replicas == width:  # XLA takes seconds to fold a loop of one iteration that makes zeros
            return [x[None] for x in one_replica(None, {i: x[0] for i, x in own.items()})[1]]
        return jax.lax.scan(one_replica, None, own, length=replicas // width)[1]

    def side_by_side(*args: jax.Array) -> Sequence[jax.Array]:
        if mesh is not None and _is_vectorized(task, mesh):
            axes = tuple(0 if i in varying else None for i in range(len(args)))
            return jax.vmap(function, axes, axis_size=replicas, spmd_axis_name=REPLICA_AXIS)(*args)
        split, whole = PartitionSpec(REPLICA_AXIS), PartitionSpec()
        return jax.shard_map(
            in_turn,
            mesh=mesh,
            axis_names={REPLICA_AXIS},
            in_specs=tuple(split if i in varying else whole for i in range(len(args))),
            out_specs=split,
            check_vma=False,  # or JAX would add up the replicas' gradients in every task
        )(*args)

    return in_turn if width == 1 else side_by_side


def _is_vectorized(task: Task, mesh: Mesh) -> bool:
    """Tells whether `task` needs `vmap` and allows it. Raises if attention needs it but cannot."""
    inner_axes = sum(size > 1 for name, size in mesh.shape.items() if name != REPLICA_AXIS)
    regions = (part.region for part in task.parts or (task,) if part.region)
    outer = [op.operation.eqn for region in regions for op in region.ops]
    eqns = list(_left_to_xla(outer)) if len(mesh.shape) > 1 else []
    attention = next(filter(attention_width, eqns), None)
    scatters = inner_axes > 1 and any(eqn.primitive.name.startswith("scatter") for eqn in eqns)
    if not (attention or scatters):
        return False
    obstacle = next(filter(None, (_obstacle(e) for eqn in outer for e in nested_eqns(eqn))), None)
    if attention and obstacle:
        raise refusal(
            f"With replicas and other mesh axes, cuDNN's attention cannot have {obstacle}.",
            USE_A_DATA_AXIS,
            Origin("", attention.source_info.traceback).source,
        )
    return not obstacle


def _left_to_xla(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yields the equations and those inside them, except in a `shard_map`."""
    for eqn in eqns:
        if eqn.primitive.name != "shard_map":
            yield eqn
            for jaxpr in inner_code(eqn):
                yield from _left_to_xla(jaxpr.jaxpr.eqns)


def _obstacle(eqn: JaxprEqn) -> str | None:
    name, avals = eqn.primitive.name, [atom.aval for atom in eqn.invars]
    if attention_width(eqn) and "bwd" not in name and any(bias.ndim > 1 for bias in avals[3:4]):
        return "a bias or a mask"  # JAX's rule for `vmap` does not broadcast them
    if any(compat.is_key(aval) and "fry" not in str(aval.dtype) for aval in avals):
        return "random keys other than threefry in its stage"
    is_kept = name != "cond" if inner_code(eqn) else name in _KEPT_BY_VMAP
    return None if is_kept else f"{name} in its stage"
