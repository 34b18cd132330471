"""Lets a step with cuDNN's fused attention be planned for a GPU on a machine that has none.

JAX refuses even to trace it there. So a primitive stands in for it, which has the same operands and
keeps the same values for its gradient. It can be reported on and cross-compiled, but never run.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jipu.errors import refusal, users_line
from jipu.targets import Target

attention_p, gradient_p = Primitive("jipu_attention"), Primitive("jipu_attention_bwd")
attention_p.multiple_results = gradient_p.multiple_results = True
_one_at_a_time = threading.RLock()
_notes: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("notes", default=None)
_WIDEST_HEAD = 256
_STAND_IN = (
    "cuDNN's attention does not compile without a GPU, so a stand-in with the same buffers took "
    'its place. In the programs it is named "cudnn_stand_in".'
)


@contextlib.contextmanager
def attention_for(target: Target | None) -> Iterator[None]:
    """Replaces cuDNN's attention with the stand-in, for a GPU `target` on a host with no GPU."""
    if target is None or target.kind != "gpu" or jax.default_backend() == "gpu":
        yield
        return
    with _one_at_a_time:
        original = jax.nn.dot_product_attention
        standing_in = functools.partial(_attention, original, threading.get_ident())
        jax.nn.dot_product_attention = functools.wraps(original)(standing_in)  # type: ignore[assignment]
        try:
            yield
        except RuntimeError as error:
            if "cuDNN is not detected" not in str(error):
                raise
            raise refusal(
                "The step calls cuDNN, which this machine lacks, by a name that was bound earlier.",
                "To plan it here, write jax.nn.dot_product_attention(...) in full at the call.",
                _line_of(error),
            ) from error
        finally:
            jax.nn.dot_product_attention = original


def _line_of(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return users_line(reversed([(frame.f_code.co_filename, line) for frame, line in frames]))


def _attention(original: Any, thread: int, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("implementation") != "cudnn" or threading.get_ident() != thread:
        return original(*args, **kwargs)
    jax.eval_shape(lambda: original(*args, **kwargs | {"implementation": "xla"}))  # JAX's checks
    given = dict(zip(("query", "key", "value", "bias", "mask"), args, strict=False)) | kwargs
    query, key, value = (jnp.asarray(given[name]) for name in ("query", "key", "value"))
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        raise refusal(
            f"cuDNN's attention is given {query.dtype}.",
            "Cast its operands to bfloat16 or float16.",
        )
    if query.shape[-1] > _WIDEST_HEAD or query.shape[-1] % 8:
        raise refusal(
            f"cuDNN's attention is given heads of width {query.shape[-1]}.",
            f'Use a multiple of 8, up to {_WIDEST_HEAD}; or give implementation="xla".',
        )
    others = ("bias", "mask", "query_seq_lengths", "key_value_seq_lengths")
    extras = [jnp.asarray(given[name]) for name in others if given.get(name) is not None]
    mask = _mask(bool(given.get("is_causal")), given.get("local_window_size"))
    result, sums = _fused(mask, query, key, value, *extras)
    return (result, sums.astype(result.dtype)) if given.get("return_residual") else result


def _mask(is_causal: bool, window: int | tuple[int, int] | None) -> dict[str, Any]:
    """Returns the stand-in's parameters. cuDNN takes only a window that looks back."""
    if window is None:
        return {"is_causal": is_causal, "sliding_window_length": None}
    before, after = (window, window) if isinstance(window, int) else window
    if after and not is_causal:
        raise refusal(
            f"cuDNN's attention is given local_window_size={window}, which looks ahead.",
            'Give is_causal=True, a window such as (1023, 0), or implementation="xla".',
        )
    return {"is_causal": True, "sliding_window_length": before + 1}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(mask: dict[str, Any], *operands: Any) -> Any:
    return tuple(attention_p.bind(*operands, **mask))


def _forward(mask: dict[str, Any], *operands: Any) -> Any:
    results = tuple(attention_p.bind(*operands, **mask))
    return results, (operands, results)


def _backward(mask: dict[str, Any], kept: Any, cotangents: Any) -> Any:
    operands, results = kept
    count = 3 + (len(operands) > 3 and jnp.issubdtype(operands[3].dtype, jnp.floating))  # a bias
    gradients = gradient_p.bind(*operands, *results, cotangents[0], count=count, **mask)
    return *gradients, *[None] * (len(operands) - count)


def _results(query: Any, *_: Any, **mask: Any) -> list[Any]:
    """Returns the types of the attention output and of each query's log-sum-exp."""
    return [query, jax.core.ShapedArray(query.shape[:-1], jnp.float32)]


def _batched(primitive: Primitive, axis: Any, args: Any, dims: Any, **params: Any) -> Any:
    args = [batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(args, dims, strict=True)]
    results = primitive.bind(*args, **params)
    return results, [0] * len(results)


@contextlib.contextmanager
def compiling_stand_in() -> Iterator[set[str]]:
    """Lets the stand-in be compiled in this block. Yields a set, which gets a note if it is."""
    token = _notes.set(notes := set[str]())
    try:
        yield notes
    finally:
        _notes.reset(token)


def _lowered(context: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    if (notes := _notes.get()) is None:
        raise refusal(
            "The step uses cuDNN's attention, which this machine can plan for and cannot run.",
            "Use .report, .explore or .cross_compile here, and run it on a GPU; or give "
            'implementation="xla".',
        )
    notes.add(_STAND_IN)
    kernel = _gradient_kernel if "count" in params else _kernel
    return mlir.lower_fun(functools.partial(kernel, **params))(context, *args)


@jax.named_scope("cudnn_stand_in")
def _kernel(*operands: Any, **mask: Any) -> Any:
    """Reads and writes the buffers that cuDNN would. The values mean nothing.

    The barriers keep XLA from fusing it with its neighbours, as it cannot fuse a library's kernel.
    """
    query, *others = jax.lax.optimization_barrier(operands)
    result = _mixed(query, others[:2])
    return jax.lax.optimization_barrier([result, result.sum(-1, jnp.float32)])


@jax.named_scope("cudnn_stand_in")
def _gradient_kernel(*operands: Any, count: int, **mask: Any) -> Any:
    operands = jax.lax.optimization_barrier(operands)
    query, key, value, *bias = operands[:count]
    result, sums, cotangent = operands[-3:]
    # cuDNN adds up the query's gradient in a float32 workspace.
    workspace = _mixed(query * sums[..., None], [key, value, result * cotangent])
    workspace, *kept = jax.lax.optimization_barrier([workspace, query, key, value, *bias])
    gradients = [_mixed(x, [workspace]) for x in kept[:3]]
    return jax.lax.optimization_barrier([*gradients, *(jnp.flip(x, -1) for x in kept[3:])])


def _mixed(like: jax.Array, others: Sequence[jax.Array]) -> jax.Array:
    """Returns an array like `like` that depends on `others` only within each row and head.

    So XLA splits it as it splits cuDNN's call. The flip keeps it from overwriting an operand.
    """
    result = jnp.flip(like, -1)
    for other in others:
        heads = other[..., :1, :, :1].astype(like.dtype)
        groups = math.gcd(like.shape[-2], other.shape[-2])
        heads = heads.reshape(*heads.shape[:-2], groups, -1, 1)[..., :1, :]
        result = (result.reshape(*like.shape[:-2], groups, -1, like.shape[-1]) + heads).reshape(
            like.shape
        )
    return result


_fused.defvjp(_forward, _backward)
attention_p.def_abstract_eval(_results)
gradient_p.def_abstract_eval(lambda *operands, count, **mask: list(operands[:count]))
for _primitive in attention_p, gradient_p:
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batched, _primitive)
    mlir.register_lowering(_primitive, _lowered)
