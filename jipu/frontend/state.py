"""Tracks the types of the argument that `carry` names, and which of its leaves really change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.arguments import describe, is_numeric
from jipu.frontend.updates import passed_through, source_of
from jipu.ir.convert import with_type


class State:
    """Holds the carried state. Leaves are numbered by position across all positional arguments.

    The loop's buffers are strongly typed, so a weak type is put back wherever the user sees one.
    """

    def __init__(self, tree: Any, span: Sequence[int], names: Sequence[str]) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._names = names
        self._first = dict(zip(span, leaves, strict=True))
        for i, leaf in self._first.items():
            if not is_numeric(leaf):
                raise refusal(
                    f"{names[i]} is {describe(leaf)}, but carried state must be arrays.",
                    "Pass it as another argument, or close over it.",
                )
        self._types = {i: jax.typeof(leaf) for i, leaf in self._first.items()}
        self._promoted: dict[int, jax.core.ShapedArray] = {}
        self._may_promote = True

    def operands(self) -> dict[int, jax.Array]:
        return {i: _strong(jnp.asarray(x), self._types[i]) for i, x in self._first.items()}

    def typed(self, given: dict[int, Any]) -> dict[int, Any]:
        """Returns the body's inputs with the state's weak types restored."""
        return given | {i: with_type(given[i], aval) for i, aval in self._types.items()}

    def split(self, result: Any) -> tuple[list[jax.Array], Any]:
        """Returns the leaves of the next state, and the rest of what the function returned."""
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise refusal(
                f"With carry the function must return a pair, but it gave {describe(result)}.",
                "Return (state, result); with has_aux=True, (state, (loss, aux)).",
            )
        leaves, structure = jax.tree.flatten(result[0])
        if structure != self._structure:
            raise refusal(
                f"The carried state comes in as {self._structure}, but goes out as {structure}.",
                "Return (state, result), the state first and with the structure that it came in.",
            )
        return [self._next(i, x) for i, x in zip(self._first, leaves, strict=True)], result[1]

    def promote(self) -> bool:
        """Gives each Python scalar the type that the function returned for it, as `lax.scan` does.

        Returns whether any type changed, in which case the function must be traced again.
        """
        self._types |= self._promoted
        self._may_promote = False
        return bool(self._promoted)

    def changed(
        self, jaxpr: Jaxpr, inputs: Mapping[int, int], first: int
    ) -> tuple[Jaxpr, list[int]]:
        """Drops the body's outputs for state that it never changes, such as frozen weights.

        Returns the new body and the leaves that do change. `inputs` maps each leaf to its position
        among the body's inputs, and the state's outputs start at position `first`.
        """
        if not self._first:
            return jaxpr, []
        sources, results = passed_through(jaxpr), jaxpr.jaxpr.outvars
        end = first + len(self._first)
        kept = {
            i: atom
            for i, atom in zip(self._first, results[first:end], strict=True)
            if source_of(atom, sources) is not jaxpr.jaxpr.invars[inputs[i]]
        }
        outputs = [*results[:first], *kept.values(), *results[end:]]
        unnamed = compat.make_jaxpr([], [], []).jaxpr.debug_info  # it names no results
        return compat.with_code(jaxpr, outvars=outputs, debug_info=unnamed), list(kept)

    def last(self, changed: Mapping[int, jax.Array]) -> Any:
        leaves = self._first | dict(changed)
        return self._structure.unflatten(
            with_type(jnp.asarray(leaf), self._types[i]) for i, leaf in leaves.items()
        )

    def _next(self, i: int, leaf: Any) -> jax.Array:
        old = self._types[i]
        new = jax.typeof(leaf) if is_numeric(leaf) else None
        if new is not None and new.shape == old.shape:
            if old.weak_type and self._may_promote and new != old and not compat.is_key(new):
                dtype = jax.dtypes.result_type(self._first[i], leaf)
                self._promoted[i] = old.update(dtype=dtype, weak_type=new.weak_type)
                return jnp.asarray(leaf)
            if new.dtype == old.dtype:
                return _strong(jnp.asarray(leaf), old)
        raise refusal(
            f"{self._names[i]} is carried, and comes in as {describe(old)} but goes out as "
            f"{describe(leaf if new is None else new)}.",
            "Return it with the shape and dtype that it came in, or start it with the new ones.",
        )


def _strong(array: jax.Array, like: jax.core.ShapedArray) -> jax.Array:
    return with_type(array, like.update(weak_type=False))
