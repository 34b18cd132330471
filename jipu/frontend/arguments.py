"""Names the leaves of a call's arguments, and broadcasts pytree prefixes over them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jipu.errors import refusal
from jipu.options import where_it_belongs


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, bool | int | float | complex)


def describe(leaf: Any) -> str:
    """Describes `leaf` for an error message, as in "float32 of shape (8, 4)"."""
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return f"{leaf.dtype} of shape {tuple(leaf.shape)}"
    return f"a {type(leaf).__name__}"


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """Returns the names of the first `count` positional arguments of `function`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names[:count], *(f"{rest}[{i}]" for i in range(count - len(names)))]


def merge_static(args: Iterable[Any], static: Mapping[int, Any]) -> list[Any]:
    """Returns `args` with the `static` ones put back at their positions."""
    merged = list(args)
    for position in sorted(static):
        merged.insert(position, static[position])
    return merged


def leaf_names(trees: Mapping[str, Any]) -> list[str]:
    """Returns a path such as "params['w']" for each leaf of the named `trees`."""
    return [
        name + jax.tree_util.keystr(path)
        for name, tree in trees.items()
        for path, _ in jax.tree.leaves_with_path(tree)
    ]


def leaf_spans(args: Sequence[Any]) -> list[range]:
    """Returns, for each argument, the positions of its leaves among those of all `args`."""
    ends = itertools.accumulate((len(jax.tree.leaves(arg)) for arg in args), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def class_holding(tree: Any, leaves: Collection[int], start: int = 0) -> tuple[type, int] | None:
    """Returns a custom pytree class in `tree` that holds one of the `leaves`, and that leaf."""
    own = next((i for i in leaves if start <= i < start + tree.num_leaves), None)
    if own is None or tree.node_data() is None:
        return None
    if not issubclass(kind := tree.node_data()[0], dict | list | tuple):
        return kind, own
    for child in tree.children():
        if found := class_holding(child, leaves, start):
            return found
        start += child.num_leaves
    return None


def refuse_keywords(function: str, given: Mapping[str, Any], fixes: Mapping[str, str]) -> None:
    """Refuses unknown keywords. A JAX keyword in `fixes` is allowed if it is None, False or ()."""
    for name, value in given.items():
        if name not in fixes:
            fix = where_it_belongs(name, value) or f"See help({function})."
            raise refusal(f"{function} has no argument {name!r}.", fix)
        if not (value is None or value is False or (type(value) is tuple and not value)):
            raise refusal(f"{function} does not take {name}.", fixes[name])


def spread_prefix(name: str, prefix: Any, tree: Any) -> Sequence[Any]:
    """Returns the entry of `prefix` that covers each leaf of `tree`. `None` is an entry too."""
    try:
        spread = jax.tree.broadcast(prefix, tree, is_leaf=lambda entry: entry is None)
    except (ValueError, TypeError):
        raise refusal(
            f"{name}={prefix!r:.300} does not match the structure "
            f"{jax.tree.structure(tree)!s:.300}.",
            "Give one value for everything, or a prefix of that structure.",
        ) from None
    return jax.tree.structure(tree).flatten_up_to(spread)
