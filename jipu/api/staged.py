"""Gives `jipu.jit` and its framework variants the interface of `jax.jit`, such as `.lower`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from jipu.errors import refusal
from jipu.options import Options
from jipu.run.compile import CompilerOptions

_USE_MARKS = "Marks choose the devices: jipu.stage(0, ipu=2) runs on jax.devices()[2]."
# Keywords of `jax.jit`, and what to do instead.
LEFT_OUT_OF_JIT = {
    "device": _USE_MARKS,
    "backend": "Choose the platform with the environment variable JAX_PLATFORMS.",
    "keep_unused": "Leave it out: a compiled step takes all its arguments, used or not.",
    "inline": "Leave it out: a jipu.jit inside another is always inlined.",
}
_BOUND = ("compile", "cross_compile", "eval_shape", "explore", "lower", "measure", "report")


def decorator_or_call(f: Any, options: Any, make: Callable[[Any, Options], Any]) -> Any:
    """Returns `make(f, options)` or, with no `f`, a decorator that calls it."""
    if isinstance(f, Options) and options is None:
        f, options = None, f
    if not isinstance(options, Options | None):
        raise refusal(f"options is {options!r}.", "Give a jipu.Options(...).")

    def decorate(function: Any) -> Any:
        if not callable(function):
            raise refusal(f"jipu.jit was given {function!r}.", "Give it a function.")
        return make(function, options or Options())

    return decorate if f is None else decorate(f)


def checked_compiler_options(options: object) -> CompilerOptions:
    """Returns a copy of the user's `compiler_options`, which may be None."""
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(
        isinstance(name, str) and isinstance(value, str | int | float)
        for name, value in options.items()
    ):
        raise refusal(
            f"compiler_options is {options!r}.",
            'Give a dict of XLA\'s flags, such as {"xla_gpu_autotune_level": 0}.',
        )
    return dict(options)


class ManyPrograms:
    """Refuses the methods of JAX's that make sense only for a single XLA program."""

    def cost_analysis(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses: a step is many programs, and its report describes them."""
        raise refusal(
            "A jipu step is many XLA programs, so it has no single module or cost analysis.",
            "Use its .report for the ops, FLOPs and time. Once it is compiled, it has .programs, "
            ".as_text() and .memory_analysis().",
        )

    compiler_ir = cost_analysis


class LoweredStep(ManyPrograms):
    """Holds a step that is planned, and not yet compiled."""

    as_text = memory_analysis = ManyPrograms.cost_analysis

    def __init__(
        self, compile: Callable[[CompilerOptions], Any], report: Callable[[], Any]
    ) -> None:
        self._compile = compile
        self._report = report

    @property
    def report(self) -> Any:
        return self._report()

    def compile(self, compiler_options: CompilerOptions | None = None) -> Any:
        """Compiles the step. `compiler_options` are added to those that `jit` was given."""
        return self._compile(checked_compiler_options(compiler_options))


class Staged:
    """Gives a function that compiles on call the ability to bind as a method."""

    def trace(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses: a step has no one jaxpr."""
        raise refusal(
            "A jipu step has no .trace.",
            "Use .lower(*args) or .report(*args), or jax.make_jaxpr on the plain function.",
        )

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)  # type: ignore[arg-type]


class _Method(functools.partial[Any]):
    """Binds a step to an instance, together with its `.report` and similar methods."""

    @property
    def __func__(self) -> Any:
        return self.func

    @property
    def __self__(self) -> Any:
        return self.args[0]

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # `inspect.signature` would follow it, and show `self`
            raise AttributeError(name)
        found = getattr(self.func, name)
        return functools.partial(found, self.__self__) if name in _BOUND else found

    def __eq__(self, other: object) -> bool:
        is_method = isinstance(other, _Method) and self.func is other.func
        return is_method and self.__self__ is other.__self__  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((id(self.func), id(self.__self__)))
