"""Predicts the program that XLA's partitioner gives each device of a stage.

The result has the shapes of the shards, and an op for each collective. The models of time and
memory read it. With the rows of both `w` and `y` sharded over "model":

    y = x @ w    ->    partial = x_part @ w_part;  y_part = reduce_scatter(partial, "model")
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax.core import ShapedArray

from jipu.errors import refusal
from jipu.ir.axes import Factors, Rule
from jipu.ir.cost import attention_width, size_bytes
from jipu.ir.ops import Origin, Region
from jipu.ir.primitives import CONTRACTIONS
from jipu.machines.flat import Flat, FlatOp, origin_of
from jipu.mesh.grid import Sizes, Spec, padded, parts_in, shard_shape, spec_of, trimmed
from jipu.mesh.propagate import CONSTRAINTS, Specs, body_ends, propagate, sharding_rule

# For each factor of an op's rule, the mesh axes that shard it.
_Split = dict[int, tuple[str, ...]]


def on_one_device(
    flat: Flat,
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
    sizes: Sizes,
    region: Region | None = None,
) -> Flat:
    """Returns one device's part of `flat`, whose inputs and outputs have these specs.

    `region` has its ops, so that an error can name a line.
    """
    pinned = dict(zip(flat.outputs, outputs, strict=True)) | dict(enumerate(inputs))
    return _Partitioner(flat, propagate(flat, pinned, sizes), sizes, region).finish(outputs)


def resized(part: Flat, old: Sizes, new: Sizes) -> Flat:
    """Returns a device's `part` of a program for a mesh whose axes have other sizes.

    The specs stay as they are, and an axis that does not divide is padded.
    """

    @functools.cache
    def scaled(aval: ShapedArray, spec: Spec) -> ShapedArray:
        pairs = zip(aval.shape, padded(spec, aval.ndim), strict=True)
        whole = [size * parts_in(names, old) for size, names in pairs]
        return ShapedArray(shard_shape(whole, spec, new), aval.dtype) if spec else aval

    nodes = [
        node._replace(bodies=tuple(resized(body, old, new) for body in node.bodies))
        if node.bodies
        else node
        for node in part.nodes
    ]
    return replace(part, avals=list(map(scaled, part.avals, part.specs)), nodes=nodes)


class _Shard(NamedTuple):
    """Names a value of the per-device program, which is a partial sum over the axes `partial`."""

    value: int
    spec: Spec
    partial: tuple[str, ...] = ()


class _Partitioner:
    def __init__(self, flat: Flat, specs: Specs, sizes: Sizes, region: Region | None) -> None:
        self._flat, self._specs, self._sizes, self._region = flat, specs, sizes, region
        self._avals = [self._aval(value, spec) for value, spec in enumerate(specs.values)]
        self._held = list(specs.values)  # the specs of the new program's values
        self._nodes: list[FlatOp] = []
        self._reads = Counter(itertools.chain(flat.outputs, *(n.inputs for n in flat.nodes)))
        # These results still need a collective to reach their spec. XLA adds two partial sums
        # before it reduces them, and reduces only the part that is read, so a result is finished by
        # its first reader.
        self._unfinished: dict[int, _Shard] = {}
        self._finished: dict[int, _Shard] = {}
        self._copies: dict[tuple[int, Spec], int] = {}

    def finish(self, outputs: Sequence[Spec]) -> Flat:
        """Partitions every op, and returns the program whose outputs have these specs."""
        flat = self._flat
        for position, node in enumerate(flat.nodes):
            if node.bodies:
                self._nested(node, self._specs.bodies[position])
            elif node.name in CONSTRAINTS:  # it leaves no op behind
                self._unfinished[node.outputs[0]] = self._passed_on(node.inputs[0], node)
            elif not self._adds_partial_sums(node):
                self._op(node)
        flat = replace(flat, avals=self._avals, specs=self._held)
        if not flat.nodes:
            return flat
        pairs = zip(flat.outputs, outputs, strict=True)
        results = [self._read(value, spec, flat.nodes[-1]) for value, spec in pairs]
        return replace(flat, nodes=self._nodes, outputs=tuple(results))

    def _op(self, node: FlatOp) -> None:
        if not any(self._specs.values[value] for value in (*node.inputs, *node.outputs)):
            whole: list[Spec] = [()] * max(len(node.inputs), len(node.outputs))
            return self._emit(node, whole, whole)
        rule = sharding_rule(node.eqn)
        if attention_width(node.eqn):
            _check_attention(
                origin_of(node.site, self._region), self._spec(node.inputs[0]), rule.operands[0]
            )
        split = self._split(node, rule)
        operands, results = (
            [_spec(own, split) for own in x] for x in (rule.operands, rule.results)
        )
        partial = tuple(n for f, names in split.items() if rule.is_reduced(f) for n in names)
        return self._emit(node, operands, results, partial)

    def _split(self, node: FlatOp, rule: Rule) -> _Split:
        """Chooses the factor that each mesh axis splits, usually by following a result.

        A contraction, gather or scatter may instead follow an operand, if that moves fewer bytes.
        """
        arrays = list(zip((*node.outputs, *node.inputs), rule.results + rule.operands, strict=True))
        held = [
            {name: f for f, names in zip(own, self._spec(v), strict=True) for name in names}
            for v, own in arrays
        ]
        sizes = [size_bytes(self._avals[value]) for value, _ in arrays]

        def moved(name: str, factor: int) -> float:
            grows = self._sizes[name] - 1
            others = (at for at, own in enumerate(held) if own.get(name, factor) != factor)
            total = sum(sizes[at] * (1 if factor in arrays[at][1] else grows) for at in others)
            return total + sizes[0] * (name not in held[0])

        split: _Split = {}
        for name in dict.fromkeys(itertools.chain(*held)):
            choices = [f for own in held if (f := own.get(name)) is not None]
            summed = [f for f in choices if rule.is_reduced(f)]
            kept = [f for f in [held[0].get(name)] if f is not None]
            if node.name.startswith(("gather", "scatter")):
                choices = summed + kept
            elif node.name not in CONTRACTIONS:
                choices = summed or kept
            elif len(summed) > 1:  # both operands are split along the sum
                choices = summed
            if choices:
                factor = min(choices, key=lambda factor: moved(name, factor))
                split[factor] = (*split.get(factor, ()), name)
        return split

    def _adds_partial_sums(self, node: FlatOp) -> bool:
        """Emits `node` if it adds two like partial sums that nothing else reads."""
        if node.name not in ("add", "add_any") or any(self._reads[v] > 1 for v in node.inputs):
            return False
        first, second = map(self._unfinished.get, node.inputs)
        if not (first and second and first.partial and first[1:] == second[1:]):
            return False
        if self._avals[first.value].shape != self._avals[second.value].shape:
            return False
        total = self._new(node.outputs[0], first.spec)
        self._nodes.append(node._replace(inputs=(first.value, second.value), outputs=(total,)))
        self._unfinished[node.outputs[0]] = first._replace(value=total)
        return True

    def _nested(self, node: FlatOp, inner: Sequence[Specs]) -> None:
        operands: list[Spec] = [() for _ in node.inputs]
        results: list[Spec] = [() for _ in node.outputs]
        bodies = []
        for body, specs, (taken, made, carried) in zip(
            node.bodies, inner, body_ends(node), strict=True
        ):
            wanted = [specs.values[value] for value in (*carried, *body.outputs[len(carried) :])]
            bodies.append(_Partitioner(body, specs, self._sizes, None).finish(wanted))
            for value, at in enumerate(taken):
                operands[at] = self._outer(node.inputs[at], body, value, specs.values[value])
            for value, at in zip(body.outputs, made, strict=False):
                results[at] = self._outer(node.outputs[at], body, value, wanted[at])
        if node.name == "shard_map":
            sides = node.eqn.params["in_specs"], node.eqn.params["out_specs"]
            operands, results = ([spec_of(spec, self._sizes) for spec in side] for side in sides)
        self._emit(node._replace(bodies=tuple(bodies)), operands, results)

    def _outer(self, value: int, body: Flat, inner: int, spec: Spec) -> Spec:
        """Returns the spec of an array that a body sees with `spec`, whole or entry by entry."""
        return ((),) * (self._flat.avals[value].ndim - body.avals[inner].ndim) + spec

    def _emit(
        self,
        node: FlatOp,
        operands: Sequence[Spec],
        results: Sequence[Spec],
        partial: tuple[str, ...] = (),
    ) -> None:
        """Adds `node`, which reads and makes arrays of these specs."""
        inputs = [self._read(*pair, node) for pair in zip(node.inputs, operands, strict=False)]
        outputs = list(node.outputs)
        for at, (value, spec) in enumerate(zip(node.outputs, results, strict=False)):
            if partial or self._real(spec) != self._spec(value, trim=True):
                outputs[at] = self._new(value, spec)
                self._unfinished[value] = _Shard(outputs[at], self._real(spec), partial)
        self._nodes.append(node._replace(inputs=tuple(inputs), outputs=tuple(outputs)))

    def _passed_on(self, value: int, reader: FlatOp) -> _Shard:
        if self._reads[value] == 1 and value in self._unfinished:
            return self._unfinished.pop(value)
        return _Shard(self._read(value, own := self._spec(value, trim=True), reader), own)

    def _read(self, value: int, spec: Spec, reader: FlatOp) -> int:
        """Returns the new value that holds `value` with `spec`, and adds the ops that make it."""
        own, spec = self._spec(value, trim=True), self._real(spec)
        if (shard := self._unfinished.pop(value, None)) is not None:
            first = spec if set(shard.partial) & set(itertools.chain(*spec)) else own
            self._finished[value] = _Shard(self._resharded(value, shard, first, reader), first)
        if (shard := self._finished.get(value, _Shard(value, own))).spec == spec:
            return shard.value
        if (value, spec) not in self._copies:
            self._copies[value, spec] = self._resharded(value, shard, spec, reader)
        return self._copies[value, spec]

    def _resharded(self, value: int, shard: _Shard, spec: Spec, like: FlatOp) -> int:
        current, rank = shard.value, self._flat.avals[value].ndim
        source, target = padded(self._real(shard.spec), rank), padded(spec, rank)
        for name, axes, now in _steps(source, shard.partial, target):
            made = self._new(value, now)
            self._nodes.append(FlatOp(name, like.eqn, (current,), (made,), like.site, (), axes))
            current = made
        return current

    def _new(self, value: int, spec: Spec) -> int:
        self._avals.append(self._aval(value, spec))
        self._held.append(spec)
        return len(self._avals) - 1

    def _aval(self, value: int, spec: Spec) -> ShapedArray:
        aval = self._flat.avals[value]
        return ShapedArray(shard_shape(aval.shape, spec, self._sizes), aval.dtype) if spec else aval

    def _spec(self, value: int, trim: bool = False) -> Spec:
        spec = self._real(self._specs.values[value])
        return spec if trim else padded(spec, self._flat.avals[value].ndim)

    def _real(self, spec: Spec) -> Spec:
        """Returns `spec` without the mesh axes of size 1."""
        return spec and trimmed([tuple(n for n in names if self._sizes[n] > 1) for names in spec])


def _spec(factors: Factors, split: _Split) -> Spec:
    return trimmed([() if factor is None else split.get(factor, ()) for factor in factors])


def _steps(
    source: Spec, partial: tuple[str, ...], target: Spec
) -> Iterator[tuple[str, tuple[str, ...], Spec]]:
    """Yields the ops that reshard `source` to `target`, as (name, mesh axes, new spec)."""
    now = {name: axis for axis, names in enumerate(source) for name in names}
    goal = {name: axis for axis, names in enumerate(target) for name in names}
    steps = {
        "slice": [name for name in goal if name not in now and name not in partial],
        "reduce_scatter": [name for name in partial if name in goal],
        "psum": [name for name in partial if name not in goal],
        "all_to_all": [name for name in now if goal.get(name, now[name]) != now[name]],
        "all_gather": [name for name in now if name not in goal],
    }
    for op, names in steps.items():
        if names:
            now = {n: axis for n, axis in now.items() if n not in names}
            now |= {name: goal[name] for name in names if name in goal}
            spec = [tuple(n for n in now if now[n] == axis) for axis in range(len(source))]
            yield op, tuple(names), tuple(spec)


def _check_attention(origin: Origin | None, query: Spec, factors: Factors) -> None:
    for name in (n for names, f in zip(query, factors, strict=True) if f is None for n in names):
        raise refusal(
            "cuDNN's attention can be split only along its batch and its heads, but the mesh axis "
            f"{name!r} splits its sequence or the width of a head.",
            "Put jax.lax.with_sharding_constraint on its query, key and value, or give "
            'implementation="xla".',
            origin.source if origin else None,
        )
