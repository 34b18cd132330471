"""Converts a call's mesh and shardings to the specs and IPUs that a plan is made for."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from jipu.api.signature import LeafType
from jipu.errors import refusal
from jipu.frontend.arguments import leaf_names, spread_prefix
from jipu.frontend.step import Step
from jipu.ir.ops import Atom, dependents, pipelines, variables
from jipu.mesh.grid import (
    Spec,
    check_reduced,
    grid_of,
    inner_axes,
    names_in,
    padded,
    partition_spec,
    parts_in,
    spec_of,
)
from jipu.options import REPLICA_AXIS, STAGE_AXIS, Options
from jipu.passes.partition.dead_code import eliminate_dead_code
from jipu.passes.partition.roles import argument_roles
from jipu.plan.types import Plan

_SMALL_RESULT = 1024  # elements


class FoundLater(functools.partial[Any]):
    """Marks shardings that are a function of the positional arguments, or of the results."""


def with_current_mesh(options: Options) -> Options:
    """Returns `options`, with the mesh that `jax.set_mesh` has set if they name none."""
    if options.mesh is not None or (abstract := jax.sharding.get_abstract_mesh()).empty:
        return options
    concrete = jax.sharding.get_mesh()
    return _on_mesh(options, abstract if concrete.empty else concrete)


@functools.lru_cache(maxsize=64)
def _on_mesh(options: Options, mesh: Mesh | AbstractMesh) -> Options:
    return replace(options, mesh=mesh)


def argument_shardings(
    in_shardings: Any,
    args: tuple[Any, ...],
    leaves: Sequence[Any],
    mesh: Mesh | AbstractMesh | None,
) -> list[Any]:
    """Returns each leaf's entry in `in_shardings`, else its own `NamedSharding`, else None."""
    if mesh is None:
        if in_shardings is not None:
            raise refusal(
                "in_shardings is given, but there is no mesh.",
                'Give Options(mesh=...) with an axis "stage". Or leave in_shardings out: marks '
                "place the arguments, and .compile(*args).input_shardings says where.",
            )
        return []
    owns = (getattr(leaf, "sharding", None) for leaf in leaves)
    shardings: list[Any] = [own if isinstance(own, NamedSharding) else None for own in owns]
    if in_shardings is not None:
        prefix = in_shardings(args) if isinstance(in_shardings, FoundLater) else in_shardings
        prefix = tuple(prefix) if isinstance(prefix, list) else prefix
        for position, given in enumerate(spread_prefix("in_shardings", prefix, args)):
            if not isinstance(given, Sharding | PartitionSpec | None):
                raise refusal(
                    f"in_shardings holds {given!r}.", "Give a PartitionSpec, a sharding or None."
                )
            shardings[position] = shardings[position] if given is None else given
    return shardings


def inner_specs(shardings: Sequence[Any], mesh: Mesh | AbstractMesh) -> tuple[Spec, ...]:
    """Returns the specs on the axes that shard a micro-batch. The stages decide the other axes."""
    axes = tuple(inner_axes(mesh))
    return tuple([_spec_on(_partition_of(sharding), axes) for sharding in shardings])


def explicit_specs(shardings: Sequence[Any], mesh: Mesh | AbstractMesh | None) -> tuple[Spec, ...]:
    """Returns `inner_specs` on only the Explicit axes, which are all that a trace depends on."""
    axes = tuple(name for name in inner_axes(mesh) if mesh and name in mesh.explicit_axes)
    return tuple([_spec_on(_partition_of(x), axes) if axes else () for x in shardings])


_spec_on = functools.lru_cache(maxsize=1024)(spec_of)


def _partition_of(sharding: Any) -> PartitionSpec:
    is_bare = isinstance(sharding, PartitionSpec)
    return sharding if is_bare else getattr(sharding, "spec", PartitionSpec())


def in_host_memory(leaves: Sequence[Any]) -> frozenset[int]:
    """Returns the positions of the arrays that are in pinned host memory."""
    kinds = (getattr(getattr(leaf, "sharding", None), "memory_kind", None) for leaf in leaves)
    return frozenset(i for i, kind in enumerate(kinds) if kind == "pinned_host")


def check_divides(
    name: str, shape: tuple[int, ...], sharding: Any, mesh: Mesh | AbstractMesh
) -> None:
    """Raises unless `sharding` splits `shape` evenly on `mesh`.

    An axis that only the sharding's own mesh has is allowed, since the array is simply moved.
    """
    partition = check_reduced(_partition_of(sharding))
    named = [axis for entry in partition for axis in names_in(entry)]
    for axis in named if partition is sharding else ():
        if axis not in mesh.shape or named.count(axis) > 1:
            raise refusal(
                f"{name} cannot be split as {partition}.",
                f"Name each of the mesh's axes at most once: {', '.join(map(repr, mesh.shape))}.",
            )
    own = zip(shape, spec_of(partition, inner_axes(mesh)), strict=False)
    if len(partition) > len(shape) or any(n % parts_in(axes, mesh.shape) for n, axes in own):
        raise refusal(
            f"{name}, of shape {shape}, cannot be split as {partition} on the mesh "
            f"{dict(mesh.shape)}.",
            "Give it a spec whose mesh axes divide its own, or pad it.",
        )


def traced_types(
    leaves: Sequence[LeafType], explicit: Sequence[Spec], mesh: Mesh | AbstractMesh | None
) -> list[jax.ShapeDtypeStruct]:
    """Returns the arguments' types for tracing. Only Explicit mesh axes are part of a type."""
    types = [jax.ShapeDtypeStruct(*leaf[:2], weak_type=leaf[2]) for leaf in leaves]
    if mesh is None:
        return types
    specs = (partition_spec(padded(spec, x.ndim)) for x, spec in zip(types, explicit, strict=True))
    shardings = (NamedSharding(mesh.abstract_mesh, spec) for spec in specs)
    return [x.update(sharding=sharding) for x, sharding in zip(types, shardings, strict=True)]


def with_state_like_weights(step: Step, specs: tuple[Spec, ...]) -> tuple[Spec, ...]:
    """Gives optimizer state that has no spec the spec of its weight.

    That is the weight of the same shape whose path shares the longest suffix with the state's.
    """
    if not any(specs):
        return specs
    roles, _ = argument_roles(replace(step, region=eliminate_dead_code(step.region)))
    weights = defaultdict(list)
    for var, name, spec in zip(step.arguments, step.names, specs, strict=True):
        if roles[var] == "weight":
            weights[var.aval.shape].append((name[::-1], spec))

    def likeliest(shape: tuple[int, ...], backwards: str) -> Spec:
        ends = ((len(os.path.commonprefix([x, backwards])), spec) for x, spec in weights[shape])  # noqa: RUF071
        return max(ends, default=(0, ()))[1]

    return tuple(
        spec if spec or roles[var] != "state" else likeliest(var.aval.shape, name[::-1])
        for var, name, spec in zip(step.arguments, step.names, specs, strict=True)
    )


def result_shardings(out_shardings: Any, step: Step, options: Options) -> Sequence[Any] | None:
    """Returns an entry of `out_shardings` for each result, after checking that it fits."""
    if out_shardings is None:
        return None
    results = step.out_tree.unflatten(range(step.out_tree.num_leaves))
    prefix = out_shardings(results) if isinstance(out_shardings, FoundLater) else out_shardings
    shardings = list(spread_prefix("out_shardings", prefix, results))
    mesh, names = options.mesh, leaf_names({"result": results})
    for position, (name, atom) in enumerate(zip(names, step.region.outputs, strict=True)):
        if mesh is not None and isinstance(given := shardings[position], PartitionSpec):
            check_divides(name, atom.aval.shape, given, mesh)
            if spec_of(given, (STAGE_AXIS, REPLICA_AXIS)):
                shardings[position] = NamedSharding(mesh, given)
                _check_sharding(name, atom.aval.shape, shardings[position])
        elif shardings[position] is not None:
            _check_sharding(name, atom.aval.shape, shardings[position])
    return shardings


def with_small_results_everywhere(
    shardings: Sequence[Any] | None, step: Step, plan: Plan, options: Options
) -> Sequence[Any] | None:
    """Returns `shardings`, with the user's whole mesh for each small result that has none.

    Under `jax.set_mesh`, JAX refuses to compute with an array that is on a part of the mesh.
    Weights, and what is like them or is updated with them, stay on their stages at any size.
    """
    if not isinstance(options.mesh, Mesh):
        return shardings
    weights = {buffer.aval.shape for buffer in plan.arguments if buffer.role == "weight"}
    loops = pipelines(step.region.ops)
    gradients = [result.output for loop in loops for result in loop.results if result.is_gradient]
    updates = dependents(step.region.ops, gradients)

    def is_small(atom: Atom, slot: int) -> bool:
        aval, buffer = atom.aval, plan.buffers[slot]
        is_state = buffer.role == "state" and not updates.isdisjoint(variables([atom]))
        is_placed = buffer.placement.spec or buffer.placement.memory != "device"
        stays = aval.shape in weights or is_state or is_placed or aval.size > _SMALL_RESULT
        return aval.dtype != jax.dtypes.float0 and not (aval.shape and stays)

    everywhere = NamedSharding(options.mesh, PartitionSpec())
    given = shardings or [None] * len(plan.results)
    results = zip(given, step.region.outputs, plan.results, strict=True)
    return [own or (everywhere if is_small(atom, slot) else None) for own, atom, slot in results]


def _check_sharding(name: str, shape: tuple[int, ...], sharding: Any) -> None:
    if not isinstance(sharding, Sharding):
        raise refusal(
            f"out_shardings holds {sharding!r}.",
            "Give shardings, such as those in an Executable's input_shardings.",
        )
    try:
        sharding.shard_shape(shape)
        fits = len(_partition_of(sharding)) <= len(shape)
    except (ValueError, IndexError, AssertionError):
        fits = False
    if not fits:
        raise refusal(
            f"out_shardings cannot split {name}, of shape {shape}, as {sharding}.",
            "Give that result a sharding that divides its axes, or None.",
        )


def result_specs(shardings: Sequence[Any], options: Options) -> Mapping[int, Spec]:
    """Returns the spec of each result that has a sharding, including the stage axis."""
    sizes = inner_axes(options.mesh)

    def axes_of(sharding: Any) -> list[str]:
        own = getattr(sharding, "mesh", options.mesh)
        return [STAGE_AXIS, *(name for name, size in sizes.items() if own.shape.get(name) == size)]  # type: ignore[union-attr]

    given = ((position, each) for position, each in enumerate(shardings) if each is not None)
    return {position: spec_of(_partition_of(each), axes_of(each)) for position, each in given}


@functools.lru_cache(maxsize=1024)
def ipus_holding(sharding: Any, options: Options) -> tuple[int, ...]:
    """Returns the IPUs that `sharding` spans if it uses the stage axis, or else its first IPU.

    The tuple is empty if it names no IPU.
    """
    mesh, partition = getattr(sharding, "mesh", None), _partition_of(sharding)
    is_stack = bool(spec_of(partition, (STAGE_AXIS,)))
    if isinstance(mesh, AbstractMesh):
        return tuple(range(mesh.shape[STAGE_AXIS])) if is_stack else ()
    grid, order = grid_of(options.mesh), jax.devices()
    if not isinstance(sharding, Sharding) or (grid and not grid.devices):
        return ()
    each = mesh.shape.get(REPLICA_AXIS, 1) if mesh and options.replicas > 1 else 1
    if grid and grid.devices:
        order = [order[number] for number in grid.devices]
        each = len(order) // grid.stages
    devices = list(mesh.devices.flat if mesh else sharding.device_set)
    if not set(devices).issubset(order):
        return ()
    ipus = tuple(dict.fromkeys(order.index(device) // each for device in devices))
    return ipus if is_stack else (min(ipus),)
