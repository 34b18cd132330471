"""Implements `jipu.serialized`, which saves memory by running a function on one piece at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp

from jipu import compat
from jipu.errors import check_choice, check_count, refusal
from jipu.frontend.arguments import argument_names, describe, is_array, leaf_names
from jipu.frontend.batch import axis_within, check_axes, leaf_axes
from jipu.frontend.dtypes import summand
from jipu.frontend.loop_primitive import collected_aval, combine, starting_total
from jipu.frontend.outputs import IN_LOOP, Output, describe_outputs
from jipu.options import MOST_MICRO_BATCHES

_P = ParamSpec("_P")


def serialized(
    f: Callable[_P, Any],
    factor: int,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    collect: Any = "concat",
) -> Callable[_P, Any]:
    """Runs `f` on `factor` pieces in turn, so that only one piece's intermediates are alive.

    The backward pass computes each piece again. Under `jipu.value_and_grad` and `jipu.jit`, each
    piece's gradients go straight into the gradient accumulators. It works under plain JAX too.

    Args:
        f: Takes and returns pytrees. What it closes over is not split, and nor are keyword
            arguments.
        factor: The number of equal, consecutive pieces.
        in_axes: For each argument, as a pytree prefix, the axis to split, or `None` to pass it
            whole. Scalars are passed whole. A typed PRNG key that has an axis here is split.
        out_axes: The axis of "stack" and "concat", as a pytree prefix.
        collect: How the pieces' results are joined, as in `jipu.pipeline`.

    Returns:
        A function with the arguments of `f`, which returns the combined results.

    Examples:
        >>> table, h = jnp.eye(4), jnp.ones((6, 4))
        >>> logits = jipu.serialized(lambda rows: h @ rows.T, 2, out_axes=1)  # splits a weight
        >>> loss = jipu.serialized(lambda x: jnp.mean(x**2), 3, collect="mean")  # splits the tokens
        >>> print(logits(table).shape, loss(logits(table)))
        (6, 4) 1.0
    """
    if not callable(f):
        raise refusal(f"{f!r} is not callable.", "Give jipu.serialized a function first.")
    check_count("factor", factor, minimum=1, maximum=MOST_MICRO_BATCHES)
    check_axes(in_axes, out_axes)
    for word in jax.tree.leaves(collect, is_leaf=lambda entry: entry is None):
        check_choice("collect", word, IN_LOOP)

    @functools.wraps(f, updated=())
    def in_pieces(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        names = leaf_names(dict(zip(argument_names(f, len(args)), args, strict=True)))
        pieces = _cut(leaves, names, leaf_axes(in_axes, args, (), None), int(factor))

        def one(piece: dict[int, Any]) -> Any:
            return f(*structure.unflatten(piece.get(i, x) for i, x in enumerate(leaves)), **kwargs)

        return _in_turn(one, pieces, int(factor), collect, out_axes)

    return in_pieces


def _cut(
    leaves: Sequence[Any], names: Sequence[str], axes: Sequence[int | None], factor: int
) -> dict[int, Any]:
    """Returns the split leaves by position, each with a new leading axis of pieces."""
    pieces = {}
    for i, (leaf, name, axis) in enumerate(zip(leaves, names, axes, strict=True)):
        if axis is None or not is_array(leaf) or not (leaf.ndim or compat.is_key(leaf)):
            continue
        if not leaf.ndim:
            pieces[i] = jax.random.split(leaf, factor)
            continue
        if leaf.dtype == jnp.uint32 and leaf.shape == (2,):
            raise refusal(
                f"{name} is {describe(leaf)}: an untyped PRNGKey, which cutting would destroy.",
                "Make it with jax.random.key, and each piece gets a key of its own.",
            )
        shape, axis = leaf.shape, axis_within("in_axes", axis, leaf.ndim, name, leaf)
        if shape[axis] % factor or not shape[axis]:
            raise refusal(
                f"{name} is {describe(leaf)}, whose axis {axis} does not divide into {factor} "
                "pieces.",
                f"Pad it to a multiple of {factor}, choose another factor, or pass it whole with "
                "None in in_axes.",
            )
        parts = (*shape[:axis], factor, shape[axis] // factor, *shape[axis + 1 :])
        pieces[i] = jnp.moveaxis(jnp.reshape(leaf, parts), axis, 0)
    if not pieces:
        raise refusal(
            f"jipu.serialized has nothing to cut among {', '.join(names[:4]) or 'no arguments'}.",
            "Pass an array by position, and give it an axis in in_axes.",
        )
    return pieces


def _in_turn(
    one: Callable[[Any], Any], pieces: dict[int, Any], factor: int, collect: Any, out_axes: Any
) -> Any:
    """Scans `one` over the pieces and returns the collected results. It is traced just once."""
    described: list[Any] = []
    structures = []

    def arrays(piece: dict[int, Any]) -> dict[int, Any]:
        leaves, structure = jax.tree.flatten(result := one(piece))
        described[:] = describe_outputs(result, "the result", collect, out_axes)
        structures.append(structure)
        outputs = ((i, x) for i, x in enumerate(described) if isinstance(x, Output))
        return {i: summand(jnp.asarray(leaves[i]), output.word) for i, output in outputs}

    # JAX remembers the trace of this function, so the scan need not call `one` again.
    again = jax.checkpoint(arrays, prevent_cse=False)
    types = jax.eval_shape(again, {i: x[0] for i, x in pieces.items()})
    words = {i: IN_LOOP[described[i].word] for i in types}

    def step(totals: dict[int, Any], piece: dict[int, Any]) -> tuple[Any, Any]:
        values = again(piece)
        return {i: combine(words[i], total, values.pop(i)) for i, total in totals.items()}, values

    first = {
        i: starting_total(word, collected_aval(jax.typeof(types[i]), word, factor))
        for i, word in words.items()
        if word != "stack"
    }
    totals, stacks = jax.lax.scan(step, first, pieces)
    collected = totals | stacks
    return structures[0].unflatten(
        x.finish(collected[i], factor) if i in collected else x for i, x in enumerate(described)
    )
