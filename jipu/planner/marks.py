"""Works out which cuts the user's marks allow, and marks a loop with the chosen stages.

The planner's choices become ordinary marks, so the later passes treat them like the user's own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Var

from jipu.errors import refusal
from jipu.ir.ops import (
    FIRST_STAGE,
    Loop,
    Node,
    Op,
    Region,
    Stage,
    free_variables,
    is_outer_loop,
    variables,
    walk,
)
from jipu.planner.layers import in_stages
from jipu.planner.segments import Segments
from jipu.planner.token_loops import Stretch


@dataclass(frozen=True)
class Slots:
    """Holds a chain of stages and the cuts at which each may begin. The last range is the end."""

    stages: tuple[Stage, ...]
    starts: tuple[range, ...]


def check_marks(region: Region, ipus: int) -> None:
    for op in walk(region.ops):
        if isinstance(op, Op) and op.stage and op.stage.ipu >= ipus:
            raise refusal(
                f"auto_partition is {ipus}, but {op.stage} is marked for IPU {op.stage.ipu}.",
                f"Use auto_partition={op.stage.ipu + 1} or more, or wrap the model in "
                "jipu.remove_stages.",
                op.origin.source,
            )


def find_slots(segments: Segments, ipus: int, asked: Mapping[int, int]) -> Slots:
    """Returns the stages to fill: the marked ones, and a stage `i` on each free IPU `i`.

    `asked` has the IPU of each stage that the schedule needs. Those stages are used instead if the
    marks agree with them.
    """
    marks = {k: stage for k in range(segments.count) if (stage := segments.mark(k))}
    given = set(marks.values())
    if 0 not in marks and all(stage.id for stage in given):
        given.add(FIRST_STAGE)  # as without the planner, it takes what precedes the first mark
    if asked and set(asked.values()) != set(range(ipus)):
        raise refusal(
            f"auto_partition is {ipus}, but the schedule's table has actions for IPU "
            f"{', '.join(map(str, sorted(set(asked.values()))))}.",
            "Give the table a row for each IPU.",
        )
    if asked and all(asked.get(stage.id) == stage.ipu for stage in given):
        stages = tuple(sorted(given | {Stage(*pair) for pair in asked.items()}))
    else:
        stages = _stages(given, ipus, segments.loop)
    if len(stages) > segments.count and not marks:
        raise refusal(
            f"auto_partition is {ipus}{f', in {len(stages)} stages' * (len(stages) > ipus)}, but "
            f"the model has only {segments.count - 1} place(s) to cut: one between each matmul, "
            "convolution or table look-up and the next.",
            f"Use auto_partition={max(1, segments.count * ipus // len(stages))} or fewer, and "
            "replicas for the other IPUs. A scan over stacked weights is cut between layers; "
            "any other loop is one op.",
            segments.ops[0].origin.source if segments.ops else None,
        )
    earliest, latest = [0], [segments.count]
    for stage in stages:
        own = (k for k, mark in marks.items() if mark == stage)
        earliest.append(1 + max([earliest[-1], *own]))
    for stage in reversed(stages):
        own = (k for k, mark in marks.items() if mark == stage)
        latest.insert(0, min([latest[0] - 1, *own]))
    if any(low > high for low, high in zip(earliest, latest, strict=True)):
        new = ", ".join(str(stage.id) for stage in stages if stage not in marks.values())
        raise refusal(
            f"auto_partition is {ipus}, but the marks leave too few places to cut for stage(s) "
            f"{new or 'in order'}.",
            "A marked op stays in its stage, as does all that follows a sticky mark. Mark less, "
            "use fewer IPUs, or wrap the model in jipu.remove_stages.",
            next(op.origin.source for op in segments.ops if op.stage),
        )
    latest[0], earliest[-1] = 0, segments.count
    return Slots(stages, tuple(range(a, b + 1) for a, b in zip(earliest, latest, strict=True)))


def counterparts(region: Region, main: Segments, other: Segments) -> list[int]:
    """Returns, for each segment of `other`, the segment of `main` whose stage it shares.

    That is the one that reads the same weights. If the loops have no weights in common, it is the
    one at the same relative position.
    """
    roots = _roots(region.ops, {var: var for var in region.inputs})
    readers = defaultdict(list)
    for k in range(main.count):
        for root in _weights(main, k, roots):
            readers[root].append(k)
    found = [
        next((readers[root] for root in _weights(other, k, roots) if root in readers), [])
        for k in range(other.count)
    ]
    if not any(found):
        return [k * main.count // other.count for k in range(other.count)]
    matched: list[int] = []
    for alike in found:
        reached = matched[-1] if matched else -1
        matched.append(next((k for k in alike if k > reached), max(0, reached)))
    return matched


def marked(segments: Segments, stages: Sequence[Stage]) -> Loop:
    """Returns the loop as it was written, with each segment's ops marked with its stage."""
    chosen, loop = op_stages(segments, stages), segments.written or segments.loop
    ops = []
    for op in loop.ops:
        if op in segments.layers:
            ops += in_stages(op, segments.layers[op], chosen)
        else:
            ops.append(replace(op, stage=chosen[op]) if op in chosen else op)
    return replace(loop, ops=tuple(ops))


def op_stages(segments: Segments, stages: Sequence[Stage]) -> dict[Op, Stage]:
    """Returns each op's stage, given each segment's. Marks are kept, and limit their neighbours."""
    chosen = [stage for k, stage in enumerate(stages) for _ in segments[k]]
    for order, bound in ((range(len(chosen)), max), (reversed(range(len(chosen))), min)):
        mark = None
        for position in order:
            own = segments.ops[position].stage
            mark = own or mark
            chosen[position] = own or bound(chosen[position], mark or chosen[position])
    return dict(zip(segments.ops, chosen, strict=True))


def with_loops(region: Region, loops: Mapping[Loop | None, Loop]) -> Region:
    """Returns `region` with these loops replaced. A stretch of a token loop becomes its ops."""

    def swapped(node: Node) -> Sequence[Node]:
        if is_outer_loop(node):
            return [node.map_body(lambda body: with_loops(body, loops))]
        new = loops.get(node, node) if isinstance(node, Loop) else node
        return new.ops if isinstance(new, Stretch) else [new]

    return replace(region, ops=tuple(new for node in region.ops for new in swapped(node)))


def _stages(marks: set[Stage], ipus: int, loop: Loop) -> tuple[Stage, ...]:
    stages = set(marks)
    if len({stage.ipu for stage in marks}) < ipus:
        # A mark with a higher id, as in stage(4, ipu=0), revisits an IPU that still needs a stage.
        taken = {number for s in marks if s.id < ipus for number in (s.id, s.ipu)}
        stages.update(Stage(ipu, ipu) for ipu in range(ipus) if ipu not in taken)
    for ipu in sorted(set(range(ipus)) - {stage.ipu for stage in stages}):
        raise refusal(
            f"auto_partition would put stage {ipu} on IPU {ipu}, but a mark puts it elsewhere.",
            f"Give marks whose ipu differs from their id an id of {ipus} or more.",
            next(op.origin.source for op in loop.ops if op.stage and op.stage.id == ipu),
        )
    return tuple(sorted(stages))


def _roots(nodes: Iterable[Node], roots: dict[Var, Var]) -> dict[Var, Var]:
    """Extends `roots` to map each cast or update of an argument to that argument."""

    def bind(variables_: Iterable[Var], atoms: Iterable[Any]) -> None:
        pairs = zip(variables_, atoms, strict=True)
        roots.update((var, roots[x]) for var, x in pairs if isinstance(x, Var) and x in roots)

    for node in nodes:
        if isinstance(node, Loop):
            bind(node.binders, node.inputs)
            if is_outer_loop(node):
                bind(node.outputs, node.carries)
                _roots(node.ops, roots)
        elif len(node.outputs) == 1:
            (output,) = node.outputs
            known = (var for var in variables(node.inputs) if var in roots)
            bind([output], [next((v for v in known if v.aval.size == output.aval.size), None)])
    return roots


def _weights(segments: Segments, segment: int, roots: Mapping[Var, Var]) -> list[Var]:
    """Returns the weights that a segment reads, as arguments of the step, the largest first."""
    read = free_variables([*segments.feeders(segment), *segments[segment]])
    whole = (roots[var] for var in read if var in roots and var not in segments.loop.sliced)
    return sorted((var for var in whole if var.aval.size > 1), key=lambda var: -var.aval.size)
