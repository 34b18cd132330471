"""Provides pipelined versions of Equinox's `filter_jit` and `filter_value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var

from jipu import compat
from jipu.api.adapter import Adapter, Arguments
from jipu.api.jit import Jitted
from jipu.api.selection import Selection
from jipu.api.staged import LEFT_OUT_OF_JIT, decorator_or_call
from jipu.api.step_cache import StepCache
from jipu.errors import check_choice, refusal
from jipu.frontend.arguments import argument_names, describe, leaf_names, refuse_keywords
from jipu.frontend.gradients import loss_and_aux
from jipu.frontend.looping import MicroBatched
from jipu.frontend.micro_batches import LEFT_OUT_OF_GRAD
from jipu.options import Options
from jipu.run.compile import CompilerOptions

__all__ = ["filter_jit", "filter_value_and_grad"]

# For each value of `donate`, the first argument that is donated.
_DONATES_FROM = {"none": None, "all": 0, "warn": 0, "all-except-first": 1, "warn-except-first": 1}


def filter_jit(
    f: Any = None,
    options: Options | None = None,
    *,
    donate: str = "none",
    compiler_options: CompilerOptions | None = None,
    **left_out: Any,
) -> Any:
    """Compiles `f` as `eqx.filter_jit` does, with each stage on its own device.

    Args:
        f: A function of pytrees. Leaves that are not arrays are static.
        options: How to lay it out; see `Options`.
        donate: "none", "all" or "all-except-first". Equinox's "warn" forms donate the same.
        compiler_options: As in `jipu.jit`.

    Returns:
        A function that is called as `f` is, with methods such as `report` and `explore`.

    Examples:
        >>> import equinox as eqx
        >>> model = eqx.nn.MLP(2, 3, width_size=4, depth=1, key=jax.random.key(0))
        >>> jipu.equinox.filter_jit(lambda model, x: model(x))(model, jnp.ones(2)).shape
        (3,)
    """
    refuse_keywords("jipu.equinox.filter_jit", left_out, LEFT_OUT_OF_JIT)
    check_choice("donate", donate, _DONATES_FROM)
    return decorator_or_call(
        f, options, functools.partial(_Jitted, settings=(donate, compiler_options))
    )


def filter_value_and_grad(
    f: Callable[..., Any] | None = None,
    *,
    micro_batches: int,
    has_aux: bool = False,
    in_axes: Any = ...,
    out_axes: Any = 0,
    reduce: str | None = None,
    reduce_grads: Any = None,
    accumulate_dtype: Any = None,
    collect: Any = ...,
    **left_out: Any,
) -> Callable[..., Any]:
    """Computes what `eqx.filter_value_and_grad` does, accumulated over micro-batches.

    Modules are passed whole. An `eqx.nn.State` that `f` takes, and returns anywhere in aux, goes
    from each micro-batch to the next. A key that is passed by position is split. A `uint32[2]`
    array counts as a key if `f` only gives it to `jax.random`.

    By default aux has the shapes that it would have for the whole batch: a floating-point scalar is
    reduced as the loss is, and arrays are concatenated. Integer scalars make a vector, with an
    entry for each micro-batch. The arguments that are not listed here are those of
    `jipu.value_and_grad`.

    Args:
        f: The loss, as in `f(model, *batch)`.
        micro_batches: The number of equal, consecutive parts of the batch.

    Returns:
        A function with the arguments of `f`. It returns `(loss, gradients)`, or with `has_aux`
        `((loss, aux), gradients)`.

    Examples:
        >>> import equinox as eqx
        >>> model = eqx.nn.MLP(2, 3, width_size=4, depth=1, key=jax.random.key(0))
        >>> @jipu.equinox.filter_value_and_grad(micro_batches=2)
        ... def gradient(model, x):
        ...     return jax.vmap(model)(x).sum(axis=1).mean()
        >>> loss, grads = jipu.equinox.filter_jit(gradient)(model, jnp.ones((4, 2)))
        >>> print(grads.layers[1].bias, grads.activation)
        [1. 1. 1.] None
    """
    others = {"argnums": "Put all that is differentiated in the first argument, as a tuple."}
    refuse_keywords("jipu.equinox.filter_value_and_grad", left_out, LEFT_OUT_OF_GRAD | others)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        gradient = 0, has_aux, reduce, reduce_grads, accumulate_dtype
        loop = MicroBatched(function, micro_batches, in_axes, out_axes, collect, None, *gradient)

        @functools.wraps(function, updated=())
        def differentiated(*args: Any, **kwargs: Any) -> Any:
            loop.positions(len(args))  # refuses a model that is passed by keyword
            result, gradients = _Gradient(loop, args, kwargs).run()
            return (result if has_aux else result[0]), gradients

        return differentiated

    return decorate if f is None else decorate(f)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """Hides a leaf that is not an array in its tree's structure, which makes it static."""

    value: Any
    kind: type  # 1, 1.0 and True are equal


def _hidden(tree: Any) -> Any:
    def hide(leaf: Any) -> Any:
        is_traced = eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
        return leaf if is_traced else _Static(leaf, type(leaf))

    return jax.tree.map(hide, tree)


def _revealed(tree: Any, reveal: Callable[[_Static], Any] = lambda leaf: leaf.value) -> Any:
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: type(x) is _Static)
    return structure.unflatten([reveal(x) if type(x) is _Static else x for x in leaves])


class _Jitted(Adapter):
    def __init__(self, function: Callable[..., Any], options: Options, settings: Any) -> None:
        super().__init__(function, options, settings)
        self._donate, self._compiler_options = settings
        self._steps: dict[Selection, Jitted] = {}

    def __repr__(self) -> str:
        return f"jipu.equinox.filter_jit({self._function!r})"

    def _jitted(self, arguments: Arguments) -> Jitted:
        donated = Selection("donate")
        if (first := _DONATES_FROM[self._donate]) is not None:
            args, kwargs = arguments
            donated = Selection("donate", tuple(range(first, len(args))), tuple(sorted(kwargs)))
        if donated not in self._steps:

            @functools.wraps(self._function, updated=())
            def on_arrays(*args: Any, **kwargs: Any) -> Any:
                args, kwargs = _revealed((args, kwargs))
                self._check_hashable(args, kwargs)
                return _hidden(self._function(*args, **kwargs))

            settings = donated, Selection("static"), None, None, self._compiler_options
            self._steps.setdefault(donated, Jitted(StepCache(on_arrays, self.options, *settings)))
        return self._steps[donated]

    def _with_arrays(
        self, use: Callable[..., Any], arguments: Arguments, restore: bool, static: bool = True
    ) -> Any:
        args, kwargs = _hidden(arguments)
        result = use(*args, **kwargs)
        return _revealed(result) if restore else result

    def _shown(self, shardings: Any) -> Any:
        return _revealed(shardings, lambda _: None)

    def _check_hashable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Refuses an unhashable static leaf, which could change without causing a new trace."""
        named = dict(zip(argument_names(self._function, len(args)), args, strict=True)) | kwargs
        for name, leaf in zip(leaf_names(named), jax.tree.leaves([*named.values()]), strict=True):
            if not eqx.is_array(leaf) and type(leaf).__hash__ is None:
                raise refusal(
                    f"{name} is {describe(leaf)}, which is no array and cannot be hashed.",
                    "Pass a hashable value, such as a frozen dataclass.",
                )


def _is_state(value: Any) -> bool:
    return isinstance(value, eqx.nn.State)


def _is_whole(value: Any) -> bool:
    return isinstance(value, eqx.Module | eqx.nn.State)


def _may_be_key(leaf: Any) -> bool:
    return eqx.is_array(leaf) and leaf.dtype == jnp.uint32 and leaf.shape == (2,)


def _is_only_a_key(jaxpr: Jaxpr, var: Var) -> bool:
    """Tells whether `jaxpr` reads `var` only to give it to `jax.random`, or not at all."""
    readers = list(_readers(jaxpr, var))
    return set(readers) <= {"random_wrap", "return"} and ("random_wrap" in readers or not readers)


def _readers(jaxpr: Jaxpr, var: Var) -> Iterator[str]:
    """Yields the primitives that read `var`, within calls and loops too."""
    yield from ("return" for result in jaxpr.outvars if result is var)
    for eqn in jaxpr.eqns:
        for position in (i for i, operand in enumerate(eqn.invars) if operand is var):
            inner = [each.jaxpr for each in compat.inner_jaxprs(eqn.params)]
            if eqn.primitive.name in ("broadcast_in_dim", "copy", "stop_gradient"):
                yield from _readers(jaxpr, eqn.outvars[0])
            elif not inner:
                yield eqn.primitive.name
            for each in inner:  # its parameters are the last operands
                if (own := position - len(eqn.invars) + len(each.invars)) >= 0:
                    yield from _readers(each, each.invars[own])


@dataclass(frozen=True)
class _Origin:
    """Tags a state, as an extra key, with the argument that it descends from."""

    position: int


class _Gradient:
    """Runs one gradient call. The loop takes the model's float arrays first, and states last."""

    def __init__(self, loop: MicroBatched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._loop = loop
        self._parameters, self._rest = eqx.partition(args[0], eqx.is_inexact_array)
        self._leaves, self._structure = jax.tree.flatten((args[1:], kwargs), is_leaf=_is_state)
        self._states = {i: leaf for i, leaf in enumerate(self._leaves) if _is_state(leaf)}
        self._keys = {
            i: jax.random.wrap_key_data(leaf)
            for i, leaf in enumerate(self._leaves)
            if _may_be_key(leaf)
        }
        self._returned: dict[int, int] = {}  # for each state in aux, the one that it replaces
        self._aux_structure: Any = None

    def run(self) -> tuple[Any, Any]:
        loop = self._loop
        held = dict.fromkeys(self._states) | self._keys
        args, kwargs = self._structure.unflatten(held.get(i, x) for i, x in enumerate(self._leaves))
        in_axes = loop.in_axes
        if in_axes is ...:
            cut = jax.tree.map(lambda x: None if _is_whole(x) else 0, args, is_leaf=_is_whole)
            in_axes = (None, *cut)
        loop = replace(
            loop,
            function=self._micro_batch,
            in_axes=(*in_axes, None) if isinstance(in_axes, list | tuple) else in_axes,
            carry=1 + len(args),
            has_aux=True,
            names=(*argument_names(loop.function, 1 + len(args)), "state"),
        )
        states, (loss, aux), gradients = loop.run((self._parameters, *args, self._states), kwargs)
        leaves = self._aux_structure.flatten_up_to(aux)
        for position, i in self._returned.items():
            leaves[position] = states[i]
        return (loss, self._aux_structure.unflatten(leaves)), gradients

    def _micro_batch(self, parameters: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, states = self._structure.flatten_up_to((args[:-1], kwargs)), dict(args[-1])
        split = [i for i in self._keys if leaves[i] is not self._keys[i]]
        given = {i: jax.random.key_data(leaves[i]) for i in self._keys} | states
        leaves = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
        model = eqx.combine(parameters, self._rest)

        def call(changes: dict[int, Any]) -> tuple[Any, Any]:
            own = [changes.get(i, leaf) for i, leaf in enumerate(leaves)]
            for i in states:  # a copy, since updating a state invalidates the old one
                own[i] = jax.tree.map(lambda leaf: leaf, own[i])
            args, kwargs = self._structure.unflatten(own)
            return loss_and_aux(self._loop.function(model, *args, **kwargs), self._loop.has_aux)

        if split:
            self._check_keys(call, {i: leaves[i] for i in split})
        loss, aux = call({})
        results, self._aux_structure = jax.tree.flatten(aux, is_leaf=_is_state)
        positions = [position for position, new in enumerate(results) if _is_state(new)]
        origins = _origins(call, states, [results[i] for i in positions]) if positions else []
        self._returned = dict(zip(positions, origins, strict=True))
        for position, i in self._returned.items():
            states[i], results[position] = results[position], None
        return states, (loss, self._aux_structure.unflatten(results))

    def _check_keys(self, call: Callable[..., Any], keys: dict[int, jax.Array]) -> None:
        """Refuses an array that was split as an untyped key, but that the loss reads as data."""

        def refused(i: int, why: str) -> Exception:
            args, _ = self._structure.unflatten(range(len(self._leaves)))
            labels = argument_names(self._loop.function, 1 + len(args))[1:]
            name = leaf_names(dict(zip(labels, args, strict=True)))[i]
            return refusal(
                f"{name} is uint32[2], as an untyped PRNGKey is, but {why}.",
                "If it is data, cast it to int32. If it is a key, make it with jax.random.key.",
            )

        try:
            traced = jax.make_jaxpr(lambda keys: eqx.filter(call(keys), eqx.is_array))(keys)
        except (TypeError, ValueError, IndexError) as error:
            if self._loop.micro_batches != 2:  # so it cannot be a batch of two
                raise
            raise refused(min(keys), f"the loss fails with a key there: {error!s:.300}") from error
        for i, var in zip(sorted(keys), traced.jaxpr.invars, strict=True):
            if not _is_only_a_key(traced.jaxpr, var):
                raise refused(i, "the loss reads it as data")


def _origins(call: Callable[..., Any], given: dict[int, Any], returned: Sequence[Any]) -> list[int]:
    """Finds which `given` state each `returned` one is the next value of.

    Structure cannot tell, since a teacher's and a student's are alike. So the loss is traced once
    more with an extra key in each state, which `State.set` and JAX's transformations pass on.
    """
    structure = jax.tree.structure
    found: list[int] = []

    def follow() -> None:
        tagged = {}
        for i, state in given.items():
            values, keys = state.tree_flatten()
            tagged[i] = eqx.nn.State.tree_unflatten((*keys, _Origin(i)), (*values, None))
        for state in filter(_is_state, jax.tree.leaves(call(tagged)[1], is_leaf=_is_state)):
            found.extend(key.position for key in state.tree_flatten()[1] if type(key) is _Origin)

    try:
        jax.eval_shape(follow)
    except (TypeError, ValueError):  # the loss combines whole states, whose keys now differ
        found = [i for new in returned for i in given if structure(given[i]) == structure(new)]
    if not len(set(found)) == len(found) == len(returned) or any(
        structure(given[i]) != structure(new) for i, new in zip(found, returned, strict=True)
    ):
        raise refusal(
            "The loss returns an eqx.nn.State that is not the next value of exactly one that it "
            "was given, so it cannot go from one micro-batch to the next.",
            "Pass the state to the loss as an argument of its own, change it with its .set or "
            ".update, and return it once.",
        )
    return found
