"""Defines `jipu.value_and_grad`, `jipu.grad` and `jipu.pipeline`, which loop over micro-batches."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from jipu.frontend.arguments import refuse_keywords
from jipu.frontend.looping import MicroBatched
from jipu.frontend.naming import reduce_by_name

_P = ParamSpec("_P")

# Keywords of `jax.grad`, and what to do instead.
LEFT_OUT_OF_GRAD = {
    "holomorphic": "Differentiate the real part of the result, which gives the same gradient.",
    "allow_int": "Pass the integers in an argument that argnums does not name.",
    "reduce_axes": "Call jax.lax.psum on the gradients.",
}


def value_and_grad(
    f: Callable[_P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    micro_batches: int,
    in_axes: Any = ...,
    out_axes: Any = 0,
    carry: int | None = None,
    reduce: str | None = None,
    reduce_grads: Any = None,
    accumulate_dtype: Any = None,
    collect: Any = "stack",
    **left_out: Any,
) -> Callable[_P, Any]:
    """Computes a loss and its gradients, with gradient accumulation over micro-batches.

    It is `jax.value_and_grad` of `f(params, *batch)`. Under `jipu.jit` the micro-batches flow
    through the stages of `f` as a pipeline. Anywhere else they are an ordinary loop with the same
    results.

    Args:
        f: Returns a scalar loss, or with `has_aux` a pair `(loss, aux)`.
        argnums: The position of the argument to differentiate, or a tuple of several.
        has_aux: Whether `f` returns a pair.
        micro_batches: The number of equal, consecutive parts of the batch, over all replicas.
        in_axes: For each argument, as a pytree prefix: the axis to split, or `None` to pass it
            whole. By default the state and the differentiated arguments are passed whole, and the
            others are split along axis 0. Scalars and keyword arguments are passed whole. A typed
            PRNG key that has an axis becomes `jax.random.split(key, micro_batches)[i]`.
        out_axes: The axis along which aux is stacked or concatenated, as a pytree prefix.
        carry: The position of an argument that is state. `f` then returns `(state, result)`, and
            the call `(state, (result, gradients))`. Each micro-batch gets the state that the one
            before it returned. Gradients do not flow through the state.
        reduce: "mean" or "sum", of the loss and gradients over the micro-batches. `None` is the
            mean, except that a sum which is divided by a count from the batch, such as
            `mask.sum()`, is divided by the whole batch's count. A padded loss, and such a ratio in
            aux, is then that of `jax.value_and_grad`.
        reduce_grads: "mean", "sum" or "max", as a pytree prefix of the gradients. `None` follows
            `reduce`, except that Flax's fp8 state takes "max".
        accumulate_dtype: The type that gradients are added up in; by default float32, or their own
            if that is wider. A float16 mean is kept as a running mean, which does not overflow.
        collect: What becomes of aux, as in `jipu.pipeline`.

    Returns:
        A function with the arguments of `f`. It returns `(loss, gradients)`, or with `has_aux`
        `((loss, aux), gradients)`.

    Examples:
        >>> gradient = jipu.value_and_grad(lambda w, x: jnp.mean(w * x), micro_batches=2)
        >>> print(*jipu.jit(gradient)(2.0, jnp.arange(4.0)))
        3.0 1.5
    """
    refuse_keywords("jipu.value_and_grad", left_out, LEFT_OUT_OF_GRAD)
    gradient = as_argnums(argnums), has_aux, reduce, reduce_grads, accumulate_dtype
    loop = MicroBatched(f, micro_batches, in_axes, out_axes, collect, carry, *gradient)
    return _Looped(loop, "value_and_grad")


def grad(
    f: Callable[_P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    micro_batches: int,
    in_axes: Any = ...,
    out_axes: Any = 0,
    carry: int | None = None,
    reduce: str | None = None,
    reduce_grads: Any = None,
    accumulate_dtype: Any = None,
    collect: Any = "stack",
    **left_out: Any,
) -> Callable[_P, Any]:
    """Computes gradients over micro-batches, as `jipu.value_and_grad` does, without the loss.

    It takes the same arguments.

    Returns:
        A function with the arguments of `f`. It returns `gradients`, or with `has_aux` `(gradients,
        aux)`.

    Examples:
        >>> gradient = jipu.grad(lambda w, x: jnp.mean(w * x), micro_batches=2)
        >>> print(jipu.jit(gradient)(1.0, jnp.arange(4.0)))
        1.5
    """
    refuse_keywords("jipu.grad", left_out, LEFT_OUT_OF_GRAD)
    gradient = as_argnums(argnums), has_aux, reduce, reduce_grads, accumulate_dtype
    loop = MicroBatched(f, micro_batches, in_axes, out_axes, collect, carry, *gradient)
    return _Looped(loop, "grad")


def pipeline(
    f: Callable[_P, Any],
    *,
    micro_batches: int,
    in_axes: Any = ...,
    out_axes: Any = 0,
    carry: int | None = None,
    collect: Any = "concat",
) -> Callable[_P, Any]:
    """Runs `f(params, *batch)` on each micro-batch without gradients, as for inference.

    Args:
        f: Returns any pytree.
        micro_batches: The number of equal, consecutive parts of the batch, over all replicas.
        in_axes: As in `jipu.value_and_grad`. By default the first argument is passed whole, so a
            function with no parameters says `in_axes=0`.
        out_axes: The axis of "stack" and "concat", as a pytree prefix.
        carry: The position of an argument that is state. `f` and the call then both return `(state,
            results)`.
        collect: How results are combined, as one word or a pytree prefix: "stack" (a new axis),
            "concat" (scalars make a vector), "sum", "mean" or "last". A sum or mean of integers has
            the dtype that `jnp.sum` or `jnp.mean` gives.

    Returns:
        A function with the arguments of `f`, which returns the combined results.

    Examples:
        >>> predict = jipu.pipeline(lambda w, x: w * x, micro_batches=2)
        >>> print(jipu.jit(predict)(2.0, jnp.arange(4.0)))
        [0. 2. 4. 6.]
    """
    return _Looped(MicroBatched(f, micro_batches, in_axes, out_axes, collect, carry), "pipeline")


def as_argnums(argnums: Any) -> int | tuple[int, ...]:
    """Returns `argnums` as an int or a tuple, for `MicroBatched` to check."""
    if isinstance(argnums, list | tuple | range):
        return tuple(argnums)
    return argnums if isinstance(argnums, int) else (argnums,)


class _Looped:
    """Calls a function over micro-batches. Unlike a closure, it can be pickled."""

    # Slots, because a later decorator's `functools.wraps` copies `__dict__`.
    __slots__ = ("__dict__", "__weakref__", "_kind", "_loop")

    def __init__(self, loop: MicroBatched, kind: str) -> None:
        self._loop = loop
        self._kind = kind
        functools.update_wrapper(self, loop.function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loop = self._loop
        state, result, gradients = loop.run(args, kwargs)
        if self._kind == "value_and_grad":
            result = (result if loop.has_aux else result[0]), gradients
        elif self._kind == "grad":
            result = (gradients, result[1]) if loop.has_aux else gradients
        return result if loop.carry is None else (state, result)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        loop = self._loop
        return f"jipu.{self._kind}({loop.function!r}, micro_batches={loop.micro_batches})"

    def __reduce__(self) -> Any:
        return reduce_by_name(self) or (_Looped, (self._loop, self._kind))
