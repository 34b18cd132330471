"""Differentiates NNX objects over micro-batches, with their other variables as carried state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from jipu.errors import refusal
from jipu.frontend.arguments import argument_names
from jipu.frontend.looping import MicroBatched
from jipu.nnx.step import is_object, objects_in


class Gradient:
    """Runs one gradient call.

    The loop takes each object's differentiated variables in the object's position, and all other
    variables as a last argument.
    """

    def __init__(
        self, loop: MicroBatched, wrt: Sequence[nnx.DiffState], args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._loop = loop
        self._labels = argument_names(loop.function, len(args))
        loop.positions(len(args))  # refuses those that the call does not have
        filters = {x.argnum % len(args): x.filter for x in wrt}
        pairs, self._structure = jax.tree.flatten_with_path((args, kwargs), is_leaf=is_object)
        self._leaves = [leaf for _, leaf in pairs]
        self._names: dict[int, str] = {}
        self._filters: dict[int, Any] = {}
        for i, ((side, key, *path), leaf) in enumerate(pairs):
            is_differentiated = side.idx == 0 and key.idx in filters
            # As in NNX, a variable that is given bare is differentiated whatever its type.
            if is_object(leaf) and not (is_differentiated and isinstance(leaf, nnx.Variable)):
                label = key.key if side.idx else self._labels[key.idx]
                self._names[i] = label + jax.tree_util.keystr(tuple(path))
                if is_differentiated:
                    self._filters[i] = filters[key.idx]
        # What two objects share belongs to the first, so the differentiated ones come first.
        self._order = sorted(self._names, key=lambda i: i not in self._filters)
        self._graphs, self._parameters, self._state = self._split(self._leaves)

    def run(self) -> tuple[Any, Any]:
        loop = self._loop
        held = dict.fromkeys(self._order) | self._parameters
        args, kwargs = self._structure.unflatten(held.get(i, x) for i, x in enumerate(self._leaves))
        in_axes = (*loop.in_axes, None) if isinstance(loop.in_axes, list | tuple) else loop.in_axes
        loop = replace(
            loop,
            function=self._micro_batch,
            in_axes=in_axes,
            argnums=jax.tree.map(lambda position: position % len(args), loop.argnums),
            carry=len(args),
            names=(*self._labels, "state"),
        )
        state, result, gradients = loop.run((*args, self._state), kwargs)
        for i in self._order:
            nnx.update(self._leaves[i], state[self._names[i]])
        return result, gradients

    def _split(self, leaves: Sequence[Any]) -> tuple[dict[int, Any], dict[int, Any], Any]:
        graphs, parameters, state = {}, {}, {}
        with nnx.split_context() as context:
            for i in self._order:
                if i in self._filters:
                    graphs[i], parameters[i], rest = context.split(leaves[i], self._filters[i], ...)
                else:
                    graphs[i], rest = context.split(leaves[i])
                state[self._names[i]] = rest
        return graphs, parameters, state

    def _micro_batch(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, state = self._structure.flatten_up_to((args[:-1], kwargs)), args[-1]
        given = {i: leaves[i] for i in self._filters}
        with nnx.merge_context() as context:
            for i in self._order:
                parts = [given[i]] if i in given else []
                leaves[i] = context.merge(self._graphs[i], state[self._names[i]], *parts)
        args, kwargs = self._structure.unflatten(leaves)
        result = self._loop.function(*args, **kwargs)
        graphs, parameters, state = self._split(leaves)
        for i in (i for i in self._order if graphs[i] != self._graphs[i]):
            raise refusal(
                f"The loss adds, removes or sets an attribute of {self._names[i]}, but all "
                "micro-batches must find the same structure.",
                "Make the change before the call. For what a layer sows, call nnx.pop inside the "
                "loss, and return the values as aux.",
            )
        for i, old in given.items():  # so that the loop sees, and refuses, a changed parameter
            for variable, new in zip(objects_in(old), objects_in(parameters[i]), strict=True):
                variable.set_raw_value(new.get_raw_value())
        return state, result
