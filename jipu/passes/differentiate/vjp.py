"""Takes `jax.vjp` of one segment, giving forward and backward ops. Equal ones are traced once."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primal_dtype_to_tangent_dtype, primitives

from jipu.frontend.constants import Embedder
from jipu.frontend.effects import with_effects
from jipu.frontend.rules import has_custom_rule, trace_derivative
from jipu.ir.convert import as_function, called_jaxpr, context_key, from_jaxpr, struct
from jipu.ir.ops import Atom, Op, Operation, Region, copy_op, inner_code, substitute
from jipu.passes.differentiate.segments import Segment
from jipu.passes.differentiate.tidy import tidy

_BACKWARD = "jipu.backward"
_OP_SCOPE = re.compile(r"jipu\.op(\d+)")


@dataclass(frozen=True)
class Derivative:
    """Holds a segment's two passes, wired to the values around it."""

    forward: list[Op]
    outputs: tuple[Atom, ...]
    backward: list[Op]  # with its recomputation
    gradients: dict[Var, Atom]  # of the inputs that a cotangent reaches


@dataclass(frozen=True)
class _Template:
    """Holds a region's traced passes. Its inputs are the region's, then the cotangents."""

    region: Region  # its outputs are the region's, then a gradient for each active input
    sources: tuple[int, ...]  # for each op, the position of the op that it derives from
    nonzero: tuple[bool, ...]  # for each gradient


class Differentiator:
    """Differentiates segments, and remembers those that it has traced."""

    def __init__(self) -> None:
        self._templates: dict[Hashable, list[tuple[Region, _Template]]] = {}
        self._rules: dict[Hashable, Hashable] = {}

    def __call__(
        self,
        segment: Segment,
        outputs: Sequence[Var],
        active: Collection[Var],
        seeds: dict[Var, Atom],
        zeros: Collection[Var] = (),
    ) -> Derivative:
        """Returns the forward pass for `outputs`, and the backward pass from cotangents `seeds`.

        The outputs in `zeros` have no cotangent, yet the rules that make them must run.
        """
        region, args = _abstract(segment.ops, outputs)
        moving = tuple(isinstance(arg, Var) and arg in active for arg in args)
        seeded = tuple(var in seeds for var in outputs)
        sunk = tuple(i for i, var in enumerate(outputs) if var in zeros)
        key = region.key, moving, seeded, sunk, segment.policy, context_key()
        alike = self._templates.setdefault(key, [])
        template = next((t for other, t in alike if self._same_rules(region, other, active)), None)
        if template is None:
            template = _trace(region, moving, seeded, segment.policy, sunk)
            alike.append((region, template))

        cotangents = [seeds[var] for var in outputs if var in seeds]
        names = dict(zip(template.region.inputs, [*args, *cotangents], strict=True))
        ops = []
        for op, position in zip(template.region.ops, template.sources, strict=True):
            source = segment.ops[position]
            fields = {"origin": source.origin, "checkpoint": source.checkpoint}
            ops.append(copy_op(op, names, stage=source.stage, **fields))
        results = substitute(template.region.outputs, names)
        wrt = (arg for arg, is_moving in zip(args, moving, strict=True) if is_moving)
        gradients = zip(wrt, results[len(outputs) :], template.nonzero, strict=True)
        return Derivative(
            forward=[op for op in ops if op.phase == "forward"],
            outputs=results[: len(outputs)],
            backward=[op for op in ops if op.phase != "forward"],
            gradients={var: gradient for var, gradient, nonzero in gradients if nonzero},
        )

    def _same_rules(self, region: Region, other: Region, active: Collection[Var]) -> bool:
        """Compares custom rules by their traces, since they are new objects at each call."""
        for op, twin in zip(region.ops, other.ops, strict=True):
            if op.operation is not twin.operation and has_custom_rule(op.operation.eqn):
                moving = tuple(isinstance(atom, Var) and atom in active for atom in op.inputs)
                if any(moving) and self._rule_key(op, moving) != self._rule_key(twin, moving):
                    return False
        return True

    def _rule_key(self, op: Op, moving: tuple[bool, ...]) -> Hashable:
        if (rule := (op.operation, moving, context_key())) not in self._rules:
            inputs = tuple(Var(atom.aval) for atom in op.inputs)
            region = Region(inputs, (replace(op, inputs=inputs),), op.outputs)
            key: Hashable
            try:
                key = _trace(region, moving, tuple(map(is_float, op.outputs)), None).region.key
            except Exception:  # if its derivative is needed, tracing the whole segment says why not
                key = op.operation
            self._rules[rule] = key
        return self._rules[rule]


def is_float(atom: Atom) -> bool:
    """Returns whether `atom` can have a derivative. A library's own dtype may, too."""
    return primal_dtype_to_tangent_dtype(atom.aval.dtype) != jax.dtypes.float0


def _abstract(ops: Sequence[Op], outputs: Sequence[Var]) -> tuple[Region, list[Atom]]:
    """Returns `ops` as a region with literals lifted to inputs, and the value of each input."""
    bound: dict[Var, Atom] = {}
    made: set[Var] = set()
    lifted = []
    for op in ops:
        inputs = tuple(Var(a.aval) if isinstance(a, Literal) else a for a in op.inputs)
        bound.update(pair for pair in zip(inputs, op.inputs, strict=True) if pair[0] not in made)
        made.update(op.outputs)
        lifted.append(replace(op, inputs=inputs))
    return Region(tuple(bound), tuple(lifted), tuple(outputs)), list(bound.values())


def _trace(
    region: Region,
    moving: tuple[bool, ...],
    seeded: tuple[bool, ...],
    policy: Callable[..., Any] | None,
    sunk: tuple[int, ...] = (),
) -> _Template:
    function = as_function(region, [f"jipu.op{i}" for i in range(len(region.ops))])

    reached: set[int] = set()

    def both_passes(args: list[Any], cotangents: list[Any]) -> tuple[Any, Any]:
        def forward(chosen: dict[int, Any]) -> tuple[list[Any], list[Any]]:
            outputs = function(*(chosen.get(i, arg) for i, arg in enumerate(args)))
            sinks = [_sink([outputs[i] for i in sunk])] if sunk else []
            return [*itertools.compress(outputs, seeded), *sinks], outputs

        if policy is not None:
            forward = jax.checkpoint(forward, policy=policy, prevent_cse=False)
        chosen = {i: arg for i, arg in enumerate(args) if moving[i]}
        _, pull_back, outputs = jax.vjp(
            lambda chosen: forward(_watched(chosen, reached)), chosen, has_aux=True
        )
        with jax.named_scope(_BACKWARD):
            return outputs, pull_back([*cotangents, *([np.float32(0)] if sunk else [])])

    def inner(eqn: JaxprEqn) -> Jaxpr | None:
        is_ours = eqn.primitive is primitives.remat_p and eqn.params["policy"] is policy
        return inner_code(eqn)[0] if is_ours and policy is not None else called_jaxpr(eqn)

    seeds = [struct(var.aval) for var, has in zip(region.outputs, seeded, strict=True) if has]
    types = [struct(var.aval) for var in region.inputs]
    jaxpr = trace_derivative(both_passes, (types, seeds), (op.operation.eqn for op in region.ops))
    traced = tidy(from_jaxpr(Embedder().jaxpr(jaxpr), inner))
    matches = [_OP_SCOPE.search(op.origin.scope) for op in traced.ops]
    return _Template(
        replace(traced, ops=tuple(map(_finished, traced.ops))),
        tuple(int(match[1]) if match else -1 for match in matches),
        tuple(i in reached for i, is_moving in enumerate(moving) if is_moving),
    )


def _finished(op: Op) -> Op:
    return replace(op, operation=Operation(with_effects(op.operation.eqn)), phase=_phase(op))


def _phase(op: Op) -> str:
    if not op.origin.scope.startswith(_BACKWARD):
        return "forward"
    return "recompute" if "rematted_computation" in op.origin.scope else "backward"


def _sink(values: list[Any]) -> Any:
    """Returns a scalar that JAX treats as depending on `values`, but gives them no cotangent."""
    sink = jax.custom_vjp(lambda _: np.float32(0))
    sink.defvjp(lambda _: (np.float32(0), None), lambda *_: (None,))
    return sink(values)


def _watched(values: dict[int, Any], reached: set[int]) -> dict[int, Any]:
    """Returns `values`. The backward pass adds to `reached` each key that gets a cotangent.

    Looking for zeros in the gradients would not do: a custom rule may return real zeros, which
    earlier stages must still receive.
    """

    def backward(_: None, cotangents: dict[int, Any]) -> tuple[dict[int, Any]]:
        reached.update(i for i, x in cotangents.items() if not isinstance(x, SymbolicZero))
        return (cotangents,)

    def forward(primals: dict[int, Any]) -> tuple[dict[int, Any], None]:
        return {i: primal.value for i, primal in primals.items()}, None

    identity = jax.custom_vjp(lambda values: values)
    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(values)
