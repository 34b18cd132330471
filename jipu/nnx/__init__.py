"""Provides pipelined versions of Flax NNX's `jit` and `value_and_grad`.

Modules are updated in place, as in NNX.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flax import nnx

from jipu.api.selection import select
from jipu.api.staged import LEFT_OUT_OF_JIT, decorator_or_call
from jipu.errors import refusal
from jipu.frontend.arguments import refuse_keywords
from jipu.frontend.looping import MicroBatched
from jipu.frontend.micro_batches import LEFT_OUT_OF_GRAD, as_argnums
from jipu.nnx.gradient import Gradient
from jipu.nnx.step import NnxJitted
from jipu.options import Options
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
    out_shardings: Any = None,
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
        out_shardings: The same for what `f` returns. An initialiser that is given a compiled step's
            `input_shardings` makes each weight on its own stage.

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
    _refuse_keywords("jipu.nnx.jit", left_out, LEFT_OUT_OF_JIT)

    def make(function: Callable[..., Any], options: Options) -> NnxJitted:
        donated = select("donate", function, donate_argnums, donate_argnames)
        static = select("static", function, static_argnums, static_argnames)
        settings = donated, static, in_shardings, out_shardings, compiler_options
        return NnxJitted(function, options, settings)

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
            result, gradients = Gradient(loop, wrt, args, kwargs).run()
            return (result if has_aux else result[0]), gradients

        return differentiated

    return decorate if f is None else decorate(f)


def _refuse_keywords(function: str, given: dict[str, Any], fixes: dict[str, str]) -> None:
    for name in _GRAPH_MODES.keys() & given.keys():
        if given.pop(name) is False:
            raise refusal(f"{function} does not take {name}=False.", _GRAPH_MODES[name])
    refuse_keywords(function, given, fixes)
