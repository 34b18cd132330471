"""Saves and restores a step's state as ordinary Orbax checkpoints, on any number of processes.

Each process writes and reads the shards that it holds, so no array is gathered. A checkpoint says
nothing about stages: it can be restored under another layout, or by Orbax alone.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp  # type: ignore[import-untyped]
from etils import epath  # type: ignore[import-untyped]
from jax.sharding import NamedSharding, PartitionSpec

from jipu import compat
from jipu.errors import Error, refusal
from jipu.files import path_text
from jipu.frontend.arguments import leaf_names
from jipu.mesh.grid import no_mesh_set
from jipu.run import cluster, collectives
from jipu.run.devices import key_data, like_keys, mesh_of

__all__ = ["restore", "save", "saveable"]

_Result = TypeVar("_Result")


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes an ordinary Orbax checkpoint. Every process must call it.

    Args:
        path: A new folder that all processes can reach. It appears only once it is complete.
        tree: A pytree of arrays.

    Examples:
        >>> jipu.orbax.save("step_1", {"w": jnp.ones(2)})
    """
    if any(cluster.gather((folder := _folder(path)).exists())):
        raise refusal(
            f"{folder} exists already.",
            "Name a new folder for each checkpoint, so that a failed save loses nothing.",
        )
    tree = saveable(tree)
    _with_checkpointer(
        lambda checkpointer: checkpointer.save(folder, tree),
        f"save {folder}",
        "Give a container of arrays that are not empty, and a folder that you can write to.",
    )


def restore(path: str | os.PathLike[str], like: Any) -> Any:
    """Reads a checkpoint, each array straight to its devices. Every process must call it.

    Args:
        path: The folder of an Orbax checkpoint.
        like: The saved tree's structure, with arrays or `jax.ShapeDtypeStruct`s whose shardings say
            where to put each leaf. A leaf with no sharding goes to each process's first device.

    Returns:
        The saved pytree.

    Examples:
        >>> jipu.orbax.save("step_2", {"w": jnp.ones(2)})
        >>> jipu.orbax.restore("step_2", {"w": jax.ShapeDtypeStruct((2,), "float32")})
        {'w': Array([1., 1.], dtype=float32)}
    """
    if not all(cluster.gather((folder := _folder(path)).is_dir())):
        raise refusal(
            f"There is no checkpoint at {folder}.", "Name a folder that every process can read."
        )
    first = compat.single_device_sharding(jax.local_devices()[0])

    def wanted(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding or first)

    tree = _with_checkpointer(
        lambda checkpointer: checkpointer.restore(folder, jax.tree.map(wanted, like)),
        f"restore {folder}",
        "Give the structure and shapes that were saved. If they are those, it is damaged.",
    )
    leaves = jax.tree.leaves(tree)
    for leaf, copies in zip(leaves, _count_copies(leaves), strict=True):
        if copies <= 1 < jax.process_count() and isinstance(leaf, jax.Array):
            collectives.made_together(leaf)
    return tree


def saveable(tree: Any) -> Any:
    """Prepares a pytree for Orbax's own savers, such as its `CheckpointManager`.

    Orbax refuses an array that lies within one of several processes, as a stage's weights do. Every
    process must call this.

    Args:
        tree: A pytree of arrays.

    Returns:
        A pytree that shares their memory, and is only good for saving.

    Examples:
        >>> jipu.orbax.saveable({"step": 3})
        {'step': 3}
    """
    leaves, structure = jax.tree.flatten(tree)
    names = leaf_names({"tree": tree})
    for name, leaf in zip(names, leaves, strict=True):
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise refusal(f"{name} has been donated.", "Save what the latest step returned.")
    if jax.process_count() == 1:
        return tree
    facts = {"the call that it makes": "save", "the tree that it saves": names}
    cluster.agree(facts)
    counts = _count_copies(leaves)
    own = [i for i, count in enumerate(counts) if count > 1]
    digests = {names[i]: collectives.digest(leaves[i]) for i in own}
    cluster.agree(facts, {name: each for name, each in digests.items() if each is not None})
    with no_mesh_set():
        return structure.unflatten(map(_saveable_leaf, leaves, counts))


def _saveable_leaf(leaf: Any, copies: int) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    if compat.is_key(leaf):  # Orbax computes with it, so it has to be a real global array
        data = collectives.device_get(key_data(leaf))
        everywhere = NamedSharding(mesh_of(tuple(jax.devices())), PartitionSpec())
        return like_keys(leaf, jax.make_array_from_process_local_data(everywhere, data, data.shape))
    if copies > 1:  # Orbax writes process 0's
        return np.array(leaf)
    return _Global(leaf) if leaf.is_fully_addressable else leaf  # type: ignore[abstract]


class _Global(jax.Array):
    """Presents an array whose shards are all in this process as a global array.

    The other processes see a global array with no shards, which Orbax saves correctly. It refuses
    only the holder's, which it takes for an array that no other process knows of.
    """

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __getattribute__(self, name: str) -> Any:
        if name == "is_fully_addressable":
            return False
        array = object.__getattribute__(self, "array")
        return type(self) if name == "__class__" else getattr(array, name)


def _count_copies(leaves: list[Any]) -> list[int]:
    """Counts, for each leaf, the processes that have a whole array of their own."""
    own = [isinstance(x, np.ndarray) or getattr(x, "is_fully_addressable", False) for x in leaves]
    return list(map(sum, zip(*cluster.gather(own), strict=True)))


def _folder(path: str | os.PathLike[str]) -> epath.Path:
    text = path_text(path)
    return epath.Path(text if "://" in text else os.path.abspath(text))


def _with_checkpointer(use: Callable[[Any], _Result], action: str, fix: str) -> _Result:
    def work() -> _Result:
        with no_mesh_set(), ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            return use(checkpointer)

    try:
        return cluster.together(work)
    except Error:
        raise
    except Exception as error:  # Orbax raises nothing narrower for a damaged array
        raise refusal(f"Orbax cannot {action}: {error!s:.600}", fix) from error
