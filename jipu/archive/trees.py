"""Describes pytree structures as plain data, so that loading needs none of the user's classes.

A caller's containers are matched to saved ones by their keys. Results are built from the caller's
own classes where a saved result was of the same class as a saved argument.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jipu.archive.arrays import pick
from jipu.archive.statics import static_digest
from jipu.errors import refusal

Path: TypeAlias = tuple[int, ...]  # positions among children, from the root down

_PLAIN = {type(None): "none", tuple: "tuple", list: "list", dict: "dict"}
_SEQUENCES = ("tuple", "list", "namedtuple")
_KINDS = ("leaf", *_PLAIN.values(), "namedtuple", "object")
_KEYS_SHOWN = 8
_LEAF = object()


@dataclass(frozen=True)
class Skeleton:
    """Describes a pytree without its leaves."""

    kind: str
    name: str = ""  # the class of a "namedtuple" or an "object"; only ever shown
    keys: tuple[Any, ...] = ()
    children: tuple[Skeleton, ...] = ()
    like: Path | None = None  # in results: the argument's container that is of the same class
    static: str | None = None  # the digest of an "object"'s static fields; older files have none
    shell: Any = field(default=None, compare=False)  # the treedef of this level; never saved

    @functools.cached_property
    def leaf_count(self) -> int:
        return 1 if self.kind == "leaf" else sum(child.leaf_count for child in self.children)

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, Skeleton]]:
        yield path, self
        for position, child in enumerate(self.children):
            yield from child.walk((*path, position))

    def at(self, path: Path) -> Skeleton:
        return functools.reduce(lambda node, position: pick(node.children, position), path, self)


class Container(NamedTuple):
    """Records how one of the caller's containers matches the saved one."""

    shell: Any
    order: list[int]  # for each of its children, the position of the saved one


def from_treedef(tree: Any) -> Skeleton:
    return _node(tree.unflatten([_LEAF] * tree.num_leaves))


def _node(value: Any) -> Skeleton:
    if jax.tree_util.all_leaves([value]):
        return Skeleton("leaf")
    pairs, shell = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    keys = tuple(_key(entry) for (entry,), _ in pairs)
    if len(set(keys)) < len(keys):
        keys = tuple(range(len(keys)))
    is_named = isinstance(value, tuple) and keys == getattr(value, "_fields", None)
    kind = _PLAIN.get(type(value), "namedtuple" if is_named else "object")
    name = "" if type(value) in _PLAIN else type(value).__name__
    children = tuple(_node(child) for _, child in pairs)
    static = static_digest(shell, keys) if kind == "object" else None
    return Skeleton(kind, name, keys, children, static=static, shell=shell)


def _key(entry: Any) -> Any:
    names = (name for name in ("key", "name", "idx") if hasattr(entry, name))
    return getattr(entry, name) if (name := next(names, None)) else str(entry)


def with_likenesses(
    results: Skeleton, arguments: Skeleton, types: tuple[Sequence[Any], Sequence[Any]]
) -> Skeleton:
    """Returns `results` with each container's `like` set to an argument of the same class.

    `types` holds the leaf types of the results and of the arguments.
    """
    result_forms, forms = _forms(results, types[0]), _forms(arguments, types[1])
    nodes = {path: node for path, node in arguments.walk() if len(path) > 1}
    twins = collections.defaultdict(list)
    for path in nodes:
        twins[forms[path]].append(path)
    cousins = {node.shell: path for path, node in reversed(nodes.items()) if node.name}
    taken: set[Path] = set()

    def link(node: Skeleton, path: Path, inherited: Path | None) -> Skeleton:
        if node.kind == "leaf":
            return node
        like = inherited
        if like not in nodes or nodes[like].shell != node.shell:
            # Outermost first: a whole argument is likelier to come back than a part of one.
            same = twins.get(result_forms[path], ())
            like = min(same, key=lambda p: (p in taken, len(p)), default=cousins.get(node.shell))
        if like is not None:
            taken.add(like)
        children = tuple(
            link(child, (*path, i), None if like is None else (*like, i))
            for i, child in enumerate(node.children)
        )
        return replace(node, children=children, like=like)

    return link(results, (), None)


def _forms(root: Skeleton, types: Sequence[Any]) -> dict[Path, Any]:
    """Returns a key for each subtree, which is equal if classes, keys and leaf types are equal."""
    forms: dict[Path, Any] = {}
    remaining = iter(types)

    def form(node: Skeleton, path: Path) -> Any:
        inner = tuple(form(child, (*path, i)) for i, child in enumerate(node.children))
        forms[path] = next(remaining) if node.kind == "leaf" else (node.shell, inner)
        return forms[path]

    form(root, ())
    return forms


def match(
    saved: Skeleton, given: Skeleton, name: str, path: Path, containers: dict[Path, Container]
) -> list[int]:
    """Returns the position in `given` of each saved leaf, and fills in `containers`."""
    if saved.kind == given.kind == "leaf":
        return [0]
    if (order := _order(saved, given)) is None:
        raise refusal(
            f"{name} is {_summary(given)}, but the program was compiled for {_summary(saved)}.",
            "Pass arguments of that structure; `jipu inspect FILE` prints it.",
        )
    statics = saved.static, given.static
    # Another class may stand in for the saved one, unless both have static fields of their own.
    are_compared = None not in statics and (saved.name == given.name or all(statics))
    if are_compared and saved.static != given.static:
        raise refusal(
            f"{name} is a {given.name} whose static fields differ from those of the {saved.name} "
            f"that the program was compiled for: it has {given.shell.node_data()[1]!r:.300}.",
            "Compile and save the program for these values. To run it with the saved ones, pass "
            "the arrays in a dict.",
        )
    containers[path] = Container(given.shell, order)
    parts, start = {}, 0
    for position, child in zip(order, given.children, strict=True):
        label = name + _step(saved, saved.keys[position])
        inner = match(saved.children[position], child, label, (*path, position), containers)
        parts[position] = [start + number for number in inner]
        start += child.leaf_count
    return [number for position in sorted(parts) for number in parts[position]]


def _order(saved: Skeleton, given: Skeleton) -> list[int] | None:
    if "leaf" in (saved.kind, given.kind) or len(saved.keys) != len(given.keys):
        return None
    if set(saved.keys) == set(given.keys):
        positions = {key: position for position, key in enumerate(saved.keys)}
        return [positions[key] for key in given.keys]
    if saved.kind in _SEQUENCES and given.kind in _SEQUENCES and not (saved.name and given.name):
        return list(range(len(saved.keys)))
    return None


def _summary(node: Skeleton) -> str:
    if node.kind in ("leaf", "none"):
        return "an array" if node.kind == "leaf" else "None"
    if node.kind in ("tuple", "list"):
        return f"a {node.kind} of {len(node.keys)}"
    more = f" and {len(node.keys) - _KEYS_SHOWN} more" if len(node.keys) > _KEYS_SHOWN else ""
    return f"a {node.name or node.kind} with the keys {list(node.keys[:_KEYS_SHOWN])}{more}"


def build(root: Skeleton, leaves: Sequence[Any], containers: Mapping[Path, Container]) -> Any:
    """Builds a pytree of `leaves`, with the caller's `containers` if possible, else plain ones."""
    remaining = iter(leaves)

    def value(node: Skeleton) -> Any:
        if node.kind == "leaf":
            return next(remaining)
        children = [value(child) for child in node.children]
        if node.like is not None and (container := containers.get(node.like)):
            return container.shell.unflatten([children[i] for i in container.order])
        if node.kind == "none":
            return None
        if node.kind == "namedtuple":
            return _namedtuple(node.name, node.keys)(*children)
        if node.kind == "dict" or node.keys != tuple(range(len(children))):
            return dict(zip(node.keys, children, strict=True))
        return children if node.kind == "list" else tuple(children)

    return value(root)


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    """Returns a cached class, so that the results of separate loads have equal structures."""
    return collections.namedtuple(name if name.isidentifier() else "Record", fields, rename=True)


def encode_skeleton(node: Skeleton) -> dict[str, Any]:
    entry: dict[str, Any] = {"kind": node.kind}
    if node.name:
        entry["name"] = node.name
    if node.kind in ("dict", "namedtuple", "object"):
        entry["keys"] = list(map(_encode_key, node.keys))
    if node.static is not None:
        entry["static"] = node.static
    if node.children:
        entry["children"] = list(map(encode_skeleton, node.children))
    if node.like is not None:
        entry["like"] = list(node.like)
    return entry


def decode_skeleton(entry: Mapping[str, Any], arguments: Skeleton | None = None) -> Skeleton:
    """Decodes a skeleton. For results, pass the `arguments` that their `like` paths refer to."""
    children = tuple(decode_skeleton(child, arguments) for child in entry.get("children", ()))
    keys = _decode_key(entry.get("keys", list(range(len(children)))))
    like = tuple(entry["like"]) if "like" in entry else None
    is_childless = entry["kind"] in ("leaf", "none")
    are_keyed = len(set(keys)) == len(keys) == len(children)
    if entry["kind"] not in _KINDS or not are_keyed or (is_childless and children):
        raise ValueError("a container is malformed")
    if like is not None and (arguments is None or arguments.at(like).keys != keys):
        raise ValueError("a result is like an argument with other keys")
    static = str(entry["static"]) if "static" in entry else None
    return Skeleton(entry["kind"], str(entry.get("name", "")), keys, children, like, static)


def _encode_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return list(map(_encode_key, key))
    key = key.item() if isinstance(key, np.generic) else key
    if key is None or isinstance(key, str | int) or (isinstance(key, float) and np.isfinite(key)):
        return key
    raise refusal(
        f"An argument or a result has the key {key!r}, and a file cannot hold a "
        f"{type(key).__name__}.",
        "Use strings, numbers or tuples of them as keys.",
    )


def _decode_key(key: Any) -> Any:
    return tuple(map(_decode_key, key)) if isinstance(key, list) else key


def leaf_paths(root: Skeleton) -> Iterator[str]:
    """Yields the path of each leaf as text, such as "[1]['loss']"."""
    if root.kind == "leaf":
        yield ""
    for key, child in zip(root.keys, root.children, strict=True):
        yield from (_step(root, key) + rest for rest in leaf_paths(child))


def _step(node: Skeleton, key: Any) -> str:
    return f".{key}" if node.name and isinstance(key, str) else f"[{key!r}]"
