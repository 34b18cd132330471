"""Checks what may be differentiated, and reduces gradients over micro-batches."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.arguments import describe, is_array, is_numeric, spread_prefix
from jipu.frontend.loop_primitive import sum_dtype

# Flax's collection for fp8 state, whose "gradient" is its next value.
_FP8_STATE = jax.tree_util.DictKey("_overwrite_with_gradient")
_SUM_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Reductions:
    """Says how each parameter's gradient is reduced. Parameters are numbered in order.

    fp8 state records the size of the cotangents. So where there is any, a mean loss is divided
    before it is differentiated, which gives each row the cotangent that it has in the whole batch.
    """

    def __init__(
        self,
        reduce: str,
        reduce_grads: Any,
        parameters: Any,
        names: Sequence[str],
        are_cut: Sequence[bool],
        count: int,
        dtype: Any,
    ) -> None:
        paths = jax.tree.leaves_with_path(parameters)
        given = spread_prefix("reduce_grads", reduce_grads, parameters)
        self._is_fp8 = [_FP8_STATE in path for path, _ in paths]
        self._words = [
            word or ("max" if is_fp8 else reduce)
            for word, is_fp8 in zip(given, self._is_fp8, strict=True)
        ]
        self._count = count
        self._is_divided = reduce == "mean" and any(self._is_fp8)
        self.maxima = [number for number, word in enumerate(self._words) if word == "max"]
        for number in self.maxima:
            if are_cut[number] or _is(paths[number][1], jnp.complexfloating):
                why = "cut into micro-batches" if are_cut[number] else "complex"
                raise refusal(
                    f"{names[number]} is {why}, so its gradients have no maximum.",
                    'Give it "mean" or "sum" in reduce_grads.',
                )
        self.dtype = dtype
        summed = [i for i, word in enumerate(self._words) if word != "max" and not are_cut[i]]
        is_running = dtype == jnp.float16 and not self._is_divided
        self.means = [i for i in summed if is_running and self._words[i] == "mean"]
        for number in () if dtype is None else summed:
            if _is(paths[number][1], jnp.complexfloating):
                raise refusal(
                    f"{names[number]} is complex, so its gradients cannot be added up in {dtype}.",
                    "Leave accumulate_dtype out.",
                )
        if dtype is not None and jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise refusal(
                f"accumulate_dtype is {dtype}, which JAX has not enabled.",
                "Set jax_enable_x64, or use float32.",
            )

    def objective(self, loss: jax.Array) -> jax.Array:
        return loss / self._count if self._is_divided else loss

    def finish(self, number: int, total: jax.Array) -> jax.Array:
        """Returns a parameter's gradient from its accumulated sum, mean or maximum."""
        if number in self.means:
            return total
        total = total.astype(sum_dtype(total.dtype)) if total.dtype == self.dtype else total
        is_mean = self._words[number] == "mean"
        if self._is_divided and not self._is_fp8[number]:
            return total if is_mean else total * self._count
        return total / self._count if is_mean else total


def checked_sum_dtype(given: Any) -> Any:
    """Returns `accumulate_dtype` as a NumPy dtype, or None."""
    with contextlib.suppress(TypeError, ValueError):
        if given is None or jnp.dtype(given).name in _SUM_DTYPES:
            return None if given is None else jnp.dtype(given)
    raise refusal(f"accumulate_dtype is {given!r}.", f"Give {', '.join(_SUM_DTYPES)} or None.")


def loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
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


def check_differentiable(name: str, leaf: Any) -> None:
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
            "Differentiate only floating-point arrays: use jipu.nnx or jipu.equinox, or split the "
            "model with eqx.partition or nnx.split. Pass random keys with the batch.",
        )
