"""Finds arrays whose slices go to different IPUs, and hands each IPU only its own.

This comes before differentiation, or each slice's gradient would be padded to the whole array.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jipu.ir.convert import emit, identity_op
from jipu.ir.ops import (
    FIRST_STAGE,
    Atom,
    Loop,
    Node,
    Op,
    Region,
    Result,
    Scan,
    Stage,
    dependents,
    free_variables,
    needed,
    rename,
    variables,
    walk,
)
from jipu.ir.slicing import Slice, Slicer, slice_ops, slices_taken
from jipu.ir.stacks import Cuts, collect, deal


@dataclass(frozen=True)
class _Stack:
    cuts: Cuts
    pieces: Mapping[int, Var]  # by their starts


def split_stacks(region: Region) -> Region:
    """The pruned `region`, in which a stage reads only its piece of each stack."""
    nodes: list[Any] = []
    for node in region.ops:
        if isinstance(node, Loop):
            nodes += _split_loop(node)
        elif isinstance(node, Scan):
            nodes.append(replace(node, body=split_stacks(node.body)))
        else:
            nodes.append(node)
    own = [node for node in region.ops if isinstance(node, Op)]
    stacks, rewritten = find_stacks(own, region.inputs, ())
    if not stacks and not any(op.primitive is primitives.scan_p and op.stage for op in own):
        return replace(region, ops=tuple(nodes))
    origin = own[0].origin
    dealing = [op for var, s in stacks.items() for op in deal(var, s.cuts, s.pieces, origin)]
    nodes = [new for node in nodes for new in rewritten.get(node, [node])]
    nodes = _collect_scanned(needed([*dealing, *nodes], region.outputs), _ipus(own))
    return replace(region, ops=tuple(nodes))


def with_pieces(loop: Loop, stacks_of: Collection[Op]) -> Loop:
    """For estimates: `loop` with a binder for each slice that the ops `stacks_of` read.

    Each is bound to its whole stack, so the loop cannot be run.
    """
    stages = {op: Stage(number, number) for number, op in enumerate(stacks_of)}
    stacks, rewritten = find_stacks(loop.ops, _whole(loop), loop.sliced, stages)
    inputs = dict(zip(loop.binders, loop.inputs, strict=True))
    operands = {piece: inputs[var] for var, s in stacks.items() for piece in s.pieces.values()}
    return _reading_pieces(loop, stacks, rewritten, operands)[0]


def _split_loop(loop: Loop) -> list[Node]:
    stacks, rewritten = find_stacks(loop.ops, _whole(loop), loop.sliced)
    if not stacks:
        return [loop]
    inputs = dict(zip(loop.binders, loop.inputs, strict=True))
    before: list[Node] = []
    operands: dict[Var, Any] = {}
    for binder, stack in stacks.items():
        outer = {start: Var(piece.aval) for start, piece in stack.pieces.items()}
        before += deal(inputs[binder], stack.cuts, outer, loop.origin)
        operands |= {stack.pieces[start]: var for start, var in outer.items()}
    split, after = _reading_pieces(loop, stacks, rewritten, operands)
    return [*before, split, *after]


def _whole(loop: Loop) -> list[Var]:
    pairs = zip(loop.binders, loop.inputs, strict=True)
    return [binder for binder, atom in pairs if binder not in loop.sliced and isinstance(atom, Var)]


def _reading_pieces(
    loop: Loop,
    stacks: Mapping[Var, _Stack],
    rewritten: Mapping[Op, Sequence[Op]],
    operands: Mapping[Var, Any],
) -> tuple[Loop, list[Op]]:
    """The loop with the pieces as binders, and the outer ops that put their gradients together."""
    ops = needed([new for op in loop.ops for new in rewritten.get(op, [op])], loop.roots)
    read = set(free_variables(ops, loop.roots))
    results: list[Result] = []
    after: list[Op] = []
    for result in loop.results:
        if not result.is_gradient or result.value not in stacks:
            results.append(result)
            continue
        stack, total = stacks[result.value], result.output
        outputs = {
            start: Var(total.aval.update(shape=piece.aval.shape))
            for start, piece in stack.pieces.items()
        }
        results += [replace(result, value=stack.pieces[s], output=x) for s, x in outputs.items()]
        if result.value not in read:
            after += collect(outputs, stack.cuts, total, loop.origin)
            continue
        shares = Var(total.aval), Var(total.aval)  # something reads the stack whole, too
        results.append(replace(result, output=shares[1]))
        adding, (added,) = emit(jax.lax.add, shares, origin=loop.origin)
        after += collect(outputs, stack.cuts, shares[0], loop.origin)
        after += [rename(op, {added: total}) for op in adding]
    bound = dict(zip(loop.binders, loop.inputs, strict=True)) | dict(operands)
    bound = {binder: x for binder, x in bound.items() if binder in read or binder not in stacks}
    moving = (p for var in loop.parameters & stacks.keys() for p in stacks[var].pieces.values())
    changes: dict[str, Any] = {"inputs": tuple(bound.values()), "binders": tuple(bound)}
    parameters = loop.parameters.union(moving)
    return replace(
        loop, ops=tuple(ops), results=tuple(results), parameters=parameters, **changes
    ), after


def find_stacks(
    ops: Sequence[Op],
    candidates: Collection[Var],
    varying: Iterable[Var],
    assumed: Mapping[Op, Stage] = {},
) -> tuple[dict[Var, _Stack], dict[Op, list[Op]]]:
    """The `candidates` that are stacks, and what stands in for each op that slices one."""
    changing = dependents(ops, varying)
    slicer = Slicer({var: op for op in ops for var in op.outputs if var not in changing})
    taken = {var: (op, part) for op in ops for var, part in slices_taken(op) if var not in changing}
    stage_of = _reading_stages(ops, assumed) if taken else {}
    paths = {var: list(slicer.upstream(taken[var][1])) for var in taken if var in stage_of}
    # A slice of a slice along the same axis is the one that counts.
    outer = {
        p.whole
        for path in paths.values()
        for p in path
        if p.whole in taken and _is_along(p, taken[p.whole][1])
    }
    ranges: dict[tuple[Var, int], dict[tuple[int, int], Stage]] = defaultdict(dict)
    roots = set(candidates)
    for var in (var for var in paths if var not in outer):
        for part in (part for part in paths[var] if part.whole in roots):
            known = ranges[part[:2]]
            known[part[2:]] = min(stage_of[var], known.get(part[2:], stage_of[var]))
    stacks = _tiled(ranges, () if assumed else _ipus(ops))

    def piece(part: Slice) -> Var | None:
        stack = stacks.get(part.whole)
        is_piece = stack and stack.cuts.axis == part.axis and part[2:] in ranges[part[:2]]
        return stack.pieces[part.start] if stack and is_piece else None

    chosen = (taken[v][0] for v in paths if v not in outer and any(map(piece, paths[v])))
    return stacks, {op: _from_pieces(op, slicer, piece, stage_of) for op in dict.fromkeys(chosen)}


def _is_along(inner: Slice, outer: Slice) -> bool:
    return (
        inner.axis == outer.axis
        and inner.whole.aval.ndim == outer.whole.aval.ndim
        and outer.stop - outer.start > 1
    )


def _tiled(
    ranges: Mapping[tuple[Var, int], Mapping[tuple[int, int], Stage]], ipus: Sequence[int]
) -> dict[Var, _Stack]:
    """The arrays whose `ranges` cover one axis, once, and go to several IPUs."""
    found = {}
    for (var, axis), stages in ranges.items():
        pieces = tuple((*ends, stages[ends]) for ends in sorted(stages))
        stops = [0, *(stop for _, stop, _ in pieces)]
        tiles = stops == [*(start for start, *_ in pieces), var.aval.shape[axis]]
        is_plain = not jnp.issubdtype(var.aval.dtype, jax.dtypes.extended)
        if tiles and is_plain and len({stage.ipu for *_, stage in pieces}) > 1:
            found[var] = Cuts(axis, pieces)
    return {
        var: _Stack(cuts, {a: Slice(var, cuts.axis, a, b).fresh() for a, b, _ in cuts.pieces})
        for var, cuts in _with_helpers(found, ipus).items()
    }


def _with_helpers(found: Mapping[Var, Cuts], ipus: Sequence[int]) -> dict[Var, Cuts]:
    """Where no axis divides by the number of IPUs that hold layers, others may make up one."""
    alike = defaultdict(list)
    for var, cuts in found.items():
        alike[cuts].append(var)
    helped: dict[Var, Cuts] = {}
    for cuts, stacks in alike.items():
        spare = tuple(ipu for ipu in ipus if ipu not in cuts.group.group)
        choices = [replace(cuts, others=spare[:count]) for count in range(len(spare) + 1)]
        whole = [
            sum(var.aval.size for var in stacks if choice.resting_axis(var.aval.shape) is None)
            for choice in choices
        ]
        helped |= dict.fromkeys(stacks, choices[whole.index(min(whole))])
    return helped


def _from_pieces(
    op: Op, slicer: Slicer, piece: Callable[[Slice], Var | None], stage_of: Mapping[Var, Stage]
) -> list[Op]:
    """Ops that make the results of `op`, which slices, from the pieces of stacks."""
    ops: list[Op] = []

    def source(part: Slice) -> Atom:
        if (known := piece(part)) is not None:
            return known
        slicing, value = slice_ops(part, origin=op.origin, **fields)
        ops.extend(slicing)
        return value

    for output, part in slices_taken(op):
        fields: dict[str, Any] = {"stage": op.stage and stage_of.get(output), "phase": op.phase}
        value = slicer.make(part, source, ops, **fields)
        shaping, (value,) = emit(
            _shaped, (value,), (output.aval.shape,), origin=op.origin, **fields
        )
        ops.extend([*shaping, identity_op(value, output, origin=op.origin, **fields)])
    return ops


def _shaped(shape: tuple[int, ...], value: Any) -> Any:
    return value.reshape(shape)


def _reading_stages(ops: Sequence[Op], assumed: Mapping[Op, Stage]) -> dict[Var, Stage]:
    """For each value, the first stage that marks give to what reads it, directly or not."""
    stages: dict[Var, Stage] = {}
    for op in reversed(ops):
        later = (stages[var] for var in op.outputs if var in stages)
        own = assumed.get(op) or op.stage
        is_view = op.primitive.name in ("slice", "split", "unstack", "squeeze")
        if stage := (min(later, default=own) if is_view or own is None else own):
            stages.update((v, min(stage, stages.get(v, stage))) for v in variables(op.inputs))
    return stages


def _collect_scanned(nodes: Sequence[Node], ipus: Sequence[int]) -> list[Node]:
    """Leaves the `ys` of a scan that was cut, such as gradients or caches, on its stages' IPUs."""
    scans = {
        var: node.stage
        for node in nodes
        if isinstance(node, Op) and node.primitive is primitives.scan_p and node.stage
        for var in node.outputs
    }
    done: list[Node] = []
    for op in nodes:
        ranges = {}
        if (
            isinstance(op, Op)
            and op.primitive is primitives.concatenate_p
            and not op.params["dimension"]
        ):
            stop = 0
            for var in op.inputs if scans.keys() >= set(variables(op.inputs)) else ():
                ranges[stop, stop := stop + var.aval.shape[0]] = scans.get(var, FIRST_STAGE)
        if stack := ranges and _tiled({(op.outputs[0], 0): ranges}, ipus).get(op.outputs[0]):
            pieces = dict(zip(stack.pieces, op.inputs, strict=True))
            done += collect(pieces, stack.cuts, op.outputs[0], op.origin)
        else:
            done.append(op)
    return done


def _ipus(nodes: Sequence[Node]) -> list[int]:
    return sorted({op.stage.ipu for op in walk(nodes) if isinstance(op, Op) and op.stage})
