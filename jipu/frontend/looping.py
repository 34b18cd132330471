"""Turns one call of a micro-batched function, with pytree arguments, into the loop primitive."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jipu.errors import Error, check_choice, check_count, refusal
from jipu.frontend.arguments import (
    argument_names,
    class_holding,
    leaf_names,
    leaf_spans,
)
from jipu.frontend.batch import check_axes, cut_batch, join_parts, leaf_axes
from jipu.frontend.counts import Body, with_whole_counts
from jipu.frontend.dtypes import summand
from jipu.frontend.gradients import (
    Reductions,
    check_differentiable,
    checked_sum_dtype,
    loss_and_aux,
)
from jipu.frontend.loop_primitive import bind_loop
from jipu.frontend.outputs import IN_LOOP, Output, describe_outputs
from jipu.frontend.recording import recording_rules
from jipu.frontend.state import State
from jipu.frontend.updates import Updates
from jipu.ir.convert import entry_struct, struct, with_type
from jipu.options import MOST_MICRO_BATCHES

_HOW_TO_KEEP = (
    "Return the new value as the state of carry=; for Flax NNX, jipu.nnx.value_and_grad does so. "
    "A parameter that is differentiated cannot be carried: change a copy, as from nnx.clone."
)


@dataclass(frozen=True)
class MicroBatched:
    """Holds the arguments of `value_and_grad`, `grad` or `pipeline`, which has no `argnums`."""

    function: Callable[..., Any]
    micro_batches: int
    in_axes: Any = ...
    out_axes: Any = 0
    collect: Any = ...  # by default, as if for the whole batch: a scalar as the loss, else "concat"
    carry: int | None = None
    argnums: int | tuple[int, ...] | None = None
    has_aux: bool = False
    reduce: str | None = None
    reduce_grads: Any = None
    accumulate_dtype: Any = None
    names: tuple[str, ...] | None = None  # of the arguments, if `function` does not tell

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise refusal(f"{self.function!r} is not callable.", "Give a function first.")
        check_count("micro_batches", self.micro_batches, minimum=1, maximum=MOST_MICRO_BATCHES)
        check_axes(self.in_axes, self.out_axes)
        if self.reduce is not None:
            check_choice("reduce", self.reduce, ("mean", "sum"))
        for word in () if self.collect is ... else jax.tree.leaves(self.collect):
            check_choice("collect", word, IN_LOOP)
        for word in jax.tree.leaves(self.reduce_grads):
            check_choice("reduce_grads", word, ("mean", "sum", "max"))
        checked_sum_dtype(self.accumulate_dtype)
        if self.carry is not None and type(self.carry) is not int:
            raise refusal(
                f"carry is {self.carry!r}.",
                "Give the position of the argument that is state, and pass the state in the call.",
            )
        if self.argnums is not None and {type(i) for i in self.differentiated} != {int}:
            raise refusal(
                f"argnums is {self.argnums!r}.", "Give a position, or several in a tuple."
            )

    @property
    def differentiated(self) -> tuple[int, ...]:
        if self.argnums is None:
            return ()
        return self.argnums if isinstance(self.argnums, tuple) else (self.argnums,)

    def positions(self, count: int) -> tuple[Sequence[int], int | None]:
        """Returns the non-negative positions of the differentiated arguments and of the state."""
        named = [("argnums", i) for i in self.differentiated]
        named += [] if self.carry is None else [("carry", self.carry)]
        for option, position in named:
            if not -count <= position < count:
                raise refusal(
                    f"{option} names argument {position}, but the call has {count} positional "
                    "arguments.",
                    "Pass that argument by position.",
                )
        wrt = [position % count for position in self.differentiated]
        carry = None if self.carry is None else self.carry % count
        if len(set(wrt)) < len(wrt):
            raise refusal(f"argnums={self.argnums} names an argument twice.", "Name each once.")
        if carry in wrt:
            raise refusal(
                f"Argument {carry} is both differentiated and carried, but state has no gradient.",
                "Pass parameters and state as two arguments, and name them with argnums and carry.",
            )
        return wrt, carry

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Returns the last state, the collected results, and the gradients."""
        return _Call(self, args, kwargs).run()


class _Call:
    """Traces one call. Leaves are numbered by their position across all positional arguments."""

    def __init__(self, loop: MicroBatched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._loop, self._kwargs, self._count = loop, kwargs, int(loop.micro_batches)
        self._reduce = loop.reduce or "mean"
        self._leaves, self._structure = jax.tree.flatten(args)
        labels = loop.names or argument_names(loop.function, len(args))
        self._names = leaf_names(dict(zip(labels, args, strict=True)))
        wrt, carry = loop.positions(len(args))
        self._axes = leaf_axes(loop.in_axes, args, wrt or (0,), carry)
        self._cut = cut_batch(self._leaves, self._names, self._axes, self._count)

        spans = leaf_spans(args)
        self._params = [i for position in wrt for i in spans[position]]
        for i in self._params:
            check_differentiable(self._names[i], self._leaves[i])
        chosen = tuple(args[position] for position in wrt)
        self._parameters = chosen[0] if isinstance(loop.argnums, int) else chosen
        self._reductions = Reductions(
            self._reduce,
            loop.reduce_grads if wrt else None,
            self._parameters,
            [self._names[i] for i in self._params],
            [i in self._cut for i in self._params],
            self._count,
            checked_sum_dtype(loop.accumulate_dtype),
        )
        self._state = (
            State(None, (), ()) if carry is None else State(args[carry], spans[carry], self._names)
        )
        self._updates = Updates()
        # The function's results, once it is traced, with a description in place of each array.
        self._results: list[Any] = []
        self._result_structure: Any = None

    def run(self) -> tuple[Any, Any, Any]:
        operands, jaxpr = self._trace()
        if self._state.promote():
            operands, jaxpr = self._trace()
        self._updates.check(jaxpr, _HOW_TO_KEEP)
        numbers = {i: number for number, i in enumerate(operands)}
        jaxpr, carried = self._state.changed(jaxpr, numbers, first=bool(self._params))
        described = [x for x in self._results if isinstance(x, Output)]
        jaxpr, divisions = self._with_whole_counts(jaxpr, operands, carried, described)
        outputs = iter(
            bind_loop(
                jaxpr,
                list(operands.values()),
                self._count,
                sliced=[i in self._cut for i in operands],
                wrt=range(len(self._params)),
                collect=[*("last" for _ in carried), *(IN_LOOP[x.word] for x in described)],
                maxima=self._reductions.maxima,
                means=self._reductions.means,
                accumulate_dtype=self._reductions.dtype,
                carried=[(numbers[i], self._names[i]) for i in carried],
                local_divisions=divisions,
            )
        )
        state = self._state.last({i: next(outputs) for i in carried})
        results = [
            x.finish(next(outputs), self._count) if isinstance(x, Output) else x
            for x in self._results
        ]
        gradients = []
        for number, (i, total) in enumerate(zip(self._params, outputs, strict=True)):
            total = join_parts(total, self._axes[i] or 0) if i in self._cut else total
            total = self._reductions.finish(number, total)
            gradients.append(with_type(total, jax.typeof(self._leaves[i])))
        gradient_tree = jax.tree.structure(self._parameters).unflatten(gradients)
        return state, self._result_structure.unflatten(results), gradient_tree

    def _with_whole_counts(
        self, jaxpr: Jaxpr, operands: dict[int, Any], carried: Sequence[int], results: list[Output]
    ) -> tuple[Jaxpr, list[str]]:
        """Applies `reduce=None` to a body that returns the objective, the state and `results`."""
        if self._loop.reduce is not None or not self._params or self._count == 1:
            return jaxpr, []
        numbers = {i: number for number, i in enumerate(operands)}
        ranks = {i: jnp.ndim(self._leaves[i]) for i in self._cut}
        axes = {numbers[i]: (self._axes[i] or 0) % n if n else None for i, n in ranks.items()}
        state = {numbers[i]: position for position, i in enumerate(carried, 1)}
        averaged = [i for i, x in enumerate(results, 1 + len(carried)) if x.word != "last"]
        body = Body(jaxpr, self._count, range(len(self._params)), axes, state, [0, *averaged])
        return with_whole_counts(body, list(operands.values()))

    def _trace(self) -> tuple[dict[int, Any], Any]:
        """Returns the primitive's operands and body. Other leaves and keywords are closed over."""
        operands = {i: jnp.asarray(self._leaves[i]) for i in self._params}
        operands |= self._cut | self._state.operands()

        def body(*values: Any) -> list[Any]:
            return self._body(self._state.typed(dict(zip(operands, values, strict=True))))

        types = [
            (entry_struct if i in self._cut else struct)(jax.typeof(x)) for i, x in operands.items()
        ]
        return operands, jax.make_jaxpr(body)(*types)

    def _body(self, given: dict[int, Any]) -> list[Any]:
        """Returns the objective if there is one, then the next state, then the results."""
        loop = self._loop
        with self._explaining_fixed_shapes():
            args = self._structure.unflatten(given.get(i, x) for i, x in enumerate(self._leaves))
            self._updates = Updates()
            self._updates.watch(args, self._names)
            with recording_rules(given[i] for i in self._params):
                result = loop.function(*args, **self._kwargs)
        self._updates.note(result)
        state: list[Any] = []
        if loop.carry is not None:
            state, result = self._state.split(result)
        if loop.argnums is None:
            described = self._describe(result, "the result")
        else:
            loss, aux = result = loss_and_aux(result, loop.has_aux)
            described = [Output(self._reduce, 0, jax.typeof(loss)), *self._describe(aux, "aux")]
        leaves, self._result_structure = jax.tree.flatten(result)
        self._results = described
        terms = [
            summand(jnp.asarray(leaf), output.word)
            for leaf, output in zip(leaves, described, strict=True)
            if isinstance(output, Output)
        ]
        objective = [self._reductions.objective(terms[0])] if self._params else []
        return [*objective, *state, *terms]

    @contextlib.contextmanager
    def _explaining_fixed_shapes(self) -> Iterator[None]:
        """Explains an error that comes from a pytree class which records its leaves' shapes."""
        try:
            yield
        except Exception as error:
            holder = None if isinstance(error, Error) else class_holding(self._structure, self._cut)
            if holder is None or not self._takes_whole_batch():
                raise
            raise refusal(
                f"{self._names[holder[1]]} is split into micro-batches, but the function then "
                f"fails: {error!s:.200}",
                f"If its {holder[0].__name__} records the batch size, pass the bare arrays and "
                f"build the {holder[0].__name__} inside the function, from their shapes.",
            ) from error

    def _takes_whole_batch(self) -> bool:
        args = self._structure.unflatten(self._leaves)
        with contextlib.suppress(Exception):
            jax.eval_shape(lambda: (self._loop.function(*args, **self._kwargs), None)[1])
            return True
        return False

    def _describe(self, tree: Any, name: str) -> list[Any]:
        loop = self._loop
        return describe_outputs(tree, name, loop.collect, loop.out_axes, self._reduce)
