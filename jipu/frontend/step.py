"""Traces the function given to `jipu.jit`, for one set of argument types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend.core import Var

from jipu.errors import refusal
from jipu.frontend.ahead import with_state_ahead
from jipu.frontend.arguments import merge_static
from jipu.frontend.dtypes import needs_x64
from jipu.frontend.flatten import flatten_jaxpr
from jipu.frontend.loop_primitive import loop_p
from jipu.frontend.module_scopes import module_paths, with_module_scopes
from jipu.frontend.settings import ESTABLISHED_FORMS, Settings
from jipu.frontend.shard_maps import with_stage_axis_unused
from jipu.frontend.token_loops import with_token_loops
from jipu.frontend.updates import Updates
from jipu.ir.ops import Region, dependents, is_pipeline, needed, nested_eqns, variables
from jipu.mesh.grid import Spec
from jipu.options import Options


@dataclass(frozen=True, eq=False)
class Step:
    """Holds a traced function. The region's inputs are its arguments' leaves, then `constants`."""

    region: Region
    constants: dict[Var, Any]
    names: tuple[str, ...]  # of the arguments' leaves
    in_tree: Any  # of `(args, kwargs)`
    out_tree: Any
    settings: Settings  # those that it must be planned and compiled under
    # How arguments are split within a stage, and how results are to be split; both by position.
    in_specs: Mapping[int, Spec] = field(default_factory=dict)
    out_specs: Mapping[int, Spec] = field(default_factory=dict)
    hosted: frozenset[int] = frozenset()  # the arguments that arrive in host memory, and stay there
    local_divisions: tuple[str, ...] = ()  # lines at which `reduce=None` lacks the whole batch

    @property
    def arguments(self) -> tuple[Var, ...]:
        return self.region.inputs[: len(self.names)]


def trace(
    function: Callable[..., Any],
    in_tree: Any,
    leaves: Sequence[jax.ShapeDtypeStruct],
    names: Sequence[str],
    static: Mapping[Any, Any],
    options: Options,
) -> Step:
    """Traces `function` into a `Step`.

    `in_tree` and `leaves` describe the arguments other than the `static` ones, which are keyed by
    position or by keyword.
    """
    keywords = {key: value for key, value in static.items() if isinstance(key, str)}
    static = {key: value for key, value in static.items() if key not in keywords}
    changed: list[int] = []
    updates = Updates()

    @functools.wraps(function, (), ())  # so that JAX's errors name it and its arguments
    def on_leaves(*grouped: Any, **named: Any) -> Any:
        values = jax.tree.leaves((grouped, named))
        args, kwargs = in_tree.unflatten(values)
        held = _plain_leaves((args, kwargs))
        updates.watch((args, kwargs), names)
        results = function(*merge_static(args, static), **kwargs, **keywords)
        updates.note(results)
        replaced = set(map(id, held)).difference(map(id, _plain_leaves((args, kwargs))))
        changed.extend(i for i, value in enumerate(values) if id(value) in replaced)
        return results

    args, kwargs = _grouped(in_tree, leaves)
    make_jaxpr = jax.make_jaxpr(on_leaves, return_shape=True)
    with ESTABLISHED_FORMS.applied():
        jaxpr, results = make_jaxpr(*merge_static(args, dict.fromkeys(static)), **kwargs)
    updates.check(
        jaxpr,
        "For Flax NNX, use jipu.nnx.jit. Otherwise return the new values: like jax.jit, jipu.jit "
        "works on copies of its arguments.",
    )
    settings = ESTABLISHED_FORMS.but(jax_enable_x64=True) if needs_x64(jaxpr) else ESTABLISHED_FORMS
    with settings.applied():
        if any(paths := module_paths(in_tree, names)):
            jaxpr = with_module_scopes(jaxpr, paths)
        region, constants = flatten_jaxpr(with_stage_axis_unused(jaxpr), options)
    if any(isinstance(value, jax.core.Tracer) for value in constants.values()):
        raise refusal(
            "The function given to jipu.jit closes over a traced value.",
            "Make jipu.jit the outermost transformation.",
        )
    if changed:
        _check_update_is_returned(region, {region.inputs[i]: names[i] for i in changed})
    with settings.applied():
        region = with_token_loops(with_state_ahead(region))
    step = Step(region, constants, tuple(names), in_tree, jax.tree.structure(results), settings)
    loops = (e for eqn in jaxpr.eqns for e in nested_eqns(eqn) if e.primitive is loop_p)
    return replace(step, local_divisions=sum((e.params["local_divisions"] for e in loops), ()))


def _grouped(in_tree: Any, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Returns each argument as a leaf or a list of leaves, without building the user's classes."""
    remaining = iter(leaves)

    def group(tree: Any) -> Any:
        own = [next(remaining) for _ in range(tree.num_leaves)]
        return own[0] if len(own) == 1 else own

    positional, keywords = in_tree.children()
    args = [group(tree) for tree in positional.children()]
    return args, dict(zip(keywords.node_data()[1], map(group, keywords.children()), strict=True))


def _plain_leaves(tree: Any) -> list[Any]:
    """Returns what `tree` holds in dicts, lists and tuples. `Updates` watches other objects."""
    return jax.tree.leaves(tree, is_leaf=lambda node: not isinstance(node, dict | list | tuple))


def _check_update_is_returned(region: Region, changed: Mapping[Var, str]) -> None:
    """Refuses a step that updates a dict of weights in place, since it would train nothing."""
    loops = filter(is_pipeline, region.ops)
    gradients = (result.output for loop in loops for result in loop.results if result.is_gradient)
    updates = dependents(region.ops, gradients)
    live = set(needed(region.ops, region.outputs))
    for op in region.ops:
        read = variables(op.inputs)
        if op not in live and not updates.isdisjoint(read) and changed.keys() & read:
            name = next(changed[var] for var in read if var in changed)
            raise refusal(
                f"The function updates {name} in place and does not return it, so the update "
                "would be lost.",
                "Return the new values: like jax.jit, jipu.jit works on copies of its arguments.",
                op.origin.source,
            )
