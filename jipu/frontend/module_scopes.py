"""Gives ops the scopes of the modules that they belong to, for a framework that opens none.

An op that applies a weight belongs to that weight's module, such as "blocks/2/attention". Between
two such ops, the later module begins where the fewest bytes are live: at the residual stream.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from jipu import compat
from jipu.frontend.loop_primitive import loop_p
from jipu.frontend.nested import map_code
from jipu.frontend.recording import has_tangent
from jipu.ir.convert import called_jaxpr
from jipu.ir.ops import nested_eqns, variables

Path = tuple[str, ...]


class Unscoped:
    """Marks the pytree nodes whose leaves are named by their paths, as in "model.blocks.2.bias"."""


def module_paths(tree: Any, names: Sequence[str]) -> list[Path | None]:
    """Returns for each leaf of the structure `tree` its module, if it is in an `Unscoped` node."""
    paths: list[Path | None] = []

    def add(node: Any) -> None:
        if node.node_data() and not issubclass(node.node_data()[0], Unscoped):
            for child in node.children():
                add(child)
            return
        for name in names[len(paths) : len(paths) + node.num_leaves]:
            paths.append(tuple(name.split(".")[1:-1]) if node.node_data() else None)

    add(tree)
    return paths


def with_module_scopes(jaxpr: Jaxpr, paths: Sequence[Path | None]) -> Jaxpr:
    """Returns the step `jaxpr` with scopes. `paths` has the module of each input that is in one.

    A step with a micro-batch loop gets them only there, and so its optimizer gets none.
    """
    if any("transpose" in compat.name_stack(eqn)[1] for eqn in jaxpr.eqns):
        return jaxpr  # a backward pass could not be matched with its forward pass
    pairs = zip(jaxpr.in_avals, paths, strict=True)
    return _Scoper().jaxpr(jaxpr, tuple(path if has_tangent(x) else None for x, path in pairs))


class _Scoper:
    def __init__(self) -> None:
        self._done: dict[Any, tuple[Jaxpr, Jaxpr]] = {}  # the original keeps its id in use

    def jaxpr(self, jaxpr: Jaxpr, paths: tuple[Path | None, ...]) -> Jaxpr:
        if (key := (id(jaxpr), paths)) not in self._done:
            self._done[key] = jaxpr, compat.with_code(jaxpr, eqns=self._eqns(jaxpr, paths))
        return self._done[key][1]

    def _eqns(self, jaxpr: Jaxpr, paths: Sequence[Path | None]) -> list[JaxprEqn]:
        code = compat.closed(jaxpr).jaxpr
        weights = {var: p for var, p in zip(code.invars, paths, strict=True) if p is not None}
        activations = {var for var in code.invars if var not in weights and _size(var) > 1}
        has_loop = any(e.primitive is loop_p for eqn in code.eqns for e in nested_eqns(eqn))
        eqns, readers = list(code.eqns), {}
        for position, eqn in enumerate(eqns):
            own = [weights[var] for var in variables(eqn.invars) if var in weights]
            path = tuple(os.path.commonprefix(own))  # noqa: RUF071
            if activations.isdisjoint(variables(eqn.invars)) and eqn.primitive is not loop_p:
                weights.update(dict.fromkeys(eqn.outvars if own else (), path))  # such as a cast
                continue
            activations.update(eqn.outvars)
            if own and not has_loop:
                readers[position] = path
            is_call = called_jaxpr(eqn) or eqn.primitive in (loop_p, primitives.remat_p)
            if (
                own
                and is_call
                and (not has_loop or loop_p in (e.primitive for e in nested_eqns(eqn)))
            ):
                given = (weights.get(x) if isinstance(x, Var) else None for x in eqn.invars)
                inner = tuple(p and p[0 if has_loop else len(path) :] for p in given)
                eqns[position] = map_code(eqn, lambda body, inner=inner: self.jaxpr(body, inner))  # type: ignore[misc]
        return list(map(_under, eqns, _scopes(eqns, readers, weights, activations)))


def _scopes(
    eqns: Sequence[JaxprEqn],
    readers: dict[int, Path],
    weights: dict[Var, Path],
    activations: set[Var],
) -> list[Path]:
    """Returns a scope for each equation, given those of the `readers` of weights."""
    changes, last_read = [0] * (len(eqns) + 1), dict[Var, int]()
    for position, eqn in enumerate(eqns):
        last_read.update(dict.fromkeys(variables(eqn.invars), position))
    for position, eqn in enumerate(eqns):
        for var in activations.intersection(eqn.outvars):
            changes[position + 1] += _size(var)
            changes[last_read.get(var, position) + 1] -= _size(var)
    live = list(itertools.accumulate(changes))  # just before each equation
    scopes: list[Path] = [()] * len(eqns)
    for before, after in itertools.pairwise([-1, *readers]):
        path, previous, gap = readers[after], readers.get(before, ()), range(before + 1, after + 1)
        is_own = (any(weights.get(var) == path for var in eqns[i].outvars) for i in gap)
        latest = next(itertools.compress(gap, is_own), after)
        start = min(range(latest, before, -1), key=live.__getitem__)
        shared = len(os.path.commonprefix([path, previous]))  # noqa: RUF071
        scopes[before + 1 : start] = [previous[: shared + 1]] * (start - before - 1)
        scopes[start : after + 1] = [path] * (after + 1 - start)
    return scopes


def _size(var: Var) -> int:
    return getattr(var.aval, "size", 0)


def _under(eqn: JaxprEqn, path: Path) -> JaxprEqn:
    if not path:
        return eqn
    stack = source_info_util.new_name_stack("/".join(path)) + eqn.source_info.name_stack
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))
