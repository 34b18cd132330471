"""Defines `repeat`, the host's loop that runs a step on each element of an infeed."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jipu.api.executable import Executable
from jipu.api.jit import Jitted, jit
from jipu.api.signature import leaf_types
from jipu.errors import check_count, refusal
from jipu.frontend.arguments import describe, leaf_names
from jipu.report.text import counted
from jipu.run.collectives import device_get
from jipu.run.compile import Bar
from jipu.serve.infeed import Infeed
from jipu.serve.interrupts import uninterrupted
from jipu.serve.outfeed import Outfeed, Sent

# The host dispatches one step while another runs. More would only hold more batches in memory.
_STEPS_AHEAD = 2
_SCALARS_IN_BAR = 3


def repeat(
    n: int,
    body: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    infeed: Infeed,
    outfeed: Outfeed | None = None,
    *,
    progress: bool | str | None = None,
) -> Any:
    """Runs `carry, y = body(carry, x)` on the next `n` elements of `infeed`.

    An exception that stops the loop, Ctrl-C included, has the attributes `carry` and `steps`: the
    last good carry, and how many steps led to it.

    Args:
        n: The number of steps.
        body: A function, which is compiled with `jipu.jit`; the result of `jipu.jit`; or an
            `Executable`.
        carry: A pytree that keeps its structure and shapes from step to step.
        infeed: Where each `x` comes from.
        outfeed: Where each `y` goes.
        progress: True or a label shows a bar, with the latest scalars of `y`.

    Returns:
        The last carry.

    Examples:
        >>> import numpy as np
        >>> def body(total, batch):
        ...     return total + batch.sum(), batch.mean()
        >>> batches = jipu.Infeed(np.ones((10, 4), "float32"))
        >>> float(jipu.repeat(10, body, np.float32(0), batches))
        40.0
    """
    _check_arguments(n, body, carry, infeed, outfeed, progress)
    loop = _Loop(_compiled(body), carry, infeed, outfeed)
    del carry  # or the first one would stay in memory
    try:
        with infeed._reading(n), _bar(n, progress) as bar:
            loop.run(n, bar)
    except BaseException as error:
        if isinstance(error, Exception):  # Ctrl-C must not wait for the devices
            loop.go_back_to_good_carry()
        vars(error).update(carry=loop.carry, steps=loop.steps)
        with contextlib.suppress(AttributeError):  # a frozen exception
            error.add_note(_note(loop, n))
        raise
    return loop.carry


class _Running(NamedTuple):
    """Records a step that has been dispatched, and may still fail."""

    carry_before: Any
    sent: Sent
    results: Any


class _Loop:
    def __init__(
        self, body: Jitted | Executable, carry: Any, infeed: Infeed, outfeed: Outfeed | None
    ) -> None:
        self.carry = carry
        self.steps = 0
        self._body = body
        self._infeed = infeed
        self._outfeed = outfeed
        self._element_type: Any = None
        self._running: deque[_Running] = deque()

    def run(self, n: int, bar: Any) -> None:
        running = self._running
        while self.steps < n:
            element = self._next_element(n)
            with uninterrupted():
                self._infeed._advance()
                before = self.carry
                self.carry, y = self._body(before, element)
                self.steps += 1
                sent = Sent(y if jax.process_count() == 1 else device_get(y))
                running.append(_Running(before, sent, (self.carry, y)))
                del before
                if self._outfeed is not None:
                    self._outfeed._put(sent)
            while len(running) >= (_STEPS_AHEAD if self.steps < n else 1):
                self._finish(running[0], bar)
                running.popleft()

    def go_back_to_good_carry(self) -> None:
        """Undoes a step that failed on a device, as when a callback raises, and those after it."""
        for position, step in enumerate(self._running):
            try:
                _wait_for(step.results)
            except Exception:
                undone = list(self._running)[position:]
                self.carry, self.steps = step.carry_before, self.steps - len(undone)
                if self._outfeed is not None:
                    self._outfeed._withdraw([each.sent for each in undone])
                return

    def _next_element(self, n: int) -> Any:
        try:
            element = self._infeed._peek()
        except StopIteration:
            raise refusal(
                f"The infeed ended after {self.steps} of {counted(n, 'step')}.",
                "Ask for fewer steps, or make the data repeat.",
            ) from None
        try:
            if (element_type := _type_of(element)) != self._element_type:
                self._prepare(element, element_type)
        except Exception:
            if self.steps:  # the element is at fault, and must not block the stream for good
                self._infeed._advance()
            raise
        return element

    def _prepare(self, element: Any, element_type: Any) -> None:
        """Compiles and checks the step for a new type of element, before anything is donated."""
        body = self._body
        executable = body.compile(self.carry, element) if isinstance(body, Jitted) else body
        shardings, results = executable._preview(self.carry, element)
        _check_results(self.carry, results)
        if self._outfeed is not None:
            self._outfeed._expect(results[1], is_first=not self.steps)
        own = shardings[len(jax.tree.leaves(self.carry)) :]
        if jax.process_count() == 1:  # several processes place it together, in the step
            self._infeed._place = functools.partial(_place, element_type, own)
        self._element_type = element_type

    def _finish(self, step: _Running, bar: Any) -> None:
        _wait_for(step.results)
        if self._outfeed is not None and self._outfeed._keeps_all:
            step.sent.fetch()
        if bar is not None:
            bar.set_postfix_str(_scalars(step.sent.value), refresh=False)
            bar.update()


def _wait_for(tree: Any) -> None:
    for leaf in jax.tree.leaves(tree):
        if not leaf.is_deleted():
            leaf.block_until_ready()


def _note(loop: _Loop, n: int) -> str:
    done = f"jipu.repeat finished {loop.steps} of {counted(n, 'step')}"
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(loop.carry)):
        return f"{done}. The last carry had been donated, so this exception's .carry is not whole."
    return f"{done}. This exception's .carry is the last good carry, and its .steps is that count."


def _bar(n: int, progress: bool | str | None) -> Any:
    if not progress:
        return contextlib.nullcontext()
    label = progress if isinstance(progress, str) else None
    return Bar(desc=label, total=n, unit="step", miniters=1, mininterval=0.5)


def _scalars(y: Any) -> str:
    scalars = [
        (jax.tree_util.keystr(path, simple=True, separator="."), leaf)
        for path, leaf in jax.tree.leaves_with_path(y)
        if leaf.ndim == 0 and jax.dtypes.issubdtype(leaf.dtype, np.floating)
    ]
    return ", ".join(
        f"{name}={float(leaf):.4g}".removeprefix("=") for name, leaf in scalars[:_SCALARS_IN_BAR]
    )


def _type_of(element: Any) -> Any:
    leaves, tree = jax.tree.flatten(element)
    return tree, leaf_types(leaves, lambda: leaf_names({"The infeed's element": element}))


def _place(expected: Any, shardings: Sequence[Any], element: Any) -> Any:
    """Puts `element` on its devices. One of an unexpected type is left for the loop to check."""
    with contextlib.suppress(Exception):
        if _type_of(element) == expected:
            leaves, tree = jax.tree.flatten(element)
            return tree.unflatten(jax.device_put(leaves, list(shardings)))
    return element


def _compiled(body: Any) -> Jitted | Executable:
    if isinstance(body, Jitted | Executable):
        return body
    try:
        return _remembered(body)
    except TypeError:  # it cannot be hashed
        return jit(body)


@functools.lru_cache(maxsize=8)
def _remembered(body: Callable[..., Any]) -> Jitted:
    """Caches `jit(body)`, so that calling `repeat` in each epoch compiles only once."""
    return jit(body)


def _check_arguments(
    n: Any, body: Any, carry: Any, infeed: Any, outfeed: Any, progress: Any
) -> None:
    probes = [jax.device_put(0), *jax.tree.leaves(carry)]
    if any(isinstance(probe, jax.core.Tracer) for probe in probes):
        raise refusal(
            "jipu.repeat is under jit or another JAX transformation, but it runs on the host.",
            "Call it outside, and give it the step to compile; inside, use jax.lax.scan.",
        )
    check_count("n", n, minimum=0)
    if not callable(body) or isinstance(body, jax.stages.Compiled):
        raise refusal(
            f"body is {describe(body)}.",
            "Give a function (carry, x) -> (carry, y), or one that jipu has compiled.",
        )
    function = body._cache.function if isinstance(body, Jitted) else body
    try:
        inspect.signature(function, follow_wrapped=False).bind(carry, None)
    except TypeError:
        raise refusal(
            "The body cannot be called as body(carry, x).",
            "Wrap it in a function of two arguments: a tuple of all the state, and the batch.",
        ) from None
    except ValueError:  # it has no signature to check
        pass
    if not isinstance(infeed, Infeed):
        raise refusal(f"infeed is {describe(infeed)}.", "Wrap it: jipu.Infeed(batches).")
    if not isinstance(outfeed, Outfeed | None):
        raise refusal(f"outfeed is {describe(outfeed)}.", "Give a jipu.Outfeed(), or None.")
    if not isinstance(progress, bool | str | None):
        raise refusal(f"progress is {progress!r}.", "Give True, or a label for the bar.")


def _check_results(carry: Any, results: Any) -> None:
    if not isinstance(results, tuple | list) or len(results) != 2:
        size = f" of {len(results)}" if isinstance(results, tuple | list) else ""
        raise refusal(
            f"The body returns {describe(results)}{size}, not a pair.",
            "Return (carry, y); either may be None.",
        )
    (before, tree), (after, new_tree) = jax.tree.flatten(carry), jax.tree.flatten(results[0])
    fix = "Return (carry, y), with a carry of the structure and shapes that came in."
    if tree != new_tree:
        raise refusal(f"The body turns a carry of structure {tree} into {new_tree}.", fix)
    for name, old, new in zip(leaf_names({"carry": carry}), before, after, strict=True):
        if np.shape(old) != new.shape:
            raise refusal(f"The body turns {name} from shape {np.shape(old)} to {new.shape}.", fix)
