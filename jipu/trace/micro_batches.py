"""`jipu.value_and_grad` and `jipu.pipeline`: a function, looped over micro-batches."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jipu import compat
from jipu.errors import check_choice, check_count, refusal
from jipu.ir.convert import struct, with_type
from jipu.options import MOST_MICRO_BATCHES
from jipu.trace.arguments import (
    argument_names,
    describe,
    is_array,
    is_numeric,
    leaf_names,
    spread_prefix,
)
from jipu.trace.batch import check_axes, cut_batch
from jipu.trace.dtypes import summand
from jipu.trace.loop_primitive import bind_loop
from jipu.trace.naming import reduce_by_name

# What the loop does for each `collect` word; `_finish` does the rest.
_IN_LOOP = {"stack": "stack", "concat": "stack", "sum": "sum", "mean": "sum", "last": "last"}


def value_and_grad(
    f: Callable[..., Any],
    *,
    micro_batches: int,
    in_axes: Any = ...,
    has_aux: bool = False,
    reduce: str = "mean",
    collect: Any = "stack",
) -> Callable[..., Any]:
    """Like `jax.value_and_grad` of `f(params, *batch)`, accumulated over micro-batches.

    Under `jipu.jit` the micro-batches flow through the stages of `f` as a pipeline. Anywhere else
    they are an ordinary loop with the same results.

    Args:
        f: Returns a scalar loss, or with `has_aux` a pair `(loss, aux)`.
        micro_batches: Into how many equal, consecutive parts the batch is cut.
        in_axes: 0 (cut) or `None` (pass whole) for each argument, as a pytree prefix. The default
            is `(None, 0, 0, ...)`. Scalars and keyword arguments are passed whole. A typed PRNG
            key on axis 0 is split, so that each micro-batch has its own.
        has_aux: Whether `f` returns a pair.
        reduce: "mean" or "sum", of the loss and gradients over the micro-batches.
        collect: What becomes of aux, as in `jipu.pipeline`.
    """
    check_choice("reduce", reduce, ("mean", "sum"))
    return _Looped(_MicroBatched(f, micro_batches, in_axes, (reduce, collect), reduce), has_aux)


def pipeline(
    f: Callable[..., Any], *, micro_batches: int, in_axes: Any = ..., collect: Any = "concat"
) -> Callable[..., Any]:
    """Runs `f(params, *batch)` on each micro-batch, without gradients: inference, evaluation.

    Args:
        f: Returns any pytree.
        micro_batches: Into how many equal, consecutive parts the batch is cut.
        in_axes: As in `jipu.value_and_grad`. A function with no parameters says `in_axes=0`.
        collect: How results are joined, as one word or a pytree prefix: "stack" (a new axis 0),
            "concat" (along axis 0; scalars make a vector), "sum", "mean" or "last".
    """
    return _Looped(_MicroBatched(f, micro_batches, in_axes, collect, gradient=None), False)


class _Looped:
    """What `value_and_grad` and `pipeline` return. Unlike a closure, it can be pickled."""

    # Slots, because a later decorator's `functools.wraps` copies `__dict__`.
    __slots__ = ("__dict__", "__weakref__", "_has_aux", "_loop")

    def __init__(self, loop: _MicroBatched, has_aux: bool) -> None:
        self._loop = loop
        self._has_aux = has_aux
        functools.update_wrapper(self, loop.function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._loop.gradient is None:
            return self._loop.run(self._loop.function, args, kwargs)[0]
        (loss, aux), gradients = self._loop.run(self._checked, args, kwargs)
        return ((loss, aux) if self._has_aux else loss), gradients

    def _checked(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return _loss_and_aux(self._loop.function(*args, **kwargs), self._has_aux)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        loop = self._loop
        name = "pipeline" if loop.gradient is None else "value_and_grad"
        return f"jipu.{name}({loop.function!r}, micro_batches={loop.micro_batches})"

    def __reduce__(self) -> Any:
        return reduce_by_name(self) or (_Looped, (self._loop, self._has_aux))


@dataclass(frozen=True)
class _MicroBatched:
    function: Callable[..., Any]
    micro_batches: int
    in_axes: Any
    collect: Any
    gradient: str | None  # how gradients are reduced; None if there are none

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise refusal(f"{self.function!r} is not callable.", "Give a function first.")
        check_count("micro_batches", self.micro_batches, minimum=1, maximum=MOST_MICRO_BATCHES)
        check_axes(self.in_axes)
        for word in jax.tree.leaves(self.collect):
            check_choice("collect", word, _IN_LOOP)

    def run(
        self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        """The collected results of `call`, and the gradients."""
        count = int(self.micro_batches)
        leaves, structure = jax.tree.flatten(args)
        names = leaf_names(dict(zip(argument_names(self.function, len(args)), args, strict=True)))
        cut = cut_batch(args, names, self.in_axes, count)
        params = jax.tree.leaves(args[0]) if self.gradient else []
        _check_differentiable(params, names)
        # Leaves that are neither cut nor differentiated are closed over, like keyword arguments.
        operands = {i: jnp.asarray(leaf) for i, leaf in enumerate(params)} | cut
        traced: list[Any] = []

        def body(*values: Any) -> list[Any]:
            given = dict(zip(operands, values, strict=True))
            merged = structure.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves))
            result = call(*merged, **kwargs)
            flat, tree = jax.tree.flatten(result)
            words = spread_prefix("collect", self.collect, result)
            arrays = {i: jnp.asarray(x) for i, x in enumerate(flat) if is_numeric(x)}
            for i, array in arrays.items():
                _check_collectable(words[i], array)
            # A tracer must not outlive this function, so a zero holds its place.
            places = [0 if i in arrays else x for i, x in enumerate(flat)]
            traced.extend((places, tree, words, {i: jax.typeof(x) for i, x in arrays.items()}))
            terms = [summand(x, words[i]) for i, x in arrays.items()]
            return [terms[0], *terms] if params else terms

        examples = [_entry(x) if i in cut else struct(jax.typeof(x)) for i, x in operands.items()]
        jaxpr = jax.make_jaxpr(body)(*examples)
        results, result_structure, words, avals = traced

        sliced = [i in cut for i in operands]
        in_loop = [_IN_LOOP[words[i]] for i in avals]
        outputs = bind_loop(jaxpr, [*operands.values()], count, sliced, range(len(params)), in_loop)
        for (i, aval), output in zip(avals.items(), outputs, strict=False):
            results[i] = _finish(output, words[i], aval, count)
        gradients = [
            _finish(output.reshape(jnp.shape(param)), str(self.gradient), jax.typeof(param), count)
            for output, param in zip(outputs[len(avals) :], params, strict=True)
        ]
        gradient_tree = jax.tree.structure(args[0]).unflatten(gradients) if self.gradient else None
        return result_structure.unflatten(results), gradient_tree


def _entry(stacked: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(stacked)
    return jax.ShapeDtypeStruct(aval.shape[1:], aval.dtype, weak_type=aval.weak_type)


def _finish(collected: jax.Array, word: str, aval: jax.core.ShapedArray, count: int) -> jax.Array:
    """`aval` is the value's type in one micro-batch."""
    if word == "concat" and collected.ndim > 1:
        collected = jax.lax.collapse(collected, 0, 2)
    if word == "mean":
        collected = collected / count
    if _IN_LOOP[word] == "sum" and not jnp.issubdtype(aval.dtype, jnp.inexact):
        return collected
    return with_type(collected, aval)


def _loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise refusal(
            f"With has_aux=True the function must return a pair, but it gave {describe(result)}.",
            "Return (loss, aux), or leave has_aux out.",
        )
    loss, aux = result if has_aux else (result, None)
    if not is_numeric(loss) or jnp.shape(loss) != () or not _is(loss, jnp.floating):
        raise refusal(
            f"The loss must be a floating-point scalar, but it is {describe(loss)}.",
            "Reduce it, for instance with jnp.mean. To return more, use has_aux=True.",
        )
    return loss, aux


def _is(leaf: Any, kind: Any) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, kind)


def _check_differentiable(params: list[Any], names: list[str]) -> None:
    for name, leaf in zip(names, params, strict=False):
        if is_array(leaf) and compat.is_key(leaf):
            raise refusal(
                f"{name} is a PRNG key, which has no gradient.",
                "Pass the key with the batch, and each micro-batch gets one of its own.",
            )
        if is_array(leaf) and (stored := compat.stored_dtype(leaf.dtype)) is not None:
            raise refusal(
                f"{name} is {describe(leaf)}, whose gradients cannot be added over micro-batches.",
                f"Pass it as {stored}, and convert it inside the loss.",
            )
        if not is_numeric(leaf) or not _is(leaf, jnp.inexact):
            raise refusal(
                f"{name} is {describe(leaf)}, which has no gradient.",
                "Keep only floating-point arrays in the first argument, with eqx.partition or "
                "nnx.split. Close over the rest, but pass random keys with the batch.",
            )


def _check_collectable(word: Any, aval: Any) -> None:
    check_choice("collect", word, _IN_LOOP)
    if _IN_LOOP[word] == "sum" and compat.is_key(aval):
        raise refusal(
            f"collect={word!r} cannot add up PRNG keys.", 'Use "last" or "stack" for that result.'
        )
    if not compat.is_key(aval) and (stored := compat.stored_dtype(aval.dtype)) is not None:
        raise refusal(
            f"A result has the extended dtype {aval.dtype}, which cannot be collected.",
            f"Convert it to {stored} before you return it.",
        )
