"""Defines the IR: ops, straight-line regions of them, and the loop that jipu runs itself.

An `Op` is a JAX equation with a stage and a source line. A `Loop` is any loop that spans stages:
over micro-batches, training steps or tokens. Nodes are immutable, so a pass returns a new `Region`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeGuard, TypeVar

from jax.extend.core import Effect, Jaxpr, JaxprEqn, Literal, Primitive, Var

from jipu import compat
from jipu.errors import UNKNOWN_LINE, users_line
from jipu.ir.signature import Key, eqn_key, wiring_key

Atom: TypeAlias = Var | Literal


@dataclass(frozen=True, order=True)
class Stage:
    """Identifies a pipeline stage by its number and its IPU."""

    id: int
    ipu: int
    name: str = ""
    source: str = field(default="", compare=False)  # the line of its mark, if it has one
    # In outer code, the IPUs that run its ops together, each on its shard of a stack of layers.
    group: tuple[int, ...] = ()

    @property
    def ipus(self) -> tuple[int, ...]:
        return self.group or (self.ipu,)

    def __str__(self) -> str:
        return f"stage {self.id}" + (f" ({self.name})" if self.name else "")


FIRST_STAGE = Stage(0, 0)


@dataclass(frozen=True, eq=False)
class Origin:
    """Records where in the user's program something was written."""

    scope: str = ""
    traceback: Any = None
    # The user's line that began the tracing, for a traceback that has only jipu's and JAX's frames.
    caller: str = UNKNOWN_LINE
    calls: tuple[JaxprEqn, ...] = ()  # those that `from_jaxpr` inlined to reach it, outermost first

    @functools.cached_property
    def source(self) -> str:
        return users_line(compat.frames(self.traceback), self.caller)


@dataclass(frozen=True, eq=False)
class Operation:
    """Says what an op computes, as an equation whose variables are ignored. Copies share one."""

    eqn: JaxprEqn

    @functools.cached_property
    def key(self) -> Key:
        return eqn_key(self.eqn)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Identifies one call of the user's own `jax.checkpoint`."""

    policy: Any


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """Applies one equation to its operands."""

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
    """Holds straight-line code. Only a step's outer code has `Loop`s among its ops."""

    inputs: tuple[Var, ...]
    ops: tuple[Any, ...]
    outputs: tuple[Atom, ...]

    @functools.cached_property
    def key(self) -> Key:
        steps = ((op.operation.key, op.inputs, op.outputs) for op in self.ops)
        return wiring_key(self.inputs, steps, self.outputs)


@dataclass(frozen=True, eq=False)
class Result:
    """Says how a value of each iteration is combined into one output of the loop."""

    value: Atom
    collect: str  # "sum", "max", "stack" or "last"
    output: Var
    is_gradient: bool = False  # the gradient with respect to `value`, an input of the body
    # For carried state: the binder that has `value` in the next iteration, and the user's name.
    replaces: Var | None = None
    name: str = ""
    is_mean: bool = False  # whether its "sum" is kept as a running mean


class Order(enum.Enum):
    """Says how a loop's iterations follow one another."""

    # Micro-batches overlap as a schedule says. Only such a loop is differentiated, and its ops
    # run stage by stage. The body of any other loop is outer code, and all its results are carried.
    PIPELINED = "micro-batches"
    SEQUENTIAL = "steps"
    # It goes on for as long as its first carried value is true, so its length is only a guess.
    CONDITIONAL = "rounds or so"
    # Each iteration is a micro-batch that holds loops of its own. They take turns, round by round.
    INTERLEAVED = "interleaved micro-batches"


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `ops` `length` times, with the outer values `inputs` bound to `binders`.

    A binder is constant, `sliced`, or carried by the result that `replaces` it.
    """

    inputs: tuple[Atom, ...]
    binders: tuple[Var, ...]
    ops: tuple[Any, ...]
    results: tuple[Result, ...]
    length: int
    origin: Origin
    order: Order = Order.PIPELINED
    # The binders that take the next part of their input, in row-major order.
    sliced: frozenset[Var] = frozenset()
    objective: Atom | None = None  # the scalar that is differentiated
    # The binders that are differentiated, whether or not their gradients are among the results.
    parameters: frozenset[Var] = frozenset()
    # Restores JAX's settings to those that the loop was written under.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    in_flight: int = 0  # how many iterations are interleaved at once

    @functools.cached_property
    def outputs(self) -> tuple[Var, ...]:
        return tuple(result.output for result in self.results)

    @property
    def effects(self) -> Set[Effect]:
        return effects_of(self.ops)

    @functools.cached_property
    def operands(self) -> Mapping[Var, Atom]:
        """Maps each binder to the outer value that it is bound to."""
        return dict(zip(self.binders, self.inputs, strict=True))

    @functools.cached_property
    def carries(self) -> dict[Var, Result]:
        """Maps each binder that is carried to the result that gives its next value."""
        return {result.replaces: result for result in self.results if result.replaces is not None}

    @property
    def roots(self) -> list[Atom]:
        """Returns the body's outputs: the objective, and each result that is not a gradient."""
        values = [result.value for result in self.results if not result.is_gradient]
        return values if self.objective is None else [self.objective, *values]

    @property
    def body(self) -> Region:
        return Region(self.binders, self.ops, tuple(self.roots))

    def map_body(self, rewrite: Callable[[Region], Region]) -> Loop:
        """Returns the loop with its ops rewritten by a pass that keeps a region's outputs."""
        return replace(self, ops=rewrite(self.body).ops)

    def bound_to(self, operands: Mapping[Var, Atom], **changes: Any) -> Loop:
        """Returns the loop with other binders, which are the keys of `operands`."""
        return replace(self, binders=tuple(operands), inputs=tuple(operands.values()), **changes)


def carrying_loop(
    inputs: Sequence[Atom],
    body: Region,
    outputs: Sequence[Var],
    length: int,
    origin: Origin,
    order: Order,
) -> Loop:
    """Returns a loop that carries the outputs of `body` into its last inputs."""
    carried = body.inputs[len(body.inputs) - len(outputs) :]
    each = zip(body.outputs, outputs, carried, strict=True)
    results = tuple(Result(value, "last", output, replaces=old) for value, output, old in each)
    return Loop(tuple(inputs), body.inputs, body.ops, results, length, origin, order)


Node: TypeAlias = Op | Loop
_Wired = TypeVar("_Wired", bound=Node)


def effects_of(nodes: Iterable[Node]) -> frozenset[Effect]:
    return frozenset().union(*(node.effects for node in nodes))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """Returns `atoms` without the literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def free_variables(nodes: Iterable[Node], results: Iterable[Atom] = ()) -> list[Var]:
    """Returns the variables that `nodes` or `results` use but `nodes` do not define, in order."""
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
    """Returns `node` with each operand replaced by its entry in `names`, if it has one."""
    inputs = substitute(node.inputs, names)
    unchanged = all(new is old for new, old in zip(inputs, node.inputs, strict=True))
    return node if unchanged else replace(node, inputs=inputs)


def rename(op: Op, names: Mapping[Var, Atom]) -> Op:
    """Returns `op` with each operand and result replaced by its entry in `names`, if it has one."""
    op = rewire(op, names)
    if names.keys().isdisjoint(op.outputs):
        return op
    return replace(op, outputs=substitute(op.outputs, names))


def copy_op(op: Op, names: dict[Var, Atom], **fields: Any) -> Op:
    """Copies `op`, taking its operands from `names` and adding its fresh results to `names`."""
    inputs = substitute(op.inputs, names)
    outputs = tuple(Var(var.aval) for var in op.outputs)
    names.update(zip(op.outputs, outputs, strict=True))
    return replace(op, inputs=inputs, outputs=outputs, **fields)


def like(op: Op, **changes: Any) -> dict[str, Any]:
    """Returns the fields that the replacements of `op` inherit, such as its origin and stage."""
    names = "origin", "stage", "phase", "transposed", "checkpoint"
    return {name: getattr(op, name) for name in names} | changes


def needed(nodes: Sequence[Any], roots: Iterable[Atom], effects: bool = True) -> list[Any]:
    """Eliminates the nodes that `roots` do not need. By default, nodes with effects stay."""
    live = set(variables(roots))
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs) or (effects and node.effects):
            live.update(variables(node.inputs))
            kept.append(node)
    return kept[::-1]


def dependents(nodes: Iterable[Node], seeds: Iterable[Var]) -> set[Var]:
    """Returns `seeds` and every variable that is computed from them."""
    reached = set(seeds)
    for node in nodes:
        if not reached.isdisjoint(variables(node.inputs)):
            reached.update(node.outputs)
    return reached


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields every node, following each loop with the nodes inside it."""
    for node in nodes:
        yield node
        if isinstance(node, Loop):
            yield from walk(node.ops)


def is_pipeline(node: Node) -> TypeGuard[Loop]:
    """Returns whether `node` is a loop over micro-batches that follows a schedule."""
    return isinstance(node, Loop) and node.order is Order.PIPELINED


def is_outer_loop(node: Node) -> TypeGuard[Loop]:
    """Returns whether `node` is a loop whose body is outer code."""
    return isinstance(node, Loop) and node.order is not Order.PIPELINED


def pipelines(nodes: Iterable[Node]) -> list[Loop]:
    """Returns the pipelined loops among `nodes`, and inside them."""
    return list(filter(is_pipeline, walk(nodes)))


def latest_stage(atoms: Iterable[Atom], stages: Mapping[Var, Stage]) -> Stage | None:
    """Returns the latest of the `stages` of `atoms`, which is where an unmarked op on them goes."""
    return max((stages[var] for var in variables(atoms) if var in stages), default=None)


def inferred_stages(ops: Iterable[Op], given: Mapping[Var, Stage] = {}) -> dict[Var, Stage]:
    """Adds to `given` the stage of each result that depends on a mark or on those values."""
    stages = dict(given)
    for op in ops:
        if stage := op.stage or latest_stage(op.inputs, stages):
            stages.update(dict.fromkeys(op.outputs, stage))
    return stages


def is_opaque(eqn: JaxprEqn) -> bool:
    """Returns whether a jaxpr in `eqn` would be a Pallas kernel or a scalar combiner."""
    return eqn.primitive.name.startswith(("scatter", "reduce", "select_and", "pallas_call"))


def inner_code(eqn: JaxprEqn) -> list[Jaxpr]:
    """Returns the closed jaxprs that `eqn` runs."""
    if not eqn.params or is_opaque(eqn):
        return []
    return list(compat.inner_jaxprs(eqn.params))


def nested_eqns(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields `eqn` and every equation inside it."""
    yield eqn
    for jaxpr in inner_code(eqn):
        for inner in jaxpr.jaxpr.eqns:
            yield from nested_eqns(inner)


def holds(op: Op, *names: str) -> bool:
    """Returns whether `op` is or contains a primitive with one of these names."""
    return any(eqn.primitive.name in names for eqn in nested_eqns(op.operation.eqn))


def producers(nodes: Iterable[_Wired]) -> dict[Var, _Wired]:
    """Returns for each variable the one of `nodes` that defines it."""
    return {var: node for node in nodes for var in node.outputs}


def readers(nodes: Iterable[Node]) -> dict[Var, list[int]]:
    """Maps each variable to the positions of the `nodes` that read it."""
    positions: dict[Var, list[int]] = {}
    for position, node in enumerate(nodes):
        for var in variables(node.inputs):
            positions.setdefault(var, []).append(position)
    return positions
