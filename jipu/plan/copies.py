"""Makes working copies, which hold a stage's weights in the form that its layers read.

    for each micro-batch:                     w0 = all_gather(ws[0].astype(bfloat16))
        h = x @ ws[0].astype(bfloat16)   ->   for each micro-batch:
        dx = dh @ ws[0].astype(bfloat16).T        h = x @ w0;  dx = dh @ w0.T

This is loop-invariant code motion after differentiation. `unroll` first exposes the layers of a
scan, and `restack` does the reverse for their gradients.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, Var

from jipu import compat
from jipu.ir.convert import emit
from jipu.ir.cost import has_contraction, size_bytes, total_bytes
from jipu.ir.ops import (
    Atom,
    Loop,
    Op,
    Stage,
    dependents,
    inner_code,
    needed,
    rewire,
    substitute,
    variables,
)
from jipu.ir.primitives import VIEWS
from jipu.ir.signature import literal_key
from jipu.mesh.grid import Spec, partition_spec, spec_of
from jipu.options import Options
from jipu.passes.differentiate.passes import Passes, StagePasses
from jipu.plan.labels import Label
from jipu.plan.pack import SMALL
from jipu.plan.restack import restack
from jipu.plan.sharding import Sharder
from jipu.plan.unroll import REARRANGING, Unroller, scan_body

# A layer with fewer bytes of weights is quicker to copy than separate buffers are to dispatch.
_WORTH_UNROLLING = 16 * SMALL
# A longer scan is unlikely to be over layers, and each unrolled iteration adds planning time.
_MOST_LAYERS = 256


class Copied(NamedTuple):
    """Holds a loop whose `stages` read working copies, and the outer ops before and after it."""

    before: list[Op]
    loop: Loop
    passes: Passes
    after: list[Op]
    stages: frozenset[Stage]
    unrolls_scans: bool


@dataclass
class Copier:
    """Gives working copies to the stages whose IPU `has_room`, unless the options decide."""

    options: Options
    has_room: Callable[[int], bool]
    sharder: Sharder
    homes: dict[Var, Stage]
    labels: dict[Var, Label]
    constants: dict[Var, Any]
    made: set[Var] = field(default_factory=set)  # the working copies so far
    _sources: dict[Var, Var] = field(default_factory=dict)  # the weight behind each outer value

    def __call__(self, loop: Loop, passes: Passes) -> Copied:
        repeats = loop.length > self.options.replicas
        roomy = (s.stage for s in passes.stages if repeats and self.has_room(s.stage.ipu))
        chosen = {s.stage for s in passes.stages} if self.options.working_copies else set(roomy)
        varying, operands = loop.sliced.union(loop.carries), dict(loop.operands)
        weights = {b: x for b, x in operands.items() if b not in varying and isinstance(x, Var)}
        axes = self.sharder.batch_axes(loop) if chosen else frozenset()

        wanted = functools.partial(self._is_worth_unrolling, loop, axes)
        unroller, after = Unroller(weights, self.constants, wanted), list[Op]()
        stages = [unroller(s) if s.stage in chosen else s for s in passes.stages]
        passes = replace(passes, stages=tuple(stages))
        if unroller.stacks:
            loop, passes, after = restack(
                loop, passes, unroller.stacks, self.sharder.specs, self.homes
            )

        before, stages, copying = list[Op](), [], set()
        for stage in passes.stages:
            if stage.stage in chosen and (copies := self._hoist(stage, weights, axes, before)):
                binders = {copy: Var(copy.aval) for copy in copies.values()}
                operands.update(zip(binders.values(), binders, strict=True))
                stage = _reading(stage, {var: binders[copy] for var, copy in copies.items()})
                copying.add(stage.stage)
            stages.append(stage)
        if copying:
            loop = loop.bound_to(operands)
            passes = replace(passes, stages=tuple(stages)).without_dead_ops()
        return Copied(before, loop, passes, after, frozenset(copying), bool(unroller.stacks))

    def _is_worth_unrolling(
        self, loop: Loop, batch_axes: frozenset[str], scan: Op, stacks: Mapping[Var, Var]
    ) -> bool:
        """Decides whether to unroll `scan`. `stacks` maps its stacked weights to outer values."""
        # A forward pass that carries state, such as a cache, updates it in place in its scan.
        if scan.params["length"] > _MOST_LAYERS or (loop.carries and loop.objective is None):
            return False
        is_large = total_bytes(stacks) >= _WORTH_UNROLLING * scan.params["length"]
        is_split = any(spec_of(self.sharder.spec(w), batch_axes) for w in stacks.values())
        is_worth_it = (is_large or is_split) and _is_a_chain(scan)
        return (self.options.working_copies or is_worth_it) and has_contraction(scan)

    def _hoist(
        self,
        stage: StagePasses,
        weights: Mapping[Var, Var],
        batch_axes: frozenset[str],
        before: list[Op],
    ) -> dict[Var, Var]:
        """Returns the working copy of each value that gets one, and appends the ops to `before`."""
        ops, outer, readers = self._invariant(stage, weights)
        self.sharder.outer(ops)
        costly: set[Var] = set()
        for op in ops:
            if not costly.isdisjoint(variables(op.inputs)) or self._is_costly(op):
                costly.update(op.outputs)
        copies: dict[Var, Var] = {}
        for value, own in readers.items():
            spec = self.sharder.spec(value)
            if (wanted := _gathered(spec, own, outer, value, batch_axes)) != spec:
                origin = own[0].origin
                gathering, (copy,) = emit(
                    _gather, (value,), (spec, wanted), origin=origin, stage=stage.stage
                )
                ops += gathering
                copies[value], self.sharder.specs[copy] = copy, wanted
            elif value in costly:
                copies[value] = value
        for value, copy in copies.items():
            name = self.labels.get(self._sources.get(value, value), Label()).name
            self.labels[copy] = Label("weight", f"working copy of {name or 'a weight'}")
        self.made.update(copies.values())
        before += needed(ops, copies.values())
        return {var: copies[value] for var, value in outer.items() if value in copies}

    def _invariant(
        self, stage: StagePasses, weights: Mapping[Var, Var]
    ) -> tuple[list[Op], dict[Var, Var], dict[Var, list[Op]]]:
        """Finds the ops that only rearrange a weight, and merges those that are equal.

        Returns three things: those ops as outer ops, the outer value that stands for each weight
        and each of their results, and the remaining ops that read each outer value.
        """
        outer, readers = dict(weights), defaultdict(list)
        known: dict[Hashable, Op] = {}
        for op in stage.ops:
            if not self._rearranges(op, outer):
                for var in (var for var in variables(op.inputs) if var in outer):
                    readers[outer[var]].append(op)
                continue
            inputs = substitute(op.inputs, outer)
            if op.primitive.name in ("name", "stop_gradient", "copy"):  # only one pass may have it
                outer[op.outputs[0]] = inputs[0]
                continue
            key = (
                op.operation.key,
                *(literal_key(x) if isinstance(x, Literal) else x for x in inputs),
            )
            if key not in known:
                outputs = tuple(Var(var.aval) for var in op.outputs)
                known[key] = Op(op.operation, inputs, outputs, op.origin, stage.stage)
                self._sources.update(
                    dict.fromkeys(outputs, self._sources.get(inputs[0], inputs[0]))
                )
            outer.update(zip(op.outputs, known[key].outputs, strict=True))
        return list(known.values()), outer, readers

    def _rearranges(self, op: Op, outer: Mapping[Var, Var]) -> bool:
        """Returns whether `op` makes from a weight alone a value that is no larger than it."""
        if op.primitive.name not in REARRANGING or op.effects:
            return False
        source, *indices = op.inputs
        if not (isinstance(source, Var) and source in outer):
            return False
        is_fixed = all(var in outer or var in self.constants for var in variables(indices))
        return is_fixed and total_bytes(op.outputs) <= size_bytes(source.aval)

    def _is_costly(self, op: Op) -> bool:
        """Returns whether hoisting `op` out of the loop is worth a buffer.

        Even a small dynamic slice is, since a layer with an offset of its own shares no program.
        """
        name = op.primitive.name
        is_large = bool(self.options.working_copies) or size_bytes(op.inputs[0].aval) > SMALL
        if name in ("sharding_constraint", "reshard"):
            return self.sharder.spec(op.inputs[0]) != self.sharder.spec(op.outputs[0])
        return name == "dynamic_slice" or (is_large and name not in VIEWS)


def _is_a_chain(scan: Op) -> bool:
    """Returns whether each iteration computes on the result of the last, as layers do.

    A scan over independent pieces, such as that of `jipu.serialized`, is there to save memory.
    """
    body, (constants, carried) = scan_body(scan.operation), compat.scan_layout(scan.params)
    reached = dependents(body.ops, body.inputs[constants:][:carried])
    return any(has_contraction(op) and not reached.isdisjoint(op.outputs) for op in body.ops)


def _reading(stage: StagePasses, names: Mapping[Var, Var]) -> StagePasses:
    return stage.map_blocks(lambda ops: (rewire(op, names) for op in ops))


def _gathered(
    spec: Spec,
    readers: Sequence[Op],
    outer: Mapping[Var, Var],
    weight: Var,
    batch_axes: frozenset[str],
) -> Spec:
    """Returns `spec` without the mesh axes that the `readers` of `weight` would gather it over.

    Those are the axes that also split the batch, as under FSDP. They stay where they split a batch
    dimension of a matmul, as for experts, and where an op such as `shard_map` has its own layout.
    """
    kept = {name for names in spec for name in names}.difference(batch_axes)
    for op in readers if spec else ():
        if op.primitive.name == "dot_general":
            for atom, batch in zip(op.inputs, op.params["dimension_numbers"][1], strict=True):
                if isinstance(atom, Var) and outer.get(atom) is weight:
                    kept.update(name for axis in batch if axis < len(spec) for name in spec[axis])
        elif inner_code(op.operation.eqn) or "ragged" in op.primitive.name:
            return spec
    return spec_of(spec, kept) if spec else spec


def _gather(spec: Spec, wanted: Spec, value: Atom) -> Any:
    """Reshards `value`. The first constraint stops XLA from gathering it before a cast."""
    for each in spec, wanted:
        value = jax.lax.with_sharding_constraint(value, partition_spec(each))
    return value
