"""Provides pipelined versions of Flax NNX's `jit` and `value_and_grad`.

Modules are updated in place, as in NNX.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jipu.api.adapter import Adapter, Arguments
from jipu.api.jit import Jitted
from jipu.api.meshes import FoundLater
from jipu.api.selection import select, split_static
from jipu.api.staged import LEFT_OUT_OF_JIT, decorator_or_call
from jipu.errors import refusal
from jipu.frontend.arguments import argument_names, refuse_keywords
from jipu.frontend.looping import MicroBatched
from jipu.frontend.micro_batches import LEFT_OUT_OF_GRAD, as_argnums
from jipu.frontend.module_scopes import Unscoped
from jipu.options import Options
from jipu.run.collectives import move
from jipu.run.compile import CompilerOptions

__all__ = ["jit", "value_and_grad"]

_GRAPH_MODES = dict.fromkeys(
    ("graph", "graph_updates"), "Leave it out: jipu.nnx always works in graph mode, with updates."
)


def jit(
    f: Any = None,
    options: Options | None = None,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    in_shardings: Any = None,
    compiler_options: CompilerOptions | None = None,
    **left_out: Any,
) -> Any:
    """Compiles `f` as `nnx.jit` does, with each stage on its own device.

    What the step changes in its modules, optimizers, metrics and random streams is written back to
    them. All their arrays come back on their stages' devices; donate them to save a copy. The
    arguments that are not listed here are those of `jipu.jit`.

    Args:
        f: A function of NNX objects and arrays.
        options: How to lay it out; see `Options`.
        in_shardings: As in `jipu.jit`. For an object, give one spec, an `nnx.StateSharding`, or an
            `nnx.State` of specs.

    Returns:
        A function that is called as `f` is, with methods such as `report` and `explore`.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> @jipu.nnx.jit
        ... def shift(model):
        ...     model.bias[...] += 1
        >>> shift(model)
        >>> print(model.bias[...])
        [1. 1.]
    """
    placing = {"out_shardings": "Leave it out: each array stays on its stage's devices."}
    _refuse_keywords("jipu.nnx.jit", left_out, LEFT_OUT_OF_JIT | placing)

    def make(function: Callable[..., Any], options: Options) -> _Jitted:
        donated = select("donate", function, donate_argnums, donate_argnames)
        static = select("static", function, static_argnums, static_argnames)
        return _Jitted(function, options, (donated, static, in_shardings, compiler_options))

    return decorator_or_call(f, options, make)


def value_and_grad(
    f: Callable[..., Any] | None = None,
    *,
    micro_batches: int,
    argnums: int | nnx.DiffState | Sequence[int | nnx.DiffState] = 0,
    has_aux: bool = False,
    in_axes: Any = ...,
    out_axes: Any = 0,
    reduce: str | None = None,
    reduce_grads: Any = None,
    accumulate_dtype: Any = None,
    collect: Any = ...,
    **left_out: Any,
) -> Callable[..., Any]:
    """Computes what `nnx.value_and_grad` does, with gradient accumulation over micro-batches.

    Modules are passed whole. Their variables that are not differentiated, such as batch statistics
    and random streams, go from each micro-batch to the next and are updated in place.

    By default aux has the shapes that it would have for the whole batch: a floating-point scalar is
    reduced as the loss is, and arrays are concatenated. Integer scalars make a vector, with an
    entry for each micro-batch. The arguments that are not listed here are those of
    `jipu.value_and_grad`.

    Args:
        f: The loss, as in `f(model, *batch)`.
        micro_batches: The number of equal, consecutive parts of the batch.
        argnums: The positions to differentiate. An `nnx.DiffState` also filters the variables.

    Returns:
        A function with the arguments of `f`. It returns `(loss, gradients)`, or with `has_aux`
        `((loss, aux), gradients)`.

    Examples:
        >>> from flax import nnx
        >>> norm = nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0))
        >>> gradient = jipu.nnx.value_and_grad(lambda norm, x: norm(x).sum(), micro_batches=3)
        >>> loss, grads = jipu.nnx.jit(gradient)(norm, jnp.ones((6, 1)))
        >>> print(f"{norm.mean[0]:.3f}", grads["bias"][...])
        0.271 [2.]
    """
    _refuse_keywords("jipu.nnx.value_and_grad", left_out, LEFT_OUT_OF_GRAD)
    is_one = isinstance(argnums, int | nnx.DiffState)
    given: Any = (argnums,) if is_one else as_argnums(argnums)
    wrt = [x if isinstance(x, nnx.DiffState) else nnx.DiffState(x, nnx.Param) for x in given]
    positions = wrt[0].argnum if is_one else tuple(x.argnum for x in wrt)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        gradient = positions, has_aux, reduce, reduce_grads, accumulate_dtype
        loop = MicroBatched(function, micro_batches, in_axes, out_axes, collect, None, *gradient)

        @functools.wraps(function, updated=())
        def differentiated(*args: Any, **kwargs: Any) -> Any:
            result, gradients = _Gradient(loop, wrt, args, kwargs).run()
            return (result if has_aux else result[0]), gradients

        return differentiated

    return decorate if f is None else decorate(f)


def _refuse_keywords(function: str, given: dict[str, Any], fixes: dict[str, str]) -> None:
    for name in _GRAPH_MODES.keys() & given.keys():
        if given.pop(name) is False:
            raise refusal(f"{function} does not take {name}=False.", _GRAPH_MODES[name])
    refuse_keywords(function, given, fixes)


def _is_object(value: Any) -> bool:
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
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if _is_object(leaf)}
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


class _Jitted(Adapter):
    def __init__(self, function: Callable[..., Any], options: Options, settings: Any) -> None:
        super().__init__(function, options, settings)
        donated, self._static, in_shardings, compiler_options = settings

        @functools.wraps(function, updated=())
        def on_arrays(*args: Any, **kwargs: Any) -> Any:
            restore = functools.partial(_restored, tag=self, is_inner=True)
            args, kwargs = self._each_traced(restore, (args, kwargs))
            moving, keywords, _ = split_static(self._static, args, kwargs)
            objects = _objects((moving, keywords))
            before, held_before = _flattened(objects, None)
            result = function(*args, **kwargs)
            after, held = _flattened(objects, None)
            # If only the variables' values are new, a call need not build the objects again.
            if (
                [flat.graph for flat in before] == [flat.graph for flat in after]
                and list(map(id, held_before)) == list(map(id, held))
                and len(_variables(held)) == sum(len(flat.values) for flat in after)
                and not _objects(result)
            ):
                return [_Flat(None, flat.values) for flat in after], result
            return _flattened((objects, result), self)[0]

        later = None if in_shardings is None else FoundLater(_by_array, in_shardings, {})
        self._step = Jitted(
            on_arrays, options, donated, self._static, None, later, compiler_options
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
                _gather_metrics(each for _, each in nnx.iter_graph(_objects(restored)))
                return restored[1]
        values = (value for flat in objects for value in flat.values)
        for variable, value in zip(_variables(held), values, strict=True):
            variable.set_raw_value(value)
        _gather_metrics(held)
        return result

    def _shown(self, shardings: Any) -> Any:
        objects = _restored(shardings, None, is_inner=True)
        states = lambda x: nnx.state(x) if _is_object(x) else x  # noqa: E731
        return jax.tree.map(states, objects, is_leaf=_is_object)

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


def _by_array(in_shardings: Any, known: dict[Any, Any], args: tuple[Any, ...]) -> Any:
    """Returns `in_shardings` as a prefix of `args`, whose objects are `_Flat`s."""

    def spread(entry: Any, tree: Any) -> Any:
        if isinstance(entry, nnx.State):
            pairs = nnx.to_flat_state(entry)
            specs = {path: x.get_raw_value() if _is_object(x) else x for path, x in pairs}
            find = lambda path, _: specs.get(path)  # noqa: E731
        elif isinstance(entry, nnx.StateSharding):
            find = entry.map_prefix
        else:
            return entry
        if not isinstance(tree, _Flat) or tree.paths is None:
            raise refusal(
                f"in_shardings has an nnx.{type(entry).__name__} for what is not an NNX object.",
                "Give a PartitionSpec, a sharding or None there.",
            )
        return _Flat(tree.graph, [find(*pair) for pair in tree.paths()])

    if (structure := jax.tree.structure(args)) not in known:
        prefix = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
        is_entry = lambda x: x is None or isinstance(x, nnx.State | nnx.StateSharding)  # noqa: E731
        try:
            known[structure] = jax.tree.map(spread, prefix, args, is_leaf=is_entry)
        except ValueError as error:
            raise refusal(
                f"in_shardings is not a prefix of the arguments: {error!s:.200}",
                "Give an entry for each positional argument that is not static.",
            ) from None
    return known[structure]


def _objects(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_object) if _is_object(leaf)]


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


class _Gradient:
    """Runs one gradient call.

    The loop takes each object's differentiated variables in the object's position, and all other
    variables as a last argument.
    """

    def __init__(
        self, loop: MicroBatched, wrt: Sequence[nnx.DiffState], args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._loop = loop
        self._labels = argument_names(loop.function, len(args))
        loop.positions(len(args))  # refuses those that the call does not have
        filters = {x.argnum % len(args): x.filter for x in wrt}
        pairs, self._structure = jax.tree.flatten_with_path((args, kwargs), is_leaf=_is_object)
        self._leaves = [leaf for _, leaf in pairs]
        self._names: dict[int, str] = {}
        self._filters: dict[int, Any] = {}
        for i, ((side, key, *path), leaf) in enumerate(pairs):
            is_differentiated = side.idx == 0 and key.idx in filters
            # As in NNX, a variable that is given bare is differentiated whatever its type.
            if _is_object(leaf) and not (is_differentiated and isinstance(leaf, nnx.Variable)):
                label = key.key if side.idx else self._labels[key.idx]
                self._names[i] = label + jax.tree_util.keystr(tuple(path))
                if is_differentiated:
                    self._filters[i] = filters[key.idx]
        # What two objects share belongs to the first, so the differentiated ones come first.
        self._order = sorted(self._names, key=lambda i: i not in self._filters)
        self._graphs, self._parameters, self._state = self._split(self._leaves)

    def run(self) -> tuple[Any, Any]:
        loop = self._loop
        held = dict.fromkeys(self._order) | self._parameters
        args, kwargs = self._structure.unflatten(held.get(i, x) for i, x in enumerate(self._leaves))
        in_axes = (*loop.in_axes, None) if isinstance(loop.in_axes, list | tuple) else loop.in_axes
        loop = replace(
            loop,
            function=self._micro_batch,
            in_axes=in_axes,
            argnums=jax.tree.map(lambda position: position % len(args), loop.argnums),
            carry=len(args),
            names=(*self._labels, "state"),
        )
        state, result, gradients = loop.run((*args, self._state), kwargs)
        for i in self._order:
            nnx.update(self._leaves[i], state[self._names[i]])
        return result, gradients

    def _split(self, leaves: Sequence[Any]) -> tuple[dict[int, Any], dict[int, Any], Any]:
        graphs, parameters, state = {}, {}, {}
        with nnx.split_context() as context:
            for i in self._order:
                if i in self._filters:
                    graphs[i], parameters[i], rest = context.split(leaves[i], self._filters[i], ...)
                else:
                    graphs[i], rest = context.split(leaves[i])
                state[self._names[i]] = rest
        return graphs, parameters, state

    def _micro_batch(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, state = self._structure.flatten_up_to((args[:-1], kwargs)), args[-1]
        given = {i: leaves[i] for i in self._filters}
        with nnx.merge_context() as context:
            for i in self._order:
                parts = [given[i]] if i in given else []
                leaves[i] = context.merge(self._graphs[i], state[self._names[i]], *parts)
        args, kwargs = self._structure.unflatten(leaves)
        result = self._loop.function(*args, **kwargs)
        graphs, parameters, state = self._split(leaves)
        for i in (i for i in self._order if graphs[i] != self._graphs[i]):
            raise refusal(
                f"The loss adds, removes or sets an attribute of {self._names[i]}, but all "
                "micro-batches must find the same structure.",
                "Make the change before the call. For what a layer sows, call nnx.pop inside the "
                "loss, and return the values as aux.",
            )
        for i, old in given.items():  # so that the loop sees, and refuses, a changed parameter
            for variable, new in zip(_objects(old), _objects(parameters[i]), strict=True):
                variable.set_raw_value(new.get_raw_value())
        return state, result
