"""`Runtime`: a saved program, served from inside another application."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from jipu.api.binding import Binder, Fit
from jipu.api.load import Loaded, read_runnable
from jipu.api.signature import check_alive
from jipu.archive import trees
from jipu.archive.file import Saved
from jipu.errors import Error, refusal
from jipu.files import path_text
from jipu.run.devices import copy
from jipu.serve.engine import Engine
from jipu.serve.infeed import snapshot


class Runtime:
    """Serves a saved program from background threads, with its weights resident on the devices.

    Any number of threads may call it. Requests start in the order of their arrival, and overlap in
    the pipeline. It holds copies of the leading arguments, and never donates an array of the
    caller's. Use it in a `with` block, or `close` it.

    Args:
        path: A file from `Executable.save`.
        *leading_args: The arguments after the frozen ones that are the same in every request.
        carry: Whether the program is `(state, x) -> (state, y)`. The last leading argument, or else
            the last frozen one, is the first state, and a call returns `y`.
    """

    def __init__(
        self, path: str | os.PathLike[str], *leading_args: Any, carry: bool = False
    ) -> None:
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
        path = path_text(path)
        saved = read_runnable(path)
        leading, rest = Binder(saved, saved.frozen_count).bind_leading(leading_args, "leading_args")
        self._carries = carry
        self._state_at = _state_leaves(saved, rest) if carry else range(0)
        self._program = Loaded(path, saved, saved.donated.intersection(self._state_at))
        self._binder = Binder(self._program._saved, rest.start, rest.containers)
        self._held = self._program._in_place(
            [*self._program._saved.frozen, *map(snapshot, leading)]
        )
        # The caller may go on to donate its own, and the program donates the state.
        for position in {*self._state_at, *range(len(saved.frozen), len(self._held))}:
            self._held[position] = copy(self._held[position])
        self._dispatching = threading.Lock()
        # Thread-local settings do not reach the engine's threads by themselves.
        self._x64 = jax.config.values["jax_enable_x64"]
        self._engine = Engine(depth=saved.plan.ipus + 2)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs one request and waits for its answer."""
        if self._engine.is_calling_back:
            raise refusal(
                "A future's callback cannot wait for the Runtime whose thread runs it.",
                "Use runtime.submit there.",
            )
        job = self._job(args, kwargs, snapshot)
        # In the engine's thread, Ctrl-C cannot stop a step that has used up the state.
        return self._engine.submit(job).result() if self._carries else self._engine.call(job)

    def submit(self, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queues one request, waiting first while the queue is full.

        A request that does not fit the program gets a future with a `jipu.Error`.
        """
        self._engine.check_open()
        try:
            job = self._job(args, kwargs, _own)
        except Error as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        return self._engine.submit(job)

    @property
    def state(self) -> Any:
        """A copy of the state after all the requests that have been accepted."""
        if not self._carries:
            raise refusal("This Runtime keeps no state.", "Create it with carry=True.")
        if not self._engine.is_calling_back:
            with contextlib.suppress(Error):  # it is closed
                return self._engine.submit(self._copy_state).result()
            self._engine.close()  # another thread's may not have finished
        return self._copy_state()

    def close(self) -> None:
        """Finishes the requests that were accepted, and ends the threads."""
        self._engine.close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<jipu.Runtime {self._binder.saved.name}>"

    def _job(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], hold: Callable[[Any], Any]
    ) -> Callable[[], Any]:
        """Checks a request in the caller's thread, where an error can name the caller's line."""
        leaves, fit = self._binder.bind(args, kwargs)
        check_alive(leaves, self._binder.saved.names[self._binder.first_leaf :])
        return functools.partial(self._run, list(map(hold, leaves)), fit)

    def _copy_state(self) -> Any:
        with self._dispatching, jax.enable_x64(self._x64):
            leaves = [copy(self._held[position]) for position in self._state_at]
        node = self._binder.saved.results.children[0]
        return trees.build(node, leaves, self._binder.containers)

    def _run(self, leaves: Sequence[Any], fit: Fit) -> Any:
        with self._dispatching, jax.enable_x64(self._x64):
            results = self._program._run([*self._held, *leaves])
            if not self._carries:
                return fit.results(results)
            self._held[self._state_at.start :] = results[: len(self._state_at)]
        return fit.results(results)[1]


def _own(leaf: Any) -> Any:
    """A copy that outlasts whatever the caller does next, a donation included."""
    return copy(leaf) if isinstance(leaf, jax.Array) else snapshot(leaf)


def _state_leaves(saved: Saved, rest: Binder) -> range:
    """The state's positions among the arguments' leaves, if the program returns its next value."""
    fix = "Save a program (state, x) -> (state, y), and give jipu.Runtime(path, state, carry=True)."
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
