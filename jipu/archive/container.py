"""Reads and writes the file's bytes: a header, a JSON manifest and blobs, each checksummed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import struct
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeAlias

from jipu.errors import Error, refusal
from jipu.files import check_is_file, replacing

FORMAT = 2
MAGIC = b"\x89JIPU\r\n\x1a"  # a transfer as text changes one of these bytes
LIMITS = {
    "manifest bytes": 1 << 28,
    "blob bytes": 1 << 40,
    "bytes in one array": 1 << 40,
    "IPUs": 1 << 16,
    "iterations of one loop": (1 << 31) - 1,
    "bytes in one compressed blob": 1 << 30,
}

# The magic, the format, the sizes of the manifest and of all blobs, and the manifest's SHA-256.
_FIELDS = struct.Struct("<8sIQQ32s")
_CRC = struct.Struct("<I")
_HEADER_BYTES = _FIELDS.size + _CRC.size
_SIGNS_OF_DAMAGE = (
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    RecursionError,
    zlib.error,
    struct.error,
)
_COPY_AGAIN = "Copy it again, as binary, or save it again."

# Takes a manifest, and returns the numbers of the blobs to read.
Selection: TypeAlias = Callable[[Mapping[str, Any]], Collection[int]]


class Blobs:
    """Collects the blobs of a file that is being written. Equal ones are stored once."""

    def __init__(self) -> None:
        self.contents: list[Any] = []
        self._numbers: dict[tuple[int, int], list[int]] = {}

    def add(self, blob: Any) -> int:
        """Adds `blob`, which is bytes or a flat array of bytes, and returns its number."""
        alike = self._numbers.setdefault((len(blob), zlib.crc32(blob)), [])
        for number in alike:
            if memoryview(self.contents[number]) == memoryview(blob):
                return number
        alike.append(len(self.contents))
        self.contents.append(blob)
        return alike[-1]


def check_limit(path: str, what: str, amount: int) -> None:
    if amount > LIMITS[what]:
        raise refusal(
            f"{path} declares {amount:,} {what}, over the limit of {LIMITS[what]:,}.",
            "Use a smaller program, or pass large weights as arguments.",
        )


def damaged(path: str, detail: str) -> Error:
    return refusal(f"{path} is damaged: {detail}.", _COPY_AGAIN)


def compress(path: str, value: Any) -> bytes:
    """Returns a blob that holds `value` as compressed JSON."""
    text = json.dumps(value, separators=(",", ":")).encode()
    check_limit(path, "bytes in one compressed blob", len(text))
    return zlib.compress(text)


def decompress(blob: bytes) -> Any:
    return json.loads(zlib.decompressobj().decompress(blob, LIMITS["bytes in one compressed blob"]))


def write_container(path: str, manifest: Mapping[str, Any], blobs: Sequence[Any]) -> None:
    """Writes the file atomically. Each of `blobs` is bytes, or a flat array of bytes."""
    index = [{"size": len(blob), "sha256": hashlib.sha256(blob).hexdigest()} for blob in blobs]
    text = json.dumps({**manifest, "blobs": index}, separators=(",", ":")).encode()
    blob_bytes = sum(map(len, blobs))
    check_limit(path, "manifest bytes", len(text))
    check_limit(path, "blob bytes", blob_bytes)
    fields = _FIELDS.pack(MAGIC, FORMAT, len(text), blob_bytes, hashlib.sha256(text).digest())
    with replacing(path) as file:
        file.writelines([fields, _CRC.pack(zlib.crc32(fields)), text, *blobs])


def read_container(path: str, select: Selection | None = None) -> tuple[dict[str, Any], list[Any]]:
    """Returns the manifest, with its "format", and the blobs, after verifying their checksums.

    A blob that is not selected is None.
    """
    try:
        check_is_file(path)
        with open(path, "rb") as file:
            return _read(path, file, select)
    except OSError as error:
        raise refusal(
            f"Cannot read {path}: {error.strerror or error}.",
            "Name a file that jipu.save or Executable.save wrote.",
        ) from error


@contextlib.contextmanager
def decoding(path: str) -> Iterator[None]:
    """Reports errors from a malformed manifest as damage. Checksums do not prove it well formed."""
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        raise damaged(path, f"its manifest breaks the format ({error!r:.200})") from error


def _read(path: str, file: BinaryIO, select: Selection | None) -> tuple[dict[str, Any], list[Any]]:
    version, manifest_bytes, blob_bytes, digest = _read_header(path, file)
    text = file.read(manifest_bytes)
    if hashlib.sha256(text).digest() != digest:
        raise damaged(path, "its manifest fails its checksum")
    with decoding(path):
        manifest = json.loads(text) | {"format": version}
        index = [(entry["size"], entry["sha256"]) for entry in manifest["blobs"]]
        sizes = [size for size, _ in index]
        if sum(sizes) != blob_bytes or min(sizes, default=0) < 0:
            raise ValueError("the blobs' sizes do not add up")
        wanted = range(len(index)) if select is None else select(manifest)
        blobs: list[Any] = [None] * len(index)
        for number, (size, expected) in enumerate(index):
            if number not in wanted:
                file.seek(size, os.SEEK_CUR)
                continue
            blobs[number] = file.read(size)
            if hashlib.sha256(blobs[number]).hexdigest() != expected:
                raise damaged(path, f"blob {number} fails its checksum")
    return manifest, blobs


def _read_header(path: str, file: BinaryIO) -> tuple[int, int, int, bytes]:
    header, size = file.read(_HEADER_BYTES), os.fstat(file.fileno()).st_size
    if not MAGIC.startswith(header[: len(MAGIC)]):
        if MAGIC[1:5] in header[:12]:
            raise damaged(path, "its first bytes are changed, as a copy in text mode does")
        raise refusal(
            f"{path} is not a jipu file: it starts with {header[: len(MAGIC)]!r}.",
            "Name a file that jipu saved; unpack it first if it is compressed.",
        )
    if len(header) < _HEADER_BYTES:
        raise refusal(f"{path} is truncated: it has only {size} bytes.", _COPY_AGAIN)
    _, version, manifest_bytes, blob_bytes, digest = _FIELDS.unpack_from(header)
    is_intact = _CRC.unpack_from(header, _FIELDS.size) == (zlib.crc32(header[: _FIELDS.size]),)
    if version > FORMAT:
        raise refusal(
            f"{path} is in format {version}, newer than format {FORMAT}, which this jipu reads"
            + ("." if is_intact else "; or its header is damaged."),
            "Upgrade jipu, or save the program again with this version.",
        )
    if not is_intact or version < 1:
        raise damaged(path, "its header fails its checksum")
    check_limit(path, "manifest bytes", manifest_bytes)
    check_limit(path, "blob bytes", blob_bytes)
    declared = _HEADER_BYTES + manifest_bytes + blob_bytes
    if size < declared:
        raise refusal(f"{path} is truncated: it has {size:,} of {declared:,} bytes.", _COPY_AGAIN)
    if size > declared:
        raise damaged(path, f"{size - declared:,} bytes follow its end")
    return version, manifest_bytes, blob_bytes, digest
