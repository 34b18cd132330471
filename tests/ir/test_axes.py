"""For each op and each factor of its rule: splitting, applying and joining equals applying."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

from jipu import compat
from jipu.ir import axes
from jipu.ir.convert import from_jaxpr
from jipu.ir.nested import resized, rule_of
from jipu.ir.primitives import ELEMENTWISE, UPDATES
from tests.oracle import assert_close, normal

ROWS = np.array([3, 0, 2, 2])


@jax.custom_vjp
def clipped_rows(x):
    return x


clipped_rows.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.abs(g).max(-1, keepdims=True),))


def keys(x):
    return jax.vmap(jax.random.key)(x[:, 0, 0].argsort())


def square(x):
    return x @ x.mT + jnp.eye(6)


# Each function of a [4, 6, 2] array, and the axes on which its first op of that name can be split.
CASES = {
    "mul": (lambda x: x * x[:, :1], "012"),
    "name": (lambda x: jax.ad_checkpoint.checkpoint_name(x, "x"), "012"),
    "stop_gradient": (lax.stop_gradient, "012"),
    "device_put": (lambda x: jax.device_put(x, jax.memory.Space.Device), "012"),
    "optimization_barrier": (lambda x: lax.optimization_barrier((x, x.T)), "012"),
    "bitcast_convert_type": (lambda x: lax.bitcast_convert_type(x, jnp.uint8), "012"),
    "random_seed": (keys, "0"),
    "random_bits": (lambda x: jax.vmap(lambda k: jax.random.bits(k, (4,)))(keys(x)), "0"),
    "random_split": (lambda x: jax.vmap(jax.random.split)(keys(x)), "0"),
    "random_fold_in": (lambda x: jax.vmap(jax.random.fold_in)(keys(x), ROWS), "0"),
    "random_unwrap": (lambda x: jax.random.key_data(keys(x)), "0"),
    "random_wrap": (lambda x: jax.random.wrap_key_data(x.view(jnp.uint32)), "01"),
    "cholesky": (lambda x: jnp.linalg.cholesky(square(x)), "0"),
    "eigh": (lambda x: jnp.linalg.eigh(square(x)), "0"),
    "lu": (lambda x: lax.linalg.lu(square(x)), "0"),
    "qr": (jnp.linalg.qr, "0"),
    "svd": (jnp.linalg.svd, "0"),
    "triangular_solve": (lambda x: lax.linalg.triangular_solve(square(x), x, left_side=True), "0"),
    "fft": (jnp.fft.rfft, "01"),
    "cumsum": (lambda x: x.cumsum(1), "02"),
    "split": (lambda x: jnp.split(x, [2], 1), "02"),
    "top_k": (lambda x: lax.top_k(x, 2), "01"),
    "sort": (lambda x: x.argsort(0), "12"),
    "concatenate": (lambda x: jnp.concatenate([x, 2 * x[:1]]), "12"),
    "iota": (lambda x: lax.broadcasted_iota(int, x.shape, 1), ""),
    "slice": (lambda x: lax.slice(x, (0, 1, 0), (4, 6, 2), (1, 2, 1)), "02"),
    "dynamic_slice": (lambda x: lax.dynamic_slice(x, (1, 1, 1), (4, 2, 2)), "02"),
    "dynamic_update_slice": (lambda x: lax.dynamic_update_slice(x, x[:, 4:], (1, 1, 1)), "02"),
    "tile": (lambda x: jnp.tile(x, (1, 2, 1)), "02"),
    "gather": (lambda x: x[:, ROWS], "02"),
    "gather, batched": (lambda x: jax.vmap(lambda x, i: x[i])(x, ROWS.reshape(4, 1)), "02"),
    "scatter-add": (lambda x: x.at[:, ROWS].add(x[:, :4]), "02"),
    "scatter, batched": (lambda x: jax.vmap(lambda x, i: x.at[i].set(x[1]))(x, ROWS), "02"),
    "argmax": (lambda x: x.argmax(1), "02"),
    "broadcast_in_dim": (lambda x: lax.broadcast_in_dim(x[:, :1], (4, 4, 6, 2), (0, 2, 3)), "02"),
    "conv_general_dilated": (lambda x: lax.conv(x, x[:2], (1,), "SAME"), "01"),
    "dot_general": (lambda x: jnp.einsum("bik,bjk->bij", x, x[:, :4]), "012"),
    "pad": (lambda x: lax.pad(x, 1.0, [(1, -1, 0), (0, 0, 0), (0, 0, 1)]), "1"),
    "reduce_and": (lambda x: (x > -1).all((0, 2)), "012"),
    "reduce_or": (lambda x: (x > 0.5).any(0), "012"),
    "reduce_xor": (lambda x: lax.reduce_xor(x > 0, (0,)), "012"),
    "reduce_max": (lambda x: x.at[3, 0, 0].set(jnp.nan).max(0), "012"),
    "reduce_min": (lambda x: x.min(0), "012"),
    "reduce_prod": (lambda x: x.prod(0), "012"),
    "reduce_sum": (lambda x: x.sum((0, 1)), "012"),
    "reshape": (lambda x: x.reshape(2, 2, 1, 12), "01"),
    "reshape, across axes": (lambda x: x.reshape(6, 8), "0"),
    "reshape, transposing": (lambda x: lax.reshape(x, (12, 4), (1, 2, 0)), "01"),
    "rev": (lambda x: jnp.flip(x, 1), "02"),
    "squeeze": (lambda x: x[:, :1].squeeze(1), "02"),
    "stack": (lambda x: jnp.stack([x, -x], 1), "012"),
    "transpose": (lambda x: x.transpose(1, 2, 0), "012"),
    "unstack": (lambda x: jnp.unstack(x, axis=2), "01"),
    "scan": (lambda x: lax.fori_loop(0, 2, lambda _, x: x @ x.mT @ x / 9, x), "0"),
    "scan, mapping": (lambda x: lax.map(lambda row: row - row.mean(0), x), "02"),
    "scan, carrying": (lambda x: lax.scan(lambda a, b: (a + b, a), x[0], x), "01"),
    "cond": (lambda x: lax.cond(True, jnp.sort, lambda x: x.cumsum(1), x), "0"),
    "while": (lambda x: lax.while_loop(lambda x: x[0].sum() > 9, jnp.sin, x), ""),
    "scan, outer product": (lambda x: lax.map(lambda r: (r[:, None] * r).sum(0), x), "02"),
    "custom_jvp_call": (jax.nn.softplus, "012"),
    "custom_vjp_call": (clipped_rows, "01"),
}


def applied(eqn, operands):
    inputs, outputs = ([core.Var(x.aval) for x in atoms] for atoms in (eqn.invars, eqn.outvars))
    eqns = [eqn.replace(invars=inputs, outvars=outputs)]
    return core.jaxpr_as_fun(compat.make_jaxpr(inputs, eqns, outputs))(*operands)


def in_parts(eqn, rule, factor, operands):
    """Applies `eqn` to two parts, unequal where the factor allows it, and joins the results."""
    count, outcomes = axes.granularity(eqn, rule, [factor]), []
    for start, stop in (0, 1), (1, count):
        parts = [
            lax.slice_in_dim(x, *(x.shape[at] * end // count for end in (start, stop)), axis=at)
            if (at := own.index(factor) if factor in own else None) is not None
            else x
            for x, own in zip(operands, rule.operands, strict=True)
        ]
        outcomes.append(applied(resized(eqn, [factor], Fraction(stop - start, count)), parts))
    if rule.is_reduced(factor):
        return list(map(getattr(lax, rule.combiner), *outcomes))
    return [
        jnp.concatenate(pair, own.index(factor)) if factor in own else pair[0]
        for own, *pair in zip(rule.results, *outcomes, strict=True)
    ]


@pytest.mark.parametrize("case", CASES)
def test_splitting_applying_and_joining_equals_applying(case):
    (function, splittable), x = CASES[case], normal(0, 4, 6, 2)
    region = from_jaxpr(jax.make_jaxpr(function)(x))
    name = case.split(",")[0].replace("-", "_")
    op = next(op for op in region.ops if op.primitive.name.replace("-", "_") == name)
    eqn, rule = op.operation.eqn, rule_of(op.operation.eqn)
    named = {f for own in (*rule.operands, *rule.results) for f in own} - {None}

    def outcomes(x):
        values = dict(zip(region.inputs, [x], strict=True))
        for each in region.ops[: region.ops.index(op) + 1]:
            operands = [values[a] if isinstance(a, core.Var) else a.val for a in each.inputs]
            values.update(zip(each.outputs, applied(each.operation.eqn, operands), strict=True))
        factors = [f for f in named if axes.granularity(eqn, rule, [f]) > 1]
        return [values[v] for v in op.outputs], [in_parts(eqn, rule, f, operands) for f in factors]

    whole, joined = jax.jit(outcomes)(x)

    first = next((own for own in rule.operands if own), ())
    assert "".join(str(axis) for axis, f in enumerate(first) if f is not None) == splittable
    for each in joined:
        assert_close(each, whole, 1e-4)


def test_the_parts_of_a_custom_derivative_keep_its_rule():
    x, weights = normal(0, 4, 6, 2), normal(1, 4, 6, 2)
    (eqn,) = jax.make_jaxpr(clipped_rows)(x).eqns
    parted = functools.partial(in_parts, eqn, rule_of(eqn), 0)

    gradient = jax.grad(lambda x: (parted([x])[0] * weights).sum())(x)

    assert_close(gradient, jax.grad(lambda x: (clipped_rows(x) * weights).sum())(x))


def test_each_kind_of_rule_has_a_case():
    tested = {axes._TABLE.get(case.split(",")[0]) for case in CASES}

    assert {name for name, rule in axes._TABLE.items() if rule not in tested} <= (
        ELEMENTWISE | UPDATES
    )
