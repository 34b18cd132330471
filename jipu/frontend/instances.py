"""Attaches marks to module instances of any library.

A marked instance is a shallow copy whose class is a subclass, of the same name, that holds the
mark. Libraries rebuild a module from its class (to unflatten, clone or merge it), so the mark
survives all that, and the instance gains no attribute that would change its pytree paths.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.tree_util import is_tree_node

from jipu.errors import refusal
from jipu.frontend import marks
from jipu.frontend.functions import WrappedFunction, label
from jipu.frontend.marks import Mark

OTHER_WAYS = (
    "Use a `with jipu.stage(...)` block around the work, or Options(place=...) with its "
    "named_scope path."
)
_FRAMEWORKS = ("builtins", "equinox", "flax")  # whose own methods hold no marks


def is_module(value: Any) -> bool:
    """Returns whether `value` holds layers or parameters, as opposed to being a function."""
    if isinstance(value, type | functools.partial | WrappedFunction | list | dict | None):
        return False
    if is_tree_node(type(value)):
        return type(value) is not tuple
    is_written_in_python = isinstance(
        inspect.getattr_static(type(value), "__call__", None), types.FunctionType | WrappedFunction
    )
    return is_written_in_python and "__wrapped__" not in _attributes(value)


def is_wrapped(value: Any) -> bool:
    return "jipu_mark" in vars(type(value)) and not isinstance(value, WrappedFunction)


def wrap(instance: Any, mark: Mark | None) -> Any:
    """Returns a copy of `instance` under `mark` or, given `None`, with its marks switched off."""
    base: type = type(instance)
    try:
        wrapped = _copy_as(instance, _subclass(base, mark))
        if _paths(wrapped) != _paths(instance):
            raise TypeError("a subclass has other pytree paths")
    except Exception as error:  # the class's own hooks may raise anything
        raise refusal(
            f"{label(mark)} cannot be applied to this {base.__name__}, which cannot be "
            f"copied into a subclass: {error}.",
            OTHER_WAYS,
        ) from error
    return wrapped


def without_marks(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Returns `value` with no mark on it or on the layers that it holds. Parameters are shared."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, WrappedFunction):
        return value if value.jipu_mark is None else value.__wrapped__
    # Layers are always copied, so that marking one afterwards leaves the original alone.
    is_layer = callable(value) and is_module(value) and not isinstance(value, tuple)
    result = copies[id(value)] = _plain_copy(value) if is_layer else value
    changed = {
        key: new
        for key, child in _children(value).items()
        if (new := without_marks(child, copies)) is not child
    }
    if isinstance(value, tuple):
        if changed or is_wrapped(value):
            items = (changed.get(i, item) for i, item in enumerate(value))
            result = tuple.__new__(_plain_class(value), items)
    elif changed and isinstance(value, list | dict):
        result = copy.copy(value)
        for key, new in changed.items():
            result[key] = new
    elif changed or is_wrapped(result):
        result = result if is_layer else _plain_copy(value)
        for key, new in changed.items():
            object.__setattr__(result, key, new)
    copies[id(value)] = result
    return result


def _held_marks(value: Any, seen: set[int]) -> Iterator[Mark]:
    """Yields the marks on the layers that `value` holds."""
    for child in _children(value).values():
        if id(child) not in seen:
            seen.add(id(child))
            if (isinstance(child, WrappedFunction) or is_wrapped(child)) and child.jipu_mark:
                yield child.jipu_mark
            yield from _held_marks(child, seen)


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if not is_module(value):
        return {}
    attributes = _attributes(value)
    if dataclasses.is_dataclass(value) and hasattr(type(value), "setup"):
        # What a Linen module's `setup` has added so far belongs to its code.
        return {f.name: attributes.get(f.name) for f in dataclasses.fields(value)}
    return attributes


@functools.cache
def _subclass(base: type, mark: Mark | None) -> type:
    namespace = {"__module__": base.__module__, "__doc__": base.__doc__, "__slots__": ()}
    # NNX makes each subclass a pytree unless it is told again.
    keywords = {} if getattr(base, "_pytree__is_pytree", True) else {"pytree": False}
    cls = types.new_class(base.__name__, (base,), keywords, lambda body: body.update(namespace))
    cls.__qualname__ = base.__qualname__
    members: dict[str, Any] = {"jipu_mark": mark, "__reduce_ex__": _reduce, "__repr__": _repr}
    members["__pdoc__"] = _equinox_repr
    if hasattr(base, "__nnx_repr__"):
        members["__nnx_repr__"] = _nnx_repr
    for name in ["__call__"] if mark else _method_names(base):
        members[name] = _method(base, name, mark)
    # Set only now, or Linen would wrap each method, and open its named scope, a second time.
    for name, member in members.items():
        setattr(cls, name, member)
    if is_tree_node(base) and not is_tree_node(cls):
        jax.tree_util.register_pytree_with_keys(
            cls, _flatten, lambda tree, children: _copy_as(tree.unflatten(children), cls)
        )
    return cls


def _method(base: type, name: str, mark: Mark | None) -> Callable[..., Any]:
    method = getattr(base, name)

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # `remove_stages` took the marks off the layers, so any there now are new, and count.
        with marks.marked(mark) if mark else marks.switched_off(_held_marks(self, set())):
            return inspect.getattr_static(base, name).__get__(self, base)(*args, **kwargs)

    return call


def _method_names(cls: type) -> list[str]:
    """Returns the methods through which a user may run a module."""
    names = {
        name
        for owner in cls.__mro__
        for name in vars(owner)
        if name == "__call__"
        or not (name.startswith("_") or owner.__module__.partition(".")[0] in _FRAMEWORKS)
    }
    fields = getattr(cls, "__dataclass_fields__", ())
    return [
        name
        for name in sorted(names.difference(fields))
        if callable(member := inspect.getattr_static(cls, name))
        and hasattr(type(member), "__get__")
        and not isinstance(member, staticmethod)
    ]


def _flatten(instance: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Flattens a marked instance as its base class does, since JAX does not register subclasses."""
    inner = _unwrapped(instance)
    children, tree = jax.tree.flatten_with_path(inner, is_leaf=lambda node: node is not inner)
    return [(key, child) for (key,), child in children], tree


def _reduce(instance: Any, protocol: int) -> Any:
    return wrap, (_unwrapped(instance), instance.jipu_mark)


def _repr(instance: Any) -> str:
    return f"{label(instance.jipu_mark)}({_unwrapped(instance)!r})"


def _equinox_repr(instance: Any, **settings: Any) -> Any:
    printer = importlib.import_module("wadler_lindig")  # the caller
    inner = printer.pdoc(_unwrapped(instance), **settings)
    return printer.TextDoc(f"{label(instance.jipu_mark)}(") + inner + printer.TextDoc(")")


def _nnx_repr(instance: Any) -> Iterator[Any]:
    parts = _unwrapped(instance).__nnx_repr__()
    head = next(parts)
    name = f"{label(instance.jipu_mark)}({getattr(head.type, '__name__', head.type)}"
    yield dataclasses.replace(head, type=name, end=f"{head.end})")
    yield from parts


def _unwrapped(instance: Any) -> Any:
    return _copy_as(instance, type(instance).__bases__[0])


def _plain_class(instance: Any) -> Any:
    return next(cls for cls in type(instance).__mro__ if "jipu_mark" not in vars(cls))


def _plain_copy(instance: Any) -> Any:
    try:
        return _copy_as(instance, _plain_class(instance))
    except TypeError:  # it extends a built-in type, so it cannot have been marked either
        return copy.copy(instance)


def _copy_as(instance: Any, cls: Any) -> Any:
    """Returns a shallow copy of class `cls`, made without running any of the class's code."""
    result = tuple.__new__(cls, instance) if issubclass(cls, tuple) else object.__new__(cls)
    attributes, slots = _state(instance)
    if attributes:
        vars(result).update(attributes)
    for name, value in slots.items():
        object.__setattr__(result, name, value)
    return result


def _state(instance: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns what is in the `__dict__` of `instance`, and in its slots."""
    state: Any = object.__getstate__(instance)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return attributes or {}, slots or {}


def _attributes(instance: Any) -> dict[str, Any]:
    attributes, slots = _state(instance)
    return attributes | slots


def _paths(tree: Any) -> list[Any]:
    return [path for path, _ in jax.tree.leaves_with_path(tree)]
