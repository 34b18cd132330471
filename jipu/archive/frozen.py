"""Encodes and decodes the arguments that a file stores. They can be read without its programs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jax.core import ShapedArray

from jipu.archive import arrays, container, format_1, trees
from jipu.archive.arrays import pick
from jipu.archive.trees import Skeleton


def encode_frozen(
    path: str,
    arguments: Sequence[Skeleton],
    leaves: Sequence[Any],
    avals: Sequence[ShapedArray],
    blobs: container.Blobs,
) -> dict[str, Any]:
    return {
        "arguments": list(map(trees.encode_skeleton, arguments)),
        "leaves": [
            {
                "type": arrays.encode_type(path, aval),
                "blob": blobs.add(arrays.encode_array(leaf, aval)),
            }
            for leaf, aval in zip(leaves, avals, strict=True)
        ],
    }


def decode_frozen(path: str, entry: Mapping[str, Any], blobs: Sequence[bytes]) -> tuple[Any, ...]:
    """Returns the leaves of the frozen arguments."""
    return tuple(
        arrays.decode_array(pick(blobs, leaf["blob"]), arrays.decode_type(path, leaf["type"]))
        for leaf in entry["leaves"]
    )


def read_frozen(path: str) -> tuple[Any, ...]:
    """Returns the frozen arguments as NumPy arrays in plain containers. It reads no other blob."""
    manifest, blobs = container.read_container(
        path, lambda manifest: {leaf["blob"] for leaf in _entry(manifest)["leaves"]}
    )
    with container.decoding(path):
        entry = _entry(manifest)
        root = trees.decode_skeleton({"kind": "tuple", "children": entry["arguments"]})
        leaves = [
            arrays.decode_numpy(path, pick(blobs, leaf["blob"]), leaf["type"])
            for leaf in entry["leaves"]
        ]
        if root.leaf_count != len(leaves):
            raise ValueError("the frozen arguments do not fit their leaves")
        return trees.build(root, leaves, {})


def _entry(manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    return format_1.frozen_entry(manifest) if manifest["format"] == 1 else manifest["frozen"]
