"""Matches a caller's pytrees to a saved signature, and gives the results the caller's classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jipu.api.signature import check_alive, check_types, leaf_types
from jipu.archive import trees
from jipu.archive.file import Saved
from jipu.archive.trees import Container, Path, Skeleton
from jipu.errors import Error, refusal
from jipu.report.text import counted


class Fit(NamedTuple):
    """Maps the leaves of calls with one pytree structure to those of the saved program."""

    argument_order: list[int]  # for each saved argument leaf, its position in the call
    result_order: list[int]  # for each returned leaf, its position in the saved results
    out_tree: Any

    def results(self, leaves: Sequence[Any]) -> Any:
        return self.out_tree.unflatten([leaves[i] for i in self.result_order])


class Binder:
    """Binds the arguments after the first `start`. `containers` has the classes of those."""

    def __init__(
        self, saved: Saved, start: int = 0, containers: Mapping[Path, Container] | None = None
    ) -> None:
        self.saved = saved
        self.start = start
        self.containers = containers or {}
        self.first_leaf = sum(node.leaf_count for node in saved.positional[:start])
        avals = [buffer.aval for buffer in saved.plan.arguments[self.first_leaf :]]
        self.names = saved.names[self.first_leaf :]
        self._types = tuple((aval.shape, aval.dtype, aval.weak_type) for aval in avals)
        self._fits: dict[Any, Fit] = {}

    def bind(self, leaves: Sequence[Any], tree: Any) -> tuple[list[Any], Fit]:
        """Checks the leaves of the remaining `(args, kwargs)`, and returns them in saved order."""
        fit = self.fit(tree)
        return self._checked(leaves, fit.argument_order), fit

    def fit(self, tree: Any) -> Fit:
        if (fit := self._fits.get(tree)) is None:
            fit = self._fits[tree] = self._fit(tree)
        return fit

    def bind_leading(self, args: Sequence[Any], what: str) -> tuple[list[Any], Binder]:
        """Returns the leaves of the next few arguments, and a binder for those after them."""
        if len(args) > (room := len(self.saved.positional) - self.start):
            raise refusal(
                f"{what} holds {counted(len(args), 'argument')}, but {self._takes(room)}.",
                "Give only the leading arguments, such as the parameters.",
            )
        leaves, tree = jax.tree.flatten(tuple(args))
        containers = dict(self.containers)
        leaves = self._checked(leaves, self._match(trees.from_treedef(tree), None, containers))
        check_alive(leaves, self.names[: len(leaves)])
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
        self, args: Skeleton, kwargs: Skeleton | None, containers: dict[Path, Container]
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
        names = self.names[: len(leaves)]
        check_types(names, leaf_types(leaves, lambda: names), self._types[: len(leaves)])
        return leaves

    def _label(self, position: int, first_leaf: int) -> str:
        if not self.saved.positional[position].leaf_count:
            return f"Argument {position}"
        return self.names[first_leaf].partition("[")[0].partition(".")[0]

    def _takes(self, count: int) -> str:
        after = f" after the {self.start} that it holds" if self.start else ""
        return f"{self.saved.name} takes {count}{after}"


class Picker:
    """Binds a call to the one of a file's steps that takes its shapes."""

    def __init__(self, binders: Sequence[Binder]) -> None:
        self.binders = binders
        self.name = ", ".join(dict.fromkeys(binder.saved.name for binder in binders))
        self._picked: dict[Any, int] = {}

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[int, list[Any], Fit]:
        """Returns the matching step's position, the leaves in its order, and its `Fit`."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        if len(self.binders) == 1:
            return 0, *self.binders[0].bind(leaves, tree)
        key = tree, leaf_types(leaves, lambda: _given_names(args, kwargs))
        if (number := self._picked.get(key)) is None:
            number = self._picked[key] = self._search(leaves, tree)
        fit = self.binders[number].fit(tree)
        return number, [leaves[i] for i in fit.argument_order], fit

    def _search(self, leaves: Sequence[Any], tree: Any) -> int:
        reasons = []
        for number, binder in enumerate(self.binders):
            try:
                binder.bind(leaves, tree)
            except Error as error:
                reasons.append(str(error).partition("\n")[0])
            else:
                return number
        raise refusal(
            f"The arguments fit none of the {len(reasons)} saved programs:\n    "
            + "\n    ".join(dict.fromkeys(reasons)),
            "Pass shapes that `jipu inspect FILE` lists, or save a program for these too.",
        )


def bind_shared(
    binders: Sequence[Binder], args: Sequence[Any], what: str
) -> tuple[list[Any], list[Binder]]:
    """Does `Binder.bind_leading` for arguments that all of a file's steps take."""
    bound = [binder.bind_leading(args, what) for binder in binders]
    if len({tuple(map(id, leaves)) for leaves, _ in bound}) > 1:
        raise refusal(
            f"The programs take the leaves of {what} in different orders.",
            "Compile all of them with the same containers for those arguments.",
        )
    return bound[0][0], [rest for _, rest in bound]


def _given_names(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[str]:
    pairs = (("args", args), ("kwargs", kwargs))
    return [
        name + jax.tree_util.keystr(path)
        for name, tree in pairs
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
