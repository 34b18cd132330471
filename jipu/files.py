"""Checks a user's path, and replaces a file so that a failed write leaves the old one."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from typing import BinaryIO

from jipu.errors import refusal


def path_text(path: object) -> str:
    """Returns `path` as a string, after checking that the system can take it as a file's name."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)):
        raise refusal(f"path is {path!r:.100}.", "Give a file's name, as a string or a Path.")
    try:
        if b"\0" not in os.fsencode(text):
            return text
        character = "\0"
    except UnicodeEncodeError as error:
        character = text[error.start]
    raise refusal(
        f"path is {path!r:.100}, and a file's name cannot hold {character!r}.",
        "Give a name without that character.",
    )


def check_is_file(path: str) -> None:
    """Raises `OSError` if `path` exists and is not a regular file.

    Reading a pipe could wait for ever, and replacing a device would destroy it.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError("it is a folder" if os.path.isdir(path) else "it is not a regular file")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Opens a new file, which replaces `path` only once it is complete and on the disk."""
    try:
        check_is_file(path)
        with _beside(os.path.realpath(path)) as file:
            yield file
    except OSError as error:
        raise refusal(
            f"Cannot write {path}: {error.strerror or error}.",
            "Name a file in a folder that exists, has room and may be written to.",
        ) from error


@contextlib.contextmanager
def _beside(target: str) -> Iterator[BinaryIO]:
    """Writes in `target`'s own folder, since a rename is atomic only within one file system."""
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".jipu-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
