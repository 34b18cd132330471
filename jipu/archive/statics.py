"""Hashes the static fields of pytree classes, whose values are compiled into a program.

A loaded program compares them with the caller's. The digest is of a description that is the same
in every process: it holds no address, and names functions and classes without their modules.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import re
import types
from collections.abc import Callable, Mapping, Sequence, Set

import jax
import numpy as np
from jax.tree_util import PyTreeDef


def static_digest(node: PyTreeDef, keys: Sequence[object]) -> str:
    """Returns the digest of one container's static data, or "" if that is only its `keys`."""
    data: object = node
    while isinstance(data, PyTreeDef):  # a marked instance keeps its original's treedef
        data = (data.node_data() or (None, None))[1]
    text = "" if data is None else _describe(data, ())
    if not text or text in (_describe(list(keys), ()), _describe([list(keys)], ())):
        return ""
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:32]


def _describe(value: object, parents: tuple[int, ...]) -> str:
    if id(value) in parents:
        return "..."

    def listed(*parts: object, order: Callable[..., list[str]] = list) -> str:
        texts = order(_describe(part, (*parents, id(value))) for part in parts)
        return f"({','.join(texts)})" if any(texts) else ""

    match value:
        case enum.Enum():
            return f"{type(value).__name__}.{value.name}"
        case np.generic():
            return listed(value.item())[1:-1]
        case None | str() | bytes() | int() | float() | complex():
            return repr(value)
        case np.ndarray() | jax.Array():
            return listed(str(value.dtype), np.asarray(value).tolist())
        case tuple() | list():
            return listed(*value)
        case Set():
            return listed(*value, order=sorted)
        case Mapping():
            return listed(*value.items(), order=sorted)
        case PyTreeDef():
            return listed(value.node_data(), value.children())
        case np.dtype():
            return value.name
        case type():
            return value.__name__
        case functools.partial():
            return listed(value.func, value.args, value.keywords)
        case types.MethodType():
            return listed(value.__func__, value.__self__)
        case _ if hasattr(value, "__wrapped__"):  # jitted, marked or decorated
            return _describe(value.__wrapped__, (*parents, id(value)))
        case types.FunctionType():
            code, cells = value.__code__, (c.cell_contents for c in value.__closure__ or ())
            body = (code.co_code, code.co_names, code.co_consts) if "<" in code.co_name else ()
            return value.__qualname__ + listed(value.__defaults__, *cells, *body)
        case types.CodeType():
            return listed(value.co_code, value.co_names, value.co_consts)
        case types.ModuleType() | np.ufunc() | jax.numpy.ufunc():
            return value.__name__  # type: ignore[union-attr]
    structure = jax.tree.structure(value)
    if structure.num_leaves == 0 and (structure.node_data() or (None, 0))[1] is None:
        return ""  # a library's sentinel, such as Equinox's for a field that is not set
    if type(value).__repr__ is object.__repr__ or hasattr(value, "__dataclass_fields__"):
        return type(value).__name__ + listed(value.__getstate__())
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
