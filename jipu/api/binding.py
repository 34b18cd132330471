"""Fits a caller's pytrees to a saved signature, and gives the results the caller's classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jipu.api.signature import check_alive, check_types, leaf_types
from jipu.archive import trees
from jipu.archive.file import Saved
from jipu.archive.trees import Container, Node, Path
from jipu.errors import refusal
from jipu.report.text import counted


class Fit(NamedTuple):
    """How calls of one structure correspond to the saved program."""

    argument_order: list[int]  # for each saved leaf, the caller's
    result_order: list[int]  # for each of the caller's leaves, the saved one
    out_tree: Any

    def results(self, leaves: Sequence[Any]) -> Any:
        return self.out_tree.unflatten([leaves[i] for i in self.result_order])


class Binder:
    """Binds the arguments after the first `start`, which were given in `containers` earlier."""

    def __init__(
        self, saved: Saved, start: int = 0, containers: Mapping[Path, Container] | None = None
    ) -> None:
        self.saved = saved
        self.start = start
        self.containers = containers or {}
        self.first_leaf = sum(node.leaf_count for node in saved.positional[:start])
        avals = [buffer.aval for buffer in saved.plan.arguments[self.first_leaf :]]
        self._names = saved.names[self.first_leaf :]
        self._types = tuple((aval.shape, aval.dtype, aval.weak_type) for aval in avals)
        self._fits: dict[Any, Fit] = {}

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[list[Any], Fit]:
        """All the remaining arguments' leaves in the saved order, once they are known to fit."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        if (fit := self._fits.get(tree)) is None:
            fit = self._fits[tree] = self._fit(tree)
        return self._checked(leaves, fit.argument_order), fit

    def bind_leading(self, args: Sequence[Any], what: str) -> tuple[list[Any], Binder]:
        """The leaves of the next few arguments, and a binder for those after them."""
        if len(args) > (room := len(self.saved.positional) - self.start):
            raise refusal(
                f"{what} holds {counted(len(args), 'argument')}, but {self._takes(room)}.",
                "Give only the leading arguments, such as the parameters.",
            )
        leaves, tree = jax.tree.flatten(tuple(args))
        containers = dict(self.containers)
        leaves = self._checked(leaves, self._match(trees.from_treedef(tree), None, containers))
        check_alive(leaves, self._names[: len(leaves)])
        return leaves, Binder(self.saved, self.start + len(args), containers)

    def _fit(self, tree: Any) -> Fit:
        args, kwargs = trees.from_treedef(tree).children
        if len(args.children) != (wanted := len(self.saved.positional) - self.start):
            raise refusal(
                f"The call has {counted(len(args.children), 'positional argument')}, but "
                f"{self._takes(wanted)}.",
                "Pass those that `jipu inspect FILE` lists, without the frozen and leading ones.",
            )
        containers = dict(self.containers)
        order = self._match(args, kwargs, containers)
        results = self.saved.results
        return Fit(
            order, *jax.tree.flatten(trees.build(results, range(results.leaf_count), containers))
        )

    def _match(
        self, args: Node, kwargs: Node | None, containers: dict[Path, Container]
    ) -> list[int]:
        given = [((0, i), node) for i, node in enumerate(args.children, self.start)]
        order: list[int] = []
        for path, node in given if kwargs is None else [*given, ((1,), kwargs)]:
            saved = self.saved.arguments.at(path)
            name = "kwargs" if path == (1,) else self._label(path[1], len(order))
            order += [len(order) + i for i in trees.match(saved, node, name, path, containers)]
        return order

    def _checked(self, leaves: Sequence[Any], order: Sequence[int]) -> list[Any]:
        leaves = [leaves[i] for i in order]
        names = self._names[: len(leaves)]
        check_types(names, leaf_types(leaves, lambda: names), self._types[: len(leaves)])
        return leaves

    def _label(self, position: int, first_leaf: int) -> str:
        if not self.saved.positional[position].leaf_count:
            return f"Argument {position}"
        return self._names[first_leaf].partition("[")[0].partition(".")[0]

    def _takes(self, count: int) -> str:
        after = f" after the {self.start} that it holds" if self.start else ""
        return f"{self.saved.name} takes {count}{after}"
