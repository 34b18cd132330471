"""Defines `Outfeed`, which collects what the steps of a `repeat` send to the host."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jipu import compat
from jipu.errors import check_choice, refusal


class Sent:
    """Holds one step's output, which stays on the devices until it is fetched."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def fetch(self) -> Any:
        """Moves the value to NumPy, which frees its device memory. Typed keys stay JAX arrays."""
        self.value = jax.tree.map(lambda x: x if compat.is_key(x) else np.asarray(x), self.value)
        return self.value


class Outfeed:
    """Collects the `y` of each step of a `repeat`. Any thread may drain it at any time.

    Args:
        mode: "all" keeps every element until it is dequeued; "last" keeps only the newest.

    Examples:
        >>> import numpy as np
        >>> infeed, outfeed = jipu.Infeed(np.arange(3, dtype="float32")), jipu.Outfeed()
        >>> jipu.repeat(3, lambda carry, x: (carry, {"square": x * x}), (), infeed, outfeed)
        ()
        >>> outfeed.dequeue()
        {'square': array([0., 1., 4.], dtype=float32)}
    """

    def __init__(self, mode: str = "all") -> None:
        check_choice("mode", mode, ("all", "last"))
        self._keeps_all = mode == "all"
        self._waiting: deque[Sent] = deque(maxlen=None if self._keeps_all else 1)
        self._shapes: Any = None
        self._lock = threading.Lock()

    def dequeue(self) -> Any:
        """Removes what has arrived and returns it as NumPy arrays; None if nothing has.

        In mode "all" the elements are stacked on a new axis 0.
        """
        with self._lock:
            taken = list(self._waiting)
            self._waiting.clear()
        if not taken:
            return None
        values = [sent.fetch() for sent in taken]
        return jax.tree.map(_stack, *values) if self._keeps_all else values[0]

    def _expect(self, element: Any, is_first: bool) -> None:
        """Refuses elements that could not be stacked with the earlier ones."""
        leaves, tree = jax.tree.flatten(element)
        shapes = tree, [leaf.shape for leaf in leaves]
        with self._lock:
            if self._keeps_all and shapes != self._shapes and (self._waiting or not is_first):
                now, before = (tree.unflatten(each) for tree, each in (shapes, self._shapes))
                raise refusal(
                    f"This step's output has the shapes {now}, which the Outfeed cannot stack "
                    f"with the earlier {before}.",
                    "Pad or drop a short last batch, or use another Outfeed.",
                )
            self._shapes = shapes

    def _put(self, sent: Sent) -> None:
        with self._lock:
            self._waiting.append(sent)

    def _withdraw(self, failed: Sequence[Sent]) -> None:
        with self._lock:
            while self._waiting and any(self._waiting[-1] is sent for sent in failed):
                self._waiting.pop()


def _stack(*leaves: Any) -> Any:
    if compat.is_key(leaves[0]):
        return jnp.stack(leaves)
    return np.stack(leaves)
