"""Describes the arguments that a compiled step takes, and checks them before anything runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from jipu.errors import refusal
from jipu.frontend.arguments import describe
from jipu.frontend.batch import PASS_THE_MASK

LeafType: TypeAlias = tuple[tuple[int, ...], Any, bool]  # shape, dtype, whether weakly typed
_SUSPECT = (jax.core.Tracer, np.ma.MaskedArray)  # JAX may give these the type of a plain array


def leaf_types(leaves: Sequence[Any], names: Callable[[], Sequence[str]]) -> tuple[LeafType, ...]:
    """Returns the types of arrays, scalars or `jax.ShapeDtypeStruct`s. `names` is for errors."""
    types = []
    aval: Any
    for position, leaf in enumerate(leaves):
        if _holds_data(type(leaf)):  # `jax.typeof` takes ten times as long, on every call
            aval = leaf.aval
            types.append((aval.shape, aval.dtype, aval.weak_type))
            continue
        try:
            aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        except (TypeError, ValueError, OverflowError):
            aval = None
        is_plain = type(aval) is jax.core.ShapedArray and not isinstance(leaf, _SUSPECT)
        if not is_plain and (fault := _fault(leaf, aval)):
            raise refusal(f"{names()[position]} is {fault[0]}.", fault[1])
        dtype = aval.dtype
        if aval is leaf:
            dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        types.append((aval.shape, dtype, aval.weak_type))
    return tuple(types)


def _is_array_type(kind: type) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


_holds_data: Callable[[type], bool] = functools.cache(_is_array_type)


def _fault(leaf: Any, aval: Any) -> tuple[str, str] | None:
    """Returns the problem and its fix if a step cannot take `leaf`, and otherwise None."""
    if isinstance(leaf, jax.core.Tracer):
        return (
            "a traced value: jipu.jit is under a JAX transformation",
            "Make jipu.jit the outermost one, and transform the plain function.",
        )
    if isinstance(leaf, np.ma.MaskedArray):
        return "a masked array, and JAX has no masks", PASS_THE_MASK
    if isinstance(leaf, jax.Ref) or getattr(leaf, "is_ref", False):
        return (
            "a mutable Ref, which cannot be pipelined",
            "Pass its value, ref[...], and return the new one.",
        )
    if not isinstance(aval, jax.core.ShapedArray | jax.ShapeDtypeStruct):
        return (
            f"{describe(leaf)}, which JAX cannot hold in an array",
            "Take it out of the arguments (in Equinox, with eqx.partition(model, "
            "eqx.is_array)), or pass it as an argument of its own in static_argnums.",
        )
    if any(map(jax.export.is_symbolic_dim, aval.shape)):
        return (
            f"of the symbolic shape {aval.shape}, but cuts and schedules depend on sizes",
            "Give whole numbers, and compile once for each size.",
        )
    return None


def check_types(
    names: Sequence[str], types: tuple[LeafType, ...], compiled: tuple[LeafType, ...]
) -> None:
    """Refuses other shapes and dtypes than a program was `compiled` for."""
    if types != compiled:
        for name, given, wanted in zip(names, types, compiled, strict=True):
            if given[:2] != wanted[:2]:
                raise refusal(
                    f"{name} is {given[1]} of shape {given[0]}, but the program was compiled "
                    f"for {wanted[1]} of shape {wanted[0]}.",
                    "Pass that shape and dtype, or compile it again.",
                )


def check_alive(leaves: Sequence[Any], names: Sequence[str]) -> None:
    """Refuses leaves that hold no data."""
    for name, leaf in zip(names, leaves, strict=True):
        if _holds_data(type(leaf)):
            if leaf.is_deleted():
                raise refusal(
                    f"{name} has been deleted, most likely by a call that it was donated to.",
                    "Pass the value which that call returned, or leave it out of donate_argnums.",
                )
        elif isinstance(leaf, jax.ShapeDtypeStruct):
            raise refusal(
                f"{name} is a ShapeDtypeStruct, which has no values to run on.",
                "Pass an array. Shapes are enough for .report and .compile.",
            )


@dataclass(frozen=True)
class Signature:
    """Describes the results of one compiled step, and its arguments other than static ones."""

    in_tree: Any  # of `(args, kwargs)`
    out_tree: Any
    names: tuple[str, ...]  # of the arguments' leaves
    types: tuple[LeafType, ...]

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns the leaves of a call's arguments, after checking their structure and types."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree != self.in_tree:
            raise refusal(
                f"The arguments have the structure {_outline(tree)}, but the program was compiled "
                f"for {_outline(self.in_tree)}.",
                "Pass arguments of that structure, or compile it again.",
            )
        check_types(self.names, leaf_types(leaves, lambda: self.names), self.types)
        return leaves


def _outline(tree: Any) -> str:
    args, kwargs = tree.children()
    text = str(tree if kwargs.num_leaves else args).removeprefix("PyTreeDef(").removesuffix(")")
    return text if len(text) <= 300 else text[:300] + "..."
