"""Joins requests into batches of a saved size, and gives each request its own rows back."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jipu.archive.arrays import from_data
from jipu.serve.engine import Engine
from jipu.serve.rows import Family, Rows


class _Request(NamedTuple):
    rows: Rows
    answer: Future[Any]


@dataclass(eq=False)
class _Batch:
    family: Family
    deadline: float
    requests: list[_Request] = field(default_factory=list)
    count: int = 0  # of rows


class Batcher:
    """Collects requests into batches, each of which is one job of the engine.

    A batch accepts requests until it starts. It starts once the devices have room, and it is full
    or its first request has waited for `timeout`. `run` dispatches the step of a given number on a
    batch's leaves, and returns the leaves of its results.
    """

    def __init__(
        self, engine: Engine, timeout: float, run: Callable[[int, Sequence[Any]], list[Any]]
    ) -> None:
        self._engine = engine
        self._timeout = timeout
        self._run = run
        self._open: dict[Family, _Batch] = {}  # under the engine's lock

    def submit(self, rows: Rows) -> Future[Any]:
        engine, family = self._engine, rows.family
        request = _Request(rows, Future())
        with engine.changed:
            engine.wait_for_room()
            batch = self._open.get(family)
            if batch is None or batch.count + rows.size > family.largest:
                batch = _Batch(family, time.monotonic() + self._timeout)
                done = engine.submit(functools.partial(self._start, batch))
                done.add_done_callback(functools.partial(_hand_out, batch))
                self._open[family] = batch
                engine.changed.notify_all()  # the batch before it need wait no longer
            batch.requests.append(request)
            batch.count += rows.size
            if batch.count == family.largest:
                del self._open[family]
                engine.changed.notify_all()
        return request.answer

    def _start(self, batch: _Batch) -> list[Any]:
        engine, family = self._engine, batch.family
        with engine.changed:
            engine.changed.wait_for(
                lambda: engine.is_closed or self._open.get(family) is not batch,
                batch.deadline - time.monotonic(),
            )
            if self._open.get(family) is batch:
                del self._open[family]
        batch.requests = [r for r in batch.requests if r.answer.set_running_or_notify_cancel()]
        if not batch.requests:
            return []
        count = sum(request.rows.size for request in batch.requests)
        size = min(size for size in family.steps if size >= count)
        columns = zip(*(request.rows.leaves for request in batch.requests), strict=True)
        leaves = [_joined(parts, size - count) for parts in columns]
        return self._run(family.steps[size], list(map(from_data, leaves, family.arguments)))


def _joined(parts: Sequence[np.ndarray], padding: int) -> np.ndarray:
    """Concatenates `parts`, and pads with the last row.

    Zeros could cause a NaN or an endless loop.
    """
    return np.concatenate([*parts, parts[-1][-1:].repeat(padding, axis=0)])


def _hand_out(batch: _Batch, done: Future[Any]) -> None:
    try:
        answers = _split(batch, done.result())
    except BaseException as error:
        for request in batch.requests:
            request.answer.set_exception(error)
    else:
        for request, answer in zip(batch.requests, answers, strict=True):
            request.answer.set_result(answer)


def _split(batch: _Batch, results: Sequence[Any]) -> list[Any]:
    """Returns a copy of each request's rows. A view's `base` would expose the whole batch."""
    keys: Mapping[int, Any] = batch.family.key_results
    on_host = [
        np.asarray(jax.random.key_data(x) if i in keys else x) for i, x in enumerate(results)
    ]
    edges = itertools.accumulate((request.rows.size for request in batch.requests), initial=0)
    answers = []
    for request, (start, stop) in zip(batch.requests, itertools.pairwise(edges), strict=True):
        own = [x[start:stop].copy() for x in on_host]
        for position, aval in keys.items():
            own[position] = from_data(own[position], aval)
        answers.append(request.rows.fit.results(own))
    return answers
