"""Equinox's `filter_jit` and `filter_value_and_grad`, pipelined."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jipu.api.adapter import Adapter, Arguments
from jipu.api.jit import Jitted
from jipu.api.selection import Selection
from jipu.api.staged import LEFT_OUT_OF_JIT, decorator_or_call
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
    """`eqx.filter_jit`, with each marked stage on its own device. Only arrays are traced.

    `options` and `compiler_options` are `jipu.jit`'s. `donate` is "none", "all" or
    "all-except-first". Equinox's "warn" forms donate the same; the report shows what is reused.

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
    reduce: str = "mean",
    reduce_grads: Any = None,
    accumulate_dtype: Any = None,
    collect: Any = ...,
    **left_out: Any,
) -> Callable[..., Any]:
    """`eqx.filter_value_and_grad`, accumulated over micro-batches as by `jipu.value_and_grad`.

    Modules are passed whole. An `eqx.nn.State` that `f` takes, and returns anywhere in aux, goes
    from each micro-batch to the next. A key that is passed by position is split, typed or not.

    By default aux has the shapes that it would have for the whole batch: a floating-point scalar is
    reduced as the loss is, and the rest is concatenated.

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
    """A leaf that is no array, as a part of its tree's structure."""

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

            step = Jitted(
                on_arrays,
                self.options,
                donated,
                Selection("static"),
                None,
                None,
                self._compiler_options,
            )
            self._steps.setdefault(donated, step)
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
        """What cannot be hashed may change in place, and the step would not be traced again."""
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


def _is_untyped_key(leaf: Any) -> bool:
    return eqx.is_array(leaf) and leaf.dtype == jnp.uint32 and leaf.shape == (2,)


class _Gradient:
    """One call. The loop gets the model's floating-point arrays first, and the states last."""

    def __init__(self, loop: MicroBatched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._loop = loop
        self._parameters, self._rest = eqx.partition(args[0], eqx.is_inexact_array)
        self._leaves, self._structure = jax.tree.flatten((args[1:], kwargs), is_leaf=_is_state)
        self._states = {i: leaf for i, leaf in enumerate(self._leaves) if _is_state(leaf)}
        self._keys = {i for i, leaf in enumerate(self._leaves) if _is_untyped_key(leaf)}
        self._returned: dict[int, int] = {}  # for each state in aux, the one that it replaces
        self._aux_structure: Any = None

    def run(self) -> tuple[Any, Any]:
        loop = self._loop
        held = dict.fromkeys(self._states)
        held |= {i: jax.random.wrap_key_data(self._leaves[i]) for i in self._keys}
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
        for i in self._keys:
            leaves[i] = jax.random.key_data(leaves[i])
        for i, state in states.items():  # a copy, since updating a state uses the old one up
            leaves[i] = jax.tree.map(lambda leaf: leaf, state)
        args, kwargs = self._structure.unflatten(leaves)
        result = self._loop.function(eqx.combine(parameters, self._rest), *args, **kwargs)
        loss, aux = loss_and_aux(result, self._loop.has_aux)

        results, self._aux_structure = jax.tree.flatten(aux, is_leaf=_is_state)
        waiting = {i: jax.tree.structure(state) for i, state in states.items()}
        for position, new in enumerate(results):
            if _is_state(new):
                alike = [i for i, old in waiting.items() if old == jax.tree.structure(new)]
                if not alike:
                    raise refusal(
                        "The loss returns an eqx.nn.State that it was not given, so it cannot go "
                        "from one micro-batch to the next.",
                        "Pass the state to the loss as an argument, and return it once.",
                    )
                self._returned[position] = alike[0]
                states[alike[0]], results[position] = new, None
                del waiting[alike[0]]
        return states, (loss, self._aux_structure.unflatten(results))
