"""Encodes and decodes arrays and their types. A typed key is saved as data and generator name."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jipu import compat
from jipu.archive.container import check_limit
from jipu.errors import refusal

_KEY = "key:"


def encode_type(path: str, aval: Any) -> dict[str, Any]:
    shape = [int(size) for size in aval.shape]
    _check_size(path, shape, aval.dtype)
    return {"shape": shape, "dtype": _dtype_name(aval.dtype), "weak": bool(aval.weak_type)}


def decode_type(path: str, entry: Mapping[str, Any]) -> Any:
    shape, dtype = tuple(map(whole_number, entry["shape"])), _dtype(path, entry["dtype"])
    _check_size(path, shape, dtype)
    return jax.core.ShapedArray(shape, dtype, weak_type=bool(entry["weak"]))


def encode_array(value: Any, aval: Any) -> np.ndarray:
    """Returns the bytes of `value`, row-major. Every platform that JAX runs on is little-endian."""
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(0, np.uint8)
    host = np.asarray(to_data(value, aval), data_struct(aval).dtype, order="C")
    return host.reshape(-1).view(np.uint8)


def decode_array(blob: bytes, aval: Any) -> Any:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    data = data_struct(aval)
    return from_data(np.frombuffer(blob, data.dtype).reshape(data.shape), aval)


def decode_numpy(path: str, blob: bytes, entry: Mapping[str, Any]) -> np.ndarray:
    """Decodes a NumPy array of the type `entry`.

    A typed key is returned as its data, so its generator need not exist in this process.
    """
    if not entry["dtype"].startswith(_KEY):
        return decode_array(blob, decode_type(path, entry))
    data, shape = np.frombuffer(blob, np.uint32), tuple(map(whole_number, entry["shape"]))
    return data.reshape(*shape, data.size // max(1, math.prod(shape)))


def data_struct(aval: Any) -> jax.ShapeDtypeStruct:
    """Returns the type of `to_data`'s result."""
    struct = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    return jax.eval_shape(jax.random.key_data, struct) if compat.is_key(aval) else struct


def to_data(value: Any, aval: Any) -> Any:
    return jax.random.key_data(value) if compat.is_key(aval) else value


def from_data(data: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(data, dtype=aval.dtype) if compat.is_key(aval) else data


def whole_number(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r:.40} is no whole number")
    return value


def pick(items: Sequence[Any], number: Any) -> Any:
    """Returns `items[number]`, after checking that this number from the file is a whole number."""
    return items[whole_number(number)]


def _check_size(path: str, shape: Sequence[int], dtype: Any) -> None:
    check_limit(path, "bytes in one array", math.prod(shape) * dtype.itemsize)


@functools.cache
def _dtype_name(dtype: Any) -> str:
    if dtype == jax.dtypes.float0:
        return "float0"
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return dtype.name
    names = []
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        key = jax.ShapeDtypeStruct((), dtype)
        jax.eval_shape(lambda key: names.append(jax.random.key_impl(key)), key)
    if not names or not isinstance(names[0], str):
        raise refusal(
            f"The program holds values of type {dtype}, which is not one of JAX's own, so another "
            "process could not make it.",
            "Pass and return jax.random.key_data of such keys, and wrap it where it is used.",
        )
    return _KEY + names[0]


def _dtype(path: str, name: str) -> Any:
    if name == "float0":
        return jax.dtypes.float0
    try:
        if name.startswith(_KEY):
            return jax.random.key_dtype(name.removeprefix(_KEY))
        if name.isidentifier() and (dtype := jnp.dtype(name)).name == name and not dtype.hasobject:
            return dtype
    except (TypeError, ValueError):
        pass
    raise refusal(
        f"{path} holds values of type {name!r:.40}, which JAX {jax.__version__} does not have.",
        "Load it with the JAX version that saved it, or a newer one.",
    )
