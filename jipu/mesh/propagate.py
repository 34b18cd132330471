"""Predicts how each value is sharded, as Shardy does for XLA.

Shardings spread forwards and backwards along the factors of each op's axis rule, until nothing
changes. With `w` split as `(None, "model")` and `x` as `("data",)`:

    y = x @ w         ("data", "model")
    z = y + mask      ("data", "model"), and so is a mask that was only broadcast

A task's results are pinned to these specs. XLA partitions the inside of a task as it sees fit, so a
poor prediction costs time and never a wrong number.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var
from jax.sharding import PartitionSpec

from jipu import compat
from jipu.ir.axes import Factors, Rule, primitive_rule, whole_rule
from jipu.ir.cost import attention_width
from jipu.ir.ops import Op, Region, free_variables
from jipu.ir.primitives import ELEMENTWISE, UPDATES, VIEWS
from jipu.machines.flat import Flat, FlatOp, flat_form
from jipu.mesh.grid import Sizes, Spec, padded, parts_in, spec_of, trimmed

CONSTRAINTS = ("sharding_constraint", "reshard")
# Shardy propagates through these ops first, then the others, and last forward through broadcasts.
_PASS_THROUGH = (ELEMENTWISE | VIEWS | {*CONSTRAINTS, "optimization_barrier"}) - {
    "broadcast_in_dim"
}
# These move entries along an axis. XLA keeps that axis sharded, and exchanges the shards' edges.
_SHIFTS = ("concatenate", "pad", "rev", "slice", "split")


class Specs(NamedTuple):
    """Holds the spec of each value of a `Flat`, and those in each op's bodies, by position."""

    values: list[Spec]
    bodies: dict[int, list[Specs]]


def spread_specs(ops: Sequence[Op], known: dict[Var, Spec], sizes: Sizes) -> None:
    """Adds the specs of the results of `ops` to `known`, keeping any that are already there."""
    inputs, made = free_variables(ops), [var for op in ops for var in op.outputs]
    if all(var in known for var in made):
        return
    flat = flat_form(Region(tuple(inputs), tuple(ops), tuple(made)))
    pinned = {value: known[v] for v, value in zip(made, flat.outputs, strict=True) if v in known}
    pinned |= {value: known.get(var, ()) for value, var in enumerate(inputs)}
    specs = propagate(flat, pinned, sizes, prefers_larger=False).values
    for var, value in zip(made, flat.outputs, strict=True):
        known.setdefault(var, specs[value])


def scan_inputs(
    body: Flat, params: Mapping[str, Any], given: Sequence[Spec], sizes: Sizes
) -> list[Spec]:
    """Returns the specs of a scan's body's inputs. The body may shard a carry further."""
    constants, carried = compat.scan_layout(params)
    inputs = [*given[: constants + carried], *(spec[1:] for spec in given[constants + carried :])]
    graph = _Graph(sizes, prefers_larger=False)
    scope = graph.add(body)
    for value, spec in enumerate(inputs):
        graph.start(value, spec, is_pinned=not 0 <= value - constants < carried)
    for value, result in enumerate(body.outputs[:carried], constants):
        graph.link(value, result)
    return graph.solved(scope).values[: len(inputs)]


def propagate(
    flat: Flat, pinned: Mapping[int, Spec], sizes: Sizes, prefers_larger: bool = True
) -> Specs:
    """Returns the specs of all values, given those of some.

    Where two operands want a mesh axis on different axes of a result, XLA follows the larger one.
    jipu's own pins follow the first instead, which is mostly the activation and not the weight.
    """
    graph = _Graph(sizes, prefers_larger)
    scope = graph.add(flat)
    for value, spec in pinned.items():
        graph.start(value, spec, is_pinned=True)
    return graph.solved(scope)


def sharding_rule(eqn: JaxprEqn) -> Rule:
    """Returns the op's axis rule, plus the axes that XLA can split using shard offsets."""
    name, rule = eqn.primitive.name, primitive_rule(eqn)
    if attention_width(eqn):
        return _attention_rule(eqn)
    if name in ("argmax", "argmin"):
        return Rule((tuple(range(eqn.invars[0].aval.ndim)),), rule.results, "max")
    if name == "gather" or (name in UPDATES and name != "dynamic_update_slice"):
        return _indexing_rule(eqn, rule)
    if name == "dynamic_update_slice":  # each device writes what falls within its own part
        own = tuple(range(eqn.outvars[0].aval.ndim))
        return Rule((own, *rule.operands[1:]), (own,))
    if not eqn.outvars or (name not in _SHIFTS and rule != whole_rule(eqn)):
        return rule
    # An op with no rule mostly works on each entry of the axes that it leaves as they are.
    shape = getattr(eqn.outvars[0].aval, "shape", ())

    def factors(atom: Any) -> Factors:
        own = getattr(atom.aval, "shape", ())
        if len(own) != len(shape) or name in VIEWS:
            return (None,) * len(own)
        return tuple(i if name in _SHIFTS or n == shape[i] else None for i, n in enumerate(own))

    is_known = name.startswith(("cum", "sort", "top_k", "dynamic_slice", "fft"))
    guess = Rule(tuple(map(factors, eqn.invars)), tuple(map(factors, eqn.outvars)))
    return rule if is_known else guess


def _indexing_rule(eqn: JaxprEqn, rule: Rule) -> Rule:
    """Lets a table be split along its rows: each device handles the indices that it owns."""
    numbers, (table, indices, *_) = eqn.params["dimension_numbers"], rule.operands
    is_gather = eqn.primitive.name == "gather"
    rows = numbers.collapsed_slice_dims if is_gather else numbers.inserted_window_dims
    table = tuple(axis if axis in rows else factor for axis, factor in enumerate(table))
    if is_gather:
        return replace(rule, operands=(table, indices), combiner="add")
    if "add" not in eqn.primitive.name:
        return Rule((table, *rule.operands[1:]), (table,))
    # Each device adds its own updates to zeros, and the results are summed.
    batch = [len(table) + axis if f is None else f for axis, f in enumerate(indices[:-1])]
    remaining, windows = iter(batch), numbers.update_window_dims
    updates = (f if axis in windows else next(remaining) for axis, f in enumerate(rule.operands[2]))
    return Rule((table, (*batch, None), tuple(updates)), (table,), "add")


def _attention_rule(eqn: JaxprEqn) -> Rule:
    """Splits fused attention along its batch and its heads."""
    query = eqn.invars[0].aval.shape
    batch, heads = len(query) - 3, len(query) - (3 if eqn.params.get("layout") else 2)

    def factors(atom: Any) -> Factors:
        shape = atom.aval.shape
        own = [i if i < batch and n == query[i] else None for i, n in enumerate(shape)]
        if shape[batch + 2 :] == query[-1:] or shape == query[:-1]:
            own[heads] = heads
        elif shape[batch : batch + 1] == (query[heads],):  # a bias, or cuDNN's statistics
            own[batch] = heads
        return tuple(own)

    return Rule(tuple(map(factors, eqn.invars)), tuple(map(factors, eqn.outvars)))


def body_ends(node: FlatOp) -> Iterator[tuple[Sequence[int], Sequence[int], Sequence[int]]]:
    """Yields, for each body, the positions of the op's operands and results that it is wired to.

    A third sequence has the positions of the body's carried inputs, which its first outputs
    replace.
    """
    operands, results = range(len(node.inputs)), range(len(node.outputs))
    if node.name == "scan":
        constants, carried = compat.scan_layout(node.eqn.params)
        yield operands, results, range(constants, constants + carried)
    elif node.name == "while":
        tests, first = node.eqn.params["cond_nconsts"], len(operands) - len(results)
        yield [*operands[:tests], *operands[first:]], (), ()
        yield operands[tests:], results, range(first - tests, len(operands) - tests)
    else:
        ends = (operands[1:], results, ()) if node.name == "cond" else ((), (), ())
        yield from [ends] * len(node.bodies)


class _Edge(NamedTuple):
    """Connects the values of an op, or a value to a loop's body. Numbers span all the bodies."""

    priority: int
    values: tuple[int, ...]  # the results, and then the operands
    factors: tuple[Factors, ...]
    result_count: int
    sources: Sequence[int]  # the positions in `values` whose shardings count, the strongest first


class _Scope(NamedTuple):
    values: range
    bodies: dict[int, list[_Scope]]


class _Graph:
    """Holds the values of a program and of all its bodies, and spreads shardings between them."""

    def __init__(self, sizes: Sizes, prefers_larger: bool) -> None:
        self._sizes, self._prefers_larger = sizes, prefers_larger
        self._avals: list[Any] = []
        self._specs: dict[int, list[tuple[str, ...]]] = {}  # only those that are split
        self._pinned: set[int] = set()
        self._edges: list[_Edge] = []
        self._touching: dict[int, list[int]] = defaultdict(list)
        self._rules: dict[int, Rule] = {}

    def add(self, flat: Flat) -> _Scope:
        """Adds the values and ops of `flat`."""
        first = len(self._avals)
        self._avals += flat.avals
        scope = _Scope(range(first, len(self._avals)), {})
        for value, aval in enumerate(flat.avals, first):
            if any(partition := aval.sharding.spec):  # an Explicit axis is part of the type
                self.start(value, spec_of(partition, self._sizes), is_pinned=False)
        for position, node in enumerate(flat.nodes):
            inputs, outputs = ([first + v for v in side] for side in (node.inputs, node.outputs))
            if node.bodies:
                scope.bodies[position] = self._add_bodies(node, inputs, outputs)
            else:
                self._add_op(node, inputs, outputs)
        return scope

    def start(self, value: int, spec: Spec, is_pinned: bool) -> None:
        """Gives a value its initial spec. If it `is_pinned`, propagation cannot change that."""
        self._specs.pop(value, None)
        if any(spec):
            self._specs[value] = list(padded(spec, self._avals[value].ndim))
        if is_pinned:
            self._pinned.add(value)

    def link(self, *values: int) -> None:
        """Makes the last axes of these values agree. A scan's stacked arrays have one more."""
        rank = min(self._avals[value].ndim for value in values)
        factors = ((None,) * (self._avals[v].ndim - rank) + (*range(rank),) for v in values)
        self._connect(_Edge(0, values, tuple(factors), len(values), range(len(values))))

    def solved(self, scope: _Scope) -> Specs:
        """Spreads the shardings as far as they go, and returns those in `scope`."""
        queued = {number for value in self._specs for number in self._touching[value]}
        queue = sorted((self._edges[number].priority, number) for number in queued)
        while queue:
            _, number = heapq.heappop(queue)
            for value in self._spread(self._edges[number]):
                for other in set(self._touching[value]) - queued:
                    heapq.heappush(queue, (self._edges[other].priority, other))
                    queued.add(other)
            queued.remove(number)
        return self._read(scope)

    def _read(self, scope: _Scope) -> Specs:
        values = [trimmed(self._specs[v]) if v in self._specs else () for v in scope.values]
        return Specs(values, {at: [*map(self._read, own)] for at, own in scope.bodies.items()})

    def _add_bodies(self, node: FlatOp, inputs: list[int], outputs: list[int]) -> list[_Scope]:
        scopes = list(map(self.add, node.bodies))
        if node.name == "shard_map":  # its body has the shapes of the shards already
            for value, spec in zip(outputs, node.eqn.params["out_specs"], strict=True):
                self.start(value, spec_of(spec, self._sizes), is_pinned=False)
            for value, spec in zip(inputs, node.eqn.params["in_specs"], strict=True):
                self._avals.append(self._avals[value])
                self.start(len(self._avals) - 1, spec_of(spec, self._sizes), is_pinned=True)
                self.link(value, len(self._avals) - 1)
        for body, scope, (taken, made, carried) in zip(
            node.bodies, scopes, body_ends(node), strict=True
        ):
            inner = [scope.values[value] for value in body.outputs]
            ends = [inputs[i] for i in taken], [outputs[i] for i in made]
            for pair in (
                *zip(ends[0], scope.values, strict=False),
                *zip((scope.values[value] for value in carried), inner, strict=False),
                *zip(inner, ends[1], strict=False),
            ):
                self.link(*pair)
        return scopes

    def _add_op(self, node: FlatOp, inputs: list[int], outputs: list[int]) -> None:
        if node.name in CONSTRAINTS:
            wanted = node.eqn.params.get("sharding", node.eqn.params.get("dst_sharding")).spec
            is_closed = all(entry is not PartitionSpec.UNCONSTRAINED for entry in wanted)
            self.start(outputs[0], spec_of(wanted, self._sizes), is_closed)
        if (rule := self._rules.get(id(node.eqn))) is None:
            rule = self._rules[id(node.eqn)] = sharding_rule(node.eqn)
        values, count = (*outputs, *inputs), len(outputs)
        operands: Sequence[int] = range(count, len(values))
        if node.name == "gather":  # the indices come from the batch
            operands = operands[::-1]
        if self._prefers_larger and node.name not in _PASS_THROUGH:
            operands = sorted(operands, key=lambda at: -self._avals[values[at]].size)
        priority = 0 if node.name in _PASS_THROUGH else 1
        edge = _Edge(priority, values, (*rule.results, *rule.operands), count, range(count))
        if node.name == "broadcast_in_dim":
            self._connect(edge)
            edge = edge._replace(priority=2)
        self._connect(edge._replace(sources=(*range(count), *operands)))

    def _connect(self, edge: _Edge) -> None:
        for value in edge.values:
            self._touching[value].append(len(self._edges))
        self._edges.append(edge)

    def _spread(self, edge: _Edge) -> list[int]:
        """Propagates shardings among the values of one edge, and returns those that changed."""
        wanted, changed = self._by_factor(edge, edge.sources), []
        for position, (value, factors) in enumerate(zip(edge.values, edge.factors, strict=True)):
            if position == edge.result_count and not edge.priority:
                # An elementwise op's operands follow only its result, not one another.
                wanted = self._by_factor(edge, range(edge.result_count))
            if value not in self._pinned and self._extend(value, factors, wanted):
                changed.append(value)
        return changed

    def _by_factor(self, edge: _Edge, sources: Sequence[int]) -> dict[int, tuple[str, ...]]:
        """Returns each factor's mesh axes: the first source's, as later sources extend them."""
        found: dict[int, tuple[str, ...]] = {}
        for at in sources:
            spec = self._specs.get(edge.values[at], ())
            for factor, names in zip(edge.factors[at], spec, strict=False):
                if names and factor is not None:
                    first = found.get(factor, ())
                    found[factor] = names if names[: len(first)] == first else first
        return found

    def _extend(self, value: int, factors: Factors, wanted: Mapping[int, tuple[str, ...]]) -> bool:
        shape, is_changed = self._avals[value].shape, False
        for factor, names in wanted.items():
            if factor not in factors:
                continue
            spec, axis = self._specs.get(value) or [()] * len(shape), factors.index(factor)
            while len(own := spec[axis]) < len(names) and names[: len(own)] == own:
                longer = names[: len(own) + 1]
                is_taken = any(longer[-1] in each for each in spec)
                if is_taken or shape[axis] % parts_in(longer, self._sizes):
                    break
                spec[axis], self._specs[value], is_changed = longer, spec, True
        return is_changed
