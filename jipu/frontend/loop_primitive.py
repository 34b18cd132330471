"""Defines the micro-batch loop as a primitive. `jipu.jit` pipelines it, and plain JAX scans it.

Parameters:
    body: One micro-batch's forward pass. With `wrt`, its first result is the scalar to
        differentiate, which is not returned.
    sliced: For each operand, whether a micro-batch takes its own entry along axis 0.
    wrt: The positions of the operands to differentiate. Their gradients follow the results:
        summed, or stacked if the operand is sliced.
    maxima: Those of `wrt` whose gradient is the largest over the micro-batches, and not the sum.
    means: Those of `wrt` whose gradient is a running mean, and not the sum.
    accumulate_dtype: The type of the gradients' sums and means; None for that of `sum_dtype`.
    collect: For each result, "sum", "stack" or "last".
    carried: The position and name of each operand that is state. The first results replace them
        from one micro-batch to the next.
    settings: JAX's settings where the loop was written. Its derivative is traced under them.
    rule_effects: The effects that only the rules of custom derivatives have.
    local_divisions: For the report, the lines at which `reduce=None` could not use the whole batch.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jipu import compat
from jipu.errors import is_machinery, refusal
from jipu.frontend.dtypes import needs_x64
from jipu.frontend.effects import DRAWS, all_effects
from jipu.frontend.rules import record_rules, trace_derivative
from jipu.frontend.settings import Settings, current_settings
from jipu.ir.convert import struct
from jipu.mesh.grid import check_reduced


def sum_dtype(dtype: Any) -> Any:
    """Returns the dtype of an accumulator for `dtype`, which is at least 32 bits wide."""
    if jnp.issubdtype(dtype, jnp.inexact):
        narrowest = jnp.float32
    else:
        narrowest = jnp.uint32 if jnp.issubdtype(dtype, jnp.unsignedinteger) else jnp.int32
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize >= 4 else narrowest)


def collected_aval(aval: ShapedArray, collect: str, count: int) -> ShapedArray:
    """Returns the type that `count` values of type `aval` are collected in."""
    shape = (count, *aval.shape) if collect == "stack" else aval.shape
    dtype = sum_dtype(aval.dtype) if collect in ("sum", "max") else aval.dtype
    if not any(spec := check_reduced(aval.sharding.spec)):
        return ShapedArray(shape, dtype)
    spec = PartitionSpec(*[None] * (len(shape) - aval.ndim), *spec)
    return ShapedArray(shape, dtype, sharding=aval.sharding.update(spec=spec))


def starting_total(collect: str, aval: ShapedArray) -> jax.Array:
    """Returns the initial value of an accumulator of type `aval`."""
    if collect == "max":
        return jnp.full_like(struct(aval), -jnp.inf, aval.dtype)
    if compat.is_key(aval):
        return jnp.zeros(aval.shape, aval.dtype)
    return jnp.zeros_like(struct(aval), aval.dtype)


def all_results(params: Mapping[str, Any]) -> list[tuple[ShapedArray, str]]:
    """Returns each output's type in one micro-batch, and how it is collected."""
    body, wrt = params["body"], params["wrt"]
    results = list(zip(body.out_avals[bool(wrt) :], params["collect"], strict=True))
    for i in wrt:
        how = "max" if i in params["maxima"] else "sum"
        results.append((body.in_avals[i], "stack" if params["sliced"][i] else how))
    return results


def _collected_avals(params: Mapping[str, Any]) -> list[ShapedArray]:
    avals, dtype = [], params["accumulate_dtype"]
    for position, (aval, how) in enumerate(all_results(params)):
        total = collected_aval(aval, how, params["micro_batches"])
        is_chosen = dtype is not None and how == "sum" and position >= len(params["collect"])
        avals.append(total.update(dtype=dtype) if is_chosen else total)
    return avals


def running_means(params: Mapping[str, Any]) -> set[int]:
    """Returns the positions of the outputs that are running means."""
    gradients = enumerate(params["wrt"], len(params["collect"]))
    means = set(params["means"])
    return {position for position, i in gradients if i in means}


def mean_weights(seen: Any, replicas: int = 1) -> tuple[Any, Any]:
    """Returns the weights of a running mean of `seen` values, and of the next value.

    The second is divided by `replicas`, because the replicas' means are added up afterwards.
    """
    seen = seen.astype(jnp.float32)
    return seen / (seen + 1), 1 / (replicas * (seen + 1))


def weighted_sum(total: Any, value: Any, decay: Any = None, scale: Any = None) -> Any:
    """Returns `decay * total + scale * value`, rounded once to the type of `total`."""
    if scale is None:
        return total + value.astype(total.dtype)
    wide = total.astype(jnp.float32)
    wide = wide if decay is None else decay * wide
    return (wide + scale * value.astype(jnp.float32)).astype(total.dtype)


def _as_scan(*operands: Any, settings: Settings, rule_effects: Any, **layout: Any) -> list[Any]:
    with settings.applied():
        return _scan(*operands, **layout)


def one_micro_batch(params: Mapping[str, Any]) -> core.Jaxpr:
    """Returns the code that makes one micro-batch's part of each output, gradients included."""
    body, wrt = params["body"], params["wrt"]

    def differentiated(*args: Any) -> list[Any]:
        def objective(chosen: list[Any]) -> tuple[Any, list[Any]]:
            replaced = dict(zip(wrt, chosen, strict=True))
            loss, *rest = core.jaxpr_as_fun(body)(*(replaced.get(i, x) for i, x in enumerate(args)))
            return loss, rest

        gradients, values = jax.grad(objective, has_aux=True)([args[i] for i in wrt])
        return [*values, *gradients]

    types = [struct(aval) for aval in body.in_avals]
    return trace_derivative(differentiated, types, body.jaxpr.eqns) if wrt else body


def _scan(*operands: Any, **params: Any) -> list[Any]:
    run, micro_batches = core.jaxpr_as_fun(one_micro_batch(params)), params["micro_batches"]
    results, means = all_results(params), running_means(params)
    carried = {i: result for result, (i, _) in enumerate(params["carried"])}

    def step(totals: dict[int, Any], iteration: tuple[dict[int, Any], Any]) -> tuple[Any, Any]:
        entries, weights = iteration
        given = entries | {i: totals[result] for i, result in carried.items()}
        values = dict(enumerate(run(*(given.get(i, x) for i, x in enumerate(operands)))))
        totals = {
            i: weighted_sum(total, values[i], *weights)
            if i in means
            else combine(results[i][1], total, values[i])
            for i, total in totals.items()
        }
        return totals, {i: value for i, value in values.items() if i not in totals}

    avals = _collected_avals(params)
    first = {
        i: starting_total(how, avals[i]) for i, (_, how) in enumerate(results) if how != "stack"
    }
    first |= {result: operands[i] for i, result in carried.items()}
    batch = {i: operand for i, operand in enumerate(operands) if params["sliced"][i]}
    weights = mean_weights(jnp.arange(micro_batches)) if means else ()
    totals, stacks = jax.lax.scan(step, first, (batch, weights), length=micro_batches)
    return [value for _, value in sorted((totals | stacks).items())]


def combine(collect: str, total: jax.Array, value: jax.Array) -> jax.Array:
    if collect == "last":
        return value
    value = jnp.asarray(value, total.dtype)
    return total + value if collect == "sum" else jnp.maximum(total, value)


def _abstract_eval(*_: Any, **params: Any) -> tuple[Any, Any]:
    return _collected_avals(params), params["rule_effects"].union(params["body"].effects) - {DRAWS}


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def run(chosen: dict[int, Any]) -> list[Any]:
        return _as_scan(*(chosen.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(run, ({i: primals[i] for i in moving},), (moving,))


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    """Implements `jax.linear_transpose`. A linear function's VJP anywhere is its transpose."""
    unknown = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def run(chosen: dict[int, Any]) -> list[Any]:
        return _as_scan(*(chosen.get(i, x) for i, x in enumerate(operands)), **params)

    _, pull_back = jax.vjp(run, {i: jnp.zeros(a.shape, a.dtype) for i, a in unknown.items()})
    (transposed,) = pull_back(list(map(ad.instantiate_zeros, cotangents)))
    return [transposed.get(i) for i in range(len(operands))]


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    """Maps the body, so that the loop is still there to be pipelined."""
    body, sliced, wrt = params["body"], params["sliced"], params["wrt"]
    # Each lane has a gradient and a state of its own, so those operands are mapped too.
    own = {*wrt, *dict(params["carried"])}
    mapped = [dim is not None or i in own for i, dim in enumerate(dims)]
    operands = [
        jnp.moveaxis(batching.bdim_at_front(x, dim, axis.size), 0, int(cut)) if is_mapped else x
        for x, dim, cut, is_mapped in zip(operands, dims, sliced, mapped, strict=True)
    ]

    def lanes(*args: Any) -> list[Any]:
        in_axes = tuple(0 if is_mapped else None for is_mapped in mapped)
        outputs = jax.vmap(core.jaxpr_as_fun(body), in_axes, 0, axis.name, axis.size)(*args)
        return [outputs[0].sum(), *outputs[1:]] if wrt else outputs

    examples = [x[0] if cut else x for x, cut in zip(operands, sliced, strict=True)]
    with params["settings"].applied():
        lanes_body = jax.make_jaxpr(lanes)(*examples)
        kept = params.keys() - {"body", "settings", "rule_effects"}
        outputs = bind_loop(lanes_body, operands, **{name: params[name] for name in kept})
    return outputs, [int(how == "stack") for _, how in all_results(params)]


def _is_under_checkify() -> bool:
    """Returns whether `checkify` is tracing.

    It takes no rules for new primitives, and so would skip the checks in the loop.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "checked_fun" and is_machinery(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


class _LoopPrimitive(core.Primitive):
    def bind(self, *operands: Any, **params: Any) -> Any:
        if _is_under_checkify():
            raise refusal(
                "checkify cannot see into a micro-batch loop that was traced earlier.",
                "Apply checkify to the plain function, with no jax.jit, or to the loss inside the "
                "loop.",
            )
        return super().bind(*operands, **params)


loop_p = _LoopPrimitive("jipu_micro_batches")
loop_p.multiple_results = True
loop_p.def_impl(_as_scan)
loop_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(loop_p, mlir.lower_fun(_as_scan, multiple_results=True))
ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose
batching.fancy_primitive_batchers[loop_p] = _batch


def bind_loop(
    body: core.Jaxpr,
    operands: Sequence[Any],
    micro_batches: int,
    sliced: Sequence[bool],
    wrt: Sequence[int],
    collect: Sequence[str],
    maxima: Sequence[int] = (),
    carried: Sequence[tuple[int, str]] = (),
    means: Sequence[int] = (),
    accumulate_dtype: Any = None,
    local_divisions: Sequence[str] = (),
) -> list[Any]:
    """Applies the primitive. The constants of the closed jaxpr `body` become unsplit operands."""
    shift = len(body.consts)
    apply = _as_scan if _is_under_checkify() else loop_p.bind
    lifted = compat.with_code(compat.lift_constants(body), effects=body.effects)
    if not all(isinstance(aval, ShapedArray) for aval in lifted.in_avals):
        raise refusal(
            "A micro-batch loop reads a mutable Ref, which cannot be pipelined.",
            "Pass arrays in and return their new values.",
        )
    settings = current_settings()
    if needs_x64(lifted):
        settings = settings.but(jax_enable_x64=True)
    wrt = tuple(shift + i for i in wrt)
    with settings.applied():
        lifted, rules = record_rules(lifted, wrt) if wrt else (lifted, [])
    return apply(
        *body.consts,
        *operands,
        body=lifted,
        settings=settings,
        rule_effects=all_effects(rules),
        micro_batches=micro_batches,
        sliced=(False,) * shift + tuple(sliced),
        wrt=wrt,
        maxima=tuple(shift + i for i in maxima),
        means=tuple(shift + i for i in means),
        accumulate_dtype=accumulate_dtype,
        local_divisions=tuple(local_divisions),
        collect=tuple(collect),
        carried=tuple((shift + i, name) for i, name in carried),
    )
