"""Rewrites a `lax.while_loop` as a state and one iteration, so that it can span stages.

The state's first value says whether to continue.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import JaxprEqn

from jipu.ir.convert import with_type

# The time models assume that a `while_loop` runs this many iterations.
ASSUMED_ITERATIONS = 64


def initial_state(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """Returns the first state for `one_iteration`, which ends with the loop's own carry."""
    return _state(eqn, operands, operands[len(operands) - len(eqn.outvars) :])


def one_iteration(eqn: JaxprEqn, *operands_and_state: Any) -> list[Any]:
    """Returns the next state, given the loop's operands followed by the current state."""
    operands, state = operands_and_state[: len(eqn.invars)], operands_and_state[len(eqn.invars) :]
    start, tests = eqn.params["cond_nconsts"], len(state) - len(eqn.outvars)
    constants, carry = operands[start : start + eqn.params["body_nconsts"]], state[tests:]
    new = core.jaxpr_as_fun(eqn.params["body_jaxpr"])(*constants, *carry)
    if tests > 1:  # under `vmap`, a row that has stopped keeps its values
        going, axes = state[1], range(state[1].ndim)
        masks = (jax.lax.broadcast_in_dim(going, jnp.shape(x), axes) for x in carry)
        new = list(map(jax.lax.select, masks, new, carry))
    return _state(eqn, operands, new)


def _state(eqn: JaxprEqn, operands: Any, carry: Any) -> list[Any]:
    carry = [with_type(x, var.aval) for x, var in zip(carry, eqn.outvars, strict=True)]
    constants = operands[: eqn.params["cond_nconsts"]]
    (going,) = core.jaxpr_as_fun(eqn.params["cond_jaxpr"])(*constants, *carry)
    going = with_type(going, jax.core.ShapedArray(jnp.shape(going), jnp.dtype(bool)))
    return [going.any(), going, *carry] if jnp.shape(going) else [going, *carry]
