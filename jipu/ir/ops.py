"""Ops, the straight-line regions that they form, and the two loops that jipu runs itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from jax.extend.core import Effect, Jaxpr, JaxprEqn, Literal, Primitive, Var

from jipu import compat
from jipu.errors import UNKNOWN_LINE, users_line
from jipu.ir.signature import Key, eqn_key, wiring_key

Atom: TypeAlias = Var | Literal


@dataclass(frozen=True, order=True)
class Stage:
    """A stage, once its mark has been given a number and an IPU."""

    id: int
    ipu: int
    name: str = ""
    source: str = field(default="", compare=False)  # the line of its mark, if it has one
    # Outside a loop, the IPUs that do its ops together, each on its part of a stack of layers.
    group: tuple[int, ...] = ()

    @property
    def ipus(self) -> tuple[int, ...]:
        return self.group or (self.ipu,)

    def __str__(self) -> str:
        return f"stage {self.id}" + (f" ({self.name})" if self.name else "")


FIRST_STAGE = Stage(0, 0)


@dataclass(frozen=True, eq=False)
class Origin:
    """Where in the user's program something was written."""

    scope: str = ""
    traceback: Any = None
    # The user's line that began the tracing, for a traceback that has only jipu's and JAX's frames.
    caller: str = UNKNOWN_LINE

    @functools.cached_property
    def source(self) -> str:
        return users_line(compat.frames(self.traceback), self.caller)


@dataclass(frozen=True, eq=False)
class Operation:
    """What an op does: an equation whose variables are ignored. Copies of an op share one."""

    eqn: JaxprEqn

    @functools.cached_property
    def key(self) -> Key:
        return eqn_key(self.eqn)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """One call of the user's own `jax.checkpoint`."""

    policy: Any


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One equation, wired to its operands."""

    operation: Operation
    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    origin: Origin
    stage: Stage | None = None  # None until a mark or the partitioner decides
    phase: str = "outer"  # or, in a micro-batch loop, "forward", "recompute" or "backward"
    transposed: bool = False  # part of the backward pass of the user's own `jax.grad`
    checkpoint: Checkpoint | None = None

    @property
    def primitive(self) -> Primitive:
        return self.operation.eqn.primitive

    @property
    def params(self) -> Mapping[str, Any]:
        return self.operation.eqn.params

    @property
    def effects(self) -> Set[Effect]:
        return self.operation.eqn.effects


@dataclass(frozen=True, eq=False)
class Region:
    """Straight-line code. Only a step's outer code holds `Loop`s and `Scan`s among its ops."""

    inputs: tuple[Var, ...]
    ops: tuple[Any, ...]
    outputs: tuple[Atom, ...]

    @functools.cached_property
    def key(self) -> Key:
        steps = ((op.operation.key, op.inputs, op.outputs) for op in self.ops)
        return wiring_key(self.inputs, steps, self.outputs)


@dataclass(frozen=True, eq=False)
class Result:
    """A value of every micro-batch, and the variable outside the loop that collects it."""

    value: Atom
    collect: str  # "sum", "max", "stack" or "last"
    output: Var
    is_gradient: bool = False  # the gradient with respect to `value`, an input of the body
    # For carried state: the binder that has `value` in the next micro-batch, and the user's name.
    replaces: Var | None = None
    name: str = ""
    is_mean: bool = False  # whether its "sum" is kept as a running mean


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop over micro-batches. `inputs` lie outside it and are bound to `binders` inside."""

    inputs: tuple[Atom, ...]
    binders: tuple[Var, ...]
    sliced: frozenset[Var]  # binders that take the next part of their input, in row-major order
    ops: tuple[Op, ...]
    objective: Atom | None  # the scalar that is differentiated
    results: tuple[Result, ...]
    micro_batches: int
    origin: Origin
    # The binders that are differentiated, whether or not their gradients are among the results.
    parameters: frozenset[Var] = frozenset()
    # Restores JAX's settings to those that the loop was written under.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def outputs(self) -> tuple[Var, ...]:
        return tuple(result.output for result in self.results)

    @property
    def effects(self) -> Set[Effect]:
        return effects_of(self.ops)

    @property
    def carries(self) -> dict[Var, Result]:
        """The binders that are carried state, each with its next value."""
        return {result.replaces: result for result in self.results if result.replaces is not None}

    @property
    def roots(self) -> list[Atom]:
        """The body's values that leave it."""
        values = [result.value for result in self.results if not result.is_gradient]
        return values if self.objective is None else [self.objective, *values]


@dataclass(frozen=True, eq=False)
class Scan:
    """Outer code that runs `length` times. The body's outputs replace its last inputs."""

    inputs: tuple[Atom, ...]
    outputs: tuple[Var, ...]
    body: Region
    length: int
    origin: Origin
    # Whether it goes on for as long as its first carried value is true. `length` is then a guess.
    is_while: bool = False
    # If its trips are micro-batches that each hold such loops: how many take turns at once.
    in_flight: int = 0

    @property
    def effects(self) -> Set[Effect]:
        return effects_of(self.body.ops)


Node: TypeAlias = Op | Loop | Scan
_Wired = TypeVar("_Wired", bound=Node)


def effects_of(nodes: Iterable[Node]) -> frozenset[Effect]:
    return frozenset().union(*(node.effects for node in nodes))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """`atoms` without the literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def free_variables(nodes: Iterable[Node], results: Iterable[Atom] = ()) -> list[Var]:
    """What `nodes` read, or `results` name, that `nodes` do not make; in order of first use."""
    made: set[Var] = set()
    free: dict[Var, None] = {}
    for node in nodes:
        for var in variables(node.inputs):
            if var not in made:
                free[var] = None
        made.update(node.outputs)
    free.update((var, None) for var in variables(results) if var not in made)
    return list(free)


def substitute(atoms: Iterable[Atom], names: Mapping[Var, Atom]) -> tuple[Atom, ...]:
    return tuple([a if isinstance(a, Literal) else names.get(a, a) for a in atoms])


def rewire(node: _Wired, names: Mapping[Var, Atom]) -> _Wired:
    """`node`, reading `names[var]` in place of each `var`."""
    inputs = substitute(node.inputs, names)
    unchanged = all(new is old for new, old in zip(inputs, node.inputs, strict=True))
    return node if unchanged else replace(node, inputs=inputs)


def rename(op: Op, names: Mapping[Var, Atom]) -> Op:
    """`op`, both reading and making `names[var]` in place of each `var`."""
    op = rewire(op, names)
    if names.keys().isdisjoint(op.outputs):
        return op
    return replace(op, outputs=substitute(op.outputs, names))


def copy_op(op: Op, names: dict[Var, Atom], **fields: Any) -> Op:
    """A copy of `op` that reads through `names`, and whose new results are added to `names`."""
    inputs = substitute(op.inputs, names)
    outputs = tuple(Var(var.aval) for var in op.outputs)
    names.update(zip(op.outputs, outputs, strict=True))
    return replace(op, inputs=inputs, outputs=outputs, **fields)


def like(op: Op, **changes: Any) -> dict[str, Any]:
    """Returns the fields that the ops which replace `op` take from it."""
    names = "origin", "stage", "phase", "transposed", "checkpoint"
    return {name: getattr(op, name) for name in names} | changes


def needed(nodes: Sequence[Any], roots: Iterable[Atom], effects: bool = True) -> list[Any]:
    """The `nodes` that `roots` depend on and, unless told otherwise, those with effects."""
    live = set(variables(roots))
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs) or (effects and node.effects):
            live.update(variables(node.inputs))
            kept.append(node)
    return kept[::-1]


def dependents(nodes: Iterable[Node], seeds: Iterable[Var]) -> set[Var]:
    """`seeds` and all that is computed from them."""
    reached = set(seeds)
    for node in nodes:
        if not reached.isdisjoint(variables(node.inputs)):
            reached.update(node.outputs)
    return reached


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Every node, and after each loop its contents."""
    for node in nodes:
        yield node
        if isinstance(node, Loop):
            yield from walk(node.ops)
        elif isinstance(node, Scan):
            yield from walk(node.body.ops)


def is_opaque(eqn: JaxprEqn) -> bool:
    """Whether a jaxpr in `eqn` is no ordinary code: a Pallas kernel, or a combiner of scalars."""
    return eqn.primitive.name.startswith(("scatter", "reduce", "select_and", "pallas_call"))


def inner_code(eqn: JaxprEqn) -> list[Jaxpr]:
    """The closed jaxprs that `eqn` runs."""
    if not eqn.params or is_opaque(eqn):
        return []
    return list(compat.inner_jaxprs(eqn.params))


def nested_eqns(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn` and every equation inside it."""
    yield eqn
    for jaxpr in inner_code(eqn):
        for inner in jaxpr.jaxpr.eqns:
            yield from nested_eqns(inner)


def holds(op: Op, *names: str) -> bool:
    """Whether `op` is, or has inside it, a primitive with one of these names."""
    return any(eqn.primitive.name in names for eqn in nested_eqns(op.operation.eqn))


def producers(nodes: Iterable[_Wired]) -> dict[Var, _Wired]:
    """Returns for each variable the one of `nodes` that defines it."""
    return {var: node for node in nodes for var in node.outputs}


def readers(nodes: Iterable[Node]) -> dict[Var, list[int]]:
    """For each variable, the positions of the `nodes` that read it."""
    positions: dict[Var, list[int]] = {}
    for position, node in enumerate(nodes):
        for var in variables(node.inputs):
            positions.setdefault(var, []).append(position)
    return positions
