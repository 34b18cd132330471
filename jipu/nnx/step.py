"""Passes NNX objects to a jitted step as bare arrays, and writes the updates back to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jipu.api.adapter import Adapter, Arguments
from jipu.api.jit import Jitted
from jipu.api.meshes import FoundLater
from jipu.api.selection import split_static
from jipu.api.step_cache import StepCache
from jipu.errors import refusal
from jipu.frontend.module_scopes import Unscoped
from jipu.options import Options
from jipu.run.collectives import move


def is_object(value: Any) -> bool:
    return isinstance(value, nnx.Variable) or nnx.graphlib.is_graph_node(value)


class _Flat(Unscoped):
    """Represents an NNX object as a pytree of bare arrays, which is the cheapest form to pass.

    Paths are only for messages and reports, so they are found when asked for.
    """

    def __init__(self, graph: Any, values: Any, paths: Any = None) -> None:
        self.graph = graph
        self.values = values
        self.paths: Callable[[], Sequence[tuple[Any, Any]]] | None = paths  # with its variable

    def with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        paths = [at for at, _ in self.paths()] if self.paths else zip(range(len(self.values)))
        keys = (jax.tree_util.GetAttrKey(".".join(map(str, path)) or "value") for path in paths)
        return list(zip(keys, self.values, strict=True)), self.graph


jax.tree_util.register_pytree_with_keys(
    _Flat, _Flat.with_keys, _Flat, lambda flat: (flat.values, flat.graph)
)


def _flattened(tree: Any, tag: Any) -> tuple[Any, list[Any]]:
    """Returns `tree` with a `_Flat` for each object, and the nodes and variables in those objects.

    Anything that several objects share is stored in the first of them.
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_object(leaf)}
    paths: dict[int, Any] = {}

    def paths_of(i: int) -> Any:
        if not paths:
            with nnx.split_context() as context:
                paths.update((j, list(context.flatten(x)[1])) for j, x in objects.items())
        return paths[i]

    with nnx.split_context(tag) as context:
        for i, each in objects.items():
            graph, values = context.flatten(each, with_paths=False)
            leaves[i] = _Flat(graph, values, functools.partial(paths_of, i))
        return structure.unflatten(leaves), list(context.ref_index)


def _variables(references: Sequence[Any]) -> list[nnx.Variable[Any]]:
    return [each for each in references if isinstance(each, nnx.Variable)]


def _restored(tree: Any, tag: Any, is_inner: bool) -> Any:
    """Undoes `_flattened`. Outside the step, this updates the objects that went in."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, _Flat))
    with nnx.merge_context(tag, is_inner) as context:
        return structure.unflatten(
            [context.unflatten(x.graph, list(x.values)) if type(x) is _Flat else x for x in leaves]
        )


class NnxJitted(Adapter):
    """Wraps a function for `jipu.nnx.jit`."""

    def __init__(self, function: Callable[..., Any], options: Options, settings: Any) -> None:
        super().__init__(function, options, settings)
        donated, self._static, in_shardings, out_shardings, compiler_options = settings
        traced: list[Any] = []  # `out_shardings` for the arrays of the latest trace

        @functools.wraps(function, updated=())
        def on_arrays(*args: Any, **kwargs: Any) -> Any:
            restore = functools.partial(_restored, tag=self, is_inner=True)
            args, kwargs = self._each_traced(restore, (args, kwargs))
            moving, keywords, _ = split_static(self._static, args, kwargs)
            objects = objects_in((moving, keywords))
            before, held_before = _flattened(objects, None)
            result = function(*args, **kwargs)
            after, held = _flattened(objects, None)
            # If only the variables' values are new, a call need not build the objects again.
            if (
                [flat.graph for flat in before] == [flat.graph for flat in after]
                and list(map(id, held_before)) == list(map(id, held))
                and len(_variables(held)) == sum(len(flat.values) for flat in after)
                and not objects_in(result)
            ):
                results = [_Flat(None, flat.values) for flat in after], result
            else:
                results = _flattened((objects, result), self)[0]
            traced[:] = [(None, _by_array("out_shardings", out_shardings, results[1]))]
            return results

        given = None if in_shardings is None else FoundLater(_for_arguments, in_shardings, {})
        wanted = None if out_shardings is None else FoundLater(lambda _: traced.pop())
        self._step: Jitted = Jitted(
            StepCache(on_arrays, options, donated, self._static, wanted, given, compiler_options)
        )

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._each_traced(nnx.clone, (args, kwargs))
        return super().eval_shape(*args, **kwargs)

    def __repr__(self) -> str:
        return f"jipu.nnx.jit({self._function!r})"

    def _jitted(self, arguments: Arguments) -> Jitted:
        return self._step

    def _with_arrays(
        self, use: Callable[..., Any], arguments: Arguments, restore: bool, static: bool = True
    ) -> Any:
        held: list[Any] = []

        def flatten(tree: Any) -> Any:
            tree, held[:] = _flattened(tree, self)
            return tree

        with nnx.update_context(self):
            args, kwargs = self._each_traced(flatten, arguments) if static else flatten(arguments)
            results = use(*args, **kwargs)
            if not restore:
                return results
            objects, result = results
            if not objects or objects[0].graph is not None:
                restored = _restored(results, self, is_inner=False)
                _gather_metrics(each for _, each in nnx.iter_graph(objects_in(restored)))
                return restored[1]
        values = (value for flat in objects for value in flat.values)
        for variable, value in zip(_variables(held), values, strict=True):
            variable.set_raw_value(value)
        _gather_metrics(held)
        return result

    def _shown(self, shardings: Any) -> Any:
        objects = _restored(shardings, None, is_inner=True)
        states = lambda x: nnx.state(x) if is_object(x) else x  # noqa: E731
        return jax.tree.map(states, objects, is_leaf=is_object)

    def _each_traced(self, change: Callable[[Any], Any], arguments: Arguments) -> Arguments:
        """Applies `change` once, to all the arguments that are not static."""
        (args, kwargs), static = arguments, self._static
        if not static.positions and not static.names:
            return change(arguments)
        fixed = {i: args[i] for i in static.within(len(args))}
        named = {name: kwargs[name] for name in static.names if name in kwargs}
        args = tuple(None if i in fixed else arg for i, arg in enumerate(args))
        args, kwargs = change((args, kwargs | dict.fromkeys(named)))
        return tuple(fixed.get(i, arg) for i, arg in enumerate(args)), kwargs | named


def _for_arguments(in_shardings: Any, known: dict[Any, Any], args: tuple[Any, ...]) -> Any:
    if (structure := jax.tree.structure(args)) not in known:
        prefix = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
        known[structure] = _by_array("in_shardings", prefix, args)
    return known[structure]


def _by_array(name: str, shardings: Any, values: Any) -> Any:
    """Returns the option `name`, `shardings`, as a prefix of `values`, whose objects are flat."""

    def spread(entry: Any, tree: Any) -> Any:
        if isinstance(entry, nnx.State):
            pairs = nnx.to_flat_state(entry)
            specs = {path: x.get_raw_value() if is_object(x) else x for path, x in pairs}
            find = lambda path, _: specs.get(path)  # noqa: E731
        elif isinstance(entry, nnx.StateSharding):
            find = entry.map_prefix
        else:
            return entry
        if not isinstance(tree, _Flat) or tree.paths is None:
            raise refusal(
                f"{name} has an nnx.{type(entry).__name__} for what is not an NNX object.",
                "Give a PartitionSpec, a sharding or None there.",
            )
        return _Flat(tree.graph, [find(*pair) for pair in tree.paths()])

    is_entry = lambda x: x is None or isinstance(x, nnx.State | nnx.StateSharding)  # noqa: E731
    try:
        return jax.tree.map(spread, shardings, values, is_leaf=is_entry)
    except ValueError as error:
        noun = "result" if name == "out_shardings" else "argument"
        raise refusal(
            f"{name} is not a prefix of the {noun}s: {error!s:.200}",
            f"Give an entry for each {noun}, except static and keyword arguments.",
        ) from None


def objects_in(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=is_object) if is_object(leaf)]


def _gather_metrics(references: Iterable[Any]) -> None:
    """Moves all metric state to the same devices, since `.compute()` runs outside the step."""
    found = [each for each in references if isinstance(each, nnx.metrics.MetricState)]
    values = [variable.get_raw_value() for variable in found]
    if all(map(_is_concrete, values)) and len({x.sharding for x in values}) > 1:
        first = min(values, key=jnp.ndim).sharding  # a scalar's sharding suits any shape
        for variable, value in zip(found, move(values, [first] * len(values)), strict=True):
            variable.set_raw_value(value)


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
