"""How processes find out that they are not making the same call.

A first call waits for the answer before anything runs. A later one only posts its facts, and the
answer is read by the next call that finds it ready, so that no process waits for another.
"""

from __future__ import annotations

import functools
import hashlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jipu.errors import refusal
from jipu.options import REPLICA_AXIS
from jipu.run.devices import mesh_of

# The table's size is fixed, so that processes which compare different things still meet.
_MOST_FACTS = 8
_unread: deque[tuple[Agreement, Any]] = deque()


class Agreement:
    """Facts that every process must have. Their `repr`s are compared."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._names = list(facts)
        row = np.zeros((_MOST_FACTS, hashlib.sha512().digest_size), np.uint8)
        for number, fact in enumerate(facts.values()):
            row[number] = np.frombuffer(hashlib.sha512(repr(fact).encode()).digest(), np.uint8)
        self._table = stacked(row)

    def post(self) -> None:
        _read_answers(wait=False)
        _unread.append((self, _comparer()(self._table)))

    def check(self, differs: np.ndarray) -> None:
        for name, column in zip(self._names, differs.T, strict=False):
            if column.any():
                raise refusal(
                    f"Process {column.argmax()} differs from process 0 in {name}.",
                    "Run the same script in every process, with the same options, versions and "
                    "seeds, and make the same calls in the same order.",
                )


def agree(facts: Mapping[str, Any]) -> None:
    """Refuses, in every process, unless all have the same `facts`."""
    _read_answers(wait=True)
    Agreement(facts).post()
    _read_answers(wait=True)


def _read_answers(wait: bool) -> None:
    while _unread and (wait or _unread[0][1].is_ready()):
        agreement, answer = _unread.popleft()
        agreement.check(np.asarray(answer))


def stacked(own: Any) -> jax.Array:
    """Every process's `own` array as one, along a new axis 0."""
    sharding = _by_process()
    (device,) = sharding.addressable_devices
    shape, shard = (jax.process_count(), *own.shape), jax.device_put(own[None], device)
    return jax.make_array_from_single_device_arrays(shape, sharding, [shard])


def gather(tree: Any) -> Any:
    """Arrays from `stacked`, whole in every process."""
    return _gatherer()(tree)


def everywhere() -> NamedSharding:
    """A copy on the first device of each process."""
    return _by_process().update(spec=PartitionSpec())


@functools.cache
def _by_process() -> NamedSharding:
    devices = tuple(jax.local_devices(i)[0] for i in range(jax.process_count()))
    return NamedSharding(mesh_of(devices), PartitionSpec(REPLICA_AXIS))


@functools.cache
def _comparer() -> Any:
    """On the devices: XLA runs a CPU program with no arithmetic in the caller's thread."""

    def differs(table: jax.Array) -> jax.Array:
        table = jax.lax.with_sharding_constraint(table, everywhere())
        return (table != table[0]).any(axis=-1)

    return jax.jit(differs, out_shardings=everywhere())


@functools.cache
def _gatherer() -> Any:
    return jax.jit(lambda tree: tree, out_shardings=everywhere())
