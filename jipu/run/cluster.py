"""Lets processes compare the calls that they make, and tell each other of failures.

It all goes through the key-value store of `jax.distributed`, so no device takes part. Each joint
call is a numbered round, in which every process posts one message. A process may go on before the
others have posted theirs, and then compares that round during a later call.

A process that waits inside XLA for a peer that has failed would never return. So `together` does
such work on another thread, while the caller's thread watches the store.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import hashlib
import itertools
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import jax

from jipu import compat
from jipu.errors import encodable, refusal
from jipu.frontend.settings import current_settings

_Result = TypeVar("_Result")

_MOST_ROUNDS_AHEAD = 16
_SECONDS_BETWEEN_CHECKS = 0.05  # for failures, while the devices work
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01  # in seconds, while a round is incomplete
_SECONDS_FOR_THE_SENDER = 10  # to report the failure that it has passed on
_SECONDS_AT_EXIT = 10
_FAILURES = "jipu/failures/"
_RESTART = "Start all the processes again, from the last checkpoint."

_rounds = itertools.count()
_unread: deque[int] = deque()
_failure: list[str] = []  # the error that ended the run, once this process knows of it


def gather(value: Any) -> list[Any]:
    """Returns every process's `value`, which JSON must be able to hold."""
    if jax.process_count() == 1:
        return [value]
    return [message["value"] for message in agree({"the call that it makes": "gather"}, {}, value)]


def agree(
    facts: Mapping[str, object], digests: Mapping[str, int] | None = None, value: Any = None
) -> list[Any]:
    """Posts a round and waits for it. If the processes differ, it raises in all of them."""
    compare(0)
    post(facts, digests, value)
    return compare(0)


def post(
    facts: Mapping[str, object], digests: Mapping[str, int] | None = None, value: Any = None
) -> None:
    """Posts this process's message for a new round, without waiting for the others.

    Args:
        facts: What must have the same `repr` in every process, by name.
        digests: Of the arrays that this process has a copy of, by name. Copies must be equal.
        value: For `gather`.
    """
    compare(_MOST_ROUNDS_AHEAD - 1)
    hashes = {name: hashlib.sha256(repr(x).encode()).hexdigest()[:16] for name, x in facts.items()}
    message = json.dumps({"facts": hashes, "digests": digests or {}, "value": value})
    _unread.append(number := next(_rounds))
    _store().key_value_set(f"jipu/rounds/{number}/{jax.process_index()}", message)


def compare(most_left: int) -> list[Any]:
    """Compares the complete rounds, waiting until `most_left` remain. Returns the last of them."""
    messages, pause = [], _FIRST_PAUSE
    while _failure or _unread:
        if not _failure and (complete := _messages(_unread[0])):
            # Every process has posted this round, so all have read the rounds this far back.
            if (old := _unread.popleft() - _MOST_ROUNDS_AHEAD) >= 0 and not jax.process_index():
                _store().key_value_delete(f"jipu/rounds/{old}/")
            _check_facts(messages := complete)
            _check_digests(messages)
            continue
        _raise_if_failed()
        if len(_unread) <= most_left:
            break
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return messages


def together(
    work: Callable[[], _Result],
    watch: Callable[[], tuple[str, BaseException] | None] = lambda: None,
    communicates: bool = True,
) -> _Result:
    """Runs `work`, which may wait for other processes. If it fails in one, all of them raise.

    Args:
        work: It runs on a thread of its own, which is abandoned after a failure.
        watch: Returns the place and the error of a failure that `work` has yet to notice.
        communicates: Whether `work` could wait for ever for a process that made another call.
    """
    if jax.process_count() == 1:
        return work()
    result: Future[_Result] = Future()
    settings = current_settings()

    def run() -> None:
        try:
            with settings.applied():
                result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(None, run, "jipu-together", daemon=True)
    try:
        thread.start()
        while not wait([result], _SECONDS_BETWEEN_CHECKS).done and watch() is None:
            _raise_if_failed()
            if communicates and _unread and (messages := _messages(_unread[0])):
                _check_facts(messages)
    except BaseException as error:
        _abandon(thread, _describe("", error))
        raise
    if failed := watch() or ((raised := result.exception()) and ("", raised)):
        # A direct transfer carries its sender's error, and may arrive before the sender's report.
        is_passed_on = "Error while transferring" in str(failed[1])
        _abandon(thread, _describe(*failed), _SECONDS_FOR_THE_SENDER if is_passed_on else 0)
        raise refusal(_failure[0], _RESTART) from failed[1]
    return result.result()


def _describe(place: str, error: BaseException) -> str:
    process, text = f"Process {jax.process_index()}", str(error).strip()
    if any(word in text.lower() for word in ("gloo", "socketserver")):
        return f"{process} cannot reach another process, which has most likely ended: {text:.300}"
    text = text if len(text) < 600 else f"{text[:200]} ... {text[-400:]}"  # a callback's traceback
    return f"{process} failed{place and ' in '}{place}, with {type(error).__name__}: {text}"


def _abandon(thread: threading.Thread, problem: str, patience: float = 0) -> None:
    """Reports a failure to the other processes, unless one does so within `patience` seconds."""
    if not _failure:
        _failure.append(problem)
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the store has ended too
            deadline = time.monotonic() + patience
            while time.monotonic() < deadline and not _store().key_value_dir_get(_FAILURES):
                time.sleep(_SECONDS_BETWEEN_CHECKS)
            if earlier := _store().key_value_dir_get(_FAILURES):
                _failure[0] = min(earlier)[1]
            else:
                _store().key_value_set(f"{_FAILURES}{jax.process_index()}", encodable(problem))
    # Python must never destroy the backend, which would wait for the transfers that cannot end.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(jax.devices()[0].client))
    if thread.is_alive() and _failure[0] != problem:
        atexit.register(_outwait, thread)


def _outwait(thread: threading.Thread) -> None:
    """Waits for an abandoned thread, which would abort Python if it left XLA during the exit.

    The thread returns only once the failed process has exited, and that process first waits for
    this one to call `shutdown`.
    """
    jax.distributed.shutdown()
    thread.join(_SECONDS_AT_EXIT)


def _raise_if_failed() -> None:
    if not _failure:
        _failure.extend(text for _, text in sorted(_store().key_value_dir_get(_FAILURES)))
    if _failure:
        raise refusal(_failure[0], _RESTART)


def _messages(number: int) -> list[Any]:
    """Returns a round's messages by process, or none if some are missing."""
    posted = _store().key_value_dir_get(f"jipu/rounds/{number}/")
    if len(posted) < jax.process_count():
        return []
    by_process = {int(key.rpartition("/")[2]): text for key, text in posted}
    return [json.loads(by_process[process]) for process in sorted(by_process)]


def _check_facts(messages: list[Any]) -> None:
    for name, first in messages[0]["facts"].items():
        for process, message in enumerate(messages):
            if message["facts"].get(name) != first:
                raise refusal(
                    f"Process {process} differs from process 0 in {name}.",
                    "Run the same script in every process, with the same options, versions and "
                    "seeds, and make the same calls in the same order.",
                )


def _check_digests(messages: list[Any]) -> None:
    firsts: dict[str, tuple[int, int]] = {}
    for process, message in enumerate(messages):
        for name, digest in message["digests"].items():
            holder, first = firsts.setdefault(name, (process, digest))
            if digest != first:
                raise refusal(
                    f"Process {process} differs from process {holder} in the values of {name}.",
                    "Pass the same whole batch and use the same seeds in every process. To load "
                    "only each one's own rows, use jax.make_array_from_process_local_data.",
                )


def _store() -> Any:
    if (client := compat.distributed_client()) is None:
        raise refusal(
            "JAX has several processes, but jax.distributed is not initialized.",
            "Call jax.distributed.initialize() before anything else uses JAX.",
        )
    return client
