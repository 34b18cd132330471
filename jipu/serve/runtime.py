"""Defines `Runtime`, which serves a saved program from inside another application."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import jax

from jipu.api.binding import Binder, Fit, Picker, bind_shared
from jipu.api.load import compile_steps, place_once, read_runnable
from jipu.api.signature import check_alive
from jipu.archive import trees
from jipu.errors import Error, refusal
from jipu.files import path_text
from jipu.run.devices import copy
from jipu.serve.batching import Batcher
from jipu.serve.engine import Engine
from jipu.serve.infeed import snapshot
from jipu.serve.rows import find_families, read_rows


class Runtime:
    """Serves a saved program from background threads, with its weights resident on the devices.

    Any number of threads may call it. Requests start in the order of their arrival, and overlap in
    the pipeline. It holds copies of the leading arguments, and never donates an array of the
    caller's. Use it in a `with` block, or `close` it.

    Args:
        path: A file from `jipu.save` or `Executable.save`.
        *leading_args: The arguments after the frozen ones that are the same in every request.
        carry: Whether the program is `(state, x) -> (state, y)`. The last leading argument, or else
            the last frozen one, is the first state, and a call returns `y`.
        batch_timeout: Seconds that a request may wait for others. Giving it declares that rows
            along axis 0 are independent: waiting requests are joined, padded to the smallest saved
            size that holds them, and each gets its own rows back, as NumPy arrays.

    Examples:
        >>> import numpy as np
        >>> jipu.jit(lambda x: 2 * x).compile(np.ones((8, 2), "float32")).save("double.jipu")
        >>> with jipu.Runtime("double.jipu", batch_timeout=0.002) as runtime:
        ...     runtime(np.ones((1, 2), "float32"))
        array([[2., 2.]], dtype=float32)
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *leading_args: Any,
        carry: bool = False,
        batch_timeout: float | None = None,
    ) -> None:
        _check_options(carry, batch_timeout)
        path = path_text(path)
        steps = read_runnable(path)
        binders = [Binder(step, step.frozen_count) for step in steps]
        leading, rests = bind_shared(binders, leading_args, "leading_args")
        self._carries = carry
        state_at = range(0)
        for rest in rests if carry else ():
            state_at = _state_leaves(rest)
        if batch_timeout is not None:
            find_families(rests)  # refuses before anything is compiled
        self._flat = compile_steps(path, steps, donatable=state_at)
        frozen, fixed = steps[0].frozen, rests[0].first_leaf - len(state_at)
        given = [*frozen, *map(snapshot, leading)]
        # Copy the caller's arrays, which it may donate later, and the state, which the programs
        # donate.
        held = place_once(self._flat, given, copied=range(min(len(frozen), fixed), len(given)))
        self._held, self._state = [own[:fixed] for own in held], held[0][fixed:]
        # Drop the file's own arrays, which would keep a second copy of the weights alive.
        self._picker = Picker(
            [
                Binder(replace(rest.saved, plan=flat._plan, frozen=()), rest.start, rest.containers)
                for rest, flat in zip(rests, self._flat, strict=True)
            ]
        )
        self._dispatching = threading.Lock()
        # Thread-local settings do not reach the engine's threads by themselves.
        self._x64 = jax.config.values["jax_enable_x64"]
        self._engine = Engine(depth=max(step.plan.ipus for step in steps) + 2)
        self._batcher = None
        if batch_timeout is not None:
            self._families = find_families(self._picker.binders)
            self._batcher = Batcher(self._engine, float(batch_timeout), self._dispatch)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs one request and waits for its answer."""
        if self._engine.is_calling_back:
            raise refusal(
                "A future's callback cannot wait for the Runtime whose thread runs it.",
                "Use runtime.submit there.",
            )
        if self._batcher is not None:
            return self.submit(*args, **kwargs).result()
        job = self._job(args, kwargs, snapshot)
        # In the engine's thread, Ctrl-C cannot stop a step that has donated the state.
        return self._engine.submit(job).result() if self._carries else self._engine.call(job)

    def submit(self, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queues one request, waiting first while the queue is full.

        Args:
            *args: The arguments after the frozen and leading ones.
            **kwargs: The keyword arguments.

        Returns:
            A future of the answer. If the request does not fit the program, it holds a
            `jipu.Error`.
        """
        self._engine.check_open()
        try:
            if self._batcher is None:
                queue = functools.partial(self._engine.submit, self._job(args, kwargs, _own))
            else:
                rows = read_rows(self._families, args, kwargs)
                queue = functools.partial(self._batcher.submit, rows)
        except Error as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        return queue()

    @property
    def state(self) -> Any:
        """Returns a copy of the state after all the requests that have been accepted."""
        if not self._carries:
            raise refusal("This Runtime keeps no state.", "Create it with carry=True.")
        if not self._engine.is_calling_back:
            with contextlib.suppress(Error):  # it is closed
                return self._engine.submit(self._copy_state).result()
            self._engine.close()  # another thread may still be closing it
        return self._copy_state()

    def close(self) -> None:
        """Finishes the requests that were accepted, and ends the threads."""
        self._engine.close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<jipu.Runtime {self._picker.name}>"

    def _job(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], hold: Callable[[Any], Any]
    ) -> Callable[[], Any]:
        """Checks a request in the caller's thread, where an error can name the caller's line."""
        number, leaves, fit = self._picker.bind(args, kwargs)
        check_alive(leaves, self._picker.binders[number].names)
        return functools.partial(self._run, number, list(map(hold, leaves)), fit)

    def _copy_state(self) -> Any:
        with self._dispatching, jax.enable_x64(self._x64):
            leaves = list(map(copy, self._state))
        binder = self._picker.binders[0]
        return trees.build(binder.saved.results.children[0], leaves, binder.containers)

    def _run(self, number: int, leaves: Sequence[Any], fit: Fit) -> Any:
        results = fit.results(self._dispatch(number, leaves))
        return results[1] if self._carries else results

    def _dispatch(self, number: int, leaves: Sequence[Any]) -> list[Any]:
        with self._dispatching, jax.enable_x64(self._x64):
            results = self._flat[number]._run([*self._held[number], *self._state, *leaves])
            self._state = results[: len(self._state)]
        return results


def _check_options(carry: Any, batch_timeout: Any) -> None:
    if not isinstance(carry, bool):
        raise refusal(
            f"carry is a {type(carry).__name__}.",
            "Pass the first state by position: jipu.Runtime(path, state, carry=True).",
        )
    if jax.process_count() > 1:
        raise refusal(
            "A Runtime cannot order its requests across several processes.",
            "Call the result of jipu.load in every process instead.",
        )
    if batch_timeout is None:
        return
    is_number = isinstance(batch_timeout, numbers.Real) and not isinstance(batch_timeout, bool)
    if not is_number or not 0 <= float(batch_timeout) <= threading.TIMEOUT_MAX:
        raise refusal(
            f"batch_timeout is {batch_timeout!r:.40}.",
            "Give a finite number of seconds, 0 or more, such as 0.002.",
        )
    if carry:
        raise refusal(
            "batch_timeout is given with carry=True, but padding would change the state.",
            "Leave one of them out.",
        )


def _own(leaf: Any) -> Any:
    """Returns a copy that stays valid even if the caller overwrites or donates the original."""
    return copy(leaf) if isinstance(leaf, jax.Array) else snapshot(leaf)


def _state_leaves(rest: Binder) -> range:
    """Returns the state's leaf positions, after checking that the program returns a next state."""
    fix = "Save a program (state, x) -> (state, y), and give jipu.Runtime(path, state, carry=True)."
    saved = rest.saved
    if not rest.start:
        raise refusal("carry=True needs a first state.", fix)
    state, results, plan = saved.positional[rest.start - 1], saved.results, saved.plan
    if results.kind not in ("tuple", "list") or len(results.children) != 2:
        raise refusal(f"carry=True, but {saved.name} does not return a pair.", fix)
    if list(trees.leaf_paths(state)) != list(trees.leaf_paths(results.children[0])):
        raise refusal(
            f"carry=True, but the first result of {saved.name} differs in structure from its "
            f"argument {rest.start - 1}, the state.",
            fix,
        )
    positions = range(rest.first_leaf - state.leaf_count, rest.first_leaf)
    for position, slot in zip(positions, plan.results, strict=False):
        old, new = plan.buffers[position].aval, plan.buffers[slot].aval
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise refusal(
                f"carry=True, but {saved.name} turns {saved.names[position]} from {old.dtype} of "
                f"shape {old.shape} into {new.dtype} of shape {new.shape}.",
                fix,
            )
    return positions
