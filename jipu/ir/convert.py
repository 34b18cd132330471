"""Converts between regions and JAX.

A pass writes new ops as a Python function, which `emit` traces. In the other direction,
`as_function` lets JAX trace, differentiate or compile a region.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core, source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives
from jax.interpreters import partial_eval

from jipu import compat
from jipu.errors import is_users_file
from jipu.ir.ops import (
    Atom,
    Checkpoint,
    Op,
    Operation,
    Origin,
    Region,
    copy_op,
    like,
    rename,
    substitute,
)
from jipu.ir.signature import CUSTOM_RULES

_IDENTITY = "jipu.identity"
_CALLS = (primitives.jit_p, primitives.closed_call_p)

# Returns a distinct object for each state of JAX's tracing settings, for use in cache keys.
context_key = compat.per_context(object)


def called_jaxpr(eqn: JaxprEqn) -> Jaxpr | None:
    """Returns the closed jaxpr of `eqn` if it is a plain call, such as a `jit`, and else None."""
    return next(compat.inner_jaxprs(eqn.params)) if eqn.primitive in _CALLS else None


def is_library_call(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` calls a library function.

    JAX caches such a function's jaxpr, so the tracebacks inside it point to its first use.
    """
    jaxprs = compat.inner_jaxprs(eqn.params)
    is_call = eqn.primitive in (*_CALLS, *CUSTOM_RULES)
    return is_call and not is_users_file(next(jaxprs).jaxpr.debug_info.func_filename or "")


def struct(aval: Any) -> jax.ShapeDtypeStruct:
    """Returns `aval` as a `ShapeDtypeStruct`.

    It keeps the sharding only under the mesh that `aval` was traced on, and only if that mesh has
    Explicit or Manual axes, which are part of a type.
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_typed = (
        bool(mesh.explicit_axes or mesh.manual_axes)
        and getattr(aval.sharding, "mesh", None) == mesh
    )
    sharding = aval.sharding if is_typed else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def entry_struct(stacked: ShapedArray) -> jax.ShapeDtypeStruct:
    """Returns the type of one entry along axis 0."""
    return struct(core.mapped_aval(stacked.shape[0], 0, stacked))


def with_type(array: jax.Array, like: ShapedArray) -> jax.Array:
    """Returns `array` with the dtype and the weak type of `like`."""
    aval = jax.typeof(array)
    if (aval.dtype, aval.weak_type) == (like.dtype, like.weak_type):
        return array
    if not like.weak_type:
        return jax.lax.convert_element_type(array, like.dtype)
    cast = jax.lax.convert_element_type_p
    return cast.bind(array, new_dtype=like.dtype, weak_type=True, sharding=None)


def to_jaxpr(region: Region, scopes: Sequence[str] | None = None) -> Jaxpr:
    """Returns `region` as a closed jaxpr. `scopes`, if given, replaces each op's name scope."""
    eqns = []
    for op, scope in zip(region.ops, scopes or (op.origin.scope for op in region.ops), strict=True):
        info = source_info_util.SourceInfo(
            op.origin.traceback, source_info_util.new_name_stack(scope)
        )
        eqns.append(
            op.operation.eqn.replace(
                invars=list(op.inputs), outvars=list(op.outputs), source_info=info
            )
        )
    return compat.make_jaxpr(region.inputs, eqns, region.outputs)


def call_or_checkpoint(eqn: JaxprEqn) -> Jaxpr | None:
    """Returns the closed jaxpr of a plain call or of the user's `jax.checkpoint`, and else None."""
    is_checkpoint = eqn.primitive is primitives.remat_p and not eqn.params["differentiated"]
    return next(compat.inner_jaxprs(eqn.params)) if is_checkpoint else called_jaxpr(eqn)


def from_jaxpr(
    jaxpr: Jaxpr,
    inner: Callable[[JaxprEqn], Jaxpr | None] = called_jaxpr,
    records_checkpoints: bool = False,
) -> Region:
    """Returns a closed jaxpr as a region, inlining each jaxpr that `inner` finds in an equation.

    With `records_checkpoints`, the ops of an inlined `jax.checkpoint` remember it. An op can have
    only one, so a checkpoint inside another is then not inlined.
    """
    ops: list[Op] = []

    def inline(
        jaxpr: Jaxpr, args: Sequence[Atom], outside: Origin, checkpoint: Checkpoint | None
    ) -> tuple[Atom, ...]:
        names = dict(zip(jaxpr.jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True):
            names[var] = Var(var.aval)
            ops.append(Op(_constant(value), (), (names[var],), outside, checkpoint=checkpoint))
        for eqn in jaxpr.jaxpr.eqns:
            scope = "/".join(filter(None, (outside.scope, *compat.name_stack(eqn)[0])))
            operands = substitute(eqn.invars, names)
            is_recorded = records_checkpoints and eqn.primitive is primitives.remat_p
            if not (is_recorded and checkpoint) and (body := inner(eqn)) is not None:
                own = Checkpoint(eqn.params["policy"]) if is_recorded else checkpoint
                results = inline(body, operands, Origin(scope, calls=(*outside.calls, eqn)), own)
            else:
                results = tuple(Var(var.aval) for var in eqn.outvars)
                origin = Origin(scope, eqn.source_info.traceback, calls=outside.calls)
                ops.append(Op(Operation(eqn), operands, results, origin, checkpoint=checkpoint))
            names.update(zip(eqn.outvars, results, strict=True))
        return substitute(jaxpr.jaxpr.outvars, names)

    inputs = tuple(Var(var.aval) for var in jaxpr.jaxpr.invars)
    outputs = inline(jaxpr, inputs, Origin(), None)
    return Region(inputs, tuple(ops), outputs)


def emit(
    function: Callable[..., Any],
    args: Sequence[Atom],
    static: tuple[Hashable, ...] = (),
    **fields: Any,
) -> tuple[list[Op], tuple[Atom, ...]]:
    """Returns the ops and results of `function(*static, *args)`. Each op takes `fields`."""
    region = _traced(function, static, tuple(atom.aval for atom in args), context_key())
    names = dict(zip(region.inputs, args, strict=True))
    ops = [copy_op(op, names, **fields) for op in region.ops]
    return ops, substitute(region.outputs, names)


def traced(function: Callable[..., Any], eqn: JaxprEqn, args: Sequence[Atom]) -> Jaxpr:
    """Returns the jaxpr of `function(eqn, *args)`, as if it were written where `eqn` was."""
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        return jax.make_jaxpr(functools.partial(function, eqn))(*(struct(a.aval) for a in args))


def identity_op(value: Atom, output: Var | None = None, **fields: Any) -> Op:
    """Returns an op that copies `value`, for a place that needs the result of an op."""
    (op,), _ = emit(_pass_on, (value,), **fields)
    return op if output is None else replace(op, outputs=(output,))


def replacing(
    op: Op, function: Callable[..., Any], *static: Hashable, args: Any = None
) -> list[Op]:
    """Returns ops that compute the results of `op` as `function(*static, *operands)`."""
    with op.operation.eqn.ctx.manager:
        ops, values = emit(function, op.inputs if args is None else args, static, **like(op))
    return defining(op.outputs, values, ops, **like(op))


def scan_like(scan: JaxprEqn, body: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    """Runs a scan with the settings and the order of operands of `scan`, but with this `body`."""
    constants, carried = compat.scan_layout(scan.params)

    def iteration(carry: Any, xs: Any) -> Any:
        results = list(body(*operands[:constants], *carry, *xs))
        return results[:carried], results[carried:]

    settings = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    first, xs = list(operands[constants:][:carried]), list(operands[constants + carried :])
    carry, ys = jax.lax.scan(iteration, first, xs, **settings)
    return [with_type(x, var.aval) for x, var in zip((*carry, *ys), scan.outvars, strict=True)]


def only_results(op: Op, results: Sequence[Var]) -> list[Op]:
    """Returns ops that compute only these results of `op`, with its dead code eliminated."""
    inputs = [Var(atom.aval) for atom in op.inputs]
    eqn = op.operation.eqn.replace(invars=inputs, outvars=list(op.outputs))
    whole = compat.make_jaxpr(inputs, [eqn], results)
    part, _ = partial_eval.dce_jaxpr(whole.jaxpr, [True] * len(results), instantiate=True)
    region = from_jaxpr(compat.closed(part))
    names = dict(zip(region.inputs, op.inputs, strict=True))
    ops = [copy_op(each, names, **like(op)) for each in region.ops]
    return defining(results, substitute(region.outputs, names), ops, **like(op))


def defining(
    outputs: Sequence[Var], values: Sequence[Atom], ops: Sequence[Op], **fields: Any
) -> list[Op]:
    """Returns `ops` with `values` renamed to `outputs`, adding copies where needed."""
    made = {var for op in ops for var in op.outputs}
    names: dict[Var, Atom] = {}
    copies = []
    for output, value in zip(outputs, values, strict=True):
        if isinstance(value, Var) and value in made and value not in names:
            names[value] = output
        else:
            copies.append(identity_op(value, output, **fields))
    return [rename(op, names) for op in (*ops, *copies)]


def is_identity(op: Op) -> bool:
    return op.primitive is primitives.name_p and op.params["name"] == _IDENTITY


def zeros_ops(output: Var, **fields: Any) -> list[Op]:
    """Returns ops that fill `output` with zeros."""
    ops, (zeros,) = emit(_zeros, (), (output.aval,), **fields)
    return [*ops, identity_op(zeros, output, **fields)]


def as_body(region: Region) -> Jaxpr:
    """Returns `region` as a closed jaxpr to nest in another. Equations keep their own scopes."""
    eqns = (
        op.operation.eqn.replace(invars=list(op.inputs), outvars=list(op.outputs))
        for op in region.ops
    )
    return compat.make_jaxpr(region.inputs, list(eqns), region.outputs)


def as_function(region: Region, scopes: Sequence[str] | None = None) -> Callable[..., Any]:
    """Returns `region` as a function that JAX can trace."""
    return core.jaxpr_as_fun(to_jaxpr(region, scopes))


def _zeros(aval: ShapedArray) -> jax.Array:
    zeros = jnp.zeros(aval.shape, aval.dtype)
    return with_type(zeros, aval) if aval.weak_type else zeros


def _pass_on(value: Any) -> Any:
    return primitives.name_p.bind(value, name=_IDENTITY)


@functools.lru_cache(maxsize=4096)
def _traced(
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    avals: tuple[ShapedArray, ...],
    context: object,
) -> Region:
    del context  # only a part of the cache's key
    return from_jaxpr(jax.make_jaxpr(functools.partial(function, *static))(*map(struct, avals)))


def _constant(value: Any) -> Operation:
    (eqn,) = jax.make_jaxpr(jax.jit(lambda: value))().jaxpr.eqns
    return Operation(eqn)
